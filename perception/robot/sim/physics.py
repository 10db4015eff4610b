"""Many simulations of one model behind one interface: `mujoco.batch` on a CPU, MuJoCo Warp on CUDA."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import mujoco
import numpy as np
from mujoco.batch import Batch

from perception.machine import cores

Backend = Literal["auto", "batch", "warp"]
STATE = ("qpos", "qvel", "ctrl", "qfrc_applied", "xfrc_applied")
OUTPUTS = ("actuator_force", "qfrc_bias", "qfrc_gravcomp", "sensordata")
_SIMULATIONS_PER_THREAD = 64


class Physics(Protocol):
    data: dict[str, np.ndarray]
    """Live arrays (count, ...), by MuJoCo's names. What is written to one of STATE holds from the next step."""
    model: dict[str, np.ndarray]
    """Each simulation's own values of the fields that were asked for, likewise."""

    def reset(self, which: np.ndarray) -> None:
        """Clears the state of the simulations `which` (n,), and takes in their new masses."""

    def step(self, count: int) -> None: ...


class BatchPhysics:
    def __init__(self, model: Any, count: int, fields: Sequence[str]) -> None:
        self._batch = Batch(model, count, nthread=min(cores(), 1 + count // _SIMULATIONS_PER_THREAD))
        self.data = {name: self._batch.bind(name) for name in STATE + OUTPUTS}
        self.model = {name: self._batch.expand(name) for name in fields}

    def reset(self, which: np.ndarray) -> None:
        self._batch.set_const(which)
        self._batch.reset(which, stage=mujoco.mjtStage.mjSTAGE_NONE)

    def step(self, count: int) -> None:
        self._batch.step(nstep=count)


def make_physics(model: Any, count: int, fields: Sequence[str], backend: Backend = "batch", gpu: int = 0) -> Physics:
    if backend != "batch":
        from perception.render.warp_backend import cuda_devices
        from perception.robot.sim.warp_physics import WarpPhysics

        if backend == "warp" or cuda_devices():
            return WarpPhysics(model, count, fields, f"cuda:{gpu % cuda_devices()}" if cuda_devices() else "cpu")
    return BatchPhysics(model, count, fields)
