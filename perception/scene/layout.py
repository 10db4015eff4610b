"""Where the parts of a scene lie: scattered on the ground, or piled in a bin."""

from dataclasses import dataclass, field

import numpy as np

from perception.geometry.poses import (
    direction,
    random_rotation,
    rigid,
    rotation_about_z,
    rotation_from_vector,
    transform,
)
from perception.scene.assets import Assets, Body
from perception.scene.config import PartRanges, SceneConfig
from perception.scene.description import Sphere
from perception.scene.piles import Pile, Wall, drop_pile

_PLACEMENT_TRIES = 20  # After this many overlapping positions, a scattered part is left out.
_MAX_PILE_CLUTTER_SIZE = 3  # Diameters of the largest part.
_GAP_TOLERANCE = 0.999  # Lets bounding spheres touch in spite of rounding.


@dataclass(frozen=True)
class Layout:
    """The poses of a scene's parts, and their bin if they are in one."""

    parts: list[tuple[int, np.ndarray]]
    """Each instance's index into `Assets.bodies`, and its `world_from_part`. The camera is aimed at the first."""
    walls: list[Wall] = field(default_factory=list)
    bin: Sphere | None = None
    """Covers the bin's footprint, so that clutter can be kept out of it."""
    clutter: list[tuple[int, np.ndarray]] = field(default_factory=list)
    """The user's clutter in the bin: each one's index into `Assets.meshes`, and its `world_from_mesh`."""

    def spheres(self, assets: Assets) -> list[Sphere]:
        """Each instance's bounding sphere."""
        spheres = []
        for body_index, world_from_part in self.parts:
            part = assets.bodies[body_index].mesh.part
            spheres.append(Sphere(transform(world_from_part, part.centre), part.diameter / 2))
        return spheres


def lying_pose(body: Body, ranges: PartRanges, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Samples `world_from_part` (4, 4) for a part that touches the ground, with its centre above `position` (2,)."""
    orientation = _sample_orientation(body, ranges, rng)
    tilt_axis = direction(rng.uniform(0, 2 * np.pi), 0)
    tilt_angle = np.radians(rng.uniform(*ranges.tilt_deg))
    yaw = rng.uniform(0, 2 * np.pi)
    rotation = rotation_from_vector(tilt_axis * tilt_angle) @ rotation_about_z(yaw) @ orientation

    origin_xy = position - (rotation @ body.mesh.part.centre)[:2]
    lowest_z = (body.hull_vertices @ rotation[2]).min()
    return rigid(rotation, np.append(origin_xy, -lowest_z))


def _sample_orientation(body: Body, ranges: PartRanges, rng: np.random.Generator) -> np.ndarray:
    """A rotation (3, 3) that is upright, stable or uniformly random, by the weights in `ranges`."""
    choice = rng.uniform(0, ranges.upright + ranges.resting + ranges.any)
    if choice < ranges.upright:
        return body.mesh.upright
    if choice < ranges.upright + ranges.resting:
        return rng.choice(body.resting_rotations, p=body.resting_probs)
    return random_rotation(rng)


class LayoutSampler:
    """Samples layouts. It keeps the last pile, which consecutive scenes share."""

    def __init__(self, config: SceneConfig, assets: Assets) -> None:
        self._config = config
        self._assets = assets
        self._bodies = assets.bodies
        self._last_pile: Pile | None = None
        self._last_pile_seed: list[int] | None = None
        self._clutter_in_pile: list[int] = []
        """Indices into `Assets.meshes`."""

    def sample(self, pile_seed: list[int], rng: np.random.Generator) -> Layout:
        """A pile depends on `pile_seed` alone, so that several scenes can share one."""
        bin_prob = self._config.bin.prob
        if bin_prob > 0 and rng.random() < bin_prob:
            return self._piled_layout(pile_seed, rng)
        return self._scattered_layout(rng)

    def _sample_instance_count(self, rng: np.random.Generator) -> int:
        return int(rng.integers(*self._config.part.instances, endpoint=True))

    def _piled_layout(self, pile_seed: list[int], rng: np.random.Generator) -> Layout:
        pile = self._pile(pile_seed)
        part_count = len(self._bodies)
        parts = [(index, pose) for index, pose in pile.parts if index < part_count]
        clutter = [
            (self._clutter_in_pile[index - part_count], pose) for index, pose in pile.parts if index >= part_count
        ]
        # Squaring favours the highest parts, since the buried ones are seldom worth a view.
        target_index = int(len(parts) * rng.random() ** 2)
        target = parts.pop(target_index)
        return Layout([target, *parts], pile.walls, Sphere(np.zeros(3), pile.radius), clutter)

    def _pile(self, seed: list[int]) -> Pile:
        if self._last_pile is None or self._last_pile_seed != seed:
            rng = np.random.default_rng(seed)
            count = self._sample_instance_count(rng)
            chosen = self._sample_pile_clutter(rng)
            self._clutter_in_pile = [self._assets.clutter_indices[index] for index in chosen]
            clutter = [self._assets.clutter[index] for index in chosen]
            self._last_pile = drop_pile(self._bodies, count, self._config.bin, rng, clutter)
            self._last_pile_seed = seed
        return self._last_pile

    def _sample_pile_clutter(self, rng: np.random.Generator) -> list[int]:
        """Indices into `Assets.clutter`, of meshes that are small enough to lie among the parts."""
        max_diameter = _MAX_PILE_CLUTTER_SIZE * max(body.mesh.part.diameter for body in self._bodies)
        fitting = [index for index, mesh in enumerate(self._assets.clutter_meshes) if mesh.part.diameter < max_diameter]
        if not fitting:
            return []
        count = int(rng.integers(*self._config.clutter.meshes, endpoint=True))
        return rng.permutation(fitting)[:count].tolist()

    def _scattered_layout(self, rng: np.random.Generator) -> Layout:
        """The first part lies at the origin. Each further one lies near an earlier one, and touches none."""
        count = self._sample_instance_count(rng)
        body_indices = [int(rng.integers(len(self._bodies))) for _ in range(count)]
        parts: list[tuple[int, np.ndarray]] = []
        positions = np.zeros((0, 2))
        radii = np.zeros(0)
        for body_index in body_indices:
            body = self._bodies[body_index]
            radius = body.mesh.part.diameter / 2
            position = self._free_position(positions, radii + radius, rng) if parts else np.zeros(2)
            if position is None:
                continue
            parts.append((body_index, lying_pose(body, self._config.part, position, rng)))
            positions = np.vstack([positions, position])
            radii = np.append(radii, radius)
        return Layout(parts)

    def _free_position(self, taken: np.ndarray, min_gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """A position (2,) that is at least `min_gaps` (N,) from the positions `taken` (N, 2), if one is found."""
        for _ in range(_PLACEMENT_TRIES):
            neighbour = rng.integers(len(taken))
            heading = direction(rng.uniform(0, 2 * np.pi), 0)[:2]
            spacing = rng.uniform(*self._config.part.spacing)
            position = taken[neighbour] + heading * min_gaps[neighbour] * spacing
            gaps = np.linalg.norm(taken - position, axis=1)
            if (gaps > _GAP_TOLERANCE * min_gaps).all():
                return position
        return None
