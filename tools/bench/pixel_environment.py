"""A pixel environment, with all randomization on, against the bare rasterizer and the bare network in it.

The environment's steps alternate with bare draws and bare forward passes of whole batches, so that both meet the same
load on the machine. The ratio counts only the frames that the environment drew, and so not those that it dropped.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from perception.encoder.loading import rebuild_encoder
from perception.encoder.pose import NetworkConfig
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import build, load_config
from perception.formats.visuomotor_spec import VisuomotorSpec, regressed_labels
from perception.render.config import RenderConfig
from perception.render.rasterizer import Rasterizer
from perception.robot.config import WorkcellConfig
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.pixel_dataset import dataset_workcell
from perception.robot.envs.pixel_episodes import PixelEpisodes, frame_batches
from perception.robot.envs.workcell_state import workcell_info
from perception.robot.sim.dynamics import RandomizationConfig
from perception.robot.sim.randomizer import Randomizer
from perception.robot.tasks import Task

_CAMERA_HZ = 10
_STEPS_BETWEEN_BARE_RUNS = 4


class FrameSeconds(NamedTuple):
    """The time for one frame."""

    environment: float
    """With its share of the physics, the sensors, the rewards and the resets."""
    rasterizer: float
    network: float


def make_episodes(task_name: str, options: argparse.Namespace) -> tuple[PixelEpisodes, VisuomotorEncoder]:
    rng = np.random.default_rng(0)
    config = RenderConfig(mesh=options.mesh, robot=options.robot)
    task = build(Task, {"name": task_name, "camera_hz": _CAMERA_HZ}, "--task")
    workcell = dataset_workcell(config, load_config(WorkcellConfig, options.workcell), task)
    if options.encoder:
        encoder = rebuild_encoder(read_checkpoint(options.encoder, "encoder"))
        assert isinstance(encoder, VisuomotorEncoder), "--encoder must be a visuomotor encoder."
        size = (encoder.spec.width, encoder.spec.height)
        renderer = BatchRenderer(workcell, config.scene, options.num_envs, rng, size=size)
    else:
        renderer = BatchRenderer(workcell, config.scene, options.num_envs, rng)
        info = workcell_info(workcell, renderer.cameras)
        spec = VisuomotorSpec(*renderer.size, "rgb", info.keypoint_names, regressed_labels(info), info)
        encoder = VisuomotorEncoder(NetworkConfig(pretrained=False), spec).eval()
    environment = Environment(workcell, task, options.num_envs, rng)
    randomizer = Randomizer(RandomizationConfig(mode="fixed"), [])
    return PixelEpisodes(environment, renderer, randomizer, rng, encoder=encoder), encoder


def measure(task_name: str, options: argparse.Namespace) -> FrameSeconds:
    clock = time.process_time if options.cpu_time else time.perf_counter
    episodes, encoder = make_episodes(task_name, options)
    environment = episodes.environment
    task = environment.task
    episodes.restart(staggered=True)
    draw = Rasterizer.draw

    step_seconds = 0.0
    draw_seconds = 0.0
    network_seconds = 0.0
    frames = 0
    bare_frames = 0
    with patch.object(Rasterizer, "draw", autospec=True, side_effect=draw) as draws, torch.no_grad():
        for step in range(options.episodes * task.steps):
            actions = environment.expert_actions(compensate_delay=True)
            targets = environment.targets_for(actions)
            draws.reset_mock()
            started = clock()
            episodes.step(targets)
            step_seconds += clock() - started
            frames += sum(len(call.args[1].ambient) for call in draws.call_args_list)
            if step % _STEPS_BETWEEN_BARE_RUNS:
                continue

            draws.reset_mock()
            for index in range(len(episodes.renderer.cameras)):
                env_ids = np.arange(environment.num_envs)
                rgb, depth, _ = episodes.renderer.render(env_ids, environment.joints, environment.base_from_part, index)
                started = clock()
                draw(*draws.call_args.args)
                drawn = clock()
                for batch in frame_batches(rgb, on_cpu=True):
                    encoder.encode(torch.from_numpy(rgb[batch]), torch.from_numpy(depth[batch]), index)
                network_seconds += clock() - drawn
                draw_seconds += drawn - started
                bare_frames += len(rgb)
    return FrameSeconds(step_seconds / frames, draw_seconds / bare_frames, network_seconds / bare_frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", nargs="+", default=["reach", "lift"])
    parser.add_argument("--robot", type=Path)
    parser.add_argument("--workcell", "--cell", type=Path)
    parser.add_argument("--mesh", type=Path)
    parser.add_argument("--encoder", type=Path, help="a visuomotor best.ckpt (default: the default network, untrained)")
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--episodes", type=int, default=1, help="in each environment (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=1, help="torch's (default: %(default)s, as the rasterizer has)")
    parser.add_argument("--cpu-time", action="store_true", help="time this process's CPU use, for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for task_name in options.task:
        seconds = measure(task_name, options)
        bare = seconds.rasterizer + seconds.network
        print(
            f"{task_name}: {1 / seconds.environment:,.0f} frames/s. "
            f"The rasterizer ({seconds.rasterizer * 1000:.1f} ms) and the network ({seconds.network * 1000:.1f} ms) "
            f"alone: {1 / bare:,.0f}/s. Ratio {bare / seconds.environment:.2f}."
        )


if __name__ == "__main__":
    main()
