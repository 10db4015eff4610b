"""A ROS 2 node whose callbacks run in a thread, and subscriptions that adapt to whoever publishes a topic."""

import importlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from perception.console import say
from perception.errors import UserError

_DISCOVERY_PERIOD = 0.1  # Seconds.
_PATIENCE = 3.0  # Seconds, after which the user is told that a topic is missing.
_QUEUE_LENGTH = 5


def message_class(type_name: str) -> Any:
    """The class for a name such as sensor_msgs/msg/Image."""
    *package, name = type_name.split("/")
    try:
        return getattr(importlib.import_module(".".join(package)), name)
    except ImportError as error:
        raise UserError(f"The ROS package {package[0]} cannot be loaded ({error}). Install it.") from error


class RosNode:
    """It has a context of its own, and leaves the program's signal handlers alone."""

    def __init__(self, name: str) -> None:
        try:
            import rclpy
            from rclpy.executors import SingleThreadedExecutor
        except ImportError as error:
            raise UserError(
                f"ROS 2 cannot be loaded ({error}). Source its setup.bash, and use the Python that it was built for."
            ) from error
        self._context = rclpy.Context()
        self._context.init(args=[])
        self.node = rclpy.create_node(name, context=self._context)
        self._executor = SingleThreadedExecutor(context=self._context)
        self._executor.add_node(self.node)
        self._closing = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._spin, daemon=True)
        self._thread.start()

    def _spin(self) -> None:
        try:
            while not self._closing.is_set():
                self._executor.spin_once(_DISCOVERY_PERIOD)
        except Exception as error:
            self._error = error

    def check(self) -> None:
        """Raises the error that ended the callbacks' thread, if one did."""
        if self._error:
            raise self._error

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._executor.shutdown()
        self.node.destroy_node()
        self._context.try_shutdown()

    def resolve(self, topic: str) -> str:
        """The topic's full name."""
        from rclpy.validate_topic_name import InvalidTopicNameException, validate_topic_name

        try:
            validate_topic_name(str(topic))
        except InvalidTopicNameException as error:
            raise UserError(f"{topic!r} is not a topic's name. `ros2 topic list` shows them.") from error
        return self.node.resolve_topic_name(topic)

    def describe_topics(self, type_names: Sequence[str]) -> str:
        """A sentence that lists the topics of these types."""
        topics = [name for name, types in self.node.get_topic_names_and_types() if set(types) & set(type_names)]
        if topics:
            return f"Those of its kind are {', '.join(topics)}."
        return "There is none of its kind. Check that its node runs, and ROS_DOMAIN_ID."

    def subscribe(self, topic: str, type_names: Sequence[str], callback: Callable[[Any], None]) -> None:
        """Subscribes once the topic has a publisher, with that one's type, reliability and durability.

        A subscription that asks for more than its publisher offers gets nothing, and one that asks for less loses
        large images.
        """
        from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

        topic = self.resolve(topic)
        warning_time = time.monotonic() + _PATIENCE

        def try_to_subscribe() -> None:
            nonlocal warning_time
            publishers = self.node.get_publishers_info_by_topic(topic)
            if not publishers:
                if time.monotonic() > warning_time:
                    warning_time = float("inf")
                    say(f"Nothing publishes {topic} yet. {self.describe_topics(type_names)}")
                return
            type_name = publishers[0].topic_type
            if type_name not in type_names:
                raise UserError(f"{topic} is a {type_name}, not a {type_names[0]}. {self.describe_topics(type_names)}")
            offers = [publisher.qos_profile for publisher in publishers]
            qos = QoSProfile(depth=_QUEUE_LENGTH)
            if any(offer.reliability != ReliabilityPolicy.RELIABLE for offer in offers):
                qos.reliability = ReliabilityPolicy.BEST_EFFORT
            if all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers):
                qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
            self.node.create_subscription(message_class(type_name), topic, callback, qos)
            timer.cancel()

        timer = self.node.create_timer(_DISCOVERY_PERIOD, try_to_subscribe)
