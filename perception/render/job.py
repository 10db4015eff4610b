"""Brings a dataset to a number of frames, shard by shard, and resumes where it stopped."""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from perception.console import Progress, say, track
from perception.errors import require
from perception.formats.configs import build, changed, merged, to_dict, to_stored
from perception.formats.dataset import Manifest, ManifestInputs, ShardEntry, shard_name, stored_manifest
from perception.formats.files import fingerprint
from perception.formats.meshes import write_models
from perception.formats.migrations import earlier_render_defaults
from perception.formats.settings import require_same_settings
from perception.formats.store import Store, open_store
from perception.geometry.part import Mesh
from perception.render.backends import Backend, Warp
from perception.render.cluster import render_on_ray
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.render.workers import RenderJob, ShardStream, ShardTask, render_locally
from perception.scene.assets import Assets

# What these keys load is compared in their place, so that the files may move, or be named from another directory.
_KEYS_COMPARED_BY_CONTENT = ("mesh", "more_meshes", "clutter_meshes", "units", "object_id", "robot", "camera")


def render_dataset(
    config: RenderConfig,
    frames: int,
    out: Path | str,
    workers: int | None = None,
    assets: Assets | None = None,
    backend: Backend | None = None,
    ray: str | None = None,
    more_files: Mapping[str, bytes] | None = None,
) -> None:
    """Renders the shards that the dataset lacks. Those that are already there and intact are kept.

    Args:
        config: What to render. A dataset that has been started must have the same settings.
        frames: How many frames the dataset should hold. A larger dataset is not cut down.
        out: A folder, or an fsspec URL.
        workers: How many processes render. The default is one for each GPU, or else one for each core.
        assets: The result of `load_assets(config)`, if the caller has it already.
        backend: The source of the frames. The default is MuJoCo Warp.
        ray: The address of a Ray cluster to render on, or `local` to start one.
        more_files: Contents to store beside the manifest, by file name.
    """
    if assets is None:
        assets = load_assets(config)
        say(assets.describe())
    store = open_store(out)
    with store.lock():
        job = RenderJob(backend or Warp(), _with_earlier_defaults(config, store), assets)
        manifest = _open_manifest(job, store, frames)
        tasks = _find_missing_shards(manifest, store, config.shard_size)
        for task in tasks:
            manifest.shards.pop(shard_name(task.number), None)
        manifest.write(store)
        _store_models(store, assets)
        for name, content in (more_files or {}).items():
            store.write(name, content)

        missing_frames = sum(len(task.frames) for task in tasks)
        kept_frames = manifest.frames - missing_frames
        if not tasks:
            say(f"{store} already holds its {kept_frames:,} frames.")
            return
        message = f"Rendering {missing_frames:,} frames into {store}."
        if kept_frames:
            message += f" {kept_frames:,} are kept."
        say(message)

        shards = render_on_ray(job, tasks, workers, ray) if ray else render_locally(job, tasks, workers)
        _store_shards(shards, store, manifest, kept_frames)


def _with_earlier_defaults(config: RenderConfig, store: Store) -> RenderConfig:
    """A dataset that an earlier release began keeps that release's values for the keys that the user has not set."""
    stored = stored_manifest(store)
    if stored is None or not stored.shards:
        return config
    defaults = to_dict(RenderConfig())
    values = merged(defaults, earlier_render_defaults(stored.config))
    return build(RenderConfig, merged(values, changed(defaults, to_dict(config))), "the render config")


def _open_manifest(job: RenderJob, store: Store, frames: int) -> Manifest:
    """The manifest of the dataset that is being resumed, or a new one."""
    wanted = Manifest(to_stored(job.config), job.config.seed, _describe_inputs(job), frames)
    stored = stored_manifest(store)
    require(stored or store.is_empty(), f"{store} holds other files. Give an empty or new folder with --out.")
    if stored is None or not stored.shards:
        # Nothing can be lost, and a job that could not start may be tried again with other settings.
        return wanted

    _require_same_dataset(stored, wanted, store)
    if stored.frames > frames:
        say(f"{store} was started with {stored.frames:,} frames, and keeps them all.")
    stored.frames = max(stored.frames, frames)
    return stored


