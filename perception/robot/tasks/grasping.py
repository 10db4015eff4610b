"""What the tasks that grasp the part share: the actor's view of its shape, the grasp test and the scripted pick-up.

In the tool's frame, z is the direction in which the fingers point, and x is the direction in which they open.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perception.geometry.part import Part
from perception.robot.tasks.layout import ToolHeight

if TYPE_CHECKING:
    from torch import Tensor

    from perception.robot.envs.environment import Environment

# The actor's observations.
_OBSERVED_YAWS = np.radians(np.arange(-75, 100, 15))  # About the tool's z axis. It is given the part's width at each.
_FINE_ERROR_SCALE = 0.015  # Metres at which the observed position error begins to saturate.
_LENGTH_SCALE = 20  # Per metre. It brings the part's dimensions to about 1.

# The test of whether the part is held.
_PRESSING_FRACTION = 0.15  # Of the gripper's greatest force.
_STALLED_FRACTION = 0.15  # Of the gripper's greatest speed.
_WIDTH_TOLERANCE = 0.006  # Metres by which jaws that hold the part may be wider than it.
_MIN_CLOSING_TRAVEL = 0.003  # Metres by which they must have closed.
_MIN_GAP = 0.001  # Metres by which they must be short of fully closed.

# The scripted expert.
_CANDIDATE_YAWS = np.radians(np.arange(-87, 90, 3))  # About the vertical, from the tool's present yaw.
_YAW_COST = 0.15  # A radian of rotation is worth this fraction of the part's narrowest width.
_TIP_HEIGHT_FRACTION = 0.2  # Of the part's height, at which the fingertips grasp it.
_MIN_TIP_HEIGHT = 0.0015  # Metres between the fingertips and the table.
_CHECKED_TIP_HEIGHT = 0.006  # Metres. The layout's check of the arm's reach has a tolerance of about this.
_HOVER_HEIGHT = 0.012  # Metres above the part's top at which the tool is aligned with it.
_YAW_MISALIGNMENT = 0.02  # Metres of misalignment that a radian of yaw counts as.
_ALIGNED = 0.006  # Metres of misalignment below which the tool descends all the way.
_DESCENT_BAND = 0.012  # Metres of further misalignment over which it rises to the hover height.
_MISALIGNED = 0.018  # Metres, the sum of those two. Beyond it the tool stays higher still.
_CLOSING_MARGIN = 0.008  # Metres. The jaws close this near the grasp height, and go on once they have closed this far.
_CLOSING_MARGIN_FRACTION = 0.3  # Of a low part's height, within which they close, so as not to pass over it.
_AIRBORNE_HEIGHT = 0.004  # Metres above the table at which a part between the jaws counts as held.


class Grasp(NamedTuple):
    """The state of the gripper and the part in each environment."""

    between_jaws: np.ndarray
    """(N,) whether the part is between the jaws."""
    held: np.ndarray
    """(N,) whether the jaws are also pressing on it."""
    gap: np.ndarray
    """(N,) metres between the fingertips."""
    open_gap: np.ndarray
    """(1,) metres between the fingertips at the home pose."""


class PickUp(NamedTuple):
    """What the scripted pick-up does next in each environment. Where the part is `held`, the task takes over."""

    translation: np.ndarray
    """(N, 3) by which the tool should move, in metres in the base frame."""
    rotation: np.ndarray
    """(N, 3) rotation vectors by which it should rotate, in the base frame."""
    closing: np.ndarray
    """(N,) whether the jaws should close."""
    held: np.ndarray
    """(N,) whether the part can be carried."""


def pick_up_heights(part: Part) -> list[ToolHeight]:
    """The lowest and the highest that the tool points down at during a pick-up."""
    return [
        ToolHeight(_CHECKED_TIP_HEIGHT, pointing_down=True),
        ToolHeight(part.diameter + _HOVER_HEIGHT, pointing_down=True),
    ]


def grasp_features(base_from_tool: "Tensor", to_goal: "Tensor", hull_points: "Tensor") -> list["Tensor"]:
    """Describes the part's orientation by its widths, which unlike a rotation are equal in all symmetric poses."""
    tool_axes = base_from_tool[:, :3, :3]
    directions = np.stack([np.cos(_OBSERVED_YAWS), np.sin(_OBSERVED_YAWS), 0 * _OBSERVED_YAWS])
    projections = hull_points @ tool_axes @ hull_points.new_tensor(directions.tolist())
    heights = hull_points[..., 2]
    widths = projections.amax(dim=1) - projections.amin(dim=1)
    min_width = widths.amin(dim=1, keepdim=True)
    across_jaws = hull_points @ tool_axes[..., :1]

    opening_axis = tool_axes[..., 0]
    approach_axis = tool_axes[..., 2]
    to_goal_in_tool = (to_goal[:, None] @ tool_axes)[:, 0]
    fine_error = (to_goal_in_tool / _FINE_ERROR_SCALE).tanh()
    relative_widths = widths / (min_width + 1e-4)
    return [
        opening_axis,
        approach_axis,
        fine_error,
        relative_widths,
        _LENGTH_SCALE * min_width,
        _LENGTH_SCALE * (across_jaws.amax(dim=1) + across_jaws.amin(dim=1)),  # How far it juts towards one jaw.
        _LENGTH_SCALE * heights.amax(dim=1, keepdim=True),  # The height of its top above its centre.
    ]


