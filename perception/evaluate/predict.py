"""Estimates poses in every frame of a source, and writes them as BOP results, a table, overlays and masks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from perception.errors import require
from perception.evaluate.overlay import check_overlay_folder, overlay, overlay_all, picture_name
from perception.evaluate.sources import SourceFrame, read_source
from perception.formats.bop import result_line, results_file
from perception.formats.cameras import check_frame_size
from perception.formats.images import write_image
from perception.formats.pose_tables import PoseTable, pose_table
from perception.runtime.pose.estimate import Estimate, instance_map
from perception.runtime.pose.estimator import PoseEstimator


def predict(
    estimator: PoseEstimator,
    source: Path,
    camera: Path | None,
    csv: Path | None,
    overlays: Path | None,
    min_confidence: float,
    plane: Sequence[float] | None = None,
    masks: Path | None = None,
    poses: Path | None = None,
) -> Iterator[tuple[SourceFrame, list[Estimate]]]:
    """Yields each frame with its estimates, once those have been written.

    Args:
        estimator: The encoder to run.
        source: An image, a folder, a BOP scene, a recording, or a live camera's number.
        camera: A file of intrinsics, or None for the source's own.
        csv: A file for the poses, in BOP's results format.
        overlays: A folder for the frames with their estimates drawn on.
        min_confidence: Estimates below this are not reported.
        plane: The table (4,) in the camera frame, in metres. A pose near it is projected onto it.
        masks: A folder for instance masks, whose pixels are N on a frame's Nth estimate.
        poses: A file for the poses in metres and quaternions, with each frame's time.
    """
    require(
        not (csv and poses and csv.resolve() == poses.resolve()),
        f"--csv and --poses are both {poses}. Give two files, or leave one out.",
    )
    check_overlay_folder(overlays, source)
    check_overlay_folder(masks, source)
    with ExitStack() as stack:
        results = None
        table = None
        for frame in read_source(source, camera, estimator.input_spec.inputs):
            check_frame_size(frame.rgb, frame.camera, f"{source}: {frame.name}")
            started = time.perf_counter()
            estimates = estimator.estimate_reported(frame.rgb, frame.camera, min_confidence, plane, frame.depth)
            seconds = time.perf_counter() - started

            # The files are opened only after a frame has worked, so that a wrong source leaves earlier results alone.
            if csv and results is None:
                results = stack.enter_context(results_file(csv))
            if poses and table is None:
                table = stack.enter_context(pose_table(poses))
            if results:
                _write_results(results, frame, estimates, seconds)
            if table:
                _write_rows(table, frame, estimates)
            if overlays or masks:
                _write_pictures(estimator, frame, estimates, overlays, masks)
            yield frame, estimates


def _write_results(results: TextIO, frame: SourceFrame, estimates: list[Estimate], seconds: float) -> None:
    for estimate in estimates:
        line = result_line(
            frame.scene_id, frame.image_id, estimate.object_id, estimate.confidence, estimate.camera_from_part, seconds
        )
        results.write(line)


def _write_rows(table: PoseTable, frame: SourceFrame, estimates: list[Estimate]) -> None:
    for estimate in estimates:
        table.add(frame.name, frame.time_ns, estimate.object_id, estimate.confidence, estimate.camera_from_part)


def _write_pictures(
    estimator: PoseEstimator, frame: SourceFrame, estimates: list[Estimate], overlays: Path | None, masks: Path | None
) -> None:
    foreground = estimator.segment(frame.rgb, frame.camera, frame.depth) if estimator.reports_all else None
    instances = instance_map(estimates, frame.camera, foreground)
    if masks:
        write_image(masks / picture_name(frame.name, ".png"), instances)
    if overlays:
        if estimator.reports_all:
            picture = overlay_all(frame.rgb, frame.camera, estimator.parts, estimates, instances)
        else:
            picture = overlay(frame.rgb, frame.camera, estimator.part, estimates[0] if estimates else None)
        write_image(overlays / picture_name(frame.name, ".jpg"), picture)
