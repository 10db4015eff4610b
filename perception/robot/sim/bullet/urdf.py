"""Writes parts of a compiled MuJoCo model as URDF elements."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import mujoco
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from perception.errors import UserError
from perception.geometry.poses import rigid
from perception.robot.model.skeleton import pose_from_quaternion

ROOT_LINK = "root"

_TABLE_SIZE = (10.0, 10.0, 1.0)  # Metres, of the box that stands for a plane.


def new_urdf() -> Element:
    """A URDF with one massless link, ROOT_LINK."""
    urdf = Element("robot", name="body")
    add_link(urdf, ROOT_LINK)
    return urdf


def add_link(urdf: Element, name: str) -> Element:
    """Adds a massless link. PyBullet would give 1 kg to a link that states no mass."""
    link = SubElement(urdf, "link", name=name)
    set_inertial(link, np.eye(4), 0.0, np.zeros(3))
    return link


def add_joint(urdf: Element, name: str, kind: str, parent: str, child: str, parent_from_child: np.ndarray) -> Element:
    joint = SubElement(urdf, "joint", name=name, type=kind)
    SubElement(joint, "parent", link=parent)
    SubElement(joint, "child", link=child)
    _add_origin(joint, parent_from_child)
    return joint


def attach_link(urdf: Element, name: str, parent: str, parent_from_link: np.ndarray) -> Element:
    """Adds a massless link, on a fixed joint of the same name."""
    add_joint(urdf, name, "fixed", parent, name, parent_from_link)
    return add_link(urdf, name)


def set_inertial(link: Element, link_from_inertial: np.ndarray, mass: float, principal_inertias: np.ndarray) -> None:
    for earlier in link.findall("inertial"):
        link.remove(earlier)
    inertial = SubElement(link, "inertial")
    _add_origin(inertial, link_from_inertial)
    SubElement(inertial, "mass", value=as_text([mass]))
    ixx, iyy, izz = as_text(principal_inertias).split()
    SubElement(inertial, "inertia", ixx=ixx, iyy=iyy, izz=izz, ixy="0", ixz="0", iyz="0")


def copy_inertial(link: Element, model: mujoco.MjModel, body: int, link_from_body: np.ndarray) -> None:
    """Gives `link` the mass and the inertia of the model's `body`."""
    link_from_inertial = link_from_body @ body_from_inertial(model, body)
    set_inertial(link, link_from_inertial, model.body_mass[body], model.body_inertia[body])


def body_from_inertial(model: mujoco.MjModel, body: int) -> np.ndarray:
    """(4, 4) the body's centre of mass and its principal axes."""
    return pose_from_quaternion(model.body_ipos[body], model.body_iquat[body])


def attach_geom(
    urdf: Element, model: mujoco.MjModel, geom: int, parent: str, parent_from_body: np.ndarray, folder: Path
) -> None:
    """Adds a geom as a link of its own, since PyBullet has one friction for each link. Meshes go into `folder`."""
    parent_from_geom = parent_from_body @ pose_from_quaternion(model.geom_pos[geom], model.geom_quat[geom])
    link = attach_link(urdf, geom_link_name(geom), parent, parent_from_geom)
    collision = SubElement(link, "collision")
    geometry = SubElement(collision, "geometry")
    size = model.geom_size[geom]
    kind = mujoco.mjtGeom(model.geom_type[geom]).name.removeprefix("mjGEOM_").lower()
    if kind == "plane":
        _add_origin(collision, rigid(translation=np.array([0, 0, -_TABLE_SIZE[2] / 2])))
        SubElement(geometry, "box", size=as_text(_TABLE_SIZE))
    elif kind == "box":
        SubElement(geometry, "box", size=as_text(2 * size))
    elif kind == "sphere":
        SubElement(geometry, "sphere", radius=as_text(size[:1]))
    elif kind in ("cylinder", "capsule"):
        SubElement(geometry, kind, radius=as_text(size[:1]), length=as_text(2 * size[1:2]))
    elif kind == "mesh":
        SubElement(geometry, "mesh", filename=str(_write_mesh(model, model.geom_dataid[geom], folder)))
    else:
        raise UserError(f"The task has a shape of the type {kind}, which a URDF cannot hold. Make it a mesh.")


def geom_link_name(geom: int) -> str:
    return f"geom {geom}"


def as_text(values: Iterable[float]) -> str:
    return " ".join(repr(float(value)) for value in values)


def _add_origin(element: Element, pose: np.ndarray) -> None:
    roll_pitch_yaw = Rotation.from_matrix(pose[:3, :3]).as_euler("xyz", suppress_warnings=True)
    SubElement(element, "origin", xyz=as_text(pose[:3, 3]), rpy=as_text(roll_pitch_yaw))


def _write_mesh(model: mujoco.MjModel, mesh: int, folder: Path) -> Path:
    """Writes an OBJ file, once. Both simulators collide its convex hull."""
    path = folder / f"mesh{mesh}.obj"
    if not path.exists():
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]
        trimesh.Trimesh(vertices, faces).export(path)
    return path
