"""Rendering and training, each against its bare engine. Nothing else should run on the machine meanwhile."""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import mujoco_warp
import numpy as np
import torch
from lightning import Callback, Trainer
from timing import timed_calls

from perception.data.augment import to_float
from perception.render.backends import Warp
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets, sample_scene
from perception.render.job import render_dataset
from perception.render.replicator.domes import make_domes
from perception.render.replicator.frames import covering_camera
from perception.render.replicator.usd_scene import SceneWriter
from perception.scene.assets import Assets
from perception.scene.sampler import Sampler
from perception.training.cli import run_command

_WARM_UP_STEPS = 6
_TIMED_STEPS = 12


def warp_rates(config: RenderConfig, assets: Assets, frames: int, out: Path) -> tuple[float, float]:
    """Frames a second in one process: of the calls of `mujoco_warp.render` alone, and of the whole job."""
    render_dataset(config, 16, out.with_name("warm"), 1, assets, Warp())  # Compiles the kernels.
    with timed_calls(mujoco_warp, "render") as calls:
        render_dataset(config, frames, out, 1, assets, Warp())
    job_seconds = time.perf_counter() - calls[0].started
    return frames / sum(call.seconds for call in calls), frames / job_seconds


def cycles_rate(python: Path, config: RenderConfig, assets: Assets, scenes: int, folder: Path) -> float:
    sampler = Sampler(config.scene, assets)
    writer = SceneWriter(folder, assets, make_domes(None, np.random.default_rng(0)), sampler.capacity, 1)
    for number in range(scenes + 1):
        scene = sample_scene(number, config, sampler)
        writer.write(scene, covering_camera(scene.camera)[0], f"scene{number:04d}.usdc")
    command: list[Path | str] = [
        python,
        Path(__file__).with_name("cycles_worker.py"),
        folder,
        str(config.scene.view.size),
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return scenes / sum(json.loads((folder / "seconds.json").read_text())[1:])  # The first loads its kernels.


class StepRates(Callback):
    """Times `fit`'s steps and the network's alone (forward, loss, backward and update on one batch), in alternation."""

    def __init__(self, turns: int) -> None:
        self._turns = turns
        self.fit: list[float] = []
        self.bare: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        if trainer.global_step % (_WARM_UP_STEPS + _TIMED_STEPS) == _WARM_UP_STEPS:
            self._started = time.perf_counter()
        elif trainer.global_step % (_WARM_UP_STEPS + _TIMED_STEPS) == 0:
            self.fit.append((time.perf_counter() - self._started) / _TIMED_STEPS)
            self.bare.append(self._bare_step(trainer.optimizers[0], module, batch))
            trainer.should_stop = len(self.fit) == self._turns

    @staticmethod
    @torch.enable_grad()
    def _bare_step(optimizer: Any, module: Any, batch: Any) -> float:
        time.sleep(0.5)  # Any loader processes fill their queues, and then rest.
        images = to_float(batch["image"])
        started = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            optimizer.zero_grad()
            features = module(images).decoder[: len(batch["mask"])]
            torch.stack(list(module.supervised_losses(features, batch).values())).sum().backward()
            optimizer.step()
        return (time.perf_counter() - started) / _TIMED_STEPS


def step_rates(data: Path, real: Path | None, turns: int, out: Path, *more: str) -> tuple[float, float]:
    rates = StepRates(turns)
    inputs = [f"--data.synthetic={data}", f"--data.real={real or 'null'}"]
    run_command(
        ["fit", *inputs, "--data.photos.pseudo_label_rounds=[]", f"--trainer.default_root_dir={out}", *more], [rates]
    )
    return turns / sum(rates.fit), turns / sum(rates.bare)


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
