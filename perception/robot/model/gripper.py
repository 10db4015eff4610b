"""Finds a two-jaw gripper's fingers in its meshes, and gives each three flat pads.

A finger's convex hull fills the gap that the part should go in, and convex pieces of it are slow and slippery.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import mujoco
import numpy as np

from perception.errors import require
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, rigid, transform
from perception.robot.model.skeleton import lineage, posed

_POSITIONS, _SETTLING_STEPS = 25, 300
_PAD_EDGES = (0.0, 0.2, 0.55, 1.0)  # From the tip, in finger lengths.
_TIP = 0.01  # Metres.
_SNAP = np.cos(np.radians(20))


@dataclass(frozen=True, eq=False)
class Jaws:
    positions: np.ndarray
    """(K,) of the driven joint, from closed to as wide as is useful."""
    gaps: np.ndarray
    """(K,) between the fingertips, metres, rising."""
    qpos: np.ndarray
    """(K, nq) of the whole model, for the joints that follow the driven one."""
    length: float
    """Of the fingers, metres."""

    def position_at(self, gap: float) -> float:
        return float(np.interp(gap, self.gaps, self.positions))

    def along(self, positions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`values` (K,) at other positions (N,)."""
        order = np.argsort(self.positions)
        return np.interp(positions, self.positions[order], values[order])


@dataclass(frozen=True, eq=False)
class Fingers:
    jaws: Jaws
    pads: list[tuple[int, np.ndarray, np.ndarray]]
    """The body, `body_from_pad` and the half size (3,) of each."""
    rests: dict[int, np.ndarray]
    """Points (N, 3) of what lies behind the pads, for each body of a finger."""
    middles: np.ndarray
    """(K, 3) between the fingertips, in the hand's frame."""
    hand_from_tool: np.ndarray
    """(3, 3): z is the way that the fingers point, and x the way that they open."""


def snapped(vector: np.ndarray) -> np.ndarray:
    """A unit vector: the nearest axis, if that is near. People draw parts along axes."""
    unit = vector / np.linalg.norm(vector)
    return np.round(unit) if np.abs(unit).max() > _SNAP else unit


def frame_along(forward: np.ndarray, sideways: np.ndarray) -> np.ndarray:
    """(3, 3) with z `forward`, and x as near `sideways` as may be."""
    forward = snapped(forward)
    sideways = snapped(sideways - forward * (sideways @ forward))
    across = np.cross(forward, sideways)
    across /= np.linalg.norm(across)
    return np.stack([np.cross(across, forward), across, forward], axis=1)


def _settled(model: Any, joint: str) -> tuple[np.ndarray, np.ndarray]:
    """Positions (K,) over the joint's range, and the `qpos` (K, nq) that its couplings and linkages then take."""
    require(model.joint(joint).limited[0], f"The gripper's joint {joint} has no range. Give it one in the file.")
    model.opt.gravity[:], data = 0, mujoco.MjData(model)
    rows: list[np.ndarray] = []
    data.ctrl[:] = model.qpos0[model.jnt_qposadr[model.actuator_trnid[:, 0]]]
    low, high = model.joint(joint).range
    for position in np.linspace(low, high, _POSITIONS):
        data.ctrl[-1] = position
        mujoco.mj_step(model, data, _SETTLING_STEPS * (1 if rows else 4))
        rows.append(data.qpos.copy())
    qpos = np.array(rows)
    return qpos[:, model.joint(joint).qposadr[0]], qpos