def measure_grasp(environment: "Environment") -> Grasp:
    """Tests whether the part is between the jaws, and whether they hold it."""
    arm = environment.workcell.arm
    jaws = arm.jaws
    assert jaws is not None
    gap = jaws.gap_at(environment.joints[:, -1])
    open_gap = jaws.gap_at(environment.workcell.home[-1:])

    # The part's centre and its hull, along the tool's axes.
    tool_axes = environment.base_from_tool[:, :3, :3]
    tool_to_part = environment.part_centres - environment.base_from_tool[:, :3, 3]
    centre = (tool_to_part[:, None] @ tool_axes)[:, 0]
    hull_points = environment.part_hull_points @ tool_axes
    half_extents = np.abs(hull_points).max(axis=1)
    between_jaws = (
        (np.abs(centre[:, 0]) < 0.4 * open_gap)
        & (np.abs(centre[:, 1]) < 0.8 * half_extents[:, 1])
        & (centre[:, 2] < 0.5 * half_extents[:, 2])
        & (centre[:, 2] > -jaws.length)
    )

    action_scale = environment.task.action_scale(arm)[-1]
    max_force = min(arm.servos["kp"][-1] * action_scale, arm.servos["torque_limit"][-1])
    closing_force = environment.physics.data["actuator_force"][:, -1] * jaws.closing_direction
    is_pressing = closing_force > _PRESSING_FRACTION * max_force
    stalled_speed = _STALLED_FRACTION * action_scale * environment.task.control_hz
    is_stalled = np.abs(environment.joint_speeds[:, -1]) < stalled_speed

    # A stiff servo also pushes hard to start a free jaw moving, so the gap has to fit the part as well.
    part_width = np.ptp(hull_points[..., 0], axis=1)
    max_gap = np.minimum(part_width + _WIDTH_TOLERANCE, open_gap - _MIN_CLOSING_TRAVEL)
    min_gap = jaws.gaps[0].clip(min=0) + _MIN_GAP
    fits_the_part = (gap < max_gap) & (gap > min_gap)

    held = between_jaws & is_pressing & is_stalled & fits_the_part
    return Grasp(between_jaws, held, gap, open_gap)


