"""Reads the meshes of a robot's links that MuJoCo cannot: COLLADA, ASCII STL and large STL."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import one_line
from perception.formats.mesh_files import read_mesh_file

if TYPE_CHECKING:
    from collada.material import Material
    from mujoco import MjsMesh

LINK_MESH_SUFFIXES = (".dae", ".obj", ".stl")

Colour = tuple[float, ...]
"""Red, green and blue, from 0 to 1."""

_MUJOCO_MAX_STL_FACES = 200_000
_STL_TITLE_BYTES = 80
_STL_HEADER_BYTES = 84
_STL_TRIANGLE_BYTES = 50
_LFS_POINTER = b"version https://git-lfs"
_MIN_VERTICES = 4  # MuJoCo refuses a mesh with fewer.


class Surface(NamedTuple):
    triangles: np.ndarray
    """(F, 3, 3) the corners of each face, before the scale that the robot's file gives."""
    colour: Colour | None = None


def convert_mesh(path: Path) -> list[Surface] | None:
    """The file's surfaces, one for each colour, or None if MuJoCo reads the file itself."""
    with path.open("rb") as file:
        header = file.read(_STL_HEADER_BYTES)
    require(not header.startswith(_LFS_POINTER), f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    require(header, f"{path} is empty. Copy or export it again.")
    suffix = path.suffix.lower()
    if suffix == ".dae":
        return _read_collada(path)
    if suffix != ".stl":
        return None

    face_count = int.from_bytes(header[_STL_TITLE_BYTES:], "little")
    binary_size = _STL_HEADER_BYTES + _STL_TRIANGLE_BYTES * face_count
    size = path.stat().st_size
    if size == binary_size and face_count <= _MUJOCO_MAX_STL_FACES:
        return None
    is_binary = header.endswith(b"\0") and not header.startswith((b"\xff\xfe", b"\xfe\xff"))
    require(
        not is_binary or size >= binary_size,
        f"{path} is cut short: it has {size:,} of its {binary_size:,} bytes. Copy or export it again.",
    )
    return [Surface(np.concatenate([surface.triangles for surface in read_mesh_file(path).surfaces]))]


def embed_surfaces(mesh: "MjsMesh", surfaces: list[Surface]) -> None:
    """Gives a mesh of MuJoCo's these surfaces, in place of a file."""
    import trimesh

    corners = np.concatenate([surface.triangles for surface in surfaces]).reshape(-1, 3)
    first_uses, vertex_of_corner = trimesh.grouping.unique_rows(corners)
    mesh.file = ""
    mesh.content_type = ""
    mesh.uservert = corners[first_uses].ravel()
    mesh.userface = vertex_of_corner


def _read_collada(path: Path) -> list[Surface]:
    """Applies the file's unit and its nodes' transforms.

    Its `up_axis` is ignored, as RViz, MoveIt and Gazebo ignore it: a link's mesh is drawn in the link's own axes.
    """
    import collada
    from collada.common import DaeBrokenRefError, DaeUnsupportedError

    triangles_by_colour = defaultdict(list)
    try:
        document = collada.Collada(str(path), ignore=[DaeUnsupportedError, DaeBrokenRefError])
        metres_per_unit = document.assetInfo.unitmeter or 1.0
        for geometry in document.scene.objects("geometry") if document.scene else ():
            is_mirrored = np.linalg.det(geometry.matrix[:3, :3]) < 0
            for primitive in geometry.primitives():
                if isinstance(primitive, collada.lineset.BoundLineSet) or len(primitive) == 0:
                    continue
                faces = primitive.triangleset() if hasattr(primitive, "triangleset") else primitive
                indices = faces.vertex_index[:, ::-1] if is_mirrored else faces.vertex_index
                triangles_by_colour[_diffuse_colour(primitive.material)].append(faces.vertex[indices] * metres_per_unit)
    except Exception as error:  # pycollada raises whatever it happens to meet.
        raise UserError(f"{path} could not be read as COLLADA ({one_line(error)}). Export it again.") from error

    surfaces = [Surface(np.concatenate(pieces), colour) for colour, pieces in triangles_by_colour.items()]
    surfaces = [surface for surface in surfaces if _has_enough_vertices(surface)]
    require(surfaces, f"{path} has no triangles in its scene. Export it again.")
    return surfaces


def _has_enough_vertices(surface: Surface) -> bool:
    corners = surface.triangles.reshape(-1, 3)
    return len(corners) > 100 or len(np.unique(corners, axis=0)) >= _MIN_VERTICES


def _diffuse_colour(material: "Material | None") -> Colour | None:
    """None for a texture, or where there is no material."""
    diffuse = material.effect.diffuse if material else None
    return diffuse[:3] if isinstance(diffuse, tuple) else None
