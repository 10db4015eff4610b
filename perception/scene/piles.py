"""Parts dropped into a bin, and left to settle by MuJoCo's physics. Each collides as its convex hull."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from perception.geometry.poses import rigid
from perception.scene.assets import Body
from perception.scene.config import BinRanges

_SIMULATED_DIAMETER = 0.1  # Metres. Every pile is scaled to this, so that one time step suits any part.
_TIME_STEP, _STEPS_BETWEEN_BRAKES, _MAX_BRAKES = 0.003, 10, 100
_BRAKE = 0.8  # On every speed. It keeps falls gentle, and stops round parts from rolling for ever.
_AT_REST = 0.0005  # The most that a position, in metres, or a quaternion changes between two brakes.
_WALL_THICKNESS = 0.05
_SIDES = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0.0]])


@dataclass(frozen=True)
class Pile:
    """In a bin that stands on the ground at the origin."""

    parts: list[tuple[int, np.ndarray]]
    """Which part, and its `world_from_part`; the highest first."""
    walls: list[tuple[np.ndarray, np.ndarray]]
    """`world_from_box` and the half size (3,) of each."""
    radius: float


def _hull_points(body: Body, scale: float) -> np.ndarray:
    points = (body.outline - body.mesh.part.centre) * scale
    normal = np.linalg.svd(points - points.mean(axis=0))[2][2]
    thickness = 0.02 * _SIMULATED_DIAMETER
    if np.ptp(points @ normal) > thickness:
        return points
    return np.vstack([points + side * normal * thickness / 2 for side in (-1, 1)])  # A sheet has no mass.


def _drop_points(radii: np.ndarray, half_floor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N, 3) low places in which balls of these radii do not touch."""
    places = np.zeros((len(radii), 3))
    for index, radius in enumerate(radii):
        spots = rng.uniform(-1, 1, (6, 2)) * np.maximum(half_floor - radius, 0)
        slack = (radii[:index] + radius) ** 2 - np.square(spots[:, None] - places[:index, :2]).sum(axis=-1)
        heights = np.where(slack > 0, places[:index, 2] + np.sqrt(slack.clip(0)), 0).max(axis=1, initial=radius)
        places[index] = *spots[heights.argmin()], heights.min()
    return places


def _model(hulls: dict[int, np.ndarray], kinds: list[int], half_floor: np.ndarray, rng: np.random.Generator) -> Any:
    import mujoco

    spec, shapes = mujoco.MjSpec(), mujoco.mjtGeom
    spec.option.timestep, spec.default.geom.solref = _TIME_STEP, [2 * _TIME_STEP, 1]
    spec.default.geom.friction[0] = 0.5
    for normal in (np.array([0, 0, 1.0]), *_SIDES):  # Planes, so that nothing can bounce out.
        spec.worldbody.add_geom(
            type=shapes.mjGEOM_PLANE, size=[0, 0, 1], zaxis=normal, pos=-normal * np.append(half_floor, 0)
        )
    for kind, points in hulls.items():
        spec.add_mesh(name=str(kind)).uservert = points.ravel()
    radii = np.array([np.linalg.norm(hulls[kind], axis=1).max() for kind in kinds])
    for kind, place in zip(kinds, _drop_points(radii, half_floor, rng), strict=True):
        body = spec.worldbody.add_body(pos=place, quat=rng.normal(size=4))
        body.add_freejoint()
        body.add_geom(type=shapes.mjGEOM_MESH, meshname=str(kind))
    return spec.compile()


def _settled(model: Any) -> Any:
    import mujoco

    data = mujoco.MjData(model)
    for _ in range(_MAX_BRAKES):
        before = data.qpos.copy()
        mujoco.mj_step(model, data, _STEPS_BETWEEN_BRAKES)
        data.qvel *= _BRAKE
        if np.abs(data.qpos - before).max() < _AT_REST:
            break
    mujoco.mj_kinematics(model, data)
    return data


def drop_pile(bodies: Sequence[Body], count: int, ranges: BinRanges, rng: np.random.Generator) -> Pile:
    largest = max(body.mesh.part.diameter for body in bodies)
    scale, kinds = _SIMULATED_DIAMETER / largest, rng.integers(len(bodies), size=count).tolist()
    half_floor = rng.uniform(*ranges.width, 2) * largest / 2
    hulls = {kind: _hull_points(bodies[kind], scale) for kind in sorted(set(kinds))}
    data = _settled(_model(hulls, kinds, half_floor * scale, rng))
    centres, rotations = data.xpos[1:] / scale, data.xmat[1:].reshape(-1, 3, 3)
    parts = [
        (kinds[at], rigid(rotations[at], centres[at] - rotations[at] @ bodies[kinds[at]].mesh.part.centre))
        for at in np.argsort(-centres[:, 2])
    ]
    # No lower than the pile, whose top would otherwise lean on nothing.
    height, thickness = max(rng.uniform(*ranges.depth) * largest, centres[:, 2].max()), _WALL_THICKNESS * largest
    outer = np.append(half_floor + thickness, height / 2)
    walls = [
        (rigid(translation=side * (outer - thickness / 2) + (0, 0, height / 2)), np.where(side, thickness / 2, outer))
        for side in _SIDES
    ]
    return Pile(parts, walls, float(np.hypot(*outer[:2])))
