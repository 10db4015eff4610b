"""policy.onnx."""

from pathlib import Path
from typing import Any

import numpy as np

from perception.export.graph import Inputs, write_graph
from perception.formats.configs import build, plain
from perception.formats.models import decode_mesh, encode_metadata
from perception.geometry.poses import random_rotation, rigid
from perception.policy.actor import Interface, Policy
from perception.policy.config import PolicyConfig
from perception.robot.arm import Arm
from perception.runtime.belief import MAX_AGE

_INPUTS = {
    "base_from_part": "(B, 4, 4) the mesh's pose in the arm's base frame, metres",
    "confidence": "(B,) the encoder's confidence in that pose; 0 if the part is unseen, and the arm then holds still",
    "age": "(B,) seconds since that pose was seen",
    "joint_positions": "(B, J) radians, in the order of joint_names",
}


def _case(arm: Arm, count: int, rng: np.random.Generator) -> Inputs:
    values = {
        "base_from_part": [rigid(random_rotation(rng), rng.uniform(-0.1, 0.5, 3)) for _ in range(count)],
        "confidence": rng.uniform(-0.2, 1, count).clip(0),
        "age": rng.uniform(0, MAX_AGE, count),
        "joint_positions": rng.uniform(arm.limits[:, 0], arm.limits[:, 1], (count, len(arm.limits))),
    }
    return {name: np.array(value, np.float32) for name, value in values.items()}


def export_policy(checkpoint: dict[str, Any], path: Path) -> float:
    config, arm = build(PolicyConfig, checkpoint["config"], "the checkpoint"), Arm()
    interface = Interface(arm, config.task, decode_mesh(checkpoint["mesh"]).part)
    policy = Policy(interface, config.ppo.hidden, checkpoint["ppo"]["actor_state_dict"])
    metadata = {
        "inputs": _INPUTS,
        "outputs": {"joint_targets": "(B, J) radians, within joint_limits"},
        "joint_names": arm.joint_names,
        "joint_units": "rad",
        "joint_limits": arm.limits.tolist(),
        "control_hz": config.task.control_hz,
        "camera_hz": config.task.camera_hz,
        "task": "reach",
        "task_config": plain(config.task),
        "encoder": str(config.encoder),
        **{key: checkpoint[key] for key in ("encoder_sha256", "camera", "mesh")},
    }
    rng = np.random.default_rng(0)
    cases = [_case(arm, count, rng) for count in (5, 1, 64)]
    free_axes = {name: {0: "B"} for name in _INPUTS}
    return write_graph(path, policy, cases, free_axes, ["joint_targets"], encode_metadata("policy", metadata))
