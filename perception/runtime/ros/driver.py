"""`--driver ros2`: an arm whose joint states, position commands and images are ROS 2 topics."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from perception.errors import require
from perception.runtime.drivers.base import Driver, JointState
from perception.runtime.frames import CameraFrame
from perception.runtime.ros.camera import RosCamera
from perception.runtime.ros.commands import CommandTopic
from perception.runtime.ros.node import RosNode

_CONNECTION_TIMEOUT = 10.0  # Seconds.
_POLLING_PERIOD = 0.02  # Seconds.
_SILENCE_FACTOR = 3  # Times `max_age`, after which a silent topic ends the run.

Names = str | Sequence[str]
"""A list, or one text with commas."""


class _Reading(NamedTuple):
    time: float
    position: float


class Ros2Driver(Driver):
    """Joints have their robot file's names, and positions are in radians or metres, as ROS has them.

    Args:
        joint_states: The topic of sensor_msgs/JointState. Several nodes may each publish some of the joints.
        command: The topic of the arm's controller.
        joints: That controller's joints, in its order. Those that the policy does not drive stay where they are.
        gripper_command: The topic of the gripper's controller, if it has one of its own.
        gripper_joints: That controller's joints.
        image: The camera's topic, and then those of a pixel policy's other cameras.
        depth: The topic of each camera's aligned depth, for a policy that reads it.
        horizon: The seconds in which a trajectory controller is to reach each target.
        max_age: The seconds after which a joint's last reading is no longer trusted.
    """

    def __init__(
        self,
        joint_states: str = "/joint_states",
        command: str = "/joint_trajectory_controller/joint_trajectory",
        joints: Names = (),
        gripper_command: str | None = None,
        gripper_joints: Names = (),
        image: Names = "/camera/color/image_raw",
        depth: Names = (),
        horizon: float = 0.05,
        max_age: float = 0.25,
    ) -> None:
        for name, value, most in (("horizon", horizon, 0.5), ("max_age", max_age, 10)):
            is_valid = isinstance(value, int | float) and 0 < value <= most
            require(is_valid, f"The option {name} is {value}. Give seconds above 0, and at most {most}.")
        require(
            bool(gripper_command) == bool(gripper_joints), "Give both gripper_command and gripper_joints, or neither."
        )
        self._image_topics = _as_list(image)
        self._depth_topics = _as_list(depth)
        require(self._image_topics, "The option image is empty. Give the camera's topic.")
        require(len(self._depth_topics) in (0, len(self._image_topics)), "Give one depth topic for each image topic.")
        self._joint_topic = joint_states
        self._max_age = max_age
        self._readings: dict[str, _Reading] = {}
        self._last_targets: dict[str, float] = {}
        self._cameras: dict[int, RosCamera] = {}

        self._node = RosNode("sim2real_driver")
        try:
            self._node.subscribe(joint_states, ["sensor_msgs/msg/JointState"], self._store_readings)
            self._wait_for_readings()
            self._arm = CommandTopic(self._node, command, _as_list(joints), horizon)
            self._topics = [self._arm]
            if gripper_command:
                self._topics.append(CommandTopic(self._node, gripper_command, _as_list(gripper_joints), horizon))
        except BaseException:
            self._node.close()
            raise

    def _store_readings(self, message: Any) -> None:
        now = time.monotonic()
        # Some nodes publish only velocities or efforts. The dictionary is replaced whole, as another thread reads it.
        readings = {name: _Reading(now, value) for name, value in zip(message.name, message.position, strict=False)}
        self._readings = self._readings | readings

    def _wait_for_readings(self) -> None:
        deadline = time.monotonic() + _CONNECTION_TIMEOUT
        while not self._readings:
            self._node.check()
            require(
                time.monotonic() < deadline,
                f"No joint position came on {self._joint_topic} in {_CONNECTION_TIMEOUT:g} s. Start the robot's "
                "driver, or give --option joint_states=TOPIC.",
            )
            time.sleep(_POLLING_PERIOD)
        time.sleep(self._max_age)  # Any other node has then published its joints too.

    def read(self) -> JointState:
        """An old reading is given as not a number, so that the safety filter holds the arm still."""
        self._node.check()
        readings = self._readings
        now = time.monotonic()
        silence = now - max(reading.time for reading in readings.values())
        require(
            silence < _SILENCE_FACTOR * self._max_age,
            f"{self._joint_topic} has been silent for {silence:.1f} s. Check the robot's driver.",
        )
        return JointState(
            {name: position if now - then <= self._max_age else math.nan for name, (then, position) in readings.items()}
        )

    def write(self, targets: Mapping[str, float]) -> None:
        listed = [name for topic in self._topics for name in topic.joints]
        unlisted = [name for name in targets if name not in listed]
        require(
            not (self._arm.joints and unlisted),
            f"The policy drives {', '.join(unlisted)}, which neither joints nor gripper_joints lists. Add that.",
        )
        for name in listed:
            require(name in self._readings, f"{self._joint_topic} has no joint {name}. Check the options' names.")
            self._last_targets.setdefault(name, self._readings[name].position)
        self._last_targets.update(targets)
        require(all(map(math.isfinite, self._last_targets.values())), f"A position on {self._joint_topic} is NaN.")

        for topic in self._topics:
            topic.require_ready()
        for topic in self._topics:
            topic.send({name: self._last_targets[name] for name in topic.joints or unlisted})

    def frame(self) -> CameraFrame | None:
        return self._frame(0)

    def more_frames(self) -> list[CameraFrame | None]:
        return [self._frame(index) for index in range(1, len(self._image_topics))]

    def _frame(self, index: int) -> CameraFrame | None:
        """A camera is subscribed to when it is first asked for, since a webcam may take its place."""
        if index not in self._cameras:
            depth_topic = self._depth_topics[index] if self._depth_topics else None
            self._cameras[index] = RosCamera(self._node, self._image_topics[index], depth_topic)
        newest = self._cameras[index].newest()
        return newest.frame if newest else None

    def close(self) -> None:
        for topic in self._topics:
            topic.flush()
        self._node.close()


def _as_list(names: Names) -> list[str]:
    """A shell takes the quotes out of ["a", "b"], so brackets are allowed around a text."""
    if isinstance(names, str):
        names = names.strip("[]").split(",")
    return [name.strip() for name in names if name.strip()]
