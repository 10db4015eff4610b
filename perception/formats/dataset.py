"""A rendered dataset: a folder with tar shards of frames, a manifest, and the parts' meshes."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from perception.errors import UserError, require
from perception.formats.bop import Frame, Target
from perception.formats.files import check_version, encode_json, expecting, sha256
from perception.formats.meshes import model_path, read_mesh
from perception.formats.migrations import upgrade_dataset_config
from perception.formats.model_metadata import StoredConfig
from perception.formats.shards import FrameLocation, frame_offsets, read_frame, read_poses
from perception.formats.store import Store, open_store
from perception.formats.workcell_labels import StoredWorkcellInfo, WorkcellInfo
from perception.geometry.part import Mesh, Part

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_MAX_CACHED_POSES = 8192  # Frames. Rejection sampling of viewpoints asks for the same ones again and again.


class BackendInputs(TypedDict):
    """What a render back end adds to `ManifestInputs`."""

    backend: str
    domes: NotRequired[str]
    """For Replicator: a checksum of the dome lights' images, or "procedural"."""
    user_files: NotRequired[str]
    """For Replicator: a checksum of the user's environment, materials and hook, if there are any."""
    labels: NotRequired[str]
    """For frames that are cut from labelled images, whose `backend` is `bop`: a checksum of the poses."""
    workcell: NotRequired[StoredWorkcellInfo]
    """For a workcell dataset, as are the next two: the cameras, and the names of the labels."""
    task: NotRequired[StoredConfig | None]
    arm: NotRequired[str | None]
    """A checksum of the arm, if one is drawn."""


class ManifestInputs(BackendInputs):
    """Everything besides the config and the seed that decides a dataset's bytes."""

    mesh: str
    """A checksum of all the parts' meshes."""
    textures: str
    """A checksum of the user's textures, or "procedural"."""
    object_id: int
    """Of the first part."""
    symmetries: int
    """The number of symmetric poses, summed over the parts."""
    more_object_ids: NotRequired[list[int]]
    """Of the other parts, if there are any."""
    clutter: NotRequired[str]
    """A checksum of the user's clutter meshes, if there are any."""
    robot: NotRequired[str]
    """A checksum of the robot, if one is rendered."""
    camera: NotRequired[StoredConfig]
    """The camera's fields, if the dataset holds its whole frames instead of crops."""


class ShardEntry(TypedDict):
    """The manifest's record of one finished shard."""

    frames: int
    sha256: str


@dataclass
class Manifest:
    """The content of manifest.json."""

    config: StoredConfig
    """The render config."""
    seed: int
    inputs: ManifestInputs
    frames: int
    """The number of frames that the job was asked for. An unfinished dataset holds fewer."""
    shards: dict[str, ShardEntry] = field(default_factory=dict)
    """The finished shards, by file name."""

    def write(self, store: Store) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        stored["shards"] = dict(sorted(self.shards.items()))
        store.write(MANIFEST, encode_json(stored))


def is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def stored_manifest(store: Store) -> Manifest | None:
    """Reads the manifest in a store. Returns None if there is none."""
    content = store.read(MANIFEST)
    if content is None:
        return None
    name = f"{store}/{MANIFEST}"
    with expecting(name, "what `sim2real render` wrote"):
        stored = json.loads(content)
        check_version(name, stored.pop("format_version"), FORMAT_VERSION)
        return Manifest(**stored)


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest of a folder that must hold a dataset."""
    manifest = stored_manifest(open_store(folder))
    if manifest is None:
        raise UserError(f"{folder} holds no dataset. Make one with `sim2real render --n 20000 --out {folder}`.")
    return manifest


class Dataset:
    """Reads any frame from disk on demand. Each shard is checked against its checksum when it is first used.

    Attributes:
        shard_starts: (shards + 1,) the index of each shard's first frame, and then the number of frames.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._shard_names = sorted(self.manifest.shards)
        require(self._shard_names, f"{folder} has no finished shard. Run the same render command again to resume it.")
        frame_counts = [self.manifest.shards[name]["frames"] for name in self._shard_names]
        self.shard_starts = np.cumsum([0, *frame_counts])
        self._frame_offsets: dict[int, np.ndarray] = {}  # Of the shards that have been checked.
        self._recent_poses: dict[int, list[Target]] = {}

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getitem__(self, index: int) -> Frame:
        return read_frame(self._location(index))

    def poses(self, index: int) -> list[Target]:
        """Reads only a frame's poses, which is much quicker than decoding its images."""
        if index not in self._recent_poses:
            if len(self._recent_poses) >= _MAX_CACHED_POSES:
                self._recent_poses.clear()
            self._recent_poses[index] = read_poses(self._location(index))
        return self._recent_poses[index]

    @property
    def object_ids(self) -> list[int]:
        inputs = self.manifest.inputs
        return [inputs["object_id"], *inputs.get("more_object_ids", [])]

    @cached_property
    def meshes(self) -> list[Mesh]:
        """In the order of `object_ids`."""
        return [read_mesh(model_path(self.folder / "models", object_id), "mm") for object_id in self.object_ids]

    @property
    def mesh(self) -> Mesh:
        """The first part's mesh."""
        return self.meshes[0]

    @property
    def parts(self) -> list[Part]:
        return [mesh.part for mesh in self.meshes]

    @property
    def whole_frames(self) -> bool:
        """Whether the images are a camera's whole frames, and not crops around a part."""
        return "camera" in self.manifest.inputs or "workcell" in self.manifest.inputs

    @cached_property
    def workcell(self) -> WorkcellInfo | None:
        """What the frames share if `render --observation pixels` made them, and else None."""
        stored = self.manifest.inputs.get("workcell")
        return None if stored is None else WorkcellInfo.from_stored(stored)

    @property
    def appearances(self) -> int:
        """The number of consecutive frames that show the same scene, each with another appearance."""
        return upgrade_dataset_config(self.manifest.config)["appearances"]

    @property
    def shard_count(self) -> int:
        return len(self._shard_names)

    def shard_path(self, shard: int) -> Path:
        """The path of a shard. The first call for each shard checks it, and indexes its frames."""
        path = self.folder / self._shard_names[shard]
        if shard not in self._frame_offsets:
            require(
                path.is_file() and sha256(path) == self.manifest.shards[path.name]["sha256"],
                f"{path} is missing or damaged. Run the same render command again to replace it.",
            )
            self._frame_offsets[shard] = np.array(frame_offsets(path))
        return path

    def _location(self, index: int) -> FrameLocation:
        if not 0 <= index < len(self):
            raise IndexError(index)
        shard = int(np.searchsorted(self.shard_starts, index, side="right")) - 1
        path = self.shard_path(shard)
        index_in_shard = index - self.shard_starts[shard]
        start, end = self._frame_offsets[shard][index_in_shard : index_in_shard + 2].tolist()
        return FrameLocation(path, start, end)
