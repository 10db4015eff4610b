"""Colours for a mesh that has none, taken from the photos in which it was found and painted on the renders."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from scipy.spatial import KDTree

from perception.formats.bop import Frame
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform

_SPOTS, _CUBES = 1500, 48
_MAX_SHADING = 0.8


class LearntLook:
    """`frames` are views of photos, labelled by the teacher."""

    def __init__(self, part: Part, frames: Sequence[Frame]) -> None:
        self._part = part
        spots = (part.surface_points(_SPOTS, np.random.default_rng(0)) - part.centre) / part.diameter
        cubes = (np.indices((_CUBES,) * 3).transpose(1, 2, 3, 0) + 0.5) / _CUBES - 0.5
        self._spot_of_cube = KDTree(spots).query(cubes)[1]
        seen = np.full((len(frames), _SPOTS, 3), np.nan)
        for colours, frame in zip(seen, frames, strict=True):
            visible = frame.instances[0].visible
            hits = self._spots(frame, self._points(frame))
            counts = np.bincount(hits, minlength=_SPOTS)
            sums = np.stack([np.bincount(hits, channel, _SPOTS) for channel in frame.rgb[visible].T], axis=1)
            colours[counts > 0] = sums[counts > 0] / counts[counts > 0, None]
        sightings = np.isfinite(seen[..., 0]).sum(axis=0)
        known = sightings >= min(3, sightings.max())
        # The median passes over wrong poses, highlights and occluders. What was never seen copies its neighbour.
        self._colours = np.nanmedian(seen[:, known], axis=0)[KDTree(spots[known]).query(spots)[1]]

    @staticmethod
    def _points(frame: Frame) -> np.ndarray:
        """(N, 3) the visible pixels, in the camera frame."""
        visible = frame.instances[0].visible
        return frame.camera.rays(np.argwhere(visible)[:, ::-1]) * frame.depth[visible][:, None]

    def _spots(self, frame: Frame, points: np.ndarray) -> np.ndarray:
        places = transform(invert(frame.instances[0].camera_from_part), points) - self._part.centre
        cubes = ((places / self._part.diameter + 0.5) * _CUBES).astype(int).clip(0, _CUBES - 1)
        return self._spot_of_cube[tuple(cubes.T)]

    def paint(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """A render with the part in these colours, lit from a random side."""
        if not frame.instances or not frame.instances[0].visible.any():
            return frame
        visible, points = frame.instances[0].visible, self._points(frame)
        depth = frame.depth.astype(np.float32)
        slopes = np.stack([cv2.Sobel(depth, cv2.CV_32F, *order)[visible] for order in ((1, 0), (0, 1))], axis=1)
        slopes *= frame.camera.fx / (8 * points[:, 2:])
        leaning = slopes / np.sqrt(1 + np.square(slopes).sum(axis=1, keepdims=True))
        shading = 1 + leaning @ rng.uniform(-1, 1, 2) * _MAX_SHADING * rng.random()
        rgb = frame.rgb.copy()
        rgb[visible] = (self._colours[self._spots(frame, points)] * shading[:, None]).clip(0, 255)
        return replace(frame, rgb=rgb)
