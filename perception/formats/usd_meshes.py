"""The visible meshes of a USD stage, with their display colours or their preview surfaces."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import UserError, require


def _at_corners(primvar: Any, counts: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    """(corners, any), however the values are shared."""
    values = primvar.ComputeFlattened() if primvar and primvar.HasValue() else None
    if values is None or not len(values):
        return None
    owners = {"constant": 0 * indices, "uniform": np.arange(len(counts)).repeat(counts), "faceVarying": slice(None)}
    return np.array(values)[owners.get(primvar.GetInterpolation(), indices)]


def _triangles(points: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Corners (T, 3), and each triangle's polygon (T,), for the corners' points (corners, 3)."""
    polygons = np.arange(len(counts)).repeat((counts - 2).clip(0))
    firsts, places = (
        (np.cumsum(counts) - counts)[polygons],
        np.arange(len(polygons)) - np.searchsorted(polygons, polygons),
    )
    fans = np.stack([firsts, firsts + places + 1, firsts + places + 2], axis=1)
    normals = np.cross(*(points[fans[:, it]] - points[fans[:, 0]] for it in (1, 2)))
    whole = np.stack([np.bincount(polygons, it, len(counts)) for it in normals.T], axis=1)
    for polygon in np.unique(polygons[(normals * whole[polygons]).sum(axis=1) < 0]):  # A fan spills out of these.
        fans[polygons == polygon] = _clip_ears(points, firsts[polygons == polygon][0], counts[polygon], whole[polygon])
    return fans, polygons


def _clip_ears(points: np.ndarray, first: int, count: int, normal: np.ndarray) -> list[list[int]]:
    ring, triangles = list(range(first, first + count)), []

    def is_ear(at: int) -> bool:
        corners = points[[ring[at - 1], ring[at], ring[(at + 1) % len(ring)]]]
        edges = np.roll(corners, -1, axis=0) - corners
        sides = np.cross(edges, points[ring][:, None] - corners) @ normal
        return (
            np.cross(edges[0], edges[1]) @ normal > 0
            and ((sides >= 0).all(axis=1) & ((sides > 0).sum(axis=1) > 1)).sum() == 0
        )

    while len(ring) > 2:
        at = next(filter(is_ear, range(len(ring))), 0)
        triangles.append([ring[at - 1], ring[at], ring[(at + 1) % len(ring)]])
        del ring[at]
    return triangles


def _encoded(linear: Any) -> np.ndarray:
    """USD's colours are linear."""
    linear = np.clip(linear, 0, 1)
    return np.rint(255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)).astype(
        np.uint8
    )


def _surface_colour(prim: Any, path: Path) -> Any:
    """A colour (3,), an image, or None."""
    from PIL import Image
    from pxr import Ar, UsdShade

    material = UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()[0]
    shader = material and (material.ComputeSurfaceSource()[0] or material.ComputeSurfaceSource("mdl")[0])
    for name in ("diffuseColor", "diffuse_texture", "diffuse_color_constant") if shader else ():
        for source in shader.GetInput(name).GetValueProducingAttributes() if shader.GetInput(name) else ():
            files = (
                UsdShade.Shader(source.GetPrim()).GetInput("file") if source.GetName().startswith("outputs:") else None
            )
            value: Any = next((it.Get() for it in files.GetValueProducingAttributes()), None) if files else source.Get()
            if hasattr(value, "resolvedPath") and value.path:
                asset = value.resolvedPath and Ar.GetResolver().OpenAsset(Ar.ResolvedPath(value.resolvedPath))
                require(asset, f"{path} refers to {value.path}, which is not there. Put it there, or export a .usdz.")
                return Image.open(io.BytesIO(bytes(asset.GetBuffer())), formats=["PNG", "JPEG", "BMP", "TIFF"]).convert(
                    "RGB"
                )
            if value is not None and not hasattr(value, "resolvedPath"):
                return _encoded(np.array(value)[:3])
    return None


