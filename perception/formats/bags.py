"""Images and intrinsics from ROS 1 bags, ROS 2 bags and MCAP files. `FILE#TOPIC` picks one of several cameras.

Messages are decoded by the standard definitions. The definitions in the file are never compiled, since that runs code.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.ros_messages import (
    CameraInfo,
    camera_info,
    camera_namespace,
    decode_image,
    is_rectified,
    stamp_ns,
)

if TYPE_CHECKING:
    from rosbags import rosbag1, rosbag2
    from rosbags.interfaces import Connection

_SUFFIXES = (".bag", ".mcap", ".db3")
_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
_VIEWER_IMAGE_TOPIC = re.compile(r"(/device_\d+/sensor_\d+/\w+)/image/data")
_DEPTH_UNITS_BYTES = 4
_MIN_DURATION = 1e-3  # Seconds. A bag of one message has no duration to divide by.


class RecordingLength(NamedTuple):
    frames: int
    hz: float


class TimedImage(NamedTuple):
    rgb: np.ndarray
    """(H, W, 3) uint8."""
    time_ns: int


@dataclass(frozen=True)
class _OpenBag:
    reader: "rosbag1.Reader | rosbag2.Reader"
    deserialize: Callable[[bytes, str], Any]
    image_topic: str

    @property
    def image_connections(self) -> "list[Connection]":
        return [connection for connection in self.reader.connections if connection.topic == self.image_topic]

    def messages(self, connections: "Sequence[Connection]") -> Iterator[tuple[int, Any]]:
        """Yields each message, after the time in nanoseconds at which it was recorded."""
        for connection, recorded_ns, content in self.reader.messages(connections):
            is_viewer_image = connection.msgtype == _IMAGE_TYPES[0] and _VIEWER_IMAGE_TOPIC.fullmatch(connection.topic)
            try:
                message = self.deserialize(content, connection.msgtype)
            except Exception:  # The RealSense Viewer's later versions append a field that ROS does not have.
                if not is_viewer_image:
                    raise
                message = self.deserialize(content[:-_DEPTH_UNITS_BYTES], connection.msgtype)
            yield recorded_ns, message


def split_topic(source: Path) -> tuple[Path, str]:
    """Splits `FILE#TOPIC`. The topic is empty if none is named, or if the `#` is part of an existing file's name."""
    name, _, topic = str(source).rpartition("#")
    if name and not source.exists():
        return Path(name), topic
    return source, ""


def is_bag(source: Path) -> bool:
    path, _ = split_topic(source)
    if path.is_dir():
        return (path / "metadata.yaml").is_file() and any(entry.suffix in _SUFFIXES for entry in path.iterdir())
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def bag_length(source: Path) -> RecordingLength:
    with _open_bag(source) as bag:
        frames = sum(connection.msgcount for connection in bag.image_connections)
        seconds = max(bag.reader.duration / 1e9, _MIN_DURATION)
        return RecordingLength(frames, frames / seconds)


def read_bag(source: Path) -> Iterator[TimedImage]:
    """Yields the images with their stamps. One that has none gets the time at which it was recorded."""
    path, _ = split_topic(source)
    with _open_bag(source) as bag:
        for recorded_ns, message in bag.messages(bag.image_connections):
            yield TimedImage(decode_image(message, f"{path}: {bag.image_topic}"), stamp_ns(message) or recorded_ns)


def bag_camera(source: Path) -> CameraInfo | None:
    """Reads the first CameraInfo that goes with the images. Returns None if there is none."""
    with _open_bag(source) as bag:
        viewer_topic = _VIEWER_IMAGE_TOPIC.fullmatch(bag.image_topic)
        namespace = viewer_topic[1] if viewer_topic else camera_namespace(bag.image_topic)
        candidates = [
            connection
            for connection in bag.reader.connections
            if connection.msgtype == _CAMERA_INFO_TYPE and connection.topic.startswith(f"{namespace}/")
        ]
        if not candidates:
            return None
        nearest = min(candidates, key=lambda connection: connection.topic.count("/"))
        for _, message in bag.messages([nearest]):
            return camera_info(message, is_rectified(bag.image_topic))
    return None


@contextmanager
def _open_bag(source: Path) -> Iterator[_OpenBag]:
    """Any error inside the block is reported as damage to the bag."""
    path, named_topic = split_topic(source)
    try:
        from rosbags import rosbag1, rosbag2
        from rosbags.typesys import Stores, get_typestore
    except ImportError as error:
        raise UserError(f"{path} is a ROS bag, which needs an extra. Install it with `pip install rosbags`.") from error

    reader_class: type[rosbag1.Reader | rosbag2.Reader]
    if path.suffix.lower() == ".bag":
        reader_class = rosbag1.Reader
        deserialize = get_typestore(Stores.ROS1_NOETIC).deserialize_ros1
    else:
        reader_class = rosbag2.Reader
        deserialize = get_typestore(Stores.ROS2_HUMBLE).deserialize_cdr
    try:
        with reader_class(path) as reader:
            yield _OpenBag(reader, deserialize, _choose_image_topic(reader.connections, named_topic, path))
    except UserError:
        raise
    except Exception as error:  # Each storage format and each decompressor has errors of its own.
        raise UserError(f"{path} cannot be read ({error}). If its recording was cut short, reindex it.") from error


def _choose_image_topic(connections: "Sequence[Connection]", named_topic: str, path: Path) -> str:
    """The topic that the user named, or else the only one with colour images."""
    topics = sorted({connection.topic for connection in connections if connection.msgtype in _IMAGE_TYPES})
    require(topics, f"{path} has no image topic. Record sensor_msgs' Image or CompressedImage.")
    if named_topic:
        matches = [topic for topic in topics if topic.strip("/") == named_topic.strip("/")]
    else:
        compressed_copies = {f"{topic}/compressed" for topic in topics}
        matches = [topic for topic in topics if "depth" not in topic.lower() and topic not in compressed_copies]
        matches = [topic for topic in matches if "infra" not in topic.lower()] or matches
    require(
        len(matches) == 1,
        f"{path} has the image topics {', '.join(topics)}. Name one, as in '{path}#{topics[0]}'.",
    )
    return matches[0]
