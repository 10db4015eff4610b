"""Meshes and BOP's models_info.json."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.appearance import merged_appearance
from perception.formats.files import expecting, numbers, read_json, write_bytes, write_json
from perception.formats.images import write_image
from perception.formats.mesh_files import STEP_SUFFIXES, USD_SUFFIXES, read_mesh_file
from perception.geometry.part import Mesh, Part

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
_INFO_CONTENT = "an entry for each object id, as BOP's does"


def diameter_of(vertices: np.ndarray) -> float:
    from scipy.spatial import ConvexHull
    from scipy.spatial.distance import cdist

    hull = vertices[ConvexHull(vertices, qhull_options="QJ").vertices]
    hull = hull[:: 1 + len(hull) // 20_000]
    return float(max(cdist(hull[start : start + 500], hull).max() for start in range(0, len(hull), 500)))


def _guess_units(path: Path, diameter: float) -> str:
    if diameter < 1:
        return "m"
    require(
        diameter >= 20,
        f"{path} is {diameter:.3g} units across, which could be metres, centimetres, inches or millimetres. "
        "Say which with --units.",
    )
    return "mm"


def _own_id(path: Path) -> int | None:
    numbered = re.fullmatch(r"obj_(\d+)", path.stem)
    return int(numbered[1]) if numbered else None


def model_info(path: Path) -> dict[str, Any]:
    """A BOP model's entry in the models_info.json beside it. Empty for any other mesh."""
    info_path = path.with_name("models_info.json")
    with expecting(info_path, _INFO_CONTENT):
        return read_json(info_path).get(str(_own_id(path)), {}) if info_path.is_file() else {}


def read_mesh(path: Path, units: str | None = None, object_id: int | None = None) -> Mesh:
    """Reads a mesh into metres.

    A BOP model, `obj_NNNNNN.ply` beside a models_info.json, brings its id, units and symmetries.
    """
    (surfaces, in_metres, up), info = read_mesh_file(path), model_info(path)
    for surface in surfaces:
        surface.remove_unreferenced_vertices()
    with expecting(path.with_name("models_info.json"), _INFO_CONTENT):
        discrete = numbers(info.get("symmetries_discrete", []), -1, 4, 4)
        turns = [[turn["axis"], turn["offset"]] for turn in info.get("symmetries_continuous", [])]
        axes = numbers(turns, -1, 2, 3)
    vertices, firsts = (
        np.vstack([np.array(it.vertices, float) for it in surfaces]),
        np.cumsum([0, *(len(it.vertices) for it in surfaces)]),
    )
    faces = np.vstack([np.array(it.faces) + first for it, first in zip(surfaces, firsts, strict=False)])
    diameter = diameter_of(vertices)
    if units and path.suffix.lower() in USD_SUFFIXES + STEP_SUFFIXES and in_metres and units != "m":
        say(f"{path} states its own units, so --units {units} is not used.")
        units = "m"
    units = units or ("mm" if info else "m" if in_metres else _guess_units(path, diameter))
    scale = METRES_PER_UNIT[units]
    require(
        0.002 <= diameter * scale <= 5,
        f"{path}, read in {units}, is {diameter * scale:.3g} m across; parts from 2 mm to 5 m work. "
        "Give the right --units.",
    )
    discrete[:, :3, 3] *= scale
    axes[:, 1] *= scale
    number = next(choice for choice in (object_id, _own_id(path), 1) if choice is not None)
    part = Part(vertices * scale, faces, diameter * scale, number, discrete, axes)
    return Mesh(part, **merged_appearance(surfaces), up=up)


def model_path(folder: Path, object_id: int) -> Path:
    return folder / f"obj_{object_id:06d}.ply"


def write_models(folder: Path, *meshes: Mesh) -> Path:
    """Writes BOP's `models/` folder, in millimetres, and returns the first mesh's path."""
    write_json(folder / "models_info.json", {str(mesh.part.object_id): _write_model(folder, mesh) for mesh in meshes})
    return model_path(folder, meshes[0].part.object_id)


def _write_model(folder: Path, mesh: Mesh) -> dict[str, Any]:
    import trimesh

    part = mesh.part
    path = model_path(folder, part.object_id)
    stored = trimesh.Trimesh(part.vertices * 1000, part.faces, process=False)
    header = b"element vertex"
    if mesh.texture is not None and mesh.uv is not None:
        write_image(path.with_suffix(".png"), mesh.texture)
        u, v = (mesh.uv * (1, -1) + (0, 1)).astype(np.float32).T
        stored.vertex_attributes.update(texture_u=u, texture_v=v)
        header = f"comment TextureFile {path.stem}.png\n".encode() + header
    elif mesh.colours is not None:
        stored.visual.vertex_colors = mesh.colours
    write_bytes(path, stored.export(file_type="ply", vertex_normal=True).replace(b"element vertex", header, 1))
    info: dict[str, Any] = {"diameter": part.diameter * 1000}
    for axis, low, size in zip("xyz", stored.bounds[0], stored.extents, strict=True):
        info |= {f"min_{axis}": float(low), f"size_{axis}": float(size)}
    if len(part.discrete_symmetries):
        discrete = part.discrete_symmetries.copy()
        discrete[:, :3, 3] *= 1000
        info["symmetries_discrete"] = discrete.reshape(-1, 16).tolist()
    if len(part.symmetry_axes):
        info["symmetries_continuous"] = [
            {"axis": axis.tolist(), "offset": (point * 1000).tolist()} for axis, point in part.symmetry_axes
        ]
    return info
