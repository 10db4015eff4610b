"""Lays out a cell from its config, and checks before any training that the part is in reach and in view."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import mujoco
import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.configs import build
from perception.formats.models import decode_mesh
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, orbit, rigid, transform
from perception.robot.config import Mount, WorkcellConfig
from perception.robot.model.arm import Arm
from perception.robot.model.convex import convex_pieces
from perception.robot.model.loading import CLEARANCE, load_arm, require_known, robot_path
from perception.robot.model.skeleton import joints_above
from perception.robot.model.workcell import DEFAULT_CAMERA, MIN_JAW_CLEARANCE, Workcell, narrowest_widths
from perception.robot.tasks import Task
from perception.scene.assets import make_body

_MIDDLES, _HALF_SIZE = (0.527, 0.45, 0.38, 0.62), np.array([0.16, 0.25])  # In arm's reaches.
_HEADINGS = np.array([[1, 0], [0, -1], [0, 1], [-1, 0]])
_PART_SHARE_OF_WIDTH = 0.16
_LONGEST_SIDE = 640
_MAX_MISS, _MAX_TILT = 0.005, np.radians(25)
_MIN_PIXELS = 16
_HOME = (0.75, 0.3)  # The tool's place, as a share of the way to the region; and its height, in reaches.


def _aimed(position: np.ndarray, target: np.ndarray, mount: Mount) -> np.ndarray:
    forward = target - position
    right = np.cross(forward, mount.up)
    require(
        np.linalg.norm(right) > 1e-3 * np.linalg.norm(forward) > 0,
        "workcell.mount.up lies along the line from position to looks_at. Give another, such as [1, 0, 0].",
    )
    axes = np.stack([right, np.cross(forward, right), forward], axis=1)
    return rigid(axes / np.linalg.norm(axes, axis=0), position)


def _viewing_distance(part: Part, camera: Camera) -> float:
    return min(camera.fx * part.diameter / (_PART_SHARE_OF_WIDTH * camera.width), max(1.0, 3 * part.diameter))


def _camera_pose(config: WorkcellConfig, part: Part, camera: Camera, middle: np.ndarray) -> np.ndarray:
    mount, target = config.mount, np.append(middle, config.table_height + part.diameter / 4)
    if mount.position:
        return _aimed(np.array(mount.position), np.array(mount.looks_at or target), mount)
    azimuth = np.arctan2(middle[1], middle[0]) + np.radians(15)
    return orbit(target, _viewing_distance(part, camera), azimuth, np.radians(48))


def _regions(config: WorkcellConfig, arm: Arm, part: Part, camera: Camera) -> Iterator[np.ndarray]:
    """(2, 2) each, the best first."""
    if config.region:
        yield np.array(config.region).T
        return
    in_view = 0.26 * _viewing_distance(part, camera) * min(camera.width / camera.fx, camera.height / camera.fy)
    for heading, size, distance in itertools.product(_HEADINGS, (1, 0.6), _MIDDLES):
        half_size = size * np.minimum((_HALF_SIZE * arm.reach).round(2), in_view)[:: 1 if heading[0] else -1]
        yield heading * round(distance * arm.reach, 2) + np.array([-half_size, half_size])


def _out_of_reach(arm: Arm, task: Task, part: Part, region: np.ndarray, table: float) -> np.ndarray | None:
    """A point (3,) that the task needs and the tool cannot get to."""
    for (x, y), (height, upright) in itertools.product(itertools.product(*region.T), task.tool_heights(part)):
        point = np.array([x, y, table + height])
        _, miss, tilt = arm.solve(point, upright)
        if miss > _MAX_MISS or (upright and tilt > _MAX_TILT):
            return point
    return None


def _reachable_region(config: WorkcellConfig, arm: Arm, task: Task, part: Part, camera: Camera) -> np.ndarray:
    missed = []
    for region in _regions(config, arm, part, camera):
        point = _out_of_reach(arm, task, part, region, config.table_height)
        if point is None:
            return region
        missed.append(point)
    fix = "Move workcell.region" if config.region else "Check --units, set workcell.region"
    raise UserError(
        f"The arm cannot reach {np.round(missed[0], 3).tolist()} as {task.name} needs, for a part "
        f"{part.diameter:.2f} m across. {fix}, or leave the policy out with --task none."
    )


def _home(config: WorkcellConfig, arm: Arm, given: dict[str, float], middle: np.ndarray, width: float) -> np.ndarray:
    stated, home = given | config.home, np.zeros(len(arm.joint_names))
    if not set(arm.joint_names[: len(arm.chain.axes)]) <= set(stated):
        home = arm.solve(np.append(_HOME[0] * middle, config.table_height + _HOME[1] * arm.reach), True)[0]
    if arm.jaws:
        stated[arm.joint_names[-1]] = config.home.get(arm.joint_names[-1], arm.jaws.position_at(width + 2 * CLEARANCE))
    home = np.array([stated.get(name, value) for name, value in zip(arm.joint_names, home, strict=True)])
    for name, value, (low, high) in zip(arm.joint_names, home, arm.limits, strict=True):
        require(
            name not in config.home or low <= value <= high,
            f"workcell.home.{name} is {value:g}. It must be between {low:.3g} and {high:.3g}, in radians or metres.",
        )
    return home.clip(*arm.limits.T)


def _check_view(workcell: Workcell) -> None:
    """From the home pose, at a grid of places in the region."""
    camera, model, pose = workcell.camera, workcell.arm.model, workcell.base_from_camera(workcell.home)
    grid = itertools.product(
        *np.linspace(workcell.region[0], workcell.region[1], 4).T, [workcell.table + workcell.part.diameter / 4]
    )
    points, data = np.array(list(grid)), mujoco.MjData(model)
    seen = transform(invert(pose), points)
    pixels = camera.project(np.where(seen[:, 2:] > 0, seen, (1e3, 0, 1)))
    outside = ((pixels < 0) | (pixels > (camera.width, camera.height))).any(axis=1)
    fix = "Change workcell.mount, workcell.region or workcell.home."
    require(not outside.any(), f"The camera does not see {points[outside.argmax()].round(3).tolist()}. {fix}")
    size = camera.fx * workcell.part.diameter / seen[:, 2].max()
    require(size >= _MIN_PIXELS, f"The part is only {size:.0f} pixels across in the camera's view. {fix}")
    data.qpos = workcell.arm.qpos(workcell.home[None])[0]
    mujoco.mj_kinematics(model, data)
    rays = pose[:3, 3] - points
    hits = [mujoco.mj_ray(model, data, point, ray, None, 1, -1, None) for point, ray in zip(points, rays, strict=True)]
    hidden = np.mean([0 <= hit < 0.9 for hit in hits])  # The last tenth is the camera's own housing.
    require(hidden <= 0.25, f"At its home pose the arm hides {hidden:.0%} of the region from the camera. {fix}")


def _load_for(config: WorkcellConfig, task: Task, mesh: Mesh) -> tuple[Arm, dict[str, float], float]:
    """The arm, its file's home pose, and the width of part for which its jaws open."""
    if not task.grasps:
        return *load_arm(config), 0.0
    widths = narrowest_widths(make_body(mesh))
    arm, home = load_arm(config, widths.max())
    assert arm.jaws
    fits = widths <= arm.jaws.gaps[-1] - MIN_JAW_CLEARANCE
    require(
        fits.any(),
        f"The part is at least {widths.min() * 1000:.0f} mm wide, and the jaws open to "
        f"{arm.jaws.gaps[-1] * 1000:.0f} mm. Check --units, or use --task reach.",
    )
    if not fits.all():
        say(f"In {np.sum(~fits)} of the {len(fits)} ways that the part rests it is too wide. Those are left out.")
        arm, home = load_arm(config, widths[fits].max())
    return arm, home, float(widths[fits].max())


