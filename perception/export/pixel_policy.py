"""Exports a pixel policy as one policy.onnx, from camera frames and joint positions to joint targets."""

from pathlib import Path

import numpy as np
import torch

from perception.encoder.visuomotor import VisuomotorEncoder
from perception.export.graph import Inputs, write_graph
from perception.export.policy import INPUT_DESCRIPTIONS, OUTPUT_DESCRIPTIONS, describe_last_targets, policy_metadata
from perception.formats.configs import build, to_stored
from perception.formats.pixel_policy_metadata import PixelPolicyMetadata, PolicyCamera
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.policy.checkpoint import PolicyCheckpoint
from perception.policy.config import PolicyConfig
from perception.policy.pixel_actor import PixelInterface, PixelPolicy, depth_input
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.layout import stored_workcell
from perception.robot.envs.pixel_episodes import image_input
from perception.robot.model.workcell import Workcell

_EXAMPLE_BATCH_SIZE = 3
_EXAMPLE_JOINT_SPREAD = 0.1  # Radians each way from home.

# The descriptions are stored in the file's metadata.
_CAMERA_DESCRIPTIONS = {
    "images": "(B, H, W, 3) uint8 RGB at any size: the camera's newest whole frame, given again until the next arrives",
    "depth": "(B, H, W) metres, for that frame; 0 where there is no reading",
}
_NEXT_STATE_DESCRIPTION = (
    "(B, S) Columns 0 to 2 are the part's estimated centre, in metres in the base frame. Column 3 is 0 until the part "
    "has been seen, and the arm holds still until then. Column 4 is the seconds since a camera showed it."
)


def export_pixel_policy(checkpoint: PolicyCheckpoint, path: Path) -> float:
    """Writes the ONNX file, and returns the largest mismatch between it and the checkpoint."""
    config = build(PolicyConfig, checkpoint["config"], "the checkpoint")
    workcell = stored_workcell(checkpoint, "the checkpoint")
    encoder = VisuomotorEncoder.rebuild(checkpoint["pixels"]["encoder"])
    interface = PixelInterface(workcell, config, encoder.feature_dim)
    policy = PixelPolicy(encoder, interface, config.ppo.hidden, checkpoint["ppo"]["actor_state_dict"]).eval()

    cameras = _describe_cameras(encoder.spec, interface.reads_depth)
    descriptions = {}
    dynamic_axes = {}
    for index, camera in enumerate(cameras):
        for kind, name in (("images", camera["image_input"]), ("depth", camera["depth_input"])):
            if name:
                descriptions[name] = _CAMERA_DESCRIPTIONS[kind]
                dynamic_axes[name] = {0: "B", 1: f"H{index or ''}", 2: f"W{index or ''}"}
    descriptions["joints"] = INPUT_DESCRIPTIONS["joint_positions"]
    descriptions |= {name: INPUT_DESCRIPTIONS[name] for name in workcell.sensor_sizes}
    descriptions["state"] = INPUT_DESCRIPTIONS["state"]
    dynamic_axes = {name: dynamic_axes.get(name, {0: "B"}) for name in descriptions}

    metadata: PixelPolicyMetadata = {
        **policy_metadata(checkpoint, config, workcell),
        "inputs": descriptions,
        "outputs": {
            "joint_targets": OUTPUT_DESCRIPTIONS["joint_targets"].replace("joint_positions", "joints"),
            "next_state": _NEXT_STATE_DESCRIPTION,
        },
        "table_height": None,
        "sight": {},
        "observation": "pixels",
        "cameras": cameras,
        "appearance": checkpoint["pixels"]["appearance"],
    }
    describe_last_targets(metadata, interface)
    examples = _example_inputs(policy, workcell, cameras)
    return write_graph(path, policy, examples, dynamic_axes, list(metadata["outputs"]), metadata)


def _describe_cameras(spec: VisuomotorSpec, first_has_depth: bool) -> list[PolicyCamera]:
    assert spec.workcell is not None
    return [
        PolicyCamera(
            image_input=image_input(index),
            depth_input=depth_input(index) if spec.inputs != "rgb" or (first_has_depth and index == 0) else None,
            link=mounted.link,
            mount_from_camera=mounted.mount_from_camera.tolist(),
            camera=to_stored(mounted.camera),
        )
        for index, mounted in enumerate(spec.workcell.cameras)
    ]


def _example_inputs(policy: PixelPolicy, workcell: Workcell, cameras: list[PolicyCamera]) -> list[Inputs]:
    """Three successive steps, at two image sizes and two batch sizes.

    The frames are rendered, since in noise a heatmap has no clear peak, and rounding would decide its keypoint.
    """
    rng = np.random.default_rng(0)
    spec = policy.encoder.spec
    arm = workcell.arm
    env_ids = np.arange(_EXAMPLE_BATCH_SIZE)
    base_from_part = np.array([workcell.place_part(rng) for _ in env_ids])
    renderer = BatchRenderer(workcell, None, len(env_ids), rng, size=(spec.width, spec.height))
    renderer.reset(env_ids, base_from_part, rng)

    examples = []
    state = np.zeros((len(env_ids), policy.interface.history_size), np.float32)
    for enlargement, batch_size in ((2, len(env_ids)), (1, len(env_ids)), (3, 1)):
        offsets = rng.uniform(-_EXAMPLE_JOINT_SPREAD, _EXAMPLE_JOINT_SPREAD, (len(env_ids), len(workcell.home)))
        joints = arm.clip_to_limits(workcell.home + offsets * arm.units)
        inputs = {}
        for index, camera in enumerate(cameras):
            frames = renderer.render(env_ids, joints, base_from_part, index)
            inputs[camera["image_input"]] = _enlarged(frames.rgb, enlargement)
            if camera["depth_input"]:
                inputs[camera["depth_input"]] = _enlarged(frames.depth, enlargement).astype(np.float32)
        inputs["joints"] = joints.astype(np.float32)
        for name, size in workcell.sensor_sizes.items():
            inputs[name] = rng.uniform(-0.2, 0.2, (len(env_ids), size)).astype(np.float32)
        inputs["state"] = state
        examples.append({name: value[:batch_size] for name, value in inputs.items()})
        with torch.no_grad():
            state = policy(**{name: torch.from_numpy(value) for name, value in inputs.items()})[1].numpy()
    return examples


def _enlarged(images: np.ndarray, factor: int) -> np.ndarray:
    return images.repeat(factor, axis=1).repeat(factor, axis=2)
