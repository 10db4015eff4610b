"""Estimates poses in every frame of a source, and writes them as BOP or COCO results, a table, overlays and masks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import TextIO

from perception.errors import require
from perception.evaluate.more_views import MoreViews, ViewSource
from perception.evaluate.overlay import check_overlay_folder, overlay, overlay_all, picture_name
from perception.evaluate.sources import SourceFrame, read_source
from perception.formats.bop import bounding_box, result_line, results_file
from perception.formats.cameras import check_frame_size
from perception.formats.coco_results import CocoResult, CocoResults, coco_results
from perception.formats.depth import DepthReader
from perception.formats.images import write_image
from perception.formats.pose_tables import PoseTable, pose_table
from perception.formats.shards import encode_mask
from perception.geometry.raster import draw_depth
from perception.runtime.pose.estimate import Estimate, instance_map
from perception.runtime.pose.estimator import PoseEstimator, SearchResult


@dataclass(frozen=True)
class Outputs:
    """Where the results go."""

    csv: Path | None = None
    """A file for the poses, in BOP's results format."""
    poses: Path | None = None
    """A file for the poses in metres and quaternions, with each frame's time."""
    coco: Path | None = None
    """A file for the boxes and masks, in COCO's results format."""
    overlays: Path | None = None
    """A folder for the frames with their estimates drawn on."""
    masks: Path | None = None
    """A folder for instance masks, whose pixels are N on a frame's Nth estimate."""

    def check(self, source: Path) -> None:
        files = {"--csv": self.csv, "--poses": self.poses, "--coco": self.coco}
        for (first_flag, first), (second_flag, second) in combinations(files.items(), 2):
            require(
                not (first and second and first.resolve() == second.resolve()),
                f"{first_flag} and {second_flag} are both {second}. Give two files, or leave one out.",
            )
        check_overlay_folder(self.overlays, source)
        check_overlay_folder(self.masks, source)


def predict(
    estimator: PoseEstimator,
    source: Path,
    camera: Path | None,
    outputs: Outputs,
    min_confidence: float,
    plane: Sequence[float] | None = None,
    ignores_depth: bool = False,
    views: Sequence[ViewSource] = (),
) -> Iterator[tuple[SourceFrame, SearchResult]]:
    """Yields each frame with its estimates, once those have been written.

    Args:
        estimator: The encoder to run.
        source: An image, a folder, a BOP scene, a recording, a live camera's number, or a RealSense.
        camera: A file of intrinsics, or None for the source's own.
        outputs: The files and folders to write.
        min_confidence: Estimates below this are not reported.
        plane: The table (4,) in the camera frame, in metres. A pose near it is projected onto it.
        ignores_depth: Whether an RGB encoder leaves the source's depth unused.
        views: Further cameras. With any, `camera` is a calibration.json.
    """
    for checked_source in (source, *(view.source for view in views)):
        outputs.check(checked_source)
    depths = DepthReader(estimator.input_spec.inputs, ignores_depth)
    more_views = None
    if views:
        require(not estimator.reports_all, "--view is for an encoder of one part, and one copy of it.")
        require(plane is None, "Several cameras measure the distance themselves. Leave out --plane.")
        more_views = MoreViews(source, camera, views, depths)

    with ExitStack() as stack:
        results = None
        table = None
        detections = None
        for frame in read_source(source, camera, depths):
            check_frame_size(frame.rgb, frame.camera, f"{source}: {frame.name}")
            started = time.perf_counter()
            if more_views:
                result = more_views.estimate(estimator, frame, min_confidence)
            else:
                result = estimator.estimate_reported(frame.rgb, frame.camera, min_confidence, plane, frame.depth)
            seconds = time.perf_counter() - started

            # The files are opened only after a frame has worked, so that a wrong source leaves earlier results alone.
            if outputs.csv:
                results = results or stack.enter_context(results_file(outputs.csv))
                _write_results(results, frame, result.estimates, seconds)
            if outputs.poses:
                table = table or stack.enter_context(pose_table(outputs.poses))
                _write_rows(table, frame, result.estimates)
            if outputs.coco:
                detections = detections or stack.enter_context(coco_results(outputs.coco))
                _write_detections(detections, estimator, frame, result.estimates, seconds)
            if outputs.overlays or outputs.masks:
                _write_pictures(estimator, frame, result.estimates, outputs.overlays, outputs.masks)
            yield frame, result


def _write_detections(
    detections: CocoResults, estimator: PoseEstimator, frame: SourceFrame, estimates: list[Estimate], seconds: float
) -> None:
    """As in BOP's tasks, the box is amodal and the mask is what is visible."""
    for estimate in estimates:
        part = estimator.for_part(estimate.object_id).part
        silhouette = draw_depth(part, estimate.camera_from_part, frame.camera) > 0
        if silhouette.any():
            detections.add(
                CocoResult(
                    scene_id=frame.scene_id,
                    image_id=frame.image_id,
                    category_id=estimate.object_id,
                    score=round(estimate.confidence, 4),
                    bbox=bounding_box(silhouette),
                    segmentation=encode_mask(estimate.mask),
                    time=round(seconds, 4),
                )
            )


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
