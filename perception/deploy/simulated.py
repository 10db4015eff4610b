"""`--driver sim`: a policy's own workcell in simulation, built slightly wrong, as a real one is."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.outcomes import VerdictRecord
from perception.formats.workcell_labels import WorkcellCamera
from perception.geometry.poses import invert, rigid, rotation_about_z, rotation_from_vector, transform
from perception.rig.board import AnyBoard
from perception.robot.config import Mount
from perception.robot.envs.environment import Environment
from perception.robot.envs.sensors import Sensors
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import Workcell
from perception.robot.sim.delay import DelayLine
from perception.robot.sim.world import random_directions
from perception.runtime.drivers.base import Driver, JointState, Setting
from perception.runtime.frames import CameraFrame
from perception.scene.description import Scene

_DRIVER_STREAM = 11
_STEP_HZ = 100
_CAMERA_HZ = 5.0
_ENV_IDS = np.array([0])  # There is one environment.
_OUT_OF_VIEW = rigid(translation=np.array([-20.0, 0, 0]))  # Moves the part off the table.

# The hidden errors, when the option `error` is 1.
_FIXED_CAMERA_SHIFT = 0.1  # Of the camera's distance from the middle of the region.
_WRIST_CAMERA_SHIFT = _FIXED_CAMERA_SHIFT / 4
_CAMERA_ROTATION = 0.06  # Radians.
_MAX_JOINT_OFFSET = 0.07  # Radians.
_CAMERA_DELAY = 0.08  # Seconds.

_COLD_TEMPERATURE = 25.0  # Degrees Celsius.
_TEMPERATURE_RISE = 45.0  # Degrees Celsius, when a servo's heat is 1.
_LOAD_TIME_CONSTANT = 0.05  # Seconds. Loads are smoothed, as a stiff servo saturates briefly at every new target.
_BOARD_STANDOFF = 0.6  # From the tool towards the camera, in widths of the hand board.
_BOARD_ROTATION_STD = 0.1  # Radians.


class _SceneState(NamedTuple):
    """What moves in the camera's view."""

    joints: np.ndarray
    base_from_part: np.ndarray
    base_from_objects: np.ndarray


class _PlacedBoard(NamedTuple):
    board: AnyBoard
    holder_from_board: np.ndarray
    in_hand: bool
    """Whether the holder is the tool. Otherwise it is the base."""


