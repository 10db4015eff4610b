"""The USD stage that every scene of a job shares. It has hidden prims, or slots, for the meshes, shapes and lights.

Scenes only set its attributes. No prim is added or removed, since Isaac Sim's memory grows when they are. Nothing is
instanced, since some releases leave instances unlabelled or invisible.
"""

from pathlib import Path

import numpy as np
import trimesh
from pxr import Sdf, Usd, UsdGeom, UsdLux, UsdSemantics, UsdShade, Vt

from perception.formats.images import write_image, write_radiance
from perception.geometry.part import Mesh
from perception.render.replicator.usd_materials import WHITE_TEXTURE, add_textured_material, add_vertex_colour_material
from perception.render.surfaces import corner_normals, projected_uv
from perception.scene.assets import Assets
from perception.scene.description import Capacity

BASE = "base.usdc"
"""The stage's file name."""
WORLD = "/World"
CAMERA = "/World/Camera"
DOME = "/World/Dome"
_MATERIALS = "/World/Looks"

_NEAR_PLANE = 0.01  # Diameters of the smallest part.
_FAR_PLANE = 500  # Diameters of the largest part.
_LIGHT_ANGULAR_SIZE_DEG = 3.0


def shared_texture_file(index: int) -> str:
    return f"./textures/{index}.png"


def mesh_texture_file(mesh_index: int) -> str:
    return f"./textures/mesh{mesh_index}.png"


def dome_file(index: int) -> str:
    return f"./domes/{index}.hdr"


def slot_path(kind: str, index: int) -> str:
    """The prim of a light, or of a unit shape such as a "box"."""
    return f"{WORLD}/{kind.title()}{index}"


def mesh_slot_path(slot: int) -> str:
    """The Xform that has the pose and the label of one copy of a mesh. `slot` indexes `Capacity.mesh_slots`."""
    return f"{WORLD}/Seat{slot}"


def geometry_path(slot: int, own_colours: bool) -> str:
    """The prim of a mesh slot's geometry. A slot holds its mesh twice: in its own colours, and for random materials."""
    name = "OwnLook" if own_colours else "Painted"
    return f"{mesh_slot_path(slot)}/{name}{slot}"


def material_path(mesh_path: str) -> str:
    """The material that is bound to the mesh prim at `mesh_path`."""
    return f"{_MATERIALS}/{Sdf.Path(mesh_path).name}"


def shape_slot_counts(solids_per_kind: int) -> dict[str, int]:
    """How many of each unit shape the stage has. A capsule is drawn as a cylinder and two ellipsoids."""
    return {"plane": 2, "box": solids_per_kind, "cylinder": 2 * solids_per_kind, "ellipsoid": 3 * solids_per_kind}


def set_stage_conventions(stage: Usd.Stage) -> None:
    """Declares metres, z up and the default prim, which USD reads from the root layer only."""
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.z)
    UsdGeom.SetStageMetersPerUnit(stage, 1.0)
    stage.GetRootLayer().defaultPrim = "World"


def write_base(folder: Path, assets: Assets, domes: np.ndarray, capacity: Capacity) -> None:
    """Writes the stage into `folder`, with the textures and the environment maps that scenes may refer to."""
    _write_images(folder, assets, domes)
    stage = Usd.Stage.CreateNew(str(folder / BASE))
    UsdGeom.Xform.Define(stage, WORLD)
    UsdGeom.Scope.Define(stage, _MATERIALS)
    set_stage_conventions(stage)
    _add_camera(stage, assets)
    for slot, mesh_index in enumerate(capacity.mesh_slots):
        is_part = mesh_index < len(assets.bodies)
        _add_mesh_slot(stage, slot, assets.meshes[mesh_index], labelled=is_part)
    for kind, count in shape_slot_counts(capacity.solids).items():
        _add_shape_slots(stage, kind, count)
    _add_lights(stage, capacity.lights)
    stage.Save()


def _write_images(folder: Path, assets: Assets, domes: np.ndarray) -> None:
    write_image(folder / WHITE_TEXTURE, np.full((4, 4, 3), 255, np.uint8))
    for index, texture in enumerate(assets.textures):
        write_image(folder / shared_texture_file(index), texture)
    for index, dome in enumerate(domes):
        write_radiance(folder / dome_file(index), dome)
    for index, mesh in enumerate(assets.meshes):
        if mesh.texture is not None:
            write_image(folder / mesh_texture_file(index), mesh.texture)


def _add_camera(stage: Usd.Stage, assets: Assets) -> None:
    diameters = [mesh.part.diameter for mesh in assets.part_meshes]
    camera = UsdGeom.Camera.Define(stage, CAMERA)
    # The default range hides everything within a metre.
    camera.CreateClippingRangeAttr((_NEAR_PLANE * min(diameters), _FAR_PLANE * max(diameters)))
    camera.CreateFStopAttr(0.0)  # No defocus.
    camera.MakeMatrixXform()


