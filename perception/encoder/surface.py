"""Dense correspondence as classification: each feature-map pixel is classified among K points on the parts' surfaces.

The points are in the atlas. That is one space in which the parts lie side by side along x, each centred and scaled to
a diameter of 1. So one classification says both which part a pixel shows, and where on it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from perception.geometry.part import Part

PART_GAP = 3.0
"""Diameters between the centres of neighbouring parts in the atlas."""
_SOFT_LABEL_STD = 0.7  # In point spacings.
_MIN_SOFT_LABEL_LOGIT = -20  # Keeps far points out of the denormal range, where CPUs are many times slower.
_ANCHOR_RIDGE_WEIGHT = 0.2
_FOURIER_FREQUENCIES = (4, 20)  # Radians per diameter.


def to_atlas(points: np.ndarray, parts: Sequence[Part], part_index: int) -> np.ndarray:
    """Maps points (N, 3), metres in the frame of one part's mesh, into the atlas."""
    part = parts[part_index]
    return (points - part.centre) / part.diameter + (part_index * PART_GAP, 0, 0)


def mean_spacing(points_by_part: Sequence[Tensor]) -> Tensor:
    """Returns the mean distance from a point to its nearest neighbour on the same part."""
    # The smallest distance in each row is the point's own, which is zero.
    nearest_distances = [torch.cdist(points, points).kthvalue(2).values for points in points_by_part]
    return torch.cat(nearest_distances).mean()


def soft_labels(surface: Tensor, points: Tensor, spacing: Tensor) -> Tensor:
    """Returns Gaussian class probabilities (N, K) for locations `surface` (N, 3), over the classes' `points` (K, 3)."""
    logits = -0.5 * (torch.cdist(surface, points) / (_SOFT_LABEL_STD * spacing)).square()
    logits = logits - logits.amax(dim=-1, keepdim=True)
    return logits.clamp(min=_MIN_SOFT_LABEL_LOGIT).softmax(dim=-1)


def fourier_features(points: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Returns (K, count) random plane waves at `points` (K, 3).

    As a classifier's first weights they make neighbouring points alike, which it would otherwise have to learn.
    """
    directions = rng.normal(size=(3, count))
    wave_vectors = directions / np.linalg.norm(directions, axis=0) * np.geomspace(*_FOURIER_FREQUENCIES, count)
    phases = rng.uniform(0, 2 * np.pi, count)
    return torch.from_numpy(np.cos(points.numpy() @ wave_vectors + phases)).float()


def fit_anchors(samples: Tensor, points: Tensor, spacing: Tensor) -> Tensor:
    """Returns `points` (K, 3), moved so that the soft labels of surface `samples` (N, 3) average back to the samples.

    A mean of surface points lies inside the part. Uncorrected, that puts every pose 1 to 2% too near. The moves are
    found by ridge regression.
    """
    labels = soft_labels(samples, points, spacing)
    normal_matrix = labels.T @ labels + _ANCHOR_RIDGE_WEIGHT * torch.eye(len(points))
    residuals = samples - labels @ points
    return points + torch.linalg.solve(normal_matrix, labels.T @ residuals)
