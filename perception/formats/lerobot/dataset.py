"""Reads the metadata and the tables of a LeRobot dataset. A source may name a camera, as `FOLDER#CAMERA`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.bags import split_topic
from perception.formats.files import check_version, expecting, numbers, one_line, read_json, require_size

if TYPE_CHECKING:
    import pyarrow

INFO = "meta/info.json"
OUR_INFO = "meta/sim2real.json"
"""What only a dataset that this package wrote has: the joints' units, and whether it is simulated."""
OUR_FORMAT_VERSION = 1
ACTION = "action"
STATE = "observation.state"
SUCCESS = "next.success"
IMAGE_PREFIX = "observation.images."

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_MAX_ROWS = 20_000_000
_MAX_INFO_BYTES = 10_000_000
_MAX_FPS = 1000
_PATH_FIELD = re.compile(r"\{(\w+)(?::(0\dd))?\}")


@dataclass(frozen=True)
class Episode:
    """T rows, in the dataset's own units."""

    index: int
    time: np.ndarray
    """(T,) seconds from its start."""
    action: np.ndarray
    """(T, A)"""
    state: np.ndarray
    """(T, S)"""
    succeeded: bool | None
    """None if the dataset does not say."""


def is_lerobot_dataset(source: Path) -> bool:
    return (split_topic(source)[0] / INFO).is_file()


