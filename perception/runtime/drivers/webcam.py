"""A camera or a video that OpenCV can open."""

import threading
import time

import cv2
import numpy as np

from perception.errors import require
from perception.formats.cameras import open_capture
from perception.runtime.frames import CameraFrame

_RETRY_SECONDS = 0.05  # After a read that gave no frame.
_CLOSE_TIMEOUT_SECONDS = 2


class Webcam:
    """Keeps the newest frame. A thread reads all the time, since frames queued in OpenCV would pass for new ones.

    `source` is a camera's number, its device or a stream's URL. Anything else is a recording, and is played at its own
    frame rate. `size` is the width and height to ask the camera for.
    """

    def __init__(self, source: str, size: tuple[int, int] | None = None) -> None:
        self._is_live = source.isdecimal() or source.startswith("/dev/") or "://" in source
        self._capture = open_capture(int(source) if source.isdecimal() else source, size)
        delivered, pixels = self._capture.read()
        require(delivered, f"The camera {source} gives no frames. Check that another program can show it.")
        self._newest = CameraFrame(pixels, "bgr")
        self._seconds_between_reads = 0.0 if self._is_live else 1 / max(self._capture.get(cv2.CAP_PROP_FPS), 1)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._read_until_closed, daemon=True)
        self._thread.start()

    def _read_until_closed(self) -> None:
        while not self._closing.wait(self._seconds_between_reads):
            delivered, pixels = self._capture.read()
            if not delivered:
                time.sleep(_RETRY_SECONDS)
                continue
            # A frozen camera repeats its last image, which must not get a new timestamp.
            is_frozen = self._is_live and np.array_equal(pixels, self._newest.pixels)
            if not is_frozen:
                self._newest = CameraFrame(pixels, "bgr")
        self._capture.release()

    def frame(self) -> CameraFrame:
        """Returns the newest frame without waiting, so successive calls may return the same one."""
        return self._newest

    def close(self) -> None:
        self._closing.set()
        self._thread.join(timeout=_CLOSE_TIMEOUT_SECONDS)
