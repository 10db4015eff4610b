"""Sends joint targets to a ROS controller, in the type of message that it subscribes to."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from perception.errors import require
from perception.runtime.ros.node import RosNode, message_class

_TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
_JOINT_STATE = "sensor_msgs/msg/JointState"
_ARRAY = "std_msgs/msg/Float64MultiArray"
_TYPES = (_TRAJECTORY, _JOINT_STATE, _ARRAY)
_DISCOVERY_TIMEOUT = 2.0  # Seconds.
_POLLING_PERIOD = 0.02  # Seconds.
_DELIVERY_TIMEOUT = 1.0  # Seconds.


class CommandTopic:
    """One controller's topic.

    Args:
        node: The driver's.
        topic: The topic's name.
        joints: The controller's joints, in its order. Without them, it gets whichever joints are commanded.
        horizon: The seconds in which a trajectory's one point is to be reached.
    """

    def __init__(self, node: RosNode, topic: str, joints: Sequence[str], horizon: float) -> None:
        self._node = node
        self._topic = node.resolve(topic)
        self.joints = list(joints)
        self._horizon = horizon
        self._type_name = ""
        self._publisher: Any = None
        # Discovery takes a while, so it is not left until the first command. Advertising a topic sends nothing.
        deadline = time.monotonic() + _DISCOVERY_TIMEOUT
        while not self._has_subscriber() and time.monotonic() < deadline:
            time.sleep(_POLLING_PERIOD)

    def _has_subscriber(self) -> bool:
        if self._publisher is None:
            subscribers = self._node.node.get_subscriptions_info_by_topic(self._topic)
            self._type_name = next((info.topic_type for info in subscribers if info.topic_type in _TYPES), "")
            if not self._type_name:
                return False
            # Only the newest command is of any use.
            self._publisher = self._node.node.create_publisher(message_class(self._type_name), self._topic, 1)
        return self._publisher.get_subscription_count() > 0

    def require_ready(self) -> None:
        if not self._has_subscriber():
            topics = self._node.describe_topics(_TYPES)
            require(False, f"No controller subscribes to {self._topic}. Give its topic as an --option. {topics}")
        require(
            self.joints or self._type_name != _ARRAY,
            f"Messages on {self._topic} do not name their joints. List the controller's, in its order, as an --option.",
        )

    def send(self, targets: Mapping[str, float]) -> None:
        """`targets` must be in the order of `joints`."""
        message = self._publisher.msg_type()
        positions = [float(position) for position in targets.values()]
        if self._type_name == _ARRAY:
            message.data = positions
        elif self._type_name == _JOINT_STATE:
            message.header.stamp = self._node.node.get_clock().now().to_msg()
            message.name = list(targets)
            message.position = positions
        else:  # A trajectory with no stamp starts at once, whichever clock the controller has.
            point = message_class("trajectory_msgs/msg/JointTrajectoryPoint")(positions=positions)
            point.time_from_start.nanosec = round(self._horizon * 1e9)
            message.joint_names = list(targets)
            message.points = [point]
        self._publisher.publish(message)

    def flush(self) -> None:
        """Waits until the last command, which is the one to hold still, has been received."""
        from rclpy.duration import Duration

        if self._publisher is not None:
            self._publisher.wait_for_all_acked(Duration(seconds=_DELIVERY_TIMEOUT))
