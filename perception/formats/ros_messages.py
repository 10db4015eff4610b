"""Decodes ROS's Image, CompressedImage and CameraInfo, whether they come from rclpy or from a bag.

Each function's `name` starts its error messages.
"""

import re
import struct
from typing import Any, TypedDict

import cv2
import numpy as np

from perception.errors import require
from perception.formats.colour_order import COLOUR_ORDERS, ColourOrder, to_eight_bits
from perception.geometry.camera import Camera

_BAYER_CONVERSIONS = {
    "rggb": cv2.COLOR_BayerRGGB2RGB,
    "bggr": cv2.COLOR_BayerBGGR2RGB,
    "grbg": cv2.COLOR_BayerGRBG2RGB,
    "gbrg": cv2.COLOR_BayerGBRG2RGB,
}
_ORDERS_OF_ANY_DEPTH = {
    "rgb": COLOUR_ORDERS["rgb"],
    "bgr": COLOUR_ORDERS["bgr"],
    "rgba": COLOUR_ORDERS["rgba"],
    "bgra": COLOUR_ORDERS["bgra"],
    "mono": COLOUR_ORDERS["grey"],
    **{f"bayer_{pattern}": ColourOrder(1, conversion) for pattern, conversion in _BAYER_CONVERSIONS.items()},
}
_8_BIT_ENCODINGS = {
    **{f"{name}8": order for name, order in _ORDERS_OF_ANY_DEPTH.items()},
    "8uc1": COLOUR_ORDERS["grey"],
    "uyvy": ColourOrder(2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": ColourOrder(2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": ColourOrder(2, cv2.COLOR_YUV2RGB_YUY2),
    "yuv422_yuy2": ColourOrder(2, cv2.COLOR_YUV2RGB_YUY2),
}
_16_BIT_ENCODINGS = {f"{name}16": order for name, order in _ORDERS_OF_ANY_DEPTH.items()}
_DEPTH_TYPES = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4"}
_METRES_PER_COUNT = 0.001  # REP 118.
_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")  # A format, and the two parameters of the inverse depth.
_TRANSPORT_SUFFIX = re.compile("/compressed(Depth)?$")
_RECTIFIED = re.compile("(?<![a-z])rect")


class CameraInfo(TypedDict):
    """The intrinsics of the images as they are published, under the names of a CameraInfo's fields."""

    width: int
    height: int
    k: list[float]
    """The 3 x 3 camera matrix, row by row."""
    d: list[float]
    """The distortion coefficients."""
    distortion_model: str


def camera_namespace(image_topic: str) -> str:
    """The namespace in which image_transport puts the `camera_info` of an image topic."""
    return _TRANSPORT_SUFFIX.sub("", image_topic).rpartition("/")[0]


def is_rectified(image_topic: str) -> bool:
    """Whether a topic is named as image_proc names undistorted images, such as image_rect_color."""
    return bool(_RECTIFIED.search(image_topic.removeprefix(camera_namespace(image_topic))))


def stamp_ns(message: Any) -> int:
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def decode_image(message: Any, name: str) -> np.ndarray:
    """Converts an Image or a CompressedImage to (H, W, 3) uint8 RGB."""
    if _is_compressed(message):
        bgr = _decompress(np.frombuffer(message.data, np.uint8), cv2.IMREAD_COLOR)
        require(bgr is not None, f"{name} is compressed as {message.format}, or damaged. Use JPEG, PNG or raw images.")
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)

    encoding = message.encoding.lower()
    if encoding in _16_BIT_ENCODINGS:
        order = _16_BIT_ENCODINGS[encoding]
        pixels = to_eight_bits(_raw_pixels(message, "u2", order.channels, name))
    else:
        require(
            encoding in _8_BIT_ENCODINGS,
            f"{name} is encoded as {message.encoding}, which does not say its colours, or is not supported. "
            f"Use {', '.join(_8_BIT_ENCODINGS)}.",
        )
        order = _8_BIT_ENCODINGS[encoding]
        pixels = _raw_pixels(message, "u1", order.channels, name)
    return pixels if order.to_rgb is None else cv2.cvtColor(pixels, order.to_rgb)


