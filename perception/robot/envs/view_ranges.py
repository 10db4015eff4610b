"""Makes the viewpoints of an encoder's training renders cover those of a workcell's camera."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.formats.configs import load_config
from perception.geometry.poses import rotation_between
from perception.render.config import RenderConfig
from perception.robot.config import Range, WorkcellConfig
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.model.workcell import Workcell
from perception.robot.tasks.reach import Reach
from perception.scene.assets import load_mesh
from perception.scene.config import ViewRanges

_GRID_SIZE = 3  # Points along each side of the region whose views are covered.
_ANGLE_MARGIN_DEG = 5.0
_DISTANCE_MARGIN = 1.2  # A factor, either way.

_DISTANCE_LIMITS = (1.2, 40)  # In part diameters.
_ELEVATION_LIMITS_DEG = (0, 90)
_ROLL_LIMITS_DEG = (-180, 180)


def for_workcell(config: RenderConfig, workcell: Workcell) -> RenderConfig:
    """Adds the workcell's robot and viewpoints to a render config. The default robot and camera pose change nothing."""
    view = config.scene.view
    if workcell.config.mount.position is not None:
        view = _widen_view_ranges(view, workcell)
    robot = config.robot
    if robot is None and workcell.config.robot is not None:
        robot = workcell.config.robot.resolve()
    return replace(config, robot=robot, scene=replace(config.scene, view=view))


def for_workcell_file(config: RenderConfig, path: Path) -> RenderConfig:
    """As `for_workcell`, for the workcell that the YAML file at `path` describes."""
    mesh = load_mesh(config.mesh, config.units, symmetry="none")
    workcell = lay_out_workcell(load_config(WorkcellConfig, path), Reach(), mesh, checks=False)
    return for_workcell(config, workcell)


def _widen_view_ranges(view: ViewRanges, workcell: Workcell) -> ViewRanges:
    """Widens the ranges until they hold the camera's views of the whole region, with the arm at its home pose."""
    diameter = workcell.part.diameter
    base_from_camera = workcell.base_from_camera(workcell.home)
    camera_axes = base_from_camera[:3, :3]

    xs, ys = np.linspace(workcell.region[0], workcell.region[1], _GRID_SIZE).T
    height = workcell.table_height + diameter / 4
    points = np.array([(x, y, height) for y in ys for x in xs])
    rays = points - base_from_camera[:3, 3]
    distances = np.linalg.norm(rays, axis=1)
    elevations = np.degrees(np.arcsin(-rays[:, 2] / distances))

    # The base's z axis, in the frame of a virtual camera that is rotated to have the ray as its optical axis.
    ups = np.array([(rotation_between(camera_axes[:, 2], ray) @ camera_axes)[2] for ray in rays])
    rolls = np.degrees(np.abs(np.arctan2(ups[:, 0], -ups[:, 1])))

    max_distance = distances.max() / diameter * _DISTANCE_MARGIN
    if workcell.camera_chain is None:
        min_distance = distances.min() / diameter / _DISTANCE_MARGIN
        max_roll = rolls.max() + _ANGLE_MARGIN_DEG
    else:
        # A camera on the arm comes close to the part, and rolls with the wrist.
        min_distance = 1
        max_roll = 180
    min_elevation = elevations.min() - _ANGLE_MARGIN_DEG
    max_elevation = elevations.max() + _ANGLE_MARGIN_DEG
    return replace(
        view,
        distance=_widen(view.distance, (min_distance, max_distance), _DISTANCE_LIMITS),
        elevation_deg=_widen(view.elevation_deg, (min_elevation, max_elevation), _ELEVATION_LIMITS_DEG),
        roll_deg=_widen(view.roll_deg, (-max_roll, max_roll), _ROLL_LIMITS_DEG),
    )


def _widen(present: Range, needed: Range, limits: Range) -> Range:
    """The least range that holds both `present` and as much of `needed` as lies within `limits`."""
    low, high = np.clip(needed, limits[0], limits[1]).round(1).tolist()
    return min(present[0], low), max(present[1], high)
