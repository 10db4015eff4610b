"""Lays out a workcell from its config: chooses the part's region, the camera's pose and the arm's home pose.

Positions are in metres in the base frame. A region is (2, 2): its low corner and its high corner, as x and y.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.configs import build
from perception.formats.models import decode_mesh, decoding
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import orbit
from perception.robot.config import WorkcellConfig
from perception.robot.envs.home import choose_home
from perception.robot.envs.layout_checks import check_camera_view, find_unreachable_point, needed_points
from perception.robot.envs.task_scene import with_task_scene
from perception.robot.model.arm import Arm
from perception.robot.model.convex import convex_pieces
from perception.robot.model.loading import load_arm, open_gap_for, robot_path
from perception.robot.model.mounts import default_target, mount_pose
from perception.robot.model.roles import require_known
from perception.robot.model.skeleton import joints_to
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell, fits_between, narrowest_widths
from perception.robot.tasks import Task
from perception.robot.tasks.reach import Reach
from perception.scene.assets import make_body

# The candidates for the default region. Each list is in the order of preference.
_REGION_HEADINGS = np.array([[1, 0], [0, -1], [0, 1], [-1, 0]])  # Directions from the base.
_REGION_SCALES = (1, 0.6)
_REGION_DISTANCES = (0.527, 0.45, 0.38, 0.62)  # From the base to its middle, as fractions of the arm's reach.
_REGION_HALF_SIZE = np.array([0.16, 0.25])  # Along the heading and across it, as fractions of the arm's reach.
_REGION_HALF_SIZE_IN_VIEW = 0.26  # The most that either may be, as a fraction of the view's shorter side.

# The default camera pose.
_PART_FRACTION_OF_IMAGE = 0.16  # The part's diameter, as a fraction of the image's width.
_CAMERA_AZIMUTH = np.radians(15)  # Around the region's middle, from directly opposite the base.
_CAMERA_ELEVATION = np.radians(48)

_MAX_IMAGE_SIDE = 640  # Pixels.


class _TaskArm(NamedTuple):
    """An arm that was loaded for a task and a part."""

    arm: Arm
    default_home: dict[str, float]
    """By joint name: the file's keyframe `home` if it has one, with the jaws open for the part."""


def lay_out_workcell(
    config: WorkcellConfig, task: Task, mesh: Mesh, camera: Camera = DEFAULT_CAMERA, checks: bool = True
) -> Workcell:
    """Builds the workcell in which `task` is done on the part `mesh`.

    With `checks`, the region is one that the arm can reach, and a layout in which the part is out of reach or out of
    view is refused. Without, the first candidate region is taken untested.
    """
    task_arm = _load_arm_for_task(config, task, mesh)
    arm = task_arm.arm
    part = mesh.part
    camera = workcell_camera(camera)
    check_mount(arm, config, task.grasps)

    if checks:
        region = _first_reachable_region(config, arm, task, part, camera)
    else:
        region = next(_candidate_regions(config, arm, part, camera))
    region_middle = region.mean(axis=0)
    points = needed_points(task, part, region, config.table_height)

    workcell = Workcell(
        config=config,
        arm=arm,
        mesh=mesh,
        camera=camera,
        mount_from_camera=_camera_pose(config, part, camera, region_middle),
        region=region,
        home=choose_home(config, arm, task_arm.default_home, region, points, checks),
        pieces=convex_pieces(part) if task.touches_part else [],
    )
    if checks:
        check_camera_view(workcell)
    return with_task_scene(workcell, task, checks)


def stored_workcell(stored: Mapping[str, Any], source: str) -> Workcell:
    """The workcell of a policy's checkpoint or ONNX metadata. `source` names the file in messages.

    Both kinds of file have the keys `mesh`, `cell` and `camera`. A `cell` of None stands for the built-in arm's,
    in a reach. The task's own code is not needed.
    """
    with decoding(source):
        mesh = decode_mesh(stored["mesh"])
        if stored["cell"] is not None:
            return Workcell.from_stored(stored["cell"], mesh, source)
    camera = build(Camera, stored["camera"], source)
    return lay_out_workcell(WorkcellConfig(), Reach(), mesh, camera, checks=False)


def workcell_camera(camera: Camera) -> Camera:
    """The camera as it is simulated: without distortion, and scaled down to a size that is quick to render."""
    scale = min(1.0, _MAX_IMAGE_SIDE / max(camera.width, camera.height))
    return replace(camera.scaled(scale), distortion=(0.0, 0.0, 0.0, 0.0, 0.0))


def with_distortion(workcell: Workcell, camera: Camera) -> Workcell:
    """Gives back the `camera`'s lens distortion, which the layout leaves out. Visuomotor encoders read raw frames."""
    return replace(workcell, camera=replace(workcell.camera, distortion=camera.distortion))


