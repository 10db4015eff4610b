"""The distance between two sets of images."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.features import Extractor, load_extractor
from perception.formats.bop import is_scene
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.images import list_images, read_images
from perception.formats.recordings import photo_folder
from perception.metrics.distances import frechet, kid, mmd_test
from perception.metrics.transfer import reality_gap_index

MIN_IMAGES = 4
"""The floor splits a set in two, and each half needs a covariance."""
_BATCH, _MAX_FOR_MMD = 16, 1000


def open_images(source: Path, most: int, rng: np.random.Generator) -> tuple[Iterator[np.ndarray], int]:
    """A lazy random sample of a dataset, a BOP scene or a folder, and its size."""
    source = photo_folder(source)
    items = Dataset(source) if is_dataset(source) else list_images(source / "rgb" if is_scene(source) else source)
    require(len(items) >= MIN_IMAGES, f"{source} holds {len(items)} image(s). The gap needs at least {MIN_IMAGES}.")
    chosen = np.sort(rng.permutation(len(items))[:most]).tolist()
    if isinstance(items, Dataset):
        return (items[index].rgb for index in chosen), len(chosen)
    return (rgb for _, rgb in read_images([items[index] for index in chosen])), len(chosen)


def embed_all(images: Iterable[np.ndarray], extractor: Extractor) -> np.ndarray:
    """(n, D), with one small batch of images in memory at a time."""
    small, batches = map(extractor.shrink, images), []
    while batch := list(itertools.islice(small, _BATCH)):
        batches.append(extractor.embed(np.stack(batch)))
    return np.concatenate(batches)


def _distances(a: np.ndarray, b: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    mmd, p_value = mmd_test(a[:_MAX_FOR_MMD], b[:_MAX_FOR_MMD], rng)
    return {"frechet": frechet(a, b), "kid": kid(a, b, rng), "mmd": mmd, "mmd_p_value": p_value}


def compare(a: np.ndarray, b: np.ndarray, features: str, rng: np.random.Generator) -> dict[str, Any]:
    """Distances between features (n, D) and (m, D).

    The Fréchet distance grows as samples get fewer. So `floor` gives B against itself, in two halves, and
    `matched` gives A against B at that same size.
    """
    require(min(len(a), len(b)) >= MIN_IMAGES, f"The gap needs at least {MIN_IMAGES} readable images on each side.")
    a, b = rng.permutation(a), rng.permutation(b)
    half = min(len(a), len(b) // 2)
    result = {"features": features, "n_a": len(a), "n_b": len(b), **_distances(a, b, rng)}
    return result | {
        "fid": result["frechet"] if features == "inception" else None,
        "reality_gap_index": reality_gap_index(a, b),
        "matched": {"n": half, **_distances(a[:half], b[:half], rng)},
        "floor": {"n": half, **_distances(b[half : 2 * half], b[:half], rng)},
    }


def measure_gap(a: Path, b: Path, features: str, most: int, rng: np.random.Generator) -> dict[str, Any]:
    require(most >= MIN_IMAGES, f"--max-images is {most}. The gap needs at least {MIN_IMAGES}.")
    sources = [(source, *open_images(source, most, rng)) for source in (a, b)]
    extractor = load_extractor(features)
    first, second = (embed_all(track(images, f"Reading {name}", count), extractor) for name, images, count in sources)
    return compare(first, second, extractor.name, rng)
