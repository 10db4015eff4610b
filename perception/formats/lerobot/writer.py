"""Writes a LeRobot dataset of version 3.0. Each episode has its own files, so a crash costs at most that one."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.formats.files import atomic, read_json, visible_entries, write_bytes, write_json
from perception.formats.lerobot.dataset import ACTION, IMAGE_PREFIX, INFO, OUR_FORMAT_VERSION, OUR_INFO, STATE, SUCCESS
from perception.formats.lerobot.joints import GRIPPER, Conversion

_CHUNK_SIZE = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_VIDEO_OPTIONS = {"crf": "18", "g": "2", "preset": "veryfast"}  # Trainers read frames in a random order.
_PIXELS_BETWEEN_SAMPLES = 8  # For the images' statistics.
_STATISTICS = ("min", "max", "mean", "std")

_Statistics = dict[str, Any]


@dataclass(frozen=True)
class RecordedEpisode:
    """T control steps of J joints."""

    positions: np.ndarray
    """(T, J) the readings, in the model's radians or metres."""
    targets: np.ndarray
    """(T, J) what was then commanded."""
    frames: Sequence[Sequence[np.ndarray]]
    """For each camera, the (H, W, 3) uint8 RGB frame that was the newest at each step."""
    succeeded: bool | None


def lerobot_units(joints: Sequence[str], limits: np.ndarray, is_slide: Sequence[bool]) -> dict[str, Conversion]:
    """As LeRobot drives an SO-101: degrees, and the `gripper` in percent of its `limits` (J, 2). Slides keep metres."""
    conversions = {}
    for joint, (low, high), slides in zip(joints, limits.tolist(), is_slide, strict=True):
        if joint == GRIPPER and math.isfinite(high - low):
            conversions[joint] = Conversion((high - low) / 100, low)
        else:
            conversions[joint] = Conversion(1.0 if slides else math.radians(1))
    return conversions


class LeRobotWriter:
    """Adds episodes to a new dataset, or to one that was begun with the same arguments.

    Args:
        folder: The dataset.
        conversions: By joint, in the order of an episode's columns.
        fps: The control rate, which LeRobot needs to be a whole number.
        task: A name for what the episodes do.
        origin: Plain values that say what made them. It must have the key `simulated`.
    """

    def __init__(
        self, folder: Path, conversions: Mapping[str, Conversion], fps: float, task: str, origin: Mapping[str, Any]
    ) -> None:
        require(fps == round(fps), f"A LeRobot dataset needs a whole number of steps a second, and not {fps:g}.")
        self._folder = folder
        self._names = [f"{joint}.pos" for joint in conversions]
        self._scales, self._zeros = np.transpose(list(conversions.values()))
        self._fps = round(fps)
        self._task = task
        settings = {"format_version": OUR_FORMAT_VERSION, "joints": conversions, "fps": fps, "task": task, **origin}
        settings = json.loads(json.dumps(settings))
        self._state: dict[str, Any] = settings | {"episodes": 0, "frames": 0, "unjudged_episodes": [], "stats": {}}
        if (folder / OUR_INFO).is_file():
            self._state = read_json(folder / OUR_INFO)
            has_same_settings = all(self._state.get(key) == value for key, value in settings.items())
            require(
                has_same_settings, f"{folder} was recorded with another policy, arm or seed. Choose another folder."
            )
        else:
            require(
                not folder.exists() or not visible_entries(folder), f"{folder} holds other files. Choose a new one."
            )
            write_json(folder / OUR_INFO, self._state)

    @property
    def episode_count(self) -> int:
        return self._state["episodes"]

    def add(self, episode: RecordedEpisode) -> None:
        state = self._state
        index = self.episode_count
        chunk_index, file_index = divmod(index, _CHUNK_SIZE)
        file = _FILE.format(chunk_index=chunk_index, file_index=file_index)
        length = len(episode.positions)
        columns = self._columns(episode)
        _write_table(self._folder / f"data/{file}.parquet", columns)

        row: dict[str, Any] = {"episode_index": index, "tasks": [self._task], "length": length}
        row |= {"dataset_from_index": state["frames"], "dataset_to_index": state["frames"] + length}
        cameras = {f"{IMAGE_PREFIX}camera_{number}": frames for number, frames in enumerate(episode.frames)}
        for prefix in ("data", "meta/episodes", *(f"videos/{key}" for key in cameras)):
            row |= {f"{prefix}/chunk_index": chunk_index, f"{prefix}/file_index": file_index}
        samples = {key: values.reshape(length, -1) for key, values in columns.items()}
        shapes = {}
        for key, frames in cameras.items():
            shapes[key] = _write_video(self._folder / f"videos/{key}/{file}.mp4", frames, self._fps)
            row |= {f"videos/{key}/from_timestamp": 0.0, f"videos/{key}/to_timestamp": length / self._fps}
            pixels = np.array([frame[::_PIXELS_BETWEEN_SAMPLES, ::_PIXELS_BETWEEN_SAMPLES] for frame in frames])
            samples[key] = pixels.reshape(-1, 3, 1, 1) / 255
        _write_table(self._folder / f"meta/episodes/{file}.parquet", {key: [value] for key, value in row.items()})

        for key, values in samples.items():
            state["stats"][key] = _with_samples(state["stats"].get(key), values.astype(float), length)
        state["episodes"] += 1
        state["frames"] += length
        if episode.succeeded is None:
            state["unjudged_episodes"].append(index)
        self._write_metadata(columns, shapes)

    def _columns(self, episode: RecordedEpisode) -> dict[str, np.ndarray]:
        rows = np.arange(len(episode.positions))
        return {
            ACTION: ((episode.targets - self._zeros) / self._scales).astype(np.float32),
            STATE: ((episode.positions - self._zeros) / self._scales).astype(np.float32),
            SUCCESS: (rows == rows[-1]) & bool(episode.succeeded),
            "timestamp": (rows / self._fps).astype(np.float32),
            "frame_index": rows,
            "episode_index": np.full(len(rows), self.episode_count),
            "index": self._state["frames"] + rows,
            "task_index": np.zeros(len(rows), int),
        }

    def _write_metadata(self, columns: dict[str, np.ndarray], shapes: dict[str, tuple[int, int]]) -> None:
        features: dict[str, Any] = {}
        for key, values in columns.items():
            names = self._names if values.ndim == 2 else None
            features[key] = {"dtype": str(values.dtype), "shape": [len(names or [key])], "names": names}
        for key, (height, width) in shapes.items():
            video = {"height": height, "width": width, "codec": "h264", "pix_fmt": "yuv420p", "fps": self._fps}
            video |= {"channels": 3, "is_depth_map": False}
            info = {f"video.{name}": value for name, value in video.items()} | {"has_audio": False}
            features[key] = {
                "dtype": "video",
                "shape": [height, width, 3],
                "names": ["height", "width", "channels"],
                "info": info,
            }
        _write_tasks(self._folder / "meta/tasks.parquet", self._task)
        write_json(self._folder / "meta/stats.json", self._state["stats"])
        dataset_info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": self.episode_count,
            "total_frames": self._state["frames"],
            "total_tasks": 1,
            "chunks_size": _CHUNK_SIZE,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{self.episode_count}"},
            "data_path": f"data/{_FILE}.parquet",
            "video_path": f"videos/{{video_key}}/{_FILE}.mp4",
            "features": features,
        }
        write_json(self._folder / INFO, dataset_info)
        write_json(self._folder / OUR_INFO, self._state)  # Last, so that an episode that was cut off is written again.


