"""How many cameras and scenes the stage holds, and which frames one step of Replicator draws together.

Each camera has a tile of one mosaic. The stage holds several copies of a scene's prims, too far apart to see each
other, and several cameras may look at one copy. Only the lights are common to all.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from perception.scene.description import Capacity, Scene

MIN_MOSAIC_SIDE = 600
"""Pixels. Below this, DLSS gives wrong edges, and has been seen to hang."""
_MIN_SUPERSAMPLING = 1.5
_MAX_MOSAIC_PIXELS = 3_000_000  # It bounds the card's memory.
_COPY_SPACING = 2.5  # Far planes. A camera and what it could see of another copy are each within half of one.


@dataclass(frozen=True)
class Mosaic:
    """The image of a tiled render product. With one tile, it is that of a plain one."""

    tiles: int
    tile_size: tuple[int, int]
    """The width and the height."""

    @property
    def pixels(self) -> int:
        return math.prod(_grid(self.tiles)) * math.prod(self.tile_size)

    def cut(self, image: np.ndarray, tile: int) -> np.ndarray:
        """One camera's part of a mosaic (H, W, ...)."""
        columns, _ = _grid(self.tiles)
        row, column = divmod(tile, columns)
        width, height = self.tile_size
        return image[row * height : (row + 1) * height, column * width : (column + 1) * width]


def _grid(count: int) -> tuple[int, int]:
    """The columns and the rows in which Replicator arranges that many tiles."""
    columns = math.ceil(math.sqrt(count))
    return columns, math.ceil(count / columns)


def plan_mosaic(width: int, height: int, max_tiles: int) -> Mosaic:
    """The mosaic for frames of a size. Large frames get fewer tiles."""
    tiles_that_fit = int(_MAX_MOSAIC_PIXELS / (_MIN_SUPERSAMPLING**2 * width * height))
    tiles = max(1, min(max_tiles, tiles_that_fit))
    columns, rows = _grid(tiles)
    scale = max(_MIN_SUPERSAMPLING, MIN_MOSAIC_SIDE / min(columns * width, rows * height))
    return Mosaic(tiles, (math.ceil(round(width * scale, 6)), math.ceil(round(height * scale, 6))))


@dataclass(frozen=True)
class SceneBounds:
    """Upper bounds on what one scene holds, and on how far it reaches."""

    capacity: Capacity
    shape_slots: Mapping[str, int]
    """The number of each unit shape: plane, box, cylinder and ellipsoid."""
    views: int
    """How many cameras look at it."""
    near: float
    far: float
    """This and `near` are the cameras' clipping range, in metres."""


@dataclass(frozen=True)
class StageLayout:
    bounds: SceneBounds
    mosaic: Mosaic

    @property
    def copies(self) -> int:
        return math.ceil(self.mosaic.tiles / self.bounds.views)

    def copy_origin(self, copy: int) -> np.ndarray:
        """(3,) metres. The copies lie around the stage's origin, where float32 is most precise."""
        columns, rows = _grid(self.copies)
        row, column = divmod(copy, columns)
        return _COPY_SPACING * self.bounds.far * np.array([column - (columns - 1) / 2, row - (rows - 1) / 2, 0])


def assign_copies(scenes: Sequence[Scene]) -> list[int]:
    """The copy in which each scene of a step is drawn. Consecutive scenes that differ only in the camera share one."""
    copies = [0]
    for previous, scene in pairwise(scenes):
        is_another_view = scene.placed is previous.placed and scene.shapes is previous.shapes
        copies.append(copies[-1] if is_another_view else copies[-1] + 1)
    return copies


def group_into_steps(scenes: Mapping[int, Scene], tiles: int, copies: int) -> list[list[int]]:
    """Divides the keys of `scenes` among steps, in order. The scenes of a step have the very same list of lights."""
    steps: list[list[int]] = []
    open_steps: dict[int, list[int]] = {}
    for key, scene in scenes.items():
        step = open_steps.get(id(scene.lights), [])
        has_room = 0 < len(step) < tiles and assign_copies([scenes[member] for member in [*step, key]])[-1] < copies
        if not has_room:
            step = []
            steps.append(step)
            open_steps[id(scene.lights)] = step
        step.append(key)
    return steps
