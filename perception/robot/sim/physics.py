"""Many simulations of one model behind one interface: `mujoco.batch` on a CPU, and MuJoCo Warp on CUDA."""

import time
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import mujoco
import numpy as np
from mujoco.batch import Batch

from perception.console import say
from perception.machine import cores

Backend = Literal["auto", "batch", "warp"]

STATE_FIELDS = ("qpos", "qvel", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos")
"""The fields of `mjData` that callers may read and write."""
OUTPUT_FIELDS = ("actuator_force", "qfrc_bias", "qfrc_gravcomp", "sensordata")
"""The fields of `mjData` that callers may only read."""

_ENVS_PER_THREAD = 64
_MIN_ENVS_FOR_A_GPU = 64  # For fewer, `auto` does not wait for Warp's kernels to compile.
_TIMED_CONTROL_STEPS = 5
_TIMED_SUBSTEPS = 10


class Physics(Protocol):
    data: dict[str, np.ndarray]
    """Live arrays (num_envs, ...) by their names in `mjData`. A write to one of STATE_FIELDS acts on the next step."""
    model: dict[str, np.ndarray]
    """Live arrays (num_envs, ...) of those fields of `mjModel` of which each environment has its own copy."""

    def reset(self, env_ids: np.ndarray) -> None:
        """Clears the state of the environments `env_ids` (n,), and recomputes what depends on their masses."""

    def step(self, num_steps: int) -> None:
        """Advances all environments by `num_steps` of the model's timestep."""


PhysicsFactory = Callable[[mujoco.MjModel, int, Sequence[str]], Physics]
"""Another simulator, such as `BulletPhysics`. It takes the arguments of `BatchPhysics`."""


class BatchPhysics:
    """`Physics` on the CPU. Each environment gets its own copy of the `model_fields`."""

    def __init__(self, model: mujoco.MjModel, num_envs: int, model_fields: Sequence[str]) -> None:
        num_threads = min(cores(), 1 + num_envs // _ENVS_PER_THREAD)
        self._batch = Batch(model, num_envs, nthread=num_threads)
        self.data = {name: self._batch.bind(name) for name in STATE_FIELDS + OUTPUT_FIELDS}
        self.model = {name: self._batch.expand(name) for name in model_fields}

    def reset(self, env_ids: np.ndarray) -> None:
        self._batch.set_const(env_ids)
        self._batch.reset(env_ids, stage=mujoco.mjtStage.mjSTAGE_NONE)

    def step(self, num_steps: int) -> None:
        self._batch.step(nstep=num_steps)


def make_physics(
    model: mujoco.MjModel,
    num_envs: int,
    model_fields: Sequence[str],
    backend: Backend | PhysicsFactory = "batch",
    gpu: int = 0,
) -> Physics:
    """With a CUDA device, `auto` times both back ends. Without one, `warp` runs on Warp's CPU device."""
    if callable(backend):
        return backend(model, num_envs, model_fields)
    if backend == "batch":
        return BatchPhysics(model, num_envs, model_fields)

    from perception.render.warp_renderer import cuda_devices
    from perception.robot.sim.warp_physics import WarpPhysics

    num_gpus = cuda_devices()
    device = f"cuda:{gpu % num_gpus}" if num_gpus else "cpu"
    if backend == "warp":
        return WarpPhysics(model, num_envs, model_fields, device)
    on_cpu = BatchPhysics(model, num_envs, model_fields)
    if not num_gpus or num_envs < _MIN_ENVS_FOR_A_GPU:
        return on_cpu
    return fastest({"mujoco.batch": on_cpu, "MuJoCo Warp": WarpPhysics(model, num_envs, model_fields, device)})


def fastest(candidates: dict[str, Physics]) -> Physics:
    """Times each, says which won, and returns it in its initial state."""
    seconds = {name: seconds_per_control_step(physics) for name, physics in candidates.items()}
    winner = min(seconds, key=seconds.__getitem__)
    timings = " and ".join(f"{1000 * value:.1f} ms with {name}" for name, value in seconds.items())
    say(f"A control step takes {timings}, so physics runs on {winner}.")
    return candidates[winner]


def seconds_per_control_step(physics: Physics) -> float:
    """Each timed step also resets an environment, as nearly every one does in training."""
    all_envs = np.arange(len(physics.data["qpos"]))
    times = []
    for _ in range(1 + _TIMED_CONTROL_STEPS):  # The first compiles kernels.
        physics.reset(all_envs[:1])
        physics.step(_TIMED_SUBSTEPS)
        times.append(time.perf_counter())
    physics.reset(all_envs)
    return float(np.median(np.diff(times)))
