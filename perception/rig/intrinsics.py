"""`rig camera`: a camera's intrinsics and distortion, from views of the table board."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import cv2
import numpy as np

from perception.console import say, track
from perception.errors import UserError, require
from perception.formats.cameras import check_plausible, write_camera
from perception.formats.files import set_aside
from perception.formats.images import orientation, read_images, unturned, write_image
from perception.formats.photo_cameras import warn_of_different_zooms
from perception.formats.photos import list_photos
from perception.formats.recordings import is_live, is_recording, read_frames
from perception.geometry.camera import Camera
from perception.rig.board import AnyBoard, Corners, board_tilt
from perception.rig.board_description import DIAGNOSED_IMAGES, why_not_found
from perception.rig.folder import Rig
from perception.rig.regions import NUM_REGIONS, region_indices, region_names

_MIN_VIEWS = 5
_RECOMMENDED_VIEWS = 15
_MAX_VIEWS = 60
_MIN_CORNERS = 10  # In a view.
_MIN_CORNERS_PER_REGION = 4  # Over all the views.
_NUM_FOLDS = 4
_VIDEO_HZ = 5  # The rate at which a video's frames are searched.
_MIN_BOARD_MOTION = 0.04  # Of the image's width: how far the board must be from where every kept view has it.
_MIN_TILT = np.radians(18)
_MIN_OUTLIER_ERROR = 0.5  # Pixels.
_OUTLIER_FACTOR = 5  # Times the median reprojection error.
_MIN_INLIER_FRACTION = 0.8  # Of a view's corners.
_MAX_FOCAL_DEVIATION = 0.02  # Of the focal length.
# k3 bends wildly outside the views, so it is fitted only if it cuts the held-out error to less than this.
_MAX_K3_ERROR_RATIO = 0.95
_NUM_SIDES = 4
_MAX_HELD_OUT_ERROR = 0.004  # Of the image's longer side.
_ASPECT_RANGE = (0.85, 1.18)
_MAX_STRETCH = 0.005
_MAX_STRETCHED_ERROR_RATIO = 0.8

ImageSize = tuple[int, int]
"""The width and the height, in pixels."""


class IntrinsicsResult(TypedDict):
    """What `rig camera --json` writes."""

    camera: dict[str, Any]
    """The fields of the Camera, as in camera.json."""
    views: int
    held_out_px: float
    """The root mean square reprojection error, by cross-validation over the views."""
    focal_deviation: float
    """The focal length's standard deviation, as a fraction of it."""
    missing: list[str]
    """The views that the user should still add."""
    warnings: list[str]


class _CameraFit(NamedTuple):
    camera: Camera
    focal_deviation: float
    """The focal length's standard deviation, as a fraction of it."""
    error: float
    """The root mean square reprojection error, in pixels."""


def calibrate_camera(
    source: Path, rig: Rig, board: AnyBoard, requested_size: ImageSize | None = None
) -> IntrinsicsResult:
    """Fits intrinsics to a folder, a video or a live camera, and writes them to the rig's camera.json.

    A live camera is asked for frames of `requested_size`.
    """
    views, size = _collect_views(source, board, rig, requested_size)
    require(
        len(views) >= _MIN_VIEWS,
        f"{source} has {len(views)} different view(s) of the table board, and {_RECOMMENDED_VIEWS} are wanted. "
        "Hold it near enough for its squares to be 20 pixels wide, and keep it still.",
    )
    views, warnings = _with_true_aspect(_without_outliers(views, size), size)
    flags, held_out_error = _choose_distortion_model(views, size)
    camera, focal_deviation, _ = _fit_camera(views, size, flags)

    missing = _missing_views(views, camera, board)
    is_ever_tilted = len(_untilted_sides(views, camera, board)) < _NUM_SIDES
    require(
        0 < focal_deviation < _MAX_FOCAL_DEVIATION and is_ever_tilted,
        f"These views do not fix the focal length, so none is written. Add: {'; '.join(missing) or 'more'}.",
    )
    require(
        held_out_error < _MAX_HELD_OUT_ERROR * max(size),
        f"The best camera misses the corners by {held_out_error:.1f} pixels, so none is written. Check that the board "
        "is flat and as described, and that the zoom and the focus stayed as they were. A fisheye lens needs "
        "OpenCV's or Kalibr's own calibration, whose file --camera takes.",
    )
    check_plausible(camera, "The fitted camera")
    set_aside(rig.camera_file)
    write_camera(rig.camera_file, camera)
    return {
        "camera": vars(camera),
        "views": len(views),
        "held_out_px": held_out_error,
        "focal_deviation": focal_deviation,
        "missing": missing,
        "warnings": warnings,
    }


