"""Cross-validates a hand-eye calibration, and refuses one that an arm should not move on."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.geometry.poses import invert
from perception.rig.handeye import (
    BoardView,
    HandEyeSetup,
    HandEyeSolution,
    refine_hand_eye,
    solve_hand_eye,
    stack_readings,
)

MIN_VIEWS = 8
_RECOMMENDED_VIEWS = 20
_NUM_FOLDS = 4
_MIN_SECOND_AXIS_ROTATION = 0.1 / 3  # Radians, as a root mean square over the views.
_RECOMMENDED_JOINT_TRAVEL = 0.5  # Radians.
_MAX_HELD_OUT_ERROR = 0.02  # Metres.
_MAX_POSITION_DEVIATION = 0.03  # Metres.
# A print is reported as scaled if its fitted size is off by more than the first of these, and that size cuts the
# reprojection error to less than the second.
_MAX_SCALE_ERROR = 0.015
_MAX_SCALED_ERROR_RATIO = 0.7
_MAX_JOINT_SCALE_ERROR = 0.04  # This and the next do the same for the joints' readings.
_MAX_JOINT_SCALED_ERROR_RATIO = 0.5


class CrossValidation(TypedDict):
    """Errors on views that a fit did not see, and the jackknife's standard deviations of the solution."""

    views: int
    held_out_px: float
    """The median reprojection error."""
    held_out_m: float
    """The median distance between where the board's centre is expected and where it is seen."""
    position_deviation_m: float
    """Of the camera's position."""
    turn_deviation_rad: float
    """Of the camera's rotation."""
    offset_deviations: dict[str, float]
    """Of the joint offsets, by joint name."""


class HandEyeQuality(CrossValidation):
    """What calibration.json stores under `quality`."""

    missing: list[str]
    """The views that the user should still add."""
    warnings: list[str]
    first_view: NotRequired[list[float]]
    """The positions of the chain's joints in the first view, where the camera is known to see the arm."""
    simulated: NotRequired[bool]
    """Whether the simulated driver took the views."""


def fit_hand_eye(views: Sequence[BoardView], setup: HandEyeSetup) -> tuple[HandEyeSolution, HandEyeQuality]:
    """Solves the calibration and measures its quality. Raises UserError if an arm should not move on it."""
    require(
        len(views) >= MIN_VIEWS,
        f"The board shows in {len(views)} view(s), and {_RECOMMENDED_VIEWS} are wanted. It must face the camera, with "
        "squares 20 pixels wide or more. For a far camera, print it larger with `sim2real rig camera --square-mm`.",
    )
    require(
        not setup.board.is_symmetric,
        "That chessboard looks the same upside down. Use one with an odd number of rows and an even one of columns.",
    )
    missing = _missing_views(views, setup)
    views = [view.undistorted() for view in views]
    solution = solve_hand_eye(views, setup) if _rotates_about_two_axes(views, setup) else None
    if solution is None:
        raise UserError(f"The hand must turn about two different axes between views. Add: {'; '.join(missing)}.")

    validation = _cross_validate(solution, views)
    warnings = _check_board_scale(solution, views)
    if setup.has_joints:
        _check_joint_scales(solution, views)
    advice = list(warnings)
    if missing:
        advice.append(f"Add: {'; '.join(missing)}.")
    readings_advice = "each pose is that of its image"
    if setup.has_joints:
        readings_advice = "each joint reads radians in the robot file's direction"
    error = validation["held_out_m"]
    deviation = validation["position_deviation_m"]
    require(
        error < _MAX_HELD_OUT_ERROR and deviation < _MAX_POSITION_DEVIATION,
        f"The views disagree by {error * 1000:.0f} mm, and leave the camera's position uncertain by "
        f"{deviation * 1000:.0f} mm, so nothing was written. Check that neither the board nor the camera moved, "
        f"and that {readings_advice}. {' '.join(advice)}",
    )
    return solution, {**validation, "missing": missing, "warnings": warnings}


def _missing_views(views: Sequence[BoardView], setup: HandEyeSetup) -> list[str]:
    """Describes the views that the user should still add."""
    missing = []
    travel = np.ptp(stack_readings(views), axis=0) / setup.units
    for joint in range(setup.num_chain_joints if setup.has_joints else 0):
        if travel[joint] < _RECOMMENDED_JOINT_TRAVEL:
            missing.append(f"{setup.joint_names[joint]} turned further, both ways")
    if len(views) < _RECOMMENDED_VIEWS:
        missing.append(f"{_RECOMMENDED_VIEWS - len(views)} more of any kind")
    return missing


