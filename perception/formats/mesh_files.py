"""A mesh file as trimesh surfaces, each with one material."""

import io
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import require_file

USD_SUFFIXES, STEP_SUFFIXES = (".usd", ".usda", ".usdc", ".usdz"), (".step", ".stp")
MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".off", ".ply", ".stl", *USD_SUFFIXES, *STEP_SUFFIXES)
MAX_TRIANGLES = 5_000_000
_MAX_BYTES = 400 * MAX_TRIANGLES  # ASCII STL is the longest form.


class MeshFile(NamedTuple):
    surfaces: list[Any]
    in_metres: bool = False
    """Whether the format fixes its units, and the surfaces have been brought to metres."""
    up: str = "z"


def check_triangles(path: Path, count: int) -> None:
    require(count <= MAX_TRIANGLES, f"{path} has {count:,} triangles, and the limit is {MAX_TRIANGLES:,}. Decimate it.")


def find_beside(mesh: Path, name: str) -> Path | None:
    """A file that a mesh names, perhaps with another machine's folders, slashes or letter case."""
    parts, folder = PureWindowsPath(name.strip().strip('"')).parts, mesh.parent
    for start in range(len(parts)):
        place = folder
        for part in parts[start:]:
            alike = (it for it in (place.iterdir() if place.is_dir() else []) if it.name.lower() == part.lower())
            place = place / part if (place / part).exists() and part != "\\" else next(alike, place / "?")
        if place.is_file():
            return place
    return None


def _plain_text(content: bytes) -> bytes:
    text = content.decode("utf-16").encode() if content[:2] in (b"\xff\xfe", b"\xfe\xff") else content
    return re.sub(
        rb"(?m)^[ \t]+", b"", re.sub(rb"\r\n?", b"\n", text.removeprefix(b"\xef\xbb\xbf")).replace(b"\t", b" ")
    )


def _with_material_chosen(path: Path, content: bytes) -> bytes:
    """Scanners often name a library of one material, and never select it."""
    library = re.search(rb"(?m)^mtllib +(.+)", content)
    found = library and find_beside(path, library[1].decode(errors="replace"))
    if not library or not found:
        return content
    names = [it.strip() for it in re.findall(rb"(?m)^newmtl +(.+)", _plain_text(found.read_bytes()))]
    if selected := {it.strip() for it in re.findall(rb"(?m)^usemtl +(.+)", content)}:
        unknown = b", ".join(selected - {*names, b"None", b"(null)"}).decode(errors="replace")
        require(not unknown, f"{path} selects the material {unknown}, which {found} lacks. Export the two again.")
        return content
    require(
        len(names) < 2,
        f"{found} has {len(names)} materials, and {path} never says which face has which. Export it again, or remove "
        "its mtllib line to train on random colours.",
    )
    return content.replace(library[0], library[0] + b"\nusemtl " + names[0], 1) if names else content


def _content(path: Path) -> bytes:
    suffix, content = path.suffix.lower(), path.read_bytes()
    declared = re.search(rb"element face (\d+)", content[:10_000]) if suffix == ".ply" else None
    check_triangles(path, int(declared[1]) if declared else 0)
    if suffix == ".stl" and len(content) == 84 + 50 * int.from_bytes(content[80:84], "little"):
        check_triangles(path, (len(content) - 84) // 50)
    elif suffix in (".obj", ".off", ".stl", ".gltf") or (suffix == ".ply" and b"format binary" not in content[:200]):
        content = _plain_text(content)
    return _with_material_chosen(path, content) if suffix == ".obj" else content


def _step_as_glb(path: Path) -> bytes:
    try:
        import cascadio
    except ImportError as error:
        raise UserError(f"{path} is STEP, which needs an extra. Install it with `pip install cascadio`.") from error
    content = cascadio.load(path.read_bytes(), tol_linear=0.05, tol_angular=0.3, include_materials=True)
    require(content, f"{path} could not be read as STEP. Export it again, as solids or surfaces.")
    return content


def _with_trimesh(path: Path, content: bytes, kind: str) -> list[Any]:
    import trimesh

    lost: list[str] = []

    class Resolver(trimesh.resolvers.FilePathResolver):
        """trimesh goes on silently without a material or a texture that it cannot find or read."""

        def get(self, name: str) -> bytes:
            from perception.formats.images import IMAGE_SUFFIXES, Damaged, read_image

            found = find_beside(path, name) or find_beside(path, name.replace("%20", " "))
            for options in range(len(name.split())) if name.startswith("-") else ():
                found = found or find_beside(path, name.split(maxsplit=options)[-1])
            try:
                if found and found.suffix.lower() in IMAGE_SUFFIXES:
                    read_image(found)
            except Damaged:
                found = None
            if found is None:
                lost.append(name)
                raise FileNotFoundError(name)
            return _plain_text(found.read_bytes()) if found.suffix.lower() == ".mtl" else found.read_bytes()

    try:
        scene = trimesh.load_scene(io.BytesIO(content), kind, resolver=Resolver(str(path)), process=False)
        check_triangles(
            path,
            sum(len(getattr(scene.geometry[scene.graph[it][1]], "faces", ())) for it in scene.graph.nodes_geometry),
        )
        pieces = scene.dump()
    except UserError:
        raise
    except Exception as error:  # trimesh's parsers raise whatever they happen to meet.
        if not lost:
            raise UserError(f"{path} could not be read as a mesh ({error}). Export it again.") from error
    require(
        not lost,
        f"{path} refers to {', '.join(dict.fromkeys(lost))}, which is damaged or not in its folder. Put it there, or "
        "export the mesh without materials to train on random colours.",
    )
    surfaces = [it for it in pieces if len(getattr(it, "faces", ()))]
    require(
        surfaces or not any(len(it.vertices) for it in pieces),
        f"{path} is a point cloud, with no triangles. Make a surface of it first, as MeshLab's Poisson filter does.",
    )
    return surfaces


def read_mesh_file(path: Path) -> MeshFile:
    require_file(path)
    suffix = path.suffix.lower()
    require(
        suffix in MESH_SUFFIXES,
        f"{path} is not a mesh format that can be read. Export it as one of {', '.join(MESH_SUFFIXES)}.",
    )
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over {_MAX_BYTES / 1e9:g} GB. Decimate it.")
    if suffix in USD_SUFFIXES:
        from perception.formats.usd_meshes import read_usd

        found = MeshFile(*read_usd(path))
    elif suffix in STEP_SUFFIXES:
        found = MeshFile(_with_trimesh(path, _step_as_glb(path), "glb"), True)
    else:
        gltf = suffix in (".glb", ".gltf")
        found = MeshFile(_with_trimesh(path, _content(path), suffix[1:]), gltf, "y" if gltf else "z")
    count = sum(len(it.faces) for it in found.surfaces)
    check_triangles(path, count)
    require(count >= 4, f"{path} has no triangles. Export a surface mesh, not points or curves.")
    require(
        all(
            np.isfinite(it.vertices).all() and 0 <= it.faces.min() <= it.faces.max() < len(it.vertices)
            for it in found.surfaces
        )
        and sum(it.area for it in found.surfaces) > 0,
        f"{path} has broken vertices or faces. Export it again.",
    )
    return found
