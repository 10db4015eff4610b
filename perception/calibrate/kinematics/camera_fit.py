"""Hand-eye calibration with no board: a fixed camera's pose and delay, and the joints' offsets, from the arm itself.

The encoder's tool keypoints give a first pose by PnP. The arm's contour is then fitted to the edges in key frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import least_squares

from perception.calibrate.kinematics.arm_shape import ArmContour, ArmShape
from perception.calibrate.kinematics.clips import MIDDLE, Clip
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, rigid, rotation_from_vector, transform
from perception.robot.model.arm import Arm
from perception.runtime.pose.edges import edge_residuals, estimate_edges, estimate_foreground

_KEYPOINT_TOLERANCES = (10.0, 3.0, 1.0)  # Pixels of the encoder's image, at which a residual counts half.
_INLIER_DISTANCE = 4.0  # Likewise.
_MAX_KEY_FRAMES = 40
_EDGE_WINDOWS = ((5.0, 4.0, 3.0), (2.0, 1.5, 1.0, 1.0))  # Pixels of a key frame. Contours are redrawn for each group.
_INDEPENDENT_POINTS = 10  # That one frame's contour is worth, since all share the joints' errors.
_MIN_DEPTH = 0.01  # Metres.

# The standard deviations of a step's priors.
_TURN_PRIOR = 0.3  # Radians.
_SHIFT_PRIOR = 0.3  # Metres.
_DELAY_PRIOR = 0.1  # Seconds.
_OFFSET_PRIOR = 0.01  # Radians.
_EDGE_BIAS_PRIOR = 1.0  # Pixels.


@dataclass(frozen=True)
class CameraFit:
    camera_from_base: np.ndarray
    """(4, 4)"""
    delay: float
    """The seconds by which a frame is older than the readings in its row."""
    joint_offsets: np.ndarray
    """(J,) a reading plus its offset is the position in the model."""

    def stepped(self, step: np.ndarray) -> Self:
        """`step` (7 + J,) has a rotation vector and a translation in the base frame, the delay, and the offsets."""
        motion = rigid(rotation_from_vector(step[:3]), step[3:6])
        return type(self)(self.camera_from_base @ motion, self.delay + step[6], self.joint_offsets + step[7:])

    def joints(self, clip: Clip) -> np.ndarray:
        """(CLIP_LENGTH, J) the model's positions in the clip's frames."""
        return clip.joints(self.delay) + self.joint_offsets

    def tool_points(self, arm: Arm, clips: Sequence[Clip]) -> np.ndarray:
        """(n, 3) in the camera's frame, for all frames of the clips."""
        joints = np.concatenate([self.joints(clip) for clip in clips])
        return transform(self.camera_from_base, arm.chain.pose(joints)[:, :3, 3])


class ToolKeypoints(NamedTuple):
    """The encoder's, in all n frames of the clips."""

    pixels: np.ndarray
    """(n, 2)"""
    is_present: np.ndarray
    """(n,) bool"""
    camera: Camera

    def errors(self, points: np.ndarray) -> np.ndarray:
        """(m, 2) pixels from the present ones to the tool's points (n, 3) in the camera's frame."""
        return (project(self.camera, points) - self.pixels)[self.is_present]

    def inliers(self, points: np.ndarray) -> np.ndarray:
        """Those of the points (n, 3) that the encoder confirms."""
        return points[self.is_present][np.linalg.norm(self.errors(points), axis=1) < _INLIER_DISTANCE]


def project(camera: Camera, points: np.ndarray) -> np.ndarray:
    """A point (n, 3) behind the camera lands far outside the image."""
    return camera.project(np.maximum(points, (-np.inf, -np.inf, _MIN_DEPTH)))


