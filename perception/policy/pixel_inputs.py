"""Opens what a pixel policy's training starts from, and checks that the encoder, dataset and workcell agree."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.encoder.checkpoint import encoder_weights
from perception.encoder.loading import is_visuomotor
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import require
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import merged, to_dict
from perception.formats.dataset import Dataset
from perception.formats.workcell_labels import WorkcellCamera
from perception.policy.checkpoint import StoredVisuomotorEncoder
from perception.policy.config import PolicyConfig
from perception.robot.config import WorkcellConfig
from perception.robot.envs.pixel_dataset import read_dataset_workcell
from perception.robot.envs.task_scene import with_task_scene
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task

_RENDER_AGAIN = "Make one with `sim2real render --observation pixels` and the policy's task, arm and workcell."
_MOUNT_TOLERANCE = 1e-4  # Metres, and radians.
_INTRINSICS_TOLERANCE = 2e-3  # Of the image's sides.


def encoder_checkpoint_path(encoder: Path) -> Path:
    """`encoder` itself, or for an ONNX file the best.ckpt that it was made from, since training needs torch."""
    if encoder.suffix != ".onnx":
        require(encoder.is_file(), f"{encoder} does not exist. Train one with `lightning fit`, or set encoder.")
        return encoder
    path = encoder.with_name("best.ckpt")
    require(path.is_file(), f"There is no best.ckpt beside {encoder}. Set encoder to the encoder's checkpoint.")
    return path


def read_policy_encoder(path: Path) -> StoredVisuomotorEncoder:
    """Reads only the encoder from its checkpoint, and refuses one that a policy cannot use."""
    checkpoint = read_checkpoint(path, "encoder")
    require(
        is_visuomotor(checkpoint),
        f"{path} holds a pose encoder. Use --observation pose, or train on `sim2real render --observation pixels`.",
    )
    spec = checkpoint["encoder"]["visuomotor"]
    require(
        spec["workcell"] is not None and "tool" in spec["keypoint_names"],
        f"{path} was not trained on a dataset of a workcell with its arm. {_RENDER_AGAIN}",
    )
    weights = {f"encoder.{name}": tensor for name, tensor in encoder_weights(checkpoint).items()}
    return {"encoder": checkpoint["encoder"], "state_dict": weights}


def open_workcell_dataset(path: Path) -> Dataset:
    dataset = Dataset(path)
    require(dataset.workcell is not None, f"{path} is not a dataset of a workcell. {_RENDER_AGAIN}")
    return dataset


def with_dataset_defaults(values: Mapping[str, Any], dataset: Path) -> dict[str, Any]:
    """A policy config's `values`, over the workcell and the task with which `dataset` was rendered."""
    workcell, task = read_dataset_workcell(open_workcell_dataset(dataset))
    defaults: dict[str, Any] = {"workcell": _non_defaults(workcell.config)}
    given_task = values.get("task", {})
    if task is not None and isinstance(given_task, Mapping) and given_task.get("name", task.name) == task.name:
        defaults["task"] = {"name": task.name} | _non_defaults(task)
    return merged(defaults, values)


def _non_defaults(config: WorkcellConfig | Task) -> dict[str, Any]:
    defaults = to_dict(type(config)())
    return {key: value for key, value in to_dict(config).items() if value != defaults[key]}


def dataset_workcell_for(config: PolicyConfig, dataset: Dataset) -> Workcell | None:
    """The workcell that the dataset shows, if the config asks for no other. The task's keys may move its objects."""
    workcell, task = read_dataset_workcell(dataset)
    has_same_task = task is not None and task.name == config.task.name
    workcell = replace(workcell, config=replace(workcell.config, sensors=config.workcell.sensors))  # Frames show none.
    # Only pose estimates are projected onto the table.
    has_same_config = replace(workcell.config, uses_table=config.workcell.uses_table) == config.workcell
    if not (has_same_task and has_same_config and config.camera is None):
        return None
    return with_task_scene(workcell, config.task)


def require_encoder_cameras(encoder: VisuomotorEncoder, workcell: Workcell, path: Path) -> None:
    """The encoder places keypoints by the calibration of its dataset's cameras, so the workcell must have those."""
    assert encoder.spec.workcell is not None
    trained = encoder.spec.workcell.cameras
    wanted = workcell.cameras
    require(
        len(trained) == len(wanted) and all(map(_is_same_camera, trained, wanted)),
        f"{path} was trained for other cameras than this workcell has. Keep the camera, workcell.mount, "
        "workcell.more_mounts and workcell.region of its dataset, and set dataset to that one. If its training found "
        "that the camera has moved, render again with that mount, and train from this encoder with model.start_from.",
    )


def _is_same_camera(first: WorkcellCamera, second: WorkcellCamera) -> bool:
    return (
        first.link == second.link
        and np.allclose(first.mount_from_camera, second.mount_from_camera, atol=_MOUNT_TOLERANCE)
        and np.allclose(_relative_intrinsics(first), _relative_intrinsics(second), atol=_INTRINSICS_TOLERANCE)
    )


def _relative_intrinsics(mounted: WorkcellCamera) -> np.ndarray:
    """The focal lengths and the principal point (2, 2) as fractions of the image's sides, which resizing keeps."""
    camera = mounted.camera
    return np.array([[camera.fx, camera.fy], [camera.cx + 0.5, camera.cy + 0.5]]) / (camera.width, camera.height)
