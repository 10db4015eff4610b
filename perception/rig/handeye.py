"""Hand-eye calibration: the camera's pose and the joints' offsets, from views of a board at known joint readings.

The camera is fixed to a mount, and the board to a holder. With a fixed camera (eye-to-hand), the mount is the robot's
base and the holder is its hand. With a camera on a link (eye-in-hand), the mount is that link and the holder is the
base. Either way the unknowns are `mount_from_camera` and `holder_from_board`, and the arm's kinematics give
`mount_from_holder`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.chain import Chain
from perception.geometry.poses import invert, nearest_rotation, rigid, rotation_from_vector, transform
from perception.rig.board import AnyBoard, Corners

_OFFSET_PRIOR_STD = 0.1  # Radians. This prior holds still an offset that the views say nothing about.
_JOINT_SCALE_PRIOR_STD = 0.1
_MIN_CLOSED_FORM_VIEWS = 4
_ROBUST_LOSS_SCALES = (10.0, 1.0)  # Pixels beyond which a corner counts for less, in the first pass and the second.
_MAX_EVALUATIONS = 40  # Of each pass.


class BoardView(NamedTuple):
    """The board in one image, with the arm's joints at that moment."""

    readings: np.ndarray
    """(J,) radians, or metres for a slide, without offsets."""
    corners: Corners
    camera: Camera

    def estimate_board_pose(self) -> np.ndarray:
        """Returns `camera_from_board` (4, 4) from this image alone."""
        return self.corners.estimate_pose(self.camera)

    def undistorted(self) -> "BoardView":
        """Returns this view as the same camera without distortion would have taken it."""
        pinhole = replace(self.camera, distortion=NO_DISTORTION)
        pixels = pinhole.project(self.camera.rays(self.corners.pixels))
        return BoardView(self.readings, Corners(self.corners.points, pixels), pinhole)


def stack_readings(views: Sequence[BoardView]) -> np.ndarray:
    """Returns the joint readings (N, J) of N views."""
    return np.array([view.readings for view in views])


@dataclass(frozen=True)
class HandEyeSetup:
    """What is known before the calibration: the arm's kinematics, where the camera is mounted, and the board."""

    chain: Chain
    """From the base to the link that carries the camera, or with a fixed camera to the one that carries the board."""
    eye_in_hand: bool
    """Whether the camera moves with the arm."""
    joint_names: Sequence[str]
    """All J of the arm's joints. Those of the chain come first."""
    units: np.ndarray
    """(J,) what counts as a radian of each joint: 1 for a hinge, and a length in metres for a slide."""
    board: AnyBoard
    has_joints: bool = True
    """False if the chain only stands for poses that the arm's controller reports, which have no offsets."""

    @property
    def num_chain_joints(self) -> int:
        return len(self.chain.axes)

    @property
    def observable_joints(self) -> slice:
        """The joints whose offsets can be solved for.

        An offset of the chain's first or last joint cannot be told apart from a move of the camera or the board.
        """
        return slice(1, max(1, self.num_chain_joints - 1) if self.has_joints else 1)

    def mount_from_holder(self, joints: np.ndarray) -> np.ndarray:
        """Returns poses (N, 4, 4) for joint positions (N, J)."""
        base_from_link = self.chain.pose(joints)
        return np.linalg.inv(base_from_link) if self.eye_in_hand else base_from_link


@dataclass(frozen=True)
class HandEyeSolution:
    """Values for the unknowns of a calibration."""

    setup: HandEyeSetup
    mount_from_camera: np.ndarray
    holder_from_board: np.ndarray
    offsets: np.ndarray
    """(J,) that are added to the readings to give the model's joint positions."""
    board_scale: float = 1.0
    """The board's true size over its stated size."""
    joint_scales: np.ndarray | float = 1.0
    """(J,) each joint's true motion over that of its readings."""

    def camera_from_board(self, readings: np.ndarray) -> np.ndarray:
        """Returns the poses (N, 4, 4) at which the board is expected for joint readings (N, J)."""
        mount_from_holder = self.setup.mount_from_holder(readings * self.joint_scales + self.offsets)
        return invert(self.mount_from_camera) @ mount_from_holder @ self.holder_from_board

    def residuals(self, views: Sequence[BoardView]) -> np.ndarray:
        """Returns the reprojection residuals (corners, 2) of all the views' corners, in pixels."""
        residuals = []
        for view, camera_from_board in zip(views, self.camera_from_board(stack_readings(views)), strict=True):
            points = transform(camera_from_board, view.corners.points * self.board_scale)
            residuals.append(view.camera.project(points) - view.corners.pixels)
        return np.vstack(residuals)

    def median_error(self, views: Sequence[BoardView]) -> float:
        """Returns the corners' median reprojection error, in pixels."""
        return float(np.median(np.linalg.norm(self.residuals(views), axis=1)))