class SimulatedDriver(Driver):
    """An arm whose camera pose, camera delay and joint offsets are wrong by amounts that calibration has to find.

    Args:
        policy: The policy.onnx whose workcell and task are simulated.
        seed: Chooses the errors, the dynamics and the scenes.
        error: Scales all of the errors.
        camera_hz: The frame rate. By default it is low, because rendering is slow; for a pixel policy, the task's.
        camera_error: Scales the error of the cameras' poses in place of `error`. For a pixel policy the default is 0,
            since it must be trained with the cameras where they are.
    """

    simulated = True

    def __init__(
        self,
        policy: Path,
        seed: int = 0,
        error: float = 1.0,
        camera_hz: float | None = None,
        camera_error: float | None = None,
    ) -> None:
        stored = StoredPolicy(policy)
        reads_pixels = stored.opened.reads_pixels
        if camera_hz is None:
            camera_hz = stored.task.camera_hz if reads_pixels else _CAMERA_HZ
        if camera_error is None:
            camera_error = 0.0 if reads_pixels else error
        require(isinstance(seed, int) and seed >= 0, f"The option seed is {seed}. Give a whole number.")
        _require_between("error", error, 0, 3)
        _require_between("camera_error", camera_error, 0, 3)
        _require_between("camera_hz", camera_hz, 1, _STEP_HZ)
        build_rng, self._scene_rng, self._noise_rng = np.random.default_rng([seed, _DRIVER_STREAM]).spawn(3)

        self.workcell = _with_displaced_camera(stored.workcell, camera_error, build_rng)
        """The workcell as it really is."""
        arm = self.workcell.arm
        num_joints = len(self.workcell.home)
        self.offsets = build_rng.uniform(-1, 1, num_joints) * error * _MAX_JOINT_OFFSET * arm.units
        """(J,) by which the true joint positions exceed the readings."""
        self.offsets[len(arm.chain.axes) :] = 0  # A gripper's zero is where it shuts.

        self._env = Environment(self.workcell, replace(stored.task, control_hz=_STEP_HZ), 1, self._noise_rng)
        dynamics = stored.randomizer().draw(1, num_joints, build_rng)[0]
        base_from_part = _OUT_OF_VIEW @ self.workcell.place_part(build_rng)
        self._env.reset(_ENV_IDS, base_from_part[None], dynamics)
        self._sensors = Sensors(self._env, self._noise_rng)
        self._renderers = [WorkcellRenderer(self.workcell, None, build_rng)]
        for camera in self.workcell.cameras[1 : len(stored.opened.cameras)]:
            view = _with_displaced_camera(_seen_from(self.workcell, camera), camera_error, build_rng)
            self._renderers.append(WorkcellRenderer(view, None, build_rng))
        self._gives_depth = stored.opened.reads_depth

        self._step = 0
        self._targets = self._env.joints[0].copy()
        self._loads = np.zeros(num_joints)
        self._steps_per_frame = round(_STEP_HZ / camera_hz)
        self._delay_steps = round(error * _CAMERA_DELAY * _STEP_HZ)
        self._delay_line: DelayLine[_SceneState] = DelayLine()
        self._frames: list[CameraFrame] = []
        self._board: _PlacedBoard | None = None
        self._scene: Scene
        self._delayed_state: _SceneState
        self._measured_joints: np.ndarray
        self._reset_scene(with_part=False)

    def now(self) -> float:
        return self._step / _STEP_HZ

    def wait(self, until: float) -> None:
        env = self._env
        while self._step < round(until * _STEP_HZ):
            env.step(self._targets[None])
            self._step += 1
            loads = env.servos.relative_torques()[0]
            self._loads += (loads - self._loads) / (_LOAD_TIME_CONSTANT * _STEP_HZ)
            self._sample_sensors()

    def read(self) -> JointState:
        temperatures = _COLD_TEMPERATURE + _TEMPERATURE_RISE * self._env.servos.heat[0]
        readings = {
            name: batch[0].tolist() for name, batch in self._sensors.readings(np.array([self._step > 0])).items()
        }
        return JointState(
            positions=self._by_joint_name(self._measured_joints - self.offsets),
            loads=self._by_joint_name(self._loads),
            temperatures=self._by_joint_name(temperatures),
            imu=readings.get("imu"),
            ranges=readings.get("ranges"),
        )

    def write(self, targets: Mapping[str, float]) -> None:
        for joint, name in enumerate(self.workcell.arm.joint_names):
            if name in targets:
                self._targets[joint] = targets[name] + self.offsets[joint]

    def frame(self) -> CameraFrame:
        return self._current_frames()[0]

    def more_frames(self) -> list[CameraFrame]:
        return self._current_frames()[1:]

    def _current_frames(self) -> list[CameraFrame]:
        """Returns each camera's last frame, or renders new ones of the delayed scene if they are due."""
        if self._frames:
            age_in_steps = self._step - round(self._frames[0].time * _STEP_HZ)
            if age_in_steps < self._steps_per_frame:
                return self._frames

        joints, base_from_part, base_from_objects = self._delayed_state
        boards = []
        if self._board is not None:
            base_from_board = self._board.holder_from_board
            if self._board.in_hand:
                base_from_board = self.workcell.arm.chain.pose(joints[None])[0] @ self._board.holder_from_board
            boards.append((self._board.board, base_from_board))
        self._frames = []
        for renderer in self._renderers:
            frame = renderer.render(self._scene, base_from_part, joints, self._noise_rng, boards, base_from_objects)
            bgr = frame.rgb[..., ::-1].copy()  # A webcam's colour order.
            self._frames.append(CameraFrame(bgr, "bgr", self.now(), depth=frame.depth if self._gives_depth else None))
        return self._frames

    def arrange(self, setting: Setting, board: AnyBoard | None = None) -> bool:
        """Sets a new scene: the part among clutter, or a board with nothing else on the table."""
        self._reset_scene(with_part=setting == "part")
        if setting == "part":
            return True
        assert board is not None
        planes = [shape for shape in self._scene.shapes if shape.kind == "plane"]
        self._scene = replace(self._scene, shapes=planes)
        self._board = self._board_in_hand(board) if setting == "board in hand" else self._board_on_table(board)
        return True

    def verdict(self) -> VerdictRecord:
        return {"succeeded": bool(self._env.succeeded()[0]), "miss_m": float(self._env.miss()[0])}

    def _by_joint_name(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.workcell.arm.joint_names, values.tolist(), strict=True))

    def _reset_scene(self, with_part: bool) -> None:
        """Draws a new scene with no board, and cools the servos. The arm stays where it is."""
        env = self._env
        on_table = self.workcell.place_part(self._scene_rng)
        base_from_part = on_table if with_part else _OUT_OF_VIEW @ on_table
        env.reset(_ENV_IDS, base_from_part[None], starts=env.joints.copy())
        env.servos.heat[:] = 0
        self._sensors.reset(_ENV_IDS)
        self._scene = self._renderers[0].sample_scene(on_table, self._scene_rng)
        self._board = None

        # Until the delay has passed, the camera shows the new scene's first moment.
        self._frames = []
        self._delay_line.clear()
        self._delayed_state = self._present_state()
        self._sample_sensors()

    def _present_state(self) -> _SceneState:
        env = self._env
        return _SceneState(env.joints[0].copy(), env.base_from_part[0].copy(), env.base_from_objects[0].copy())

    def _sample_sensors(self) -> None:
        """Reads the joint encoders, and moves what the camera shows on by one step."""
        self._measured_joints = self._sensors.joints()[0]
        self._delay_line.send(self._present_state(), self._delay_steps)
        for state in self._delay_line.receive():
            self._delayed_state = state
        self._delay_line.advance()

    def _board_in_hand(self, board: AnyBoard) -> _PlacedBoard:
        """Fixes the board in front of the tool, roughly facing the camera."""
        base_from_camera = self.workcell.base_from_camera(self._env.joints[0])
        base_from_tool = self._env.base_from_tool[0]
        to_camera = base_from_camera[:3, 3] - base_from_tool[:3, 3]
        direction = to_camera / np.linalg.norm(to_camera)
        centre = base_from_tool[:3, 3] + direction * _BOARD_STANDOFF * board.size[0]
        rotation = base_from_camera[:3, :3] @ rotation_from_vector(self._scene_rng.normal(0, _BOARD_ROTATION_STD, 3))
        tool_from_board = invert(base_from_tool) @ _board_pose(board, rotation, centre)
        return _PlacedBoard(board, tool_from_board, in_hand=True)

    def _board_on_table(self, board: AnyBoard) -> _PlacedBoard:
        """Lays the board in the middle of the region, roughly upright in the image."""
        base_from_camera = self.workcell.base_from_camera(self._env.joints[0])
        camera_yaw = np.arctan2(base_from_camera[1, 0], base_from_camera[0, 0])
        yaw = camera_yaw + self._scene_rng.normal(0, _BOARD_ROTATION_STD)
        rotation = rotation_about_z(yaw) * (1, -1, -1)  # The board's z axis points down, into the paper.
        return _PlacedBoard(board, _board_pose(board, rotation, _region_centre(self.workcell)), in_hand=False)


