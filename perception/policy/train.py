"""Trains a policy for an encoder, or resumes its training.

Rendering is too slow for PPO. So the encoder's errors are measured once on rendered frames, and training on state
replays them as a perception noise model. A pixel policy also trains on rendered frames, and a pose policy may.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from perception.console import quiet, say
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.checkpoints import FORMAT_VERSION, restore_from_spare
from perception.formats.configs import build, to_stored, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.files import locked, require_file, sha256
from perception.formats.models import encode_mesh
from perception.formats.robots import robot_checksum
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
from perception.policy.encoder_noise import EncoderErrors
from perception.policy.in_loop import InLoopTrainer, read_encoder_to_fine_tune
from perception.policy.loop import run_stages, seed_episodes
from perception.policy.pixel_envs import PixelEnvironments
from perception.policy.pixel_inputs import (
    dataset_workcell_for,
    encoder_checkpoint_path,
    open_workcell_dataset,
    read_policy_encoder,
    require_encoder_cameras,
)
from perception.policy.resume import config_to_resume_with, with_pretrained_actions
from perception.policy.runner import Runner
from perception.policy.setup import make_environment
from perception.robot.envs.layout import lay_out_workcell, stored_workcell, with_distortion, workcell_camera
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.pixel_dataset import read_dataset_workcell
from perception.robot.envs.preflight import check_expert, check_task_methods, measure_perception_noise
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.scene.config import SceneConfig

_PERCEPTION_NOISE_STREAM = 7  # Random streams, which follow the config's seed.
_IN_LOOP_STREAM = 8


@dataclass(frozen=True)
class PolicyResult:
    """What a finished policy training gives its caller."""

    checkpoint: Path
    success_percent: list[float]
    """Of the episodes in each iteration of the policy's PPO, with exploration noise."""
    earlier_success: dict[str, list[float]]
    """The same for each other stage, by the stage's name. A stage that did not run has an empty list."""


def prepare_workcell(config: PolicyConfig, mesh: Mesh, camera: Camera) -> Workcell:
    """Lays out the workcell, and raises before any training if the task cannot be done in it."""
    workcell = lay_out_workcell(config.workcell, config.task, mesh, camera)
    check_task_methods(workcell, config.task)
    if config.task.touches_part and config.task.has_expert():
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
    train = _train_pixel_policy if config.observation == "pixels" else _train_pose_policy
    checkpoint = train(config, workcell)
    return PolicyResult(config.out / CHECKPOINT_NAME, checkpoint["success"], checkpoint["earlier_success"])


def _train_pose_policy(config: PolicyConfig, workcell: Workcell | None) -> PolicyCheckpoint:
    estimator, dataset = _open_encoder_and_dataset(config)
    if config.in_loop.encoder == "fine_tuned":
        read_encoder_to_fine_tune(config)  # So that a missing file is reported before the long stages.

    with _training_folder(config.out) as context:
        camera = read_camera(config.camera) if config.camera else DEFAULT_CAMERA
        inputs = _identify_inputs(config, config.encoder, camera)
        config, resumed = _read_progress(config, inputs)
        if resumed:
            workcell = stored_workcell(resumed, str(config.out))
        elif workcell is None:
            workcell = prepare_workcell(config, dataset.mesh, camera)
        config = config.for_workcell(workcell)

        rng = np.random.default_rng([config.seed, _PERCEPTION_NOISE_STREAM])
        renderer = WorkcellRenderer(workcell, _appearance(config, dataset), rng)
        if resumed:
            perception_noise = resumed["sight"]
        else:
            measured = measure_perception_noise(estimator, renderer, config.task, config.perception_noise_frames, rng)
            perception_noise = measured.to_stored()
        setup = _write_setup(config, inputs, dataset.mesh, workcell, context)
        setup["sight"] = perception_noise

        rng = seed_episodes(config, resumed, context.rank)
        pose_source = PerceptionNoiseModel.from_stored(perception_noise)
        env = make_environment(config, workcell, pose_source, config.ppo.num_envs, rng, context.local_rank)
        checkpoint = run_stages(Runner(config, env, context), config, workcell, setup, resumed, context)
        if context.is_main and config.in_loop.encoder != "none":
            _train_in_loop(config, renderer, estimator, checkpoint)
    return checkpoint


