"""The camera's pose and the joints' offsets, from views of a board at known joint readings.

A fixed camera watches a board in the hand, and one on a link watches a board on the table. Either way, the unknowns are
`mount_from_camera` and `holder_from_board`, and the arm's kinematics join the mount to the holder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.geometry.poses import invert, nearest_rotation, rigid, rotation_from_vector, transform
from perception.rig.board import Board, Corners

MIN_VIEWS, ENOUGH_VIEWS = 8, 20
_USUAL_OFFSET = 0.1  # Radians. This prior holds still an offset that the views say nothing about.
_FOLDS = 4
_MIN_SWING, _WIDE_SWING = 0.1, 0.5  # Radians.
_WORST_MISS, _VAGUEST = 0.02, 0.03  # Metres.
_WRONG_SCALE, _SCALE_GAIN = 0.015, 0.7


class BoardView(NamedTuple):
    readings: np.ndarray
    """(J,)"""
    corners: Corners
    camera: Camera


@dataclass(frozen=True)
class Linkage:
    chain: Chain
    """To the link that carries the camera, or else the board."""
    carries_camera: bool
    joint_names: Sequence[str]
    units: np.ndarray
    board: Board

    @property
    def measurable(self) -> slice:
        """An offset of the first joint or the last only moves the camera or the board, so it cannot be told apart."""
        return slice(1, max(1, len(self.chain.axes) - 1))

    def mount_from_holder(self, joints: np.ndarray) -> np.ndarray:
        """(N, 4, 4) for joints (N, J)."""
        poses = self.chain.pose(joints)
        return np.linalg.inv(poses) if self.carries_camera else poses


@dataclass(frozen=True)
class Solution:
    linkage: Linkage
    mount_from_camera: np.ndarray
    holder_from_board: np.ndarray
    offsets: np.ndarray
    """(J,) that are added to readings."""
    scale: float = 1.0
    """Of the board, against its stated size."""

    def camera_from_board(self, readings: np.ndarray) -> np.ndarray:
        """(N, 4, 4) for readings (N, J)."""
        between = self.linkage.mount_from_holder(readings + self.offsets)
        return invert(self.mount_from_camera) @ between @ self.holder_from_board

    def misses(self, views: Sequence[BoardView]) -> np.ndarray:
        """(corners, 2) pixels, in the undistorted images."""
        poses, misses = self.camera_from_board(np.array([it.readings for it in views])), []
        for pose, (_, (points, pixels), camera) in zip(poses, views, strict=True):
            misses.append(camera.project(transform(pose, points * self.scale)) - pixels)
        return np.vstack(misses)


def _undistorted(view: BoardView) -> BoardView:
    lens = replace(view.camera, distortion=(0.0,) * 5)
    return BoardView(
        view.readings, Corners(view.corners.points, lens.project(view.camera.rays(view.corners.pixels))), lens
    )


def _closed_form(views: Sequence[BoardView], linkage: Linkage) -> Solution | None:
    seen = np.array([it.corners.pose(it.camera) for it in views])
    moved = linkage.mount_from_holder(np.array([it.readings for it in views]))
    try:
        found = cv2.calibrateRobotWorldHandEye(
            *(list(poses[:, :3, columns]) for poses in (seen, moved) for columns in (slice(3), slice(3, 4)))
        )
    except cv2.error:
        return None
    if not all(np.isfinite(it).all() for it in found):
        return None
    board, camera = (invert(rigid(nearest_rotation(turn), shift[:, 0])) for turn, shift in (found[:2], found[2:]))
    return Solution(linkage, camera, board, np.zeros(len(linkage.joint_names)))


def _refined(start: Solution, views: Sequence[BoardView], with_scale: bool = False) -> Solution:
    from scipy.optimize import least_squares

    free, units = start.linkage.measurable, start.linkage.units

    def moved(step: np.ndarray) -> Solution:
        camera, board = (rigid(rotation_from_vector(it[:3]), it[3:]) for it in (step[:6], step[6:12]))
        offsets = start.offsets.copy()
        offsets[free] += step[12 + with_scale :] * units[free]
        poses = start.mount_from_camera @ camera, start.holder_from_board @ board
        return Solution(start.linkage, *poses, offsets, 1 + step[12] if with_scale else 1.0)

    def residuals(step: np.ndarray) -> np.ndarray:
        solution = moved(step)
        return np.append(solution.misses(views), solution.offsets / units / _USUAL_OFFSET)

    steps = np.zeros(12 + with_scale + len(units[free]))
    for scale in (10.0, 1.0):  # Pixels, beyond which a corner counts for less.
        steps = least_squares(residuals, steps, loss="soft_l1", f_scale=scale, x_scale="jac", max_nfev=40).x
    return moved(steps)


def _typical_miss(solution: Solution, views: Sequence[BoardView]) -> float:
    return float(np.median(np.linalg.norm(solution.misses(views), axis=1)))


def solve(views: Sequence[BoardView], linkage: Linkage) -> Solution | None:
    """None if the views give no start."""
    views = list(map(_undistorted, views))
    # A small board's own pose can come out mirrored, which spoils any start that includes it.
    groups = [views, *(views[first::2] for first in range(2)), *(views[first::3] for first in range(3))]
    starts = filter(None, (_closed_form(group, linkage) for group in groups if len(group) >= 4))
    start = min(starts, key=lambda it: _typical_miss(it, views), default=None)
    return start and _refined(start, views)


def missing_views(views: Sequence[BoardView], linkage: Linkage) -> list[str]:
    swings = np.ptp([it.readings for it in views], axis=0) / linkage.units
    named = zip(linkage.joint_names[: len(linkage.chain.axes)], swings, strict=False)
    return [
        *(f"{name} turned further, both ways" for name, swing in named if swing < _WIDE_SWING),
        *[f"{ENOUGH_VIEWS - len(views)} more of any kind"] * (len(views) < ENOUGH_VIEWS),
    ]


def _cross_checked(best: Solution, views: Sequence[BoardView]) -> dict[str, Any]:
    """Errors on views that a fit has not seen, and the jackknife's deviations."""
    board, pixels, metres, fits = best.linkage.board, [], [], []
    for fold in range(_FOLDS):
        fit, held = _refined(best, [it for at, it in enumerate(views) if at % _FOLDS != fold]), views[fold::_FOLDS]
        expected = fit.camera_from_board(np.array([it.readings for it in held]))
        seen = np.array([it.corners.pose(it.camera) for it in held])
        metres += np.linalg.norm((expected - seen) @ np.append(board.middle, 1), axis=1).tolist()
        pixels += np.linalg.norm(fit.misses(held), axis=1).tolist()
        shift = invert(best.mount_from_camera) @ fit.mount_from_camera
        fits.append([*shift[:3, 3], *cv2.Rodrigues(shift[:3, :3])[0].ravel(), *fit.offsets])
    deviations = np.std(fits, axis=0) * np.sqrt(_FOLDS - 1)
    free = best.linkage.measurable
    return {
        "views": len(views),
        "held_out_px": float(np.median(pixels)),
        "held_out_m": float(np.median(metres)),
        "position_deviation_m": float(np.linalg.norm(deviations[:3])),
        "turn_deviation_rad": float(np.linalg.norm(deviations[3:6])),
        "offset_deviations": dict(zip(best.linkage.joint_names[free], deviations[6:][free].tolist(), strict=True)),
    }