def check_mount(arm: Arm, config: WorkcellConfig, grasps: bool) -> None:
    if link := config.mount.link:
        bodies = [arm.model.body(body) for body in range(1, arm.model.nbody)]
        carriers = [it.name for it in bodies if len(joints_above(arm.model, it.id)) <= len(arm.chain.axes)]
        require_known([link], carriers, "workcell.mount.link", robot_path(config, grasps))


def workcell_camera(camera: Camera) -> Camera:
    """No larger than is quick to render, and without distortion."""
    return replace(camera.scaled(min(1.0, _LONGEST_SIDE / max(camera.width, camera.height))), distortion=(0.0,) * 5)


def lay_out_workcell(
    config: WorkcellConfig, task: Task, mesh: Mesh, camera: Camera = DEFAULT_CAMERA, checks: bool = True
) -> Workcell:
    (arm, keyframe, width), part, camera = _load_for(config, task, mesh), mesh.part, workcell_camera(camera)
    check_mount(arm, config, task.grasps)
    region = _reachable_region(config, arm, task, part, camera) if checks else next(_regions(config, arm, part, camera))
    middle = region.mean(axis=0)
    pose, home = _camera_pose(config, part, camera, middle), _home(config, arm, keyframe, middle, width)
    workcell = Workcell(config, arm, mesh, camera, pose, region, home, convex_pieces(part) if task.grasps else [])
    if checks:
        _check_view(workcell)
    return workcell


def stored_workcell(stored: Mapping[str, Any], task: Task, source: str) -> Workcell:
    """From a policy's checkpoint or metadata. One that has no cell in it is for the built-in arm's."""
    mesh = decode_mesh(stored["mesh"])
    if stored["cell"] is not None:
        return Workcell.from_stored(stored["cell"], mesh, source)
    return lay_out_workcell(WorkcellConfig(), task, mesh, build(Camera, stored["camera"], source), checks=False)
