"""Checks the arguments of the Gymnasium environments, and builds the workcell that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perception.errors import require
from perception.formats.cameras import read_camera
from perception.formats.configs import build, merged, to_dict
from perception.formats.dataset import Dataset
from perception.formats.migrations import EARLIER_SIMULATION, current_keys
from perception.policy.config import PolicyConfig, make_policy_config
from perception.robot.envs.layout import lay_out_workcell, with_distortion
from perception.robot.model.workcell import DEFAULT_CAMERA, Workcell
from perception.scene.assets import load_mesh
from perception.scene.config import SceneConfig

VERSION_DEFAULTS: dict[int, Mapping[str, Any]] = {0: EARLIER_SIMULATION, 1: {"task": {"actions": "integrated"}}}
"""The config that the version in an environment's id stands for."""

TASKS_OF_VERSION_0 = ("reach", "lift")

_KEYS = ("task", "workcell", "camera", "randomization", "memory", "physics", "observation")
_KEYS_BY_OBSERVATION = {"pose": _KEYS, "pixels": (*_KEYS, "dataset"), "features": (*_KEYS, "dataset", "encoder")}
_FIXES = {
    "seed": "Give it to reset(seed=...).",
    "encoder": 'It needs observation="features".',
    "dataset": 'It needs observation="pixels" or "features".',
}


@dataclass(frozen=True)
class GymSettings:
    observation: str
    """`pose`, `pixels` or `features`."""
    config: PolicyConfig
    workcell: Workcell
    scene: SceneConfig
    """The appearance of rendered frames."""


def make_settings(
    task: str, version: int, mesh: str | Path | None, values: Mapping[str, Any], scene: Mapping[str, Any] | None
) -> GymSettings:
    """`values` are keys of a policy's config, whose `observation` may also be `features`."""
    values = current_keys(values, "policy")
    observation = values.get("observation", "pose")
    require(
        isinstance(observation, str) and observation in _KEYS_BY_OBSERVATION,
        f"observation is {observation!r}. Choose among {', '.join(_KEYS_BY_OBSERVATION)}.",
    )
    overrides = {"task": {"name": task}, "observation": "pose" if observation == "pose" else "pixels"}
    config = make_policy_config(merged(merged(VERSION_DEFAULTS[version], values), overrides), "config")
    _refuse_ignored_keys(values, observation, task)
    require(
        observation != "features" or "encoder" in values,
        'observation="features" needs an encoder. Give encoder=, a checkpoint such as best.ckpt.',
    )

    if "dataset" in values:
        given = [key for key in ("workcell", "camera") if key in values] + ["mesh"] * bool(mesh)
        require(not given, f"The dataset has its own part, workcell and camera. Leave out {' and '.join(given)}.")
        workcell, scene_values = _read_dataset(config)
        if workcell.config.control_hz and "control_hz" not in values.get("task", {}):
            config = replace(config, task=replace(config.task, control_hz=workcell.config.control_hz))
    else:
        camera = read_camera(config.camera) if config.camera else DEFAULT_CAMERA
        workcell = lay_out_workcell(config.workcell, config.task, load_mesh(Path(mesh) if mesh else None), camera)
        if observation != "pose":
            workcell = with_distortion(workcell, camera)
        scene_values = {}
    scene_config = build(SceneConfig, merged(scene_values, current_keys(scene or {})), "scene")
    return GymSettings(observation, config.for_workcell(workcell), workcell, scene_config)


def _refuse_ignored_keys(values: Mapping[str, Any], observation: str, task: str) -> None:
    used_keys = _KEYS_BY_OBSERVATION[observation]
    for key in values:
        fix = _FIXES.get(key, f"Remove it: they use only {', '.join(used_keys)}.")
        require(key in used_keys, f"config: the Gymnasium environments would ignore {key}. {fix}")
    task_values = values.get("task", {})
    require(isinstance(task_values, Mapping), f"config: task must hold keys, not {task_values!r}. The id names it.")
    name = task_values.get("name", task)
    require(name == task, f"config: task.name is {name!r}, but this environment is for {task}. Use that task's id.")
    require(
        observation != "pose" or not values.get("workcell", {}).get("more_mounts"),
        'config: workcell.more_mounts would be ignored. It needs observation="pixels" or "features".',
    )


def _read_dataset(config: PolicyConfig) -> tuple[Workcell, dict[str, Any]]:
    """A workcell dataset's workcell, and the values of its `scene`."""
    from perception.robot.envs.pixel_dataset import read_dataset_workcell

    dataset = Dataset(config.dataset)
    workcell, task = read_dataset_workcell(dataset)
    require(
        task is not None and task.grasps == config.task.grasps,
        f"{config.dataset} was rendered for the task {task.name if task else 'none'}. "
        f"Render one with --task {config.task.name}.",
    )
    return workcell, to_dict(build(SceneConfig, dataset.manifest.config["scene"], str(config.dataset)))
