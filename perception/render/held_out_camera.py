"""A simulated stand-in for a real camera, whose look no training render has: wood, warm light and a cheap sensor."""

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.formats.images import decode_image, encode_image
from perception.geometry.camera import pixel_centres
from perception.scene.config import LightRanges, MaterialRanges, SceneConfig
from perception.scene.textures import SIZE, clouds

_WHITE_BALANCE = np.array([1.1, 1.0, 0.8], np.float32)
_BASELINE = 0.055  # Metres.


def held_out_config() -> SceneConfig:
    return SceneConfig(
        lights=LightRanges(count=(2, 2), intensity=(0.6, 0.9), ambient=(0.3, 0.5), shadow_prob=1.0),
        materials=MaterialRanges(texture_prob=0.2, background_texture_prob=1.0, background_tile=(3.0, 5.0)),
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
    off_axis = np.square(pixel_centres((height, width)) / (width, height) - 0.5).sum(axis=-1, keepdims=True)
    light = cv2.GaussianBlur(rgb, (0, 0), 0.8) * ((1 - 0.7 * off_axis) / 255).astype(np.float32) * _WHITE_BALANCE
    light += rng.standard_normal(light.shape, np.float32) * (0.008 + 0.02 * np.sqrt(light))
    return decode_image(encode_image((light.clip(0, 1) ** 0.85 * 255).astype(np.uint8), ".jpg", quality=80))


def stereo_depth(frame: Frame, rng: np.random.Generator) -> np.ndarray:
    """A stand-in for an active stereo camera, which shares no code and no parameter with training's depth noise.

    Its faults arise in disparity: shadows where the second eye cannot see, fattened foregrounds, matching noise that
    grows on dark surfaces, and steps of an eighth of a pixel.
    """
    depth, scale = frame.depth, frame.camera.fx * _BASELINE
    disparity = np.divide(scale, depth, out=np.zeros_like(depth), where=depth > 0)
    in_other_eye = np.arange(depth.shape[1]) - disparity
    shadowed = in_other_eye > np.minimum.accumulate(in_other_eye[:, ::-1], axis=1)[:, ::-1] + 0.25
    matched = cv2.GaussianBlur(cv2.medianBlur(cv2.dilate(disparity, np.ones((3, 3), np.uint8)), 5), (0, 0), 0.7)
    speckle = cv2.boxFilter(rng.standard_normal(depth.shape, np.float32), -1, (5, 5)) * 5
    darkness = 1 - frame.rgb.max(axis=-1) / 255
    matched = np.rint((matched + speckle * (0.04 + 0.06 * darkness)) * 8) / 8
    steep = np.hypot(*np.gradient(disparity)) * frame.camera.fx > 5 * disparity
    lost = shadowed | steep | (np.abs(speckle) * darkness > 1.8) | (matched <= 0) | (depth == 0)
    return np.where(lost, 0, scale / np.maximum(matched, 1e-3)).astype(np.float32)
