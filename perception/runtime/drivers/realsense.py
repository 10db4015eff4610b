"""A live RealSense camera, with its depth aligned to its colour image."""

import threading
from contextlib import suppress
from typing import Any

import numpy as np

from perception.errors import UserError, require
from perception.formats.cameras import check_plausible
from perception.geometry.camera import Camera
from perception.runtime.frames import CameraFrame

_SOURCE_NAME = "realsense"
_DEFAULT_SIZE = (640, 480)
_ANY_FRAME_RATE = 0
_TIMEOUT_MS = 5000


def is_realsense(source: str) -> bool:
    """Whether a source is `realsense`, or `realsense:SERIAL`."""
    return source.partition(":")[0].lower() == _SOURCE_NAME


class RealSenseStream:
    """Reads frames one by one. `size` is the colour image's width and height."""

    def __init__(self, source: str, size: tuple[int, int] | None = None) -> None:
        try:
            import pyrealsense2 as rs
        except ImportError as error:
            raise UserError(
                f"pyrealsense2 cannot be loaded ({error}). Install sim2real-perception[realsense], and libusb."
            ) from error

        width, height = size or _DEFAULT_SIZE
        config = rs.config()
        _, _, serial = source.partition(":")
        if serial:
            config.enable_device(serial)
        config.enable_stream(rs.stream.color, width, height, rs.format.rgb8, _ANY_FRAME_RATE)
        config.enable_stream(rs.stream.depth, rs.format.z16, _ANY_FRAME_RATE)
        self._source = source
        self._align = rs.align(rs.stream.color)
        self._pipeline = rs.pipeline()
        try:
            profile = self._pipeline.start(config)
        except RuntimeError as error:
            raise UserError(
                f"{source} gives no {width}x{height} colour with depth ({error}). "
                "Check it with rs-enumerate-devices, and close other programs that use it."
            ) from error
        self._intrinsics: Any = profile.get_stream(rs.stream.color).as_video_stream_profile().get_intrinsics()

    def factory_camera(self) -> Camera:
        """The colour camera's intrinsics, as the device stores them."""
        intrinsics = self._intrinsics
        model = intrinsics.model.name
        # librealsense projects through each of its Brown-Conrady models with OpenCV's five coefficients.
        require(
            "brown_conrady" in model or not any(intrinsics.coeffs),
            f"{self._source} has the lens model {model}. Calibrate it with `sim2real rig camera`, and give --camera.",
        )
        camera = Camera(
            width=intrinsics.width,
            height=intrinsics.height,
            fx=intrinsics.fx,
            fy=intrinsics.fy,
            cx=intrinsics.ppx,
            cy=intrinsics.ppy,
            distortion=tuple(intrinsics.coeffs),
        )
        check_plausible(camera, self._source)
        return camera

    def read(self) -> CameraFrame:
        """Waits for the next frame."""
        try:
            frames = self._align.process(self._pipeline.wait_for_frames(_TIMEOUT_MS))
        except RuntimeError as error:
            raise UserError(f"{self._source} gives no frames ({error}). Check its cable.") from error
        depth_frame = frames.get_depth_frame()
        depth = np.asarray(depth_frame.get_data()) * np.float32(depth_frame.get_units())
        rgb = np.array(frames.get_color_frame().get_data())  # A copy, since the driver has few buffers.
        return CameraFrame(rgb, "rgb", depth=depth)

    def close(self) -> None:
        self._pipeline.stop()


class RealSenseCamera:
    """Keeps a stream's newest frame, as `Webcam` does."""

    def __init__(self, source: str, size: tuple[int, int] | None = None) -> None:
        self._stream = RealSenseStream(source, size)
        try:
            self._newest = self._stream.read()
        except UserError:
            self._stream.close()
            raise
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._read_until_closed, daemon=True)
        self._thread.start()

    def _read_until_closed(self) -> None:
        while not self._closing.is_set():
            with suppress(UserError):  # The last frame goes stale, and that holds the arm.
                self._newest = self._stream.read()
        self._stream.close()

    def frame(self) -> CameraFrame:
        return self._newest

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=_TIMEOUT_MS / 1000)