def plan_pick_up(environment: "Environment") -> PickUp:
    """Hovers over the part, rotates to its narrow side, descends and closes the jaws.

    It keeps no state of its own, so it can take over at any point of an episode, as DAgger needs.
    """
    tool_axes = environment.base_from_tool[:, :3, :3]
    tool_height = environment.base_from_tool[:, 2, 3]
    hull_points = environment.part_hull_points
    clearance = environment.part_clearance
    grasp = measure_grasp(environment)

    # Point straight down with the jaws across the narrow side, and with the part equally far from both jaws.
    yaw = _yaw_to_narrow_side(tool_axes, hull_points)
    rotation = np.cross(tool_axes[:, :, 2], (0, 0, -1)) + yaw[:, None] * (0, 0, 1)
    across_jaws = (hull_points @ tool_axes[:, :, :1])[..., 0]
    extremes_sum = across_jaws.min(axis=1) + across_jaws.max(axis=1)
    translation = environment.to_goal
    translation += tool_axes[:, :, 0] * extremes_sum[:, None] / 2

    misalignment = np.linalg.norm(translation[:, :2], axis=1) + _YAW_MISALIGNMENT * np.abs(yaw)
    grasp_height, approach_height = _grasp_and_approach_heights(environment, hull_points, misalignment)

    held = grasp.held | (grasp.between_jaws & (clearance > _AIRBORNE_HEIGHT))
    closing_margin = np.minimum(_CLOSING_MARGIN, _CLOSING_MARGIN_FRACTION * np.ptp(hull_points[..., 2], axis=1))
    has_descended = tool_height < grasp_height + closing_margin
    has_begun_closing = grasp.gap < grasp.open_gap - _CLOSING_MARGIN
    closing = held | (grasp.between_jaws & (has_descended | has_begun_closing))

    translation[:, 2] = np.where(closing, grasp_height, approach_height) - tool_height
    translation[closing, :2] = 0
    rotation[closing] = 0
    return PickUp(translation, rotation, closing, held)


def _yaw_to_narrow_side(tool_axes: np.ndarray, hull_points: np.ndarray) -> np.ndarray:
    """The rotation (N,) about the vertical that best trades a narrow grasp against a short rotation, in radians."""
    tool_yaw = np.arctan2(tool_axes[:, 1, 0], tool_axes[:, 0, 0])
    yaws = tool_yaw[:, None] + _CANDIDATE_YAWS
    opening_directions = np.stack([np.cos(yaws), np.sin(yaws)], axis=1)
    widths = np.ptp(hull_points[..., :2] @ opening_directions, axis=1)
    costs = widths / widths.min(axis=1, keepdims=True) + _YAW_COST * np.abs(_CANDIDATE_YAWS)
    return _CANDIDATE_YAWS[costs.argmin(axis=1)]


def _grasp_and_approach_heights(
    environment: "Environment", hull_points: np.ndarray, misalignment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The tool's height (N,) for the grasp, and its height (N,) on the way there, in the base frame.

    The approach follows a funnel: the less the `misalignment` (N,) in metres, the lower the tool may go.
    """
    jaws = environment.workcell.arm.jaws
    assert jaws is not None
    centre_height = environment.part_centres[:, 2]
    bottom = centre_height + hull_points[..., 2].min(axis=1)
    top = centre_height + hull_points[..., 2].max(axis=1)

    # Grasp low on the part, but keep the fingertips off the table and the palm off the part.
    lowest_for_fingertips = bottom + np.maximum(_MIN_TIP_HEIGHT, _TIP_HEIGHT_FRACTION * (top - bottom))
    lowest_for_palm = top - 0.7 * jaws.length
    grasp_height = np.maximum(lowest_for_fingertips, lowest_for_palm)

    hover_fraction = ((misalignment - _ALIGNED) / _DESCENT_BAND).clip(0, 1)
    extra_height = 0.3 * (misalignment - _MISALIGNED).clip(0, 0.1)
    height_above_grasp = hover_fraction * (top + _HOVER_HEIGHT - grasp_height) + extra_height
    return grasp_height, grasp_height + height_above_grasp
