"""Trains a policy on an encoder, and resumes it."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from perception.console import quiet, say
from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.checkpoints import read_checkpoint, restore_from_spare, stamp, write_checkpoint
from perception.formats.configs import build, to_dict, to_stored, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.files import locked, require_file, sha256
from perception.formats.images import write_figure
from perception.formats.models import encode_mesh
from perception.formats.settings import differences
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh
from perception.policy.config import PolicyConfig
from perception.policy.distributed import DistributedContext, joined
from perception.policy.in_loop import InLoop, encoder_checkpoint
from perception.policy.plots import bounds_figure
from perception.policy.runner import Runner
from perception.policy.setup import make_environment
from perception.robot.envs.layout import lay_out_workcell, stored_workcell, workcell_camera
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.envs.preflight import check_expert, measure_perception_noise
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.robot.sim.dynamics import Ranges, active_parameters
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.scene.config import SceneConfig

CHECKPOINT = "policy.ckpt"
_SECONDS_BETWEEN_SAVES = 15
_EARLIER_DELAYS = (0.0, 0.04)
_FREE_TO_CHANGE = ("encoder", "dataset", "camera", "out", "iterations", "perception_noise_frames", "physics")


@dataclass(frozen=True)
class PolicyResult:
    """What a finished policy training gives its caller."""

    checkpoint: Path
    success_percent: list[float]
    """Of the episodes in each iteration of the policy's PPO, with exploration noise."""
    earlier_success: dict[str, list[float]]
    """The same for each stage before that, by the stage's name. A stage that did not run has an empty list."""


def _settled(config: PolicyConfig) -> dict[str, Any]:
    """The keys that a resumed training must share. Files are compared by content, and not here."""
    values = {key: value for key, value in to_dict(config).items() if key not in _FREE_TO_CHANGE}
    values["workcell"] |= {key: str(values["workcell"][key]) for key in ("home", "actuators")} | {"robot": None}
    return values | {"in_loop": {"encoder": config.in_loop.encoder}}


def _camera(config: PolicyConfig) -> Camera:
    return read_camera(config.camera) if config.camera else DEFAULT_CAMERA


def _inputs(config: PolicyConfig) -> dict[str, Any]:
    if config.workcell.robot:
        require_file(config.workcell.robot)
    return {
        "encoder_sha256": sha256(config.encoder),
        "robot_sha256": config.workcell.robot and sha256(config.workcell.robot),
        "camera": to_stored(workcell_camera(_camera(config))),
    }


def _with_started_delays(config: PolicyConfig, started: PolicyConfig) -> PolicyConfig:
    """A training that began when the default range of delay was narrower goes on with that one."""
    own, before = config.randomization, started.randomization.ranges.action_delay
    if before != _EARLIER_DELAYS or own.ranges.action_delay != Ranges().action_delay:
        return config
    if own.mode != "none":
        say(f"This training began with an action_delay of {list(before)}, and keeps it.")
    return replace(config, randomization=replace(own, ranges=replace(own.ranges, action_delay=before)))


def _stored_training(config: PolicyConfig) -> tuple[PolicyConfig, dict[str, Any]]:
    """The config to go on with, and the checkpoint's content if there is one."""
    path, now = config.out / CHECKPOINT, _inputs(config)
    if not path.exists():
        return config, {}
    stored = read_checkpoint(path, "policy")
    started = build(PolicyConfig, stored["config"], str(path))
    config = _with_started_delays(config, started)
    changes = differences(_settled(started), _settled(config))
    changes += differences(stored["camera"], now["camera"], "camera.")
    changes += [
        f"the {it} is another" for it in ("encoder", "robot") if stored.get(f"{it}_sha256") != now[f"{it}_sha256"]
    ]
    require(
        not changes,
        f"{path} was trained with other settings: {'; '.join(changes)}. Choose another out folder, and set "
        "start_from to this file to go on from it.",
    )
    say(f"{path} is at iteration {len(stored['success'])} of {config.iterations}.")
    return config, stored


def _take_over(schooling: Runner, path: Path, workcell: Workcell) -> None:
    stored, actor = read_checkpoint(path, "policy"), schooling.pupil.actor
    weights = stored["ppo"]["actor_state_dict"]
    before = stored_workcell(stored, build(PolicyConfig, stored["config"], str(path)).task, str(path))
    require(
        {key: it.shape for key, it in weights.items()} == {key: it.shape for key, it in actor.state_dict().items()}
        and before.arm.joint_names == workcell.arm.joint_names,
        f"{path} has other joints, inputs or layers. Keep its arm, task, memory, workcell.imu and ppo.hidden.",
    )
    actor.load_state_dict(weights)
    schooling.pupil.start_skilled()


