"""Parts that are dropped into a bin, and simulated in MuJoCo until they rest. Each collides as its convex hull."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perception.geometry.poses import rigid
from perception.scene.assets import Body
from perception.scene.config import BinRanges

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

_SIMULATED_DIAMETER = 0.1  # Metres. The largest part is scaled to this, so that one time step suits any part.
_MIN_HULL_THICKNESS = 0.02 * _SIMULATED_DIAMETER  # Metres, at that scale.
_TIME_STEP = 0.003  # Seconds.
_SLIDING_FRICTION = 0.5
_DROP_CANDIDATES = 6  # Random positions, of which a part starts at the lowest.

# The simulation runs in rounds. Damping after each keeps falls gentle, and stops round parts from rolling for ever.
_STEPS_PER_ROUND = 10
_MAX_ROUNDS = 100
_VELOCITY_DECAY = 0.8  # A factor on every velocity, after each round.
_REST_THRESHOLD = 0.0005  # At rest, no position (in metres) or quaternion changes by this much in a round.

_WALL_THICKNESS = 0.05  # Diameters of the largest part.
_FLOOR_NORMAL = np.array([0, 0, 1.0])
_WALL_NORMALS = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0.0]])


class Wall(NamedTuple):
    """One side of a bin, as a box."""

    world_from_box: np.ndarray
    """(4, 4)."""
    half_size: np.ndarray
    """(3,) metres."""


@dataclass(frozen=True)
class Pile:
    """Parts at rest in a bin that stands on the ground at the origin."""

    parts: list[tuple[int, np.ndarray]]
    """Each instance's index into the bodies, and its `world_from_part` (4, 4). The highest comes first."""
    walls: list[Wall]
    radius: float
    """Metres from the origin to the bin's outer corners, along the ground."""


def drop_pile(
    bodies: Sequence[Body], count: int, ranges: BinRanges, rng: np.random.Generator, clutter: Sequence[Body] = ()
) -> Pile:
    """Drops `count` instances, each of a body chosen at random, into a bin of random size.

    One of each of the `clutter` goes in too. Their indices follow those of the bodies.
    """
    body_indices = rng.integers(len(bodies), size=count).tolist()
    body_indices += range(len(bodies), len(bodies) + len(clutter))
    bodies = [*bodies, *clutter]
    largest_diameter = max(body.mesh.part.diameter for body in bodies)
    scale = _SIMULATED_DIAMETER / largest_diameter
    half_floor = rng.uniform(*ranges.width, 2) * largest_diameter / 2

    hulls = {index: _hull_points(bodies[index], scale) for index in sorted(set(body_indices))}
    model = _build_model(hulls, body_indices, half_floor * scale, rng)
    data = _simulate_until_rest(model)
    centres = data.xpos[1:] / scale  # MuJoCo's body 0 is the world.
    rotations = data.xmat[1:].reshape(-1, 3, 3)

    parts = []
    for instance in np.argsort(-centres[:, 2]):
        body_index = body_indices[instance]
        origin = centres[instance] - rotations[instance] @ bodies[body_index].mesh.part.centre
        parts.append((body_index, rigid(rotations[instance], origin)))

    # The walls are no lower than the pile, whose top would otherwise lean on nothing.
    height = max(rng.uniform(*ranges.depth) * largest_diameter, centres[:, 2].max())
    thickness = _WALL_THICKNESS * largest_diameter
    outer_half_size = np.append(half_floor + thickness, height / 2)
    radius = float(np.hypot(outer_half_size[0], outer_half_size[1]))
    return Pile(parts, _walls(outer_half_size, thickness), radius)


def _walls(outer_half_size: np.ndarray, thickness: float) -> list[Wall]:
    bin_centre = np.array([0, 0, outer_half_size[2]])
    walls = []
    for normal in _WALL_NORMALS:
        centre = normal * (outer_half_size - thickness / 2) + bin_centre
        half_size = np.where(normal, thickness / 2, outer_half_size)
        walls.append(Wall(rigid(translation=centre), half_size))
    return walls


def _hull_points(body: Body, scale: float) -> np.ndarray:
    """The points (N, 3) whose convex hull a part collides as, relative to its centre and at the simulation's scale."""
    points = (body.hull_vertices - body.mesh.part.centre) * scale
    thinnest_axis = np.linalg.svd(points - points.mean(axis=0)).Vh[2]
    if np.ptp(points @ thinnest_axis) > _MIN_HULL_THICKNESS:
        return points
    # A sheet would have no mass, so it is thickened.
    offset = thinnest_axis * _MIN_HULL_THICKNESS / 2
    return np.vstack([points - offset, points + offset])


def _drop_positions(radii: np.ndarray, half_floor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Low starting positions (N, 3) in the bin, at which spheres of these `radii` (N,) do not overlap."""
    positions = np.zeros((len(radii), 3))
    for index, radius in enumerate(radii):
        candidates = rng.uniform(-1, 1, (_DROP_CANDIDATES, 2)) * np.maximum(half_floor - radius, 0)
        earlier = positions[:index]

        # At each candidate, the height at which the sphere would touch each earlier one: (candidates, earlier).
        squared_horizontal_gaps = np.square(candidates[:, None] - earlier[:, :2]).sum(axis=-1)
        squared_vertical_gaps = (radii[:index] + radius) ** 2 - squared_horizontal_gaps
        contact_heights = np.where(squared_vertical_gaps > 0, earlier[:, 2] + np.sqrt(squared_vertical_gaps.clip(0)), 0)
        heights = contact_heights.max(axis=1, initial=radius)

        lowest = heights.argmin()
        positions[index, :2] = candidates[lowest]
        positions[index, 2] = heights[lowest]
    return positions


def _build_model(
    hulls: dict[int, np.ndarray], body_indices: list[int], half_floor: np.ndarray, rng: np.random.Generator
) -> "MjModel":
    """The bin, with one free body in a random orientation for each of `body_indices`, which are keys of `hulls`."""
    import mujoco

    spec = mujoco.MjSpec()
    spec.option.timestep = _TIME_STEP
    spec.default.geom.solref = [2 * _TIME_STEP, 1]
    spec.default.geom.friction[0] = _SLIDING_FRICTION

    # The floor and the walls are infinite planes, so that nothing can bounce out.
    for normal in (_FLOOR_NORMAL, *_WALL_NORMALS):
        position = -normal * np.append(half_floor, 0)
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], zaxis=normal, pos=position)

    for body_index, points in hulls.items():
        mesh = spec.add_mesh(name=str(body_index))
        mesh.uservert = points.ravel()

    radii = np.array([np.linalg.norm(hulls[body_index], axis=1).max() for body_index in body_indices])
    positions = _drop_positions(radii, half_floor, rng)
    for body_index, position in zip(body_indices, positions, strict=True):
        body = spec.worldbody.add_body(pos=position, quat=rng.normal(size=4))
        body.add_freejoint()
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=str(body_index))
    return spec.compile()


def _simulate_until_rest(model: "MjModel") -> "MjData":
    import mujoco

    data = mujoco.MjData(model)
    for _ in range(_MAX_ROUNDS):
        previous_qpos = data.qpos.copy()
        mujoco.mj_step(model, data, _STEPS_PER_ROUND)
        data.qvel *= _VELOCITY_DECAY
        if np.abs(data.qpos - previous_qpos).max() < _REST_THRESHOLD:
            break
    mujoco.mj_kinematics(model, data)
    return data
