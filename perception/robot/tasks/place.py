"""The place task: pick the part up, put it in a tray, and let go. Lengths are in metres."""

import itertools
from dataclasses import dataclass

import numpy as np

from perception.errors import require
from perception.formats.configs import check_bounds
from perception.robot.tasks.base import Task
from perception.robot.tasks.layout import Box, SceneObject, TaskLayout
from perception.robot.tasks.registry import register_task
from perception.robot.tasks.rewards import reward
from perception.robot.tasks.state import TaskState, ToolCommand

_TRAY = "tray"
_TRAY_THICKNESS = 0.003  # Of its floor and its walls.
_ROOM_FOR_JAWS = 0.05  # By which the default tray is wider than the part.
_TRAY_OFFSETS = (1.0, 0.75, 0.5, 0.25, 0.0)  # The default tray's, outwards from the region's edge, in its half widths.

# The success criterion.
_MAX_REST_HEIGHT = 0.003  # Of the part's lowest point above the tray's floor.
_MAX_REST_SPEED = 0.03  # In m/s.

# The scripted expert.
_CARRY_MARGIN = 0.025  # Between the part and the top of the walls.
_RISE_BAND = 0.012  # Above the walls, over which the part goes from only rising to travelling at full speed.
_ALIGNED = 0.012  # From the middle of the tray, within which the part descends all the way.
_DESCENT_BAND = 0.02  # Further from it, over which the part rises to the carrying height.
_RELEASE_MARGIN = 0.008  # The jaws open this near the release height.
_RETREAT_MARGIN = 0.02  # By which the tool ends above the part and the walls.