def _train_pixel_policy(config: PolicyConfig, workcell: Workcell | None) -> PolicyCheckpoint:
    encoder_path = encoder_checkpoint_path(config.encoder)
    stored_encoder = read_policy_encoder(encoder_path)
    dataset = open_workcell_dataset(config.dataset)
    camera = read_camera(config.camera) if config.camera else read_dataset_workcell(dataset)[0].camera

    with _training_folder(config.out) as context:
        inputs = _identify_inputs(config, encoder_path, camera)
        config, resumed = _read_progress(config, inputs)
        if resumed:
            workcell = stored_workcell(resumed, str(config.out))
        elif workcell is None:
            workcell = dataset_workcell_for(config, dataset)
        if workcell is None:
            workcell = with_distortion(prepare_workcell(config, dataset.mesh, camera), camera)
        config = config.for_workcell(workcell)
        encoder = VisuomotorEncoder.rebuild(stored_encoder).requires_grad_(False).to(context.device)
        require_encoder_cameras(encoder, workcell, encoder_path)

        environments = PixelEnvironments(config, workcell, encoder, _appearance(config, dataset), context.local_rank)
        if resumed:
            errors = EncoderErrors.from_stored(resumed["pixels"]["errors"])
        else:
            errors = environments.measure_errors(np.random.default_rng([config.seed, _PERCEPTION_NOISE_STREAM]))
            say(errors.describe())
        setup = _write_setup(config, inputs, dataset.mesh, workcell, context)
        setup["pixels"] = {
            "encoder": stored_encoder,
            "appearance": dict(dataset.manifest.config),
            "errors": errors.to_stored(),
        }

        rng = seed_episodes(config, resumed, context.rank)
        env = environments.unrendered(errors, rng)
        runner = Runner(config, env, context, lambda: environments.rendered(env.episodes.randomizer, rng))
        return run_stages(runner, config, workcell, setup, resumed, context)


@contextmanager
def _training_folder(out: Path) -> Iterator[DistributedContext]:
    """Joins the other processes, if any, and locks the folder. torch's global generator is restored afterwards."""
    with (
        distributed_context() as context,
        torch.random.fork_rng(devices=[]),
        locked(out) if context.is_main else quiet(),
    ):
        if context.is_main:
            restore_from_spare(out / CHECKPOINT_NAME)
        context.barrier()
        yield context


def _read_progress(config: PolicyConfig, inputs: TrainingInputs) -> tuple[PolicyConfig, PolicyCheckpoint | None]:
    """Returns the config to train with, and the checkpoint to resume if there is one."""
    path = config.out / CHECKPOINT_NAME
    if not path.exists():
        return with_pretrained_actions(config), None
    resumed = read_policy_checkpoint(path)
    config = config_to_resume_with(config, inputs, resumed, path)
    say(f"{path} is at iteration {len(resumed['success'])} of {config.iterations}.")
    return config, resumed


def _write_setup(
    config: PolicyConfig, inputs: TrainingInputs, mesh: Mesh, workcell: Workcell, context: DistributedContext
) -> TrainingSetup:
    """Writes policy.yaml, and returns the checkpoint's fixed part without the encoder's errors."""
    if context.is_main:
        write_yaml(config.out / "policy.yaml", to_stored(config))
    return {
        "kind": "policy",
        "format_version": FORMAT_VERSION,
        **inputs,
        "config": to_stored(config),
        "mesh": encode_mesh(mesh),
        "cell": workcell.to_stored(),
        "sight": {},
    }


def _appearance(config: PolicyConfig, dataset: Dataset) -> SceneConfig:
    return build(SceneConfig, dataset.manifest.config["scene"], str(config.dataset))


def _open_encoder_and_dataset(config: PolicyConfig) -> tuple[PoseEstimator, Dataset]:
    require(
        config.encoder.is_file(), f"{config.encoder} does not exist. Make it with `sim2real export`, or set encoder."
    )
    estimator = load_pose_estimator(config.encoder)
    estimator.corrects_scale = False
    dataset = Dataset(config.dataset)
    dataset_part = dataset.mesh.part
    same_diameter = np.isclose(dataset_part.diameter, estimator.part.diameter, rtol=1e-4)
    same_face_count = len(dataset_part.faces) == len(estimator.part.faces)
    require(
        same_diameter and same_face_count,
        f"{config.dataset} holds another part than {config.encoder} was trained on. Set dataset to the encoder's.",
    )
    return estimator, dataset


def _identify_inputs(config: PolicyConfig, encoder: Path, camera: Camera) -> TrainingInputs:
    robot_sha256 = None
    if config.workcell.robot:
        require_file(config.workcell.robot)
        robot_sha256 = robot_checksum(config.workcell.robot)
    return {
        "encoder_sha256": sha256(encoder),
        "robot_sha256": robot_sha256,
        "camera": to_stored(workcell_camera(camera)),
    }


def _train_in_loop(
    config: PolicyConfig, renderer: WorkcellRenderer, estimator: PoseEstimator, checkpoint: PolicyCheckpoint
) -> None:
    actor_weights = checkpoint["ppo"]["actor_state_dict"]
    trainer = InLoopTrainer(config, renderer, estimator, actor_weights, checkpoint.get("in_loop"))
    rng = np.random.default_rng([config.seed, _IN_LOOP_STREAM, trainer.iterations_done])
    for state in trainer.run(rng):
        write_policy_checkpoint(config.out / CHECKPOINT_NAME, {**checkpoint, "in_loop": state})
