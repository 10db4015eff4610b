"""Exports a pose policy as policy.onnx."""

from pathlib import Path

import numpy as np

from perception.console import say
from perception.export.encoder import export_encoder
from perception.export.graph import Inputs, write_graph
from perception.formats.configs import build, to_stored
from perception.formats.files import sha256
from perception.formats.model_metadata import PolicyMetadata
from perception.formats.models import FORMAT_VERSION
from perception.geometry.poses import random_rotation, rigid
from perception.policy.actor import Interface, Policy
from perception.policy.checkpoint import PolicyCheckpoint
from perception.policy.config import PolicyConfig
from perception.policy.interface import ArmInterface
from perception.robot.envs.layout import stored_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.model.workcell import Workcell
from perception.runtime.control.held_pose import MAX_AGE

_TUNED_ENCODER_NAME = "tuned_encoder.onnx"
_EXAMPLE_BATCH_SIZES = (5, 1, 64)

# The descriptions are stored in the file's metadata.
INPUT_DESCRIPTIONS = {
    "base_from_part": "(B, 4, 4) the mesh's pose in the arm's base frame, metres",
    "confidence": "(B,) the encoder's confidence in that pose; 0 if the part is unseen, and the arm then holds still",
    "age": "(B,) seconds since that pose was seen",
    "joint_positions": "(B, J) radians, or metres for a slide, in the order of joint_names",
    "imu": "(B, 6) acceleration in m/s^2 and spin in rad/s, in the tool's frame",
    "loads": "(B, J) each servo's torque as a fraction of its limit, of either sign; NaN if the sensor has failed",
    "ranges": "(B, R) metres along each of the scanner's beams; 0 or inf without a return; NaN if it has failed",
    "features": "(B, C) the encoder's, for the close view in which that pose was seen",
    "state": "(B, S) zeros at the first step of an attempt, and then the last next_state",
}
OUTPUT_DESCRIPTIONS = {
    "joint_targets": "(B, J) like joint_positions, within joint_limits",
    "next_state": "(B, S)",
}


def export_policy(checkpoint: PolicyCheckpoint, path: Path) -> float:
    """Writes the ONNX file, and returns the largest mismatch between it and the checkpoint.

    An encoder that was fine-tuned with the policy is written beside it.
    """
    config = build(PolicyConfig, checkpoint["config"], "the checkpoint")
    workcell = stored_workcell(checkpoint, "the checkpoint")
    in_loop = checkpoint.get("in_loop")
    mean_features = in_loop["usual_features"] if in_loop else []

    interface = Interface(workcell, config.task, config.memory)
    policy = Policy(interface, config.ppo.hidden, checkpoint["ppo"]["actor_state_dict"], len(mean_features))
    if in_loop and policy.correction:
        policy.correction.load_state_dict(in_loop["correction"])

    encoder_path = config.encoder
    encoder_sha256 = checkpoint["encoder_sha256"]
    if in_loop and "encoder" in in_loop:
        encoder_path = path.with_name(_TUNED_ENCODER_NAME)
        export_encoder(in_loop["encoder"], encoder_path)
        encoder_sha256 = sha256(encoder_path)
        say(f"Wrote {encoder_path}, the encoder as this policy tuned it. Use the two together.")

    examples = _example_inputs(workcell, len(mean_features), policy.state_size)
    outputs = ["joint_targets", "next_state"] if policy.state_size else ["joint_targets"]
    metadata = policy_metadata(checkpoint, config, workcell)
    metadata["inputs"] = {name: INPUT_DESCRIPTIONS[name] for name in examples[0]}
    metadata["outputs"] = {name: OUTPUT_DESCRIPTIONS[name] for name in outputs}
    metadata["encoder"] = str(encoder_path)
    metadata["encoder_sha256"] = encoder_sha256
    metadata["usual_features"] = mean_features
    describe_last_targets(metadata, interface)
    dynamic_axes = {name: {0: "B"} for name in examples[0]}
    return write_graph(path, policy, examples, dynamic_axes, outputs, metadata)


def policy_metadata(checkpoint: PolicyCheckpoint, config: PolicyConfig, workcell: Workcell) -> PolicyMetadata:
    """The metadata that every policy has. The caller describes the graph's inputs and outputs."""
    arm = workcell.arm
    return {
        "kind": "policy",
        "format_version": FORMAT_VERSION,
        "inputs": {},
        "outputs": {},
        "joint_names": arm.joint_names,
        "joint_units": "rad",
        "sliding_joints": [name for name, unit in zip(arm.joint_names, arm.units, strict=True) if unit != 1],
        "joint_limits": arm.limits.tolist(),
        "home": workcell.home.tolist(),
        "control_hz": config.task.control_hz,
        "camera_hz": config.task.camera_hz,
        "table_height": workcell.known_table,
        "camera_link": workcell.camera_chain.to_stored() if workcell.camera_chain else None,
        "task": config.task.name,
        "task_config": to_stored(config.task),
        "encoder": str(config.encoder),
        "encoder_sha256": checkpoint["encoder_sha256"],
        "cell": workcell.to_stored(),
        "ranges": to_stored(config.randomization.initial_ranges),
        # A checkpoint may hold tensors here, and JSON needs lists.
        "sight": PerceptionNoiseModel.from_stored(checkpoint["sight"]).to_stored(),
        "usual_features": [],
        "camera": checkpoint["camera"],
        "mesh": checkpoint["mesh"],
        "link_hulls": arm.link_hulls.to_stored(),
    }


def describe_last_targets(metadata: PolicyMetadata, interface: ArmInterface) -> None:
    """Says where the state keeps the targets of integrated actions, which the runtime replaces by those it sent."""
    if interface.task.actions == "integrated":
        metadata["last_targets_column"] = interface.history_size - interface.num_joints - 1


def _example_inputs(workcell: Workcell, feature_count: int, state_size: int) -> list[Inputs]:
    """Random batches of several sizes, with only the inputs that this policy reads."""
    rng = np.random.default_rng(0)
    lower_limits, upper_limits = workcell.arm.limits.T
    optional_widths = {**workcell.sensor_sizes, "features": feature_count, "state": state_size}

    examples = []
    for batch_size in _EXAMPLE_BATCH_SIZES:
        poses = [rigid(random_rotation(rng), rng.uniform(-0.1, 0.5, 3)) for _ in range(batch_size)]
        inputs = {
            "base_from_part": np.array(poses),
            "confidence": rng.uniform(-0.2, 1, batch_size).clip(0),  # Some are 0, for a part that is unseen.
            "age": rng.uniform(0, MAX_AGE, batch_size),
            "joint_positions": rng.uniform(lower_limits, upper_limits, (batch_size, len(workcell.home))),
        }
        for name, width in optional_widths.items():
            if width:
                inputs[name] = rng.uniform(-0.2, 0.2, (batch_size, width))
        examples.append({name: value.astype(np.float32) for name, value in inputs.items()})
    return examples
