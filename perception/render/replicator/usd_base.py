"""The USD stage that every scene of a job shares. It has hidden prims, or slots, for the meshes, shapes and lights.

Scenes only set its properties. No prim is added or removed, since Isaac Sim's memory grows when they are. The copies
of a scene's slots are plain references, since some releases leave instances unlabelled or invisible.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import trimesh
from pxr import Gf, Sdf, Usd, UsdGeom, UsdLux, UsdSemantics, UsdShade, Vt

from perception.formats.images import write_image, write_radiance
from perception.geometry.part import Mesh
from perception.render.replicator.layout import StageLayout
from perception.render.replicator.usd_materials import WHITE_TEXTURE, add_textured_material, add_vertex_colour_material
from perception.render.replicator.usd_user_files import add_environment, add_mdl_material, add_payload
from perception.render.replicator.user_files import Payload, UserFiles
from perception.render.surfaces import corner_normals, projected_uv
from perception.scene.assets import Assets

BASE = "base.usdc"
"""The stage's file name."""
WORLD = "/World"
DOME = "/World/Dome"
NO_SHADOW = "primvars:doNotCastShadows"
_PROTOTYPE = "/Prototype"  # The class that every copy refers to.

_LIGHT_ANGULAR_SIZE_DEG = 3.0


def shared_texture_file(index: int) -> str:
    return f"./textures/{index}.png"


def mesh_texture_file(mesh_index: int) -> str:
    return f"./textures/mesh{mesh_index}.png"


def dome_file(index: int) -> str:
    return f"./domes/{index}.hdr"


def camera_path(tile: int) -> str:
    return f"{WORLD}/Camera{tile}"


def light_path(index: int) -> str:
    return f"{WORLD}/Light{index}"


def mdl_material_path(index: int) -> str:
    return f"{WORLD}/Looks/Mdl{index}"


def copy_path(copy: int) -> str:
    """The Xform that holds one copy of a scene's slots. It is the `root` of the functions below."""
    return f"{WORLD}/Scene{copy}"


def environment_path(root: str) -> str:
    return f"{root}/Environment"


def shape_path(root: str, kind: str, index: int) -> str:
    """The prim of a unit shape, such as a "box"."""
    return f"{root}/{kind.title()}{index}"


def mesh_slot_path(root: str, slot: int) -> str:
    """The Xform that has the pose and the label of one instance of a mesh. `slot` indexes `Capacity.mesh_slots`."""
    return f"{root}/Mesh{slot}"


def geometry_path(root: str, slot: int, own_colours: bool) -> str:
    """The prim of a mesh slot's geometry. A slot holds its mesh twice: in its own colours, and for random materials."""
    name = "OwnColours" if own_colours else "Repainted"
    return f"{mesh_slot_path(root, slot)}/{name}"


def material_path(mesh_path: str) -> str:
    """The UsdPreviewSurface material of the mesh prim at `mesh_path`."""
    return f"{mesh_path}Material"


def set_stage_conventions(stage: Usd.Stage) -> None:
    """Declares metres, z up and the default prim, which USD reads from the root layer only."""
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.z)
    UsdGeom.SetStageMetersPerUnit(stage, 1.0)
    stage.GetRootLayer().defaultPrim = "World"


