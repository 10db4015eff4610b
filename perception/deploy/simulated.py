"""A policy's own cell in simulation, built a little wrong, as a real one is."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import require
from perception.evaluate.stored_policy import StoredPolicy
from perception.geometry.poses import invert, rigid, rotation_about_z, rotation_from_vector, transform
from perception.rig.board import Board
from perception.robot.envs.environment import Environment
from perception.robot.envs.sensors import Sensors
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.sim.world import random_directions
from perception.runtime.drivers.base import Driver, JointState, Setting
from perception.runtime.frames import CameraFrame

_HZ = 100
_ONLY = np.array([0])
_SHIFT, _TURN, _OFFSET, _DELAY = 0.1, 0.06, 0.07, 0.08  # Of the camera's distance from the part; rad; rad; s.
_ASIDE = rigid(translation=np.array([-20.0, 0, 0]))
_COLD, _WARMING = 25.0, 45.0  # Degrees Celsius.
_LOAD_SECONDS = 0.05  # Over which a load is averaged. A stiff servo saturates for an instant at every new target.
_STAND_OFF = 0.6  # Of the hand board's width, from the tool towards the camera.


class SimulatedDriver(Driver):
    """The camera's pose, its delay and the joints' offsets are drawn from `seed`, and told to nobody.

    `error` scales them all, and `camera_hz` is low because rendering is slow.
    """

    simulated = True

    def __init__(self, policy: Path, seed: int = 0, error: float = 1.0, camera_hz: float = 5.0) -> None:
        require(isinstance(seed, int) and seed >= 0, f"The option seed is {seed}. Give a whole number.")
        for name, value, low, high in (("error", error, 0, 3), ("camera_hz", camera_hz, 1, _HZ)):
            usable = isinstance(value, int | float) and low <= value <= high
            require(usable, f"The option {name} is {value}. It must be between {low} and {high}.")
        stored, (built, self._rng, self._noise) = StoredPolicy(policy), np.random.default_rng([seed, 11]).spawn(3)
        workcell, arm = stored.workcell, stored.workcell.arm
        away = np.linalg.norm(
            workcell.base_from_camera(workcell.home)[:3, 3] - np.append(workcell.region.mean(axis=0), workcell.table)
        )
        shift, turn = (
            random_directions((2,), built) * error * [[_SHIFT * away / (4 if workcell.carrier else 1)], [_TURN]]
        )
        self.workcell = replace(
            workcell, mount_from_camera=workcell.mount_from_camera @ rigid(rotation_from_vector(turn), shift)
        )
        self.offsets = built.uniform(-1, 1, len(workcell.home)) * error * _OFFSET * arm.units
        self.offsets[len(arm.chain.axes) :] = 0  # A gripper's zero is where it shuts.
        self.delay = error * _DELAY
        self._world = world = Environment(self.workcell, replace(stored.task, control_hz=_HZ), 1, self._noise)
        dynamics = stored.randomizer().draw(1, len(workcell.home), built)[0]
        world.reset(_ONLY, (_ASIDE @ workcell.place_part(built))[None], dynamics)
        self._sensors, self._stage = Sensors(world, self._noise), WorkcellRenderer(self.workcell, None, built)
        self._targets, self._ticks, self._ticks_per_frame = world.joints[0].copy(), 0, round(_HZ / camera_hz)
        self._loads = np.zeros(len(workcell.home))
        self._past: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_HZ)
        self._frame: CameraFrame | None = None
        self._set_scene(None)

    def _set_scene(self, base_from_part: np.ndarray | None) -> None:
        """The arm stays as it is."""
        world, placed = self._world, self.workcell.place_part(self._rng) if base_from_part is None else base_from_part
        world.reset(_ONLY, (_ASIDE @ placed if base_from_part is None else placed)[None], starts=world.joints.copy())
        world.servos.heat[:] = 0
        self._sensors.reset(_ONLY)
        self._scene = self._stage.sample_scene(placed, self._rng)
        self._board: tuple[Board, np.ndarray, bool] | None = None
        """With its pose, and whether that is in the tool's frame."""
        self._past.clear()
        self._frame = None
        self._observe()

    def _observe(self) -> None:
        self._joints = self._sensors.joints()[0]
        self._past.append((self._world.joints[0].copy(), self._world.base_from_part[0].copy()))

    def now(self) -> float:
        return self._ticks / _HZ

    def wait(self, until: float) -> None:
        while self._ticks < round(until * _HZ):
            self._world.step(self._targets[None])
            self._ticks += 1
            loads = self._world.physics.data["actuator_force"][0] / self._world.servos.settings["torque_limit"][0]
            self._loads += (loads - self._loads) / (_LOAD_SECONDS * _HZ)
            self._observe()

    def read(self) -> JointState:
        world, names = self._world, self.workcell.arm.joint_names
        values = self._joints - self.offsets, self._loads, _COLD + _WARMING * world.servos.heat[0]
        positions, shares, temperatures = (dict(zip(names, it.tolist(), strict=True)) for it in values)
        imu = self._sensors.imu(np.array([self._ticks > 0]))[0].tolist() if self.workcell.config.imu else None
        return JointState(positions, shares, temperatures, imu)

    def write(self, targets: Mapping[str, float]) -> None:
        for at, name in enumerate(self.workcell.arm.joint_names):
            if name in targets:
                self._targets[at] = targets[name] + self.offsets[at]

    def frame(self) -> CameraFrame:
        if self._frame is None or self._ticks - round(self._frame.time * _HZ) >= self._ticks_per_frame:
            joints, base_from_part = self._past[max(0, len(self._past) - 1 - round(self.delay * _HZ))]
            boards = []
            if self._board:
                board, pose, in_hand = self._board
                boards.append((board, self.workcell.arm.chain.pose(joints[None])[0] @ pose if in_hand else pose))
            rgb = self._stage.render(self._scene, base_from_part, joints, self._noise, boards).rgb
            self._frame = CameraFrame(rgb[..., ::-1].copy(), "bgr", self.now())
        return self._frame

    def arrange(self, setting: Setting, board: Any = None) -> bool:
        workcell, rng = self.workcell, self._rng
        self._set_scene(workcell.place_part(rng) if setting == "part" else None)
        if setting == "part":
            return True
        self._scene = replace(self._scene, shapes=[it for it in self._scene.shapes if it.kind == "plane"])
        eye, tool = workcell.base_from_camera(self._world.joints[0]), self._world.base_from_tool[0]
        if setting == "board in hand":
            towards = (eye - tool)[:3, 3] / np.linalg.norm((eye - tool)[:3, 3])
            middle = tool[:3, 3] + towards * _STAND_OFF * board.size[0]
            rotation = eye[:3, :3] @ rotation_from_vector(rng.normal(0, 0.1, 3))
        else:
            middle = np.append(workcell.region.mean(axis=0), workcell.table)
            rotation = rotation_about_z(np.arctan2(eye[1, 0], eye[0, 0]) + rng.normal(0, 0.1)) * (1, -1, -1)
        pose = rigid(rotation, middle - transform(rigid(rotation), board.middle))
        self._board = (board, invert(tool) @ pose, True) if setting == "board in hand" else (board, pose, False)
        return True

    def verdict(self) -> dict[str, Any]:
        world, task = self._world, self._world.task
        return {"succeeded": bool(task.succeeded(world)[0]), "miss_m": float(task.miss(world)[0])}
