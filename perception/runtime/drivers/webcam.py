"""A camera that OpenCV can open."""

import threading
import time

import cv2
import numpy as np

from perception.errors import require
from perception.formats.cameras import open_capture
from perception.runtime.frames import CameraFrame


class Webcam:
    """A thread drains it, since frames that wait in OpenCV's queue would pass for new ones.

    Anything but a camera's number or device is played at its own frame rate.
    """

    def __init__(self, source: str, size: tuple[int, int] | None = None) -> None:
        """`size` is the width and height to ask the camera for."""
        live = source.isdecimal() or source.startswith("/dev/") or "://" in source
        self._capture = open_capture(int(source) if source.isdecimal() else source, size)
        delivered, pixels = self._capture.read()
        require(delivered, f"The camera {source} gives no frames. Check that another program can show it.")
        self._newest, self._closing = CameraFrame(pixels, "bgr"), threading.Event()
        self._pause = 0.0 if live else 1 / max(self._capture.get(cv2.CAP_PROP_FPS), 1)
        self._thread = threading.Thread(target=self._drain, daemon=True)
        self._thread.start()

    def _drain(self) -> None:
        while not self._closing.wait(self._pause):
            delivered, pixels = self._capture.read()
            if not delivered:
                time.sleep(0.05)
            elif self._pause or not np.array_equal(pixels, self._newest.pixels):  # A frozen camera repeats itself.
                self._newest = CameraFrame(pixels, "bgr")
        self._capture.release()

    def frame(self) -> CameraFrame:
        return self._newest

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=2)