def _collect_views(
    source: Path, board: AnyBoard, rig: Rig, requested_size: ImageSize | None
) -> tuple[list[Corners], ImageSize]:
    """Returns the board's corners in the frames where it has moved, and the frames' size.

    With a live camera, it guides the user until no view is missing or Ctrl-C is pressed, and saves the views.
    """
    views: list[Corners] = []
    outlines: list[np.ndarray] = []
    size = (0, 0)
    live = is_live(source)
    misses: deque[np.ndarray] = deque(maxlen=DIAGNOSED_IMAGES)
    miss_count = 0
    frames_seen = 0
    try:
        for name, rgb in _read_frames(source, requested_size):
            height, width = rgb.shape[:2]
            require(
                size in ((0, 0), (width, height)),
                f"{name} is {width}x{height}, and the images before it are {size[0]}x{size[1]}. "
                "Give images of one camera, at one size and all the same way up.",
            )
            size = (width, height)
            corners = board.detect(rgb)
            frames_seen += 1
            if corners is None:
                misses.append(rgb)
                miss_count += 1
            if corners is None or len(corners.points) < _MIN_CORNERS:
                continue
            outline = _outline_in_image(board, corners)
            if any(np.abs(earlier - outline).max() < _MIN_BOARD_MOTION * width for earlier in outlines):
                continue
            views.append(corners)
            outlines.append(outline)
            if not live:
                continue

            if len(views) == 1:
                set_aside(rig.camera_views_folder)
            write_image(rig.camera_views_folder / f"{len(views):06d}.png", rgb)
            guessed_camera = Camera.centred(width, height, max(size))
            missing = _missing_views(views, guessed_camera, board)
            if not missing:
                say("That is enough.")
                break
            say(f"View {len(views)}. Next: {missing[0]}.")
    except KeyboardInterrupt:
        if not live:
            raise
    if 2 * miss_count > frames_seen and len(views) < _RECOMMENDED_VIEWS:
        reason = why_not_found(board, misses)
        require(not reason, f"The board does not show in {miss_count} of {frames_seen} images of {source}. {reason}")
    stride = max(1, math.ceil(len(views) / _MAX_VIEWS))
    return views[::stride], size


def _read_frames(source: Path, requested_size: ImageSize | None) -> Iterator[tuple[str, np.ndarray]]:
    """Photos whose EXIF tags turn them in different ways are all taken as the sensor saw them."""
    title = "Looking for the board"
    if source.is_dir() and not is_recording(source):
        paths = list_photos(source)
        warn_of_different_zooms(paths)
        if len({orientation(path) for path in paths}) > 1:
            say(
                "The photos are turned in different ways. The camera is fitted as its sensor is, without EXIF rotation."
            )
            return (
                (str(path), unturned(rgb, orientation(path)))
                for path, rgb in track(read_images(paths), title, len(paths))
            )
    return read_frames(source, title, _VIDEO_HZ, requested_size)


def _with_true_aspect(views: list[Corners], size: ImageSize) -> tuple[list[Corners], list[str]]:
    """Allows for a printer that stretched the board, and returns a warning if one did."""
    from scipy.optimize import minimize_scalar

    def stretched(aspect: float) -> list[Corners]:
        return [Corners(view.points * (1, aspect, 1), view.pixels) for view in views]

    def error(aspect: float) -> float:
        return _fit_camera(stretched(aspect), size, cv2.CALIB_FIX_K3).error

    best = minimize_scalar(error, bounds=_ASPECT_RANGE, method="bounded", options={"xatol": 5e-4})
    if abs(best.x - 1) < _MAX_STRETCH or best.fun > _MAX_STRETCHED_ERROR_RATIO * error(1):
        return views, []
    warning = (
        f"The board's squares are not square: they are {best.x:.3f} times as high as wide. This fit allows for that, "
        "and the other steps do not. Print it again at actual size."
    )
    return stretched(best.x), [warning]


