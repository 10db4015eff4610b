"""Reads the visible meshes of a USD stage, with their display colours or their materials' diffuse colours.

usd-core is not available on every platform, so each function imports it when it is called.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import one_line
from perception.formats.mesh_files import MeshFile
from perception.formats.polygons import triangulate

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage
    from pxr import Sdf, Usd, UsdGeom
    from trimesh import Trimesh

_DIFFUSE_INPUTS = ("diffuseColor", "diffuse_texture", "diffuse_color_constant")  # UsdPreviewSurface's, then MDL's.
_TEXTURE_FORMATS = ["PNG", "JPEG", "BMP", "TIFF"]
_MERGE_DIGITS = 9  # Vertices that agree to this many decimals are one.
_MAX_REASON_LENGTH = 200  # Characters from the end of USD's own error message.


def read_usd(path: Path) -> MeshFile:
    """The surfaces are in world coordinates, and in metres if the stage states its units."""
    try:
        from pxr import Tf, Usd, UsdGeom
    except ImportError as error:
        raise UserError(f"{path} is USD, which needs usd-core. Install it, or export the mesh as GLB.") from error

    try:
        stage = Usd.Stage.Open(str(path))
        composition_errors = stage.GetCompositionErrors()
        if composition_errors:
            raise UserError(f"{path} is incomplete: {one_line(composition_errors[0])} Flatten it.")
        states_units = UsdGeom.StageHasAuthoredMetersPerUnit(stage)
        metres_per_unit = UsdGeom.GetStageMetersPerUnit(stage) if states_units else 1.0
        surfaces: list[Trimesh] = []
        for prim in _visible_meshes(stage, path):
            surfaces.extend(_read_surfaces(prim, metres_per_unit, path))
    except (Tf.ErrorException, IndexError, OSError, TypeError, ValueError) as error:
        reason = one_line(error)[-_MAX_REASON_LENGTH:]
        raise UserError(f"{path} could not be read as USD ({reason}). Export it again.") from error
    return MeshFile(surfaces, in_metres=states_units, up=UsdGeom.GetStageUpAxis(stage).lower())


def _visible_meshes(stage: "Usd.Stage", path: Path) -> list["Usd.Prim"]:
    """Any other visible shape is refused, since the part would be incomplete without it."""
    from pxr import Usd, UsdGeom

    meshes = []
    for prim in stage.Traverse(Usd.TraverseInstanceProxies()):
        if not (prim.IsA(UsdGeom.Gprim) or prim.IsA(UsdGeom.PointInstancer)):
            continue
        imageable = UsdGeom.Imageable(prim)
        if imageable.ComputeVisibility() == "invisible" or imageable.ComputePurpose() not in ("default", "render"):
            continue
        require(prim.IsA(UsdGeom.Mesh), f"{path}: {prim.GetPath()} is a {prim.GetTypeName()}. Convert it to a mesh.")
        meshes.append(prim)
    return meshes


def _read_surfaces(prim: "Usd.Prim", metres_per_unit: float, path: Path) -> Iterator["Trimesh"]:
    """Yields one surface for each material of a mesh prim.

    Every corner of every polygon starts as a vertex of its own, because USD may give each its own colour and uv.
    """
    import trimesh
    from pxr import Usd, UsdGeom

    mesh = UsdGeom.Mesh(prim)
    time = Usd.TimeCode.EarliestTime()
    corner_counts = _read_integers(mesh.GetFaceVertexCountsAttr())
    point_indices = _read_integers(mesh.GetFaceVertexIndicesAttr())
    if not len(corner_counts):
        return

    transform = np.array(mesh.ComputeLocalToWorldTransform(time))  # USD's matrices act on row vectors.
    local_points = np.array(mesh.GetPointsAttr().Get(time), float)[point_indices]
    points = (local_points @ transform[:3, :3] + transform[3, :3]) * metres_per_unit
    faces, polygon_ids = triangulate(points, corner_counts)
    is_left_handed = mesh.GetOrientationAttr().Get() == "leftHanded"
    is_mirrored = np.linalg.det(transform) < 0
    if is_left_handed != is_mirrored:
        faces = faces[:, ::-1]

    uv = _values_at_corners(_uv_primvar(prim), corner_counts, point_indices)
    display_primvar = UsdGeom.PrimvarsAPI(prim).FindPrimvarWithInheritance("displayColor")
    display_colours = _values_at_corners(display_primvar, corner_counts, point_indices)
    bound_prims, polygon_bindings = _material_bindings(prim, len(corner_counts))
    face_bindings = polygon_bindings[polygon_ids]

    for binding in np.unique(face_bindings):
        diffuse = _read_diffuse(bound_prims[binding], path)
        surface = trimesh.Trimesh(points, faces[face_bindings == binding], process=False)
        if isinstance(diffuse, np.ndarray):
            surface.visual.vertex_colors = np.tile(diffuse, (len(points), 1))
        elif diffuse is not None:
            require(
                uv is not None,
                f"{path}: {prim.GetPath()} has a texture and no coordinates for it. Export its UVs.",
            )
            surface.visual = trimesh.visual.TextureVisuals(uv, image=diffuse)
        elif display_colours is not None:
            surface.visual.vertex_colors = _linear_to_srgb(display_colours)
        if display_colours is None:  # Merging would lose the colours of corners that share a point.
            surface.merge_vertices(digits_vertex=_MERGE_DIGITS)
        yield surface


def _read_integers(attribute: "Usd.Attribute") -> np.ndarray:
    from pxr import Usd

    return np.array(attribute.Get(Usd.TimeCode.EarliestTime()) or [], int)


def _uv_primvar(prim: "Usd.Prim") -> "UsdGeom.Primvar | None":
    """The primvar of 2D vectors that has the usual name `st`, or else the first one."""
    from pxr import UsdGeom

    primvars = UsdGeom.PrimvarsAPI(prim).GetPrimvars()
    candidates = [primvar for primvar in primvars if primvar.GetTypeName().cppTypeName == "VtArray<GfVec2f>"]
    for primvar in candidates:
        if primvar.GetPrimvarName() == "st":
            return primvar
    return candidates[0] if candidates else None


def _values_at_corners(
    primvar: "UsdGeom.Primvar | None", corner_counts: np.ndarray, point_indices: np.ndarray
) -> np.ndarray | None:
    """Expands a primvar to (corners, channels), whether it has one value, or one for each polygon, point or corner."""
    if not primvar or not primvar.HasValue():
        return None
    flat_values = primvar.ComputeFlattened()
    if flat_values is None or not len(flat_values):
        return None
    values = np.array(flat_values)
    interpolation = primvar.GetInterpolation()
    if interpolation == "constant":
        return values[np.zeros_like(point_indices)]
    if interpolation == "uniform":
        return values[np.arange(len(corner_counts)).repeat(corner_counts)]
    if interpolation == "faceVarying":
        return values
    return values[point_indices]


def _material_bindings(prim: "Usd.Prim", polygon_count: int) -> tuple[list["Usd.Prim"], np.ndarray]:
    """Returns the prims that bind materials, which are the mesh and its subsets, and each polygon's index into them."""
    from pxr import UsdShade

    bound_prims = [prim]
    polygon_bindings = np.zeros(polygon_count, int)
    for subset in UsdShade.MaterialBindingAPI(prim).GetMaterialBindSubsets():
        polygon_bindings[_read_integers(subset.GetIndicesAttr())] = len(bound_prims)
        bound_prims.append(subset.GetPrim())
    return bound_prims, polygon_bindings