def _require_between(option: str, value: object, low: float, high: float) -> None:
    is_valid = isinstance(value, int | float) and low <= value <= high
    require(is_valid, f"The option {option} is {value}. It must be between {low} and {high}.")


def _region_centre(workcell: Workcell) -> np.ndarray:
    """Returns the point (3,) on the table in the middle of the part's region, in the base frame."""
    return np.append(workcell.region.mean(axis=0), workcell.table_height)


def _seen_from(workcell: Workcell, camera: WorkcellCamera) -> Workcell:
    """The workcell with `camera` as its first one."""
    position, looks_at = transform(camera.mount_from_camera, np.array([[0, 0, 0], [0, 0, 1.0]])).tolist()
    config = replace(workcell.config, mount=Mount(camera.link, tuple(position), tuple(looks_at)))
    return replace(workcell, config=config, camera=camera.camera, mount_from_camera=camera.mount_from_camera)


def _with_displaced_camera(workcell: Workcell, error: float, rng: np.random.Generator) -> Workcell:
    """Shifts and rotates the camera on its mount, in random directions."""
    camera_position = workcell.base_from_camera(workcell.home)[:3, 3]
    distance = np.linalg.norm(camera_position - _region_centre(workcell))
    shift = (_WRIST_CAMERA_SHIFT if workcell.camera_chain else _FIXED_CAMERA_SHIFT) * distance
    shift_direction, rotation_axis = random_directions((2,), rng)
    rotation = rotation_from_vector(rotation_axis * error * _CAMERA_ROTATION)
    displacement = rigid(rotation, shift_direction * error * shift)
    return replace(workcell, mount_from_camera=workcell.mount_from_camera @ displacement)


def _board_pose(board: AnyBoard, rotation: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Returns the pose (4, 4) with this rotation (3, 3) that puts the board's centre at `centre` (3,)."""
    return rigid(rotation, centre - transform(rigid(rotation), board.centre))
