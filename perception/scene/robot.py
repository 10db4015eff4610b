"""The user's robot as scenery: one mesh for each link, in a random pose with its hand near the part."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.formats.robots import read_robot
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import direction, invert, rigid, rotation_about_z, transform
from perception.scene.config import RobotRanges
from perception.scene.description import Sphere

_VISIBLE_GROUPS = 3  # As in MuJoCo's viewer. Models keep their collision shapes in the later ones.
_PROBES, _TRIES = 64, 200


@dataclass(frozen=True, eq=False)
class Robot:
    model: Any
    links: list[Mesh]
    bodies: np.ndarray
    """(L,) each link's body in the model."""
    probes: np.ndarray
    """(L, N, 3) points on each link's surface, in its own frame."""
    hand: int
    """The link that is furthest along the chain."""


def _surface(model: Any, index: int) -> Any:
    """A geom as a trimesh in its own frame. None for planes and terrain."""
    import mujoco
    import trimesh

    kind, size = mujoco.mjtGeom(model.geom_type[index]).name.removeprefix("mjGEOM_").lower(), model.geom_size[index]
    if kind == "mesh":
        mesh = model.geom_dataid[index]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        return trimesh.Trimesh(vertices, faces, process=False)
    if kind in ("sphere", "ellipsoid"):
        return trimesh.creation.icosphere(2).apply_scale(size[0] if kind == "sphere" else size)
    if kind in ("cylinder", "capsule"):
        return getattr(trimesh.creation, kind)(radius=size[0], height=2 * size[1])
    return trimesh.creation.box(2 * size) if kind == "box" else None


def _link(model: Any, body: int) -> Mesh | None:
    from scipy.spatial.transform import Rotation

    vertices: list[np.ndarray] = []
    faces, colours = [], []
    for index in np.flatnonzero((model.geom_bodyid == body) & (model.geom_group < _VISIBLE_GROUPS)).tolist():
        material, surface = model.geom_matid[index], _surface(model, index)
        rgba = model.mat_rgba[material] if material >= 0 else model.geom_rgba[index]
        if surface is not None and rgba[3] > 0:
            turn = Rotation.from_quat(model.geom_quat[index], scalar_first=True)
            faces.append(surface.faces + sum(map(len, vertices)))
            vertices.append(turn.apply(np.array(surface.vertices)) + model.geom_pos[index])
            colours.append(np.tile(rgba[:3].clip(0, 1) * 255, (len(surface.vertices), 1)))
    if not vertices:
        return None
    points = np.concatenate(vertices)
    part = Part(points, np.concatenate(faces), float(np.linalg.norm(np.ptp(points, axis=0))))
    return Mesh(part, np.concatenate(colours).astype(np.uint8))


def link_meshes(model: Any) -> dict[int, Mesh]:
    """By body, each in its body's frame."""
    return {body: link for body in range(model.nbody) if (link := _link(model, body))}


def load_robot(path: Path) -> Robot:
    model = read_robot(path)[1]
    links = link_meshes(model)
    require(links, f"{path} has no visible shape. Give the robot's MJCF or URDF file.")
    return make_robot(model, links)


def make_robot(model: Any, links: dict[int, Mesh]) -> Robot:
    joints_above = [0]
    for body in range(1, model.nbody):
        joints_above.append(joints_above[model.body_parentid[body]] + model.body_jntnum[body])
    bodies, rng = np.array(list(links)), np.random.default_rng(0)
    probes = np.array([link.part.surface_points(_PROBES, rng) for link in links.values()])
    return Robot(model, list(links.values()), bodies, probes, int(np.take(joints_above, bodies).argmax()))


def _encloses(link: Mesh, world_from_link: np.ndarray, point: np.ndarray) -> bool:
    return bool(np.linalg.norm(transform(invert(world_from_link), point) - link.part.centre) < link.part.diameter / 2)


def pose_robot(
    robot: Robot, ranges: RobotRanges, parts: Sequence[Sphere], eye: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """`world_from_link` of each link, with the base on the ground and the hand near the first of `parts`.

    Empty if no pose was found that is clear of the ground, the parts and the camera at `eye` (3,).
    """
    import mujoco

    model, data = robot.model, mujoco.MjData(robot.model)
    (centre, radius), kinds = parts[0], mujoco.mjtJoint
    hinged = model.jnt_type == kinds.mjJNT_HINGE
    limited = model.jnt_limited.astype(bool) & (hinged | (model.jnt_type == kinds.mjJNT_SLIDE))
    limits = np.where(limited[:, None], model.jnt_range, (-np.pi, np.pi))[hinged | limited]
    moving = model.body_weldid[robot.bodies] != 0
    for _ in range(_TRIES):
        data.qpos[model.jnt_qposadr[hinged | limited]] = rng.uniform(*limits.T)
        mujoco.mj_kinematics(model, data)
        rotations, origins = data.xmat[robot.bodies].reshape(-1, 3, 3), data.xpos[robot.bodies]
        points = robot.probes @ rotations.transpose(0, 2, 1) + origins[:, None]
        tip = points[robot.hand, points[robot.hand, :, 2].argmin()]
        height = (tip[2] - centre[2]) / (2 * radius)
        if not ranges.height[0] <= height <= ranges.height[1] or (points[moving, :, 2] < 0).any():
            continue
        turn = rotation_about_z(rng.uniform(0, 2 * np.pi))
        aim = centre + direction(rng.uniform(0, 2 * np.pi), 0) * rng.uniform(*ranges.offset) * 2 * radius
        world_from_base = rigid(turn, (aim - turn @ tip) * (1, 1, 0))
        points = transform(world_from_base, points)
        if all(np.linalg.norm(points - middle, axis=-1).min() > reach for middle, reach in parts):
            poses = [world_from_base @ rigid(*pose) for pose in zip(rotations, origins, strict=True)]
            if not any(_encloses(link, pose, eye) for link, pose in zip(robot.links, poses, strict=True)):
                return poses
    return []
