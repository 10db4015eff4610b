"""Reads and writes calibration.json, which holds the hand-eye calibration and all else that ties a camera to an arm."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from perception.errors import require
from perception.formats.cameras import camera_from_values
from perception.formats.files import check_version, expecting, numbers, read_json, write_json
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.geometry.poses import nearest_rotation

FORMAT_VERSION = 1

_CONTENT = "a camera and its mount_from_camera, as `sim2real rig handeye` writes them"

# People also write this file by hand. These limits catch wrong units, and allow for rounded numbers.
_MAX_CAMERA_DISTANCE = 10.0  # Metres.
_MAX_JOINT_OFFSET = 2 * np.pi  # Radians.
_MAX_CAMERA_DELAY = 1  # Seconds.
_ROTATION_TOLERANCE = 2e-3
_NORMAL_LENGTH_TOLERANCE = 1e-2

_CONFIG_DECIMALS = 4


@dataclass(frozen=True, eq=False)
class Calibration:
    """A camera's intrinsics and its pose on an arm's base or on one of its links."""

    camera: Camera
    mount_from_camera: np.ndarray
    """(4, 4) metres: the camera's pose in the base frame, or in the frame of `link`."""
    link: str | None = None
    """The link that carries the camera, or None for a fixed camera."""
    joint_offsets: dict[str, float] = field(default_factory=dict)
    """Radians by joint name. A measured position plus its offset is the position in the robot's model."""
    table: np.ndarray | None = None
    """(4,) the table's plane a, b, c, d in the base frame, where ax + by + cz + d is the height above it."""
    camera_delay: float | None = None
    """The seconds by which a frame is older than its timestamp, relative to the joints' measurements."""
    tool: Chain | None = None
    """The kinematic chain from the base to the tool, with which the calibration was solved."""
    quality: dict[str, Any] = field(default_factory=dict)
    """The errors and warnings of the solution. A file from another source may hold any JSON here."""

    @property
    def is_simulated(self) -> bool:
        """Whether a simulated arm took the views."""
        return isinstance(self.quality, dict) and bool(self.quality.get("simulated"))


class MountValues(TypedDict):
    """The keys of `robot.config.Mount`."""

    position: list[float]
    looks_at: list[float]
    up: list[float]
    link: NotRequired[str]


class WorkcellValues(TypedDict):
    """The keys of a workcell file that a calibration measures."""

    mount: MountValues
    table_height: NotRequired[float]


def read_calibration(path: Path) -> Calibration:
    """Only `format_version`, `camera` and `mount_from_camera` are required."""
    stored = read_json(path)
    with expecting(path, _CONTENT):
        mount_from_camera = numbers(stored["mount_from_camera"], 4, 4)
        check_version(path, stored["format_version"], FORMAT_VERSION)
        joint_offsets = {name: float(numbers(value)) for name, value in stored.get("joint_offsets", {}).items()}
        table = None if stored.get("table") is None else numbers(stored["table"], 4)
        camera_delay = None if stored.get("camera_delay") is None else float(numbers(stored["camera_delay"]))
        calibration = Calibration(
            camera=camera_from_values(stored["camera"], path),
            mount_from_camera=mount_from_camera,
            link=stored.get("link"),
            joint_offsets=joint_offsets,
            table=table,
            camera_delay=camera_delay,
            tool=Chain.from_stored(stored["tool"]) if stored.get("tool") else None,
            quality=stored.get("quality", {}),
        )
    known_keys = {"format_version", *(known.name for known in fields(Calibration))}
    for key in sorted(stored):
        require(key in known_keys, f"{path} has the unknown key {key}. Fix or remove it.")
    _check_plausible(calibration, path)
    return calibration


def _check_plausible(calibration: Calibration, path: Path) -> None:
    pose = calibration.mount_from_camera
    rotation = pose[:3, :3]
    is_rigid = np.allclose(rotation, nearest_rotation(rotation), atol=_ROTATION_TOLERANCE)
    require(
        is_rigid and np.allclose(pose[3], (0, 0, 0, 1)) and np.linalg.norm(pose[:3, 3]) < _MAX_CAMERA_DISTANCE,
        f"{path}: mount_from_camera is not a pose. Give four rows: a rotation, with the position in metres beside it.",
    )
    for offset in calibration.joint_offsets.values():
        require(abs(offset) < _MAX_JOINT_OFFSET, f"{path}: a joint offset is too large. Give radians.")
    delay = calibration.camera_delay
    if delay is not None:
        require(abs(delay) < _MAX_CAMERA_DELAY, f"{path}: camera_delay is {delay}. Give seconds.")
    if calibration.table is not None:
        normal = calibration.table[:3]
        require(
            abs(np.linalg.norm(normal) - 1) < _NORMAL_LENGTH_TOLERANCE and normal[2] > 0,
            f"{path}: table is not a plane. Give its upward unit normal and then minus its height, as in [0, 0, 1, 0].",
        )


def write_calibration(path: Path, calibration: Calibration) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "camera": vars(calibration.camera),
        "mount_from_camera": np.asarray(calibration.mount_from_camera).tolist(),
        "link": calibration.link,
        "joint_offsets": calibration.joint_offsets,
        "table": None if calibration.table is None else np.asarray(calibration.table).tolist(),
        "camera_delay": calibration.camera_delay,
        "tool": None if calibration.tool is None else calibration.tool.to_stored(),
        "quality": calibration.quality,
    }
    write_json(path, stored)


def workcell_values(calibration: Calibration) -> WorkcellValues:
    """Returns what a workcell file needs, for training with the camera and the table where they really are."""
    position = calibration.mount_from_camera[:3, 3]
    forward = calibration.mount_from_camera[:3, 2]
    down = calibration.mount_from_camera[:3, 1]
    mount: MountValues = {
        "position": position.round(_CONFIG_DECIMALS).tolist(),
        "looks_at": (position + forward).round(_CONFIG_DECIMALS).tolist(),
        "up": (-down).round(_CONFIG_DECIMALS).tolist(),
    }
    if calibration.link:
        mount["link"] = calibration.link

    values: WorkcellValues = {"mount": mount}
    if calibration.table is not None:
        height_at_base = float(-calibration.table[3] / calibration.table[2])
        values["table_height"] = round(height_at_base, _CONFIG_DECIMALS)
    return values
