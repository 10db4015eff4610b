"""Identifies the two fingers of a gripper in its visual meshes, and fits three box-shaped collision pads to each.

The usual collision shapes do not work here. A finger's convex hull fills the gap that the part should go in, and a
convex decomposition of it is slow and slippery.

In array shapes, K is the number of sampled positions of the gripper's joint. The hand is the body of the last arm
joint. In the tool's frame, z is the direction in which the fingers point, and x is the direction in which they open.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import mujoco
import numpy as np

from perception.errors import require
from perception.formats.model_metadata import StoredJaws
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, rigid, transform
from perception.robot.model.skeleton import bodies_to, body_poses

_NUM_POSITIONS = 25  # Sampled over the range of the gripper's joint.
_STEPS_PER_POSITION = 300  # Physics steps in which the linkage comes to rest at the next position.
_STEPS_TO_FIRST_POSITION = 1200  # The joint may have to cross its whole range to get there.
_SURFACE_SAMPLES = 3000  # For each body.
_PAD_EDGES = (0.0, 0.2, 0.55, 1.0)  # Distances from the fingertip, in finger lengths.
_MIN_PAD_HALF_SIZE = 0.001  # Metres.
_TIP_LENGTH = 0.01  # Metres of a finger's end that count as its tip.
_MIN_TIP_TRAVEL = 0.005  # Metres by which the distance between the tips must vary.
_MIN_FINGER_LENGTH = 0.02  # Metres.
_MAX_FINGER_LENGTH = 0.15  # Metres.
_SNAP_COSINE = np.cos(np.radians(20))


@dataclass(frozen=True, eq=False)
class Jaws:
    """A look-up table of a gripper's kinematics, from closed to as wide as is useful."""

    positions: np.ndarray
    """(K,) of the driven joint, in radians or metres. They may rise or fall."""
    gaps: np.ndarray
    """(K,) between the fingertips, in metres. They rise."""
    qpos: np.ndarray
    """(K, nq) of the whole model, which gives the joints that follow the driven one."""
    length: float
    """Of the fingers, in metres."""

    @classmethod
    def from_stored(cls, values: StoredJaws) -> Self:
        return cls(np.array(values["positions"]), np.array(values["gaps"]), np.array(values["qpos"]), values["length"])

    def to_stored(self) -> StoredJaws:
        return {
            "positions": self.positions.tolist(),
            "gaps": self.gaps.tolist(),
            "qpos": self.qpos.tolist(),
            "length": self.length,
        }

    @property
    def closing_direction(self) -> float:
        """1 if the jaws close as the joint's position rises, and -1 if they close as it falls."""
        return np.sign(self.positions[0] - self.positions[-1])

    def position_at(self, gap: float) -> float:
        """The joint position at which the fingertips are `gap` metres apart."""
        return float(np.interp(gap, self.gaps, self.positions))

    def gap_at(self, positions: np.ndarray) -> np.ndarray:
        """The metres (N,) between the fingertips at the joint's `positions` (N,)."""
        return self._interpolate(positions, self.gaps)

    def qpos_at(self, positions: np.ndarray) -> np.ndarray:
        """The model's `qpos` (N, nq) at the joint's `positions` (N,)."""
        return np.stack([self._interpolate(positions, column) for column in self.qpos.T], axis=1)

    def _interpolate(self, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
        order = np.argsort(self.positions)
        return np.interp(positions, self.positions[order], values[order])


class Pad(NamedTuple):
    """A collision box on a finger."""

    body: int
    body_from_pad: np.ndarray
    """(4, 4)"""
    half_size: np.ndarray
    """(3,) in metres."""


@dataclass(frozen=True, eq=False)
class Fingers:
    """The result of `fit_fingers`."""

    jaws: Jaws
    pads: list[Pad]
    points_behind_pads: dict[int, np.ndarray]
    """For each body of a finger, the points (N, 3) in its frame that still need a collision shape. N may be 0."""
    midpoints: np.ndarray
    """(K, 3) halfway between the fingertips, in the hand's frame, for each row of `jaws`."""
    tool_axes: np.ndarray
    """(3, 3) the rotation of `hand_from_tool`."""


@dataclass(frozen=True, eq=False)
class _RigidGroup:
    """Bodies of the hand that have no joint between them, and so move as one."""

    body: int
    """The id of the first of them, whose frame is the group's."""
    points: np.ndarray
    """(N, 3) on their surfaces, in the group's frame."""
    hand_from_group: np.ndarray
    """(K, 4, 4)"""

    def trajectory(self, point: np.ndarray) -> np.ndarray:
        """The path (K, 3) in the hand's frame of a `point` (3,) in the group's frame."""
        return self.hand_from_group[:, :3, :3] @ point + self.hand_from_group[:, :3, 3]

    def depths(self, forward: np.ndarray) -> np.ndarray:
        """How far (K, N) each point is along the direction `forward` (3,) of the hand's frame."""
        return np.array([transform(pose, self.points) @ forward for pose in self.hand_from_group])


class _FittedFinger(NamedTuple):
    pads: list[Pad]
    points_behind_pads: np.ndarray
    """(N, 3) in the finger's frame."""
    tip_edge: np.ndarray
    """(K, 3) the path of the tip's inner edge, from the hand's origin along the tool's axes."""


def snap_to_axis(vector: np.ndarray) -> np.ndarray:
    """Normalizes `vector` (3,), and rounds it to an axis within 20 degrees, since people draw parts along axes."""
    unit = vector / np.linalg.norm(vector)
    if np.abs(unit).max() > _SNAP_COSINE:
        return np.round(unit)
    return unit


def axes_along(forward: np.ndarray, sideways: np.ndarray) -> np.ndarray:
    """A rotation (3, 3) whose z axis is along `forward` (3,), and whose x axis is as near `sideways` as it can be."""
    z_axis = snap_to_axis(forward)
    rough_x_axis = snap_to_axis(sideways - z_axis * (sideways @ z_axis))
    y_axis = np.cross(z_axis, rough_x_axis)
    y_axis /= np.linalg.norm(y_axis)
    x_axis = np.cross(y_axis, z_axis)
    return np.stack([x_axis, y_axis, z_axis], axis=1)


def fit_fingers(model: mujoco.MjModel, links: dict[int, Mesh], hand: int, joint: str, forward: np.ndarray) -> Fingers:
    """Opens and closes the gripper in simulation, and measures its fingers.

    Args:
        model: The robot, whose last actuator drives `joint`. Its gravity is switched off here, so pass a spare copy.
        links: The visual mesh of each body, by the body's id.
        hand: The id of the hand's body.
        joint: The name of the gripper's joint.
        forward: (3,) the direction in which the hand points, in its own frame.
    """
    qpos = _sweep_joint(model, joint)
    positions = qpos[:, model.joint(joint).qposadr[0]]
    hand_links = {body: mesh for body, mesh in links.items() if hand in bodies_to(model, body)}
    groups = _rigid_groups(model, hand_links, hand, qpos)
    require(
        len(groups) > 1, f"No visible finger moves with {joint}. Set workcell.gripper to the joint that drives them."
    )

    fingers = _two_fingers(groups, forward)
    tips = [_tip_trajectory(finger, forward) for finger in fingers]
    tip_distances = np.linalg.norm(tips[1] - tips[0], axis=1)
    require(
        np.ptp(tip_distances) > _MIN_TIP_TRAVEL,
        f"The fingers do not part with {joint}. Set workcell.gripper to their joint.",
    )

    opening_order = _closed_to_open(tip_distances)
    closed = opening_order[0]
    ajar = opening_order[len(opening_order) // 4]
    tool_axes = axes_along(forward, tips[1][ajar] - tips[0][ajar])
    hand_points = np.vstack([transform(group.hand_from_group[ajar], group.points) for group in groups])
    tip_midpoint = (tips[0][ajar] + tips[1][ajar]) / 2
    length = _finger_length(hand_points @ tool_axes, tip_midpoint @ tool_axes, tip_distances[ajar])

    first = _fit_pads(fingers[0], tool_axes, closed, length, inward_sign=1)
    second = _fit_pads(fingers[1], tool_axes, closed, length, inward_sign=-1)
    points_behind_pads = {}
    for finger, fitted in zip(fingers, (first, second), strict=True):
        # The finger's first body takes the points of all the bodies that are welded to it.
        for body in hand_links:
            if model.body_weldid[body] == finger.body:
                points_behind_pads[body] = np.zeros((0, 3))
        points_behind_pads[finger.body] = fitted.points_behind_pads

    between_edges = second.tip_edge - first.tip_edge
    useful = _useful_rows(between_edges, opening_order, length)
    midpoints = (first.tip_edge + second.tip_edge) / 2
    midpoints[:, 2] = np.maximum(first.tip_edge[:, 2], second.tip_edge[:, 2])
    return Fingers(
        jaws=Jaws(positions[useful], between_edges[useful, 0], qpos[useful], length),
        pads=first.pads + second.pads,
        points_behind_pads=points_behind_pads,
        midpoints=midpoints[useful] @ tool_axes.T,
        tool_axes=tool_axes,
    )


def _sweep_joint(model: mujoco.MjModel, joint: str) -> np.ndarray:
    """Drives `joint` across its range, and returns the `qpos` (K, nq) at which couplings and linkages come to rest."""
    require(model.joint(joint).limited[0], f"The gripper's joint {joint} has no range. Give it one in the file.")
    model.opt.gravity[:] = 0
    data = mujoco.MjData(model)
    driven_joints = model.actuator_trnid[:, 0]
    data.ctrl[:] = model.qpos0[model.jnt_qposadr[driven_joints]]
    low, high = model.joint(joint).range
    rows = []
    for index, position in enumerate(np.linspace(low, high, _NUM_POSITIONS)):
        data.ctrl[-1] = position
        mujoco.mj_step(model, data, _STEPS_TO_FIRST_POSITION if index == 0 else _STEPS_PER_POSITION)
        rows.append(data.qpos.copy())
    return np.array(rows)


def _rigid_groups(model: mujoco.MjModel, hand_links: dict[int, Mesh], hand: int, qpos: np.ndarray) -> list[_RigidGroup]:
    """Samples the surfaces of `hand_links`, and merges the bodies that are welded together."""
    base_from_body = [body_poses(model, row) for row in qpos]
    hand_from_body = np.array([invert(poses[hand]) @ poses for poses in base_from_body])  # (K, nbody, 4, 4)
    rng = np.random.default_rng(0)
    points_by_group: dict[int, np.ndarray] = {}
    for body, mesh in hand_links.items():
        surface_points = np.vstack([mesh.part.vertices, mesh.part.random_points(_SURFACE_SAMPLES, rng)])
        first_body = int(model.body_weldid[body])
        group_from_body = invert(hand_from_body[0, first_body]) @ hand_from_body[0, body]
        earlier_points = points_by_group.get(first_body, np.zeros((0, 3)))
        points_by_group[first_body] = np.vstack([earlier_points, transform(group_from_body, surface_points)])
    return [_RigidGroup(body, points, hand_from_body[:, body]) for body, points in points_by_group.items()]


def _two_fingers(groups: list[_RigidGroup], forward: np.ndarray) -> list[_RigidGroup]:
    """The two groups that reach furthest forward, in the order of their bodies. One may be the hand itself."""
    furthest_first = sorted(groups, key=lambda group: -group.depths(forward).max())
    return sorted(furthest_first[:2], key=lambda group: group.body)


def _tip_trajectory(finger: _RigidGroup, forward: np.ndarray) -> np.ndarray:
    """The path (K, 3) of a finger's tip in the hand's frame. The tip is what leads when the finger reaches furthest."""
    depths = finger.depths(forward)
    extended_depths = depths[depths.max(axis=1).argmax()]
    is_tip = extended_depths > extended_depths.max() - _TIP_LENGTH
    return finger.trajectory(finger.points[is_tip].mean(axis=0))


def _closed_to_open(tip_distances: np.ndarray) -> np.ndarray:
    """The indices of the sampled positions, from where the tips are nearest to the open end of the joint's range."""
    closed = tip_distances.argmin()
    if tip_distances[-1] > tip_distances[0]:
        return np.arange(closed, len(tip_distances))
    return np.arange(closed, -1, -1)


def _finger_length(hand_points: np.ndarray, tip_midpoint: np.ndarray, tip_distance: float) -> float:
    """Metres from the fingertips back to the palm. The points (N, 3) and (3,) are along the tool's axes.

    The palm is the foremost point in a narrow cylinder that runs back from the middle of the slightly open jaws.
    """
    distances_from_axis = np.linalg.norm((hand_points - tip_midpoint)[:, :2], axis=1)
    palm_depth = hand_points[distances_from_axis < tip_distance / 8, 2].max(initial=0)
    tip_depth = hand_points[:, 2].max()
    return float(np.clip(tip_depth - palm_depth, _MIN_FINGER_LENGTH, _MAX_FINGER_LENGTH))


def _fit_pads(
    finger: _RigidGroup, tool_axes: np.ndarray, closed: int, length: float, inward_sign: int
) -> _FittedFinger:
    """Cuts a finger into slices along its `length`, and takes the bounding box of each as a pad.

    The boxes line up with the tool's axes at the sampled position `closed`. `inward_sign` is the direction along the
    tool's x axis in which the other finger lies.
    """
    finger_from_hand = finger.hand_from_group[closed, :3, :3].T
    pad_axes = axes_along(finger_from_hand @ tool_axes[:, 2], finger_from_hand @ tool_axes[:, 0])
    points = finger.points @ pad_axes
    distances_from_tip = (points[:, 2].max() - points[:, 2]) / length

    pads = []
    centres = []
    for near, far in pairwise(_PAD_EDGES):
        slice_points = points[(distances_from_tip >= near) & (distances_from_tip <= far)]
        if len(slice_points) == 0:
            continue
        low = slice_points.min(axis=0)
        high = slice_points.max(axis=0)
        centre = (low + high) / 2
        half_size = np.maximum((high - low) / 2, _MIN_PAD_HALF_SIZE)
        pads.append(Pad(finger.body, rigid(pad_axes, pad_axes @ centre), half_size))
        centres.append(centre)

    # The first slice holds the foremost point, so it is never empty.
    inner_edge = centres[0] + pads[0].half_size * (inward_sign, 0, 1)
    tip_edge = finger.trajectory(pad_axes @ inner_edge) @ tool_axes
    return _FittedFinger(pads, finger.points[distances_from_tip > 1], tip_edge)


def _useful_rows(between_edges: np.ndarray, opening_order: np.ndarray, length: float) -> np.ndarray:
    """The start of `opening_order`, for as long as the jaws keep widening and can still grasp.

    `between_edges` (K, 3) leads from one fingertip's inner edge to the other's, along the tool's axes.
    """
    gaps = between_edges[opening_order, 0]
    is_widening = np.diff(gaps, prepend=-1) > 0
    # A jaw that swings is of no use once its tip has drawn far back.
    tips_are_level = np.abs(between_edges[opening_order, 2]) < length / 3
    return opening_order[np.logical_and.accumulate(is_widening & tips_are_level)]
