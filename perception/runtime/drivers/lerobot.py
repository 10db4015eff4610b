"""A driver for the SO-101 follower arm, through LeRobot. It has never moved a real arm."""

import math
from collections.abc import Mapping
from pathlib import Path

from perception.errors import UserError, require
from perception.runtime.drivers.base import Driver, JointState

_INSTALL_ADVICE = (
    "Run `pip install 'sim2real-perception[lerobot]'` in a new environment, without constraints.txt: "
    "on Python 3.11, LeRobot needs an older torch. Runs and calibrations work in both."
)

_COUNTS_PER_REVOLUTION = 4096  # Of the STS3215's encoder.
_RADIANS_PER_COUNT = 2 * math.pi / _COUNTS_PER_REVOLUTION
_COUNTS_PER_LEROBOT_DEGREE = (_COUNTS_PER_REVOLUTION - 1) / 360  # LeRobot takes a revolution for one count fewer.
_FULL_LOAD = 1000  # The load register at the maximum torque.
_READS_PER_TEMPERATURE = 10
_RETRIES = 2


class LeRobotDriver(Driver):
    """Drives the joints of so101_new_calib, whose zeros are the middles of their ranges, as LeRobot's degrees are.

    LeRobot gives the gripper's position in percent of its travel. `gripper_closed` is the model's angle at 0 percent,
    in radians.
    """

    def __init__(
        self, port: str, id: str, calibration_dir: str | None = None, gripper_closed: float = math.radians(-10)
    ) -> None:
        try:
            from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig
        except ImportError as error:
            raise UserError(f"LeRobot cannot be loaded ({error}). {_INSTALL_ADVICE}") from error
        folder = Path(calibration_dir) if calibration_dir else None
        config = SO101FollowerConfig(port=port, id=str(id), calibration_dir=folder, use_degrees=True)
        self._robot = SO101Follower(config)
        self._bus = self._robot.bus
        self._connect(port, id)

        # A position in radians is LeRobot's value times the scale, plus the zero.
        gripper = self._robot.calibration["gripper"]
        self._scales = dict.fromkeys(self._bus.motors, _COUNTS_PER_LEROBOT_DEGREE * _RADIANS_PER_COUNT)
        self._scales["gripper"] = (gripper.range_max - gripper.range_min) / 100 * _RADIANS_PER_COUNT
        self._zeros = dict.fromkeys(self._bus.motors, 0.0)
        self._zeros["gripper"] = gripper_closed

        self._read_count = 0
        self._torque_is_on = False
        self._temperatures: dict[str, float] = {}

    def _connect(self, port: str, arm_id: str) -> None:
        """Opens the bus, and checks that the motors hold the calibration that is in the file."""
        calibration_file = self._robot.calibration_fpath
        fix = f"Run: lerobot-calibrate --robot.type=so101_follower --robot.port={port} --robot.id={arm_id}"
        require(self._robot.calibration, f"{calibration_file} does not exist. {fix}")
        try:
            self._bus.connect()  # The robot's own connect() would switch the torque on, even in a dry run.
            is_calibrated = self._robot.is_calibrated
        except (ConnectionError, RuntimeError) as error:
            raise UserError(f"No SO-101 answers at {port}. Check its power, and `lerobot-find-port`.") from error
        if not is_calibrated:
            self.close()
            raise UserError(f"The motors at {port} hold another calibration than {calibration_file}. {fix}")

    def _read_register(self, name: str, normalize: bool = False) -> dict[str, float]:
        return self._bus.sync_read(name, normalize=normalize, num_retry=_RETRIES)

    def read(self) -> JointState:
        positions = self._read_register("Present_Position", normalize=True)
        loads = self._read_register("Present_Load")
        if self._read_count % _READS_PER_TEMPERATURE == 0:
            self._temperatures = self._read_register("Present_Temperature")
        self._read_count += 1
        return JointState(
            positions={name: value * self._scales[name] + self._zeros[name] for name, value in positions.items()},
            loads={name: value / _FULL_LOAD for name, value in loads.items()},
            temperatures=self._temperatures,
        )

    def write(self, targets: Mapping[str, float]) -> None:
        if not self._torque_is_on:
            self._switch_torque_on()
        action = {f"{name}.pos": (value - self._zeros[name]) / self._scales[name] for name, value in targets.items()}
        self._robot.send_action(action)

    def _switch_torque_on(self) -> None:
        # Configuring switches the torque off and on, which would drop an arm that is still holding its position.
        if not all(self._read_register("Torque_Enable").values()):
            self._bus.sync_write("Goal_Position", self._read_register("Present_Position"), normalize=False)
            self._robot.configure()
        self._torque_is_on = True

    def close(self) -> None:
        self._bus.disconnect(disable_torque=False)
