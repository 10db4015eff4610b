"""ChArUco boards and chessboards, and their detection in photos.

A board's frame has its origin at the top left corner, with x to the right, y down, and z into the paper.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_from_vector, transform

DEFAULT_SQUARE = 0.028
"""The side of a square, in metres. With it, the larger board fits on A4 and on US Letter."""
_MIN_MARKER_AGREEMENT = 0.7
_MIN_CORNERS = 6
_HOMOGRAPHY_THRESHOLD = 0.3  # Squares from where a flat board would have a corner. A wide lens bends it by less.
_DETECTION_SIDE = 1400  # Pixels. Markers in a small image are easier to read once it is enlarged.
_MIN_OUTLIER_ERROR = 0.5  # Pixels.
_OUTLIER_FACTOR = 3  # Times the median reprojection error.


class Corners(NamedTuple):
    """The chessboard corners that were detected in one image."""

    points: np.ndarray
    """(N, 3) metres, in the board's frame."""
    pixels: np.ndarray
    """(N, 2)"""

    def select(self, indices: np.ndarray | slice) -> "Corners":
        return Corners(self.points[indices], self.pixels[indices])

    def reprojection_errors(self, camera: Camera, camera_from_board: np.ndarray) -> np.ndarray:
        """Returns each corner's distance (N,) from its projection, in pixels."""
        projected = camera.project(transform(camera_from_board, self.points))
        return np.linalg.norm(projected - self.pixels, axis=1)

    def estimate_pose(self, camera: Camera) -> np.ndarray:
        """Returns `camera_from_board` (4, 4) by PnP, solved again without the corners that fit far worse than most."""
        camera_from_board = self._solve_pnp(camera)
        errors = self.reprojection_errors(camera, camera_from_board)
        inliers = self.select(errors <= max(_MIN_OUTLIER_ERROR, _OUTLIER_FACTOR * np.median(errors)))
        return inliers._solve_pnp(camera) if _spans_a_plane(inliers.points) else camera_from_board

    def _solve_pnp(self, camera: Camera) -> np.ndarray:
        distortion = np.array(camera.distortion)
        _, rotation_vector, translation = cv2.solvePnP(
            self.points, self.pixels, camera.matrix, distortion, flags=cv2.SOLVEPNP_SQPNP
        )
        rotation_vector, translation = cv2.solvePnPRefineLM(
            self.points, self.pixels, camera.matrix, distortion, rotation_vector, translation
        )
        return rigid(rotation_from_vector(rotation_vector), translation[:, 0])


def _spans_a_plane(points: np.ndarray) -> bool:
    """Whether at least two of the board's rows have at least two of these corners (N, 3) each."""
    _, corners_per_row = np.unique(points[:, 1], return_counts=True)
    return bool((corners_per_row > 1).sum() > 1)


@dataclass(frozen=True)
class AnyBoard(ABC):
    """A board of `columns` by `rows` squares."""

    columns: int
    rows: int
    square: float
    """The side of a square, in metres."""

    @abstractmethod
    def detect(self, rgb: np.ndarray) -> Corners | None:
        """Returns the board's corners in an image, or None if too few of them show to give a pose."""

    @abstractmethod
    def picture(self, square_pixels: int) -> np.ndarray:
        """Draws the board as a (H, W) uint8 image with no margin."""

    @property
    def is_symmetric(self) -> bool:
        """Whether it looks the same when it is turned by half a turn."""
        return False

    @property
    def size(self) -> np.ndarray:
        """(2,) the width and the height, in metres."""
        return np.array([self.columns, self.rows]) * self.square

    @property
    def centre(self) -> np.ndarray:
        """(3,) metres, in the board's frame."""
        return np.append(self.size / 2, 0)

    @property
    def outline(self) -> np.ndarray:
        """(4, 3) the outer corners, in metres in the board's frame."""
        unit_square = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
        return unit_square * np.append(self.size, 0)


