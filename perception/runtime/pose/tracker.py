"""Tracks the part from frame to frame: with one crop while it is visible, and with the detector while it is not."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.outline import ContourCache
from perception.geometry.poses import invert, transform
from perception.runtime.aliases import keyword_alias
from perception.runtime.control.held_pose import MAX_AGE
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import MIN_CONFIDENCE, PoseEstimator
from perception.runtime.pose.particle_filter import ParticleFilter

_MAX_CROPS_PER_FRAME = 2
_MAX_CROP_OFFSET = 0.2  # Diameters. If the part is further from a crop's axis, it is cropped again.
_WEAK_CONFIDENCE = 0.4  # A track below this may be on a similar object, so the detector runs from time to time.
_REDETECTION_SECONDS = 1.0  # How often it does.


@dataclass(frozen=True)
class Track:
    """The tracker's result for one frame."""

    state: Literal["searching", "tracking", "hidden"]
    time: float
    """The frame's timestamp."""
    camera_from_part: np.ndarray | None = None
    """(4, 4) the filtered pose, which is extrapolated while the part is hidden. None while searching."""
    estimate: Estimate | None = None
    """This frame's estimate, with the filtered pose in place of its own. None unless tracking."""


class Tracker:
    """Tracks one instance of the estimator's part. The `camera` may be for another resolution than the frames'."""

    @keyword_alias(old="locator", new="estimator")
    def __init__(self, estimator: PoseEstimator, camera: Camera, min_confidence: float = MIN_CONFIDENCE) -> None:
        self._estimator = estimator
        self._camera = camera
        self._min_confidence = min_confidence
        self.reset()

    def reset(self) -> None:
        """Forgets the part and the time, so that the next frame starts a new sequence."""
        self._rng = np.random.default_rng(0)  # Fixed, so that the same frames give the same poses.
        self._contour_cache = ContourCache()
        self._filter: ParticleFilter | None = None
        self._rejected_centre: np.ndarray | None = None
        """(3,) where in the world the last frame showed the part, if the filter rejected that observation."""
        self._frame_index = 0
        self._last_frame_time = -np.inf
        self._last_tracked_time = -np.inf
        self._last_detection_time = -np.inf

    def update(self, frame: CameraFrame, world_from_camera: np.ndarray | None = None) -> Track:
        """Processes the next frame.

        For a camera that moves, give its pose (4, 4), so that its motion is not taken for the part's.
        """
        require(isinstance(frame, CameraFrame), 'State the colour order: update(CameraFrame(pixels, "bgr")).')
        require(
            frame.time >= self._last_frame_time,
            "A frame is older than the one before it. Give them in order, or reset().",
        )
        if world_from_camera is None:
            world_from_camera = np.eye(4)
        camera_from_world = invert(world_from_camera)

        if frame.time - self._last_tracked_time > MAX_AGE:
            self._filter = None
        if self._filter is not None:
            self._filter.predict(frame.time - self._last_frame_time)
        estimate = self._estimate_pose(frame, camera_from_world)
        accepted = self._update_filter(estimate, world_from_camera)
        self._frame_index += 1
        self._last_frame_time = frame.time

        if self._filter is None:
            return Track("searching", frame.time)
        camera_from_part = camera_from_world @ self._filter.pose
        if estimate is None or not accepted:
            return Track("hidden", frame.time, camera_from_part)
        self._last_tracked_time = frame.time
        return Track("tracking", frame.time, camera_from_part, replace(estimate, camera_from_part=camera_from_part))

    def _expected_centre(self) -> np.ndarray | None:
        """Returns where in the world (3,) to crop, or None if there is nothing to go by."""
        if self._rejected_centre is not None:
            return self._rejected_centre
        if self._filter is None:
            return None
        was_hidden = self._last_tracked_time < self._last_frame_time
        if was_hidden and self._frame_index % 2 == 1:  # It may or may not have stopped, so try single particles too.
            return self._filter.sample_centre()
        return transform(self._filter.pose, self._estimator.part.centre)

    def _estimate_pose(self, frame: CameraFrame, camera_from_world: np.ndarray) -> Estimate | None:
        """Crops where the part is expected, falls back on the detector, and refines the better result."""
        camera = frame.scaled_intrinsics(self._camera)
        estimator = self._estimator.with_depth(None if frame.depth is None else np.asarray(frame.depth))
        estimate = None
        expected_centre = self._expected_centre()
        if expected_centre is not None:
            estimate = self._estimate_near(estimator, frame.rgb, camera, transform(camera_from_world, expected_centre))

        confidence = 0.0 if estimate is None else estimate.confidence
        redetection_is_due = frame.time - self._last_detection_time > _REDETECTION_SECONDS
        if confidence < self._min_confidence or (confidence < _WEAK_CONFIDENCE and redetection_is_due):
            self._last_detection_time = frame.time
            detection = estimator.detect_quickly(frame.rgb, camera, self._frame_index)
            if detection is not None and (estimate is None or detection.confidence > confidence):
                estimate = detection

        if estimate is not None and estimate.confidence >= self._min_confidence:
            return estimator.refine(frame.rgb, estimate, self._contour_cache)
        return None

    def _estimate_near(
        self, estimator: PoseEstimator, rgb: np.ndarray, camera: Camera, centre: np.ndarray
    ) -> Estimate | None:
        """Estimates the pose from a crop around `centre` (3,), and from a second one if the first was badly centred."""
        part = estimator.part
        # Successive frames use different zooms and rolls, so that their errors cancel in the filter.
        crops = estimator.augmented_crops
        zoom_and_roll = crops[self._frame_index % len(crops)]
        estimate = None
        for _ in range(_MAX_CROPS_PER_FRAME):
            if centre[2] <= 0:
                break
            estimate = estimator.estimate_from_crops(rgb, camera, centre, [zoom_and_roll])
            if estimate is None or estimate.confidence < self._min_confidence / 3:
                break
            crop_axis = centre / np.linalg.norm(centre)
            centre = transform(estimate.camera_from_part, part.centre)
            offset_from_axis = np.linalg.norm(centre - crop_axis * (crop_axis @ centre))
            if offset_from_axis < _MAX_CROP_OFFSET * part.diameter:
                break
        return estimate

    def _update_filter(self, estimate: Estimate | None, world_from_camera: np.ndarray) -> bool:
        """Returns whether the filter accepted the estimate.

        One outlier is ignored. At the second in a row, the filter starts again from it.
        """
        previous_was_rejected = self._rejected_centre is not None
        self._rejected_centre = None
        if estimate is None:
            return False
        part = self._estimator.part
        world_from_part = world_from_camera @ estimate.camera_from_part
        camera_position = world_from_camera[:3, 3]
        if self._filter is not None:
            if self._filter.correct(world_from_part, camera_position, estimate.inlier_score):
                return True
            if not previous_was_rejected:
                self._rejected_centre = transform(world_from_part, part.centre)
                return False
        self._filter = ParticleFilter(part, world_from_part, camera_position, estimate.inlier_score, self._rng)
        return True
