"""The USD stage that every scene of a job shares: hidden slots for the meshes, the shapes and the lights.

Scenes only set its attributes. No prim comes or goes, since Kit's memory grows when they do, and nothing is instanced,
since some releases leave instances unlabelled or invisible.
"""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from pxr import Sdf, Usd, UsdGeom, UsdLux, UsdSemantics, UsdShade, Vt

from perception.formats.images import write_image, write_radiance
from perception.geometry.part import Mesh
from perception.render.surfaces import corner_normals, projected_uv
from perception.scene.assets import Assets
from perception.scene.description import Capacity

BASE = "base.usdc"
CAMERA, DOME = "/World/Camera", "/World/Dome"
WHITE = "./textures/white.png"
_TYPES = Sdf.ValueTypeNames


def texture_file(index: int) -> str:
    return f"./textures/{index}.png"


def own_texture_file(mesh: int) -> str:
    return f"./textures/mesh{mesh}.png"


def dome_file(index: int) -> str:
    return f"./domes/{index}.hdr"


def slot_path(kind: str, index: int) -> str:
    return f"/World/{kind.title()}{index}"


def look_path(seat: int, own: bool) -> str:
    """A seat holds its mesh twice: in its own colours, and ready to be painted."""
    return f"{slot_path('seat', seat)}/{'OwnLook' if own else 'Painted'}{seat}"


def material_path(mesh: str) -> str:
    return f"/World/Looks/{Sdf.Path(mesh).name}"


def slot_counts(solids: int) -> dict[str, int]:
    """A capsule takes a cylinder and two ellipsoids."""
    return {"plane": 2, "box": solids, "cylinder": 2 * solids, "ellipsoid": 3 * solids}


def set_stage_conventions(stage: Any) -> None:
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.z)
    UsdGeom.SetStageMetersPerUnit(stage, 1.0)
    stage.GetRootLayer().defaultPrim = "World"


def _unit_shape(kind: str) -> Any:
    """From -1 to 1 along each axis."""
    if kind == "plane":
        return trimesh.Trimesh([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], [[0, 1, 2], [0, 2, 3]])
    if kind == "box":
        return trimesh.creation.box((2, 2, 2))
    return trimesh.creation.cylinder(1, 2, sections=48) if kind == "cylinder" else trimesh.creation.icosphere(3)


def _add_shader(stage: Any, path: str, kind: str, inputs: dict[str, tuple[Any, Any]]) -> Any:
    """`inputs` are a type and a value, or another shader's output."""
    shader = UsdShade.Shader.Define(stage, path)
    shader.CreateIdAttr(kind)
    for name, (value_type, value) in inputs.items():
        socket = shader.CreateInput(name, value_type)
        (socket.ConnectToSource if isinstance(value, UsdShade.Output) else socket.Set)(value)
    return shader


def _add_texture_lookup(stage: Any, material: str) -> Any:
    """A plain colour is a white texture times `scale`, so that no scene rewires a material and has it compiled."""
    reader = _add_shader(stage, f"{material}/Reader", "UsdPrimvarReader_float2", {"varname": (_TYPES.String, "st")})
    tiling = {"in": (_TYPES.Float2, reader.CreateOutput("result", _TYPES.Float2)), "scale": (_TYPES.Float2, (1, 1))}
    tiles = _add_shader(stage, f"{material}/Tiles", "UsdTransform2d", tiling)
    lookup = {
        "file": (_TYPES.Asset, WHITE),
        "st": (_TYPES.Float2, tiles.CreateOutput("result", _TYPES.Float2)),
        "scale": (_TYPES.Float4, (1, 1, 1, 1)),
        "sourceColorSpace": (_TYPES.Token, "sRGB"),
        **dict.fromkeys(("wrapS", "wrapT"), (_TYPES.Token, "repeat")),
    }
    return _add_shader(stage, f"{material}/Texture", "UsdUVTexture", lookup).CreateOutput("rgb", _TYPES.Float3)


def _add_material(stage: Any, path: str, textured: bool) -> Any:
    material = UsdShade.Material.Define(stage, path)
    if textured:
        colour = _add_texture_lookup(stage, path)
    else:
        reader = {"varname": (_TYPES.String, "displayColor")}
        colour = _add_shader(stage, f"{path}/Reader", "UsdPrimvarReader_float3", reader).CreateOutput(
            "result", _TYPES.Float3
        )
    inputs = {"diffuseColor": (_TYPES.Color3f, colour), "roughness": (_TYPES.Float, 0.5), "ior": (_TYPES.Float, 1.5)}
    surface = _add_shader(stage, f"{path}/Surface", "UsdPreviewSurface", inputs)
    material.CreateSurfaceOutput().ConnectToSource(surface.CreateOutput("surface", _TYPES.Token))
    return material


