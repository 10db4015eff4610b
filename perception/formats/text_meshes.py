"""What trimesh misreads of OBJ, OFF, PLY and STL files: concave polygons, colours, and files that are cut short."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perception.errors import require
from perception.formats.files import expecting, numbers
from perception.formats.polygons import triangulate

if TYPE_CHECKING:
    from trimesh import Trimesh

_OBJ_VERTEX = re.compile(rb"^v +(\S+ +\S+ +\S+)(?: +([^\s#]+ +[^\s#]+ +[^\s#]+))?.*$", re.MULTILINE)
_OBJ_POLYGON = re.compile(rb"^f((?: +[^\s#]+){4,}).*$", re.MULTILINE)
_OFF_MAGIC = re.compile(r"(?:ST)?(C?)(N?)OFF")
_PLY_ELEMENT = re.compile(rb"element \S+ (\d+)")
_MIN_USED_VERTICES = 0.98  # In an OBJ file that does not end with a whole line, fewer mean that faces are missing.
_UNPAINTED = (200, 200, 200)


def require_whole(is_whole: object, path: Path) -> None:
    require(is_whole, f"{path} is cut short. Copy or export it again.")


def check_ascii_ply(path: Path, text: bytes) -> None:
    header, _, body = text.partition(b"end_header")
    lines = body.split(b"\n")
    rows = [line for line in lines if line.strip()]
    require_whole(rows and len(rows) >= sum(map(int, _PLY_ELEMENT.findall(header))), path)
    if header.rpartition(b"element ")[2].startswith(b"face") and b"element face 0" not in header:
        count, *values = rows[-1].split()
        require_whole(not count.isdigit() or len(values) >= int(count), path)


def prepare_obj(path: Path, text: bytes) -> bytes:
    """Brings vertex colours to the range 0 to 1, and splits concave polygons."""
    text = text.replace(b"\\\n", b" ")
    if not text.endswith(b"\n"):
        _check_obj_ending(path, text)
    with expecting(path, "an OBJ mesh"):
        colours = [colour for _, colour in _OBJ_VERTEX.findall(text) if colour]
        if colours and _floats(colours).max() > 2:
            text = _OBJ_VERTEX.sub(_with_unit_colour, text)
        return _split_concave_obj_polygons(text) if _OBJ_POLYGON.search(text) else text


def _floats(rows: Sequence[bytes]) -> np.ndarray:
    return np.array(b" ".join(rows).split(), float).reshape(-1, 3)


def _with_unit_colour(vertex: re.Match[bytes]) -> bytes:
    colour = [b"%.6f" % (float(level) / 255) for level in (vertex[2] or b"").split()]
    return b" ".join([b"v", vertex[1], *colour])


def _check_obj_ending(path: Path, text: bytes) -> None:
    """An OBJ file states no counts. But one that was cut ends within a line, and leaves vertices without faces."""
    last_words = text.rpartition(b"\n")[2].split()
    if last_words and last_words[0] in (b"v", b"vt", b"vn", b"f"):
        corners = b" ".join(re.findall(rb"(?m)^f +(.*)", text)).split()
        used = {corner.partition(b"/")[0] for corner in corners}
        is_relative = any(index.startswith(b"-") for index in used)
        uses_its_vertices = is_relative or len(used) >= _MIN_USED_VERTICES * len(_OBJ_VERTEX.findall(text))
        require_whole(uses_its_vertices and (last_words[0] != b"f" or len(last_words) > 3), path)


def _split_concave_obj_polygons(text: bytes) -> bytes:
    """trimesh splits the others correctly."""
    vertices = list(_OBJ_VERTEX.finditer(text))
    polygons = list(_OBJ_POLYGON.finditer(text))
    corners = [corner for polygon in polygons for corner in polygon[1].split()]
    counts = np.array([len(polygon[1].split()) for polygon in polygons])
    indices = np.array([corner.partition(b"/")[0] for corner in corners]).astype(int)
    # A negative index counts back from the last vertex so far.
    so_far = np.searchsorted([vertex.start() for vertex in vertices], [polygon.start() for polygon in polygons])
    indices = np.where(indices < 0, indices + so_far.repeat(counts), indices - 1)
    triangles, polygon_ids = triangulate(_floats([vertex[1] for vertex in vertices])[indices], counts)

    pieces = []
    end = 0
    for index in _concave_polygons(triangles, polygon_ids, counts):
        own = triangles[slice(*np.searchsorted(polygon_ids, [index, index + 1]))]
        lines = [b"f " + b" ".join(corners[corner] for corner in triangle) for triangle in own]
        pieces += [text[end : polygons[index].start()], b"\n".join(lines)]
        end = polygons[index].end()
    return b"".join([*pieces, text[end:]])


def _concave_polygons(triangles: np.ndarray, polygon_ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The indices of those that `triangulate` did not split into a fan."""
    first_corners = np.cumsum(counts) - counts
    return np.unique(polygon_ids[triangles[:, 0] != first_corners[polygon_ids]])


