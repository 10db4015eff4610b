"""Turns frame numbers into shards, in this process or in several on this machine."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import cv2

from perception.console import say
from perception.errors import UserError
from perception.formats.shards import encode_shard
from perception.render.backends import Backend
from perception.render.config import RenderConfig
from perception.scene.assets import Assets

_DEPTH_STEPS_PER_DIAMETER = 1000
Shards = Generator[tuple[int, bytes], None, None]
"""Each shard's number and content, in any order."""


@dataclass(frozen=True)
class Order:
    """All that a worker needs. Workers never touch the dataset, so they need no access to it."""

    backend: Backend
    config: RenderConfig
    assets: Assets


class Worker:
    def __init__(self, order: Order, slot: int) -> None:
        self.opened = ExitStack()
        self._frames = self.opened.enter_context(order.backend.open(order.config, order.assets, slot))
        self._depth_step = max(mesh.part.diameter for mesh in order.assets.part_meshes) / _DEPTH_STEPS_PER_DIAMETER

    def shard(self, number: int, frames: range) -> tuple[int, bytes]:
        return number, encode_shard(number, self._frames(frames), self._depth_step)


_worker: Worker  # One in each process.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker(order: Order, slots: Any) -> None:
    global _worker
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
    _worker = Worker(order, slots.get())
    atexit.register(_worker.opened.close)


def _shard_in_worker(number: int, frames: range) -> tuple[int, bytes]:
    return _worker.shard(number, frames)


def local_shards(order: Order, todo: dict[int, range], workers: int | None) -> Shards:
    workers = min(order.backend.workers(workers), len(todo))
    say(f"Drawing with {order.backend.title}, {workers} worker(s).")
    if workers == 1:
        worker = Worker(order, 0)
        with worker.opened:
            yield from (worker.shard(*task) for task in todo.items())
        return
    context = multiprocessing.get_context("spawn")  # Warp's and CUDA's state does not survive a fork.
    slots, tasks = context.SimpleQueue(), iter(todo.items())
    for slot in range(workers):
        slots.put(slot)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (order, slots))
    running: set[Future[tuple[int, bytes]]] = set()
    try:
        # Only a few at a time, or a slow disk would let finished shards fill the memory.
        while running := running | {
            pool.submit(_shard_in_worker, *it) for it in islice(tasks, workers + 1 - len(running))
        }:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except BrokenProcessPool as error:
        raise UserError(
            "A render worker died, perhaps for lack of memory. The finished shards are kept: "
            "run the command again, with fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