def _require_same_dataset(stored: Manifest, wanted: Manifest, store: Store) -> None:
    was_pixels = "workcell" in stored.inputs
    require(
        was_pixels == ("workcell" in wanted.inputs),
        f"{store} was rendered with --observation {'pixels' if was_pixels else 'pose'}. Choose another --out.",
    )
    # A config key that the stored manifest lacks had its default of that time, and an input was not given.
    defaults = merged(to_stored(RenderConfig()), earlier_render_defaults(stored.config))
    stored_config = merged(defaults, stored.config)
    stored_settings = {key: value for key, value in stored_config.items() if key not in _KEYS_COMPARED_BY_CONTENT}
    stored_inputs = dict.fromkeys(wanted.inputs) | stored.inputs
    require_same_settings(
        {**stored_settings, "inputs": stored_inputs},
        {**wanted.config, "inputs": wanted.inputs},
        subject=f"{store} was rendered",
        fix="Choose another --out.",
        section="render",
    )


def _describe_inputs(job: RenderJob) -> ManifestInputs:
    """The manifest's `inputs`: checksums and ids of everything besides the config that decides the frames."""
    assets = job.assets
    parts = [mesh.part for mesh in assets.part_meshes]
    has_texture_folder = job.config.scene.materials.texture_folder is not None
    inputs: ManifestInputs = {
        "mesh": _fingerprint_meshes(assets.part_meshes),
        "textures": fingerprint(assets.textures) if has_texture_folder else "procedural",
        "object_id": parts[0].object_id,
        "symmetries": sum(len(part.symmetries) for part in parts),
        **job.backend.inputs,
    }
    if len(parts) > 1:
        inputs["more_object_ids"] = [part.object_id for part in parts[1:]]
    if assets.clutter:
        inputs["clutter"] = _fingerprint_meshes(assets.clutter_meshes)
    if assets.robot:
        model = assets.robot.model
        inputs["robot"] = _fingerprint_meshes(assets.robot.links, model.body_pos, model.jnt_range)
    if assets.camera:
        inputs["camera"] = to_stored(assets.camera)
    return inputs


def _fingerprint_meshes(meshes: Sequence[Mesh], *more_arrays: np.ndarray) -> str:
    arrays: list[np.ndarray | None] = []
    for mesh in meshes:
        arrays += [mesh.part.vertices, mesh.part.faces, mesh.colours, mesh.texture, mesh.uv]
    return fingerprint(*arrays, *more_arrays)


def _find_missing_shards(manifest: Manifest, store: Store, shard_size: int) -> list[ShardTask]:
    """The shards that are absent, damaged, or too short for the number of frames that is wanted."""
    first_frames = range(0, manifest.frames, shard_size)
    to_check: Iterable[int] = first_frames
    if manifest.shards:
        to_check = track(first_frames, "Checking shards", len(first_frames))

    missing = []
    for number, first_frame in enumerate(to_check):
        task = ShardTask(number, range(first_frame, min(first_frame + shard_size, manifest.frames)))
        if not _is_intact(task, manifest, store):
            missing.append(task)
    return missing


def _is_intact(task: ShardTask, manifest: Manifest, store: Store) -> bool:
    name = shard_name(task.number)
    if name not in manifest.shards:
        return False
    content = store.read(name) or b""
    return manifest.shards[name] == _manifest_entry(task, content)


def _manifest_entry(task: ShardTask, content: bytes) -> ShardEntry:
    return ShardEntry(frames=len(task.frames), sha256=hashlib.sha256(content).hexdigest())


def _store_models(store: Store, assets: Assets) -> None:
    """Writes BOP's `models/` folder. It goes through a temporary one, since the store may be remote."""
    with tempfile.TemporaryDirectory() as folder:
        first_model = write_models(Path(folder), *assets.part_meshes)
        for path in first_model.parent.iterdir():
            store.write(f"models/{path.name}", path.read_bytes())


def _store_shards(shards: ShardStream, store: Store, manifest: Manifest, finished_frames: int) -> None:
    """Writes each shard as it arrives, and then the manifest, so that the manifest lists only whole shards."""
    with Progress("Rendering", manifest.frames, finished_frames) as progress, closing(shards):
        for task, content in shards:
            name = shard_name(task.number)
            store.write(name, content)
            manifest.shards[name] = _manifest_entry(task, content)
            manifest.write(store)
            finished_frames += len(task.frames)
            progress.update(finished_frames)
