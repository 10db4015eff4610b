"""`Physics` in PyBullet. It steps the environments one after the other, which suits scoring and not training."""

import copy
from collections.abc import Sequence
from pathlib import Path

import mujoco
import numpy as np

from perception.errors import require
from perception.robot.sim.bullet.arm_urdf import ArmUrdf, derive_arm_urdf, read_arm_urdf
from perception.robot.sim.bullet.client import Client
from perception.robot.sim.bullet.simulation import Simulation
from perception.robot.sim.physics import OUTPUT_FIELDS, STATE_FIELDS

_MOTION = ("qpos", "qvel")


class BulletPhysics:
    """Simulates what `model` describes. With `urdf`, the arm's joints and inertias are those of that file.

    Masses and shapes are read from `self.model` at the first step after a reset, and servo settings at every step.
    """

    def __init__(
        self, model: mujoco.MjModel, num_envs: int, model_fields: Sequence[str], urdf: Path | None = None
    ) -> None:
        _require_one_articulated_body(model)
        description = derive_arm_urdf(model) if urdf is None else read_arm_urdf(urdf, model)
        self._environments = [_Environment(description) for _ in range(num_envs)]
        initial = mujoco.MjData(model)
        self._initial_data = {name: getattr(initial, name).copy() for name in STATE_FIELDS + OUTPUT_FIELDS}
        self.data = {name: np.stack([values] * num_envs) for name, values in self._initial_data.items()}
        self.model = {name: np.stack([getattr(model, name)] * num_envs) for name in model_fields}

    def reset(self, env_ids: np.ndarray) -> None:
        for name, values in self._initial_data.items():
            self.data[name][env_ids] = values
        for env_id in env_ids:
            self._environments[env_id].simulation = None

    def step(self, num_steps: int) -> None:
        for env_id, environment in enumerate(self._environments):
            was_moved = any((getattr(environment.data, name) != self.data[name][env_id]).any() for name in _MOTION)
            for name, values in self.model.items():
                getattr(environment.model, name)[:] = values[env_id]
            for name in STATE_FIELDS:
                getattr(environment.data, name)[:] = self.data[name][env_id]
            environment.step(num_steps, was_moved)
            for name, values in self.data.items():
                values[env_id] = getattr(environment.data, name)


class _Environment:
    """One connection to PyBullet, with its own copy of the model."""

    def __init__(self, description: ArmUrdf) -> None:
        self._description = description
        self._client = Client()
        self.model = copy.copy(description.model)
        self.data = mujoco.MjData(self.model)
        self.simulation: Simulation | None = None

    def step(self, num_steps: int, was_moved: bool) -> None:
        if self.simulation is None:
            self.simulation = Simulation(self._client, self._description, self.model, self.data)
            self.simulation.place()
        elif was_moved:
            self.simulation.place()
        self.simulation.step(num_steps)


def _require_one_articulated_body(model: mujoco.MjModel) -> None:
    arm_tree = model.dof_treeid[model.jnt_dofadr[model.actuator_trnid[0, 0]]]
    for joint in range(model.njnt):
        is_on_arm = model.dof_treeid[model.jnt_dofadr[joint]] == arm_tree
        require(
            is_on_arm or model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE,
            f"{model.body(model.jnt_bodyid[joint]).name} has a joint, and in PyBullet all but the arm must be fixed "
            "or free. Score this task in MuJoCo.",
        )
