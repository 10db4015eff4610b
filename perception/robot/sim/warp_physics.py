"""`Physics` on MuJoCo Warp. Its arrays are mirrored on the host, and are copied once each way in every call."""

import copy
from collections.abc import Callable, Sequence

import mujoco
import mujoco_warp
import numpy as np
import warp

from perception.robot.sim.physics import OUTPUT_FIELDS, STATE_FIELDS

# These are computed from the masses, so each environment needs its own copy of them too.
_MASS_DEPENDENT_FIELDS = ("body_subtreemass", "body_invweight0", "dof_invweight0", "actuator_acc0")
_MAX_CONTACTS = 64  # In one environment.
_MAX_CONSTRAINTS = 400  # In one environment.


def _copy_to_device(target: warp.array, values: np.ndarray) -> None:
    dtype = np.float32 if values.dtype.kind == "f" else np.int32
    target.assign(values.astype(dtype))


class WarpPhysics:
    """Each environment gets its own copy of the `model_fields`. `device` is Warp's name for one, such as `cuda:0`."""

    def __init__(self, model: mujoco.MjModel, num_envs: int, model_fields: Sequence[str], device: str) -> None:
        self._device = warp.get_device(device)
        self._graphs: dict[str, warp.Graph] = {}
        model = copy.copy(model)
        # Warp has no midphase, and refuses the flag that disables it.
        model.opt.disableflags &= ~mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value
        batch_sizes = dict.fromkeys([*model_fields, *_MASS_DEPENDENT_FIELDS], num_envs)
        with warp.ScopedDevice(self._device):
            self._model = mujoco_warp.put_model(model, batch_sizes=batch_sizes)
            self._data = mujoco_warp.make_data(model, nworld=num_envs, nconmax=_MAX_CONTACTS, njmax=_MAX_CONSTRAINTS)
            self._reset_mask = warp.zeros(num_envs, dtype=bool)
        self.data = {name: getattr(self._data, name).numpy().astype(float) for name in STATE_FIELDS + OUTPUT_FIELDS}
        self.model = {name: np.repeat(getattr(model, name)[None], num_envs, axis=0) for name in model_fields}

    def reset(self, env_ids: np.ndarray) -> None:
        with warp.ScopedDevice(self._device):
            self._upload()
            self._reset_mask.assign(np.isin(np.arange(self._data.nworld), env_ids))
            warp.capture_launch(self._graph(self._launch_reset))
            self._download(STATE_FIELDS)

    def step(self, num_steps: int) -> None:
        with warp.ScopedDevice(self._device):
            self._upload()
            for _ in range(num_steps):
                warp.capture_launch(self._graph(self._launch_step))
            self._download(("qpos", "qvel", *OUTPUT_FIELDS))

    def _graph(self, launch: Callable[[], None]) -> warp.Graph:
        """The kernels that `launch` starts, captured once. Starting them from Python takes tens of milliseconds."""
        if launch.__name__ not in self._graphs:
            with warp.ScopedCapture() as capture:
                launch()
            self._graphs[launch.__name__] = capture.graph
        return self._graphs[launch.__name__]

    def _launch_reset(self) -> None:
        mujoco_warp.reset_data(self._model, self._data, self._reset_mask)
        mujoco_warp.set_const(self._model, self._data)

    def _launch_step(self) -> None:
        mujoco_warp.step(self._model, self._data)

    def _upload(self) -> None:
        for name in STATE_FIELDS:
            _copy_to_device(getattr(self._data, name), self.data[name])
        for name, values in self.model.items():
            _copy_to_device(getattr(self._model, name), values)

    def _download(self, names: Sequence[str]) -> None:
        for name in names:
            self.data[name][:] = getattr(self._data, name).numpy()