class LeRobotDataset:
    def __init__(self, source: Path) -> None:
        self.folder, self.named_camera = split_topic(source)
        path = self.folder / INFO
        require(path.is_file(), f"{self.folder} has no {INFO}. Give the folder of a LeRobot dataset.")
        require_size(path, _MAX_INFO_BYTES, "Give the folder of a LeRobot dataset.")
        info = read_json(path)
        with expecting(path, "a LeRobot dataset's info.json"):
            version = info["codebase_version"]
            require(version in _VERSIONS, f"{path} is of version {version}. Convert it with LeRobot to v2.1 or v3.0.")
            self.has_shared_files = version == "v3.0"
            """Whether a file may hold several episodes."""
            self.fps = float(numbers(info["fps"]))
            require(0 < self.fps <= _MAX_FPS, f"{path}: fps is {self.fps:g}. It must be from 1 to {_MAX_FPS}.")
            self.features: dict[str, dict[str, Any]] = {key: dict(value) for key, value in info["features"].items()}
            self.cameras = [key for key, feature in self.features.items() if feature["dtype"] in ("video", "image")]
            self.chunk_size = max(1, int(info.get("chunks_size", 1000)))
            self._video_path = str(info.get("video_path") or "")
            self._stated_episodes = int(info.get("total_episodes", 0))

    @cached_property
    def our_info(self) -> dict[str, Any] | None:
        path = self.folder / OUR_INFO
        if not path.is_file():
            return None
        stored = read_json(path)
        with expecting(path, "what this package wrote"):
            check_version(path, stored["format_version"], OUR_FORMAT_VERSION)
        return stored

    def names(self, key: str) -> list[str]:
        """Of the columns of `action` or `observation.state`."""
        path = self.folder / INFO
        require(key in self.features, f"{path} has no {key}. Give a dataset of an arm's commands and readings.")
        names = self.features[key].get("names")
        if isinstance(names, Mapping) and len(names) == 1:  # Version 2 may nest them under "motors".
            (names,) = names.values()
        is_named = isinstance(names, list) and all(isinstance(name, str) for name in names)
        require(is_named, f"{path} does not name the columns of {key}. Add the joints' names under its `names`.")
        return list(names or [])

    def choose_camera(self, name: str = "") -> str:
        """The key of the camera with that name, or else of the source's own choice, or else of the only colour one."""
        name = name or self.named_camera
        short_names = {key: key.removeprefix(IMAGE_PREFIX) for key in self.cameras}
        require(self.cameras, f"{self.folder} has no camera. Give photos, or a dataset that was recorded with one.")
        if name:
            matches = [key for key in self.cameras if name in (key, short_names[key])]
        else:
            matches = [key for key in self.cameras if "depth" not in key.lower()]
        example = f"{self.folder}#{short_names[self.cameras[0]]}"
        require(
            len(matches) == 1,
            f"{self.folder} has the cameras {', '.join(short_names.values())}. Name one, as in '{example}'.",
        )
        return matches[0]

    @cached_property
    def data_files(self) -> list[Path]:
        files = sorted((self.folder / "data").rglob("[!.]*.parquet"))
        require(files, f"{self.folder} has no tables under data/. Download all of the dataset.")
        return files

    @cached_property
    def episodes(self) -> list[Episode]:
        """In order of their indices."""
        episodes = [episode for path in self.data_files for episode in self._read_episodes(path)]
        indices = [episode.index for episode in episodes]
        require(episodes, f"{self.folder} has no episodes. Record some.")
        require(
            len(set(indices)) == len(indices),
            f"{self.folder} has an episode in two files under data/. Remove the copy, or what another version left.",
        )
        if len(episodes) < self._stated_episodes:
            say(f"{self.folder} has the tables of {len(episodes)} of its {self._stated_episodes} episodes.")
        return sorted(episodes, key=lambda episode: episode.index)

    def _read_episodes(self, path: Path) -> list[Episode]:
        table = read_table(path, ["episode_index", "frame_index", "timestamp", ACTION, STATE, SUCCESS])
        unjudged = (self.our_info or {}).get("unjudged_episodes", [])
        with expecting(path, "a LeRobot dataset's table"):
            episode_indices = _column(table, "episode_index")[:, 0].astype(int)
            order = np.lexsort((_column(table, "frame_index")[:, 0], episode_indices))
            time = _column(table, "timestamp")[:, 0]
            action, state = (
                _column(table, key) if key in self.features else time[:, None][:, :0] for key in (ACTION, STATE)
            )
            successes = _column(table, SUCCESS) if SUCCESS in table.column_names else None
        episodes = []
        for rows in np.split(order, np.flatnonzero(np.diff(episode_indices[order])) + 1) if len(order) else []:
            index = int(episode_indices[rows[0]])
            succeeded = None if successes is None or index in unjudged else bool(successes[rows].any())
            episodes.append(Episode(index, time[rows], action[rows], state[rows], succeeded))
        return episodes

    def video_of(self, camera: str, episode: int) -> tuple[Path, float]:
        """The file that holds an episode's frames, which may be absent, and the second at which they start in it."""
        fields: dict[str, object] = {"video_key": camera}
        start = 0.0
        with expecting(self.folder / "meta", f"the metadata of episode {episode}"):
            if self.has_shared_files:
                row = self._episode_rows[episode]
                fields |= {name: row[f"videos/{camera}/{name}"] for name in ("chunk_index", "file_index")}
                start = float(row[f"videos/{camera}/from_timestamp"])
            else:
                fields |= {"episode_index": episode, "episode_chunk": episode // self.chunk_size}
            relative = Path(_PATH_FIELD.sub(lambda match: format(fields[match[1]], match[2] or ""), self._video_path))
        is_inside = not relative.is_absolute() and ".." not in relative.parts
        require(is_inside, f"{self.folder / INFO}: video_path leads out of the dataset. Make it a path below it.")
        return self.folder / relative, start

    @cached_property
    def _episode_rows(self) -> dict[int, dict[str, Any]]:
        names = ("chunk_index", "file_index", "from_timestamp")
        columns = ["episode_index", *(f"videos/{camera}/{name}" for camera in self.cameras for name in names)]
        paths = sorted((self.folder / "meta/episodes").rglob("[!.]*.parquet"))
        return {row["episode_index"]: row for path in paths for row in read_table(path, columns).to_pylist()}


def read_table(path: Path, columns: Sequence[str]) -> "pyarrow.Table":
    """Those of the columns that the Parquet file has."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            require(file.metadata.num_rows <= _MAX_ROWS, f"{path} has over {_MAX_ROWS:,} rows. Split the dataset.")
            return file.read([name for name in file.schema_arrow.names if name in columns])
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a whole Parquet file ({one_line(error)[:120]}). If it came from git, run `git lfs pull`. "
            "A recording that was killed leaves its last file so: remove that one."
        ) from error


def _column(table: "pyarrow.Table", name: str) -> np.ndarray:
    """(rows, n) floats, from a column of numbers or of lists of them."""
    column = table[name].combine_chunks()
    values = column.flatten() if hasattr(column.type, "value_type") else column
    return values.to_numpy(zero_copy_only=False).astype(float).reshape(len(column), -1 if len(column) else 1)
