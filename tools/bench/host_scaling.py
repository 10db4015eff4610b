"""How the host's part of rendering scales with workers that share one device.

The drawing is stubbed out: each worker casts the rays of its first batch only, and labels and stores that again.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from unittest.mock import patch

import mujoco_warp

from perception.render.backends import Warp
from perception.render.backends.base import FrameSource
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.render.workers import RenderJob, ShardTask, render_locally
from perception.scene.assets import Assets

_SHARD_FRAMES = 200


class WithoutDrawing(Warp):
    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        with super().open(config, assets, worker_index=0) as frames:
            list(frames(range(_SHARD_FRAMES)))
            with patch.object(mujoco_warp, "render"), patch.object(mujoco_warp, "refit_bvh"):
                yield frames


def frames_per_second(workers: int, shards_per_worker: int) -> float:
    """Each worker's first shard is left out, since it includes the start."""
    config = RenderConfig()
    job = RenderJob(WithoutDrawing(), config, load_assets(config))
    count = workers * (1 + shards_per_worker)
    tasks = [ShardTask(number, range(number * _SHARD_FRAMES, (number + 1) * _SHARD_FRAMES)) for number in range(count)]
    times = []
    with tempfile.TemporaryFile() as file, closing(render_locally(job, tasks, workers)) as shards:
        for shard in shards:
            file.write(shard.content)
            times.append(time.perf_counter())
    return workers * shards_per_worker * _SHARD_FRAMES / (times[-1] - times[workers - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--shards", type=int, default=15, help="for each worker")
    options = parser.parse_args()
    alone = frames_per_second(1, options.shards)
    together = frames_per_second(options.workers, options.shards)
    print(f"One worker: {alone:.0f} frames/s. {options.workers}: {together:.0f}. Ratio {together / alone:.2f}.")


if __name__ == "__main__":
    main()
