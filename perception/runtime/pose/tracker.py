"""Follows the part from frame to frame: one close look while it is in sight, and a search while it is not."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from perception.errors import require
from perception.geometry.camera import Camera
from perception.geometry.outline import RecentOutlines
from perception.geometry.poses import invert, transform
from perception.runtime.control.held_pose import MAX_AGE
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import FINAL_CROPS, MIN_CONFIDENCE, PoseEstimator
from perception.runtime.pose.particle_filter import ParticleFilter

_OFF_CENTRE = 0.2  # Diameters, beyond which a look is taken again.
_WEAK, _SECONDS_BETWEEN_DOUBTS = 0.4, 1.0  # A lock this unsure may be on a look-alike.


@dataclass(frozen=True)
class Track:
    state: Literal["searching", "tracking", "hidden"]
    time: float
    """The frame's."""
    camera_from_part: np.ndarray | None = None
    """(4, 4) filtered, or carried on while the part is hidden. None while searching."""
    estimate: Estimate | None = None
    """What this frame showed, with the filtered pose. None unless tracking."""


class Tracker:
    """`camera` may be for another size than the frames."""

    def __init__(self, estimator: PoseEstimator, camera: Camera, min_confidence: float = MIN_CONFIDENCE) -> None:
        self._estimator, self._camera, self._least = estimator, camera, min_confidence
        self.reset()

    def reset(self) -> None:
        self._rng = np.random.default_rng(0)  # Fixed, so that the same frames give the same poses.
        self._outlines = RecentOutlines()
        self._filter: ParticleFilter | None = None
        self._stray: np.ndarray | None = None
        """Where the last frame showed the part, if the filter could not explain that."""
        self._frames, self._time, self._seen, self._searched = 0, -np.inf, -np.inf, -np.inf

    def update(self, frame: CameraFrame, world_from_camera: np.ndarray | None = None) -> Track:
        """Give a camera that moves its pose (4, 4), so that its motion is not taken for the part's."""
        require(isinstance(frame, CameraFrame), 'State the colour order: update(CameraFrame(pixels, "bgr")).')
        require(frame.time >= self._time, "A frame is older than the one before it. Give them in order, or reset().")
        eye = np.eye(4) if world_from_camera is None else world_from_camera
        if frame.time - self._seen > MAX_AGE:
            self._filter = None
        if self._filter:
            self._filter.predict(frame.time - self._time)
        estimate = self._find(frame, invert(eye))
        taken = self._take(estimate, eye)
        self._frames, self._time = self._frames + 1, frame.time
        if self._filter is None:
            return Track("searching", frame.time)
        pose = invert(eye) @ self._filter.pose
        if not taken or estimate is None:
            return Track("hidden", frame.time, pose)
        self._seen = frame.time
        return Track("tracking", frame.time, pose, replace(estimate, camera_from_part=pose))

    def _expected(self) -> np.ndarray | None:
        """The centre (3,), in the world."""
        if self._stray is not None or self._filter is None:
            return self._stray
        if self._seen < self._time and self._frames % 2:  # It may have stopped, or not.
            return self._filter.likely_centre()
        return transform(self._filter.pose, self._estimator.part.centre)

    def _find(self, frame: CameraFrame, camera_from_world: np.ndarray) -> Estimate | None:
        estimator, rgb, camera, expected = self._estimator, frame.rgb, frame.lens(self._camera), self._expected()
        found = None if expected is None else self._follow(rgb, camera, transform(camera_from_world, expected))
        confidence = found.confidence if found else 0.0
        doubted = confidence < _WEAK and frame.time - self._searched > _SECONDS_BETWEEN_DOUBTS
        if confidence < self._least or doubted:
            self._searched = frame.time
            rivals = [found, estimator.detect_quickly(rgb, camera, self._frames)]
            found = max(filter(None, rivals), key=lambda it: it.confidence, default=None)
        return (
            estimator.refine(rgb, camera, found, self._outlines) if found and found.confidence >= self._least else None
        )

    def _follow(self, rgb: np.ndarray, camera: Camera, centre: np.ndarray) -> Estimate | None:
        """The looks take turns, so that their errors cancel in the filter."""
        part, found = self._estimator.part, None
        for _ in range(2):
            if centre[2] <= 0:
                break
            found = self._estimator.estimate_from_crops(
                rgb, camera, centre, [FINAL_CROPS[self._frames % len(FINAL_CROPS)]]
            )
            if found is None or found.confidence < self._least / 3:
                break
            aimed, centre = centre / np.linalg.norm(centre), transform(found.camera_from_part, part.centre)
            if np.linalg.norm(centre - aimed * (aimed @ centre)) < _OFF_CENTRE * part.diameter:
                break
        return found

    def _take(self, estimate: Estimate | None, eye: np.ndarray) -> bool:
        """One sighting that the filter cannot explain is passed over. At the second in a row it starts again."""
        strayed, self._stray = self._stray is not None, None
        if estimate is None:
            return False
        sighting = eye @ estimate.camera_from_part, eye[:3, 3], estimate.confidence
        if self._filter and self._filter.correct(*sighting):
            return True
        if self._filter and not strayed:
            self._stray = transform(sighting[0], self._estimator.part.centre)
            return False
        self._filter = ParticleFilter(self._estimator.part, *sighting, self._rng)
        return True
