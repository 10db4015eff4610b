"""What a task is told of the workcell before training, and the objects that it may add to it.

Lengths are in metres, in the robot's base frame, whose z axis is up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from perception.errors import require

if TYPE_CHECKING:
    from perception.robot.model.workcell import Workcell


class ToolHeight(NamedTuple):
    """A height that the tool must be able to reach everywhere in the region."""

    height: float
    """Metres above the table."""
    pointing_down: bool
    """Whether the tool must also point straight down there."""


class TaskLayout:
    """The workcell before a task has added anything to it."""

    def __init__(self, workcell: "Workcell") -> None:
        self._workcell = workcell
        self.region: np.ndarray = workcell.region.copy()
        """(2, 2) the low and the high corner of the rectangle in which the part's centre starts, as x and y."""
        self.table_height: float = workcell.table_height
        self.part_diameter = float(workcell.part.diameter)
        """The largest distance between two points of the part."""

    @property
    def part_height(self) -> float:
        """Of the part as it most often lies."""
        body = self._workcell.body
        up = body.resting_rotations[body.resting_probs.argmax(), 2]
        return float(np.ptp(body.hull_vertices @ up))

    def can_reach(self, point: ArrayLike, pointing_down: bool = True) -> bool:
        """Whether the arm can bring its tool to a point (3,)."""
        return self._workcell.arm.solve(np.asarray(point, float), pointing_down).reaches(pointing_down)

    def is_in_view(self, point: ArrayLike) -> bool:
        """Whether a point (3,) is in the first camera's image, with the arm at its home pose."""
        return bool(self._workcell.sees(np.asarray(point, float)[None])[0])


@dataclass(frozen=True)
class Box:
    """A piece of a `SceneObject`, along that object's axes."""

    size: ArrayLike
    """(3,) the lengths of its sides."""
    centre: ArrayLike | None = None
    """(3,) from the object's position on the table. By default the box stands there."""

    def __post_init__(self) -> None:
        require(
            _is_vector(self.size, 3) and np.min(np.array(self.size)) > 0,
            f"A Box's size is {self.size!r}. Give three lengths above 0.",
        )
        require(
            self.centre is None or _is_vector(self.centre, 3), f"A Box's centre is {self.centre!r}. Give x, y and z."
        )


@dataclass(frozen=True, kw_only=True)
class SceneObject:
    """A rigid body besides the part. Its shape is either `boxes` or a `mesh`."""

    name: str
    position: ArrayLike
    """(2,) x and y on the table."""
    boxes: Sequence[Box] = ()
    mesh: str | Path | None = None
    """A mesh file. It stands on the table with its z axis up, and the middle of its footprint at `position`."""
    units: str | None = None
    """Of that file, as `--units` takes them."""
    yaw: float = 0.0
    """Radians about the vertical."""
    mass: float | None = None
    """In kilograms. An object with a mass is free to move, and one without is fixed."""
    position_error: float = 0.0
    """Each episode moves it by up to this much along x and along y."""
    colour: tuple[int, int, int] | None = None
    """RGB from 0 to 255. The default is the mesh's own colours, or else a random colour in each episode."""
    collides: bool = True
    """False is for a mark on the table, which is only seen."""

    def __post_init__(self) -> None:
        subject = f"The object {self.name}"
        require(bool(self.boxes) != (self.mesh is not None), f"{subject} needs either boxes or a mesh. Give one.")
        require(
            isinstance(self.boxes, Sequence) and all(isinstance(box, Box) for box in self.boxes),
            f"{subject} has boxes that are not a list of Box. Give one.",
        )
        require(_is_vector(self.position, 2), f"{subject} has the position {self.position!r}. Give x and y.")
        require(self.mass is None or self.mass > 0, f"{subject} has a mass of {self.mass}. Give kilograms above 0.")
        require(self.mass is None or self.collides, f"{subject} would fall through the table. Remove its mass.")
        require(self.position_error >= 0, f"{subject} has a position_error below 0. Give metres.")
        require(
            self.colour is None or (_is_vector(self.colour, 3) and all(0 <= value <= 255 for value in self.colour)),
            f"{subject} has the colour {self.colour}. Give red, green and blue, from 0 to 255.",
        )


def _is_vector(value: ArrayLike, length: int) -> bool:
    return np.shape(value) == (length,) and bool(np.isfinite(value).all())
