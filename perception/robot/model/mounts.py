"""The pose of a camera on its mount, from the points that a user gives."""

import numpy as np

from perception.errors import require
from perception.geometry.part import Part
from perception.geometry.poses import rigid
from perception.robot.config import Mount, WorkcellConfig


def default_target(config: WorkcellConfig, part: Part, region_middle: np.ndarray) -> np.ndarray:
    """The point (3,) that a fixed camera looks at if it is given none: a part at the `region_middle` (2,)."""
    return np.append(region_middle, config.table_height + part.diameter / 4)


def mount_pose(mount: Mount, target: np.ndarray, key: str) -> np.ndarray:
    """`mount_from_camera` (4, 4), with OpenCV's axes.

    Args:
        mount: It must have a position.
        target: (3,) the point on the optical axis, if the mount gives none.
        key: The mount's key in the workcell's config, for messages.
    """
    position = np.array(mount.position)
    if mount.looks_at is not None:
        target = np.array(mount.looks_at)
    forward = target - position
    right = np.cross(forward, mount.up)
    require(
        np.linalg.norm(right) > 1e-3 * np.linalg.norm(forward) > 0,
        f"workcell.{key}.up lies along the line from position to looks_at. Give another, such as [1, 0, 0].",
    )
    down = np.cross(forward, right)
    axes = np.stack([right, down, forward], axis=1)
    return rigid(axes / np.linalg.norm(axes, axis=0), position)
