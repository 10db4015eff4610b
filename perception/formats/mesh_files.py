"""Reads a mesh file of any supported format as trimesh surfaces, each with one material."""

import codecs
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import UTF16_BOMS, require_file
from perception.formats.gltf import Gltf
from perception.formats.images import IMAGE_SUFFIXES, DamagedImage, read_image
from perception.formats.text_meshes import (
    check_ascii_ply,
    has_concave_polygon,
    prepare_obj,
    read_off,
    require_whole,
    split_concave_ply_polygons,
)

if TYPE_CHECKING:
    from trimesh import Scene, Trimesh

USD_SUFFIXES = (".usd", ".usda", ".usdc", ".usdz")
STEP_SUFFIXES = (".step", ".stp")
GLTF_SUFFIXES = (".glb", ".gltf")
MESH_SUFFIXES = (*GLTF_SUFFIXES, ".3mf", ".dae", ".obj", ".off", ".ply", ".stl", *USD_SUFFIXES, *STEP_SUFFIXES)

MAX_TRIANGLES = 5_000_000
_MIN_TRIANGLES = 4  # A tetrahedron's.
_MAX_BYTES = 400 * MAX_TRIANGLES  # ASCII STL is the longest form.

# A binary STL file is a title, the number of triangles, and then the triangles.
_STL_TITLE_BYTES = 80
_STL_HEADER_BYTES = 84
_STL_TRIANGLE_BYTES = 50

_PLY_FORMAT_WITHIN = 200  # Bytes from the start of the file.
_PLY_FACE_COUNT_WITHIN = 10_000

_METRES_PER_3MF_UNIT = {
    "micron": 1e-6,
    "millimeter": 1e-3,
    "centimeter": 0.01,
    "inch": 0.0254,
    "foot": 0.3048,
    "meter": 1,
}
_NO_MATERIAL_NAMES = (b"None", b"(null)")  # What exporters select for faces that have no material.
_STEP_LINEAR_DEFLECTION = 0.05  # OpenCASCADE's limit on the distance between the triangles and the true surface.
_STEP_ANGULAR_DEFLECTION = 0.3  # Radians.


class MeshFile(NamedTuple):
    """The content of a mesh file."""

    surfaces: list["Trimesh"]
    in_metres: bool = False
    """Whether the format fixes its units, and the surfaces have been brought to metres."""
    up: str = "z"
    """The axis that points up."""


def read_mesh_file(path: Path) -> MeshFile:
    """Reads a mesh file, and refuses one that is too large, empty or broken."""
    require_file(path)
    suffix = path.suffix.lower()
    require(
        suffix in MESH_SUFFIXES,
        f"{path} is not a mesh format that can be read. Export it as one of {', '.join(MESH_SUFFIXES)}.",
    )
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over {_MAX_BYTES / 1e9:g} GB. Decimate it.")

    if suffix in USD_SUFFIXES:
        from perception.formats.usd_meshes import read_usd

        mesh_file = read_usd(path)
    elif suffix in STEP_SUFFIXES:
        mesh_file = MeshFile(_load_gltf(path, _step_as_glb(path)), in_metres=True)
    elif suffix in GLTF_SUFFIXES:
        mesh_file = MeshFile(_load_gltf(path, path.read_bytes()), in_metres=True, up="y")
    elif suffix == ".dae":
        mesh_file = _read_collada(path)
    elif suffix == ".3mf":
        mesh_file = _read_3mf(path)
    elif suffix == ".off":
        mesh_file = MeshFile([read_off(path, _normalized_text(path.read_bytes()))])
    else:
        mend = partial(split_concave_ply_polygons, path) if suffix == ".ply" else None
        mesh_file = MeshFile(_load_surfaces(path, _prepared_content(path), suffix.removeprefix("."), mend))
    _check_surfaces(path, mesh_file.surfaces)
    return mesh_file


def _check_triangle_count(path: Path, count: int) -> None:
    require(count <= MAX_TRIANGLES, f"{path} has {count:,} triangles, and the limit is {MAX_TRIANGLES:,}. Decimate it.")


def _check_surfaces(path: Path, surfaces: list["Trimesh"]) -> None:
    count = sum(len(surface.faces) for surface in surfaces)
    _check_triangle_count(path, count)
    require(count >= _MIN_TRIANGLES, f"{path} has no triangles. Export a surface mesh, not points or curves.")
    broken = f"{path} has broken vertices or faces. Export it again."
    for surface in surfaces:
        require(np.isfinite(surface.vertices).all(), broken)
        require(surface.faces.min() >= 0 and surface.faces.max() < len(surface.vertices), broken)
    require(sum(surface.area for surface in surfaces) > 0, broken)


