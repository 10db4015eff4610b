"""policy.onnx."""

from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say
from perception.export.encoder import export_encoder
from perception.export.graph import Inputs, write_graph
from perception.formats.configs import build, to_stored
from perception.formats.files import sha256
from perception.formats.model_metadata import PolicyMetadata
from perception.formats.models import FORMAT_VERSION, encode_metadata
from perception.geometry.poses import random_rotation, rigid
from perception.policy.actor import Interface, Policy
from perception.policy.config import PolicyConfig
from perception.robot.envs.layout import stored_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.model.workcell import Workcell
from perception.runtime.control.held_pose import MAX_AGE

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


def _case(workcell: Workcell, widths: dict[str, int], count: int, rng: np.random.Generator) -> Inputs:
    values = {
        "base_from_part": [rigid(random_rotation(rng), rng.uniform(-0.1, 0.5, 3)) for _ in range(count)],
        "confidence": rng.uniform(-0.2, 1, count).clip(0),
        "age": rng.uniform(0, MAX_AGE, count),
        "joint_positions": rng.uniform(
            workcell.arm.limits[:, 0], workcell.arm.limits[:, 1], (count, len(workcell.home))
        ),
    } | {name: rng.uniform(-0.2, 0.2, (count, width)) for name, width in widths.items() if width}
    return {name: np.array(value, np.float32) for name, value in values.items()}


def export_policy(checkpoint: dict[str, Any], path: Path) -> float:
    config, in_loop = build(PolicyConfig, checkpoint["config"], "the checkpoint"), checkpoint.get("in_loop", {})
    workcell, usual = stored_workcell(checkpoint, config.task, "the checkpoint"), in_loop.get("usual_features", [])
    interface = Interface(workcell, config.task, config.memory)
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
        {"imu": 6 * workcell.config.imu, "features": len(usual), "state": policy.state_size},
    )
    cases, outputs = (
        [_case(workcell, widths, count, rng) for count in (5, 1, 64)],
        list(_OUTPUTS)[: 1 + bool(widths["state"])],
    )
    metadata: PolicyMetadata = {
        "kind": "policy",
        "format_version": FORMAT_VERSION,
        "inputs": {name: _INPUTS[name] for name in cases[0]},
        "outputs": {name: _OUTPUTS[name] for name in outputs},
        "joint_names": workcell.arm.joint_names,
        "joint_units": "rad",
        "sliding_joints": [
            name for name, unit in zip(workcell.arm.joint_names, workcell.arm.units, strict=True) if unit != 1
        ],
        "joint_limits": workcell.arm.limits.tolist(),
        "home": workcell.home.tolist(),
        "control_hz": config.task.control_hz,
        "camera_hz": config.task.camera_hz,
        "table_height": workcell.known_table,
        "camera_link": workcell.carrier.to_stored() if workcell.carrier else None,
        "task": config.task.name,
        "task_config": to_stored(config.task),
        "encoder": str(encoder),
        "encoder_sha256": checksum,
        "cell": workcell.to_stored(),
        "ranges": to_stored(config.randomization.usual),
        "sight": PerceptionNoiseModel.from_stored(checkpoint["sight"]).to_stored(),
        "usual_features": usual,
        "camera": checkpoint["camera"],
        "mesh": checkpoint["mesh"],
    }
    free_axes = {name: {0: "B"} for name in cases[0]}
    return write_graph(path, policy, cases, free_axes, outputs, encode_metadata(metadata))
