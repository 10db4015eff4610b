"""A camera on ROS topics: its newest image, with the depth image of the same moment."""

import time
from collections import deque
from typing import Any, NamedTuple

from perception.console import say
from perception.errors import require
from perception.formats.ros_messages import decode_depth, decode_image, stamp_ns
from perception.geometry.camera import valid_depth
from perception.runtime.frames import CameraFrame
from perception.runtime.ros.node import RosNode

_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_KEPT_MESSAGES = 10
_MAX_STAMP_GAP_NS = 20_000_000  # Between an image and its depth. It is over half a frame at 30 Hz.


class _Arrival(NamedTuple):
    time: float
    message: Any


class StampedFrame(NamedTuple):
    frame: CameraFrame
    """Its time is when it arrived, by `time.monotonic`."""
    header: Any
    """The image's, with its stamp and its frame_id."""


class RosCamera:
    """Messages are decoded only when they are asked for, so those that come too fast cost nothing."""

    def __init__(self, node: RosNode, image_topic: str, depth_topic: str | None = None) -> None:
        self._node = node
        self._image_topic = image_topic
        self._depth_topic = depth_topic
        self._images: deque[_Arrival] = deque(maxlen=_KEPT_MESSAGES)
        self._depths: deque[Any] = deque(maxlen=_KEPT_MESSAGES)
        self._newest: StampedFrame | None = None
        self._has_warned = False
        # rclpy inspects a callback's signature, which a built-in method lacks.
        node.subscribe(image_topic, _IMAGE_TYPES, lambda image: self._images.append(_Arrival(time.monotonic(), image)))
        if depth_topic:
            node.subscribe(depth_topic, _IMAGE_TYPES, lambda depth: self._depths.append(depth))

    def newest(self) -> StampedFrame | None:
        """It is the same object until another frame is complete."""
        self._node.check()
        images = self._images.copy()  # The node's thread appends to both.
        depths = self._depths.copy()
        for arrival in reversed(images):
            if self._newest and arrival.time <= self._newest.frame.time:
                break
            depth = _nearest_in_time(arrival.message, depths)
            if depth is not None or not self._depth_topic:
                self._newest = self._decode(arrival, depth)
                break
        if self._newest is None and min(len(images), len(depths)) == _KEPT_MESSAGES and not self._has_warned:
            self._has_warned = True
            say(f"No stamp of {self._depth_topic} is within 20 ms of one of {self._image_topic}. Synchronize them.")
        return self._newest

    def _decode(self, arrival: _Arrival, depth_message: Any) -> StampedFrame:
        rgb = decode_image(arrival.message, self._image_topic)
        depth = None
        if depth_message is not None:
            depth = valid_depth(decode_depth(depth_message, str(self._depth_topic)))
            require(
                depth.shape == rgb.shape[:2] and depth_message.header.frame_id == arrival.message.header.frame_id,
                f"{self._depth_topic} has another size or frame_id than {self._image_topic}. Give depth that is "
                "aligned to the colour image, such as aligned_depth_to_color.",
            )
        return StampedFrame(CameraFrame(rgb, "rgb", arrival.time, depth=depth), arrival.message.header)


def _nearest_in_time(image: Any, depths: deque[Any]) -> Any:
    """The depth message that was taken with the image, or None."""

    def gap(depth: Any) -> int:
        return abs(stamp_ns(depth) - stamp_ns(image))

    return min((depth for depth in depths if gap(depth) <= _MAX_STAMP_GAP_NS), key=gap, default=None)
