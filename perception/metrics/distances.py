"""Distances between two distributions, each given as a sample of feature vectors: `a` (n, D) and `b` (m, D)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
"""The bandwidths of MMD's Gaussian kernels, as multiples of the median squared distance between samples."""


def _covariance_root(features: np.ndarray) -> np.ndarray:
    """Returns a matrix R, at most (D, D), such that R.T @ R is the sample covariance."""
    scaled = (features - features.mean(axis=0)) / np.sqrt(len(features) - 1)
    return np.asarray(np.linalg.qr(scaled, mode="r"))


def frechet(a: np.ndarray, b: np.ndarray) -> float:
    """The squared Fréchet distance between Gaussians fitted to each sample, as in FID.

    The trace of the matrix square root is computed as a sum of singular values, which stays real and finite when there
    are fewer samples than dimensions.
    """
    a = np.asarray(a, float)
    b = np.asarray(b, float)
    root_a = _covariance_root(a)
    root_b = _covariance_root(b)
    trace_of_root = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    covariance_term = np.square(root_a).sum() + np.square(root_b).sum() - 2 * trace_of_root
    mean_term = np.square(a.mean(axis=0) - b.mean(axis=0)).sum()
    return max(0.0, float(mean_term + covariance_term))


def _unbiased_squared_mmd(kernel: Tensor, in_a: Tensor) -> Tensor:
    """Estimates the squared MMD (P,) for P ways of splitting N pooled samples in two.

    `kernel` is their kernel matrix (N, N). `in_a` (P, N) is 1 for the samples on one side, and 0 for the others.
    """
    off_diagonal = kernel - kernel.diagonal().diag()
    in_b = 1 - in_a
    n = in_a.sum(dim=1)
    m = in_b.sum(dim=1)
    sums_over_a = in_a @ off_diagonal
    sums_over_b = in_b @ off_diagonal
    within_a = (sums_over_a * in_a).sum(dim=1) / (n * (n - 1))
    within_b = (sums_over_b * in_b).sum(dim=1) / (m * (m - 1))
    return within_a + within_b - 2 * (sums_over_a * in_b).sum(dim=1) / (n * m)


def _true_split(pooled: Tensor, count_a: int) -> Tensor:
    """Returns the indicator (1, N) of the first `count_a` of the pooled samples."""
    in_a = torch.arange(len(pooled), device=pooled.device) < count_a
    return in_a.to(pooled.dtype)[None]


def kid(a: np.ndarray, b: np.ndarray, rng: np.random.Generator, subsets: int = 20, subset_size: int = 1000) -> float:
    """The Kernel Inception Distance: the unbiased squared MMD with a cubic polynomial kernel.

    If either sample is larger than `subset_size`, it is the mean over `subsets` random subsets.
    """
    repeats = subsets if max(len(a), len(b)) > subset_size else 1
    estimates = []
    for _ in range(repeats):
        subset_a = a[rng.permutation(len(a))[:subset_size]]
        subset_b = b[rng.permutation(len(b))[:subset_size]]
        pooled = torch.from_numpy(np.concatenate([subset_a, subset_b])).double()
        kernel = (pooled @ pooled.T / pooled.shape[1] + 1) ** 3
        estimates.append(_unbiased_squared_mmd(kernel, _true_split(pooled, len(subset_a))).item())
    return float(np.mean(estimates))


def _gaussian_kernel(pooled: Tensor, bandwidths: Sequence[float]) -> Tensor:
    """Returns the kernel matrix (N, N) that `mmd` describes. No gradient flows through the median."""
    centred = pooled - pooled.mean(dim=0)
    squared_norms = centred.square().sum(dim=1)
    squared_distances = (squared_norms[:, None] + squared_norms - 2 * centred @ centred.T).clamp(min=0)
    distinct_pairs = torch.ones_like(squared_distances, dtype=torch.bool).triu(1)
    median = squared_distances.detach()[distinct_pairs].median().clamp(min=1e-12)
    kernels = [torch.exp(-squared_distances / (median * bandwidth)) for bandwidth in bandwidths]
    return torch.stack(kernels).mean(dim=0)


def mmd(a: Tensor, b: Tensor, bandwidths: Sequence[float] = BANDWIDTHS) -> Tensor:
    """The unbiased squared maximum mean discrepancy, as a differentiable scalar.

    The kernel is the mean over the bandwidths of exp(-|x - y|² / (bandwidth * median squared distance)).
    """
    pooled = torch.cat([a, b])
    kernel = _gaussian_kernel(pooled, bandwidths)
    return _unbiased_squared_mmd(kernel, _true_split(pooled, len(a)))[0]


def mmd_test(a: np.ndarray, b: np.ndarray, rng: np.random.Generator, permutations: int = 999) -> tuple[float, float]:
    """A permutation test of whether both samples come from one distribution. Returns `mmd` and its p-value."""
    pooled = torch.from_numpy(np.concatenate([a, b])).double()
    true_split = _true_split(pooled, len(a))
    random_splits = torch.from_numpy(rng.permuted(true_split.numpy().repeat(permutations, axis=0), axis=1))
    kernel = _gaussian_kernel(pooled, BANDWIDTHS)
    statistics = _unbiased_squared_mmd(kernel, torch.cat([true_split, random_splits]))
    observed = statistics[0]
    p_value = (statistics >= observed - 1e-12).double().mean()
    return observed.item(), p_value.item()
