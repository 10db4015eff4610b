"""HDR environment maps for the dome light, which lights a scene from every side."""

from pathlib import Path

import cv2
import numpy as np

from perception.errors import require
from perception.formats.images import read_radiance
from perception.geometry.camera import pixel_centres
from perception.scene.textures import clouds

# The ground and the backdrop hide the dome, so only its light matters, and a small map is enough.
_WIDTH = 256
_HEIGHT = 128
_PROCEDURAL_DOMES = 32
_MAX_DOMES_FROM_FILES = 64
_ROW_AREAS = np.sin((np.arange(_HEIGHT) + 0.5) / _HEIGHT * np.pi)  # The cosine of each row's latitude.


def make_domes(folder: Path | None, rng: np.random.Generator) -> np.ndarray:
    """Reads a random choice of the .hdr panoramas in `folder`, or generates maps if there is no folder.

    Returns:
        (N, H, W, 3) float32 linear RGB, by latitude and longitude. Each map has a mean of 1 over the sphere.
    """
    if folder is None:
        return np.stack([_normalize(_random_room(rng)) for _ in range(_PROCEDURAL_DOMES)])
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() == ".hdr")
    require(paths, f"{folder} holds no .hdr file. Give replicator.dome_folder a folder of Radiance panoramas.")
    chosen = rng.permutation(len(paths))[:_MAX_DOMES_FROM_FILES]
    return np.stack([_normalize(read_radiance(paths[index])) for index in chosen])


def _random_room(rng: np.random.Generator) -> np.ndarray:
    """A map of blotchy walls, brighter above, with a few lamps or windows that are far brighter still."""
    blotches = 0.2 + cv2.resize(clouds(rng), (_WIDTH, _HEIGHT))
    floor_brightness = rng.uniform(0.1, 1)
    walls = blotches * np.linspace(1, floor_brightness, _HEIGHT)[:, None]
    wall_tint = rng.uniform(0.8, 1.2, 3)
    image = walls[..., None] * wall_tint

    pixels = pixel_centres((_HEIGHT, _WIDTH))
    lamp_count = rng.integers(5)
    for _ in range(lamp_count):
        centre = rng.uniform((0, 5), (_WIDTH, _HEIGHT / 2))  # Above the horizon.
        radiance = rng.uniform(5, 40)
        tint = rng.uniform(0.75, 1.25, 3)
        half_size = rng.uniform(2, 12, 2)
        is_lamp = (np.abs(pixels - centre) < half_size).all(axis=-1)
        image[is_lamp] = radiance * tint
    return image


def _normalize(image: np.ndarray) -> np.ndarray:
    """Resizes a panorama, and scales it to a mean radiance of 1 over the sphere."""
    resized = cv2.resize(image.astype(np.float32), (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA)
    mean_radiance = np.average(resized.mean(axis=(1, 2)), weights=_ROW_AREAS)
    return resized / np.float32(max(mean_radiance, 1e-12))