def _with_samples(earlier: _Statistics | None, samples: np.ndarray, frames: int) -> _Statistics:
    """LeRobot's statistics of one feature, with the samples (N, ...) of so many more frames."""
    low, high, mean, deviation = samples.min(axis=0), samples.max(axis=0), samples.mean(axis=0), samples.std(axis=0)
    if earlier is not None:
        (earlier_frames,) = earlier["count"]
        earlier_low, earlier_high, earlier_mean, earlier_deviation = (np.array(earlier[name]) for name in _STATISTICS)
        weight = frames / (frames + earlier_frames)
        variance = weight * deviation**2 + (1 - weight) * earlier_deviation**2
        deviation = np.sqrt(variance + weight * (1 - weight) * (mean - earlier_mean) ** 2)
        mean = weight * mean + (1 - weight) * earlier_mean
        low = np.minimum(low, earlier_low)
        high = np.maximum(high, earlier_high)
        frames += earlier_frames
    values = dict(zip(_STATISTICS, (low, high, mean, deviation), strict=True))
    return {name: value.tolist() for name, value in values.items()} | {"count": [frames]}


def _write_table(path: Path, columns: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    import pyarrow
    from pyarrow import parquet

    arrays = {}
    for name, values in columns.items():
        if isinstance(values, np.ndarray) and values.shape[1:] == (1,):  # LeRobot stores a single joint so.
            values = values[:, 0]
        is_vector = isinstance(values, np.ndarray) and values.ndim == 2
        arrays[name] = pyarrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if is_vector else values
    content = io.BytesIO()
    parquet.write_table(pyarrow.table(arrays, metadata=metadata), content)
    write_bytes(path, content.getvalue())


def _write_tasks(path: Path, task: str) -> None:
    """LeRobot reads this with pandas, and expects the tasks' names as the index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas_metadata = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    _write_table(path, {"task_index": [0], "task": [task]}, {"pandas": json.dumps(pandas_metadata)})


def _write_video(path: Path, frames: Sequence[np.ndarray], fps: int) -> tuple[int, int]:
    """Returns the height and the width, which lose a pixel where they are odd."""
    import av

    height, width = (side - side % 2 for side in frames[0].shape[:2])
    with atomic(path) as partial, av.open(str(partial), "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, _VIDEO_OPTIONS, width=width, height=height, pix_fmt="yuv420p")
        for rgb in frames:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb[:height, :width]), "rgb24"))
            )
        container.mux(stream.encode())
    return height, width