def _load_gltf(path: Path, content: bytes) -> list["Trimesh"]:
    gltf = Gltf(path, content)
    return _load_surfaces(path, gltf.content(), gltf.file_type, gltf.paint)


def _read_collada(path: Path) -> MeshFile:
    import collada

    surfaces = _load_surfaces(path, path.read_bytes(), "dae")
    document = collada.Collada(str(path), ignore=[collada.DaeError])
    for geometry in document.geometries:
        for primitive in geometry.primitives:
            if isinstance(primitive, collada.polylist.Polylist) and len(primitive):
                is_concave = has_concave_polygon(primitive.vertex[primitive.vertex_index], primitive.vcounts)
                require(not is_concave, f"{path} has concave polygons. Export it as triangles.")
    for surface in surfaces:
        surface.apply_scale(document.assetInfo.unitmeter or 1.0)
    return MeshFile(surfaces, in_metres=True, up=str(document.assetInfo.upaxis or "y")[0].lower())


def _read_3mf(path: Path) -> MeshFile:
    """trimesh reads none of its colours."""
    surfaces = _load_surfaces(path, path.read_bytes(), "3mf")
    for surface in surfaces:
        units = str(surface.units).removesuffix("s")
        require(units in _METRES_PER_3MF_UNIT, f"{path} has the unknown unit {units}. Export it again.")
        surface.apply_scale(_METRES_PER_3MF_UNIT[units])
    return MeshFile(surfaces, in_metres=True)


def _step_as_glb(path: Path) -> bytes:
    try:
        import cascadio
    except ImportError as error:
        raise UserError(f"{path} is STEP, which needs an extra. Install it with `pip install cascadio`.") from error
    content = cascadio.load(
        path.read_bytes(),
        tol_linear=_STEP_LINEAR_DEFLECTION,
        tol_angular=_STEP_ANGULAR_DEFLECTION,
        include_materials=True,
    )
    require(content, f"{path} could not be read as STEP. Export it again, as solids or surfaces.")
    return content


def _prepared_content(path: Path) -> bytes:
    """A file's bytes in a form that trimesh reads correctly. A header with too many triangles is refused at once."""
    suffix = path.suffix.lower()
    content = path.read_bytes()
    if suffix == ".ply":
        face_count = re.search(rb"element face (\d+)", content[:_PLY_FACE_COUNT_WITHIN])
        if face_count:
            _check_triangle_count(path, int(face_count[1]))
        if b"format binary" in content[:_PLY_FORMAT_WITHIN]:
            return content
    elif suffix == ".stl":
        triangle_count = int.from_bytes(content[_STL_TITLE_BYTES:_STL_HEADER_BYTES], "little")
        length = _STL_HEADER_BYTES + _STL_TRIANGLE_BYTES * triangle_count
        # The count's highest byte is zero, which text has only in UTF-16.
        has_count = content[_STL_HEADER_BYTES - 1 : _STL_HEADER_BYTES] == b"\0" and not content.startswith(UTF16_BOMS)
        if has_count or len(content) == length:
            _check_triangle_count(path, triangle_count)
            require_whole(len(content) >= length, path)
            return content[:length]

    text = _normalized_text(content)
    if suffix == ".obj":
        return _with_material_selected(path, prepare_obj(path, text))
    if suffix == ".ply" and text.startswith(b"ply"):
        check_ascii_ply(path, text)
    elif suffix == ".stl":
        lowered = text.lower()
        require_whole(lowered.rfind(b"endsolid") >= lowered.rfind(b"facet normal"), path)
    return text


def _normalized_text(content: bytes) -> bytes:
    """Converts UTF-16 to UTF-8, and removes the byte order mark, carriage returns, tabs and indentation."""
    if content.startswith(UTF16_BOMS):
        content = content.decode("utf-16").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    content = re.sub(rb"\r\n?", b"\n", content)
    content = content.replace(b"\t", b" ")
    return re.sub(rb"(?m)^ +", b"", content)


