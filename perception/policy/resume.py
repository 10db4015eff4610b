"""Checks that a stored training may be resumed with a config, or that its actor may start another training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from perception.console import say
from perception.errors import require
from perception.formats.configs import build, to_dict
from perception.formats.migrations import EARLIER_ACTION_DELAYS
from perception.formats.settings import require_same_settings
from perception.policy.checkpoint import PolicyCheckpoint, TrainingInputs, read_policy_checkpoint
from perception.policy.config import PolicyConfig
from perception.policy.ppo import PPOTrainer
from perception.robot.envs.layout import stored_workcell
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import Ranges

_KEYS_FREE_TO_CHANGE = (
    "encoder",
    "dataset",
    "camera",
    "out",
    "iterations",
    "perception_noise_frames",
    "physics",
    "videos",
)


def config_to_resume_with(
    config: PolicyConfig, inputs: TrainingInputs, checkpoint: PolicyCheckpoint, path: Path
) -> PolicyConfig:
    """Returns the config with which `checkpoint`, read from `path`, goes on. Raises if a setting has changed."""
    stored_config = build(PolicyConfig, checkpoint["config"], str(path))
    workcell = stored_workcell(checkpoint, str(path))
    config = _keep_earlier_defaults(config, stored_config).for_workcell(workcell)
    require_same_settings(
        _fixed_settings(stored_config, checkpoint),
        _fixed_settings(config, inputs),
        subject=f"{path} was trained",
        fix="Choose another out folder, and set start_from to this file to go on from it.",
        section="policy",
    )
    return config


def _fixed_settings(config: PolicyConfig, inputs: TrainingInputs) -> dict[str, Any]:
    """All that must stay the same when a training is resumed. Files are compared by content, not by path."""
    settings = {key: value for key, value in to_dict(config).items() if key not in _KEYS_FREE_TO_CHANGE}
    settings["in_loop"] = {"encoder": config.in_loop.encoder}
    settings["pixels"] = {"features": config.pixels.features, "start_presence": config.pixels.start_presence}
    del settings["ppo"]["critic_warm_up"]

    workcell = settings["workcell"]
    del workcell["robot"]
    # These are keyed by joint. As text, a joint that has been added counts as a change too.
    workcell["home"] = str(workcell["home"])
    workcell["actuators"] = str(workcell["actuators"])

    settings["camera"] = inputs["camera"]
    settings["encoder_sha256"] = inputs["encoder_sha256"]
    settings["robot_sha256"] = inputs["robot_sha256"]
    return settings


def _keep_earlier_defaults(config: PolicyConfig, stored_config: PolicyConfig) -> PolicyConfig:
    """A training that began with an earlier default keeps it, where the config has only a later one."""
    if stored_config.task.actions == "relative" and config.task.actions == "integrated":
        say("This training began with relative actions, and keeps them.")
        config = replace(config, task=replace(config.task, actions="relative"))
    if stored_config.workcell.servo == "file" and config.workcell.servo == "auto":
        config = replace(config, workcell=replace(config.workcell, servo="file"))

    randomization = config.randomization
    stored_delay = stored_config.randomization.ranges.action_delay
    given_delay = randomization.ranges.action_delay
    later_delays = (*EARLIER_ACTION_DELAYS[1:], Ranges().action_delay)
    if stored_delay in EARLIER_ACTION_DELAYS and given_delay in later_delays and given_delay != stored_delay:
        if randomization.mode != "none":
            say(f"This training began with an action_delay of {list(stored_delay)}, and keeps it.")
        ranges = replace(randomization.ranges, action_delay=stored_delay)
        config = replace(config, randomization=replace(randomization, ranges=ranges))
    return config


def with_pretrained_actions(config: PolicyConfig) -> PolicyConfig:
    """An actor's weights suit only the kind of action that it learned, so `start_from` decides that."""
    if config.start_from is None:
        return config
    checkpoint = read_policy_checkpoint(config.start_from)
    actions = checkpoint["config"]["task"].get("actions", "relative")
    if actions != config.task.actions:
        say(f"{config.start_from} has {actions} actions, and so has this policy.")
    return replace(config, task=replace(config.task, actions=actions))


def load_pretrained_actor(student: PPOTrainer, path: Path, workcell: Workcell) -> None:
    """Gives `student` the actor of the policy checkpoint at `path`, which must suit it and the workcell's arm."""
    checkpoint = read_policy_checkpoint(path)
    weights = checkpoint["ppo"]["actor_state_dict"]
    stored_arm = stored_workcell(checkpoint, str(path)).arm

    stored_shapes = {name: tensor.shape for name, tensor in weights.items()}
    wanted_shapes = {name: tensor.shape for name, tensor in student.actor.state_dict().items()}
    require(
        stored_shapes == wanted_shapes and stored_arm.joint_names == workcell.arm.joint_names,
        f"{path} has other joints, inputs or layers. Keep its arm, task, memory, sensors and ppo.hidden.",
    )
    student.actor.load_state_dict(weights)
    student.mark_pretrained()  # The weights brought their own action noise, which this replaces.
