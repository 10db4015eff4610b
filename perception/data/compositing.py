"""What makes a pasted or rendered part's edges look like a photographed part's."""

import cv2
import numpy as np

_SHADOW_PROB = 0.7
_SHADOW_SHIFT = 0.03  # The standard deviation of its offset, as a fraction of the image's side.
_SHADOW_DROP = 0.02  # Its mean offset down the image, likewise.
_SHADOW_BLUR = (0.01, 0.05)
_LENS_BLUR_PROB = 0.6
_MIN_LENS_BLUR = 0.3  # Of the largest.
_LINEAR_FROM_PIXEL = np.arange(256, dtype=np.float32) ** 2  # A gamma of 2 is near enough, and has a fast inverse.


def blend(front: np.ndarray, back: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Both images are (S, S, 3) uint8, and `alpha` is (S, S) float32."""
    return cv2.blendLinear(front, back, alpha, 1 - alpha)


def cast_shadow(
    background: np.ndarray, visible: np.ndarray, max_darkness: float, rng: np.random.Generator
) -> np.ndarray:
    """Darkens an image (S, S, 3) under a shifted and blurred copy of the parts' mask (S, S) float32."""
    if not max_darkness or rng.random() >= _SHADOW_PROB:
        return background
    size = len(visible)
    shift = size * rng.normal((0, _SHADOW_DROP), _SHADOW_SHIFT)
    shifted = cv2.warpAffine(visible, np.column_stack([np.eye(2), shift]), (size, size))
    shadow = cv2.GaussianBlur(shifted, (0, 0), size * rng.uniform(*_SHADOW_BLUR))
    return blend(np.zeros_like(background), background, shadow * np.float32(rng.uniform(0, max_darkness)))


def lens_blur(image: np.ndarray, max_sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Blurs an image (S, S, 3) uint8 in linear light, as a lens does.

    That moves each edge towards its dark side. A network that has not seen it takes a dark part for a smaller one.
    """
    if not max_sigma or rng.random() >= _LENS_BLUR_PROB:
        return image
    sigma = max_sigma * rng.uniform(_MIN_LENS_BLUR, 1)
    blurred = cv2.GaussianBlur(cv2.LUT(image, _LINEAR_FROM_PIXEL), (0, 0), sigma)
    return cv2.convertScaleAbs(cv2.sqrt(blurred))
