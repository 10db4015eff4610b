"""Trains a policy with rsl_rl's PPO, and resumes it."""

import contextlib
import io
import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rsl_rl.runners import OnPolicyRunner
from torch.utils.tensorboard import SummaryWriter

from perception.console import Progress, say
from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.checkpoints import read_checkpoint, stamp, write_checkpoint
from perception.formats.configs import build, differences, plain, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.files import locked, sha256
from perception.formats.models import encode_mesh
from perception.geometry.part import Part
from perception.policy.actor import Interface, actor_options
from perception.policy.config import PolicyConfig, PPOConfig
from perception.policy.vec_env import NoisyReach
from perception.robot.arm import Arm
from perception.robot.cell import DEFAULT_CAMERA, Cell, Stage
from perception.robot.environment import Environment
from perception.robot.reach import Reach
from perception.robot.sight import SightNoise, measure_sight
from perception.runtime.onnx_encoder import load_locator
from perception.scene.config import SceneConfig

CHECKPOINT = "policy.ckpt"
_ITERATIONS_BETWEEN_SAVES = 25
_START_POSES = 2048


def check_reach(arm: Arm, task: Reach, cell: Cell, part: Part) -> None:
    for x, y in itertools.product(*cell.region.T):
        require(
            arm.can_reach(np.array([x, y, part.diameter / 2]) + task.goal_offset(part)),
            f"The built-in arm cannot reach above a part {part.diameter:.2f} m across. "
            "Check --units, or leave the policy out with --task none.",
        )


def _runner(environment: NoisyReach, ppo: PPOConfig) -> OnPolicyRunner:
    options = {
        "num_steps_per_env": ppo.steps_per_iteration,
        "obs_groups": {"actor": ["actor"], "critic": ["actor", "privileged"]},
        "actor": {"class_name": "MLPModel", **actor_options(ppo.hidden)},
        "critic": {"class_name": "MLPModel", "hidden_dims": list(ppo.hidden), "obs_normalization": True},
        "algorithm": {
            "class_name": "PPO",
            "learning_rate": ppo.learning_rate,
            "gamma": ppo.discount,
            "entropy_coef": ppo.entropy,
            "num_learning_epochs": 4,
        },
    }
    with contextlib.redirect_stdout(io.StringIO()):  # It prints both networks.
        return OnPolicyRunner(environment, options)


def _stored_training(config: PolicyConfig, cell: Cell) -> dict[str, Any] | None:
    path = config.out / CHECKPOINT
    if not path.exists():
        return None
    stored = read_checkpoint(path, "policy")
    changes = differences({key: stored["config"][key] for key in ("seed", "task", "ppo")}, plain(config))
    changes += differences(stored["camera"], plain(cell.camera), "camera.")
    changes += ["the encoder is another"] * (stored["encoder_sha256"] != sha256(config.encoder))
    require(not changes, f"{path} was trained with other settings: {'; '.join(changes)}. Choose another out folder.")
    say(f"{path} is at iteration {len(stored['success'])} of {config.iterations}.")
    return stored


def train_policy(config: PolicyConfig) -> Path:
    """Returns the checkpoint's path."""
    require(
        config.encoder.is_file(), f"{config.encoder} does not exist. Make it with `sim2real export`, or set encoder."
    )
    locator, dataset, arm = load_locator(config.encoder), Dataset(config.dataset), Arm()
    mesh, part = dataset.mesh, locator.part
    require(
        np.isclose(mesh.part.diameter, part.diameter, rtol=1e-4) and len(mesh.part.faces) == len(part.faces),
        f"{config.dataset} holds another part than {config.encoder} was trained on. Set dataset to the encoder's.",
    )
    cell = Cell.around(part, read_camera(config.camera) if config.camera else DEFAULT_CAMERA)
    check_reach(arm, config.task, cell, part)
    world = Environment(arm, config.task, part, config.ppo.arms)
    with locked(config.out), torch.random.fork_rng(devices=[]):
        stored = _stored_training(config, cell)
        write_yaml(config.out / "policy.yaml", plain(config))
        success: list[float] = stored["success"] if stored else []
        rng = np.random.default_rng([config.seed, len(success)])
        torch.manual_seed(int(rng.integers(2**31)))  # rsl_rl samples from torch's global generator.
        stage = Stage(mesh, cell, arm, build(SceneConfig, dataset.manifest.config["scene"], str(config.dataset)), rng)
        if stored:
            noise = SightNoise(**{name: value.numpy() for name, value in stored["sight"].items()})
        else:
            noise = measure_sight(locator, stage, config.sight_frames, rng)
        poses = np.array([stage.place_part(rng) for _ in range(_START_POSES)])
        environment = NoisyReach(world, Interface(arm, config.task, part), noise, poses, rng)
        runner = _runner(environment, config.ppo)
        if stored:
            runner.alg.load(stored["ppo"], None, True)
        fixed = stamp("policy") | {
            "config": plain(config),
            "encoder_sha256": sha256(config.encoder),
            "mesh": encode_mesh(mesh),
            "camera": plain(cell.camera),
            "sight": {name: torch.from_numpy(value) for name, value in asdict(noise).items()},
        }
        with (
            SummaryWriter(config.out / "tensorboard") as board,
            Progress("Training the policy", config.iterations, len(success)) as progress,
        ):
            while len(success) < config.iterations:
                runner.learn(1)
                distances = np.array(environment.final_distances or world.distance)
                environment.final_distances.clear()
                success.append(float(100 * (distances < config.task.tolerance).mean()))
                board.add_scalar("success_percent", success[-1], len(success))
                board.add_scalar("final_distance_m", distances.mean(), len(success))
                progress.update(len(success), f"({success[-1]:.0f}% reach)")
                if len(success) % _ITERATIONS_BETWEEN_SAVES == 0 or len(success) == config.iterations:
                    write_checkpoint(config.out / CHECKPOINT, fixed | {"ppo": runner.alg.save(), "success": success})
    return config.out / CHECKPOINT