def has_concave_polygon(points: np.ndarray, counts: np.ndarray) -> bool:
    """The arguments are as for `triangulate`."""
    return len(_concave_polygons(*triangulate(points, counts), counts)) > 0


def _split(vertices: np.ndarray, polygons: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The faces (T, 3) of polygons that index the vertices (V, 3), and each face's polygon (T,)."""
    indices = np.concatenate([np.zeros(0, int), *polygons]).astype(int)
    triangles, polygon_ids = triangulate(vertices[indices], np.array([len(polygon) for polygon in polygons], int))
    return indices[triangles], polygon_ids


def split_concave_ply_polygons(path: Path, surface: "Trimesh") -> None:
    """Splits them again, from the rows that trimesh keeps."""
    raw = surface.metadata["_ply_raw"]
    rows = raw["face"]["data"]
    name = next(name for name in raw["face"]["properties"] if name.startswith("vertex_ind"))
    polygons = rows[name]["f1"] if rows[name].dtype.names else rows[name]
    if len(polygons) == len(surface.faces):
        return
    vertices = np.column_stack([raw["vertex"]["data"][axis] for axis in "xyz"]).astype(float)
    counts = np.array([len(polygon) for polygon in polygons])
    if has_concave_polygon(vertices[np.concatenate(list(polygons)).astype(int)], counts):
        require(
            surface.visual.kind in (None, "vertex") and len(vertices) == len(surface.vertices),
            f"{path} has concave polygons with colours or textures of their own. Export it as triangles.",
        )
        surface.faces, _ = _split(vertices, list(polygons))


def read_off(path: Path, text: bytes) -> "Trimesh":
    """With its vertices' or its faces' colours."""
    import trimesh

    lines = re.sub("#.*", "", text.decode(errors="replace")).strip()
    magic = _OFF_MAGIC.match(lines)
    require(magic, f"{path} could not be read as a mesh: it does not start with OFF. Export it again.")
    assert magic is not None
    rows = [line.split() for line in lines[magic.end() :].splitlines() if line.strip()]
    with expecting(path, "an OFF mesh in text"):
        vertex_count, face_count = map(int, rows[0][:2])
        vertex_rows = rows[1 : 1 + vertex_count]
        face_rows = rows[1 + vertex_count : 1 + vertex_count + face_count]
        require_whole(len(face_rows) == face_count and all(len(row) > int(row[0]) for row in face_rows), path)
        require(face_count, f"{path} is a point cloud, with no triangles. Make a surface of it first.")
        vertices = numbers([row[:3] for row in vertex_rows], vertex_count, 3)
        faces, polygon_ids = _split(vertices, [list(map(int, row[1 : 1 + int(row[0])])) for row in face_rows])

        face_colours = [row[1 + int(row[0]) :][:3] for row in face_rows]
        if any(len(colour) == 3 for colour in face_colours):
            corner_colours = _levels(face_colours)[polygon_ids].repeat(3, axis=0)
            own_corners = np.arange(faces.size).reshape(-1, 3)
            return trimesh.Trimesh(vertices[faces.ravel()], own_corners, vertex_colors=corner_colours, process=False)
        start = 6 if magic[2] else 3
        colours = _levels([row[start : start + 3] for row in vertex_rows]) if magic[1] else None
        return trimesh.Trimesh(vertices, faces, vertex_colors=colours, process=False)


def _levels(colours: Sequence[Sequence[str]]) -> np.ndarray:
    """(N, 3) uint8, from numbers up to 1 or up to 255. A row that lacks them is grey."""
    is_given = np.array([len(colour) == 3 for colour in colours])
    given = numbers([colour for colour in colours if len(colour) == 3], -1, 3)
    levels = np.tile(np.array(_UNPAINTED, np.uint8), (len(colours), 1))
    levels[is_given] = np.rint(given * (255 if given.max() <= 1 else 1)).clip(0, 255)
    return levels
