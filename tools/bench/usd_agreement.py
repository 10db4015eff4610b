"""Has OpenUSD's own renderer draw the stages that Replicator is given, and compares them with MuJoCo Warp's labels.

It needs a conda environment with conda-forge's openusd, and a display: run it under xvfb-run.
"""

import argparse
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from pxr import Gf, Sdf, Usd, UsdGeom, UsdShade

from perception.formats.images import read_image, write_image
from perception.geometry.camera import pixel_centres
from perception.geometry.drawing import contact_sheet
from perception.geometry.part import Mesh
from perception.geometry.poses import rigid
from perception.metrics.pose import iou
from perception.render.config import RenderConfig, ReplicatorConfig
from perception.render.frame_generator import load_assets
from perception.render.replicator import usd_base
from perception.render.replicator.domes import make_domes
from perception.render.replicator.frames import covering_camera
from perception.render.replicator.layout import StageLayout, group_into_steps, plan_mosaic
from perception.render.replicator.shared_scenes import SharedScenes, part_scene_bounds
from perception.render.replicator.usd_scene import SceneWriter
from perception.render.replicator.user_files import read_user_files
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import Assets, make_assets
from perception.scene.description import Material, MeshInstance, Scene, Shape

_RECORDING_CAMERA = usd_base.camera_path(0)
_POST_POSITIONS = np.array([[0.7, 0, 1], [-0.7, 0.2, 1], [0.1, 0.7, 1], [0, -0.7, 1]])  # Diameters.
_POST_HALF_SIZE = np.array([0.06, 0.06, 1])
_ANCHOR = "/Room/Anchor"


def with_ramp(mesh: Mesh) -> Mesh:
    """In a texture whose red rises to the right and whose green rises downwards, so that any flip shows."""
    ramp = np.dstack([20 + pixel_centres((64, 64)) * 3, np.full((64, 64), 255)]).astype(np.uint8)
    across = mesh.part.vertices[:, :2] - mesh.part.vertices[:, :2].min(axis=0)
    return replace(mesh, texture=ramp, uv=0.1 + 0.8 * across / across.max(axis=0))


def write_environment(path: Path, diameter: float) -> list[Shape]:
    """Writes four posts around a turned anchor, in centimetres with y up. Returns them as Warp should draw them."""
    stage = Usd.Stage.CreateNew(str(path))
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.y)
    UsdGeom.SetStageMetersPerUnit(stage, 0.01)
    stage.SetDefaultPrim(UsdGeom.Xform.Define(stage, "/Room").GetPrim())
    anchor = UsdGeom.Xform.Define(stage, _ANCHOR)
    anchor.AddTranslateOp().Set((250, 80, -120))
    anchor.AddRotateYOp().Set(35)
    posts = []
    for index, position in enumerate(_POST_POSITIONS * diameter):
        x, y, z = 100 * position
        cube = UsdGeom.Cube.Define(stage, f"{_ANCHOR}/Post{index}")
        cube.CreateDisplayColorAttr([(0, 0, 0)])
        cube.AddTranslateOp().Set((x, z, -y))
        cube.AddScaleOp().Set(Gf.Vec3f(*100 * diameter * _POST_HALF_SIZE[[0, 2, 1]]))
        posts.append(Shape("box", rigid(translation=position), diameter * _POST_HALF_SIZE, Material(np.zeros(3))))
    stage.Save()
    return posts


def write_sequence(tiles: list[tuple[Path, int]], path: Path) -> None:
    """One stage with a step's layer and one of its cameras at each time code. Only the part glows, in its own colours.

    Nothing is lit, because in software usdrecord takes minutes over one lit frame.
    """
    stage = Usd.Stage.CreateNew(str(path))
    stage.GetRootLayer().subLayerPaths.append(f"./{usd_base.BASE}")
    usd_base.set_stage_conventions(stage)
    for time, (layer_path, tile) in enumerate(tiles):
        layer = Sdf.Layer.FindOrOpen(str(layer_path))
        paths: list[Sdf.Path] = []
        layer.Traverse(Sdf.Path.absoluteRootPath, paths.append)
        for source in filter(Sdf.Path.IsPrimPropertyPath, paths):
            destination = source.ReplacePrefix(usd_base.camera_path(tile), _RECORDING_CAMERA)
            if tile == 0 or source.GetPrimPath() != _RECORDING_CAMERA:
                stage.GetAttributeAtPath(destination).Set(layer.GetAttributeAtPath(source).default, time)
    stage.GetPrimAtPath(usd_base.DOME).SetActive(False)
    for prim in stage.Traverse():
        if prim.GetName() != "Surface":
            continue
        surface = UsdShade.Shader(prim)
        colour = surface.GetInput("diffuseColor")
        if prim.GetParent().GetName() == "OwnColoursMaterial":
            glow = surface.CreateInput("emissiveColor", Sdf.ValueTypeNames.Color3f)
            glow.ConnectToSource(UsdShade.Output(colour.GetValueProducingAttributes()[0]))
        colour.DisconnectSource()
        colour.Set(Gf.Vec3f(0))
    stage.Save()


