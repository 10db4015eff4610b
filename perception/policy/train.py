"""Trains a policy for an encoder, or resumes its training.

Rendering is too slow for PPO. So the encoder's errors are measured once on rendered frames, and training on state
replays them as a perception noise model. An optional last stage has the encoder itself in the loop.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from perception.console import quiet, say
from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.checkpoints import FORMAT_VERSION, restore_from_spare
from perception.formats.configs import build, to_stored, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.files import locked, require_file, sha256
from perception.formats.images import write_figure
from perception.formats.models import encode_mesh
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh
from perception.policy.checkpoint import (
    CHECKPOINT_NAME,
    PolicyCheckpoint,
    TrainingInputs,
    TrainingSetup,
    read_policy_checkpoint,
    write_policy_checkpoint,
)
from perception.policy.config import PolicyConfig
from perception.policy.distributed import DistributedContext, distributed_context
from perception.policy.in_loop import InLoopTrainer, read_encoder_to_fine_tune
from perception.policy.logs import POLICY_STAGE, write_scalars
from perception.policy.plots import bounds_figure
from perception.policy.resume import config_to_resume_with, load_pretrained_actor
from perception.policy.runner import Runner
from perception.policy.setup import make_environment
from perception.policy.videos import VideoWriter
from perception.robot.envs.layout import lay_out_workcell, stored_workcell, workcell_camera
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.preflight import check_expert, measure_perception_noise
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.robot.sim.dynamics import active_parameters
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.scene.config import SceneConfig

_SECONDS_BETWEEN_SAVES = 15
_PERCEPTION_NOISE_STREAM = 7  # Random streams, which follow the config's seed.
_IN_LOOP_STREAM = 8


@dataclass(frozen=True)
class PolicyResult:
    """What a finished policy training gives its caller."""

    checkpoint: Path
    success_percent: list[float]
    """Of the episodes in each iteration of the policy's PPO, with exploration noise."""
    earlier_success: dict[str, list[float]]
    """The same for each stage before that, by the stage's name. A stage that did not run has an empty list."""


def prepare_workcell(config: PolicyConfig, mesh: Mesh, camera: Camera) -> Workcell:
    """Lays out the workcell, and raises before any training if the task cannot be done in it."""
    workcell = lay_out_workcell(config.workcell, config.task, mesh, camera)
    if config.task.grasps:
        success_rate = check_expert(workcell, config.task)
        say(f"A scripted {config.task.name} works in {success_rate:.0%} of tries.")
    return workcell


def train_policy(config: PolicyConfig, workcell: Workcell | None = None) -> PolicyResult:
    """Trains a policy in `config.out`, or resumes the training that is stored there.

    Args:
        config: Under torchrun, every process gives the same one.
        workcell: What `prepare_workcell` gave for this config, if the caller has it already. A training that is
            resumed keeps the workcell in its checkpoint.
    """
    estimator, dataset = _open_encoder_and_dataset(config)
    if config.in_loop.encoder == "fine_tuned":
        read_encoder_to_fine_tune(config)  # So that a missing file is reported before the long stages.
    path = config.out / CHECKPOINT_NAME

    with (
        distributed_context() as context,
        torch.random.fork_rng(devices=[]),
        locked(config.out) if context.is_main else quiet(),
    ):
        if context.is_main:
            restore_from_spare(path)
        context.barrier()

        inputs = _identify_inputs(config)
        resumed = read_policy_checkpoint(path) if path.exists() else None
        if resumed:
            config = config_to_resume_with(config, inputs, resumed, path)
            say(f"{path} is at iteration {len(resumed['success'])} of {config.iterations}.")
            workcell = stored_workcell(resumed, config.task, str(config.out))
        elif workcell is None:
            workcell = prepare_workcell(config, dataset.mesh, _read_camera(config))

        rng = np.random.default_rng([config.seed, _PERCEPTION_NOISE_STREAM])
        scene_config = build(SceneConfig, dataset.manifest.config["scene"], str(config.dataset))
        renderer = WorkcellRenderer(workcell, scene_config, rng)
        if resumed:
            perception_noise = resumed["sight"]
        else:
            measured = measure_perception_noise(estimator, renderer, config.task, config.perception_noise_frames, rng)
            perception_noise = measured.to_stored()

        setup: TrainingSetup = {
            "kind": "policy",
            "format_version": FORMAT_VERSION,
            **inputs,
            "config": to_stored(config),
            "mesh": encode_mesh(dataset.mesh),
            "cell": workcell.to_stored(),
            "sight": perception_noise,
        }
        if context.is_main:
            write_yaml(config.out / "policy.yaml", setup["config"])
        checkpoint = _train_on_state(config, workcell, setup, resumed, context)
        if context.is_main and config.in_loop.encoder != "none":
            _train_in_loop(config, renderer, estimator, checkpoint)
    return PolicyResult(path, checkpoint["success"], checkpoint["earlier_success"])


