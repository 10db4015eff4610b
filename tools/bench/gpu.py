"""Checks every CUDA path against the CPU's result, and times each beside its bare engine.

Without a GPU the same code runs on Warp's and torch's CPU devices. That tests this script, and nothing about CUDA.
It exits with status 1 if any result disagrees.
"""

import argparse
import copy
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import mujoco_warp
import numpy as np
import torch
import warp
from step_rates import step_rates
from timing import timed_calls

from perception.console import clock, quiet
from perception.data.augment import to_float
from perception.data.samples import plain_sample
from perception.encoder.pose import PoseEncoder
from perception.encoder.targets import supervised_losses
from perception.export.checkpoint import export_checkpoint
from perception.formats.bop import Frame
from perception.formats.checkpoints import read_checkpoint
from perception.formats.dataset import Dataset
from perception.formats.models import open_model
from perception.geometry.views import whole_view
from perception.policy.config import make_policy_config
from perception.policy.train import train_policy
from perception.render import rasterizer, warp_renderer
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator, load_assets
from perception.render.job import render_dataset
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.preflight import expert_rollout
from perception.robot.envs.workcell_frames import WorkcellFrames
from perception.robot.sim.physics import seconds_per_control_step
from perception.robot.tasks.reach import Reach
from perception.runtime.pose.maps import network_inputs
from perception.scene.assets import built_in_mesh

_HAS_CUDA = warp_renderer.cuda_devices() > 0
_COMPARED_FRAMES = 32
_TIMED_FRAMES = 2000 if _HAS_CUDA else 200
_PHYSICS_ENVS = 1024 if _HAS_CUDA else 8
_TIMED_RUNS = 20


class Result(NamedTuple):
    difference: float
    tolerance: float
    difference_unit: str
    rate: float
    bare_rate: float
    rate_unit: str


@contextmanager
def warp_on_the_cpu() -> Iterator[None]:
    with patch.object(warp_renderer, "cuda_devices", lambda: 0), patch.object(rasterizer, "cuda_devices", lambda: 0):
        yield


@contextmanager
def timed_launches(owner: object, name: str) -> Iterator[Callable[[], float]]:
    """Yields a function for the seconds spent in `owner.name` so far, with the kernels that it started."""
    launch = getattr(owner, name)

    def launch_and_wait(*arguments: Any, **named: Any) -> None:
        launch(*arguments, **named)
        warp.synchronize()

    with patch.object(owner, name, launch_and_wait), timed_calls(owner, name) as calls:
        yield lambda: sum(call.seconds for call in calls)


def compare_frames(make_source: Callable[[], Callable[[range], Iterator[Frame]]], owner: object, name: str) -> Result:
    """`owner.name` is the bare engine's call."""
    with warp_on_the_cpu():
        expected = list(make_source()(range(_COMPARED_FRAMES)))
    source = make_source()
    is_different = []
    for frame, reference in zip(source(range(_COMPARED_FRAMES)), expected, strict=True):
        colour_differs = np.abs(frame.rgb.astype(int) - reference.rgb).max(axis=2) > 8
        is_different.append(colour_differs | (np.abs(frame.depth - reference.depth) > 0.01 * reference.depth))
        for instance, other in zip(frame.instances, reference.instances, strict=True):
            is_different[-1] |= (instance.visible ^ other.visible) | (instance.mask ^ other.mask)
    with timed_launches(owner, name) as engine_seconds:
        started = time.perf_counter()
        list(source(range(_TIMED_FRAMES)))
        seconds = time.perf_counter() - started
    rates = (_TIMED_FRAMES / seconds, _TIMED_FRAMES / engine_seconds())
    return Result(100 * float(np.mean(is_different)), 1.0, "% of pixels", *rates, "frames")


def check_ray_casting(_: Path) -> Result:
    config = RenderConfig()
    assets = load_assets(config)
    return compare_frames(lambda: FrameGenerator(config, assets).frames, mujoco_warp, "render")


def check_rasterizer(_: Path) -> Result:
    workcell = lay_out_workcell(WorkcellConfig(), Reach(), built_in_mesh())
    return compare_frames(lambda: WorkcellFrames(workcell, Reach(), RenderConfig()).frames, warp, "launch")


def check_physics(_folder: Path) -> Result:
    task = Reach()
    workcell = lay_out_workcell(WorkcellConfig(), task, built_in_mesh())
    on_cpu = list(expert_rollout(workcell, task, _PHYSICS_ENVS, np.random.default_rng(0), "batch"))[-1]
    on_warp = list(expert_rollout(workcell, task, _PHYSICS_ENVS, np.random.default_rng(0), "warp"))[-1]
    difference = float(np.quantile(np.abs(on_warp.joints - on_cpu.joints), 0.99))
    print(f"mujoco.batch takes {_PHYSICS_ENVS / seconds_per_control_step(on_cpu.physics):,.0f} steps a second.")
    with timed_launches(warp, "capture_launch") as engine_seconds:
        started = time.perf_counter()
        for _ in range(_TIMED_RUNS):
            on_warp.step(on_warp.targets_for(on_warp.expert_actions()))
        seconds = time.perf_counter() - started
    steps = _TIMED_RUNS * _PHYSICS_ENVS
    return Result(difference, 0.01, "rad", steps / seconds, steps / engine_seconds(), "steps")


