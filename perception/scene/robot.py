"""The user's robot as an occluder in training images: one mesh for each link, posed with its hand near the part."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perception.errors import require
from perception.formats.robots import read_robot
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import direction, invert, rigid, rotation_about_z, transform
from perception.scene.config import RobotRanges
from perception.scene.description import Sphere

if TYPE_CHECKING:
    from mujoco import MjModel
    from trimesh import Trimesh

_VISIBLE_GEOM_GROUPS = 3  # As in MuJoCo's viewer. Models keep their collision shapes in the later groups.
_POINTS_PER_LINK = 64
_POSE_TRIES = 200


@dataclass(frozen=True, eq=False)
class Robot:
    model: "MjModel"
    links: list[Mesh]
    """The visual mesh of each of the L links, in the link's frame."""
    body_ids: np.ndarray
    """(L,) each link's body in `model`."""
    surface_points: np.ndarray
    """(L, N, 3) points on each link's surface in the link's frame, for collision checks."""
    hand: int
    """The index of the link that has the most joints between it and the base."""


def load_robot(path: Path) -> Robot:
    """Reads an MJCF or URDF file."""
    _, model = read_robot(path)
    links = link_meshes(model)
    require(links, f"{path} has no visible shape. Give the robot's MJCF or URDF file.")
    return make_robot(model, links)


def make_robot(model: "MjModel", links: dict[int, Mesh]) -> Robot:
    """`links` are the visual meshes by body id, as `link_meshes` returns them."""
    joints_from_base = [0]
    for body_id in range(1, model.nbody):
        parent_id = model.body_parentid[body_id]
        joints_from_base.append(joints_from_base[parent_id] + model.body_jntnum[body_id])
    body_ids = np.array(list(links))
    hand = int(np.take(joints_from_base, body_ids).argmax())

    rng = np.random.default_rng(0)
    surface_points = np.array([link.part.surface_points(_POINTS_PER_LINK, rng) for link in links.values()])
    return Robot(model, list(links.values()), body_ids, surface_points, hand)


def link_meshes(model: "MjModel") -> dict[int, Mesh]:
    """The visual mesh of each body that has one, by body id and in the body's frame."""
    links = {}
    for body_id in range(model.nbody):
        link = _link_mesh(model, body_id)
        if link is not None:
            links[body_id] = link
    return links


def _link_mesh(model: "MjModel", body_id: int) -> Mesh | None:
    """A body's visible geoms as one mesh with vertex colours, or None if it has none."""
    from scipy.spatial.transform import Rotation

    vertices = []
    faces = []
    colours = []
    vertex_count = 0
    is_visible = (model.geom_bodyid == body_id) & (model.geom_group < _VISIBLE_GEOM_GROUPS)
    for geom_id in np.flatnonzero(is_visible).tolist():
        surface = _geom_surface(model, geom_id)
        material_id = model.geom_matid[geom_id]
        rgba = model.mat_rgba[material_id] if material_id >= 0 else model.geom_rgba[geom_id]
        if surface is None or rgba[3] <= 0:
            continue
        body_from_geom = Rotation.from_quat(model.geom_quat[geom_id], scalar_first=True)
        vertices.append(body_from_geom.apply(np.array(surface.vertices)) + model.geom_pos[geom_id])
        faces.append(surface.faces + vertex_count)
        colours.append(np.tile(rgba[:3].clip(0, 1) * 255, (len(surface.vertices), 1)))
        vertex_count += len(surface.vertices)
    if not vertices:
        return None

    all_vertices = np.concatenate(vertices)
    box_diagonal = float(np.linalg.norm(np.ptp(all_vertices, axis=0)))
    part = Part(all_vertices, np.concatenate(faces), box_diagonal)
    return Mesh(part, np.concatenate(colours).astype(np.uint8))


