"""The physics on MuJoCo Warp. Its arrays are mirrored on the host, and cross once for each call."""

import copy
from collections.abc import Sequence
from typing import Any

import mujoco
import mujoco_warp
import numpy as np
import warp

from perception.robot.sim.physics import OUTPUTS, STATE

_FOLLOW_THE_MASSES = ("body_subtreemass", "body_invweight0", "dof_invweight0", "actuator_acc0")
_CONTACTS, _CONSTRAINTS = 64, 400  # Of one simulation.


class WarpPhysics:
    def __init__(self, model: Any, count: int, fields: Sequence[str], device: str) -> None:
        self._device, self._graph = warp.get_device(device), None
        model = copy.copy(model)
        model.opt.disableflags &= ~mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value  # Warp has none, and refuses the flag.
        with warp.ScopedDevice(self._device):
            sizes = dict.fromkeys([*fields, *_FOLLOW_THE_MASSES], count)
            self._model = mujoco_warp.put_model(model, batch_sizes=sizes)
            self._data = mujoco_warp.make_data(model, nworld=count, nconmax=_CONTACTS, njmax=_CONSTRAINTS)
        self.data = {name: getattr(self._data, name).numpy().astype(float) for name in STATE + OUTPUTS}
        self.model = {name: np.repeat(getattr(model, name)[None], count, axis=0) for name in fields}

    def _upload(self) -> None:
        pairs = [(getattr(self._data, name), self.data[name]) for name in STATE]
        for target, values in pairs + [(getattr(self._model, name), values) for name, values in self.model.items()]:
            target.assign(values.astype(np.float32 if values.dtype.kind == "f" else np.int32))

    def _download(self, names: Sequence[str]) -> None:
        for name in names:
            self.data[name][:] = getattr(self._data, name).numpy()

    def reset(self, which: np.ndarray) -> None:
        chosen = np.isin(np.arange(self._data.nworld), which)
        with warp.ScopedDevice(self._device):
            self._upload()
            mujoco_warp.reset_data(self._model, self._data, warp.array(chosen, dtype=bool))
            mujoco_warp.set_const(self._model, self._data)
            self._download(STATE)

    def step(self, count: int) -> None:
        with warp.ScopedDevice(self._device):
            self._upload()
            if self._graph is None and self._device.is_cuda:
                with warp.ScopedCapture() as capture:
                    mujoco_warp.step(self._model, self._data)
                self._graph = capture.graph
            for _ in range(count):
                if self._graph is None:
                    mujoco_warp.step(self._model, self._data)
                else:
                    warp.capture_launch(self._graph)
            self._download(("qpos", "qvel", *OUTPUTS))