def _read_diffuse(prim: "Usd.Prim", path: Path) -> "np.ndarray | PillowImage | None":
    """The (3,) uint8 diffuse colour of a prim's material, or its diffuse texture, or None if it has neither."""
    from pxr import Sdf, UsdShade

    material = UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()[0]
    if not material:
        return None
    shader = material.ComputeSurfaceSource()[0] or material.ComputeSurfaceSource("mdl")[0]
    if not shader:
        return None
    for name in _DIFFUSE_INPUTS:
        shader_input = shader.GetInput(name)
        if not shader_input:
            continue
        for source in shader_input.GetValueProducingAttributes():
            value = _source_value(source)
            if isinstance(value, Sdf.AssetPath):
                if value.path:
                    return _read_texture(value, path)
            elif value is not None:
                return _linear_to_srgb(np.array(value)[:3])
    return None


def _source_value(source: "Usd.Attribute") -> object:
    """The value that feeds a shader's input. For the output of a texture node, that is the node's file."""
    from pxr import UsdShade

    if source.GetName().startswith("outputs:"):
        file_input = UsdShade.Shader(source.GetPrim()).GetInput("file")
        if file_input:
            attributes = file_input.GetValueProducingAttributes()
            return attributes[0].Get() if attributes else None
    return source.Get()


def _read_texture(asset_path: "Sdf.AssetPath", path: Path) -> "PillowImage":
    """Reads through USD's resolver, which also reaches inside a .usdz package."""
    from PIL import Image
    from pxr import Ar

    missing = f"{path} refers to {asset_path.path}, which is not there. Put it there, or export a .usdz."
    require(asset_path.resolvedPath, missing)
    asset = Ar.GetResolver().OpenAsset(Ar.ResolvedPath(asset_path.resolvedPath))
    require(asset, missing)
    content = io.BytesIO(bytes(asset.GetBuffer()))
    return Image.open(content, formats=_TEXTURE_FORMATS).convert("RGB")


def _linear_to_srgb(linear: np.ndarray) -> np.ndarray:
    """Converts USD's linear colours, from 0 to 1, to uint8 by the sRGB transfer function."""
    linear = np.clip(linear, 0, 1)
    srgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return np.rint(255 * srgb).astype(np.uint8)