@register_task
@dataclass(frozen=True)
class Place(Task):
    """An episode succeeds if it ends with the part at rest on the tray's floor, and out of the jaws."""

    name: str = "place"
    seconds: float = 7.0
    start_spread: float = 0.15
    tray_position: tuple[float, float] | None = None
    """The x and y of the tray's middle, in the base frame. By default it is beside the region, in reach and in view."""
    tray_size: tuple[float, float] | None = None
    """The inside of the tray, along its x and y. By default both are 5 cm more than the part's diameter."""
    tray_height: float = 0.02
    """Of its walls, above the table."""
    tray_yaw_deg: float = 0.0
    """From the base's x axis to the tray's, anticlockwise from above."""
    tray_position_error: float = 0.005
    """How far along x and along y the real tray may be from `tray_position`."""
    release_height: float = 0.004
    """Of the part above the tray's floor, when the scripted expert lets go. Raise it if the jaws do not fit inside."""

    grasps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bounds(self, 2 * _TRAY_THICKNESS, 0.5, "tray_height")
        check_bounds(self, 0, 0.5, "tray_position_error", "release_height")
        check_bounds(self, -360, 360, "tray_yaw_deg")
        for key, low in (("tray_position", -5), ("tray_size", 0.01)):
            values = getattr(self, key) or ()
            require(
                all(low <= value <= 5 for value in values),
                f"{key} is {list(values)}. Give x and y in metres, each between {low} and 5.",
            )

    def goal(self, layout: TaskLayout) -> np.ndarray:
        height = layout.table_height + _TRAY_THICKNESS + layout.part_height / 2
        if self.tray_position is not None:
            return np.append(self.tray_position, height)

        carry_height = layout.table_height + self.tray_height + _CARRY_MARGIN + layout.part_height
        candidates = self._default_positions(layout)
        for position in candidates:
            points = [np.append(position, height), np.append(position, carry_height)]
            if all(map(layout.is_in_view, points)) and all(map(layout.can_reach, points)):
                return points[0]
        return np.append(candidates[0], height)  # The layout's checks say what is wrong with it.

    def objects(self, layout: TaskLayout, goal: np.ndarray | None) -> list[SceneObject]:
        assert goal is not None
        inside = self._inside_size(layout.part_diameter)
        outside = inside + 2 * _TRAY_THICKNESS
        boxes = [Box((*inside, _TRAY_THICKNESS))]
        for side in (-1, 1):
            x, y = side * (inside + _TRAY_THICKNESS) / 2
            boxes.append(Box((_TRAY_THICKNESS, outside[1], self.tray_height), (x, 0, self.tray_height / 2)))
            boxes.append(Box((inside[0], _TRAY_THICKNESS, self.tray_height), (0, y, self.tray_height / 2)))
        yaw = np.radians(self.tray_yaw_deg)
        return [
            SceneObject(name=_TRAY, position=goal[:2], boxes=boxes, yaw=yaw, position_error=self.tray_position_error)
        ]

    @reward(weight=0.05)
    def near(self, state: TaskState) -> np.ndarray:
        """The tool's closeness to the part, on a scale of 5 cm. It is 1 once the part is in the tray."""
        distance = np.linalg.norm(state.part_position - state.tool_position, axis=1)
        return np.where(self._is_in_tray(state), 1, 1 - np.tanh(distance / 0.05))

    @reward(weight=0.05)
    def held(self, state: TaskState) -> np.ndarray:
        """Letting go in the tray does not lose this."""
        return state.is_held | self._is_in_tray(state)

    @reward(weight=0.1)
    def carried(self, state: TaskState) -> np.ndarray:
        """The part's closeness to the tray's middle, on a scale of 10 cm, once it is in the jaws or the tray."""
        has_been_picked = state.is_between_jaws | self._is_in_tray(state)
        return has_been_picked * (1 - np.tanh(self.distance(state) / 0.1))

    @reward(weight=0.15)
    def placed(self, state: TaskState) -> np.ndarray:
        return self.success(state)

    @reward(weight=-0.001)
    def calm(self, state: TaskState) -> np.ndarray:
        return np.square(state.joint_velocities).sum(axis=1)

    def success(self, state: TaskState) -> np.ndarray:
        is_at_rest = np.linalg.norm(state.part_velocity, axis=1) < _MAX_REST_SPEED
        return self._is_in_tray(state) & is_at_rest & ~state.is_between_jaws

    @property
    def success_criterion(self) -> str:
        return "leaves the part in the tray"

    def expert(self, state: TaskState) -> ToolCommand:
        """Picks the part up, carries it over the wall, lowers it, opens the jaws and rises."""
        pick_up, is_carried = state.pick_up()
        assert pick_up.rotation is not None
        assert pick_up.closing is not None
        release_clearance = _TRAY_THICKNESS + self.release_height
        is_released = self._is_over_tray(state) & (state.part_clearance < release_clearance + _RELEASE_MARGIN)

        translation = np.where(is_carried[:, None], self._carry(state, release_clearance), pick_up.translation)
        translation = np.where(is_released[:, None], self._retreat(state), translation)
        pointing_down = np.cross(state.tool_rotation[:, :, 2], (0, 0, -1))
        rotation = np.where((is_carried | is_released)[:, None], pointing_down, pick_up.rotation)
        return ToolCommand(translation, rotation, pick_up.closing & ~is_released)

    def _carry(self, state: TaskState, release_clearance: float) -> np.ndarray:
        """The translation (N, 3) of a part in the jaws: up, across, and down a funnel into the tray."""
        across = state.goal[:2] - state.part_position[:, :2]
        height_fraction = ((np.linalg.norm(across, axis=1) - _ALIGNED) / _DESCENT_BAND).clip(0, 1)
        carry_clearance = max(self.tray_height + _CARRY_MARGIN, release_clearance)
        wanted_clearance = release_clearance + height_fraction * (carry_clearance - release_clearance)

        speed_fraction = ((state.part_clearance - self.tray_height) / _RISE_BAND).clip(0, 1)
        speed_fraction[self._is_over_tray(state)] = 1
        return np.column_stack([across * speed_fraction[:, None], wanted_clearance - state.part_clearance])

    def _retreat(self, state: TaskState) -> np.ndarray:
        """The translation (N, 3) to above the tray's middle, which waits until the jaws have stopped pressing."""
        height = state.table_height + max(self.tray_height, state.part_diameter) + _RETREAT_MARGIN
        return (np.append(state.goal[:2], height) - state.tool_position) * ~state.is_held[:, None]

    def _inside_size(self, part_diameter: float) -> np.ndarray:
        return np.array(self.tray_size or [part_diameter + _ROOM_FOR_JAWS] * 2)

    def _is_over_tray(self, state: TaskState) -> np.ndarray:
        """Whether (N,) the part's centre is within the walls, as seen from above."""
        offset = state.part_position - state.object_position(_TRAY)
        in_tray_frame = (offset[:, None] @ state.object_rotation(_TRAY))[:, 0, :2]
        return (np.abs(in_tray_frame) < self._inside_size(state.part_diameter) / 2).all(axis=1)

    def _is_in_tray(self, state: TaskState) -> np.ndarray:
        return self._is_over_tray(state) & (state.part_clearance < _TRAY_THICKNESS + _MAX_REST_HEIGHT)

    def _default_positions(self, layout: TaskLayout) -> list[np.ndarray]:
        """Points (2,) to the right and the left of the region as seen from the base, with the furthest out first."""
        middle = layout.region.mean(axis=0)
        sideways_axis = np.abs(middle).argmin()
        region_half_width = np.ptp(layout.region, axis=0)[sideways_axis] / 2
        tray_half_width = self._inside_size(layout.part_diameter).max() / 2
        return [
            middle + side * (region_half_width + offset * tray_half_width) * np.eye(2)[sideways_axis]
            for offset, side in itertools.product(_TRAY_OFFSETS, (-1, 1))
        ]
