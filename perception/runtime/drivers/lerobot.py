"""The SO-101 follower arm, through LeRobot. It has never moved a real arm."""

import math
from collections.abc import Mapping
from pathlib import Path

from perception.errors import UserError, require
from perception.runtime.drivers.base import Driver, JointState

_COUNTS = 4096  # In a turn of an STS3215. LeRobot's degrees take it for one fewer.
_COUNT = 2 * math.pi / _COUNTS
_FULL_LOAD = 1000
_READS_PER_TEMPERATURE = 10
_RETRIES = 2


class LeRobotDriver(Driver):
    """For so101_new_calib's joints, whose zeros are the middles of their ranges, as LeRobot's degrees are.

    LeRobot gives the gripper in percent of its travel, and `gripper_closed` is the model's angle at 0.
    """

    def __init__(
        self, port: str, id: str, calibration_dir: str | None = None, gripper_closed: float = math.radians(-10)
    ) -> None:
        try:
            from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig
        except ImportError as error:
            raise UserError(f"LeRobot cannot be loaded ({error}). Install sim2real-perception[lerobot].") from error
        folder = Path(calibration_dir) if calibration_dir else None
        self._robot = robot = SO101Follower(
            SO101FollowerConfig(port=port, id=str(id), calibration_dir=folder, use_degrees=True)
        )
        fix = f"Run: lerobot-calibrate --robot.type=so101_follower --robot.port={port} --robot.id={id}"
        require(robot.calibration, f"{robot.calibration_fpath} does not exist. {fix}")
        self._bus = robot.bus
        try:
            self._bus.connect()  # The robot's own connect() would switch the torque on, in a dry run too.
            calibrated = robot.is_calibrated
        except (ConnectionError, RuntimeError) as error:
            raise UserError(f"No SO-101 answers at {port}. Check its power, and `lerobot-find-port`.") from error
        if not calibrated:
            self.close()
            raise UserError(f"The motors at {port} hold another calibration than {robot.calibration_fpath}. {fix}")
        jaw = robot.calibration["gripper"]
        self._scales = dict.fromkeys(self._bus.motors, (_COUNTS - 1) / 360 * _COUNT)
        self._scales["gripper"] = (jaw.range_max - jaw.range_min) / 100 * _COUNT
        self._zeros = dict.fromkeys(self._bus.motors, 0.0) | {"gripper": gripper_closed}
        self._reads, self._powered = 0, False
        self._temperatures: dict[str, float] = {}

    def _register(self, name: str, normalize: bool = False) -> dict[str, float]:
        return self._bus.sync_read(name, normalize=normalize, num_retry=_RETRIES)

    def read(self) -> JointState:
        positions, loads = self._register("Present_Position", True), self._register("Present_Load")
        if self._reads % _READS_PER_TEMPERATURE == 0:
            self._temperatures = self._register("Present_Temperature")
        self._reads += 1
        return JointState(
            {name: value * self._scales[name] + self._zeros[name] for name, value in positions.items()},
            {name: value / _FULL_LOAD for name, value in loads.items()},
            self._temperatures,
        )

    def write(self, targets: Mapping[str, float]) -> None:
        # Configuring switches the torque off and on, which would drop an arm that is still holding.
        if not self._powered and not all(self._register("Torque_Enable").values()):
            self._bus.sync_write("Goal_Position", self._register("Present_Position"), normalize=False)
            self._robot.configure()
        self._powered = True
        self._robot.send_action(
            {f"{name}.pos": (value - self._zeros[name]) / self._scales[name] for name, value in targets.items()}
        )

    def close(self) -> None:
        self._bus.disconnect(disable_torque=False)
