"""Distances between two sets of feature vectors, (n, D) and (m, D)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
"""Of MMD's Gaussian kernels, as multiples of the median squared distance."""


def _covariance_root(features: np.ndarray) -> np.ndarray:
    """R, at most (D, D), with R.T @ R equal to the covariance."""
    return np.asarray(np.linalg.qr((features - features.mean(axis=0)) / np.sqrt(len(features) - 1), mode="r"))


def frechet(a: np.ndarray, b: np.ndarray) -> float:
    """The Fréchet distance between Gaussians fitted to each set.

    The trace of the matrix root is a sum of singular values, which stays real and finite with fewer samples
    than dimensions.
    """
    a, b = np.asarray(a, float), np.asarray(b, float)
    root_a, root_b = _covariance_root(a), _covariance_root(b)
    shared = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    spread = np.square(root_a).sum() + np.square(root_b).sum() - 2 * shared
    return max(0.0, float(np.square(a.mean(axis=0) - b.mean(axis=0)).sum() + spread))


def _unbiased(kernel: Tensor, in_a: Tensor) -> Tensor:
    """Squared MMD (P,) from a kernel (N, N) over both sets, for P splits (P, N) of ones and zeros."""
    kernel = kernel - kernel.diagonal().diag()
    in_b = 1 - in_a
    n, m = in_a.sum(dim=1), in_b.sum(dim=1)
    from_a, from_b = in_a @ kernel, in_b @ kernel
    within = (from_a * in_a).sum(dim=1) / (n * (n - 1)) + (from_b * in_b).sum(dim=1) / (m * (m - 1))
    return within - 2 * (from_a * in_b).sum(dim=1) / (n * m)


def _split(both: Tensor, count_a: int) -> Tensor:
    return (torch.arange(len(both), device=both.device) < count_a).to(both.dtype)[None]


def kid(a: np.ndarray, b: np.ndarray, rng: np.random.Generator, subsets: int = 20, subset_size: int = 1000) -> float:
    """Unbiased squared MMD with the cubic kernel. Sets larger than `subset_size` are averaged over subsets."""
    values = []
    for _ in range(subsets if max(len(a), len(b)) > subset_size else 1):
        some_a, some_b = (side[rng.permutation(len(side))[:subset_size]] for side in (a, b))
        both = torch.from_numpy(np.concatenate([some_a, some_b])).double()
        values.append(_unbiased((both @ both.T / both.shape[1] + 1) ** 3, _split(both, len(some_a))).item())
    return float(np.mean(values))


def _gaussian_kernel(both: Tensor, bandwidths: Sequence[float]) -> Tensor:
    both = both - both.mean(dim=0)
    lengths = both.square().sum(dim=1)
    gaps = (lengths[:, None] + lengths - 2 * both @ both.T).clamp(min=0)
    median = gaps.detach()[torch.ones_like(gaps, dtype=torch.bool).triu(1)].median().clamp(min=1e-12)
    return torch.stack([torch.exp(-gaps / (median * bandwidth)) for bandwidth in bandwidths]).mean(dim=0)


def mmd(a: Tensor, b: Tensor, bandwidths: Sequence[float] = BANDWIDTHS) -> Tensor:
    """Unbiased squared MMD, differentiable, with the mean of kernels exp(-|x - y|² / (bandwidth x median))."""
    both = torch.cat([a, b])
    return _unbiased(_gaussian_kernel(both, bandwidths), _split(both, len(a)))[0]


def mmd_test(a: np.ndarray, b: np.ndarray, rng: np.random.Generator, permutations: int = 999) -> tuple[float, float]:
    """`mmd`, and the chance of one as large if both sets came from one distribution."""
    both = torch.from_numpy(np.concatenate([a, b])).double()
    split = _split(both, len(a))
    shuffled = torch.from_numpy(rng.permuted(split.numpy().repeat(permutations, axis=0), axis=1))
    values = _unbiased(_gaussian_kernel(both, BANDWIDTHS), torch.cat([split, shuffled]))
    return values[0].item(), (values >= values[0] - 1e-12).double().mean().item()