def check_training(folder: Path) -> Result:
    """Compares the gradient of one batch, in float32."""
    with quiet():
        render_dataset(RenderConfig(), 200, folder / "data", workers=1)
        fit_rate, bare_rate = step_rates(folder / "data", None, 2, folder / "fit")
    dataset = Dataset(folder / "data")
    batch = torch.utils.data.default_collate([plain_sample(dataset[index], dataset.parts) for index in range(8)])
    encoder = PoseEncoder.rebuild(read_checkpoint(folder / "fit/best.ckpt", "encoder")).train()
    gradients = []
    for device in ("cpu", "cuda" if torch.cuda.is_available() else "cpu"):
        network = copy.deepcopy(encoder).to(device)
        moved = {name: value.to(device) for name, value in batch.items()}
        losses = supervised_losses(network, network(to_float(moved["image"])).decoder, moved)
        torch.stack(list(losses.values())).sum().backward()
        gradients.append(
            torch.cat([weight.grad.flatten().cpu() for weight in network.parameters() if weight.grad is not None])
        )
    difference = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    return Result(100 * difference, 5.0, "% of the gradient", fit_rate, bare_rate, "steps")


def check_runtime(folder: Path) -> Result:
    """The bare rate is that of the CPU's provider."""
    with quiet():
        export_checkpoint(folder / "fit/best.ckpt", folder / "encoder.onnx")
    frame = Dataset(folder / "data")[0]
    inputs = network_inputs(frame.rgb, frame.camera, [whole_view(frame.camera, 3.0)], None, "rgb")
    masks = []
    rates = []
    for accelerated in (True, False):
        session = open_model(folder / "encoder.onnx", accelerated=accelerated).session
        run = partial(session.run, ["mask"], inputs)
        masks += run()
        started = time.perf_counter()
        for _ in range(_TIMED_RUNS):
            run()
        rates.append(_TIMED_RUNS / (time.perf_counter() - started))
        if accelerated:
            print(f"onnxruntime uses its {session.get_providers()[0]}.")
    return Result(float(np.abs(masks[0] - masks[1]).max()), 0.02, "in the mask", rates[0], rates[1], "runs")


def check_policy(folder: Path) -> Result:
    """Trains the same short policy on the GPU and on the CPU, whose rate stands for the bare one."""
    successes = []
    rates = []
    for name, has_cuda in (("device", torch.cuda.is_available()), ("cpu", False)):
        values = {"encoder": folder / "encoder.onnx", "dataset": folder / "data", "out": folder / f"policy_{name}"}
        settings = {
            "iterations": 60,
            "perception_noise_frames": 2,
            "videos": 0,
            "physics": "auto" if has_cuda else "batch",
        }
        config = make_policy_config(values | settings, "gpu.py")
        # The encoder has had a few steps only, so the policy is given the true pose.
        perfect_poses = patch("perception.policy.train.measure_perception_noise", return_value=PerceptionNoiseModel())
        started = time.perf_counter()
        with quiet(), perfect_poses, patch.object(torch.cuda, "is_available", return_value=has_cuda):
            successes.append(float(np.mean(train_policy(config).success_percent[-5:])))
        rates.append(config.iterations / (time.perf_counter() - started))
    print(f"The policies succeed in {successes[0]:.0f}% and {successes[1]:.0f}% of their episodes.")
    return Result(abs(successes[0] - successes[1]), 25.0, "points of success", rates[0], rates[1], "iterations")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch_device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"Warp runs on {'CUDA' if _HAS_CUDA else 'the CPU'}, and torch on {torch_device}.")
    checks = {
        "Ray casting": check_ray_casting,
        "Rasterizer": check_rasterizer,
        "Physics": check_physics,
        "Training": check_training,
        "Runtime": check_runtime,
        "PPO": check_policy,
    }
    started = time.perf_counter()
    all_agree = True
    with tempfile.TemporaryDirectory() as folder:
        for name, check in checks.items():
            try:
                result = check(Path(folder))
            except Exception:  # The other paths are still worth trying.
                traceback.print_exc()
                print(f"FAIL  {name}", flush=True)
                all_agree = False
                continue
            agrees = result.difference <= result.tolerance
            all_agree &= agrees
            print(
                f"{'pass' if agrees else 'FAIL'}  {name}: differs by {result.difference:.3g} {result.difference_unit}. "
                f"{result.rate:,.1f} {result.rate_unit} a second, against {result.bare_rate:,.1f}: "
                f"a ratio of {result.rate / result.bare_rate:.2f}.",
                flush=True,
            )
    print(f"That took {clock(time.perf_counter() - started)}.")
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
