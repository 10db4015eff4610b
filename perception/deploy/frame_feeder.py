"""Feeds camera frames to a policy runner, and saves some of them as photos for domain adaptation."""

import math
import threading
from pathlib import Path
from typing import NamedTuple, Self

from perception.deploy.session import Session
from perception.formats.cameras import write_camera
from perception.formats.images import write_image
from perception.runtime.control.policy_runner import PolicyRunner
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.tracker import Track

_SECONDS_BETWEEN_PHOTOS = 0.5
_POLLING_PERIOD = 0.002  # Seconds.
_JOIN_TIMEOUT = 10  # Seconds.


class TrackedFrame(NamedTuple):
    frame: CameraFrame
    track: Track


class FrameFeeder:
    """While it is entered, this passes each new frame to `runner.see`.

    A real camera is polled by a thread, so that a slow frame never delays a command. In a simulation, time stands
    still between control steps, so `update` processes the frames itself.
    """

    def __init__(self, session: Session, runner: PolicyRunner, photo_folder: Path, photo_prefix: str) -> None:
        self.latest: TrackedFrame | None = None
        self.num_frames = 0
        self.num_tracked_frames = 0
        self._session = session
        self._runner = runner
        self._photo_folder = photo_folder
        self._photo_prefix = photo_prefix
        self._num_photos = 0
        self._last_photo_time = -math.inf
        self._stopping = threading.Event()
        self._thread_error: Exception | None = None
        self._thread = threading.Thread(target=self._poll_camera, daemon=True)

    def __enter__(self) -> Self:
        if not self._session.driver.simulated:
            self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stopping.set()
        if error_type is not None:  # The arm must not wait for the thread to finish a frame.
            self._session.stop()
        if self._thread.is_alive():
            self._thread.join(timeout=_JOIN_TIMEOUT)

    def update(self) -> None:
        """Call this at each control step. It raises any error that ended the camera's thread."""
        if self._thread_error:
            raise self._thread_error
        if self._session.driver.simulated:
            self._process_new_frame()

    def _poll_camera(self) -> None:
        try:
            while not self._stopping.wait(_POLLING_PERIOD):
                self._process_new_frame()
        except Exception as error:
            self._thread_error = error

    def _process_new_frame(self) -> None:
        frame = self._session.latest_frame()
        if frame is None:
            return
        if self.latest is not None and frame.time <= self.latest.frame.time:
            return
        track = self._runner.see(frame)
        self.latest = TrackedFrame(frame, track)
        self.num_frames += 1
        if track.estimate:
            self.num_tracked_frames += 1
        if frame.time - self._last_photo_time >= _SECONDS_BETWEEN_PHOTOS:
            self._save_photo(frame)

    def _save_photo(self, frame: CameraFrame) -> None:
        if self._num_photos == 0:
            write_camera(self._photo_folder / "camera.json", frame.scaled_intrinsics(self._runner.calibration.camera))
        write_image(self._photo_folder / f"{self._photo_prefix}_{self._num_photos:05d}.jpg", frame.rgb)
        self._num_photos += 1
        self._last_photo_time = frame.time