def _geom_surface(model: "MjModel", geom_id: int) -> "Trimesh | None":
    """A geom as a triangle mesh in the geom's frame, or None for planes and terrain."""
    import mujoco
    import trimesh

    size = model.geom_size[geom_id]
    match mujoco.mjtGeom(model.geom_type[geom_id]):
        case mujoco.mjtGeom.mjGEOM_MESH:
            mesh_id = model.geom_dataid[geom_id]
            first_vertex = model.mesh_vertadr[mesh_id]
            first_face = model.mesh_faceadr[mesh_id]
            vertices = model.mesh_vert[first_vertex : first_vertex + model.mesh_vertnum[mesh_id]]
            faces = model.mesh_face[first_face : first_face + model.mesh_facenum[mesh_id]]
            return trimesh.Trimesh(vertices, faces, process=False)
        case mujoco.mjtGeom.mjGEOM_SPHERE:
            return trimesh.creation.icosphere(2).apply_scale(size[0])
        case mujoco.mjtGeom.mjGEOM_ELLIPSOID:
            return trimesh.creation.icosphere(2).apply_scale(size)
        case mujoco.mjtGeom.mjGEOM_CYLINDER:
            return trimesh.creation.cylinder(radius=size[0], height=2 * size[1])
        case mujoco.mjtGeom.mjGEOM_CAPSULE:
            return trimesh.creation.capsule(radius=size[0], height=2 * size[1])
        case mujoco.mjtGeom.mjGEOM_BOX:
            return trimesh.creation.box(2 * size)
    return None


def pose_robot(
    robot: Robot, ranges: RobotRanges, parts: Sequence[Sphere], camera_position: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Samples each link's `world_from_link` (4, 4), with the base on the ground and the hand near the first part.

    Poses are rejected until one is clear of the ground, the `parts` and `camera_position` (3,). The list is empty
    if none is found.
    """
    import mujoco

    model = robot.model
    data = mujoco.MjData(model)
    target = parts[0]
    qpos_indices, limits = _joint_limits(model)
    is_moving_link = model.body_weldid[robot.body_ids] != 0

    for _ in range(_POSE_TRIES):
        data.qpos[qpos_indices] = rng.uniform(limits[:, 0], limits[:, 1])
        mujoco.mj_kinematics(model, data)
        rotations = data.xmat[robot.body_ids].reshape(-1, 3, 3)
        origins = data.xpos[robot.body_ids]
        points_in_base = robot.surface_points @ rotations.transpose(0, 2, 1) + origins[:, None]

        hand_points = points_in_base[robot.hand]
        hand_tip = hand_points[hand_points[:, 2].argmin()]
        tip_height = (hand_tip[2] - target.centre[2]) / (2 * target.radius)
        if not ranges.height[0] <= tip_height <= ranges.height[1]:
            continue
        if (points_in_base[is_moving_link, :, 2] < 0).any():
            continue

        world_from_base = _sample_base_pose(hand_tip, target, ranges, rng)
        points_in_world = transform(world_from_base, points_in_base)
        if not all(_is_clear_of(points_in_world, part) for part in parts):
            continue
        poses = [world_from_base @ rigid(rotation, origin) for rotation, origin in zip(rotations, origins, strict=True)]
        if not any(_encloses(link, pose, camera_position) for link, pose in zip(robot.links, poses, strict=True)):
            return poses
    return []


def _joint_limits(model: "MjModel") -> tuple[np.ndarray, np.ndarray]:
    """The `qpos` indices (J,) and limits (J, 2) of the joints to sample: hinges, and slides that have limits."""
    import mujoco

    is_hinge = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
    is_slide = model.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE
    is_limited = model.jnt_limited.astype(bool) & (is_hinge | is_slide)
    is_sampled = is_hinge | is_limited
    limits = np.where(is_limited[:, None], model.jnt_range, (-np.pi, np.pi))
    return model.jnt_qposadr[is_sampled], limits[is_sampled]


def _sample_base_pose(
    hand_tip: np.ndarray, target: Sphere, ranges: RobotRanges, rng: np.random.Generator
) -> np.ndarray:
    """`world_from_base` on the ground, which brings `hand_tip` (3,) of the base frame to near the target."""
    rotation = rotation_about_z(rng.uniform(0, 2 * np.pi))
    heading = direction(rng.uniform(0, 2 * np.pi), 0)
    offset_diameters = rng.uniform(*ranges.offset)
    tip_in_world = target.centre + heading * offset_diameters * 2 * target.radius
    translation = (tip_in_world - rotation @ hand_tip) * (1, 1, 0)
    return rigid(rotation, translation)


def _is_clear_of(points: np.ndarray, sphere: Sphere) -> bool:
    return bool(np.linalg.norm(points - sphere.centre, axis=-1).min() > sphere.radius)


def _encloses(link: Mesh, world_from_link: np.ndarray, point: np.ndarray) -> bool:
    """Whether a point (3,) of the world frame is inside a link's bounding sphere."""
    point_in_link = transform(invert(world_from_link), point)
    return bool(np.linalg.norm(point_in_link - link.part.centre) < link.part.diameter / 2)
