"""Adds users' own environment, clutter assets and MDL materials to the base stage."""

from pxr import Gf, Sdf, Usd, UsdGeom, UsdShade

from perception.render.replicator.user_files import Environment, MdlMaterial, Payload

_CONTENT = "Content"


def add_payload(stage: Usd.Stage, path: str, payload: Payload) -> UsdGeom.Xform:
    """The content is a child of the Xform at `path`, so that its own transform is kept.

    Only Isaac Sim loads it. This process never has to, however large it is.
    """
    xform = UsdGeom.Xform.Define(stage, path)
    xform.MakeMatrixXform().Set(Gf.Matrix4d(payload.parent_from_file.T.tolist()))
    stage.DefinePrim(f"{path}/{_CONTENT}").GetPayloads().AddPayload(str(payload.file), payload.prim)
    return xform


def add_environment(stage: Usd.Stage, path: str, environment: Environment) -> None:
    add_payload(stage, path, environment.payload)
    for light in environment.distant_lights:
        Sdf.CreatePrimInLayer(stage.GetRootLayer(), f"{path}/{_CONTENT}/{light}").active = False


def add_mdl_material(stage: Usd.Stage, path: str, source: MdlMaterial) -> None:
    shader = UsdShade.Shader.Define(stage, f"{path}/Shader")
    shader.SetSourceAsset(Sdf.AssetPath(str(source.file)), "mdl")
    shader.SetSourceAssetSubIdentifier(source.name, "mdl")
    output = shader.CreateOutput("out", Sdf.ValueTypeNames.Token)
    material = UsdShade.Material.Define(stage, path)
    material.CreateSurfaceOutput("mdl").ConnectToSource(output)
    material.CreateDisplacementOutput("mdl").ConnectToSource(output)
    material.CreateVolumeOutput("mdl").ConnectToSource(output)
