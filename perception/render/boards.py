"""Draws a printed calibration board into a rendered frame.

The board is supersampled here, because the ray caster takes one sample a pixel, which would shift its corners.
"""

from functools import lru_cache

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert
from perception.rig.board import AnyBoard

_TEXELS_PER_SQUARE = 60
_MARGIN_TEXELS = 20  # Blank paper around the pattern.
_SUPERSAMPLING = 3  # Samples along each side of a pixel.
_INK_GREY = 25
_PAPER_GREY = 215
_DEPTH_BIAS = 0.002  # Metres by which the board shows through the surface that it lies on.


def draw_board(frame: Frame, board: AnyBoard, camera_from_board: np.ndarray) -> np.ndarray:
    """Returns the frame's image, (H, W, 3) uint8, with the board in it. Whatever is nearer hides the board."""
    board_from_camera = invert(camera_from_board).astype(np.float32)
    camera_position = board_from_camera[:3, 3]
    rays = cv2.transform(_supersampled_rays(frame.camera), board_from_camera[:3, :3])

    # Where each ray meets the board, which is the plane z = 0 of its own frame.
    ray_z = np.where(rays[..., 2] == 0, np.float32(1e-9), rays[..., 2])
    board_depth = -camera_position[2] / ray_z
    board_xy = camera_position[:2] + rays[..., :2] * board_depth[..., None]
    texels = board_xy * (_TEXELS_PER_SQUARE / board.square) + _MARGIN_TEXELS - 0.5
    texels = texels.clip(-9, 9999)  # Rays that graze the plane meet it beyond the range that cv2.remap takes.

    sample_rows, sample_columns = rays.shape[:2]
    scene_depth = cv2.resize(
        frame.depth.astype(np.float32), (sample_columns, sample_rows), interpolation=cv2.INTER_NEAREST
    )
    is_unoccluded = (scene_depth == 0) | (board_depth < scene_depth + _DEPTH_BIAS)
    is_visible = (board_depth > 0) & is_unoccluded

    texture = _board_texture(board, from_behind=camera_position[2] > 0)
    samples = cv2.remap(texture, texels.astype(np.float32), None, cv2.INTER_LINEAR) * is_visible[..., None]
    pixels = cv2.resize(samples, (frame.camera.width, frame.camera.height), interpolation=cv2.INTER_AREA)
    premultiplied_grey, alpha = np.split(pixels, 2, axis=2)
    return np.rint(frame.rgb * (1 - alpha) + premultiplied_grey).clip(0, 255).astype(np.uint8)


def _board_texture(board: AnyBoard, from_behind: bool) -> np.ndarray:
    """(rows, columns, 2) float32: the grey level and the alpha of the printed sheet, whose back is blank."""
    whiteness = np.pad(board.picture(_TEXELS_PER_SQUARE) / 255, _MARGIN_TEXELS, constant_values=1)
    if from_behind:
        whiteness = np.ones_like(whiteness)
    grey = _INK_GREY + (_PAPER_GREY - _INK_GREY) * whiteness
    return np.dstack([grey, np.ones_like(grey)]).astype(np.float32)


@lru_cache(maxsize=1)
def _supersampled_rays(camera: Camera) -> np.ndarray:
    """(3 H, 3 W, 3) float32: the ray of each sample, in the camera's frame and with z = 1.

    Undistorting each of them would take seconds, so they are interpolated from a grid with a point at every other
    pixel, which reaches a little beyond the image.
    """
    grid_shape = (camera.height // 2 + 3, camera.width // 2 + 3)
    grid_rays = camera.rays(pixel_centres(grid_shape) * 2 - 2.5).astype(np.float32)
    samples = pixel_centres((camera.height * _SUPERSAMPLING, camera.width * _SUPERSAMPLING))
    samples_on_grid = ((samples + 0.5) / _SUPERSAMPLING + 2) / 2
    return cv2.remap(grid_rays, samples_on_grid.astype(np.float32), None, cv2.INTER_LINEAR)