def _surfaces(prim: Any, scale: float, path: Path) -> Iterator[Any]:
    import trimesh
    from pxr import Usd, UsdGeom, UsdShade

    mesh, moment = UsdGeom.Mesh(prim), Usd.TimeCode.EarliestTime()
    counts, indices = (
        np.array(it.Get(moment) or [], int) for it in (mesh.GetFaceVertexCountsAttr(), mesh.GetFaceVertexIndicesAttr())
    )
    if not len(counts):
        return
    matrix, primvars = np.array(mesh.ComputeLocalToWorldTransform(moment)), UsdGeom.PrimvarsAPI(prim)
    points = (np.array(mesh.GetPointsAttr().Get(moment), float)[indices] @ matrix[:3, :3] + matrix[3, :3]) * scale
    faces, polygons = _triangles(points, counts)
    if (mesh.GetOrientationAttr().Get() == "leftHanded") != (np.linalg.det(matrix) < 0):
        faces = faces[:, ::-1]
    maps = [it for it in primvars.GetPrimvars() if it.GetTypeName().cppTypeName == "VtArray<GfVec2f>"]
    uv = _at_corners(min(maps, key=lambda it: it.GetPrimvarName() != "st", default=None), counts, indices)
    painted = _at_corners(primvars.FindPrimvarWithInheritance("displayColor"), counts, indices)
    subsets, owners = UsdShade.MaterialBindingAPI(prim).GetMaterialBindSubsets(), np.zeros(len(counts), int)
    for number, subset in enumerate(subsets, 1):
        owners[np.array(subset.GetIndicesAttr().Get(moment) or [], int)] = number
    for number in np.unique(owners[polygons]):
        colour = _surface_colour([prim, *(it.GetPrim() for it in subsets)][number], path)
        surface = trimesh.Trimesh(points, faces[owners[polygons] == number], process=False)
        if isinstance(colour, np.ndarray):
            surface.visual.vertex_colors = np.tile(colour, (len(points), 1))
        elif colour is not None:
            require(
                uv is not None, f"{path}: {prim.GetPath()} has a texture and no coordinates for it. Export its UVs."
            )
            surface.visual = trimesh.visual.TextureVisuals(uv, image=colour)
        elif painted is not None:
            surface.visual.vertex_colors = _encoded(painted)
        if painted is None:
            surface.merge_vertices(digits_vertex=9)
        yield surface


def read_usd(path: Path) -> tuple[list[Any], bool, str]:
    """The surfaces, whether the stage states its units, and its up axis."""
    try:
        from pxr import Tf, Usd, UsdGeom
    except ImportError as error:
        raise UserError(f"{path} is USD, which needs usd-core. Install it, or export the mesh as GLB.") from error
    try:
        stage = Usd.Stage.Open(str(path))
        faults = stage.GetCompositionErrors()
        require(not faults, f"{path} is incomplete: {' '.join(str(faults[:1] and faults[0]).split())} Flatten it.")
        stated = UsdGeom.StageHasAuthoredMetersPerUnit(stage)
        shapes = [
            prim
            for prim in stage.Traverse(Usd.TraverseInstanceProxies())
            if prim.IsA(UsdGeom.Boundable)
            and (prim.IsA(UsdGeom.Gprim) or prim.IsA(UsdGeom.PointInstancer))
            and UsdGeom.Imageable(prim).ComputeVisibility() != "invisible"
            and UsdGeom.Imageable(prim).ComputePurpose() in ("default", "render")
        ]
        for prim in shapes:
            require(
                prim.IsA(UsdGeom.Mesh), f"{path}: {prim.GetPath()} is a {prim.GetTypeName()}. Convert it to a mesh."
            )
        scale = UsdGeom.GetStageMetersPerUnit(stage) if stated else 1.0
        surfaces = [it for prim in shapes for it in _surfaces(prim, scale, path)]
    except (Tf.ErrorException, IndexError, OSError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} could not be read as USD ({' '.join(str(error).split())[-200:]}). Export it again."
        ) from error
    return surfaces, stated, UsdGeom.GetStageUpAxis(stage).lower()