def _rotates_about_two_axes(views: Sequence[BoardView], setup: HandEyeSetup) -> bool:
    """Whether the hand's rotations span two axes. About a single axis, the problem has no unique solution."""
    rotations = setup.chain.pose(stack_readings(views))[:, :3, :3]
    rotation_vectors = [_rotation_vector(rotations[0].T @ rotation) for rotation in rotations]
    singular_values = np.linalg.svd(rotation_vectors, compute_uv=False)
    return bool(singular_values[1] / np.sqrt(len(views)) > _MIN_SECOND_AXIS_ROTATION)


def _rotation_vector(rotation: np.ndarray) -> np.ndarray:
    vector, _ = cv2.Rodrigues(rotation)
    return vector.ravel()


def _cross_validate(solution: HandEyeSolution, views: Sequence[BoardView]) -> CrossValidation:
    board_centre = np.append(solution.setup.board.centre, 1)
    pixel_errors = []
    position_errors = []
    estimates = []
    for fold in range(_NUM_FOLDS):
        training_views = [view for index, view in enumerate(views) if index % _NUM_FOLDS != fold]
        held_out_views = views[fold::_NUM_FOLDS]
        refit = refine_hand_eye(solution, training_views)

        expected = refit.camera_from_board(stack_readings(held_out_views))
        observed = np.array([view.estimate_board_pose() for view in held_out_views])
        position_errors += np.linalg.norm((expected - observed) @ board_centre, axis=1).tolist()
        pixel_errors += np.linalg.norm(refit.residuals(held_out_views), axis=1).tolist()

        camera_change = invert(solution.mount_from_camera) @ refit.mount_from_camera
        estimates.append([*camera_change[:3, 3], *_rotation_vector(camera_change[:3, :3]), *refit.offsets])

    deviations = np.std(estimates, axis=0) * np.sqrt(_NUM_FOLDS - 1)
    position_deviations, rotation_deviations, offset_deviations = np.split(deviations, [3, 6])
    observable = solution.setup.observable_joints
    observable_names = solution.setup.joint_names[observable]
    return {
        "views": len(views),
        "held_out_px": float(np.median(pixel_errors)),
        "held_out_m": float(np.median(position_errors)),
        "position_deviation_m": float(np.linalg.norm(position_deviations)),
        "turn_deviation_rad": float(np.linalg.norm(rotation_deviations)),
        "offset_deviations": dict(zip(observable_names, offset_deviations[observable].tolist(), strict=True)),
    }


def _check_joint_scales(solution: HandEyeSolution, views: Sequence[BoardView]) -> None:
    """Refuses readings that are not radians. The offsets and the camera's pose can hide most of such an error."""
    with_board_scale = refine_hand_eye(solution, views, fit_scale=True)
    scaled = refine_hand_eye(solution, views, fit_scale=True, fit_joint_scales=True)
    errors = np.asarray(scaled.joint_scales) - 1
    worst = int(np.abs(errors).argmax())
    error_ratio = scaled.median_error(views) / with_board_scale.median_error(views)
    require(
        abs(errors[worst]) < _MAX_JOINT_SCALE_ERROR or error_ratio > _MAX_JOINT_SCALED_ERROR_RATIO,
        f"The readings' scale is wrong, so nothing was written: {solution.setup.joint_names[worst]} moves "
        f"{1 + errors[worst]:.2f} times as far as it reads. Check that each joint reads radians in the robot file's "
        "direction. LeRobot's -100 to 100 are not degrees.",
    )


def _check_board_scale(solution: HandEyeSolution, views: Sequence[BoardView]) -> list[str]:
    """Returns a warning if the views fit much better with a board of another size, as when a printer scaled it."""
    scaled = refine_hand_eye(solution, views, fit_scale=True)
    error_ratio = scaled.median_error(views) / solution.median_error(views)
    if abs(scaled.board_scale - 1) > _MAX_SCALE_ERROR and error_ratio < _MAX_SCALED_ERROR_RATIO:
        stated_mm = solution.setup.board.square * 1000
        return [
            f"The arm's motion says that a square is about {stated_mm * scaled.board_scale:.1f} mm, not {stated_mm:g}. "
            "Measure the print, and give --square-mm."
        ]
    return []