def _add_mesh_slot(stage: Usd.Stage, slot: int, mesh: Mesh, labelled: bool) -> None:
    part = mesh.part
    xform = UsdGeom.Xform.Define(stage, mesh_slot_path(slot))
    xform.MakeMatrixXform()
    if labelled:
        UsdSemantics.LabelsAPI.Apply(xform.GetPrim(), "class").CreateLabelsAttr([f"obj_{part.object_id:06d}"])

    vertices = part.vertices - part.centre  # Points are float32, and a mesh's origin can be far away.
    _add_mesh(stage, geometry_path(slot, own_colours=False), vertices, part.faces, projected_uv(vertices, part.faces))
    if mesh.colours is None:
        return
    corner_uv = None
    if mesh.texture is not None and mesh.uv is not None:
        uv_from_bottom = mesh.uv * (1, -1) + (0, 1)
        corner_uv = uv_from_bottom[part.faces]
    _add_mesh(stage, geometry_path(slot, own_colours=True), vertices, part.faces, corner_uv)


def _add_shape_slots(stage: Usd.Stage, kind: str, count: int) -> None:
    shape = _unit_shape(kind)
    vertices = np.array(shape.vertices)
    faces = np.array(shape.faces)
    corner_uv = projected_uv(vertices, faces)
    for index in range(count):
        mesh = _add_mesh(stage, slot_path(kind, index), vertices, faces, corner_uv)
        mesh.MakeMatrixXform()


def _unit_shape(kind: str) -> trimesh.Trimesh:
    """A plane, box, cylinder or ellipsoid that reaches from -1 to 1 along each of its axes."""
    if kind == "plane":
        return trimesh.Trimesh([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], [[0, 1, 2], [0, 2, 3]])
    if kind == "box":
        return trimesh.creation.box((2, 2, 2))
    if kind == "cylinder":
        return trimesh.creation.cylinder(radius=1, height=2, sections=48)
    return trimesh.creation.icosphere(subdivisions=3)


def _add_mesh(
    stage: Usd.Stage, path: str, vertices: np.ndarray, faces: np.ndarray, corner_uv: np.ndarray | None
) -> UsdGeom.Mesh:
    """Adds a hidden mesh with a material of its own.

    `corner_uv` is (F, 3, 2), with its origin at the bottom left. Without it, each scene gives the vertices' colours.
    """
    bounds = np.array([vertices.min(axis=0), vertices.max(axis=0)])
    mesh = UsdGeom.Mesh.Define(stage, path)
    mesh.CreatePointsAttr(Vt.Vec3fArray.FromNumpy(vertices))
    mesh.CreateExtentAttr(Vt.Vec3fArray.FromNumpy(bounds))
    mesh.CreateFaceVertexCountsAttr(Vt.IntArray.FromNumpy(np.full(len(faces), 3, np.int32)))
    mesh.CreateFaceVertexIndicesAttr(Vt.IntArray.FromNumpy(faces.astype(np.int32).ravel()))
    mesh.CreateNormalsAttr(Vt.Vec3fArray.FromNumpy(corner_normals(vertices, faces).reshape(-1, 3)))
    mesh.SetNormalsInterpolation(UsdGeom.Tokens.faceVarying)
    mesh.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)  # The default rounds the surface off, away from its labels.
    mesh.CreateDoubleSidedAttr(True)  # Users' meshes have holes and flipped faces.
    mesh.CreateVisibilityAttr(UsdGeom.Tokens.invisible)

    if corner_uv is None:
        white = Vt.Vec3fArray.FromNumpy(np.ones_like(vertices))
        mesh.CreateDisplayColorPrimvar(UsdGeom.Tokens.vertex).Set(white)
        material = add_vertex_colour_material(stage, material_path(path))
    else:
        primvars = UsdGeom.PrimvarsAPI(mesh)
        uv_primvar = primvars.CreatePrimvar("st", Sdf.ValueTypeNames.TexCoord2fArray, UsdGeom.Tokens.faceVarying)
        uv_primvar.Set(Vt.Vec2fArray.FromNumpy(corner_uv.reshape(-1, 2)))
        material = add_textured_material(stage, material_path(path))
    UsdShade.MaterialBindingAPI.Apply(mesh.GetPrim()).Bind(material)
    return mesh


def _add_lights(stage: Usd.Stage, distant_light_count: int) -> None:
    dome = UsdLux.DomeLight.Define(stage, DOME)
    dome.CreateTextureFileAttr(dome_file(0))
    dome.CreateTextureFormatAttr(UsdLux.Tokens.latlong)
    dome.MakeMatrixXform()
    for index in range(distant_light_count):
        light = UsdLux.DistantLight.Define(stage, slot_path("light", index))
        light.CreateAngleAttr(_LIGHT_ANGULAR_SIZE_DEG)
        light.CreateNormalizeAttr(True)
        light.CreateVisibilityAttr(UsdGeom.Tokens.invisible)
        light.MakeMatrixXform()
        UsdLux.ShadowAPI.Apply(light.GetPrim())