def decode_depth(message: Any, name: str) -> np.ndarray:
    """Converts an Image or a compressedDepth image to (H, W) float32 metres. Holes are 0, infinite or NaN."""
    if _is_compressed(message):
        return _decompress_depth(message, name)
    encoding = message.encoding.lower()
    require(
        encoding in _DEPTH_TYPES,
        f"{name} is encoded as {message.encoding}, which is not depth. Use 16UC1 in millimetres, or 32FC1 in metres.",
    )
    values = _raw_pixels(message, _DEPTH_TYPES[encoding], 1, name)[..., 0]
    return values if values.dtype.kind == "f" else _metres(values)


def camera_info(message: Any, rectified: bool) -> CameraInfo:
    """Applies a CameraInfo's region of interest and binning, since its matrices are those of the whole sensor."""
    fields = {key: getattr(message, key if hasattr(message, key) else key.upper()) for key in "kdp"}  # ROS 1 has K.
    if rectified:  # Such images have been undistorted, to the camera matrix within the projection matrix.
        matrix = np.reshape(fields["p"], (3, 4))[:, :3]
        coefficients = []
        model = ""
    else:
        matrix = fields["k"]
        coefficients = list(fields["d"])
        model = message.distortion_model

    camera = Camera.from_matrix(matrix, message.width, message.height)
    roi = message.roi
    if roi.width and roi.height:
        camera = camera.window(roi.x_offset, roi.y_offset, roi.width, roi.height)
    binning_x = max(message.binning_x, 1)
    binning_y = max(message.binning_y, 1)
    width = camera.width // binning_x
    height = camera.height // binning_y
    if width and height:  # A camera that was never calibrated may leave them at 0.
        camera = camera.window(0, 0, width * binning_x, height * binning_y).resized(width, height)
    return CameraInfo(
        width=width, height=height, k=camera.matrix.ravel().tolist(), d=coefficients, distortion_model=model
    )


def _is_compressed(message: Any) -> bool:
    return not hasattr(message, "encoding")


def _raw_pixels(message: Any, element: str, channels: int, name: str) -> np.ndarray:
    """An Image's (H, W, channels) values, without the padding of its rows, and in this machine's byte order."""
    stored_type = np.dtype(f"{'>' if message.is_bigendian else '<'}{element}")
    content = np.frombuffer(message.data, np.uint8)
    row_bytes = message.width * channels * stored_type.itemsize
    require(
        0 < row_bytes <= message.step and 0 < message.height * message.step <= len(content),
        f"{name} has {len(content)} bytes in rows of {message.step}, which is no {message.width}x{message.height} "
        f"{message.encoding} image. Check the node that publishes it.",
    )
    padded_rows = content[: message.height * message.step].reshape(message.height, message.step)
    rows = np.ascontiguousarray(padded_rows[:, :row_bytes])
    return rows.view(stored_type).astype(element).reshape(message.height, message.width, channels)


def _decompress(content: np.ndarray, flags: int) -> Any:
    """Returns None if OpenCV cannot read it. Intrinsics are for the stored pixels, so an EXIF rotation is ignored."""
    return cv2.imdecode(content, flags | cv2.IMREAD_IGNORE_ORIENTATION) if len(content) else None


def _decompress_depth(message: Any, name: str) -> np.ndarray:
    content = np.frombuffer(message.data, np.uint8)
    counts = _decompress(content[_COMPRESSED_DEPTH_HEADER.size :], cv2.IMREAD_ANYDEPTH)
    require(
        counts is not None and counts.dtype == np.uint16,
        f"{name} is compressed as {message.format}, or damaged. Use raw depth, or compressedDepth as PNG.",
    )
    if not message.format.lower().startswith("32fc1"):
        return _metres(counts)
    _, numerator, offset = _COMPRESSED_DEPTH_HEADER.unpack_from(message.data)
    return np.divide(numerator, counts - offset, out=np.zeros(counts.shape), where=counts > 0).astype(np.float32)


def _metres(counts: np.ndarray) -> np.ndarray:
    return (counts * _METRES_PER_COUNT).astype(np.float32)
