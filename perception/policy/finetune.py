"""Fine-tunes a policy's actor on recorded episodes, mixed with simulated steps so that it does not forget."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rsl_rl.models import MLPModel
from torch import Tensor, nn

from perception.console import say, track
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import require
from perception.formats.calibrations import Calibration
from perception.formats.configs import build
from perception.formats.joint_logs import JointLog
from perception.formats.lerobot.dataset import LeRobotDataset
from perception.formats.lerobot.joints import ArmChoice, read_arm_logs
from perception.policy.actor import Interface, make_actor
from perception.policy.checkpoint import PolicyCheckpoint
from perception.policy.config import PolicyConfig
from perception.policy.encoder_noise import EncoderErrors
from perception.policy.interface import ArmInterface
from perception.policy.pixel_actor import PixelInterface
from perception.policy.pixel_envs import PixelEnvironments
from perception.policy.recorded_steps import Perception, pixel_perception, pose_perception, replay_episodes
from perception.policy.setup import make_environment
from perception.policy.step_weights import advantage_weights, cloning_weights
from perception.policy.vec_env import TaskEnv
from perception.robot.envs.layout import stored_workcell
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.model.workcell import Workcell
from perception.runtime import load_pose_estimator
from perception.scene.config import SceneConfig

_FINE_TUNING_STREAM = 16
_SIMULATED_EPISODES = 128
_BATCH_SIZE = 256  # Of each kind of step.
_LEARNING_RATE = 3e-4
_EXPLORATION_STD = 0.3  # Of the simulated steps' actions, so that they also show how to recover.


@dataclass(frozen=True)
class FineTuning:
    method: str = "bc"
    """`bc` or `awr`."""
    updates: int = 1000
    simulation_weight: float = 0.1
    """Of the simulated steps in the loss. The recorded ones have the rest."""
    cameras: Sequence[str] = ()
    """The dataset's names for the policy's cameras, in order."""
    arm: ArmChoice = ArmChoice()  # noqa: RUF009
    seed: int = 0


class FineTuningResult(NamedTuple):
    checkpoint: PolicyCheckpoint
    episodes: int
    steps: int
    action_errors: tuple[float, float]
    """The weighted mean absolute error on the recorded steps, before and after, where the longest step is 1."""
    simulated_success: tuple[float, float]
    """Percent of the episodes with the perception noise model, before and after."""


def fine_tune(
    checkpoint: PolicyCheckpoint,
    source: Path,
    settings: FineTuning,
    encoder: Path | None,
    calibration: Calibration | None,
) -> FineTuningResult:
    """Returns the checkpoint with a new actor. The encoder stays as it is.

    Args:
        checkpoint: A trained policy.
        source: A LeRobot dataset.
        settings: How to learn from it.
        encoder: A pose policy's encoder.onnx.
        calibration: That with which the policy will be deployed. Without it, the camera is where training had it.
    """
    config = build(PolicyConfig, checkpoint["config"], "the checkpoint")
    config = replace(config, ppo=replace(config.ppo, num_envs=_SIMULATED_EPISODES), physics="batch")
    workcell = stored_workcell(checkpoint, "the checkpoint")
    require(
        config.memory != "recurrent",
        "The policy has a GRU, which cannot be fine-tuned. Train one with memory: history.",
    )
    require(
        "in_loop" not in checkpoint, "The policy reads the encoder's features. Fine-tune one without in_loop.encoder."
    )
    require(
        not workcell.sensor_sizes and not workcell.config.sensors.depth,
        "Episodes hold only joints and colour. Train a policy without workcell.imu and workcell.sensors.",
    )
    dataset = LeRobotDataset(source)
    cameras = _choose_cameras(dataset, settings.cameras, len(workcell.cameras) if "pixels" in checkpoint else 1)
    logs = _read_logs(dataset, workcell, settings.arm, calibration)

    interface, perceive, make_env = _open_policy(checkpoint, config, workcell, dataset, encoder, calibration)
    episodes = replay_episodes(dataset, logs, cameras, perceive, interface)
    weights = advantage_weights(episodes) if settings.method == "awr" else cloning_weights(episodes)
    observations = torch.cat([steps.observations for steps in episodes])
    actions = torch.cat([steps.actions for steps in episodes])

    seed = [settings.seed, _FINE_TUNING_STREAM]
    generator = torch.Generator().manual_seed(settings.seed)
    env = make_env(np.random.default_rng(seed))
    original = make_actor(env.get_observations(), ["actor"], env.num_actions, config.ppo.hidden, recurrent=False).eval()
    original.load_state_dict(checkpoint["ppo"]["actor_state_dict"])
    simulated = _roll_out(original, env, _EXPLORATION_STD, generator)
    actor = copy.deepcopy(original)
    _train(actor, original, (observations, actions, weights), simulated, settings, generator)

    errors = []
    successes = []
    for version in (original, actor):
        with torch.no_grad():
            differences = (_mean_action(version, observations).clamp(-1, 1) - actions).abs().mean(dim=1)
        errors.append(float(differences @ weights / weights.sum()))
        env = make_env(np.random.default_rng(seed))
        _roll_out(version, env, 0.0, generator)
        successes.append(100 * float(np.mean([outcome.succeeded for outcome in env.episodes.outcomes])))
    tuned: PolicyCheckpoint = {**checkpoint, "ppo": {**checkpoint["ppo"], "actor_state_dict": actor.state_dict()}}
    return FineTuningResult(tuned, len(episodes), len(actions), (errors[0], errors[1]), (successes[0], successes[1]))


def _choose_cameras(dataset: LeRobotDataset, names: Sequence[str], count: int) -> list[str]:
    if not names and dataset.our_info and not dataset.named_camera and len(dataset.cameras) >= count:
        return dataset.cameras[:count]
    require(len(names or [""]) == count, f"The policy reads {count} camera(s). Name each, in order, with --cameras.")
    return [dataset.choose_camera(name) for name in names or [""]]


def _read_logs(
    dataset: LeRobotDataset, workcell: Workcell, arm: ArmChoice, calibration: Calibration | None
) -> list[JointLog]:
    """In the model's frame. Our own recordings are in that already, and LeRobot's lack the calibrated offsets."""
    names = workcell.arm.joint_names
    logs = read_arm_logs(dataset, names, arm)
    missing = [name for name in names if name not in logs[0].joints]
    require(not missing, f"{dataset.folder} has no {', '.join(missing)}. Give episodes of the policy's own arm.")
    if calibration is None or dataset.our_info:
        return logs
    offsets = np.array([calibration.joint_offsets.get(name, 0.0) for name in names])
    return [replace(log, command=log.command + offsets, position=log.position + offsets) for log in logs]


def _open_policy(
    checkpoint: PolicyCheckpoint,
    config: PolicyConfig,
    workcell: Workcell,
    dataset: LeRobotDataset,
    encoder: Path | None,
    calibration: Calibration | None,
) -> tuple[ArmInterface, Perception, Callable[[np.random.Generator], TaskEnv]]:
    """The policy's interface, its perception, and a maker of the environment that it trained in."""
    interface: ArmInterface
    if "pixels" in checkpoint:
        network = VisuomotorEncoder.rebuild(checkpoint["pixels"]["encoder"])
        require(
            network.spec.inputs == "rgb", "The policy reads depth, and episodes hold none. Use one that reads colour."
        )
        environments = PixelEnvironments(config, workcell, network, SceneConfig())
        errors = EncoderErrors.from_stored(checkpoint["pixels"]["errors"])
        interface = PixelInterface(workcell, config, network.feature_dim)
        return interface, pixel_perception(network, interface), lambda rng: environments.unrendered(errors, rng)

    assert encoder is not None
    is_simulated = bool(dataset.our_info and dataset.our_info.get("simulated"))
    require(calibration or is_simulated, "A pose policy needs the camera's calibration. Give its folder with --rig.")
    if calibration is None:
        say("There is no calibration, so the camera is taken to be where training had it.")
        calibration = Calibration(workcell.camera, workcell.mount_from_camera)
    estimator = load_pose_estimator(encoder)
    estimator.corrects_scale = not is_simulated
    interface = Interface(workcell, config.task, config.memory)
    noise = PerceptionNoiseModel.from_stored(checkpoint["sight"])
    perceive = pose_perception(estimator, workcell, calibration, interface)
    return interface, perceive, lambda rng: make_environment(config, workcell, noise, _SIMULATED_EPISODES, rng)


