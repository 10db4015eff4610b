"""Scores a visuomotor encoder's state on labelled images: a folder with a labels.csv, or a workcell dataset."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from typing_extensions import TypedDict  # Pydantic validates only this one before Python 3.12.

from perception.console import track
from perception.errors import UserError, require
from perception.evaluate.overlay import check_overlay_folder
from perception.evaluate.state_predictions import describe_state, write_overlay
from perception.evaluate.whole_frames import FrameReader, WholeFrame
from perception.formats.bop import Frame
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.image_folders import LABELS, read_labels
from perception.formats.images import read_images
from perception.formats.workcell_labels import WorkcellInfo
from perception.geometry.poses import transform
from perception.runtime.visuomotor import OnnxVisuomotorEncoder

_POSITION_LABELS = ("part_x", "part_y", "part_z", "part_link_x", "part_link_y", "part_link_z")


class LabelScores(TypedDict):
    """Absolute errors, in the label's units."""

    count: int
    """The images that have this label."""
    mean_error: float
    median_error: float
    constant_error: float
    """The mean error of always answering these labels' median, which is the best that can be done blind."""


class StateScores(TypedDict):
    images: int
    position_labels: list[str]
    """The part's coordinates that are both estimated and labelled. A position error is the distance over these."""
    mean_position_error_m: float | None
    """None if there are no such labels."""
    median_position_error_m: float | None
    position_errors_m: list[float]
    """Of each image that has all of `position_labels`, in order."""
    labels: dict[str, LabelScores]


class _LabelledFrame(NamedTuple):
    frame: WholeFrame
    labels: dict[str, float]
    """NaN where unknown."""


def score_states(model: Path, target: Path, overlays: Path | None = None, max_images: int | None = None) -> StateScores:
    """Compares the state that a visuomotor encoder.onnx estimates with the labels of the same names.

    Args:
        model: The ONNX file.
        target: A folder with a labels.csv, or a workcell dataset, of which the frames of the file's camera are used.
        overlays: A folder for the images with their keypoints and errors drawn on.
        max_images: Uses at most this many, evenly spaced.
    """
    encoder = OnnxVisuomotorEncoder(model)
    require(encoder.state_names, f"{model} was trained without a {LABELS}, so it has no state to score.")
    require(target.is_dir(), f"{target} is not a folder. Give one with a {LABELS}, or a workcell dataset.")
    check_overlay_folder(overlays, target)
    read = _dataset_frames if is_dataset(target) else _folder_frames

    estimates = []
    truths = []
    for frame, labels in read(encoder, target, max_images):
        encoded = frame.encode(encoder)
        state = dict(zip(encoder.state_names, encoded.state[0].tolist(), strict=True))
        estimates.append(encoded.state[0])
        truths.append([labels.get(name, math.nan) for name in encoder.state_names])
        if overlays:
            write_overlay(overlays, encoder, frame, encoded, _captions(state, labels))
    require(np.isfinite(truths).any(), f"{target} has no labelled image for the camera of {model}. Give another.")
    return compare_states(np.array(estimates), np.array(truths), encoder.state_names)


def compare_states(estimates: np.ndarray, truths: np.ndarray, names: Sequence[str]) -> StateScores:
    """Scores `estimates` (N, S) against `truths` (N, S), which are NaN where unknown. `names` names the columns."""
    errors = np.abs(estimates - truths)
    is_known = np.isfinite(truths)
    labels: dict[str, LabelScores] = {}
    for column, name in enumerate(names):
        rows = is_known[:, column]
        if rows.any():
            values = truths[rows, column]
            labels[name] = {
                "count": int(rows.sum()),
                "mean_error": float(errors[rows, column].mean()),
                "median_error": float(np.median(errors[rows, column])),
                "constant_error": float(np.abs(values - np.median(values)).mean()),
            }

    position_labels = [name for name in _POSITION_LABELS if name in labels]
    columns = [names.index(name) for name in position_labels]
    has_position = is_known[:, columns].all(axis=1) & bool(columns)
    distances = np.linalg.norm(errors[has_position][:, columns], axis=1)
    return {
        "images": len(truths),
        "position_labels": position_labels,
        "mean_position_error_m": float(distances.mean()) if len(distances) else None,
        "median_position_error_m": float(np.median(distances)) if len(distances) else None,
        "position_errors_m": distances.tolist(),
        "labels": labels,
    }