def record(assets: Assets, scenes: list[Scene], config: RenderConfig, folder: Path) -> list[np.ndarray]:
    """usdrecord's pictures of the scenes, each through the camera of its own tile."""
    size = config.scene.view.size
    # With larger tiles, as usdrecord's edges are not antialiased in linear light.
    mosaic = replace(plan_mosaic(size, size, config.replicator.tiles), tile_size=(600, 600))
    layout = StageLayout(part_scene_bounds(config, assets), mosaic)
    domes = make_domes(None, np.random.default_rng(0))
    writer = SceneWriter(folder, assets, domes, layout, read_user_files(config.replicator), config.replicator)
    tiles = []
    for indices in group_into_steps(dict(enumerate(scenes)), mosaic.tiles, layout.copies):
        path = writer.write([scenes[index] for index in indices], f"{indices[0]}.usda")
        subprocess.run(["usdchecker", path], check=True, stdout=subprocess.DEVNULL)
        tiles += [(path, tile) for tile in range(len(indices))]
    print(f"usdchecker passed {len({path for path, _ in tiles})} stages, with {len(tiles)} tiles.")
    write_sequence(tiles, folder / "sequence.usdc")
    options = ["--camera", _RECORDING_CAMERA, "--imageWidth", str(mosaic.tile_size[0]), "--disableCameraLight"]
    options += ["--frames", f"0:{len(scenes) - 1}"]
    subprocess.run(["usdrecord", *options, folder / "sequence.usdc", folder / "###.png"], check=True)
    pictures = []
    for number, scene in enumerate(scenes):
        pixel_map = covering_camera(scene.camera, mosaic.tile_size).pixel_map
        pictures.append(cv2.remap(read_image(folder / f"{number:03d}.png"), pixel_map, None, cv2.INTER_LINEAR))
    return pictures


def unlit_scenes(config: RenderConfig, assets: Assets, count: int) -> list[Scene]:
    """The job's first frames that show the part. It is white, so that its texture shows as it is."""
    sampler = SharedScenes(config, assets)
    no_lights: list = []
    white_parts: dict[bytes, list[MeshInstance]] = {}
    scenes = []
    for scene in map(sampler.scene, range(2 * count)):
        if scene.placed:
            pose = scene.placed[0].world_from_mesh
            placed = white_parts.setdefault(pose.tobytes(), [MeshInstance(0, pose, Material(np.ones(3)), True)])
            scenes.append(replace(scene, placed=placed, lights=no_lights, ambient=np.ones(3), ambient_occlusion=0))
    return scenes[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("openusd", type=Path, help="the folder of that environment")
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--scenes", type=int, default=32)
    parser.add_argument("--environment", action="store_true", help="draw them in a USD environment of four posts")
    parser.add_argument("--out", type=Path, default=Path("runs/usd_agreement"), help="a new folder")
    options = parser.parse_args()
    os.environ["PATH"] = f"{options.openusd / 'bin'}:{os.environ['PATH']}"  # usdrecord takes the first python there.
    config = RenderConfig(mesh=options.mesh)
    assets = load_assets(config)
    colours = np.zeros(assets.mesh.part.vertices.shape)
    ramped = make_assets(with_ramp(replace(assets.mesh, colours=colours)), assets.textures)
    scenes = unlit_scenes(config, assets, options.scenes)

    posts = []
    if options.environment:
        options.out.mkdir(parents=True, exist_ok=True)
        path = options.out / "environment.usda"
        posts = write_environment(path, assets.mesh.part.diameter)
        settings = ReplicatorConfig(environment=path, environment_anchor=_ANCHOR, environment_prob=1)
        config = replace(config, replicator=settings)
    pictures = record(ramped, scenes, config, options.out / "scenes")
    capacity = part_scene_bounds(config, assets).capacity
    renderer = WarpRenderer(ramped, replace(capacity, solids=capacity.solids + len(posts)))
    frames = renderer.draw([replace(scene, shapes=scene.shapes + posts) for scene in scenes])

    overlaps = []
    errors = []
    for picture, frame in zip(pictures, frames, strict=True):
        visible = frame.instances[0].visible
        overlaps.append(iou(picture[..., 2] > 187, visible))  # Half the light, in sRGB.
        inside = cv2.erode(visible.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        errors.extend(np.abs(picture[inside].astype(int) - frame.rgb[inside]).max(axis=-1))
    print(f"Mask IoU: mean {np.mean(overlaps):.3f}.")
    for overlap, frame in sorted(zip(overlaps, frames, strict=True), key=lambda pair: pair[0])[:3]:
        print(f"Among the lowest: {overlap:.3f}, on a mask of {frame.instances[0].visible.sum()} pixels.")
    print(f"Texture: mean difference {np.mean(errors):.1f} of 255 levels.")
    tiles = [tile for picture, frame in zip(pictures, frames, strict=True) for tile in (frame.rgb, picture)]
    write_image(options.out / "sheet.png", contact_sheet(tiles, 8, 192))
    print(f"{options.out / 'sheet.png'} has each pair: Warp on the left, and usdrecord on the right.")


if __name__ == "__main__":
    main()
