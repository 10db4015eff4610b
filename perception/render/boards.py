"""Draws a printed board into a frame. A ray caster's single sample a pixel would shift its corners."""

from functools import lru_cache

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert
from perception.rig.board import Board

_SQUARE_PIXELS, _MARGIN, _SAMPLES = 60, 20, 3
_INK, _PAPER = 25, 215
_FLUSH = 0.002  # Metres by which it shows through what it lies on.


@lru_cache(maxsize=1)
def _fine_rays(camera: Camera) -> np.ndarray:
    """(H, W, 3) for each sample. Undistorting each of them would take seconds."""
    coarse = camera.rays(pixel_centres((camera.height // 2 + 3, camera.width // 2 + 3)) * 2 - 2.5).astype(np.float32)
    places = ((pixel_centres((camera.height * _SAMPLES, camera.width * _SAMPLES)) + 0.5) / _SAMPLES + 2) / 2
    return cv2.remap(coarse, places.astype(np.float32), None, cv2.INTER_LINEAR)


def draw_board(frame: Frame, board: Board, camera_from_board: np.ndarray) -> np.ndarray:
    """The frame's image with the board in it, behind whatever is nearer. The back of the board is blank."""
    size, pose = (frame.camera.width, frame.camera.height), invert(camera_from_board).astype(np.float32)
    rays, eye = cv2.transform(_fine_rays(frame.camera), pose[:3, :3]), pose[:3, 3]
    depth = -eye[2] / np.where(rays[..., 2] == 0, np.float32(1e-9), rays[..., 2])
    places = ((eye[:2] + rays[..., :2] * depth[..., None]) * (_SQUARE_PIXELS / board.square) + _MARGIN - 0.5).clip(
        -9, 9999
    )
    white = np.pad(board.picture(_SQUARE_PIXELS) / 255, _MARGIN, constant_values=1).clip(int(eye[2] > 0))
    sheet = np.dstack([_INK + (_PAPER - _INK) * white, np.ones_like(white)]).astype(np.float32)
    others = cv2.resize(frame.depth.astype(np.float32), rays.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    shows = (depth > 0) & ((others == 0) | (depth < others + _FLUSH))
    drawn = cv2.remap(sheet, places.astype(np.float32), None, cv2.INTER_LINEAR) * shows[..., None]
    grey, cover = np.split(cv2.resize(drawn, size, interpolation=cv2.INTER_AREA), 2, axis=2)
    return np.rint(frame.rgb * (1 - cover) + grey).clip(0, 255).astype(np.uint8)