def _open_encoder_and_dataset(config: PolicyConfig) -> tuple[PoseEstimator, Dataset]:
    require(
        config.encoder.is_file(), f"{config.encoder} does not exist. Make it with `sim2real export`, or set encoder."
    )
    estimator = load_pose_estimator(config.encoder)
    dataset = Dataset(config.dataset)
    dataset_part = dataset.mesh.part
    same_diameter = np.isclose(dataset_part.diameter, estimator.part.diameter, rtol=1e-4)
    same_face_count = len(dataset_part.faces) == len(estimator.part.faces)
    require(
        same_diameter and same_face_count,
        f"{config.dataset} holds another part than {config.encoder} was trained on. Set dataset to the encoder's.",
    )
    return estimator, dataset


def _read_camera(config: PolicyConfig) -> Camera:
    return read_camera(config.camera) if config.camera else DEFAULT_CAMERA


def _identify_inputs(config: PolicyConfig) -> TrainingInputs:
    robot_sha256 = None
    if config.workcell.robot:
        require_file(config.workcell.robot)
        robot_sha256 = sha256(config.workcell.robot)
    return {
        "encoder_sha256": sha256(config.encoder),
        "robot_sha256": robot_sha256,
        "camera": to_stored(workcell_camera(_read_camera(config))),
    }


def _make_runner(
    config: PolicyConfig,
    workcell: Workcell,
    perception_noise: PerceptionNoiseModel,
    resumed: PolicyCheckpoint | None,
    context: DistributedContext,
) -> Runner:
    iterations_done = 0
    if resumed:
        iterations_done = len(resumed["success"]) + sum(len(stage) for stage in resumed["earlier_success"].values())
    # Each process, and each resumption, gets episodes of its own.
    rng = np.random.default_rng([config.seed, iterations_done, context.rank])
    torch.manual_seed(int(rng.integers(2**31)))  # rsl_rl samples from torch's global generator.

    env = make_environment(config, workcell, perception_noise, config.ppo.num_envs, rng, context.local_rank)
    runner = Runner(config, env, context)
    if resumed:
        runner.resume(resumed)
    elif config.start_from:
        load_pretrained_actor(runner.student, config.start_from, workcell)
    return runner


def _train_on_state(
    config: PolicyConfig,
    workcell: Workcell,
    setup: TrainingSetup,
    resumed: PolicyCheckpoint | None,
    context: DistributedContext,
) -> PolicyCheckpoint:
    """Runs the runner's stages, logs and saves as they go, and returns the last checkpoint."""
    runner = _make_runner(config, workcell, PerceptionNoiseModel.from_stored(setup["sight"]), resumed, context)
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
        names = active_parameters(config.task.grasps, workcell.config.imu)
        figure = bounds_figure(np.array(runner.bounds_history), runner.success_percent[POLICY_STAGE], names)
        write_figure(config.out / "randomization.png", figure)
    return checkpoint


def _train_in_loop(
    config: PolicyConfig, renderer: WorkcellRenderer, estimator: PoseEstimator, checkpoint: PolicyCheckpoint
) -> None:
    actor_weights = checkpoint["ppo"]["actor_state_dict"]
    trainer = InLoopTrainer(config, renderer, estimator, actor_weights, checkpoint.get("in_loop"))
    rng = np.random.default_rng([config.seed, _IN_LOOP_STREAM, trainer.iterations_done])
    for state in trainer.run(rng):
        write_policy_checkpoint(config.out / CHECKPOINT_NAME, {**checkpoint, "in_loop": state})
