"""A simulated stand-in for a real camera, whose look no training render has: wood, warm light and a cheap sensor."""

import cv2
import numpy as np

from perception.formats.images import decode_image, encode_image
from perception.geometry.camera import cell_centres
from perception.scene.config import LightRanges, MaterialRanges, SceneConfig
from perception.scene.textures import SIZE, clouds

_WHITE_BALANCE = np.array([1.1, 1.0, 0.8], np.float32)


def stand_in_config() -> SceneConfig:
    return SceneConfig(
        lights=LightRanges(count=(2, 2), intensity=(0.6, 0.9), ambient=(0.3, 0.5), shadow_share=1.0),
        materials=MaterialRanges(textured_share=0.2, background_textured_share=1.0, background_tile=(3.0, 5.0)),
    )


def wood_textures(rng: np.random.Generator, count: int = 6) -> np.ndarray:
    """(count, SIZE, SIZE, 3) uint8."""
    planks = []
    for _ in range(count):
        rings = np.sin(2 * np.pi * (np.arange(SIZE) / SIZE * rng.integers(5, 14) + 1.2 * clouds(rng)))
        planks.append((0.8 + 0.14 * rings[..., None]) * np.array([205, 165, 120]) * rng.uniform(0.6, 1.1))
    return np.clip(planks, 0, 255).astype(np.uint8)


def photograph(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Soft focus, vignetting, a warm cast, a tone curve, shot noise and JPEG."""
    height, width = rgb.shape[:2]
    off_axis = np.square(cell_centres((height, width)) / (width, height) - 0.5).sum(axis=-1, keepdims=True)
    light = cv2.GaussianBlur(rgb, (0, 0), 0.8) * ((1 - 0.7 * off_axis) / 255).astype(np.float32) * _WHITE_BALANCE
    light += rng.standard_normal(light.shape, np.float32) * (0.008 + 0.02 * np.sqrt(light))
    return decode_image(encode_image((light.clip(0, 1) ** 0.85 * 255).astype(np.uint8), ".jpg", quality=80))