def fit_fingers(model: Any, links: dict[int, Mesh], hand: int, joint: str, forward: np.ndarray) -> Fingers:
    """`model` drives `joint` with its last actuator. `forward` (3,) is the way the hand points, in its frame."""
    positions, qpos = _settled(model, joint)
    hand_from_body = np.array([invert(poses[hand]) @ poses for poses in (posed(model, row) for row in qpos)])
    rng, members = np.random.default_rng(0), [body for body in links if hand in lineage(model, body)]
    own = {it: np.vstack([links[it].part.vertices, links[it].part.random_points(3000, rng)]) for it in members}
    clouds: dict[int, np.ndarray] = {}  # Of each group of bodies that move as one, in the frame of its first.
    for body in members:
        first = int(model.body_weldid[body])
        points = transform(invert(hand_from_body[0, first]) @ hand_from_body[0, body], own[body])
        clouds[first] = np.vstack([clouds.get(first, np.zeros((0, 3))), points])
    require(
        len(clouds) > 1, f"No visible finger moves with {joint}. Set workcell.gripper to the joint that drives them."
    )
    depths = {it: np.array([transform(pose, clouds[it]) @ forward for pose in hand_from_body[:, it]]) for it in clouds}
    pair = sorted(sorted(clouds, key=lambda body: -depths[body].max())[:2])

    def track(body: int, point: np.ndarray) -> np.ndarray:
        return hand_from_body[:, body, :3, :3] @ point + hand_from_body[:, body, :3, 3]

    stretched = {it: depths[it][depths[it].max(axis=1).argmax()] for it in pair}
    tips = [track(it, clouds[it][stretched[it] > stretched[it].max() - _TIP].mean(axis=0)) for it in pair]
    apart = np.linalg.norm(tips[1] - tips[0], axis=1)
    require(np.ptp(apart) > _TIP / 2, f"The fingers do not part with {joint}. Set workcell.gripper to their joint.")
    order = np.arange(apart.argmin(), _POSITIONS) if apart[-1] > apart[0] else np.arange(apart.argmin(), -1, -1)
    closed, ajar = order[0], order[len(order) // 4]
    frame = frame_along(forward, tips[1][ajar] - tips[0][ajar])
    everything = np.vstack([transform(hand_from_body[ajar, body], cloud) for body, cloud in clouds.items()]) @ frame
    middle = (tips[0][ajar] + tips[1][ajar]) / 2 @ frame
    behind = everything[np.linalg.norm((everything - middle)[:, :2], axis=1) < apart[ajar] / 8, 2]
    length = float(np.clip(everything[:, 2].max() - behind.max(initial=0), 2 * _TIP, 15 * _TIP))
    pads, faces = [], []
    rests: dict[int, np.ndarray] = {}
    for body, inwards in zip(pair, (1, -1), strict=True):
        turn = hand_from_body[closed, body, :3, :3].T
        axes = frame_along(turn @ frame[:, 2], turn @ frame[:, 0])
        points = clouds[body] @ axes
        back = (points[:, 2].max() - points[:, 2]) / length
        for near, far in pairwise(_PAD_EDGES):
            slab = points[(back >= near) & (back <= far)]
            if len(slab):
                low, high = slab.min(axis=0), slab.max(axis=0)
                centre, half_size = (low + high) / 2, np.maximum((high - low) / 2, 0.001)
                pads.append((body, rigid(axes, axes @ centre), half_size))
                faces += [track(body, axes @ (centre + half_size * (inwards, 0, 1))) @ frame] * (near == 0)
        rests |= {it: np.zeros((0, 3)) for it in members if model.body_weldid[it] == body}
        rests[body] = clouds[body][back > 1]
    gaps, uneven = (faces[1] - faces[0])[order, 0], np.abs(faces[1] - faces[0])[order, 2]
    # A jaw that swings is of no use once its tip has drawn far back.
    useful = np.logical_and.accumulate((np.diff(gaps, prepend=-1) > 0) & (uneven < length / 3))
    middles = (faces[0] + faces[1]) / 2
    middles[:, 2] = np.maximum(faces[0][:, 2], faces[1][:, 2])
    kept = order[useful]
    return Fingers(Jaws(positions[kept], gaps[useful], qpos[kept], length), pads, rests, middles[kept] @ frame.T, frame)
