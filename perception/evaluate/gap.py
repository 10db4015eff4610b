"""The domain gap between two sets of images, as FID, KID and MMD."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.features import Extractor, load_extractor
from perception.evaluate.results import Distances, Gap
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.images import read_images
from perception.formats.photos import list_photos
from perception.formats.recordings import photo_folder
from perception.metrics.distances import frechet, kid, mmd_test
from perception.metrics.transfer import reality_gap_index

MIN_IMAGES = 4
"""The noise floor splits a set in two, and each half needs two images for a covariance."""

_BATCH_SIZE = 16
_MAX_MMD_SAMPLES = 1000  # The cost of its permutation test is quadratic in this.


def measure_gap(a: Path, b: Path, features: str, max_images: int, rng: np.random.Generator) -> Gap:
    """Compares two datasets, BOP scenes, folders or recordings, in the network that `features` names."""
    require(max_images >= MIN_IMAGES, f"--max-images is {max_images}. The gap needs at least {MIN_IMAGES}.")
    images_a, count_a = _sample_images(a, max_images, rng)
    images_b, count_b = _sample_images(b, max_images, rng)
    extractor = load_extractor(features)
    features_a = embed_all(track(images_a, f"Reading {a}", count_a), extractor)
    features_b = embed_all(track(images_b, f"Reading {b}", count_b), extractor)
    return compare_features(features_a, features_b, extractor.name, rng)


def _sample_images(source: Path, max_images: int, rng: np.random.Generator) -> tuple[Iterator[np.ndarray], int]:
    """A random sample of a source's images, which are read lazily, and the sample's size."""
    source = photo_folder(source)

    def sample_indices(total: int) -> list[int]:
        require(total >= MIN_IMAGES, f"{source} holds {total} image(s). The gap needs at least {MIN_IMAGES}.")
        return np.sort(rng.permutation(total)[:max_images]).tolist()

    if is_dataset(source):
        dataset = Dataset(source)
        indices = sample_indices(len(dataset))
        images = (dataset[index].rgb for index in indices)
    else:
        paths = list_photos(source)
        indices = sample_indices(len(paths))
        images = (rgb for _, rgb in read_images([paths[index] for index in indices]))
    return images, len(indices)


def embed_all(images: Iterable[np.ndarray], extractor: Extractor) -> np.ndarray:
    """The features (n, D) of RGB images of any size. Only one small batch of images is in memory at a time."""
    resized_images = map(extractor.resize, images)
    features = []
    while batch := list(itertools.islice(resized_images, _BATCH_SIZE)):
        features.append(extractor.embed(np.stack(batch)))
    return np.concatenate(features)


def compare_features(a: np.ndarray, b: np.ndarray, features: str, rng: np.random.Generator) -> Gap:
    """The distances between features `a` (n, D) and `b` (m, D), from the network named `features`.

    The Fréchet distance is biased upwards on small samples. So the result also has a noise floor, which is one half
    of B against the other, and A against B at that same sample size.
    """
    require(min(len(a), len(b)) >= MIN_IMAGES, f"The gap needs at least {MIN_IMAGES} readable images on each side.")
    a = rng.permutation(a)
    b = rng.permutation(b)
    half = min(len(a), len(b) // 2)
    overall = _distances(a, b, rng)
    matched = _distances(a[:half], b[:half], rng)
    floor = _distances(b[half : 2 * half], b[:half], rng)
    return {
        "features": features,
        "n_a": len(a),
        "n_b": len(b),
        **overall,
        "fid": overall["frechet"] if features == "inception" else None,
        "reality_gap_index": reality_gap_index(a, b),
        "matched": {"n": half, **matched},
        "floor": {"n": half, **floor},
    }


def _distances(a: np.ndarray, b: np.ndarray, rng: np.random.Generator) -> Distances:
    mmd, p_value = mmd_test(a[:_MAX_MMD_SAMPLES], b[:_MAX_MMD_SAMPLES], rng)
    return {"frechet": frechet(a, b), "kid": kid(a, b, rng), "mmd": mmd, "mmd_p_value": p_value}
