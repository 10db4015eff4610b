"""Brings a dataset to a number of frames, shard by shard, and resumes where it stopped."""

import hashlib
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import Progress, say, track
from perception.errors import require
from perception.formats.configs import merged, to_stored
from perception.formats.dataset import Manifest, shard_name, stored_manifest
from perception.formats.files import fingerprint
from perception.formats.meshes import write_models
from perception.formats.settings import require_same_settings
from perception.formats.store import Store, open_store
from perception.geometry.part import Mesh
from perception.render.backends import Backend, Warp
from perception.render.cluster import ray_shards
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.render.workers import Order, local_shards
from perception.scene.assets import Assets, describe

# These are compared by content, so that they may move, or be named from another directory.
_FILE_KEYS = ("mesh", "more_meshes", "units", "object_id", "robot", "camera")


def _meshes_fingerprint(meshes: list[Mesh], *more: np.ndarray) -> str:
    arrays = (array for it in meshes for array in (it.part.vertices, it.part.faces, it.colours, it.texture, it.uv))
    return fingerprint(*arrays, *more)


def _inputs(order: Order) -> dict[str, Any]:
    assets, robot = order.assets, order.assets.robot
    first, *others = (mesh.part for mesh in assets.part_meshes)
    extras = {
        "more_object_ids": [part.object_id for part in others],
        "robot": robot and _meshes_fingerprint(robot.links, robot.model.body_pos, robot.model.jnt_range),
        "camera": assets.camera and to_stored(assets.camera),
    }
    return {
        "mesh": _meshes_fingerprint(assets.part_meshes),
        "textures": fingerprint(assets.textures) if order.config.scene.materials.texture_folder else "procedural",
        "object_id": first.object_id,
        "symmetries": sum(len(part.symmetries) for part in (first, *others)),
        **order.backend.inputs,
        **{key: value for key, value in extras.items() if value},
    }


def _open_manifest(order: Order, store: Store, frames: int) -> Manifest:
    wanted, stored = (
        Manifest(to_stored(order.config), order.config.seed, _inputs(order), frames),
        stored_manifest(store),
    )
    require(stored or store.is_empty(), f"{store} holds other files. Give an empty or new folder with --out.")
    if stored is None or not stored.shards:  # Nothing can be lost, and a job that could not start may be tried again.
        return wanted
    # A key that the stored dataset lacks had its default.
    settings = {
        key: value for key, value in merged(to_stored(RenderConfig()), stored.config).items() if key not in _FILE_KEYS
    }
    inputs = dict.fromkeys(wanted.inputs) | stored.inputs
    require_same_settings(
        {**settings, "inputs": inputs},
        {**wanted.config, "inputs": wanted.inputs},
        subject=f"{store} was rendered",
        fix="Choose another --out.",
        section="render",
    )
    if stored.frames > frames:
        say(f"{store} was started with {stored.frames:,} frames, and keeps them all.")
    stored.frames = max(stored.frames, frames)
    return stored


def _entry(frames: range, content: bytes) -> dict[str, Any]:
    return {"frames": len(frames), "sha256": hashlib.sha256(content).hexdigest()}


def _missing(manifest: Manifest, store: Store, shard_size: int) -> dict[int, range]:
    """The frames of each shard that is not there whole. Such shards are struck from the manifest."""
    starts, todo = range(0, manifest.frames, shard_size), {}
    for number, start in enumerate(track(starts, "Checking shards", len(starts)) if manifest.shards else starts):
        name, wanted = shard_name(number), range(start, min(start + shard_size, manifest.frames))
        if name not in manifest.shards or manifest.shards[name] != _entry(wanted, store.read(name) or b""):
            manifest.shards.pop(name, None)
            todo[number] = wanted
    return todo


def _store_models(store: Store, assets: Assets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in write_models(Path(folder), *assets.part_meshes).parent.iterdir():
            store.write(f"models/{path.name}", path.read_bytes())


def render_dataset(
    config: RenderConfig,
    frames: int,
    out: Path | str,
    workers: int | None = None,
    assets: Assets | None = None,
    backend: Backend | None = None,
    ray: str | None = None,
) -> None:
    """`out` may be a URL, and `ray` a cluster's address. Shards that are already there and intact are kept."""
    if assets is None:
        assets = load_assets(config)
        say(describe(*assets.part_meshes))
    order, store = Order(backend or Warp(), config, assets), open_store(out)
    with store.lock():
        manifest = _open_manifest(order, store, frames)
        todo = _missing(manifest, store, config.shard_size)
        manifest.write(store)
        _store_models(store, assets)
        done = manifest.frames - sum(map(len, todo.values()))
        if not todo:
            say(f"{store} already holds its {done:,} frames.")
            return
        say(f"Rendering {manifest.frames - done:,} frames into {store}." + (f" {done:,} are kept." if done else ""))
        shards = ray_shards(order, todo, workers, ray) if ray else local_shards(order, todo, workers)
        with Progress("Rendering", manifest.frames, done) as progress, closing(shards):
            for number, content in shards:
                store.write(shard_name(number), content)
                manifest.shards[shard_name(number)] = _entry(todo[number], content)
                manifest.write(store)
                done += len(todo[number])
                progress.update(done)
