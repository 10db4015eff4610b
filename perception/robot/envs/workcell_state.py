"""The labels that the simulator gives a workcell's frames: the state, and the keypoints among it.

In array shapes, n is the number of moments or environments, and J the number of driven joints.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perception.formats.workcell_labels import (
    WIDTH_ANGLES,
    WorkcellCamera,
    WorkcellInfo,
    keypoint_names,
    state_names,
)
from perception.robot.envs.environment import Environment
from perception.robot.model.workcell import Workcell


class WorkcellPoses(NamedTuple):
    """Where everything that moves is."""

    joints: np.ndarray
    """(n, J)"""
    base_from_part: np.ndarray
    """(n, 4, 4)"""
    part_scales: np.ndarray
    """(n,) the part's size over its mesh's. It is scaled about its centre."""
    base_from_objects: np.ndarray
    """(n, K, 4, 4)"""

    @staticmethod
    def concatenate(poses: Sequence["WorkcellPoses"]) -> "WorkcellPoses":
        return WorkcellPoses(*(np.concatenate(arrays) for arrays in zip(*poses, strict=True)))

    def select(self, indices: np.ndarray) -> "WorkcellPoses":
        return WorkcellPoses(*(array[indices] for array in self))


def poses_of(environment: Environment, env_ids: np.ndarray) -> WorkcellPoses:
    """A copy of the present poses in the environments `env_ids` (n,)."""
    poses = WorkcellPoses(
        environment.joints, environment.base_from_part, environment.part_scales, environment.base_from_objects
    )
    return poses.select(env_ids)


def part_centres(workcell: Workcell, base_from_part: np.ndarray) -> np.ndarray:
    """(n, 3) in the base frame."""
    return base_from_part[:, :3, :3] @ workcell.part.centre + base_from_part[:, :3, 3]


def workcell_info(workcell: Workcell, cameras: list[WorkcellCamera], has_arm: bool = True) -> WorkcellInfo:
    """`cameras` are the workcell's, at the size of the images."""
    names = state_names(has_arm, has_gripper=has_arm and workcell.arm.jaws is not None)
    return WorkcellInfo(cameras, keypoint_names(has_arm), names, workcell.table_height, workcell.region)


def state_labels(workcell: Workcell, poses: WorkcellPoses, camera_index: int, has_arm: bool = True) -> np.ndarray:
    """(n, S) metres, as `workcell_info` names them. The first columns are the keypoints in the base frame."""
    arm = workcell.arm
    columns = [part_centres(workcell, poses.base_from_part)]
    if has_arm:
        columns.append(arm.chain.pose(poses.joints)[:, :3, 3])
        if arm.jaws is not None:
            columns.append(arm.jaws.gap_at(poses.joints[:, -1])[:, None])

    camera_x = workcell.base_from_cameras(poses.joints, camera_index)[:, :3, 0]
    angles = np.arctan2(camera_x[:, 1], camera_x[:, 0])[:, None] + WIDTH_ANGLES
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    horizontal_points = workcell.hull_points @ poses.base_from_part[:, :2, :3].mT
    columns.append(np.ptp(horizontal_points @ directions, axis=1) * poses.part_scales[:, None])
    return np.hstack(columns)


def true_state(environment: Environment, env_ids: np.ndarray, camera_index: int = 0) -> np.ndarray:
    """The `state_labels` (n, S) of the environments `env_ids` (n,) at this step."""
    return state_labels(environment.workcell, poses_of(environment, env_ids), camera_index)
