"""The inputs of the graphs that take batches of whole images: their descriptions, axes and examples."""

import cv2
import numpy as np

from perception.export.graph import Inputs

INPUT_DESCRIPTIONS = {
    "images": "(N, H, W, 3) uint8 RGB, of any size",
    "depth": "(N, H, W) float32 metres along z, aligned to the images; 0 where there is no reading",
}
DYNAMIC_AXES = {name: {0: "N", 1: "H", 2: "W"} for name in INPUT_DESCRIPTIONS}


def example_batches(inputs: str, image_size: tuple[int, int]) -> list[Inputs]:
    """Batches that are larger than the encoder's width and height, of that size, and smaller and upright.

    The first is the one to trace, since it takes the path that resizes. `inputs` is "rgb", "depth" or "rgbd".
    """
    rng = np.random.default_rng(0)
    width, height = image_size
    shapes = [(3, 2 * width + 7, 2 * height + 3), (1, width, height), (2, width // 2 + 1, height - 3)]
    return [_random_batch(inputs, *shape, rng) for shape in shapes]


def _random_batch(inputs: str, count: int, width: int, height: int, rng: np.random.Generator) -> Inputs:
    """Smooth noise, with depth images that have holes."""
    coarse_noise = rng.integers(256, size=(count, 12, 12, 3), dtype=np.uint8)
    images = np.stack([cv2.resize(noise, (width, height)) for noise in coarse_noise])
    batch = {}
    if inputs != "depth":
        batch["images"] = images
    if inputs != "rgb":
        has_reading = images[..., 1] > 40
        batch["depth"] = ((1 + images[..., 0] / 2000) * has_reading).astype(np.float32)
    return batch
