"""Renders shards on this machine, in this process or in a pool of processes."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.queues import SimpleQueue
from typing import Any, NamedTuple, Self

import cv2

from perception.console import say
from perception.errors import UserError
from perception.formats.shards import encode_shard
from perception.render.backends import Backend
from perception.render.config import RenderConfig
from perception.scene.assets import Assets

_DEPTH_STEPS_PER_DIAMETER = 1000  # The resolution of stored depth.
_MIN_WORKCELL_DEPTH_STEP = 1e-4  # Metres, so that 16 bits reach across a room, however small the part.
_INTERRUPTED_EXIT_STATUS = 130


@dataclass(frozen=True)
class RenderJob:
    """All that a worker needs. Workers return their shards as bytes, so they need no access to the dataset."""

    backend: Backend
    config: RenderConfig
    assets: Assets


class ShardTask(NamedTuple):
    """A shard to be rendered: its own number, and the numbers of its frames."""

    number: int
    frames: range


class Shard(NamedTuple):
    task: ShardTask
    content: bytes
    """The tar file."""


ShardStream = Generator[Shard, None, None]
"""Finished shards, in any order. Closing the generator stops the workers."""


class ShardRenderer:
    """Keeps a job's back end open in one process, and encodes its frames as shards."""

    def __init__(self, job: RenderJob, worker_index: int) -> None:
        self._exit_stack = ExitStack()
        self._frame_source = self._exit_stack.enter_context(job.backend.open(job.config, job.assets, worker_index))
        self._parts = [mesh.part for mesh in job.assets.part_meshes]
        largest_diameter = max(part.diameter for part in self._parts)
        self._depth_step = largest_diameter / _DEPTH_STEPS_PER_DIAMETER
        if "workcell" in job.backend.inputs:
            self._depth_step = max(self._depth_step, _MIN_WORKCELL_DEPTH_STEP)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        """The back end is told of any error, since it may then have to be stopped by force."""
        self._exit_stack.__exit__(*exception_info)

    def close(self) -> None:
        self._exit_stack.close()

    def render(self, task: ShardTask) -> Shard:
        frames = self._frame_source(task.frames)
        return Shard(task, encode_shard(task.number, frames, self._parts, self._depth_step))


def render_locally(job: RenderJob, tasks: Sequence[ShardTask], workers: int | None) -> ShardStream:
    """Renders the shards on this machine. A single worker runs in this process."""
    worker_count = min(job.backend.worker_count(workers), len(tasks))
    say(f"Drawing with {job.backend.title}, {worker_count} worker(s).")
    if worker_count > 1:
        yield from _render_in_pool(job, tasks, worker_count)
        return
    with ShardRenderer(job, worker_index=0) as renderer:
        for task in tasks:
            yield renderer.render(task)


def _render_in_pool(job: RenderJob, tasks: Sequence[ShardTask], worker_count: int) -> ShardStream:
    context = multiprocessing.get_context("spawn")  # Warp's and CUDA's state does not survive a fork.
    worker_indices = context.SimpleQueue()
    for worker_index in range(worker_count):
        worker_indices.put(worker_index)
    pool = ProcessPoolExecutor(worker_count, context, initializer=_start_worker, initargs=(job, worker_indices))

    # Only a few tasks are submitted at a time, or a slow disk would let finished shards fill the memory.
    max_running = worker_count + 1
    queued = deque(tasks)
    running: set[Future[Shard]] = set()
    try:
        while queued or running:
            while queued and len(running) < max_running:
                running.add(pool.submit(_render_in_worker, queued.popleft()))
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield future.result()
    except BrokenProcessPool as error:
        raise UserError(
            "A render worker died, perhaps for lack of memory. The finished shards are kept: "
            "run the command again, with fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


_process_renderer: ShardRenderer  # Each process of the pool has its own.


def _start_worker(job: RenderJob, worker_indices: "SimpleQueue[int]") -> None:
    global _process_renderer
    signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED_EXIT_STATUS))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
    _process_renderer = ShardRenderer(job, worker_indices.get())
    atexit.register(_process_renderer.close)


def _exit_with_parent() -> None:
    """Ends this worker when the job's process dies, even of a SIGKILL that lets it clean up nothing."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _render_in_worker(task: ShardTask) -> Shard:
    return _process_renderer.render(task)
