"""Writes poses as a plain CSV table, in metres and quaternions, with the time of each frame."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from perception.formats.files import announce_replacing
from perception.geometry.poses import quaternion_xyzw

_COLUMNS = ("file", "time", "object_id", "confidence", "x", "y", "z", "qx", "qy", "qz", "qw")


class PoseTable:
    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(_COLUMNS)

    def add(self, name: str, time_ns: int | None, object_id: int, confidence: float, pose: np.ndarray) -> None:
        """Writes one row. `pose` is the (4, 4) `camera_from_part`, in metres."""
        # A float of seconds would round a ROS stamp, which could then not be matched with its message.
        time = "" if time_ns is None else "{}.{:09d}".format(*divmod(time_ns, 10**9))
        position_and_quaternion = [f"{value:.9f}" for value in (*pose[:3, 3], *quaternion_xyzw(pose[:3, :3]))]
        self._writer.writerow([name, time, object_id, f"{confidence:.4f}", *position_and_quaternion])


@contextmanager
def pose_table(path: Path) -> Iterator[PoseTable]:
    """Each row is flushed, so stopping a live camera loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    announce_replacing(path)
    with path.open("w", buffering=1, newline="", encoding="utf-8") as file:
        yield PoseTable(file)
