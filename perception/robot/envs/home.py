"""Chooses the arm's home pose, at which all its links are clear of the table."""

from collections.abc import Sequence

import numpy as np

from perception.console import say
from perception.errors import require
from perception.robot.config import WorkcellConfig
from perception.robot.model.arm import Arm

# The tool's position in the default pose.
_HOME_DISTANCE = 0.75  # As a fraction of the way from the base to the region's middle.
_HOME_HEIGHT = 0.3  # Above the table, as a fraction of the arm's reach.
_HOME_CENTRING = 0.01  # Metres by which it may be off, to keep a joint from starting at its limit.

_MAX_PENETRATION = 0.002  # Metres by which a link's hull may be in the table, and still count as clear.


def choose_home(
    config: WorkcellConfig,
    arm: Arm,
    defaults: dict[str, float],
    region: np.ndarray,
    points: Sequence[tuple[np.ndarray, bool]],
    checks: bool,
) -> np.ndarray:
    """The home position (J,) of each joint: from the config, or else from `defaults`, or else above the region.

    Args:
        config: Its `home` comes first.
        arm: The arm.
        defaults: By joint name: the file's keyframe, and the gripper's open position.
        region: (2, 2) its low and its high corner.
        points: Those that the task needs, as `needed_points` gives them.
        checks: Whether a link under the table is refused. Without a task, the table may be above an unused arm.
    """
    _check_configured_positions(config, arm)
    positions = defaults | config.home
    if all(name in positions for name in arm.joint_names):
        home = _completed(positions, arm, np.zeros(len(arm.joint_names)))
        if not config.home and _lowest_link(arm, home, config.table_height):
            if checks:
                say("The keyframe `home` has a link under the table, so a pose above the region is used.")
            gripper = {name: positions[name] for name in arm.joint_names[arm.num_arm_joints :]}
            home = _pose_above_region(config, arm, gripper, region, points)
    else:
        home = _pose_above_region(config, arm, positions, region, points)

    if checks:
        fault = _lowest_link(arm, home, config.table_height)
        require(not fault, f"At the home pose, {fault}. Set workcell.home, or check workcell.table_height.")
    return home


def _check_configured_positions(config: WorkcellConfig, arm: Arm) -> None:
    for name, (low, high) in zip(arm.joint_names, arm.limits, strict=True):
        if name in config.home:
            require(
                low <= config.home[name] <= high,
                f"workcell.home.{name} is {config.home[name]:g}. "
                f"It must be between {low:.3g} and {high:.3g}, in radians or metres.",
            )


def _completed(positions: dict[str, float], arm: Arm, others: np.ndarray) -> np.ndarray:
    """All joints (J,), with those that `positions` does not name taken from `others` (J,)."""
    joints = [positions.get(name, other) for name, other in zip(arm.joint_names, others, strict=True)]
    return arm.clip_to_limits(np.array(joints))


def _pose_above_region(
    config: WorkcellConfig,
    arm: Arm,
    positions: dict[str, float],
    region: np.ndarray,
    points: Sequence[tuple[np.ndarray, bool]],
) -> np.ndarray:
    """The first solution (J,) from which the arm can do its task, such as one with the elbow up and not down."""
    tool_position = np.append(_HOME_DISTANCE * region.mean(axis=0), config.table_height + _HOME_HEIGHT * arm.reach)
    candidates = []
    for solution in arm.solutions(tool_position, downwards=True, centring=_HOME_CENTRING):
        home = _completed(positions, arm, solution.joints)
        if not _lowest_link(arm, home, config.table_height) and _can_work_from(arm, home, points, config.table_height):
            return home
        candidates.append(home)
    return min(candidates, key=lambda home: _lowest_link(arm, home, config.table_height) is not None)


def _can_work_from(arm: Arm, home: np.ndarray, points: Sequence[tuple[np.ndarray, bool]], table_height: float) -> bool:
    """Whether the tool gets from `home` (J,) to each point, with the links before the hand clear of the table."""
    for point, downwards in points:
        solution = arm.solve_from(home, point, downwards)
        clearances = arm.link_hulls.clearances(solution.joints[None], table_height)[0, :-1]
        if not solution.reaches(downwards) or (clearances < -_MAX_PENETRATION).any():
            return False
    return True


def _lowest_link(arm: Arm, joints: np.ndarray, table_height: float) -> str | None:
    """Says which link is furthest under the table at `joints` (J,), if one is."""
    (clearances,) = arm.link_hulls.clearances(joints[None], table_height)
    lowest = int(clearances.argmin())
    if clearances[lowest] >= -_MAX_PENETRATION:
        return None
    return f"{arm.link_hulls.names[lowest]} is {-clearances[lowest] * 100:.1f} cm under the table"