def fit_to_keypoints(
    arm: Arm, clips: Sequence[Clip], keypoints: ToolKeypoints, base_from_camera: np.ndarray
) -> CameraFit:
    """Starts at `base_from_camera` (4, 4). One point cannot tell the joints' offsets from the pose, so they stay 0."""
    no_offsets = np.zeros(len(arm.joint_names))
    start = CameraFit(invert(base_from_camera), 0.0, no_offsets)
    priors = _priors(arm)[:7]

    def residuals(step: np.ndarray) -> np.ndarray:
        points = start.stepped(np.append(step, no_offsets)).tool_points(arm, clips)
        return np.append(keypoints.errors(points), step / priors)

    step = np.zeros(7)
    for tolerance in _KEYPOINT_TOLERANCES:
        step = least_squares(residuals, step, loss="cauchy", f_scale=tolerance, x_scale=priors).x
    return start.stepped(np.append(step, no_offsets))


def fit_to_edges(shape: ArmShape, clips: Sequence[Clip], camera: Camera, fit: CameraFit) -> CameraFit:
    """Refines a fit that is within a few pixels. `camera` is that of the key frames."""
    chosen = [clips[index] for index in np.unique(np.linspace(0, len(clips) - 1, _MAX_KEY_FRAMES).round().astype(int))]
    for windows in _EDGE_WINDOWS:
        frames = [_SearchLines(shape, clip, camera, fit) for clip in chosen]
        for window in windows:
            fit = _step_towards_edges([frame for frame in frames if len(frame.contour.points)], fit, window, shape.arm)
    return fit


class _SearchLines:
    """The arm's contour in one key frame, and where the image has edges along its normals."""

    def __init__(self, shape: ArmShape, clip: Clip, camera: Camera, fit: CameraFit) -> None:
        self._shape = shape
        self._clip = clip
        self._camera = camera
        poses = self._link_poses(fit)
        mask = shape.mask(poses, camera)
        self.contour: ArmContour = shape.contour(poses, camera, mask)
        self._middles = project(camera, self.contour.in_frame(poses))
        if len(self._middles):
            foreground = estimate_foreground(clip.key_frame, mask)
            image = clip.key_frame.astype(np.float32)
            self.edges = estimate_edges(image, foreground, self._middles, self.contour.normals)

    def _link_poses(self, fit: CameraFit) -> np.ndarray:
        return self._shape.camera_from_links(fit.joints(self._clip)[MIDDLE], fit.camera_from_base)

    def positions(self, fit: CameraFit) -> np.ndarray:
        """(N,) where a fit puts the contour's points on their lines, in pixels."""
        pixels = project(self._camera, self.contour.in_frame(self._link_poses(fit)))
        return ((pixels - self._middles) * self.contour.normals).sum(axis=1)


def _step_towards_edges(frames: Sequence[_SearchLines], fit: CameraFit, window: float, arm: Arm) -> CameraFit:
    """One Gauss-Newton step, in which the prior draws the joints' offsets towards zero.

    Blur and simplified meshes move all edges in or out alike. That would pass for distance, so it is solved for too.
    """
    priors = _priors(arm)
    probes = 1e-3 * priors
    probed_fits = [fit.stepped(step) for step in np.diag(probes)]
    information = np.diag(np.append(priors, _EDGE_BIAS_PRIOR) ** -2)
    gradient = -information @ np.concatenate([np.zeros(7), fit.joint_offsets, [0]])
    for frame in frames:
        positions = frame.positions(fit)
        jacobian = np.transpose([frame.positions(probed) - positions for probed in probed_fits]) / probes
        jacobian = np.column_stack([jacobian, np.ones(len(positions))])
        residuals, inlier_probs = edge_residuals(frame.edges, positions, window)
        weighted = jacobian.T * inlier_probs * _INDEPENDENT_POINTS / len(positions)
        information += weighted @ jacobian
        gradient += weighted @ residuals
    return fit.stepped(np.linalg.solve(information, gradient)[:-1])


def _priors(arm: Arm) -> np.ndarray:
    return np.concatenate([[_TURN_PRIOR] * 3, [_SHIFT_PRIOR] * 3, [_DELAY_PRIOR], _OFFSET_PRIOR * arm.units])
