"""Estimates the state in every frame of a source with a visuomotor encoder, and writes a CSV and overlays."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.evaluate.overlay import check_overlay_folder, overlay_keypoints, picture_name
from perception.evaluate.whole_frames import FrameReader, WholeFrame
from perception.formats.files import announce_replacing
from perception.formats.image_folders import LABELS
from perception.formats.images import write_image
from perception.runtime.visuomotor import MIN_PRESENCE, EncodedImages, OnnxVisuomotorEncoder

_MAX_SHOWN_LABELS = 7  # A workcell's two positions and its jaw gap. The CSV has all.


class StatePrediction(NamedTuple):
    name: str
    """Of the frame."""
    state: dict[str, float]
    unseen: list[str]
    """The keypoints that were not found in the frame. The state that follows from them is a guess."""


def predict_states(
    encoder: OnnxVisuomotorEncoder, source: Path, camera: Path | None, table: Path | None, overlays: Path | None
) -> Iterator[StatePrediction]:
    """Yields each frame's estimates, once they have been written.

    Args:
        encoder: The encoder to run.
        source: An image, a folder, a BOP scene, a dataset, a recording, or a live camera's number.
        camera: The source's intrinsics, if known. They are only compared with the training's.
        table: A CSV file, for a `file` column and one for each state label.
        overlays: A folder for the frames with their keypoints drawn on.
    """
    require(
        encoder.state_names or encoder.keypoint_names or overlays,
        f"{encoder.path} was trained without labels, so it estimates no state. Use its features in a trainer, or "
        "draw its keypoints with --overlay.",
    )
    check_overlay_folder(overlays, source)
    _check_table_path(table, source)
    with ExitStack() as stack:
        writer = None
        for frame in FrameReader(encoder, source, camera):
            encoded = frame.encode(encoder)
            state = dict(zip(encoder.state_names, encoded.state[0].tolist(), strict=True))

            # The file is opened only after a frame has worked, so that a wrong source leaves earlier results alone.
            if table and writer is None:
                table.parent.mkdir(parents=True, exist_ok=True)
                announce_replacing(table)
                file = stack.enter_context(table.open("w", buffering=1, newline="", encoding="utf-8"))
                writer = csv.writer(file, lineterminator="\n")
                writer.writerow(["file", *encoder.state_names])
            if writer:
                writer.writerow([frame.name, *(f"{value:.7g}" for value in state.values())])
            if overlays:
                write_overlay(overlays, encoder, frame, encoded, describe_state(state))
            yield StatePrediction(frame.name, state, _unseen(encoder.keypoint_names, encoded.presence[0]))


def _check_table_path(table: Path | None, source: Path) -> None:
    if table is None or table.name != LABELS or not table.exists():
        return
    is_of_source = source.resolve().is_relative_to(table.resolve().parent)
    require(not is_of_source, f"{table} holds the labels of these images. Give --csv another name.")


def _unseen(names: Sequence[str], presence: np.ndarray) -> list[str]:
    return [name for name, probability in zip(names, presence, strict=True) if probability < MIN_PRESENCE]


def describe_state(state: Mapping[str, float], truth: Mapping[str, float] | None = None) -> list[str]:
    """The first few labels, each as its name, its estimate and, given `truth`, its true value."""
    names = [name for name in state if not name.startswith("part_width_")][:_MAX_SHOWN_LABELS]
    if truth is None:
        return [f"{name} {state[name]:.3f}" for name in names]
    return [f"{name} {state[name]:.3f} (label {truth[name]:.3f})" for name in names]


def write_overlay(
    folder: Path, encoder: OnnxVisuomotorEncoder, frame: WholeFrame, encoded: EncodedImages, captions: Sequence[str]
) -> None:
    """`encoded` is that of `frame` alone."""
    picture = overlay_keypoints(
        frame.rgb,
        encoded.keypoints[0],
        encoded.presence[0],
        encoder.keypoint_names,
        captions,
        encoded.learned_keypoints[0],
    )
    write_image(folder / picture_name(frame.name, ".jpg"), picture)