def solve_hand_eye(views: Sequence[BoardView], setup: HandEyeSetup) -> HandEyeSolution | None:
    """Refines the best of several closed-form solutions. Returns None if the views give none."""
    views = [view.undistorted() for view in views]
    start = _best_closed_form(views, setup)
    return start and refine_hand_eye(start, views)


def closed_form_error(views: Sequence[BoardView], setup: HandEyeSetup) -> float:
    """The median reprojection error before any refinement, in pixels. It is inf if the views give no solution."""
    solution = _best_closed_form(views, setup)
    return solution.median_error(views) if solution else np.inf


def _best_closed_form(views: Sequence[BoardView], setup: HandEyeSetup) -> HandEyeSolution | None:
    # A small board's own pose can come out mirrored, which spoils any closed form that includes it. So subsets of
    # the views are tried too.
    subsets = [views, views[0::2], views[1::2], views[0::3], views[1::3], views[2::3]]
    attempts = [_solve_closed_form(subset, setup) for subset in subsets if len(subset) >= _MIN_CLOSED_FORM_VIEWS]
    starts = [solution for solution in attempts if solution is not None]
    return min(starts, key=lambda solution: solution.median_error(views), default=None)


def _solve_closed_form(views: Sequence[BoardView], setup: HandEyeSetup) -> HandEyeSolution | None:
    """Solves AX = ZB for the two poses, with no joint offsets. Returns None for degenerate views."""
    camera_from_board = np.array([view.estimate_board_pose() for view in views])
    mount_from_holder = setup.mount_from_holder(stack_readings(views))
    try:
        result = cv2.calibrateRobotWorldHandEye(
            list(camera_from_board[:, :3, :3]),
            list(camera_from_board[:, :3, 3:]),
            list(mount_from_holder[:, :3, :3]),
            list(mount_from_holder[:, :3, 3:]),
        )
    except cv2.error:
        return None
    if not all(np.isfinite(array).all() for array in result):
        return None
    board_rotation, board_translation, camera_rotation, camera_translation = result
    board_from_holder = rigid(nearest_rotation(board_rotation), board_translation[:, 0])
    camera_from_mount = rigid(nearest_rotation(camera_rotation), camera_translation[:, 0])
    offsets = np.zeros(len(setup.joint_names))
    return HandEyeSolution(setup, invert(camera_from_mount), invert(board_from_holder), offsets)


def refine_hand_eye(
    start: HandEyeSolution, views: Sequence[BoardView], fit_scale: bool = False, fit_joint_scales: bool = False
) -> HandEyeSolution:
    """Minimizes the robust reprojection error over both poses, the joint offsets, and the scales that are asked for."""
    from scipy.optimize import least_squares

    setup = start.setup
    observable = setup.observable_joints
    # The parameters are steps from the start: 6 for the camera, 6 for the board, the scales, and then the offsets.
    first_joint_scale = 13 if fit_scale else 12
    first_offset = first_joint_scale + (len(setup.units) if fit_joint_scales else 0)

    def solution_at(step: np.ndarray) -> HandEyeSolution:
        mount_from_camera = start.mount_from_camera @ rigid(rotation_from_vector(step[0:3]), step[3:6])
        holder_from_board = start.holder_from_board @ rigid(rotation_from_vector(step[6:9]), step[9:12])
        board_scale = 1 + step[12] if fit_scale else 1.0
        offsets = start.offsets.copy()
        offsets[observable] += step[first_offset:] * setup.units[observable]
        joint_scales = 1 + step[first_joint_scale:first_offset] if fit_joint_scales else 1.0
        return HandEyeSolution(setup, mount_from_camera, holder_from_board, offsets, board_scale, joint_scales)

    def residuals(step: np.ndarray) -> np.ndarray:
        solution = solution_at(step)
        prior = solution.offsets / setup.units / _OFFSET_PRIOR_STD
        scale_prior = step[first_joint_scale:first_offset] / _JOINT_SCALE_PRIOR_STD
        return np.concatenate([solution.residuals(views).ravel(), prior, scale_prior])

    step = np.zeros(first_offset + len(setup.units[observable]))
    for scale in _ROBUST_LOSS_SCALES:
        step = least_squares(residuals, step, loss="soft_l1", f_scale=scale, x_scale="jac", max_nfev=_MAX_EVALUATIONS).x
    return solution_at(step)