def _mean_action(actor: MLPModel, observations: Tensor) -> Tensor:
    return actor.mlp(actor.obs_normalizer(observations))


@torch.no_grad()
def _roll_out(actor: MLPModel, env: TaskEnv, action_std: float, generator: torch.Generator) -> Tensor:
    """Runs one episode in each environment, and returns all their observations (n, observation size)."""
    env.restart(staggered=False)
    observations = []
    for _ in range(env.task.steps):
        observations.append(env.actor_observation())
        actions = _mean_action(actor, observations[-1]).clamp(-1, 1)
        env.step(actions + action_std * torch.randn(actions.shape, generator=generator))
    return torch.cat(observations)


def _train(
    actor: MLPModel,
    original: MLPModel,
    recorded: tuple[Tensor, Tensor, Tensor],
    simulated: Tensor,
    settings: FineTuning,
    generator: torch.Generator,
) -> None:
    """`recorded` has the observations, actions and weights. On the `simulated` observations, it imitates `original`."""
    observations, actions, weights = recorded
    with torch.no_grad():
        simulated_actions = _mean_action(original, simulated).clamp(-1, 1)
    optimizer = torch.optim.Adam(actor.mlp.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.updates)
    for _ in track(range(settings.updates), "Fine-tuning", settings.updates):
        rows = torch.multinomial(weights, _BATCH_SIZE, replacement=True, generator=generator)
        simulated_rows = torch.randint(len(simulated), (_BATCH_SIZE,), generator=generator)
        recorded_loss = _imitation_loss(actor, observations[rows], actions[rows])
        simulated_loss = _imitation_loss(actor, simulated[simulated_rows], simulated_actions[simulated_rows])
        optimizer.zero_grad()
        torch.lerp(recorded_loss, simulated_loss, settings.simulation_weight).backward()
        optimizer.step()
        schedule.step()


def _imitation_loss(actor: MLPModel, observations: Tensor, actions: Tensor) -> Tensor:
    """An action is clipped when it is applied, so to go beyond a saturated one is no error."""
    predicted = _mean_action(actor, observations)
    is_beyond = (actions.abs() >= 1) & (predicted * actions > 1)
    return nn.functional.huber_loss(torch.where(is_beyond, actions, predicted), actions)
