"""Which frames each process reads, and in what order."""

from functools import lru_cache

import numpy as np

from perception.errors import require

_SHUFFLE_STREAM = 2
_BLOCK_FRAMES = 500
_BLOCKS_PER_WINDOW = 32
WINDOW_FRAMES = _BLOCK_FRAMES * _BLOCKS_PER_WINDOW
"""The number of frames that are shuffled together."""


@lru_cache(maxsize=2)
def shuffled_order(count: int, seed: int, epoch: int) -> np.ndarray:
    """Returns a permutation that stays within a few shards at a time, so that the disk cache serves any dataset."""
    rng = np.random.default_rng([seed, _SHUFFLE_STREAM, epoch])
    block_starts = rng.permutation(range(0, count, _BLOCK_FRAMES))
    blocks = [np.arange(start, min(start + _BLOCK_FRAMES, count)) for start in block_starts]
    windows = []
    for first_block in range(0, len(blocks), _BLOCKS_PER_WINDOW):
        window = np.concatenate(blocks[first_block : first_block + _BLOCKS_PER_WINDOW])
        windows.append(rng.permutation(window))
    return np.concatenate(windows)


def frames_of_rank(shard_starts: np.ndarray, frame_count: int, appearances: int, rank: int, world_size: int) -> range:
    """Returns one rank's stretch of the first `frame_count` frames: whole shards, where there are enough.

    The `appearances` consecutive frames of a scene always go to the same rank.
    """
    require(
        frame_count >= world_size * appearances or world_size == 1,
        f"{frame_count} frames are too few for {world_size} devices. Render more.",
    )
    even_bounds = np.linspace(0, frame_count, world_size + 1)
    shard_bounds = np.append(shard_starts[shard_starts < frame_count], frame_count)
    bounds = shard_bounds[np.abs(shard_bounds - even_bounds[:, None]).argmin(axis=1)]
    if np.diff(bounds).min() < appearances:
        bounds = even_bounds
    bounds = bounds.astype(int) // appearances * appearances
    is_last = rank + 1 == world_size
    return range(bounds[rank], frame_count if is_last else bounds[rank + 1])
