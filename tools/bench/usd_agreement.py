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
from pxr import Gf, Sdf, Usd, UsdShade

from perception.formats.images import read_image, write_image
from perception.geometry.camera import pixel_centres
from perception.geometry.drawing import contact_sheet
from perception.geometry.part import Mesh
from perception.metrics.pose import iou
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets, sample_scene
from perception.render.replicator import usd_base
from perception.render.replicator.domes import make_domes
from perception.render.replicator.frames import covering_camera
from perception.render.replicator.usd_scene import SceneWriter
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import Assets, make_assets
from perception.scene.description import Material, MeshInstance, Scene
from perception.scene.sampler import Sampler


def with_ramp(mesh: Mesh) -> Mesh:
    """In a texture whose red rises to the right and whose green rises downwards, so that any flip shows."""
    ramp = np.dstack([20 + pixel_centres((64, 64)) * 3, np.full((64, 64), 255)]).astype(np.uint8)
    across = mesh.part.vertices[:, :2] - mesh.part.vertices[:, :2].min(axis=0)
    return replace(mesh, texture=ramp, uv=0.1 + 0.8 * across / across.max(axis=0))


def write_sequence(scenes: list[Path], path: Path) -> None:
    """One stage with a scene at each time code. The part glows in its own colours, and all else is black.

    Nothing is lit, because in software usdrecord takes minutes over one lit frame.
    """
    stage = Usd.Stage.CreateNew(str(path))
    stage.GetRootLayer().subLayerPaths.append(f"./{usd_base.BASE}")
    usd_base.set_stage_conventions(stage)
    for time, scene in enumerate(scenes):
        source = Usd.Stage.Open(str(scene))
        for prim in source.Traverse():
            for attribute in prim.GetAuthoredAttributes():
                varies = attribute.GetName().startswith(("inputs:", "xformOp:", "visibility", "focal", "primvars:d"))
                if attribute.HasAuthoredValue() and (varies or "Aperture" in attribute.GetName()):
                    stage.GetAttributeAtPath(attribute.GetPath()).Set(attribute.Get(), time)
    stage.GetPrimAtPath(usd_base.DOME).SetActive(False)
    for material in stage.GetPrimAtPath("/World/Looks").GetChildren():
        surface = UsdShade.Shader(material.GetChild("Surface"))
        colour = surface.GetInput("diffuseColor")
        if material.GetPath() == usd_base.material_path(usd_base.geometry_path(0, True)):
            glow = surface.CreateInput("emissiveColor", Sdf.ValueTypeNames.Color3f)
            glow.ConnectToSource(UsdShade.Output(colour.GetValueProducingAttributes()[0]))
        colour.DisconnectSource()
        colour.Set(Gf.Vec3f(0))
    stage.Save()


def record(assets: Assets, scenes: list[Scene], config: RenderConfig, folder: Path) -> list[np.ndarray]:
    """usdrecord's pictures of the scenes, through their own cameras."""
    domes = make_domes(None, np.random.default_rng(0))
    writer = SceneWriter(folder, assets, domes, Sampler(config.scene, assets).capacity, gain=0)
    cameras = []
    pixel_maps = []
    paths = []
    for number, scene in enumerate(scenes):
        camera, pixel_map = covering_camera(scene.camera)
        cameras.append(camera)
        pixel_maps.append(pixel_map)
        paths.append(writer.write(scene, camera, f"{number}.usda"))
    for path in paths:
        subprocess.run(["usdchecker", path], check=True, stdout=subprocess.DEVNULL)
    write_sequence(paths, folder / "sequence.usdc")
    options = ["--camera", usd_base.CAMERA, "--imageWidth", str(cameras[0].width), "--disableCameraLight"]
    options += ["--frames", f"0:{len(scenes) - 1}"]
    subprocess.run(["usdrecord", *options, folder / "sequence.usdc", folder / "###.png"], check=True)
    return [
        cv2.remap(read_image(folder / f"{number:03d}.png"), pixel_map, None, cv2.INTER_LINEAR)
        for number, pixel_map in enumerate(pixel_maps)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("openusd", type=Path, help="the folder of that environment")
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--scenes", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/usd_agreement"), help="a new folder")
    options = parser.parse_args()
    os.environ["PATH"] = f"{options.openusd / 'bin'}:{os.environ['PATH']}"  # usdrecord takes the first python there.
    config = RenderConfig(mesh=options.mesh)
    assets = load_assets(config)
    sampler = Sampler(config.scene, assets)
    sampled = (sample_scene(number, config, sampler) for number in range(2 * options.scenes))
    scenes = [scene for scene in sampled if scene.placed][: options.scenes]
    ramped = make_assets(
        with_ramp(replace(assets.mesh, colours=np.zeros(assets.mesh.part.vertices.shape))), assets.textures
    )
    flat = [
        replace(
            scene,
            placed=[MeshInstance(0, scene.placed[0].world_from_mesh, Material(np.ones(3)), True)],
            lights=[],
            ambient=np.ones(3),
        )
        for scene in scenes
    ]
    pictures = record(ramped, flat, config, options.out / "scenes")
    frames = WarpRenderer(ramped, sampler.capacity).draw(flat)
    overlaps = []
    errors = []
    for picture, frame in zip(pictures, frames, strict=True):
        visible = frame.instances[0].visible
        overlaps.append(iou(picture[..., 2] > 187, visible))  # Half the light, in sRGB.
        inside = cv2.erode(visible.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        errors.extend(np.abs(picture[inside].astype(int) - frame.rgb[inside]).max(axis=-1))
    print(f"usdchecker passed {len(scenes)} stages. Mask IoU: mean {np.mean(overlaps):.3f}.")
    for overlap, frame in sorted(zip(overlaps, frames, strict=True), key=lambda pair: pair[0])[:3]:
        print(f"Among the lowest: {overlap:.3f}, on a mask of {frame.instances[0].visible.sum()} pixels.")
    print(f"Texture: mean difference {np.mean(errors):.1f} of 255 levels.")
    tiles = [tile for picture, frame in zip(pictures, frames, strict=True) for tile in (frame.rgb, picture)]
    write_image(options.out / "sheet.png", contact_sheet(tiles, 8, 192))
    print(f"{options.out / 'sheet.png'} has each pair: Warp on the left, and usdrecord on the right.")


if __name__ == "__main__":
    main()
