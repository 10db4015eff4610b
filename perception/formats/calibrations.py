"""calibration.json: all that ties a camera to an arm."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.formats.cameras import camera_from_values
from perception.formats.files import check_version, expecting, numbers, read_json, write_json
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.geometry.poses import nearest_rotation

FORMAT_VERSION = 1
_CONTENT = "a camera and its mount_from_camera, as `sim2real rig handeye` writes them"
_FARTHEST, _MAX_OFFSET = 10.0, 2 * np.pi


@dataclass(frozen=True, eq=False)
class Calibration:
    camera: Camera
    mount_from_camera: np.ndarray
    """(4, 4) metres, in the base frame or in that of `link`."""
    link: str | None = None
    joint_offsets: dict[str, float] = field(default_factory=dict)
    """Added to a reading, they give the model's position."""
    table: np.ndarray | None = None
    """(4,) a unit plane in the base frame, whose left side is the height above it."""
    camera_delay: float | None = None
    """Seconds by which a frame is older than its time says, against the joints' readings."""
    tool: Chain | None = None
    """The kinematics that it was solved with."""
    quality: dict[str, Any] = field(default_factory=dict)


def read_calibration(path: Path) -> Calibration:
    stored = read_json(path)
    with expecting(path, _CONTENT):
        pose = numbers(stored["mount_from_camera"], 4, 4)
        check_version(path, stored["format_version"], FORMAT_VERSION)
        unknown = set(stored) - {"format_version", *Calibration.__dataclass_fields__}
        offsets = {name: float(numbers(value)) for name, value in stored.get("joint_offsets", {}).items()}
        table, delay, tool = (stored.get(key) for key in ("table", "camera_delay", "tool"))
        table, delay = None if table is None else numbers(table, 4), None if delay is None else float(numbers(delay))
        camera, chain = camera_from_values(stored["camera"], path), tool and Chain.from_stored(tool)
    require(not unknown, f"{path} has the unknown key {min(unknown, default='')}. Fix or remove it.")
    require(
        np.allclose(pose[:3, :3], nearest_rotation(pose[:3, :3]), atol=2e-3)
        and np.allclose(pose[3], (0, 0, 0, 1))
        and np.linalg.norm(pose[:3, 3]) < _FARTHEST,
        f"{path}: mount_from_camera is not a pose. Give four rows: a rotation, with the position in metres beside it.",
    )
    require(
        all(abs(it) < _MAX_OFFSET for it in offsets.values()), f"{path}: a joint offset is too large. Give radians."
    )
    require(delay is None or -1 < delay < 1, f"{path}: camera_delay is {delay}. Give seconds.")
    require(
        table is None or (abs(np.linalg.norm(table[:3]) - 1) < 1e-2 and table[2] > 0),
        f"{path}: table is not a plane. Give its upward unit normal and then minus its height, as in [0, 0, 1, 0].",
    )
    return Calibration(camera, pose, stored.get("link"), offsets, table, delay, chain, stored.get("quality", {}))


def write_calibration(path: Path, calibration: Calibration) -> None:
    values = {key: it.tolist() if isinstance(it, np.ndarray) else it for key, it in vars(calibration).items()}
    described = {"camera": vars(calibration.camera), "tool": calibration.tool and calibration.tool.to_stored()}
    write_json(path, {"format_version": FORMAT_VERSION} | values | described)
