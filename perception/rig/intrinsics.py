"""A camera's intrinsics and distortion, from views of the table board."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.cameras import write_camera
from perception.formats.files import set_aside
from perception.formats.images import write_image
from perception.formats.recordings import is_live, read_frames
from perception.geometry.camera import Camera
from perception.rig.board import Board, Corners, tilt
from perception.rig.folder import Rig
from perception.rig.regions import region_names, regions_of

_FEWEST, _ENOUGH, _MOST = 5, 15, 60
_MIN_CORNERS, _FOLDS = 10, 4
_NEW = 0.04  # Of the image's width: how far the board must have moved from every view that was kept.
_TILTED = np.radians(18)
_SIDES = {"right": (0, 1), "left": (0, -1), "lower": (1, 1), "upper": (1, -1)}
_VAGUEST_FOCAL = 0.02
_CUBIC_GAIN = 0.95  # The share of the held-out error that k3 must get below. It bends wildly outside the views.


def _fit(views: Sequence[Corners], size: tuple[int, int], flags: int) -> tuple[Camera, float]:
    """With the focal length's standard deviation, as a share of it."""
    points, pixels = ([it.astype(np.float32) for it in each] for each in zip(*views, strict=True))
    try:
        _, matrix, distortion, _, _, deviations, *_ = cv2.calibrateCameraExtended(
            points, pixels, size, None, None, flags=flags
        )
    except cv2.error as error:
        raise UserError("These views of the board fit no camera. Tilt it, and move it all over the image.") from error
    return Camera.from_matrix(matrix, *size, distortion.ravel()[:5].tolist()), float(deviations.flat[0] / matrix[0, 0])


def _held_out(views: Sequence[Corners], size: tuple[int, int], flags: int) -> float:
    """Pixels, root mean square, of views that their camera was not fitted to."""
    misses = []
    for fold in range(_FOLDS):
        camera = _fit([it for at, it in enumerate(views) if at % _FOLDS != fold], size, flags)[0]
        misses += [it.misses(camera, it.pose(camera)) for it in views[fold::_FOLDS]]
    return float(np.sqrt(np.square(np.concatenate(misses)).mean()))


def missing_views(views: Sequence[Corners], camera: Camera, board: Board) -> list[str]:
    covered = np.bincount(regions_of(np.vstack([it.pixels for it in views]), camera.width, camera.height), minlength=9)
    tilts = np.array([tilt(it.pose(camera), board) for it in views])
    level = [side for side, (axis, sign) in _SIDES.items() if (sign * tilts[:, axis]).max() < _TILTED]
    return [
        *[f"the board at the image's {region_names(covered < 4)}"] * bool((covered < 4).any()),
        *(f"the board with its {side} side turned away by 30 degrees" for side in level),
        *[f"{_ENOUGH - len(views)} more of any kind"] * (len(views) < _ENOUGH),
    ]


def fit_camera(views: Sequence[Corners], size: tuple[int, int], board: Board) -> tuple[Camera, dict[str, Any]]:
    """`size` is the width and the height."""
    rough = _fit(views, size, 0)[0]
    misses = [it.misses(rough, it.pose(rough)) for it in views]
    usual = max(0.5, 5 * float(np.median(np.concatenate(misses))))
    cleaned = [it.only(miss < usual) for it, miss in zip(views, misses, strict=True) if np.mean(miss < usual) > 0.8]
    views = cleaned if len(cleaned) >= _FEWEST else views
    simple, cubic = (_held_out(views, size, flags) for flags in (cv2.CALIB_FIX_K3, 0))
    error, flags = (cubic, 0) if cubic < _CUBIC_GAIN * simple else (simple, cv2.CALIB_FIX_K3)
    camera, vagueness = _fit(views, size, flags)
    missing = missing_views(views, camera, board)
    require(
        0 < vagueness < _VAGUEST_FOCAL and sum("turned away" in it for it in missing) < len(_SIDES),
        f"These views do not fix the focal length, so none is written. Add: {'; '.join(missing) or 'more'}.",
    )
    return camera, {"views": len(views), "held_out_px": error, "focal_deviation": vagueness, "missing": missing}


def _gather(
    source: Path, board: Board, rig: Rig, asked: tuple[int, int] | None
) -> tuple[list[Corners], tuple[int, int]]:
    views: list[Corners] = []
    places, size, live = np.zeros((0, 4, 2)), (0, 0), is_live(source)
    with suppress(*[KeyboardInterrupt] * live):
        for name, rgb in read_frames(source, "Looking for the board", 5, asked):
            require(
                size in ((0, 0), rgb.shape[1::-1]),
                f"{name} is {rgb.shape[1]}x{rgb.shape[0]}, and the images before it are {size[0]}x{size[1]}. "
                "Give images of one camera, at one size and all the same way up.",
            )
            size, corners = rgb.shape[1::-1], board.find(rgb)
            if corners is None or len(corners.points) < _MIN_CORNERS:
                continue
            homography = cv2.findHomography(corners.points[:, :2], corners.pixels)[0]
            place = cv2.perspectiveTransform(board.outline[None, :, :2], homography)
            if (np.abs(places - place).max(axis=(1, 2)) < _NEW * size[0]).any():
                continue
            views, places = [*views, corners], np.vstack([places, place])
            if live:
                if len(views) == 1:
                    set_aside(rig.folder / "camera")
                write_image(rig.folder / f"camera/{len(views):06d}.png", rgb)
                missing = missing_views(views, Camera.centred(*size, max(size)), board)
                say(f"View {len(views)}. Next: {missing[0]}." if missing else "That is enough.")
                if not missing:
                    break
    return views[:: max(1, -(-len(views) // _MOST))], size


def calibrate_camera(source: Path, rig: Rig, board: Board, asked: tuple[int, int] | None = None) -> dict[str, Any]:
    """From a folder, a video or a live camera, which is `asked` for a width and a height."""
    views, size = _gather(source, board, rig, asked)
    require(
        len(views) >= _FEWEST,
        f"{source} has {len(views)} different view(s) of the table board, and {_ENOUGH} are wanted. Hold it near "
        "enough for its squares to be 20 pixels wide, and keep it still.",
    )
    camera, figures = fit_camera(views, size, board)
    set_aside(rig.camera_file)
    write_camera(rig.camera_file, camera)
    return {"camera": vars(camera)} | figures