def _add_mesh(stage: Any, path: str, vertices: np.ndarray, faces: np.ndarray, uv: np.ndarray | None) -> Any:
    """With no `uv` (F, 3, 2), whose origin is at the bottom left, a scene gives it a colour for each vertex."""
    mesh = UsdGeom.Mesh.Define(stage, path)
    mesh.CreatePointsAttr(Vt.Vec3fArray.FromNumpy(vertices))
    mesh.CreateExtentAttr(Vt.Vec3fArray.FromNumpy(np.array([vertices.min(axis=0), vertices.max(axis=0)])))
    mesh.CreateFaceVertexCountsAttr(Vt.IntArray.FromNumpy(np.full(len(faces), 3, np.int32)))
    mesh.CreateFaceVertexIndicesAttr(Vt.IntArray.FromNumpy(faces.astype(np.int32).ravel()))
    mesh.CreateNormalsAttr(Vt.Vec3fArray.FromNumpy(corner_normals(vertices, faces).reshape(-1, 3)))
    mesh.SetNormalsInterpolation(UsdGeom.Tokens.faceVarying)
    mesh.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)  # The default rounds the surface off, away from its labels.
    mesh.CreateDoubleSidedAttr(True)  # Users' meshes have holes and flipped faces.
    mesh.CreateVisibilityAttr(UsdGeom.Tokens.invisible)
    if uv is None:
        mesh.CreateDisplayColorPrimvar(UsdGeom.Tokens.vertex).Set(Vt.Vec3fArray.FromNumpy(np.ones_like(vertices)))
    else:
        coordinates = UsdGeom.PrimvarsAPI(mesh).CreatePrimvar("st", _TYPES.TexCoord2fArray, UsdGeom.Tokens.faceVarying)
        coordinates.Set(Vt.Vec2fArray.FromNumpy(uv.reshape(-1, 2)))
    UsdShade.MaterialBindingAPI.Apply(mesh.GetPrim()).Bind(_add_material(stage, material_path(path), uv is not None))
    return mesh


def _add_seat(stage: Any, seat: int, mesh: Mesh, labelled: bool) -> None:
    part, holder = mesh.part, UsdGeom.Xform.Define(stage, slot_path("seat", seat))
    holder.MakeMatrixXform()
    if labelled:
        UsdSemantics.LabelsAPI.Apply(holder.GetPrim(), "class").CreateLabelsAttr([f"obj_{part.object_id:06d}"])
    centred = part.vertices - part.centre  # Points are float32, and a mesh's origin can be far away.
    _add_mesh(stage, look_path(seat, False), centred, part.faces, projected_uv(centred, part.faces))
    if mesh.colours is not None:
        uv = None if mesh.texture is None or mesh.uv is None else (mesh.uv * (1, -1) + (0, 1))[part.faces]
        _add_mesh(stage, look_path(seat, True), centred, part.faces, uv)


def _add_lights(stage: Any, lights: int) -> None:
    dome = UsdLux.DomeLight.Define(stage, DOME)
    dome.CreateTextureFileAttr(dome_file(0))
    dome.CreateTextureFormatAttr(UsdLux.Tokens.latlong)
    dome.MakeMatrixXform()
    for index in range(lights):
        light = UsdLux.DistantLight.Define(stage, slot_path("light", index))
        light.CreateAngleAttr(3.0)
        light.CreateNormalizeAttr(True)
        light.CreateVisibilityAttr(UsdGeom.Tokens.invisible)
        light.MakeMatrixXform()
        UsdLux.ShadowAPI.Apply(light.GetPrim())


def write_base(folder: Path, assets: Assets, domes: np.ndarray, capacity: Capacity) -> None:
    write_image(folder / WHITE, np.full((4, 4, 3), 255, np.uint8))
    for index, texture in enumerate(assets.textures):
        write_image(folder / texture_file(index), texture)
    for index, dome in enumerate(domes):
        write_radiance(folder / dome_file(index), dome)
    for index, mesh in enumerate(assets.meshes):
        if mesh.texture is not None:
            write_image(folder / own_texture_file(index), mesh.texture)
    stage = Usd.Stage.CreateNew(str(folder / BASE))
    UsdGeom.Xform.Define(stage, "/World")
    UsdGeom.Scope.Define(stage, "/World/Looks")
    set_stage_conventions(stage)
    camera, sizes = UsdGeom.Camera.Define(stage, CAMERA), [mesh.part.diameter for mesh in assets.part_meshes]
    camera.CreateClippingRangeAttr((0.01 * min(sizes), 500 * max(sizes)))  # The default hides all within a metre.
    camera.CreateFStopAttr(0.0)
    camera.MakeMatrixXform()
    for seat, index in enumerate(capacity.seats):
        _add_seat(stage, seat, assets.meshes[index], labelled=index < len(assets.bodies))
    for kind, count in slot_counts(capacity.solids).items():
        shape = _unit_shape(kind)
        vertices, faces = np.array(shape.vertices), np.array(shape.faces)
        for index in range(count):
            _add_mesh(stage, slot_path(kind, index), vertices, faces, projected_uv(vertices, faces)).MakeMatrixXform()
    _add_lights(stage, capacity.lights)
    stage.Save()
