"""The held-out simulated camera, which is the target domain where there are no real photos.

No training render has its appearance: wooden surfaces, warm light and a cheap sensor.
"""

from functools import lru_cache

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.formats.images import decode_image, encode_image
from perception.geometry.camera import pixel_centres
from perception.scene.config import LightRanges, MaterialRanges, SceneConfig
from perception.scene.textures import SIZE, clouds

_WOOD_RGB = np.array([205, 165, 120])

_DEFOCUS_SIGMA = 0.8  # Pixels.
_VIGNETTING = 0.7
_WHITE_BALANCE = np.array([1.1, 1.0, 0.8], np.float32)
_READ_NOISE = 0.008  # Standard deviation, where white is 1.
_SHOT_NOISE = 0.02  # The same at white. It falls with the square root of the light.
_TONE_GAMMA = 0.85
_JPEG_QUALITY = 80

_STEREO_BASELINE = 0.055  # Metres.
_DISPARITY_STEPS_PER_PIXEL = 8
_MAX_SURFACE_SLOPE = 5  # The tangent of the slant beyond which stereo matching fails.


def held_out_config() -> SceneConfig:
    """The lights and materials of the scenes that this camera sees."""
    return SceneConfig(
        lights=LightRanges(count=(2, 2), intensity=(0.6, 0.9), ambient=(0.3, 0.5), shadow_prob=1.0),
        materials=MaterialRanges(texture_prob=0.2, background_texture_prob=1.0, background_tile=(3.0, 5.0)),
    )


def wood_textures(rng: np.random.Generator, count: int = 6) -> np.ndarray:
    """Procedural planks, as (count, SIZE, SIZE, 3) uint8 RGB."""
    planks = []
    for _ in range(count):
        ring_count = rng.integers(5, 14)
        phase = np.arange(SIZE) / SIZE * ring_count + 1.2 * clouds(rng)
        rings = np.sin(2 * np.pi * phase)
        brightness = rng.uniform(0.6, 1.1)
        planks.append((0.8 + 0.14 * rings[..., None]) * _WOOD_RGB * brightness)
    return np.clip(planks, 0, 255).astype(np.uint8)


@lru_cache(maxsize=4)
def _colour_gains(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The vignetting and the white balance. Each is (H, W, 3), since numpy broadcasts slowly along a short axis."""
    from_centre = pixel_centres((height, width)) / (width, height) - 0.5
    squared_radius = np.square(from_centre).sum(axis=-1, keepdims=True)
    gain = ((1 - _VIGNETTING * squared_radius) / 255).astype(np.float32)
    return np.tile(gain, 3), np.tile(_WHITE_BALANCE, (height, width, 1))


def photograph(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Adds soft focus, vignetting, a warm cast, noise, a tone curve and JPEG artefacts to (H, W, 3) uint8 RGB."""
    gain, white_balance = _colour_gains(*rgb.shape[:2])
    light = cv2.GaussianBlur(rgb, (0, 0), _DEFOCUS_SIGMA) * gain * white_balance

    noise_deviation = _READ_NOISE + _SHOT_NOISE * np.sqrt(light)
    light += rng.standard_normal(light.shape, np.float32) * noise_deviation

    image = (light.clip(0, 1) ** _TONE_GAMMA * 255).astype(np.uint8)
    return decode_image(encode_image(image, ".jpg", quality=_JPEG_QUALITY))


def stereo_depth(frame: Frame, rng: np.random.Generator) -> np.ndarray:
    """The frame's depth as an active stereo camera would measure it: (H, W) float32 metres, and 0 where that fails.

    This model shares no code and no parameter with the depth noise that training adds. Its faults arise in disparity:
    shadows where the second imager cannot see, fattened foregrounds, matching noise that grows on dark surfaces, and
    steps of an eighth of a pixel.
    """
    depth = frame.depth
    disparity_at_one_metre = frame.camera.fx * _STEREO_BASELINE
    disparity = np.divide(disparity_at_one_metre, depth, out=np.zeros_like(depth), where=depth > 0)

    fattened = cv2.dilate(disparity, np.ones((3, 3), np.uint8))
    smoothed = cv2.GaussianBlur(cv2.medianBlur(fattened, 5), (0, 0), 0.7)
    white_noise = rng.standard_normal(depth.shape, np.float32)
    speckle = cv2.boxFilter(white_noise, -1, (5, 5)) * 5  # Correlated over the window, with unit variance.
    darkness = 1 - np.maximum.reduce(cv2.split(frame.rgb)) / 255
    noisy = smoothed + speckle * (0.04 + 0.06 * darkness)
    measured = np.rint(noisy * _DISPARITY_STEPS_PER_PIXEL) / _DISPARITY_STEPS_PER_PIXEL

    gradient_y, gradient_x = np.gradient(disparity)
    is_too_steep = np.hypot(gradient_y, gradient_x) * frame.camera.fx > _MAX_SURFACE_SLOPE * disparity
    is_too_dark = np.abs(speckle) * darkness > 1.8
    is_lost = _hidden_from_second_imager(disparity) | is_too_steep | is_too_dark | (measured <= 0) | (depth == 0)
    return np.where(is_lost, 0, disparity_at_one_metre / np.maximum(measured, 1e-3)).astype(np.float32)


def _hidden_from_second_imager(disparity: np.ndarray) -> np.ndarray:
    """(H, W) bool. A pixel is hidden if one to its right lands to its left in the second image."""
    second_column = np.arange(disparity.shape[1]) - disparity
    minimum_to_the_right = np.minimum.accumulate(second_column[:, ::-1], axis=1)[:, ::-1]
    return second_column > minimum_to_the_right + 0.25
