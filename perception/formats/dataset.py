"""A rendered dataset: shards, a manifest and the part's model."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.formats.bop import Frame, Target
from perception.formats.files import check_version, expecting, read_json, sha256, write_json
from perception.formats.meshes import read_mesh
from perception.formats.shards import frame_offsets, read_frame, read_poses
from perception.geometry.part import Mesh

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

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self), "shards": dict(sorted(self.shards.items()))}
        write_json(folder / MANIFEST, stored)


def is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    stored = read_json(path)
    with expecting(path, "what `sim2real render` wrote"):
        check_version(path, stored.pop("format_version"), FORMAT_VERSION)
        return Manifest(**stored)


class Dataset:
    """Reads any frame from disk on demand. Each shard is checked against its checksum when first used."""

    def __init__(self, folder: Path) -> None:
        require(
            is_dataset(folder), f"{folder} holds no dataset. Make one with `sim2real render --n 20000 --out {folder}`."
        )
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._names = sorted(self.manifest.shards)
        require(self._names, f"{folder} has no finished shard. Run the same render command again to resume it.")
        self.shard_starts = np.cumsum([0, *(self.manifest.shards[name]["frames"] for name in self._names)])
        self._offsets: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    @cached_property
    def mesh(self) -> Mesh:
        return read_mesh(self.folder / "models" / f"obj_{self.manifest.inputs['object_id']:06d}.ply", "mm")

    @property
    def looks(self) -> int:
        """How many frames in a row show one scene."""
        return self.manifest.config.get("looks", 1)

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
