"""Reads a part's mesh into metres, and reads and writes BOP's `models/` folder with its models_info.json."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from perception.console import say, say_once
from perception.errors import require
from perception.formats.appearance import flip_v, merged_appearance
from perception.formats.bop import MM_PER_METRE
from perception.formats.files import expecting, numbers, read_json, write_bytes, write_json
from perception.formats.images import write_image
from perception.formats.mesh_files import GLTF_SUFFIXES, read_mesh_file
from perception.geometry.part import Mesh, Part

if TYPE_CHECKING:
    from trimesh import Trimesh

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}

_MODELS_INFO = "models_info.json"
_MODELS_INFO_CONTENT = "an entry for each object id, as BOP's does"
_DEFAULT_OBJECT_ID = 1
_MIN_DIAMETER = 0.002  # Metres.
_MAX_DIAMETER = 5  # Metres.
_METRES_BELOW = 1  # A mesh with a smaller diameter, in unknown units, is taken to be in metres.
_MILLIMETRES_FROM = 20  # One with at least this diameter is taken to be in millimetres.
_MAX_HULL_POINTS = 20_000  # The diameter takes time in the square of this.
_DISTANCE_ROWS = 500  # Of the distance matrix that are in memory at once.


class ContinuousSymmetry(TypedDict):
    """An axis about which any rotation leaves the part unchanged."""

    axis: list[float]
    offset: list[float]
    """A point on the axis."""


class ModelInfo(TypedDict, total=False):
    """One part's entry in models_info.json. Lengths are in the mesh's units, which BOP fixes as millimetres."""

    diameter: float
    min_x: float
    size_x: float
    min_y: float
    size_y: float
    min_z: float
    size_z: float
    symmetries_discrete: list[list[float]]
    """Each is a 4 x 4 transform, row by row."""
    symmetries_continuous: list[ContinuousSymmetry]


def diameter_of(vertices: np.ndarray) -> float:
    """The largest distance between two of the (V, 3) vertices. A very large convex hull is subsampled."""
    from scipy.spatial import ConvexHull
    from scipy.spatial.distance import cdist

    hull = vertices[ConvexHull(vertices, qhull_options="QJ").vertices]  # QJ lets it take a flat mesh.
    stride = 1 + len(hull) // _MAX_HULL_POINTS
    hull = hull[::stride]
    starts = range(0, len(hull), _DISTANCE_ROWS)
    return float(max(cdist(hull[start : start + _DISTANCE_ROWS], hull).max() for start in starts))


def model_path(folder: Path, object_id: int) -> Path:
    return folder / f"obj_{object_id:06d}.ply"


def model_info(path: Path) -> ModelInfo:
    """Reads a BOP model's entry in the models_info.json beside it. It is empty for any other mesh."""
    info_path = path.with_name(_MODELS_INFO)
    if not info_path.is_file():
        return {}
    with expecting(info_path, _MODELS_INFO_CONTENT):
        return read_json(info_path).get(str(_object_id_in_name(path)), {})


def read_mesh(path: Path, units: str | None = None, object_id: int | None = None) -> Mesh:
    """Reads a mesh into metres, in its own origin and axes.

    A BOP model, which is `obj_NNNNNN.ply` beside a models_info.json, brings its id, units and symmetries.

    Args:
        path: The mesh file.
        units: A key of `METRES_PER_UNIT`. By default they come from the format, or are guessed from the size.
        object_id: By default the number in a BOP model's name, or else 1.
    """
    mesh_file = read_mesh_file(path)
    info = model_info(path)
    for surface in mesh_file.surfaces:
        surface.remove_unreferenced_vertices()
    discrete_symmetries, symmetry_axes = _read_symmetries(info, path)
    vertices, faces = _concatenate(mesh_file.surfaces)
    diameter = diameter_of(vertices)

    units = _choose_units(path, units, is_bop_model=bool(info), in_metres=mesh_file.in_metres, diameter=diameter)
    scale = METRES_PER_UNIT[units]
    require(
        _MIN_DIAMETER <= diameter * scale <= _MAX_DIAMETER,
        f"{path}, read in {units}, is {diameter * scale:.3g} m across; parts from 2 mm to 5 m work. "
        "Give the right --units.",
    )
    discrete_symmetries[:, :3, 3] *= scale
    symmetry_axes[:, 1] *= scale

    if object_id is None:
        object_id = _object_id_in_name(path)
    if object_id is None:
        object_id = _DEFAULT_OBJECT_ID
    part = Part(vertices * scale, faces, diameter * scale, object_id, discrete_symmetries, symmetry_axes)
    appearance = merged_appearance(mesh_file.surfaces)
    return Mesh(part, colours=appearance.colours, texture=appearance.texture, uv=appearance.uv, up=mesh_file.up)


