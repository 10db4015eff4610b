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
from perception.scene.piles import Pile, drop_pile

_TRIES = 20


@dataclass(frozen=True)
class Layout:
    parts: list[tuple[int, np.ndarray]]
    """Which part, and its `world_from_part`. The camera frames the first."""
    walls: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """`world_from_box` and the half size (3,) of each side of the bin."""
    bin: Sphere | None = None

    def spheres(self, assets: Assets) -> list[Sphere]:
        parts = ((assets.bodies[kind].mesh.part, pose) for kind, pose in self.parts)
        return [(transform(pose, part.centre), part.diameter / 2) for part, pose in parts]


def lying_pose(body: Body, ranges: PartRanges, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`world_from_part` of a part touching the ground, its centre above `position` (2,)."""
    pick = rng.uniform(0, ranges.upright + ranges.resting + ranges.any)
    if pick < ranges.upright:
        rotation = body.mesh.upright
    elif pick < ranges.upright + ranges.resting:
        rotation = rng.choice(body.resting_rotations, p=body.resting_chances)
    else:
        rotation = random_rotation(rng)
    tilt = rotation_from_vector(direction(rng.uniform(0, 2 * np.pi), 0) * np.radians(rng.uniform(*ranges.tilt_deg)))
    rotation = tilt @ rotation_about_z(rng.uniform(0, 2 * np.pi)) @ rotation
    sideways = position - (rotation @ body.mesh.part.centre)[:2]
    return rigid(rotation, np.append(sideways, -(body.outline @ rotation[2]).min()))


class Arranger:
    def __init__(self, config: SceneConfig, assets: Assets) -> None:
        self._config, self._bodies = config, assets.bodies
        self._last_pile: tuple[list[int], Pile] | None = None

    def arrange(self, pile_seed: list[int], rng: np.random.Generator) -> Layout:
        """A pile depends on `pile_seed` alone, so that several scenes can share one."""
        share = self._config.bin.prob
        if not share or rng.random() >= share:
            return self._scattered(rng)
        pile = self._pile(pile_seed)
        parts = list(pile.parts)
        parts.insert(0, parts.pop(int(len(parts) * rng.random() ** 2)))  # The buried ones are seldom worth a view.
        return Layout(parts, pile.walls, (np.zeros(3), pile.radius))

    def _count(self, rng: np.random.Generator) -> int:
        return int(rng.integers(*self._config.part.instances, endpoint=True))

    def _pile(self, seed: list[int]) -> Pile:
        if self._last_pile is None or self._last_pile[0] != seed:
            rng = np.random.default_rng(seed)
            self._last_pile = seed, drop_pile(self._bodies, self._count(rng), self._config.bin, rng)
        return self._last_pile[1]

    def _scattered(self, rng: np.random.Generator) -> Layout:
        """Each lies near one that is there already, and touches none."""
        parts: list[tuple[int, np.ndarray]] = []
        places, radii = np.zeros((0, 2)), np.zeros(0)
        for kind in [int(rng.integers(len(self._bodies))) for _ in range(self._count(rng))]:
            radius = self._bodies[kind].mesh.part.diameter / 2
            place = self._free_place(places, radii + radius, rng) if parts else np.zeros(2)
            if place is not None:
                parts.append((kind, lying_pose(self._bodies[kind], self._config.part, place, rng)))
                places, radii = np.vstack([places, place]), np.append(radii, radius)
        return Layout(parts)

    def _free_place(self, taken: np.ndarray, gaps: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """(2,) at least `gaps` (N,) from the places `taken` (N, 2)."""
        for _ in range(_TRIES):
            beside, away = rng.integers(len(taken)), direction(rng.uniform(0, 2 * np.pi), 0)[:2]
            place = taken[beside] + away * gaps[beside] * rng.uniform(*self._config.part.spacing)
            if (np.linalg.norm(taken - place, axis=1) > 0.999 * gaps).all():
                return place
        return None