@dataclass(frozen=True)
class Chessboard(AnyBoard):
    """All of it must be in view."""

    @property
    def is_symmetric(self) -> bool:
        return (self.columns + self.rows) % 2 == 0

    def picture(self, square_pixels: int) -> np.ndarray:
        squares = np.indices((self.rows, self.columns)).sum(axis=0) % 2 * 255
        return squares.astype(np.uint8).repeat(square_pixels, axis=0).repeat(square_pixels, axis=1)

    def detect(self, rgb: np.ndarray) -> Corners | None:
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        zoom = min(1.0, _DETECTION_SIDE / max(grey.shape))
        resized = cv2.resize(grey, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        shape = (self.rows - 1, self.columns - 1)
        is_found, found, flags = cv2.findChessboardCornersSBWithMeta(resized, shape[::-1], cv2.CALIB_CB_LARGER)
        if not is_found or sorted(flags.shape) != sorted(shape):
            return None
        grid = found.reshape(*flags.shape, 2).astype(float)
        if grid.shape[:2] != shape:
            grid = grid.swapaxes(0, 1)
        if np.linalg.det([grid[0, 1] - grid[0, 0], grid[1, 0] - grid[0, 0]]) < 0:  # Or z would leave the paper.
            grid = grid[::-1]
        x, y = ((grid[:-1, :-1] + grid[1:, 1:]) / 2).round().astype(int).transpose(2, 0, 1)
        is_even = np.indices(x.shape).sum(axis=0) % 2 == 0
        if resized[y, x][is_even].mean() > resized[y, x][~is_even].mean():  # The first square is black.
            grid = grid[::-1, ::-1]
        rows, columns = np.indices(shape).reshape(2, -1) + 1
        points = np.column_stack([columns, rows, 0 * rows]) * self.square
        return Corners(points, (grid.reshape(-1, 2) + 0.5) / zoom - 0.5)


@dataclass(frozen=True)
class Board(AnyBoard):
    """A ChArUco board."""

    first_marker: int
    """The id of its first ArUco marker. The others follow in order."""
    dictionary: int = cv2.aruco.DICT_4X4_50
    marker_fraction: float = 0.7
    """Of a square's side."""
    legacy: bool | None = False
    """Whether it has the layout of OpenCV before 4.6, which differs for an even number of rows. None tries both."""

    def picture(self, square_pixels: int) -> np.ndarray:
        size = (self.columns * square_pixels, self.rows * square_pixels)
        return self._charuco.generateImage(size, marginSize=0)

    def detect(self, rgb: np.ndarray) -> Corners | None:
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        zoom = float(np.clip(_DETECTION_SIDE / max(grey.shape), 0.5, 3))
        interpolation = cv2.INTER_CUBIC if zoom > 1 else cv2.INTER_AREA
        resized = cv2.resize(grey, None, fx=zoom, fy=zoom, interpolation=interpolation)
        blurred = cv2.GaussianBlur(resized, (0, 0), 1.2 * max(zoom, 1))
        sharpened = cv2.addWeighted(resized, 2.5, blurred, -1.5, 0)

        # The two layouts are nearly one another, moved by a square.
        layouts = self._both_layouts if self.legacy is None else [self]
        attempts = [layout._detector.detectBoard(sharpened) for layout in layouts]
        agreements = [
            layout._marker_agreement(markers, marker_ids)
            for layout, (_, _, markers, marker_ids) in zip(layouts, attempts, strict=True)
        ]
        if max(agreements) < _MIN_MARKER_AGREEMENT:
            return None
        pixels, corner_ids, _, _ = attempts[int(np.argmax(agreements))]
        if corner_ids is None or len(corner_ids) < _MIN_CORNERS:
            return None
        all_corners = np.array(self._charuco.getChessboardCorners(), float).reshape(-1, 3)
        points = all_corners[corner_ids.ravel()] * self.square
        if not _spans_a_plane(points):
            return None

        pixels = pixels.reshape(-1, 2).astype(np.float32)
        spacing = _median_spacing(pixels)
        pixels = _refine_corners(resized, pixels, spacing * (1 - self.marker_fraction) / 2)
        corners = Corners(points, (pixels + 0.5) / zoom - 0.5)

        threshold = _HOMOGRAPHY_THRESHOLD * spacing / zoom
        _, is_inlier = cv2.findHomography(points[:, :2], corners.pixels, cv2.RANSAC, threshold)
        corners = corners.select(is_inlier.ravel() > 0)
        if len(corners.points) < _MIN_CORNERS or not _spans_a_plane(corners.points):
            return None
        return corners

    @cached_property
    def _both_layouts(self) -> list["Board"]:
        return [replace(self, legacy=False), replace(self, legacy=True)]

    def _marker_agreement(self, markers: Sequence[np.ndarray], marker_ids: np.ndarray | None) -> float:
        """The fraction of the markers that lie as on this board. Another of the same dictionary has the same ids."""
        if marker_ids is None:
            return 0.0
        expected = np.array(self._charuco.getObjPoints())[..., :2]
        indices = marker_ids.ravel() - self.first_marker
        is_own = (indices >= 0) & (indices < len(expected))
        if not is_own.any():
            return 0.0
        pixels = np.reshape(markers, (-1, 4, 2))[is_own].reshape(-1, 2)
        _, is_inlier = cv2.findHomography(
            pixels, expected[indices[is_own]].reshape(-1, 2), cv2.RANSAC, _HOMOGRAPHY_THRESHOLD
        )
        return 0.0 if is_inlier is None else float(is_inlier.mean())

    @cached_property
    def _charuco(self) -> "cv2.aruco.CharucoBoard":
        """OpenCV's model of the board, with squares of side 1."""
        marker_ids = self.first_marker + np.arange(self.columns * self.rows // 2)
        dictionary = cv2.aruco.getPredefinedDictionary(self.dictionary)
        board = cv2.aruco.CharucoBoard((self.columns, self.rows), 1.0, self.marker_fraction, dictionary, marker_ids)
        board.setLegacyPattern(bool(self.legacy))
        return board

    @cached_property
    def _detector(self) -> "cv2.aruco.CharucoDetector":
        """A detector that is tuned for small, blurred markers."""
        charuco = cv2.aruco.CharucoParameters()
        charuco.checkMarkers = False  # One misread marker would lose the whole board. `detect` drops its corners.
        charuco.tryRefineMarkers = True

        markers = cv2.aruco.DetectorParameters()
        markers.polygonalApproxAccuracyRate = 0.06
        markers.adaptiveThreshWinSizeMin = 9
        markers.adaptiveThreshWinSizeMax = 39
        markers.adaptiveThreshWinSizeStep = 15
        markers.perspectiveRemovePixelPerCell = 8
        markers.perspectiveRemoveIgnoredMarginPerCell = 0.25
        return cv2.aruco.CharucoDetector(self._charuco, charuco, markers)


def _median_spacing(pixels: np.ndarray) -> np.floating:
    """Returns the median distance from a corner (N, 2) to its nearest neighbour, which is about a square's side."""
    distances = np.linalg.norm(pixels[:, None] - pixels, axis=2)
    return np.median(np.sort(distances, axis=1)[:, 1])


def _refine_corners(grey: np.ndarray, pixels: np.ndarray, margin: np.floating) -> np.ndarray:
    """Returns subpixel corners (N, 2). OpenCV's releases differ by half a pixel in those that its detector gives."""
    # The window stays within the white `margin` between a corner and the markers beside it.
    radius = int(np.clip(margin, 2, 12))
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 0.002)
    refined = cv2.cornerSubPix(grey, pixels, (radius, radius), (-1, -1), criteria)
    return refined.reshape(-1, 2).astype(float)


class Boards(NamedTuple):
    """The pair of boards. Their markers differ, so both may be in one photo. A user's own board serves as both."""

    table: AnyBoard
    """The larger one, which lies on the table. It also serves to calibrate the intrinsics."""
    hand: AnyBoard
    """The smaller one, which is fixed to the arm's last link."""

    @classmethod
    def with_square(cls, square: float = DEFAULT_SQUARE) -> "Boards":
        """`square` is the side of a printed square, in metres."""
        table = Board(columns=9, rows=6, square=square, first_marker=0)
        hand = Board(columns=5, rows=4, square=square, first_marker=30)
        return cls(table, hand)


def board_tilt(camera_from_board: np.ndarray, board: AnyBoard) -> np.ndarray:
    """Returns the angles (2,), in radians, by which the board's right and lower sides in the image are turned away."""
    centre = transform(camera_from_board, board.centre)
    normal = camera_from_board[:3, 2]
    return np.arctan2(centre[:2], centre[2]) - np.arctan2(normal[:2], normal[2])
