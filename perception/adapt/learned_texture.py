"""A texture for a mesh that has none, learned from the pseudo-labelled photos and applied to the renders."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial import KDTree

from perception.formats.bop import Frame
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform

_TEXELS = 1500  # Points on the surface, each with one colour.
_VOXELS_PER_SIDE = 48  # Of the grid that looks up the nearest texel.
_MIN_VIEWS_PER_TEXEL = 3
_MAX_SHADING = 0.8
_SOBEL_GAIN = 8


class LearnedTexture:
    """The median colour of each point of the part's surface, over labelled views of it in photos."""

    def __init__(self, part: Part, views: Sequence[Frame]) -> None:
        self._part = part
        # Texels and voxels are in diameters from the part's centre.
        texels = (part.surface_points(_TEXELS, np.random.default_rng(0)) - part.centre) / part.diameter
        voxel_indices = np.indices((_VOXELS_PER_SIDE,) * 3).transpose(1, 2, 3, 0)
        voxel_centres = (voxel_indices + 0.5) / _VOXELS_PER_SIDE - 0.5
        _, self._texel_of_voxel = KDTree(texels).query(voxel_centres)

        colours_by_view = np.stack([self._texel_colours(view) for view in views])
        view_counts = np.isfinite(colours_by_view[..., 0]).sum(axis=0)
        is_observed = view_counts >= min(_MIN_VIEWS_PER_TEXEL, view_counts.max())
        # The median ignores wrong poses, highlights and occluders. A texel that is not observed copies its neighbour.
        observed_colours = np.nanmedian(colours_by_view[:, is_observed], axis=0)
        _, nearest_observed = KDTree(texels[is_observed]).query(texels)
        self._colours = observed_colours[nearest_observed]

    def apply(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """Returns the render with the part in this texture, lit from a random side."""
        if not frame.instances or not frame.instances[0].visible.any():
            return frame
        points = _visible_points(frame)
        colours = self._colours[self._nearest_texels(frame, points)]
        shading = _random_shading(frame, points, rng)
        rgb = frame.rgb.copy()
        rgb[frame.instances[0].visible] = (colours * shading[:, None]).clip(0, 255)
        return replace(frame, rgb=rgb)

    def _texel_colours(self, view: Frame) -> np.ndarray:
        """Returns (texels, 3): the mean colour of each texel in one view, or NaN where it is not visible."""
        texel_of_pixel = self._nearest_texels(view, _visible_points(view))
        pixels = view.rgb[view.instances[0].visible]
        counts = np.bincount(texel_of_pixel, minlength=_TEXELS)
        sums = np.stack([np.bincount(texel_of_pixel, channel, _TEXELS) for channel in pixels.T], axis=1)
        is_visible = counts > 0
        colours = np.full((_TEXELS, 3), np.nan)
        colours[is_visible] = sums[is_visible] / counts[is_visible, None]
        return colours

    def _nearest_texels(self, frame: Frame, points: np.ndarray) -> np.ndarray:
        """Returns (N,) indices, for points (N, 3) in the camera frame."""
        part_from_camera = invert(frame.instances[0].camera_from_part)
        from_centre = transform(part_from_camera, points) - self._part.centre
        voxels = ((from_centre / self._part.diameter + 0.5) * _VOXELS_PER_SIDE).astype(int)
        return self._texel_of_voxel[tuple(voxels.clip(0, _VOXELS_PER_SIDE - 1).T)]


def _visible_points(frame: Frame) -> np.ndarray:
    """Returns the part's visible pixels as points (N, 3) in the camera frame."""
    visible = frame.instances[0].visible
    pixels = np.argwhere(visible)[:, ::-1]
    return frame.camera.rays(pixels) * frame.depth[visible][:, None]


def _random_shading(frame: Frame, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns (N,) gains near 1 for the visible points (N, 3), from the normals of the depth image."""
    visible = frame.instances[0].visible
    depth = frame.depth.astype(np.float32)
    slope_x = cv2.Sobel(depth, cv2.CV_32F, 1, 0)[visible]
    slope_y = cv2.Sobel(depth, cv2.CV_32F, 0, 1)[visible]
    slopes = np.stack([slope_x, slope_y], axis=1)
    slopes *= frame.camera.fx / (_SOBEL_GAIN * points[:, 2:])
    normals_xy = slopes / np.sqrt(1 + np.square(slopes).sum(axis=1, keepdims=True))
    light_xy = rng.uniform(-1, 1, 2)
    return 1 + normals_xy @ light_xy * _MAX_SHADING * rng.random()
