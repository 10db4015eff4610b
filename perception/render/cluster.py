"""Spreads shards over a Ray cluster, with one actor for each core or each GPU."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any
from unittest import mock

import cv2

from perception import __version__
from perception.console import say
from perception.errors import UserError, require
from perception.machine import cores
from perception.render.workers import Order, Shards, Worker

_DEATHS_FOR_EACH_WORKER = 3
_CLOSING_SECONDS = 60


class _Actor:
    def start(self, order: Order, version: str) -> None:
        require(version == __version__, f"A Ray node has sim2real-perception {__version__}. Install {version} there.")
        cv2.setNumThreads(1)
        self._worker = Worker(order, 0)  # Ray shows an actor only its own GPU.

    def shard(self, number: int, frames: range) -> tuple[int, bytes]:
        return self._worker.shard(number, frames)

    def close(self) -> None:
        self._worker.opened.close()


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    require(find_spec("ray"), "--ray needs Ray. Install it with `pip install 'sim2real-perception[ray]'`.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    options: dict[str, Any] = {"logging_level": "error", "ignore_reinit_error": True}
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this is what keeps Ray on loopback.
        options |= {"num_cpus": cores(), "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    import ray

    try:
        # Ray starts its dashboard's process regardless, and that asks cloud metadata servers where it is running.
        with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
            ray.init(address, **options)
    except (ConnectionError, ImportError, RuntimeError, ValueError) as error:
        raise UserError(f"Ray is not reachable at {address}: {error} Give the cluster's address, or local.") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _run(ray: Any, hire: Any, workers: int, todo: dict[int, range]) -> Shards:
    """Only an actor that has started gets a shard, since on a busy cluster some never start."""
    waiting, deaths = deque(todo.items()), 0
    calls: dict[Any, tuple[Any, tuple[int, range] | None]] = {
        call: (actor, None) for call, actor in (hire() for _ in range(workers))
    }
    idle: list[Any] = []
    while waiting or any(task for _, task in calls.values()):
        (call,), _ = ray.wait(list(calls))
        actor, task = calls.pop(call)
        finished = None
        try:
            finished = ray.get(call)
            idle.append(actor)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            deaths += 1
            require(deaths <= _DEATHS_FOR_EACH_WORKER * workers, f"Ray's workers keep dying: {error}")
            say("A Ray worker died. Another takes its place.")
            if task:
                waiting.append(task)
            call, actor = hire()
            calls[call] = actor, None
        while idle and waiting:
            actor, task = idle.pop(), waiting.popleft()
            calls[actor.shard.remote(*task)] = actor, task
        if finished:
            deaths = 0
            yield finished
    with suppress(ray.exceptions.RayError):
        ray.get([actor.close.remote() for actor in idle], timeout=_CLOSING_SECONDS)


def ray_shards(order: Order, todo: dict[int, range], workers: int | None, address: str) -> Shards:
    with _connected(address) as ray:
        resources, source = ray.cluster_resources(), order.backend.inputs["backend"]
        gpus = 0 if source == "bop" else int(resources.get("GPU", 0))
        require(gpus or source != "replicator", f"The Ray cluster at {address} has no GPU. Use --backend warp.")
        workers = min(workers or gpus or int(resources.get("CPU", 1)), len(todo))
        say(f"Drawing on Ray, {workers} worker(s) with one {'GPU' if gpus else 'core'} each.")
        remote, shared = ray.remote(num_cpus=1, num_gpus=min(gpus, 1))(_Actor), ray.put(order)

        def hire() -> tuple[Any, Any]:
            actor = remote.remote()
            return actor.start.remote(shared, __version__), actor

        yield from _run(ray, hire, workers, todo)
