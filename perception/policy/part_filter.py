"""A pixel policy's memory of the part: running means of the encoder's estimates, in the base frame.

It has no weights to learn. Two means are kept, and the actor learns when to trust which. The recent one follows a part
that moves. The unoccluded one counts only frames in which the tool was too far from the part to hide it.

In shapes, B is the batch, C the number of cameras, J the number of joints and W `WIDTH_DIRECTIONS`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from perception.formats.workcell_labels import WIDTH_ANGLES, WIDTH_DIRECTIONS
from perception.geometry.chain import Chain
from perception.policy.interface import ForwardKinematics, register_constants
from perception.robot.model.workcell import Workcell

PART = 0
TOOL = 1
"""These two index a workcell encoder's keypoints."""

_MIN_PRESENCE = 0.1  # Once the part has been found, weaker frames count down to this, as when the gripper covers it.
_NEW_FRAME_CHANGE = 1e-6  # Metres. An estimate that has changed by less is from the last step's frame.
_RECENT_RATE = 0.5  # The weight of a fully confident frame in each mean, once that has settled.
_UNOCCLUDED_RATE = 0.1
_TOOL_OFFSET_RATE = 0.2
_OCCLUDING_DISTANCE = 1.0  # Part diameters between the tool and the part, at which a frame counts half.
_SLOW_TOOL_SPEED = 0.03  # In m/s. A faster tool has moved too far during the camera's delay to be compared with.
_SLOW_CAMERA_SPEED = 0.1  # The same for a camera on the arm.
_FIXED_MOUNT = Chain(np.zeros((0, 3)), np.zeros((0, 3)), np.zeros(0, bool), np.eye(4))


class FilterState(NamedTuple):
    """All zeros at the start of an episode. Lengths are in metres in the base frame, unless stated."""

    centre: Tensor
    """(B, 3) the recent mean of the part's centre. This and the next two are documented columns of policy.onnx."""
    weight: Tensor
    """(B, 1) of the recent means. It is 0 until the part has been seen."""
    unseen_seconds: Tensor
    """(B, 1) since a camera last showed the part."""
    widths: Tensor
    """(B, W) the recent mean of the part's widths, at `WIDTH_ANGLES` from the base's x axis."""
    unoccluded_centre: Tensor
    unoccluded_widths: Tensor
    unoccluded_weight: Tensor
    has_started: Tensor
    """(B, 1) 1 after the first step."""
    joints: Tensor
    """(B, J) at the last step."""
    tool: Tensor
    """(B, 3) likewise."""
    points: Tensor
    """(B, 3 C) each camera's last estimate of the part's centre in its mount's frame, to recognize a new frame."""
    centres: Tensor
    """(B, 3 C) the same in the base frame."""
    tool_offsets: Tensor
    """(B, 3 C) the mean offset from the tool to where each camera sees it, which shows its calibration error."""
    tool_weights: Tensor
    """(B, C)"""

    @staticmethod
    def sizes(num_joints: int, num_cameras: int) -> list[int]:
        """The columns of each field."""
        recent = [3, 1, 1, WIDTH_DIRECTIONS]
        unoccluded = [3, WIDTH_DIRECTIONS, 1]
        last_step = [1, num_joints, 3]
        by_camera = [3 * num_cameras, 3 * num_cameras, 3 * num_cameras, num_cameras]
        return recent + unoccluded + last_step + by_camera

    @classmethod
    def split(cls, columns: Tensor, num_joints: int, num_cameras: int) -> Self:
        return cls(*columns.split(cls.sizes(num_joints, num_cameras), dim=1))


