"""A rendered dataset: shards, a manifest and the parts' models."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import UserError, require
from perception.formats.bop import Frame, Target
from perception.formats.files import check_version, encode_json, expecting, sha256
from perception.formats.meshes import model_path, read_mesh
from perception.formats.migrations import upgrade_dataset_config
from perception.formats.shards import frame_offsets, read_frame, read_poses
from perception.formats.store import Store, open_store
from perception.geometry.part import Mesh, Part

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass
class Manifest:
    config: dict[str, Any]
    seed: int
    inputs: dict[str, Any]
    """Checksums of the mesh and textures, the object id and the back end: all else that decides the bytes."""
    frames: int
    """How many the job was asked for."""
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `frames` and `sha256` of each finished shard, by file name."""

    def write(self, store: Store) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self), "shards": dict(sorted(self.shards.items()))}
        store.write(MANIFEST, encode_json(stored))


def is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def stored_manifest(store: Store) -> Manifest | None:
    content, name = store.read(MANIFEST), f"{store}/{MANIFEST}"
    if content is None:
        return None
    with expecting(name, "what `sim2real render` wrote"):
        stored = json.loads(content)
        check_version(name, stored.pop("format_version"), FORMAT_VERSION)
        return Manifest(**stored)


def read_manifest(folder: Path) -> Manifest:
    manifest = stored_manifest(open_store(folder))
    if manifest is None:
        raise UserError(f"{folder} holds no dataset. Make one with `sim2real render --n 20000 --out {folder}`.")
    return manifest


class Dataset:
    """Reads any frame from disk on demand. Each shard is checked against its checksum when first used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._names = sorted(self.manifest.shards)
        require(self._names, f"{folder} has no finished shard. Run the same render command again to resume it.")
        self.shard_starts = np.cumsum([0, *(self.manifest.shards[name]["frames"] for name in self._names)])
        self._offsets: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    @property
    def object_ids(self) -> list[int]:
        return [self.manifest.inputs["object_id"], *self.manifest.inputs.get("more_object_ids", [])]

    @cached_property
    def meshes(self) -> list[Mesh]:
        return [read_mesh(model_path(self.folder / "models", number), "mm") for number in self.object_ids]

    @property
    def mesh(self) -> Mesh:
        return self.meshes[0]

    @property
    def parts(self) -> list[Part]:
        return [mesh.part for mesh in self.meshes]

    @property
    def whole_frames(self) -> bool:
        return "camera" in self.manifest.inputs

    @property
    def appearances(self) -> int:
        """How many frames in a row show one scene."""
        return upgrade_dataset_config(self.manifest.config)["appearances"]

    def __getitem__(self, index: int) -> Frame:
        return read_frame(*self._span(index))

    def poses(self, index: int) -> list[Target]:
        return read_poses(*self._span(index))

    @property
    def shard_count(self) -> int:
        return len(self._names)

    def shard_path(self, shard: int) -> Path:
        path = self.folder / self._names[shard]
        if shard not in self._offsets:
            require(
                path.is_file() and sha256(path) == self.manifest.shards[path.name]["sha256"],
                f"{path} is missing or damaged. Run the same render command again to replace it.",
            )
            self._offsets[shard] = np.array(frame_offsets(path))
        return path

    def _span(self, index: int) -> tuple[Path, int, int]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        shard = int(np.searchsorted(self.shard_starts, index, side="right")) - 1
        path, place = self.shard_path(shard), index - self.shard_starts[shard]
        start, end = self._offsets[shard][place : place + 2].tolist()
        return path, start, end
