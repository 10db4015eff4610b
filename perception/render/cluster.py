"""Spreads a job's shards over a Ray cluster, with one actor for each core or each GPU.

Ray is an optional dependency, and reads its environment variables on import, so it is imported inside the functions.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import cv2

from perception import __version__
from perception.console import say
from perception.errors import UserError, require
from perception.machine import cores
from perception.render.backends.base import GpuUse
from perception.render.workers import RenderJob, Shard, ShardRenderer, ShardStream, ShardTask

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_MAX_DEATHS_PER_WORKER = 3  # Counted since the last finished shard.
_CLOSE_TIMEOUT_SECONDS = 60


def render_on_ray(job: RenderJob, tasks: Sequence[ShardTask], workers: int | None, address: str) -> ShardStream:
    """Renders the shards on the cluster at `address`. The address `local` starts a cluster on this machine."""
    with _connected(address):
        import ray

        resources = ray.cluster_resources()
        gpu_use = job.backend.gpu_use
        gpu_count = 0 if gpu_use is GpuUse.NEVER else int(resources.get("GPU", 0))
        if gpu_use is GpuUse.REQUIRED:
            require(gpu_count, f"The Ray cluster at {address} has no GPU. Use --backend warp.")

        core_count = int(resources.get("CPU", 1))
        worker_count = min(workers or gpu_count or core_count, len(tasks))
        say(f"Drawing on Ray, {worker_count} worker(s) with one {'GPU' if gpu_count else 'core'} each.")
        yield from _ActorPool(job, worker_count, use_gpus=gpu_count > 0).render(tasks)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Connects to Ray with usage reporting off. A local cluster listens on loopback only."""
    require(find_spec("ray"), "--ray needs Ray. Install it with `pip install 'sim2real-perception[ray]'`.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    init_options: dict[str, object] = {"logging_level": "error", "ignore_reinit_error": True}
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this is what keeps Ray on loopback.
        init_options |= {"num_cpus": cores(), "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    import ray

    try:
        with _without_dashboard_process():
            ray.init(address, **init_options)
    except (ConnectionError, ImportError, RuntimeError, ValueError) as error:
        raise UserError(f"Ray is not reachable at {address}: {error} Give the cluster's address, or local.") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _without_dashboard_process() -> Iterator[None]:
    """Keeps `ray.init` from starting the dashboard's process, by replacing the private function that starts it.

    Ray 2.61 has no setting for this. With `include_dashboard=False` it still starts the process for its usage
    statistics module, and that asks the cloud providers' metadata servers where it is running before it checks whether
    reporting is off.
    """
    from ray._private import services

    def start_nothing(*args: object, **kwargs: object) -> tuple[str, None]:
        return "", None  # The dashboard's URL, and its process.

    start_api_server = services.start_api_server
    services.start_api_server = start_nothing
    try:
        yield
    finally:
        services.start_api_server = start_api_server


class _RenderActor:
    """The Ray actor. It is set up in `start`, so that the pool has a call to wait for and to get errors from."""

    def start(self, job: RenderJob, version: str) -> None:
        require(version == __version__, f"A Ray node has sim2real-perception {__version__}. Install {version} there.")
        cv2.setNumThreads(1)
        self._renderer = ShardRenderer(job, worker_index=0)  # Ray shows an actor only its own GPU.

    def render(self, task: ShardTask) -> Shard:
        return self._renderer.render(task)

    def close(self) -> None:
        self._renderer.close()


class _PendingCall(NamedTuple):
    actor: ActorHandle
    task: ShardTask | None
    """The shard that the actor is rendering, or None while it is starting."""


class _ActorPool:
    """Hands out shards to actors, and replaces the actors that die.

    Only an actor that has started gets a shard, since on a busy cluster some never start. `ray.util.ActorPool` does
    neither.
    """

    def __init__(self, job: RenderJob, size: int, use_gpus: bool) -> None:
        import ray

        self._size = size
        self._actor_class = ray.remote(num_cpus=1, num_gpus=int(use_gpus))(_RenderActor)
        self._job_reference = ray.put(job)
        self._queued_tasks: deque[ShardTask] = deque()
        self._pending_calls: dict[ObjectRef, _PendingCall] = {}
        self._idle_actors: list[ActorHandle] = []
        self._deaths = 0

    def render(self, tasks: Sequence[ShardTask]) -> ShardStream:
        self._queued_tasks.extend(tasks)
        for _ in range(self._size):
            self._start_actor()
        while self._has_unfinished_shards():
            shard = self._wait_for_one_call()
            self._assign_tasks()
            if shard is not None:
                self._deaths = 0
                yield shard
        self._close_idle_actors()

    def _has_unfinished_shards(self) -> bool:
        is_rendering = any(call.task is not None for call in self._pending_calls.values())
        return is_rendering or bool(self._queued_tasks)

    def _start_actor(self) -> None:
        actor = self._actor_class.remote()
        reference = actor.start.remote(self._job_reference, __version__)
        self._pending_calls[reference] = _PendingCall(actor, task=None)

    def _assign_tasks(self) -> None:
        while self._idle_actors and self._queued_tasks:
            actor = self._idle_actors.pop()
            task = self._queued_tasks.popleft()
            self._pending_calls[actor.render.remote(task)] = _PendingCall(actor, task)

    def _wait_for_one_call(self) -> Shard | None:
        """Returns the next finished shard, or None if the next event is that an actor has started or died."""
        import ray

        ready, _ = ray.wait(list(self._pending_calls), num_returns=1)
        reference = ready[0]
        call = self._pending_calls.pop(reference)
        try:
            shard = ray.get(reference)
        except ray.exceptions.RayTaskError as error:  # Our own code raised it, and would do so again.
            raise error.cause from error
        except ray.exceptions.RayError as error:
            self._replace_dead_actor(call.task, error)
            return None
        self._idle_actors.append(call.actor)
        return shard

    def _replace_dead_actor(self, lost_task: ShardTask | None, error: Exception) -> None:
        self._deaths += 1
        require(self._deaths <= _MAX_DEATHS_PER_WORKER * self._size, f"Ray's workers keep dying: {error}")
        say("A Ray worker died. Another takes its place.")
        if lost_task is not None:
            self._queued_tasks.append(lost_task)
        self._start_actor()

    def _close_idle_actors(self) -> None:
        import ray

        with suppress(ray.exceptions.RayError):
            ray.get([actor.close.remote() for actor in self._idle_actors], timeout=_CLOSE_TIMEOUT_SECONDS)
