"""ROS 1 bags, ROS 2 bags and MCAP files. `FILE#TOPIC` picks one of several cameras.

Messages are decoded by the standard definitions. Those in the file are never compiled.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import UserError, require

_SUFFIXES = (".bag", ".mcap", ".db3")
_IMAGES, _INFO = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"), "sensor_msgs/msg/CameraInfo"
_ENCODINGS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    **{f"bayer_{it.lower()}8": (1, getattr(cv2, f"COLOR_Bayer{it}2RGB")) for it in ("RGGB", "BGGR", "GRBG", "GBRG")},
}


def split_topic(source: Path) -> tuple[Path, str]:
    name, _, topic = str(source).rpartition("#")
    return (Path(name), topic) if name and not source.exists() else (source, "")


def is_bag(source: Path) -> bool:
    path = split_topic(source)[0]
    if path.is_dir():
        return (path / "metadata.yaml").is_file() and any(it.suffix in _SUFFIXES for it in path.iterdir())
    return path.suffix.lower() in _SUFFIXES and path.is_file()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Callable[[bytes, str], Any]]]:
    try:
        from rosbags import rosbag1, rosbag2
        from rosbags.typesys import Stores, get_typestore
    except ImportError as error:
        raise UserError(f"{path} is a ROS bag, which needs an extra. Install it with `pip install rosbags`.") from error
    first = path.suffix.lower() == ".bag"
    types = get_typestore(Stores.ROS1_NOETIC if first else Stores.ROS2_HUMBLE)
    try:
        with (rosbag1 if first else rosbag2).Reader(path) as reader:
            yield reader, types.deserialize_ros1 if first else types.deserialize_cdr
    except UserError:
        raise
    except Exception as error:  # Each storage format and each decompressor has errors of its own.
        raise UserError(f"{path} cannot be read ({error}). If its recording was cut short, reindex it.") from error


def _image_topic(reader: Any, path: Path, wanted: str) -> str:
    topics = sorted({it.topic for it in reader.connections if it.msgtype in _IMAGES})
    colour = [
        it for it in topics if "depth" not in it.lower() and it.removesuffix("/compressed") not in set(topics) - {it}
    ]
    chosen = [it for it in topics if it.strip("/") == wanted.strip("/")] if wanted else colour
    require(topics, f"{path} has no image topic. Record sensor_msgs' Image or CompressedImage.")
    require(len(chosen) == 1, f"{path} has the image topics {', '.join(topics)}. Name one, as in '{path}#{topics[0]}'.")
    return chosen[0]


def _rgb(message: Any, where: str) -> np.ndarray:
    if not hasattr(message, "encoding"):
        stored = cv2.imdecode(message.data, cv2.IMREAD_COLOR) if len(message.data) else None
        require(stored is not None, f"{where} is compressed as {message.format}. Record JPEG, PNG or raw images.")
        return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB)
    require(
        message.encoding.lower() in _ENCODINGS,
        f"{where} is encoded as {message.encoding}, which does not say its colours. Use {', '.join(_ENCODINGS)}.",
    )
    channels, code = _ENCODINGS[message.encoding.lower()]
    rows = message.data.reshape(message.height, message.step)[:, : message.width * channels]
    pixels = np.array(rows).reshape(message.height, message.width, channels)
    return pixels if code is None else cv2.cvtColor(pixels, code)


def count_bag(source: Path) -> tuple[int, float]:
    """The frames, and how many there are in a second."""
    path, wanted = split_topic(source)
    with _opened(path) as (reader, _):
        topic = _image_topic(reader, path, wanted)
        count = sum(it.msgcount for it in reader.connections if it.topic == topic)
        return count, count / max(reader.duration / 1e9, 1e-3)


def read_bag(source: Path) -> Iterator[np.ndarray]:
    """(H, W, 3) uint8 RGB."""
    path, wanted = split_topic(source)
    with _opened(path) as (reader, decode):
        topic = _image_topic(reader, path, wanted)
        for connection, _, content in reader.messages([it for it in reader.connections if it.topic == topic]):
            yield _rgb(decode(content, connection.msgtype), f"{path}: {topic}")


def bag_camera(source: Path) -> dict[str, Any] | None:
    """The fields of the CameraInfo that goes with the images, if there is one."""
    path, wanted = split_topic(source)
    with _opened(path) as (reader, decode):
        topic = _image_topic(reader, path, wanted).removesuffix("/compressed")
        beside = [
            it
            for it in reader.connections
            if it.msgtype == _INFO and it.topic.startswith(topic.rpartition("/")[0] + "/")
        ]
        nearest = [min(beside, key=lambda it: it.topic.count("/"))] if beside else []
        for _, _, content in reader.messages(nearest) if nearest else []:
            fields = {key.lower(): it for key, it in vars(decode(content, _INFO)).items()}
            if "rect" in topic.rpartition("/")[2]:  # Such images are undistorted, to the projection's own matrix.
                fields |= {"k": fields["p"].reshape(3, 4)[:, :3], "d": np.zeros(5), "distortion_model": ""}
            kept = ("width", "height", "k", "d", "distortion_model", "binning_x")
            return {key: np.asarray(fields[key]).tolist() for key in kept}
    return None