def prepare_workcell(config: PolicyConfig, mesh: Mesh, camera: Camera) -> Workcell:
    """Fails now on a cell in which the task cannot be done."""
    workcell = lay_out_workcell(config.workcell, config.task, mesh, camera)
    if config.task.grasps:
        say(f"A scripted {config.task.name} works in {check_expert(workcell, config.task):.0%} of tries.")
    return workcell


def _learn_on_state(config: PolicyConfig, workcell: Workcell, kept: dict[str, Any], team: DistributedContext) -> None:
    """Updates `kept`, the checkpoint's content."""
    done = len(kept.get("success", [])) + sum(map(len, kept.get("earlier_success", {}).values()))
    rng = np.random.default_rng([config.seed, done, team.rank])
    torch.manual_seed(int(rng.integers(2**31)))  # rsl_rl samples from torch's global generator.
    env = make_environment(
        config, workcell, PerceptionNoiseModel.from_stored(kept["sight"]), config.ppo.num_envs, rng, team.gpu
    )
    schooling, saved = Runner(config, env, team), time.monotonic()
    if "ppo" in kept:
        schooling.resume(kept)
    elif config.start_from:
        _take_over(schooling, config.start_from, workcell)

    def save() -> None:
        kept.update(schooling.state())
        if team.leads:
            write_checkpoint(config.out / CHECKPOINT, kept, spare=True)

    with ExitStack() as stack:
        board = stack.enter_context(SummaryWriter(config.out / "tensorboard")) if team.leads else None
        for stage, miss in schooling.run():
            kept.pop("in_loop", None)  # It corrected an actor that has now changed.
            record, prefix = schooling.success[stage], "" if stage == "policy" else f"{stage}/"
            if board:
                board.add_scalar(f"{prefix}success_percent", record[-1], len(record))
                board.add_scalar(f"{prefix}final_distance_m", miss, len(record))
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                save()
                saved = time.monotonic()
    save()
    if team.leads and config.randomization.mode == "adaptive":
        names = active_parameters(config.task.grasps, workcell.config.imu)
        figure = bounds_figure(np.array(schooling.bounds), schooling.success["policy"], names)
        write_figure(config.out / "randomization.png", figure)


def _learn_in_loop(
    config: PolicyConfig, stage: WorkcellRenderer, estimator: PoseEstimator, kept: dict[str, Any]
) -> None:
    loop = InLoop(config, stage, estimator, kept["ppo"]["actor_state_dict"], kept.get("in_loop"))
    for _ in loop.run(np.random.default_rng([config.seed, 8, loop.done])):
        write_checkpoint(config.out / CHECKPOINT, kept | {"in_loop": loop.state()}, spare=True)


def train_policy(config: PolicyConfig, workcell: Workcell | None = None) -> PolicyResult:
    """Trains a policy, or resumes it. A given `workcell` saves laying one out, where no checkpoint holds one."""
    require(
        config.encoder.is_file(), f"{config.encoder} does not exist. Make it with `sim2real export`, or set encoder."
    )
    estimator, dataset = load_pose_estimator(config.encoder), Dataset(config.dataset)
    mesh, part = dataset.mesh, estimator.part
    require(
        np.isclose(mesh.part.diameter, part.diameter, rtol=1e-4) and len(mesh.part.faces) == len(part.faces),
        f"{config.dataset} holds another part than {config.encoder} was trained on. Set dataset to the encoder's.",
    )
    if config.in_loop.encoder == "fine_tuned":
        encoder_checkpoint(config)
    with joined() as team, torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.enter_context(locked(config.out) if team.leads else quiet())
        if team.leads:
            restore_from_spare(config.out / CHECKPOINT)
        team.total(np.zeros(1))  # The others wait for that.
        (config, kept), rng = _stored_training(config), np.random.default_rng([config.seed, 7])
        if kept:
            workcell = stored_workcell(kept, config.task, str(config.out))
        elif workcell is None:
            workcell = prepare_workcell(config, mesh, _camera(config))
        stage = WorkcellRenderer(
            workcell, build(SceneConfig, dataset.manifest.config["scene"], str(config.dataset)), rng
        )
        if not kept:
            kept["sight"] = measure_perception_noise(
                estimator, stage, config.task, config.perception_noise_frames, rng
            ).to_stored()
        kept |= (
            stamp("policy")
            | _inputs(config)
            | {"config": to_stored(config), "mesh": encode_mesh(mesh), "cell": workcell.to_stored()}
        )
        if team.leads:
            write_yaml(config.out / "policy.yaml", to_stored(config))
        _learn_on_state(config, workcell, kept, team)
        if team.leads and config.in_loop.encoder != "none":
            _learn_in_loop(config, stage, estimator, kept)
    return PolicyResult(config.out / CHECKPOINT, kept["success"], kept["earlier_success"])
