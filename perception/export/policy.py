"""policy.onnx."""

from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say
from perception.export.encoder import export_encoder
from perception.export.graph import Inputs, write_graph
from perception.formats.configs import build, plain
from perception.formats.files import sha256
from perception.formats.models import encode_metadata
from perception.geometry.poses import random_rotation, rigid
from perception.policy.actor import Interface, Policy
from perception.policy.config import PolicyConfig
from perception.robot.cell import Cell
from perception.robot.planning import stored_cell
from perception.robot.sight import SightNoise
from perception.runtime.belief import MAX_AGE

TUNED_ENCODER = "tuned_encoder.onnx"
_INPUTS = {
    "base_from_part": "(B, 4, 4) the mesh's pose in the arm's base frame, metres",
    "confidence": "(B,) the encoder's confidence in that pose; 0 if the part is unseen, and the arm then holds still",
    "age": "(B,) seconds since that pose was seen",
    "joint_positions": "(B, J) radians, or metres for a slide, in the order of joint_names",
    "imu": "(B, 6) acceleration in m/s^2 and spin in rad/s, in the tool's frame",
    "features": "(B, C) the encoder's, for the close view in which that pose was seen",
    "state": "(B, S) zeros at the first step of an attempt, and then the last next_state",
}
_OUTPUTS = {"joint_targets": "(B, J) like joint_positions, within joint_limits", "next_state": "(B, S)"}


def _case(cell: Cell, widths: dict[str, int], count: int, rng: np.random.Generator) -> Inputs:
    values = {
        "base_from_part": [rigid(random_rotation(rng), rng.uniform(-0.1, 0.5, 3)) for _ in range(count)],
        "confidence": rng.uniform(-0.2, 1, count).clip(0),
        "age": rng.uniform(0, MAX_AGE, count),
        "joint_positions": rng.uniform(cell.arm.limits[:, 0], cell.arm.limits[:, 1], (count, len(cell.home))),
    } | {name: rng.uniform(-0.2, 0.2, (count, width)) for name, width in widths.items() if width}
    return {name: np.array(value, np.float32) for name, value in values.items()}


def export_policy(checkpoint: dict[str, Any], path: Path) -> float:
    config, in_loop = build(PolicyConfig, checkpoint["config"], "the checkpoint"), checkpoint.get("in_loop", {})
    cell, usual = stored_cell(checkpoint, config.task, "the checkpoint"), in_loop.get("usual_features", [])
    interface = Interface(cell, config.task, config.memory)
    policy = Policy(interface, config.ppo.hidden, checkpoint["ppo"]["actor_state_dict"], len(usual))
    if policy.correction:
        policy.correction.load_state_dict(in_loop["correction"])
    encoder, checksum = config.encoder, checkpoint["encoder_sha256"]
    if "encoder" in in_loop:
        export_encoder(in_loop["encoder"], encoder := path.with_name(TUNED_ENCODER))
        checksum = sha256(encoder)
        say(f"Wrote {encoder}, the encoder as this policy tuned it. Use the two together.")
    rng, widths = (
        np.random.default_rng(0),
        {"imu": 6 * cell.config.imu, "features": len(usual), "state": policy.state_size},
    )
    cases, outputs = (
        [_case(cell, widths, count, rng) for count in (5, 1, 64)],
        list(_OUTPUTS)[: 1 + bool(widths["state"])],
    )
    metadata = {
        "inputs": {name: _INPUTS[name] for name in cases[0]},
        "outputs": {name: _OUTPUTS[name] for name in outputs},
        "joint_names": cell.arm.joint_names,
        "joint_units": "rad",
        "sliding_joints": [name for name, unit in zip(cell.arm.joint_names, cell.arm.units, strict=True) if unit != 1],
        "joint_limits": cell.arm.limits.tolist(),
        "home": cell.home.tolist(),
        "control_hz": config.task.control_hz,
        "camera_hz": config.task.camera_hz,
        "table_height": cell.known_table,
        "camera_link": cell.carrier and cell.carrier.plain(),
        "task": config.task.name,
        "task_config": plain(config.task),
        "encoder": str(encoder),
        "encoder_sha256": checksum,
        "cell": cell.plain(),
        "ranges": plain(config.randomization.usual),
        "sight": SightNoise.from_plain(checkpoint["sight"]).plain(),
        "usual_features": usual,
        **{key: checkpoint[key] for key in ("camera", "mesh")},
    }
    free_axes = {name: {0: "B"} for name in cases[0]}
    return write_graph(path, policy, cases, free_axes, outputs, encode_metadata("policy", metadata))