def write_base(
    folder: Path,
    assets: Assets,
    domes: np.ndarray,
    layout: StageLayout,
    user_files: UserFiles,
    payloads: Mapping[int, Payload],
) -> None:
    """Writes the stage into `folder`, with the textures and the environment maps that scenes may refer to.

    `payloads` are drawn in place of the meshes with those indices.
    """
    _write_images(folder, assets, domes)
    stage = Usd.Stage.CreateNew(str(folder / BASE), load=Usd.Stage.LoadNone)
    UsdGeom.Xform.Define(stage, WORLD)
    set_stage_conventions(stage)
    _add_cameras(stage, layout)
    _add_lights(stage, layout.bounds.capacity.lights)
    UsdGeom.Scope.Define(stage, f"{WORLD}/Looks")
    for index, material in enumerate(user_files.materials):
        add_mdl_material(stage, mdl_material_path(index), material)

    stage.CreateClassPrim(_PROTOTYPE)
    for slot, mesh_index in enumerate(layout.bounds.capacity.mesh_slots):
        _add_mesh_slot(stage, slot, assets, mesh_index, payloads.get(mesh_index))
    for kind, count in layout.bounds.shape_slots.items():
        _add_shape_slots(stage, kind, count)
    if user_files.environment:
        add_environment(stage, environment_path(_PROTOTYPE), user_files.environment)
    for copy in range(layout.copies):
        root = UsdGeom.Xform.Define(stage, copy_path(copy))
        root.AddTranslateOp().Set(Gf.Vec3d(*layout.copy_origin(copy).tolist()))
        root.GetPrim().GetReferences().AddInternalReference(_PROTOTYPE)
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


def _add_cameras(stage: Usd.Stage, layout: StageLayout) -> None:
    for tile in range(layout.mosaic.tiles):
        camera = UsdGeom.Camera.Define(stage, camera_path(tile))
        camera.CreateClippingRangeAttr((layout.bounds.near, layout.bounds.far))  # The default hides the first metre.
        camera.CreateFStopAttr(0.0)  # No defocus.
        camera.MakeMatrixXform().Set(Gf.Matrix4d())


def _add_mesh_slot(stage: Usd.Stage, slot: int, assets: Assets, mesh_index: int, payload: Payload | None) -> None:
    mesh = assets.meshes[mesh_index]
    part = mesh.part
    xform = UsdGeom.Xform.Define(stage, mesh_slot_path(_PROTOTYPE, slot))
    xform.MakeMatrixXform()
    label = f"obj_{part.object_id:06d}" if mesh_index < len(assets.bodies) else "other"
    UsdSemantics.LabelsAPI.Apply(xform.GetPrim(), "class").CreateLabelsAttr([label])

    own_path = geometry_path(_PROTOTYPE, slot, own_colours=True)
    if payload:
        add_payload(stage, own_path, payload).CreateVisibilityAttr(UsdGeom.Tokens.invisible)
        return
    vertices = part.vertices - part.centre  # Points are float32, and a mesh's origin can be far away.
    repainted_path = geometry_path(_PROTOTYPE, slot, own_colours=False)
    _add_mesh(stage, repainted_path, vertices, part.faces, projected_uv(vertices, part.faces))
    if mesh.colours is not None:
        _add_mesh(stage, own_path, vertices, part.faces, _corner_uv(mesh))


def _corner_uv(mesh: Mesh) -> np.ndarray | None:
    if mesh.texture is None or mesh.uv is None:
        return None
    uv_from_bottom = mesh.uv * (1, -1) + (0, 1)
    return uv_from_bottom[mesh.part.faces]


def _add_shape_slots(stage: Usd.Stage, kind: str, count: int) -> None:
    shape = _unit_shape(kind)
    vertices = np.array(shape.vertices)
    faces = np.array(shape.faces)
    corner_uv = projected_uv(vertices, faces)
    for index in range(count):
        mesh = _add_mesh(stage, shape_path(_PROTOTYPE, kind, index), vertices, faces, corner_uv)
        mesh.MakeMatrixXform()
        if kind == "plane":
            mesh.GetPrim().CreateAttribute(NO_SHADOW, Sdf.ValueTypeNames.Bool, custom=False).Set(False)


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
        light = UsdLux.DistantLight.Define(stage, light_path(index))
        light.CreateAngleAttr(_LIGHT_ANGULAR_SIZE_DEG)
        light.CreateNormalizeAttr(True)
        light.CreateVisibilityAttr(UsdGeom.Tokens.invisible)
        light.MakeMatrixXform()
        UsdLux.ShadowAPI.Apply(light.GetPrim())