def _object_id_in_name(path: Path) -> int | None:
    match = re.fullmatch(r"obj_(\d+)", path.stem)
    return int(match[1]) if match else None


def _read_symmetries(info: ModelInfo, mesh_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (S, 4, 4) discrete symmetries, and the (A, 2, 3) direction and point of each axis of symmetry."""
    with expecting(mesh_path.with_name(_MODELS_INFO), _MODELS_INFO_CONTENT):
        discrete = numbers(info.get("symmetries_discrete", []), -1, 4, 4)
        axes = [[symmetry["axis"], symmetry["offset"]] for symmetry in info.get("symmetries_continuous", [])]
        return discrete, numbers(axes, -1, 2, 3)


def _concatenate(surfaces: Sequence["Trimesh"]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (V, 3) vertices and (F, 3) faces of all the surfaces together."""
    vertices = []
    faces = []
    vertex_count = 0
    for surface in surfaces:
        vertices.append(np.array(surface.vertices, float))
        faces.append(np.array(surface.faces) + vertex_count)
        vertex_count += len(surface.vertices)
    return np.vstack(vertices), np.vstack(faces)


def _choose_units(path: Path, given: str | None, *, is_bop_model: bool, in_metres: bool, diameter: float) -> str:
    if given:
        # glTF is in metres by its specification too, but exporters break that rule, so the user may override it.
        states_units = in_metres and path.suffix.lower() not in GLTF_SUFFIXES
        if states_units and given != "m":
            say(f"{path} states its own units, so --units {given} is not used.")
            return "m"
        return given
    if is_bop_model:
        return "mm"
    if in_metres:
        return "m"
    require(
        diameter < _METRES_BELOW or diameter >= _MILLIMETRES_FROM,
        f"{path} is {diameter:.3g} units across, which could be metres, centimetres, inches or millimetres. "
        "Say which with --units.",
    )
    units, name = ("m", "metres") if diameter < _METRES_BELOW else ("mm", "millimetres")
    size = 1000 * METRES_PER_UNIT[units] * diameter
    say_once(f"{path} states no units, so {name} are a guess. If it is not {size:.0f} mm across, give --units.")
    return units


def write_models(folder: Path, *meshes: Mesh) -> Path:
    """Writes BOP's `models/` folder, in millimetres, and returns the first mesh's path."""
    infos = {}
    for mesh in meshes:
        object_id = mesh.part.object_id
        bounds = _write_ply(model_path(folder, object_id), mesh)
        infos[str(object_id)] = _describe_model(mesh.part, bounds)
    write_json(folder / _MODELS_INFO, infos)
    return model_path(folder, meshes[0].part.object_id)


def _write_ply(path: Path, mesh: Mesh) -> np.ndarray:
    """Writes a mesh, and its texture beside it. Returns the (2, 3) corners of its bounding box, in millimetres."""
    import trimesh

    stored = trimesh.Trimesh(mesh.part.vertices * MM_PER_METRE, mesh.part.faces, process=False)
    texture_comment = b""
    if mesh.texture is not None and mesh.uv is not None:
        write_image(path.with_suffix(".png"), mesh.texture)
        uv = flip_v(mesh.uv).astype(np.float32)
        stored.vertex_attributes.update(texture_u=uv[:, 0], texture_v=uv[:, 1])
        texture_comment = f"comment TextureFile {path.stem}.png\n".encode()
    elif mesh.colours is not None:
        stored.visual.vertex_colors = mesh.colours
    content = stored.export(file_type="ply", vertex_normal=True)
    write_bytes(path, content.replace(b"element vertex", texture_comment + b"element vertex", 1))
    return stored.bounds


def _describe_model(part: Part, bounds: np.ndarray) -> ModelInfo:
    low, high = bounds
    size = high - low
    info = ModelInfo(
        diameter=part.diameter * MM_PER_METRE,
        min_x=float(low[0]),
        size_x=float(size[0]),
        min_y=float(low[1]),
        size_y=float(size[1]),
        min_z=float(low[2]),
        size_z=float(size[2]),
    )
    if len(part.discrete_symmetries):
        discrete = part.discrete_symmetries.copy()
        discrete[:, :3, 3] *= MM_PER_METRE
        info["symmetries_discrete"] = discrete.reshape(-1, 16).tolist()
    if len(part.symmetry_axes):
        info["symmetries_continuous"] = [
            {"axis": axis.tolist(), "offset": (point * MM_PER_METRE).tolist()} for axis, point in part.symmetry_axes
        ]
    return info
