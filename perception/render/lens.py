"""Lens distortion for the rasterizer, which draws only pinhole images."""

from functools import cache

import cv2
import numpy as np

from perception.geometry.camera import Camera, pixel_centres
from perception.render.rasterizer import Cameras, Images, PackedScenes, Rasterizer

_MAX_MARGIN = 1.0  # Image widths. A distortion model may send the rays of the image's corners anywhere.


class Lens:
    """Draws a pinhole image that covers the camera's view, and resamples it. Without distortion, it only draws."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self.enlarged = cache(self._enlarged)
        self._is_pinhole = not any(camera.distortion)
        if self._is_pinhole:
            return
        rays = camera.rays(pixel_centres((camera.height, camera.width)))
        margin = _MAX_MARGIN * camera.width
        pixels = (rays @ camera.matrix.T)[..., :2].clip(-margin, (camera.width + margin, camera.height + margin))
        self._corner = np.floor(pixels.min(axis=(0, 1)))
        self._map = (pixels - self._corner).astype(np.float32)
        self._pinhole_size = (np.ceil(self._map.max(axis=(0, 1))).astype(int) + 1).tolist()

    def _enlarged(self, factor: int) -> "Lens":
        """The lens for images with `factor` times the pixels along each side."""
        return Lens(self._camera.scaled(factor))

    def draw(self, rasterizer: Rasterizer, scenes: PackedScenes, cameras: Cameras, supersample: int) -> Images:
        """As `Rasterizer.draw`. The `cameras` must be near to this lens's own."""
        if self._is_pinhole:
            return rasterizer.draw(scenes, cameras, supersample)
        matrices = cameras.matrices.copy()
        matrices[:, :2, 2] -= self._corner
        pinhole = rasterizer.draw(
            scenes, Cameras(matrices, cameras.world_from_camera, *self._pinhole_size), supersample
        )
        return Images(
            rgba=self._resample(pinhole.rgba, cv2.INTER_LINEAR),
            depth=self._resample(pinhole.depth, cv2.INTER_NEAREST),
            labels=self._resample(pinhole.labels, cv2.INTER_NEAREST),
        )

    def _resample(self, images: np.ndarray, interpolation: int) -> np.ndarray:
        return np.array([cv2.remap(image, self._map, None, interpolation) for image in images])
