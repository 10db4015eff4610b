"""Makes an encoder's training renders cover what a cell's camera will see."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.formats.configs import load_config
from perception.geometry.poses import rotation_between
from perception.render.config import RenderConfig
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.model.workcell import Workcell
from perception.robot.tasks.reach import Reach
from perception.scene.assets import load_mesh
from perception.scene.config import ViewRanges

_MARGIN_DEG, _MARGIN = 5.0, 1.2


def _covering(view: ViewRanges, workcell: Workcell) -> ViewRanges:
    """The ranges, widened where they do not hold the camera's views of the region from the home pose."""
    eye, part = workcell.base_from_camera(workcell.home), workcell.part
    xs, ys = np.meshgrid(*np.linspace(workcell.region[0], workcell.region[1], 3).T)
    rays = np.stack([xs.ravel(), ys.ravel(), np.full(9, workcell.table + part.diameter / 4)], axis=1) - eye[:3, 3]
    lengths = np.linalg.norm(rays, axis=1)
    ups = np.array([(rotation_between(eye[:3, 2], ray) @ eye[:3, :3])[2] for ray in rays])
    elevations, rolls = np.degrees([np.arcsin(-rays[:, 2] / lengths), np.abs(np.arctan2(ups[:, 0], -ups[:, 1]))])
    nearest = 1 if workcell.carrier else lengths.min() / part.diameter / _MARGIN  # A camera on the arm comes close.

    def widened(own: tuple[float, float], low: float, high: float, limits: tuple[float, float]) -> tuple[float, float]:
        low, high = np.clip([low, high], *limits).round(1).tolist()
        return min(own[0], low), max(own[1], high)

    roll = 180 if workcell.carrier else rolls.max() + _MARGIN_DEG
    return replace(
        view,
        distance=widened(view.distance, nearest, lengths.max() / part.diameter * _MARGIN, (1.2, 40)),
        elevation_deg=widened(
            view.elevation_deg, elevations.min() - _MARGIN_DEG, elevations.max() + _MARGIN_DEG, (0, 90)
        ),
        roll_deg=widened(view.roll_deg, -roll, roll, (-180, 180)),
    )


def for_workcell(config: RenderConfig, workcell: Workcell) -> RenderConfig:
    """With the cell's robot in the scenes. The default robot and camera change nothing."""
    view = _covering(config.scene.view, workcell) if workcell.config.mount.position else config.scene.view
    robot = config.robot or (workcell.config.robot and workcell.config.robot.resolve())
    return replace(config, robot=robot, scene=replace(config.scene, view=view))


def for_workcell_file(config: RenderConfig, path: Path) -> RenderConfig:
    mesh = load_mesh(config.mesh, config.units, symmetry="none")
    return for_workcell(config, lay_out_workcell(load_config(WorkcellConfig, path), Reach(), mesh, checks=False))