def describe_states(scores: StateScores) -> list[str]:
    """The headline of the scores, in words."""
    mean = scores["mean_position_error_m"]
    median = scores["median_position_error_m"]
    if mean is None or median is None:
        return [f"Scored {scores['images']} images."]
    return [
        f"Position error on {len(scores['position_errors_m'])} images ({', '.join(scores['position_labels'])}): "
        f"mean {100 * mean:.2f} cm, median {100 * median:.2f} cm."
    ]


def label_table(scores: StateScores) -> list[list[str]]:
    """A header, and a row for each label."""
    rows = [["Label", "Images", "Mean error", "Median error", "Mean error of a constant"]]
    for name, label in scores["labels"].items():
        errors = (label["mean_error"], label["median_error"], label["constant_error"])
        rows.append([name, str(label["count"]), *(f"{error:.3g}" for error in errors)])
    return rows


def _captions(state: Mapping[str, float], labels: Mapping[str, float]) -> list[str]:
    labelled = {name: value for name, value in state.items() if math.isfinite(labels.get(name, math.nan))}
    return describe_state(labelled, labels)


def _evenly_spaced(count: int, max_count: int | None) -> list[int]:
    return np.linspace(0, count - 1, min(count, max_count or count)).round().astype(int).tolist()


def _folder_frames(encoder: OnnxVisuomotorEncoder, folder: Path, max_images: int | None) -> Iterator[_LabelledFrame]:
    path = folder / LABELS
    expected_columns = ", ".join(encoder.state_names)
    require(path.is_file(), f"{folder} has no {LABELS}. Add one with a file column and any of: {expected_columns}.")
    table = read_labels(path)
    require(
        set(table.names) & set(encoder.state_names),
        f"{path} has none of the encoder's labels. Name its columns after them: {expected_columns}.",
    )
    rows = {table.files[index]: table.values[index] for index in _evenly_spaced(len(table.files), max_images)}
    reader = FrameReader(encoder, folder)
    for file, rgb in track(read_images(list(rows)), "Scoring", len(rows)):
        labels = dict(zip(table.names, rows[file].tolist(), strict=True))
        yield _LabelledFrame(reader.from_file(file, rgb), labels)


def _dataset_frames(encoder: OnnxVisuomotorEncoder, folder: Path, max_images: int | None) -> Iterator[_LabelledFrame]:
    dataset = Dataset(folder)
    workcell = dataset.workcell
    if workcell is None:
        raise UserError(f"{folder} is a pose encoder's dataset. Render one with --observation pixels.")
    reader = FrameReader(encoder, folder)
    camera_index = encoder.metadata["camera_index"]
    require(
        camera_index < len(workcell.cameras),
        f"{encoder.path} is for camera {camera_index}, which {folder} lacks. Render the encoder's own workcell.",
    )
    # Each moment is stored from each camera in turn, in all its appearances.
    cameras_of_frames = np.arange(len(dataset)) // dataset.appearances % len(workcell.cameras)
    indices = np.flatnonzero(cameras_of_frames == camera_index)
    chosen = indices[_evenly_spaced(len(indices), max_images)].tolist()
    for index in track(chosen, "Scoring", len(chosen)):
        frame = dataset[index]
        whole_frame = WholeFrame(f"{index:06d}", frame.rgb, frame.depth)
        nominal_camera = workcell.cameras[camera_index].camera
        yield _LabelledFrame(reader.checked(whole_frame, nominal_camera), _frame_labels(frame, workcell))


def _frame_labels(frame: Frame, workcell: WorkcellInfo) -> dict[str, float]:
    """A frame's state by name, without what cannot be seen: a hidden part, or a keypoint outside the image."""
    assert frame.workcell is not None
    labels = dict(zip(workcell.state_names, frame.workcell.state.tolist(), strict=True))
    mounted = workcell.cameras[frame.workcell.camera_index]
    height, width = frame.rgb.shape[:2]
    is_part_visible = any(instance.visible.any() for instance in frame.instances)
    for name, (x, y, depth) in zip(workcell.keypoint_names, frame.workcell.keypoints, strict=True):
        is_in_image = -0.5 <= x <= width - 0.5 and -0.5 <= y <= height - 0.5
        if not is_in_image or (name == "part" and not is_part_visible):
            labels = {label: value for label, value in labels.items() if not label.startswith(f"{name}_")}
        elif mounted.link is not None:
            in_link_frame = transform(mounted.mount_from_camera, frame.camera.rays(np.array([[x, y]])) * depth)[0]
            labels |= {f"{name}_link_{axis}": float(value) for axis, value in zip("xyz", in_link_frame, strict=True)}
    return labels