def check_mount(arm: Arm, config: WorkcellConfig, grasps: bool) -> None:
    """Refuses a camera on a link that the arm does not have, or on one that the gripper's joint moves."""
    mounts = {"mount": config.mount} | {f"more_mounts.{index}": mount for index, mount in enumerate(config.more_mounts)}
    possible_links = [
        arm.model.body(body).name
        for body in range(1, arm.model.nbody)
        if len(joints_to(arm.model, body)) <= arm.num_arm_joints
    ]
    for key, mount in mounts.items():
        if mount.link:
            require_known([mount.link], possible_links, f"workcell.{key}.link", robot_path(config, grasps))


def _load_arm_for_task(config: WorkcellConfig, task: Task, mesh: Mesh) -> _TaskArm:
    """If the task grasps, the jaws are set to open for the widest of the part's resting poses that they can take."""
    if not task.grasps:
        arm, home_keyframe = load_arm(config)
        return _TaskArm(arm, home_keyframe)

    widths = narrowest_widths(make_body(mesh))
    arm, home_keyframe = load_arm(config, widths.max())
    assert arm.jaws is not None
    fits = fits_between(arm.jaws, widths)
    require(
        fits.any(),
        f"The part is at least {widths.min() * 1000:.0f} mm wide, and the jaws open to "
        f"{arm.jaws.gaps[-1] * 1000:.0f} mm. Check --units, or use --task reach.",
    )
    part_width = float(widths[fits].max())
    if not fits.all():
        say(f"The part is too wide to grasp in {np.sum(~fits)} of its {len(fits)} resting poses. Those are left out.")
        # The tool's position depends on how far the jaws open.
        arm, home_keyframe = load_arm(config, part_width)
    assert arm.jaws is not None
    return _TaskArm(arm, home_keyframe | {arm.joint_names[-1]: arm.jaws.position_at(open_gap_for(part_width))})


def _viewing_distance(part: Part, camera: Camera) -> float:
    """The default distance from the camera to the region. It is at most 1 m, or 3 diameters for a large part."""
    distance_for_size = camera.fx * part.diameter / (_PART_FRACTION_OF_IMAGE * camera.width)
    max_distance = max(1.0, 3 * part.diameter)
    return min(distance_for_size, max_distance)


def _candidate_regions(config: WorkcellConfig, arm: Arm, part: Part, camera: Camera) -> Iterator[np.ndarray]:
    """Yields the configured region, or else the default ones with the best first."""
    if config.region:
        yield np.array(config.region).T
        return
    view_size_at_one_metre = min(camera.width / camera.fx, camera.height / camera.fy)
    half_size_in_view = _REGION_HALF_SIZE_IN_VIEW * _viewing_distance(part, camera) * view_size_at_one_metre
    half_size_in_reach = (_REGION_HALF_SIZE * arm.reach).round(2)
    full_half_size = np.minimum(half_size_in_reach, half_size_in_view)
    for heading, scale, distance in itertools.product(_REGION_HEADINGS, _REGION_SCALES, _REGION_DISTANCES):
        half_size = scale * full_half_size
        heads_along_y = heading[0] == 0
        if heads_along_y:
            half_size = half_size[::-1]
        middle = heading * round(distance * arm.reach, 2)
        yield np.array([middle - half_size, middle + half_size])


def _first_reachable_region(config: WorkcellConfig, arm: Arm, task: Task, part: Part, camera: Camera) -> np.ndarray:
    unreachable_points = []
    for region in _candidate_regions(config, arm, part, camera):
        point = find_unreachable_point(arm, task, part, region, config.table_height)
        if point is None:
            return region
        unreachable_points.append(point)
    fix = "Move workcell.region" if config.region else "Check --units, set workcell.region"
    raise UserError(
        f"The arm cannot reach {np.round(unreachable_points[0], 3).tolist()} as {task.name} needs, for a part "
        f"{part.diameter:.2f} m across. {fix}, or leave the policy out with --task none."
    )


def _camera_pose(config: WorkcellConfig, part: Part, camera: Camera, region_middle: np.ndarray) -> np.ndarray:
    """`mount_from_camera` (4, 4), as configured, or else facing the arm from beyond the `region_middle` (2,)."""
    mount = config.mount
    target = default_target(config, part, region_middle)
    if mount.position is None:
        azimuth = np.arctan2(region_middle[1], region_middle[0]) + _CAMERA_AZIMUTH
        return orbit(target, _viewing_distance(part, camera), azimuth, _CAMERA_ELEVATION)
    return mount_pose(mount, target, "mount")
