"""HDR images of the surroundings, which light a scene from every side."""

from pathlib import Path

import cv2
import numpy as np

from perception.errors import require
from perception.formats.images import read_radiance
from perception.geometry.camera import pixel_centres
from perception.scene.textures import clouds

_WIDTH, _HEIGHT = 256, 128  # The ground and the backdrop hide the dome, so only its light matters.
_MOST = 64
_COSINE = np.sin((np.arange(_HEIGHT) + 0.5) / _HEIGHT * np.pi)  # Of each row's latitude.


def _room(rng: np.random.Generator) -> np.ndarray:
    """Blotchy walls, brighter above, and a few lamps or windows that are far brighter still."""
    walls = (0.2 + cv2.resize(clouds(rng), (_WIDTH, _HEIGHT))) * np.linspace(1, rng.uniform(0.1, 1), _HEIGHT)[:, None]
    image = walls[..., None] * rng.uniform(0.8, 1.2, 3)
    for _ in range(rng.integers(5)):
        away = np.abs(pixel_centres((_HEIGHT, _WIDTH)) - rng.uniform((0, 5), (_WIDTH, _HEIGHT / 2)))
        image[(away < rng.uniform(2, 12, 2)).all(axis=-1)] = rng.uniform(5, 40) * rng.uniform(0.75, 1.25, 3)
    return image


def _normalised(image: np.ndarray) -> np.ndarray:
    small = cv2.resize(image.astype(np.float32), (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA)
    return small / np.float32(max(np.average(small.mean(axis=(1, 2)), weights=_COSINE), 1e-12))


def make_domes(folder: Path | None, rng: np.random.Generator) -> np.ndarray:
    """(N, H, W, 3) float32 linear RGB by latitude and longitude, each with a mean of 1 over the sphere."""
    if folder is None:
        return np.stack([_normalised(_room(rng)) for _ in range(_MOST // 2)])
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() == ".hdr")
    require(paths, f"{folder} holds no .hdr file. Give replicator.dome_folder a folder of Radiance panoramas.")
    return np.stack([_normalised(read_radiance(paths[index])) for index in rng.permutation(len(paths))[:_MOST]])
