"""Rendering and training, each against its bare engine. Nothing else should run on the machine meanwhile."""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import mujoco_warp
import numpy as np
from step_rates import step_rates
from timing import timed_calls

from perception.render.backends import Warp
from perception.render.config import RenderConfig, ReplicatorConfig
from perception.render.frame_generator import load_assets, sample_scene
from perception.render.job import render_dataset
from perception.render.replicator.domes import make_domes
from perception.render.replicator.layout import StageLayout, plan_mosaic
from perception.render.replicator.shared_scenes import part_scene_bounds
from perception.render.replicator.usd_scene import SceneWriter
from perception.render.replicator.user_files import UserFiles
from perception.scene.assets import Assets
from perception.scene.sampler import Sampler


def warp_rates(config: RenderConfig, assets: Assets, frames: int, out: Path) -> tuple[float, float]:
    """Frames a second in one process: of the calls of `mujoco_warp.render` alone, and of the whole job."""
    render_dataset(config, 16, out.with_name("warm"), 1, assets, Warp())  # Compiles the kernels.
    with timed_calls(mujoco_warp, "render") as calls:
        render_dataset(config, frames, out, 1, assets, Warp())
    job_seconds = time.perf_counter() - calls[0].started
    return frames / sum(call.seconds for call in calls), frames / job_seconds


def cycles_rate(python: Path, config: RenderConfig, assets: Assets, scenes: int, folder: Path) -> float:
    sampler = Sampler(config.scene, assets)
    size = config.scene.view.size
    settings = ReplicatorConfig(tiles=1, views=1, light_gain=0.001)  # Blender's lights are in other units.
    layout = StageLayout(part_scene_bounds(replace(config, replicator=settings), assets), plan_mosaic(size, size, 1))
    writer = SceneWriter(folder, assets, make_domes(None, np.random.default_rng(0)), layout, UserFiles(), settings)
    for number in range(scenes + 1):
        writer.write([sample_scene(number, config, sampler)], f"scene{number:04d}.usdc")
    command: list[Path | str] = [
        python,
        Path(__file__).with_name("cycles_worker.py"),
        folder,
        str(config.scene.view.size),
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return scenes / sum(json.loads((folder / "seconds.json").read_text())[1:])  # The first loads its kernels.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--real", type=Path, help="photos, to time `fit` with cut-paste augmentation")
    parser.add_argument("--bpy-python", type=Path, help="the python of an environment with bpy")
    parser.add_argument("--frames", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=6, help="of timing `fit` and then the network")
    parser.add_argument("--out", type=Path, help="keeps the frames of both renderers")
    options = parser.parse_args()
    config = replace(RenderConfig(), mesh=options.mesh)
    assets = load_assets(config)
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        bare, ours = warp_rates(config, assets, options.frames, out / "data")
        print(f"Labelled frames to disk: {ours:.1f}/s. mujoco_warp.render: {bare:.1f}/s. Ratio {ours / bare:.2f}.")
        if options.bpy_python:
            cycles = cycles_rate(options.bpy_python, config, assets, 24, out / "cycles")
            print(f"Cycles: {cycles:.2f}/s. Ratio {ours / cycles:.1f}.")
        fit, bare = step_rates(out / "data", options.real, options.turns, Path(scratch, "fit"))
        print(f"fit: {fit:.2f} steps/s. The network alone: {bare:.2f}/s. Ratio {fit / bare:.2f}.")


if __name__ == "__main__":
    main()
