"""Renders a dataset shard by shard, on every core, and resumes where it stopped."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from perception.console import Progress, say
from perception.errors import UserError, require
from perception.formats.configs import differences, plain
from perception.formats.dataset import Manifest, is_dataset, read_manifest, shard_name
from perception.formats.files import fingerprint, locked, sha256, visible_entries
from perception.formats.meshes import write_models
from perception.formats.shards import write_shard
from perception.render.backends import Backend, Frames, Warp
from perception.render.config import RenderConfig
from perception.render.studio import load_assets
from perception.scene.assets import Assets, describe

_DEPTH_STEPS_PER_DIAMETER = 1000


class _ShardWriter:
    def __init__(self, frames: Frames, assets: Assets, out: Path) -> None:
        self._frames, self._out = frames, out
        self._depth_step = assets.mesh.part.diameter / _DEPTH_STEPS_PER_DIAMETER

    def __call__(self, number: int, frames: range) -> tuple[str, dict[str, Any]]:
        path = self._out / shard_name(number)
        write_shard(path, number, self._frames(frames), self._depth_step)
        return path.name, {"frames": len(frames), "sha256": sha256(path)}


_writer: _ShardWriter  # One in each worker process.


def _exit_with_parent() -> None:
    """An orphan would go on writing beside the job that resumes."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker(backend: Backend, config: RenderConfig, assets: Assets, out: Path, numbers: Any) -> None:
    import cv2

    global _writer
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
    opened = ExitStack()
    atexit.register(opened.close)
    _writer = _ShardWriter(opened.enter_context(backend.open(config, assets, numbers.get())), assets, out)


def _write_in_worker(number: int, frames: range) -> tuple[str, dict[str, Any]]:
    return _writer(number, frames)


def _write_shards(
    backend: Backend, config: RenderConfig, assets: Assets, out: Path, todo: dict[int, range], workers: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    if workers == 1:
        with backend.open(config, assets, 0) as frames:
            writer = _ShardWriter(frames, assets, out)
            yield from (writer(*task) for task in todo.items())
        return
    context = multiprocessing.get_context("spawn")  # Warp's and CUDA's state does not survive a fork.
    numbers = context.SimpleQueue()
    for number in range(workers):
        numbers.put(number)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (backend, config, assets, out, numbers))
    try:
        for future in as_completed([pool.submit(_write_in_worker, *task) for task in todo.items()]):
            yield future.result()
    except BrokenProcessPool as error:
        raise UserError(
            f"A render worker died, perhaps for lack of memory. The finished shards in {out} are kept: "
            "run the command again, with fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _open_manifest(backend: Backend, config: RenderConfig, assets: Assets, out: Path, frames: int) -> Manifest:
    mesh = assets.mesh
    inputs = {
        "mesh": fingerprint(mesh.part.vertices, mesh.part.faces, mesh.colours, mesh.texture, mesh.uv),
        "textures": fingerprint(assets.textures) if config.scene.materials.texture_folder else "procedural",
        "object_id": mesh.part.object_id,
        "symmetries": len(mesh.part.symmetries),
        **backend.inputs,
    }
    wanted = Manifest(plain(config), config.seed, inputs, frames)
    if not is_dataset(out):
        require(not visible_entries(out), f"{out} holds other files. Give an empty or new folder with --out.")
        return wanted
    stored = read_manifest(out)
    if not stored.shards:  # Nothing can be lost, and a job that could not start may be tried another way.
        return wanted
    # The mesh is compared by content, so it may move, or be named from another directory.
    settings = {key: value for key, value in stored.config.items() if key not in ("mesh", "units", "object_id")}
    changes = differences(settings, wanted.config) + differences(stored.inputs, inputs)
    require(not changes, f"{out} was rendered with other settings: {'; '.join(changes)}. Choose another --out.")
    if stored.frames > frames:
        say(f"{out} was started with {stored.frames:,} frames, and keeps them all.")
    stored.frames = max(stored.frames, frames)
    return stored


def render_dataset(
    config: RenderConfig,
    frames: int,
    out: Path,
    workers: int | None = None,
    assets: Assets | None = None,
    backend: Backend | None = None,
) -> None:
    """Brings `out` to `frames` frames. Shards that are already there and intact are kept."""
    backend = backend or Warp()
    if assets is None:
        assets = load_assets(config)
        say(describe(assets.mesh))
    with locked(out):
        manifest = _open_manifest(backend, config, assets, out, frames)
        todo = {}
        for number, start in enumerate(range(0, manifest.frames, config.shard_size)):
            path, wanted = out / shard_name(number), range(start, min(start + config.shard_size, manifest.frames))
            entry = manifest.shards.get(path.name, {})
            if entry.get("frames") != len(wanted) or not path.is_file() or sha256(path) != entry["sha256"]:
                manifest.shards.pop(path.name, None)
                todo[number] = wanted
        manifest.write(out)
        write_models(out / "models", assets.mesh)
        done = manifest.frames - sum(map(len, todo.values()))
        if not todo:
            say(f"{out} already holds its {done:,} frames.")
            return
        workers = min(backend.workers(workers), len(todo))
        say(
            f"Rendering {manifest.frames - done:,} frames into {out} with {backend.title}, {workers} worker(s)."
            + (f" {done:,} are kept." if done else "")
        )
        with Progress("Rendering", manifest.frames, done) as progress:
            for name, entry in _write_shards(backend, config, assets, out, todo, workers):
                manifest.shards[name] = entry
                manifest.write(out)
                done += entry["frames"]
                progress.update(done)
