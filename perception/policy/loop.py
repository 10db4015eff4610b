"""Seeds a runner, and runs it while logging and saving. Pose and pixel policies share this."""

import time
from contextlib import ExitStack

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from perception.formats.images import write_figure
from perception.policy.checkpoint import CHECKPOINT_NAME, PolicyCheckpoint, TrainingSetup, write_policy_checkpoint
from perception.policy.config import PolicyConfig
from perception.policy.distributed import DistributedContext
from perception.policy.logs import POLICY_STAGE, write_scalars
from perception.policy.plots import bounds_figure
from perception.policy.resume import load_pretrained_actor
from perception.policy.runner import Runner
from perception.policy.videos import VideoWriter
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import active_parameters

_SECONDS_BETWEEN_SAVES = 15


def seed_episodes(config: PolicyConfig, resumed: PolicyCheckpoint | None, rank: int) -> np.random.Generator:
    """Returns the environments' generator, and seeds torch's. Each process and each resumption gets its own."""
    iterations_done = 0
    if resumed:
        iterations_done = len(resumed["success"]) + sum(len(stage) for stage in resumed["earlier_success"].values())
    rng = np.random.default_rng([config.seed, iterations_done, rank])
    torch.manual_seed(int(rng.integers(2**31)))  # rsl_rl samples from torch's global generator.
    return rng


def run_stages(
    runner: Runner,
    config: PolicyConfig,
    workcell: Workcell,
    setup: TrainingSetup,
    resumed: PolicyCheckpoint | None,
    context: DistributedContext,
) -> PolicyCheckpoint:
    """Runs the stages that are left, logs and saves as they go, and returns the last checkpoint."""
    if resumed:
        runner.resume(resumed)
    elif config.start_from:
        load_pretrained_actor(runner.student, config.start_from, workcell)
    in_loop = resumed.get("in_loop") if resumed else None

    def save() -> PolicyCheckpoint:
        checkpoint: PolicyCheckpoint = {**setup, **runner.state()}
        if in_loop:
            checkpoint["in_loop"] = in_loop
        if context.is_main:
            write_policy_checkpoint(config.out / CHECKPOINT_NAME, checkpoint)
        return checkpoint

    videos = VideoWriter(workcell, config.task.control_hz, config.out / "videos")
    last_save_time = time.monotonic()
    with ExitStack() as stack:
        writer = stack.enter_context(SummaryWriter(config.out / "tensorboard")) if context.is_main else None
        for log in runner.run():
            in_loop = None  # Its correction was for an actor that this iteration has changed.
            if writer:
                write_scalars(writer, log)
            if writer and log.episode:
                strip = videos.write(log.episode, log.stage, log.iteration)
                writer.add_image(f"episodes/{log.stage}", strip, log.iteration, dataformats="HWC")
            if time.monotonic() - last_save_time > _SECONDS_BETWEEN_SAVES:
                save()
                last_save_time = time.monotonic()
    checkpoint = save()

    if context.is_main and config.randomization.mode == "adaptive":
        names = active_parameters(config.task.touches_part, workcell.config.imu)
        figure = bounds_figure(np.array(runner.bounds_history), runner.success_percent[POLICY_STAGE], names)
        write_figure(config.out / "randomization.png", figure)
    return checkpoint