def fit_hand_eye(views: Sequence[BoardView], linkage: Linkage) -> tuple[Solution, dict[str, Any]]:
    """Refuses a result that an arm should not move on."""
    require(
        len(views) >= MIN_VIEWS,
        f"The board shows in {len(views)} view(s), and {ENOUGH_VIEWS} are wanted. It must face the camera, with "
        "squares 20 pixels wide or more. For a far camera, print it larger with `sim2real rig camera --square-mm`.",
    )
    views, missing = list(map(_undistorted, views)), missing_views(views, linkage)
    turns = linkage.chain.pose(np.array([it.readings for it in views]))[:, :3, :3]
    spread = np.linalg.svd([cv2.Rodrigues(turns[0].T @ it)[0][:, 0] for it in turns], compute_uv=False)
    best = solve(views, linkage) if spread[1] / np.sqrt(len(views)) > _MIN_SWING / 3 else None
    if best is None:
        raise UserError(f"The hand must turn about two different axes between views. Add: {'; '.join(missing)}.")
    figures: dict[str, Any] = _cross_checked(best, views) | {"missing": missing, "warnings": []}
    scaled = _refined(best, views, with_scale=True)
    gain = _typical_miss(scaled, views) / _typical_miss(best, views)
    if abs(scaled.scale - 1) > _WRONG_SCALE and gain < _SCALE_GAIN:
        stated = linkage.board.square * 1000
        figures["warnings"].append(
            f"The arm's motion says that a square is about {stated * scaled.scale:.1f} mm, not {stated:g}. "
            "Measure the print, and give --square-mm."
        )
    require(
        figures["held_out_m"] < _WORST_MISS and figures["position_deviation_m"] < _VAGUEST,
        f"The views disagree by {figures['held_out_m'] * 1000:.0f} mm, and leave the camera's place uncertain by "
        f"{figures['position_deviation_m'] * 1000:.0f} mm, so nothing was written. Check that neither the board "
        "nor the camera moved, and that each joint reads radians in the robot file's direction. "
        + " ".join(figures["warnings"] + [f"Add: {'; '.join(missing)}."] * bool(missing)),
    )
    return best, figures


def table_plane(base_from_boards: Sequence[np.ndarray], board: Board, thickness: float) -> np.ndarray:
    """The unit plane (4,) under a board that lay in these places, and is `thickness` metres thick."""
    points = np.vstack([transform(pose, board.outline) for pose in base_from_boards])
    normal = np.linalg.svd(points - points.mean(axis=0))[2][2]
    normal *= np.sign(normal[2])
    return np.append(normal, thickness - normal @ points.mean(axis=0))
