"""The further cameras of `predict --view`, whose frames join the first camera's in one pose."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.evaluate.sources import SourceFrame, read_source
from perception.formats.calibrations import read_calibration
from perception.formats.cameras import check_frame_size
from perception.formats.depth import DepthReader
from perception.formats.recordings import is_recording
from perception.geometry.poses import invert
from perception.runtime.pose.estimator import PoseEstimator, SearchResult
from perception.runtime.pose.multiview import CameraView, join_estimates


class ViewSource(NamedTuple):
    source: Path
    calibration: Path
    """A calibration.json of a fixed camera."""


class MoreViews:
    """Reads the further sources in step with the first, which must all have frames of the same names."""

    def __init__(
        self, first_source: Path, first_calibration: Path | None, others: Sequence[ViewSource], depths: DepthReader
    ) -> None:
        if first_calibration is None:
            raise UserError("--view needs the first camera's pose too. Give its calibration.json with --camera.")
        views = [ViewSource(first_source, first_calibration), *others]
        for view in views:
            require(
                view.source.exists() or is_recording(view.source),
                f"{view.source} does not exist. With --view, give images or recordings, and not live cameras.",
            )
        self._base_from_cameras = [_fixed_camera_pose(view.calibration) for view in views]
        self._others = others
        self._streams = [read_source(view.source, view.calibration, depths) for view in others]

    def estimate(self, estimator: PoseEstimator, frame: SourceFrame, min_confidence: float) -> SearchResult:
        """Returns the joint pose for the first camera's next frame, in that camera's coordinates."""
        frames = [frame, *self._frames_with(frame)]
        views = [
            CameraView(each.rgb, each.camera, base_from_camera, each.depth)
            for each, base_from_camera in zip(frames, self._base_from_cameras, strict=True)
        ]
        results = [
            estimator.estimate_reported(view.frame, view.camera, min_confidence, None, view.depth) for view in views
        ]
        own_estimates = [result.estimates[0] if result.estimates else None for result in results]
        joint = join_estimates(estimator, views, own_estimates)
        if joint is None:
            return SearchResult([], max(result.best_confidence for result in results))
        estimate = joint.estimates[0]
        if estimate is None:  # Only the others see the part, so its mask here is empty.
            other = next(estimate for estimate in joint.estimates if estimate is not None)
            nothing_visible = replace(other.correspondences, mask=np.zeros_like(other.correspondences.mask))
            estimate = replace(other, camera=frame.camera, correspondences=nothing_visible)
        camera_from_part = invert(self._base_from_cameras[0]) @ joint.world_from_part
        estimate = replace(estimate, camera_from_part=camera_from_part, confidence=joint.confidence)
        return SearchResult([estimate], joint.confidence)

    def _frames_with(self, first: SourceFrame) -> list[SourceFrame]:
        frames = []
        for view, stream in zip(self._others, self._streams, strict=True):
            frame = next(stream, None)
            is_single_image = view.source.is_file() and not is_recording(view.source)
            if frame is None or not (is_single_image or _stem(frame) == _stem(first)):
                found = "no more frames" if frame is None else frame.name
                raise UserError(
                    f"Where the first source has {first.name}, {view.source} has {found}. "
                    "Give each camera's frame of one moment the same name."
                )
            check_frame_size(frame.rgb, frame.camera, f"{view.source}: {frame.name}")
            frames.append(frame)
        return frames


def _stem(frame: SourceFrame) -> Path:
    return Path(frame.name).with_suffix("")


def _fixed_camera_pose(path: Path) -> np.ndarray:
    calibration = read_calibration(path)
    require(calibration.link is None, f"{path} is for a camera on the arm. --view takes only fixed cameras.")
    return calibration.mount_from_camera
