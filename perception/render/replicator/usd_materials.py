"""The UsdPreviewSurface materials of the base stage. Each mesh has its own, and scenes only change its inputs."""

from pxr import Sdf, Usd, UsdShade

WHITE_TEXTURE = "./textures/white.png"
_TYPES = Sdf.ValueTypeNames


def add_textured_material(stage: Usd.Stage, path: str) -> UsdShade.Material:
    """Adds a material whose colour is a tiled texture times the texture shader's `scale`.

    A plain colour uses a white texture, so that no scene has to rewire a material and have it compiled again.
    """
    material = UsdShade.Material.Define(stage, path)

    reader = _add_shader(stage, f"{path}/Reader", "UsdPrimvarReader_float2")
    reader.CreateInput("varname", _TYPES.String).Set("st")
    uv = reader.CreateOutput("result", _TYPES.Float2)

    tiling = _add_shader(stage, f"{path}/Tiles", "UsdTransform2d")
    tiling.CreateInput("in", _TYPES.Float2).ConnectToSource(uv)
    tiling.CreateInput("scale", _TYPES.Float2).Set((1, 1))
    tiled_uv = tiling.CreateOutput("result", _TYPES.Float2)

    texture = _add_shader(stage, f"{path}/Texture", "UsdUVTexture")
    texture.CreateInput("file", _TYPES.Asset).Set(WHITE_TEXTURE)
    texture.CreateInput("st", _TYPES.Float2).ConnectToSource(tiled_uv)
    texture.CreateInput("scale", _TYPES.Float4).Set((1, 1, 1, 1))
    texture.CreateInput("sourceColorSpace", _TYPES.Token).Set("sRGB")
    texture.CreateInput("wrapS", _TYPES.Token).Set("repeat")
    texture.CreateInput("wrapT", _TYPES.Token).Set("repeat")

    _add_surface(stage, material, texture.CreateOutput("rgb", _TYPES.Float3))
    return material


def add_vertex_colour_material(stage: Usd.Stage, path: str) -> UsdShade.Material:
    """Adds a material whose colour is the mesh's `displayColor` primvar."""
    material = UsdShade.Material.Define(stage, path)
    reader = _add_shader(stage, f"{path}/Reader", "UsdPrimvarReader_float3")
    reader.CreateInput("varname", _TYPES.String).Set("displayColor")
    _add_surface(stage, material, reader.CreateOutput("result", _TYPES.Float3))
    return material


def _add_surface(stage: Usd.Stage, material: UsdShade.Material, colour: UsdShade.Output) -> None:
    surface = _add_shader(stage, f"{material.GetPath()}/Surface", "UsdPreviewSurface")
    surface.CreateInput("diffuseColor", _TYPES.Color3f).ConnectToSource(colour)
    surface.CreateInput("roughness", _TYPES.Float).Set(0.5)
    surface.CreateInput("metallic", _TYPES.Float).Set(0.0)
    surface.CreateInput("ior", _TYPES.Float).Set(1.5)
    material.CreateSurfaceOutput().ConnectToSource(surface.CreateOutput("surface", _TYPES.Token))


def _add_shader(stage: Usd.Stage, path: str, shader_id: str) -> UsdShade.Shader:
    shader = UsdShade.Shader.Define(stage, path)
    shader.CreateIdAttr(shader_id)
    return shader