def _with_material_selected(path: Path, obj_text: bytes) -> bytes:
    """Checks an OBJ file against its material library, and adds a missing `usemtl` line if there is only one choice.

    Scanners often name a library of one material, and never select it.
    """
    library_line = re.search(rb"(?m)^mtllib +(.+)", obj_text)
    if library_line is None:
        return obj_text
    library = _find_beside(path, library_line[1].decode(errors="replace"))
    if library is None:  # This is reported when trimesh asks for the file.
        return obj_text

    library_text = _normalized_text(library.read_bytes())
    defined = [name.strip() for name in re.findall(rb"(?m)^newmtl +(.+)", library_text)]
    selected = {name.strip() for name in re.findall(rb"(?m)^usemtl +(.+)", obj_text)}
    if selected:
        unknown = b", ".join(selected - {*defined, *_NO_MATERIAL_NAMES}).decode(errors="replace")
        require(not unknown, f"{path} selects the material {unknown}, which {library} lacks. Export the two again.")
        return obj_text
    if not defined:
        return obj_text
    require(
        len(defined) == 1,
        f"{library} has {len(defined)} materials, and {path} never says which face has which. Export it again, or "
        "remove its mtllib line to train on random colours.",
    )
    return obj_text.replace(library_line[0], library_line[0] + b"\nusemtl " + defined[0], 1)


def _find_beside(mesh: Path, name: str) -> Path | None:
    """Finds a file that a mesh names, perhaps with another machine's folders, slashes or letter case.

    The name is tried from the mesh's folder, first whole and then without each of its leading folders in turn.
    """
    parts = PureWindowsPath(name.strip().strip('"')).parts
    for start in range(len(parts)):
        path = _follow_ignoring_case(mesh.parent, parts[start:])
        if path is not None and path.is_file():
            return path
    return None


def _follow_ignoring_case(folder: Path, parts: tuple[str, ...]) -> Path | None:
    path = folder
    for part in parts:
        if part != "\\" and (path / part).exists():  # A lone backslash is the root of an absolute path.
            path = path / part
            continue
        if not path.is_dir():
            return None
        matches = [entry for entry in path.iterdir() if entry.name.lower() == part.lower()]
        if not matches:
            return None
        path = matches[0]
    return path


def _find_asset(mesh: Path, name: str) -> Path | None:
    """Finds a material library, a texture or a buffer. A damaged image counts as missing."""
    spellings = [name, name.replace("%20", " ")]
    if name.startswith("-"):  # In an MTL file, options of unknown length may come before the file's name.
        spellings += [name.split(maxsplit=words)[-1] for words in range(len(name.split()))]
    for spelling in spellings:
        path = _find_beside(mesh, spelling)
        if path is not None:
            return None if _is_damaged_image(path) else path
    return None


def _is_damaged_image(path: Path) -> bool:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return False
    try:
        read_image(path)
    except DamagedImage:
        return True
    return False


def _load_surfaces(
    path: Path, content: bytes, file_type: str, mend: Callable[["Trimesh"], None] | None = None
) -> list["Trimesh"]:
    """Parses `content` with trimesh, and places each node of its scene. Other files are searched for beside `path`.

    `mend` changes each surface as trimesh has read it.
    """
    import trimesh

    missing_assets: list[str] = []

    class Resolver(trimesh.resolvers.FilePathResolver):
        """Notes each material or texture that cannot be found or read, since trimesh silently goes on without it."""

        def get(self, name: str) -> bytes:
            asset = _find_asset(path, name)
            if asset is None:
                missing_assets.append(name)
                raise FileNotFoundError(name)
            return _normalized_text(asset.read_bytes()) if asset.suffix.lower() == ".mtl" else asset.read_bytes()

    try:
        scene = trimesh.load_scene(io.BytesIO(content), file_type, resolver=Resolver(str(path)), process=False)
        _check_triangle_count(path, _count_scene_triangles(scene))  # Before `dump` copies each instance.
        for geometry in scene.geometry.values():
            if mend and _count_faces(geometry) and not missing_assets:
                mend(geometry)
        geometries = scene.dump()
    except UserError:
        raise
    except Exception as error:  # trimesh's parsers raise whatever they happen to meet.
        if not missing_assets:
            raise UserError(
                f"{path} could not be read as a mesh ({error}). It may be cut short: export it again."
            ) from error
    require(
        not missing_assets,
        f"{path} refers to {', '.join(dict.fromkeys(missing_assets))}, which is damaged or not in its folder. Put it "
        "there, or export the mesh without materials to train on random colours.",
    )

    surfaces = [geometry for geometry in geometries if _count_faces(geometry)]
    is_point_cloud = not surfaces and any(len(geometry.vertices) for geometry in geometries)
    require(
        not is_point_cloud,
        f"{path} is a point cloud, with no triangles. Make a surface of it first, as MeshLab's Poisson filter does.",
    )
    return surfaces


def _count_scene_triangles(scene: "Scene") -> int:
    count = 0
    for node in scene.graph.nodes_geometry:
        _, geometry_name = scene.graph[node]
        count += _count_faces(scene.geometry[geometry_name])
    return count


def _count_faces(geometry: object) -> int:
    """Point clouds and curves have none."""
    return len(getattr(geometry, "faces", ()))
