"""The two ChArUco boards, and finding them in photos.

A board's frame starts at its top left corner, with x to the right, y down, and z into the paper.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_from_vector, transform

SQUARE = 0.028
"""Metres. The larger board then fits on A4 and on US Letter."""
_MARKER = 0.7  # Of a square.
_MIN_CORNERS = 6
_ASTRAY = 0.3  # Squares from where a flat board would have it. A wide lens bends it by less.
_SEARCHED_SIDE = 1400  # Pixels. Markers in a small image are easier to read once it is enlarged.


class Corners(NamedTuple):
    points: np.ndarray
    """(N, 3) in the board's frame."""
    pixels: np.ndarray
    """(N, 2)"""

    def only(self, which: np.ndarray | slice) -> "Corners":
        return Corners(self.points[which], self.pixels[which])

    def misses(self, camera: Camera, camera_from_board: np.ndarray) -> np.ndarray:
        """(N,) pixels."""
        return np.linalg.norm(camera.project(transform(camera_from_board, self.points)) - self.pixels, axis=1)

    def pose(self, camera: Camera) -> np.ndarray:
        """`camera_from_board`, without the corners that fit far worse than the rest."""
        lens, used = (camera.matrix, np.array(camera.distortion)), self
        for _ in range(2):
            _, turn, shift = cv2.solvePnP(used.points, used.pixels, *lens, flags=cv2.SOLVEPNP_SQPNP)
            turn, shift = cv2.solvePnPRefineLM(used.points, used.pixels, *lens, turn, shift)
            pose = rigid(rotation_from_vector(turn), shift[:, 0])
            misses = self.misses(camera, pose)
            used = self.only(misses <= max(0.5, 3 * np.median(misses)))
            if not _spans_a_plane(used.points):
                break
        return pose


def _spans_a_plane(points: np.ndarray) -> bool:
    """Whether two rows have two corners each, or more."""
    return bool((np.unique(points[:, 1], return_counts=True)[1] > 1).sum() > 1)


@dataclass(frozen=True)
class Board:
    columns: int
    rows: int
    square: float
    """Metres."""
    first_marker: int

    @property
    def size(self) -> np.ndarray:
        """(2,) metres."""
        return np.array([self.columns, self.rows]) * self.square

    @property
    def middle(self) -> np.ndarray:
        return np.append(self.size / 2, 0)

    @property
    def outline(self) -> np.ndarray:
        """(4, 3)"""
        return np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]) * 2 * self.middle

    @cached_property
    def _layout(self) -> Any:
        markers = self.first_marker + np.arange(self.columns * self.rows // 2)
        dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)
        return cv2.aruco.CharucoBoard((self.columns, self.rows), 1.0, _MARKER, dictionary, markers)

    @cached_property
    def _detector(self) -> Any:
        """Set for markers that are small and soft."""
        corners, markers = cv2.aruco.CharucoParameters(), cv2.aruco.DetectorParameters()
        corners.checkMarkers = False  # One misread marker would lose the whole board. `find` drops its corners.
        corners.tryRefineMarkers, markers.polygonalApproxAccuracyRate = True, 0.06
        markers.adaptiveThreshWinSizeMin, markers.adaptiveThreshWinSizeMax, markers.adaptiveThreshWinSizeStep = (
            9,
            39,
            15,
        )
        markers.perspectiveRemovePixelPerCell, markers.perspectiveRemoveIgnoredMarginPerCell = 8, 0.25
        return cv2.aruco.CharucoDetector(self._layout, corners, markers)

    def picture(self, square_pixels: int) -> np.ndarray:
        """(H, W) uint8, with no margin."""
        return self._layout.generateImage((self.columns * square_pixels, self.rows * square_pixels), marginSize=0)

    def find(self, rgb: np.ndarray) -> Corners | None:
        """None unless enough of it shows to give a pose."""
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        zoom = float(np.clip(_SEARCHED_SIDE / max(grey.shape), 0.5, 3))
        searched = cv2.resize(grey, None, None, zoom, zoom, cv2.INTER_CUBIC if zoom > 1 else cv2.INTER_AREA)
        sharpened = cv2.addWeighted(searched, 2.5, cv2.GaussianBlur(searched, (0, 0), 1.2 * max(zoom, 1)), -1.5, 0)
        pixels, numbers, _, _ = self._detector.detectBoard(sharpened)
        if numbers is None or len(numbers) < _MIN_CORNERS:
            return None
        points = np.array(self._layout.getChessboardCorners(), float).reshape(-1, 3)[numbers.ravel()] * self.square
        if not _spans_a_plane(points):
            return None
        # OpenCV's releases differ by half a pixel in these corners, so they are found again here.
        pixels = pixels.reshape(-1, 2).astype(np.float32)
        nearest = np.sort(np.linalg.norm(pixels[:, None] - pixels, axis=2), axis=1)[:, 1]
        reach = int(np.clip(np.median(nearest) * (1 - _MARKER) / 2, 2, 12))
        until = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 0.002)
        pixels = cv2.cornerSubPix(searched, pixels, (reach, reach), (-1, -1), until)
        found = Corners(points, (pixels.reshape(-1, 2).astype(float) + 0.5) / zoom - 0.5)
        flat = cv2.findHomography(points[:, :2], found.pixels, cv2.RANSAC, _ASTRAY * np.median(nearest) / zoom)[1]
        found = found.only(flat.ravel() > 0)
        return found if len(found.points) >= _MIN_CORNERS and _spans_a_plane(found.points) else None


class Boards(NamedTuple):
    """Their markers differ, so both may be in a photo."""

    table: Board
    hand: Board

    @classmethod
    def of(cls, square: float = SQUARE) -> "Boards":
        return cls(Board(9, 6, square, 0), Board(5, 4, square, 30))


def tilt(camera_from_board: np.ndarray, board: Board) -> np.ndarray:
    """(2,) radians by which the board's right side and its lower side, in the image, are turned away."""
    sight, normal = transform(camera_from_board, board.middle), camera_from_board[:3, 2]
    return np.arctan2(sight[:2], sight[2]) - np.arctan2(normal[:2], normal[2])