class PartFilter(nn.Module):
    mount_from_camera: Tensor
    """(C, 4, 4) nominal."""
    is_on_arm: Tensor
    """(C,) 1 for a camera on a link."""
    angle_differences: Tensor
    """(W, W) from each of `WIDTH_ANGLES`, by column, to each, by row."""

    def __init__(self, workcell: Workcell, control_hz: float, start_presence: float) -> None:
        """All frames are ignored until one shows the part with a presence above `start_presence`."""
        super().__init__()
        cameras = workcell.cameras
        self._control_hz = control_hz
        self._start_presence = start_presence
        self._diameter = float(workcell.part.diameter)
        self.num_cameras = len(cameras)
        self.size = sum(FilterState.sizes(len(workcell.home), self.num_cameras))

        chains = [workcell.arm.chain_to(camera.link) or _FIXED_MOUNT for camera in cameras]
        self.mount_poses = nn.ModuleList(ForwardKinematics(chain) for chain in chains)
        register_constants(
            self,
            mount_from_camera=np.array([camera.mount_from_camera for camera in cameras]),
            is_on_arm=[camera.link is not None for camera in cameras],
            angle_differences=WIDTH_ANGLES[:, None] - WIDTH_ANGLES,
        )

    def forward(self, inputs: Mapping[str, Tensor], tool: Tensor, state: FilterState) -> FilterState:
        """Returns the state after one control step.

        Args:
            inputs: As `PixelInterface` describes them.
            tool: (B, 3) the tool's present position.
        """
        joints = inputs["joints"]
        # A frame is about one control step old when it arrives.
        exposure_joints = torch.where(state.has_started > 0, state.joints, joints)
        exposure_tool = torch.where(state.has_started > 0, state.tool, tool)[:, None]
        tool_speed = (tool[:, None] - exposure_tool).norm(dim=2) * self._control_hz
        base_from_mount = torch.stack([mount_pose(exposure_joints) for mount_pose in self.mount_poses], dim=1)
        base_from_camera = base_from_mount @ self.mount_from_camera
        points = inputs["points"] @ base_from_mount[..., :3, :3].mT + base_from_mount[:, :, None, :3, 3]
        centres = points[:, :, PART]
        widths = self._widths_in_base(inputs["widths"], base_from_camera)

        part_points = inputs["points"][:, :, PART]
        is_new = (part_points - state.points.unflatten(1, (-1, 3))).abs().amax(dim=2) > _NEW_FRAME_CHANGE
        best_presence = inputs["presence"][..., PART].amax(dim=1, keepdim=True)
        is_found = (state.weight > 0) | (best_presence > self._start_presence)
        is_seen = (inputs["presence"] > _MIN_PRESENCE) & is_found[..., None]
        confidence = inputs["presence"].square() * is_seen * is_new[..., None]
        weights = confidence[..., PART] / (1 + self.is_on_arm * (tool_speed / _SLOW_CAMERA_SPEED).square())
        tool_distances = (centres - exposure_tool).norm(dim=2) / (_OCCLUDING_DISTANCE * self._diameter)
        nearness = (tool_distances + 0.01).pow(-4)
        unoccluded_weights = weights / (1 + nearness)

        estimates = torch.cat([centres, widths], dim=2)
        recent, weight = _update_mean(
            torch.cat([state.centre, state.widths], dim=1), state.weight, estimates, weights, _RECENT_RATE
        )
        unoccluded, unoccluded_weight = _update_mean(
            torch.cat([state.unoccluded_centre, state.unoccluded_widths], dim=1),
            state.unoccluded_weight,
            estimates,
            unoccluded_weights,
            _UNOCCLUDED_RATE,
        )

        # Each camera has a mean of its own here, which is why an axis is added for the one sample that it gets.
        offsets = _offsets_to_rays(exposure_tool, base_from_camera[..., :3, 3], points[:, :, TOOL])
        offset_weights = confidence[..., TOOL] / (1 + (tool_speed / _SLOW_TOOL_SPEED).square())
        tool_offsets, tool_weights = _update_mean(
            state.tool_offsets.unflatten(1, (-1, 3)),
            state.tool_weights[..., None],
            offsets[:, :, None],
            offset_weights[..., None],
            _TOOL_OFFSET_RATE,
        )

        no_camera_sees_part = (best_presence <= _MIN_PRESENCE) | ~is_found
        takes_centre = (is_new & is_seen[..., PART])[..., None]
        return FilterState(
            centre=recent[:, :3],
            weight=weight,
            unseen_seconds=(state.unseen_seconds + 1 / self._control_hz) * no_camera_sees_part,
            widths=recent[:, 3:],
            unoccluded_centre=unoccluded[:, :3],
            unoccluded_widths=unoccluded[:, 3:],
            unoccluded_weight=unoccluded_weight,
            has_started=torch.ones_like(state.has_started),
            joints=joints,
            tool=tool,
            points=part_points.flatten(1),
            centres=torch.where(takes_centre, centres, state.centres.unflatten(1, (-1, 3))).flatten(1),
            tool_offsets=tool_offsets.flatten(1),
            tool_weights=tool_weights[..., 0],
        )

    def _widths_in_base(self, widths: Tensor, base_from_camera: Tensor) -> Tensor:
        """Resamples widths (B, C, W) from each camera's directions to the base's, by trigonometric interpolation."""
        camera_yaw = torch.atan2(base_from_camera[..., 1, 0], base_from_camera[..., 0, 0] + 1e-9)
        phases = 2 * (self.angle_differences - camera_yaw[..., None, None])  # Widths repeat every half turn.
        highest_harmonic = WIDTH_DIRECTIONS // 2
        kernel = 1 + (highest_harmonic * phases).cos()
        for harmonic in range(1, highest_harmonic):
            kernel = kernel + 2 * (harmonic * phases).cos()
        return (kernel @ widths[..., None])[..., 0] / WIDTH_DIRECTIONS


def outline_matrix() -> np.ndarray:
    """The linear map (W, 4 W) from widths to x and y of the 2 W corners of a centred polygon that has those widths."""
    angles = np.concatenate([WIDTH_ANGLES, WIDTH_ANGLES + math.pi])
    normals = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    distances = np.tile(np.eye(WIDTH_DIRECTIONS) / 2, (2, 1))
    # A corner is where one side meets the next.
    normal_pairs = np.stack([normals, np.roll(normals, -1, axis=0)], axis=1)
    distance_pairs = np.stack([distances, np.roll(distances, -1, axis=0)], axis=1)
    return np.linalg.solve(normal_pairs, distance_pairs).reshape(-1, WIDTH_DIRECTIONS).T


def _update_mean(mean: Tensor, weight: Tensor, samples: Tensor, weights: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """Adds samples (..., n, D) with weights (..., n) to a mean (..., D) of some weight (..., 1), and returns both.

    The past is forgotten only as new evidence arrives, so the mean lasts for as long as the part is hidden.
    """
    added_weight = weights.sum(dim=-1, keepdim=True)
    weight = weight * (1 - rate * added_weight.clamp(max=1)) + added_weight
    correction = (weights[..., None] * (samples - mean[..., None, :])).sum(dim=-2)
    return mean + correction / weight.clamp(min=1e-12), weight


def _offsets_to_rays(point: Tensor, origins: Tensor, through: Tensor) -> Tensor:
    """The shortest vectors (B, C, 3) from a point (B, 1, 3) to the rays from `origins` `through` other points.

    A camera measures the direction to a keypoint far better than its distance, which this leaves out.
    """
    directions = nn.functional.normalize(through - origins, dim=2)
    distances_along = ((point - origins) * directions).sum(dim=2, keepdim=True)
    return origins + distances_along * directions - point