def _outline_in_image(board: AnyBoard, corners: Corners) -> np.ndarray:
    """Returns the pixels (4, 2) of the board's outer corners, which need not be in view."""
    homography, _ = cv2.findHomography(corners.points[:, :2], corners.pixels)
    return cv2.perspectiveTransform(board.outline[None, :, :2], homography)[0]


def _fit_camera(views: Sequence[Corners], size: ImageSize, flags: int) -> _CameraFit:
    points = [view.points.astype(np.float32) for view in views]
    pixels = [view.pixels.astype(np.float32) for view in views]
    try:
        rms_error, matrix, distortion, _, _, deviations, *_ = cv2.calibrateCameraExtended(
            points, pixels, size, None, None, flags=flags
        )
    except cv2.error as error:
        raise UserError("These views of the board fit no camera. Tilt it, and move it all over the image.") from error
    camera = Camera.from_matrix(matrix, *size, distortion.ravel()[:5].tolist())
    return _CameraFit(camera, float(deviations.flat[0] / matrix[0, 0]), rms_error)


def _reprojection_errors(view: Corners, camera: Camera) -> np.ndarray:
    """Returns the errors (N,) in pixels, with the board at the pose that fits this view best."""
    return view.reprojection_errors(camera, view.estimate_pose(camera))


def _without_outliers(views: list[Corners], size: ImageSize) -> list[Corners]:
    """Drops the corners that a first fit misses by far, and views with many of them, unless too few would be left."""
    camera = _fit_camera(views, size, flags=0).camera
    errors_per_view = [_reprojection_errors(view, camera) for view in views]
    median_error = float(np.median(np.concatenate(errors_per_view)))
    threshold = max(_MIN_OUTLIER_ERROR, _OUTLIER_FACTOR * median_error)

    cleaned = []
    for view, errors in zip(views, errors_per_view, strict=True):
        is_inlier = errors < threshold
        if is_inlier.mean() > _MIN_INLIER_FRACTION:
            cleaned.append(view.select(is_inlier))
    return cleaned if len(cleaned) >= _MIN_VIEWS else views


def _choose_distortion_model(views: Sequence[Corners], size: ImageSize) -> tuple[int, float]:
    """Returns OpenCV's flags for the model with or without k3, and that model's held-out error in pixels."""
    error_without_k3 = _held_out_error(views, size, cv2.CALIB_FIX_K3)
    error_with_k3 = _held_out_error(views, size, flags=0)
    if error_with_k3 < _MAX_K3_ERROR_RATIO * error_without_k3:
        return 0, error_with_k3
    return cv2.CALIB_FIX_K3, error_without_k3


def _held_out_error(views: Sequence[Corners], size: ImageSize, flags: int) -> float:
    """Returns the root mean square reprojection error in pixels, by cross-validation over the views."""
    errors = []
    for fold in range(_NUM_FOLDS):
        training_views = [view for index, view in enumerate(views) if index % _NUM_FOLDS != fold]
        camera = _fit_camera(training_views, size, flags).camera
        errors += [_reprojection_errors(view, camera) for view in views[fold::_NUM_FOLDS]]
    return float(np.sqrt(np.square(np.concatenate(errors)).mean()))


def _untilted_sides(views: Sequence[Corners], camera: Camera, board: AnyBoard) -> list[str]:
    """Names the board's sides that are turned away from the camera in none of the views."""
    horizontal, vertical = np.array([board_tilt(view.estimate_pose(camera), board) for view in views]).T
    tilts = {"right": horizontal, "left": -horizontal, "lower": vertical, "upper": -vertical}
    return [side for side, angles in tilts.items() if angles.max() < _MIN_TILT]


def _missing_views(views: Sequence[Corners], camera: Camera, board: AnyBoard) -> list[str]:
    """Describes the views that the user should still add."""
    missing = []
    pixels = np.vstack([view.pixels for view in views])
    corners_per_region = np.bincount(region_indices(pixels, camera.width, camera.height), minlength=NUM_REGIONS)
    is_uncovered = corners_per_region < _MIN_CORNERS_PER_REGION
    if is_uncovered.any():
        missing.append(f"the board at the image's {region_names(is_uncovered)}")
    for side in _untilted_sides(views, camera, board):
        missing.append(f"the board with its {side} side turned away by 30 degrees")
    if len(views) < _RECOMMENDED_VIEWS:
        missing.append(f"{_RECOMMENDED_VIEWS - len(views)} more of any kind")
    return missing
