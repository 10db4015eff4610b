"""Checks, before any training, that the part will be within the arm's reach and in the camera's view."""

import itertools

import mujoco
import numpy as np

from perception.console import say
from perception.errors import require
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform
from perception.robot.model.arm import Arm
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task

_GRID_SIZE = 4  # Points along each side of the region at which the view is checked.
_MIN_PART_PIXELS = 16  # Across the part's diameter.
_MAX_OCCLUDED_FRACTION = 0.25  # Of those points.
_MAX_OUTSIDE_FRACTION = 0.25  # Likewise, for a fixed camera, whose view of a table is seldom a rectangle.
_OCCLUSION_RANGE = 0.9  # The fraction of the way to the camera in which a hit counts. The rest is its own housing.

_VIEW_FIX = "Change workcell.mount, workcell.region or workcell.home."


def find_unreachable_point(
    arm: Arm, task: Task, part: Part, region: np.ndarray, table_height: float
) -> np.ndarray | None:
    """A point (3,) above a corner of the `region` (2, 2) that the task needs and the tool cannot reach, or None."""
    for point, downwards in needed_points(task, part, region, table_height):
        if not arm.solve(point, downwards).reaches(downwards):
            return point
    return None


def needed_points(task: Task, part: Part, region: np.ndarray, table_height: float) -> list[tuple[np.ndarray, bool]]:
    """The points (3,) above the `region`'s corners that the tool must reach, and whether it must point down there."""
    x_limits, y_limits = region.T
    return [
        (np.array([x, y, table_height + tool_height.height]), tool_height.pointing_down)
        for x, y, tool_height in itertools.product(x_limits, y_limits, task.tool_heights(part))
    ]


def check_camera_view(workcell: Workcell) -> None:
    """Refuses a workcell in which, at the home pose, the part is often outside the image, too small or occluded."""
    camera = workcell.camera
    base_from_camera = workcell.base_from_camera(workcell.home)
    xs, ys = np.linspace(workcell.region[0], workcell.region[1], _GRID_SIZE).T
    height = workcell.table_height + workcell.part.diameter / 4
    points = np.array([(x, y, height) for x, y in itertools.product(xs, ys)])

    is_outside = ~workcell.is_in_view(points[:, :2])
    max_outside = _MAX_OUTSIDE_FRACTION if workcell.camera_chain is None else 0.0
    first_outside = points[is_outside.argmax()].round(3).tolist()
    require(is_outside.mean() <= max_outside, f"The camera does not see {first_outside}. {_VIEW_FIX}")
    if is_outside.any():
        say(f"The camera does not see all of the region, such as {first_outside}. Episodes start where it sees.")
    points = points[~is_outside]

    points_in_camera = transform(invert(base_from_camera), points)
    part_pixels = camera.fx * workcell.part.diameter / points_in_camera[:, 2].max()
    require(
        part_pixels >= _MIN_PART_PIXELS,
        f"The part is only {part_pixels:.0f} pixels across in the camera's view. {_VIEW_FIX}",
    )

    occluded_fraction = _occluded_fraction(workcell, points, camera_position=base_from_camera[:3, 3])
    require(
        occluded_fraction <= _MAX_OCCLUDED_FRACTION,
        f"At its home pose the arm hides {occluded_fraction:.0%} of the region from the camera. {_VIEW_FIX}",
    )


def _occluded_fraction(workcell: Workcell, points: np.ndarray, camera_position: np.ndarray) -> float:
    """The fraction of `points` (N, 3) that the arm hides from the camera at its home pose. All is in the base frame."""
    model = workcell.arm.model
    data = mujoco.MjData(model)
    data.qpos = workcell.arm.qpos(workcell.home[None])[0]
    mujoco.mj_kinematics(model, data)
    num_occluded = 0
    for point in points:
        # The result is a fraction of the vector's length, or -1 if the ray hits nothing.
        hit = mujoco.mj_ray(
            model, data, point, camera_position - point, geomgroup=None, flg_static=1, bodyexclude=-1, geomid=None
        )
        if 0 <= hit < _OCCLUSION_RANGE:
            num_occluded += 1
    return num_occluded / len(points)
