"""Feeds camera frames to a policy runner, and saves some of them as photos for domain adaptation."""

import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from perception.deploy.runners import Runner, show_frame
from perception.deploy.session import Session
from perception.formats.bop import write_depth
from perception.formats.cameras import write_camera
from perception.formats.images import write_image
from perception.geometry.camera import valid_depth
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate

_SECONDS_BETWEEN_PHOTOS = 0.5
_POLLING_PERIOD = 0.002  # Seconds.
_JOIN_TIMEOUT = 10  # Seconds.


@dataclass
class CameraFeed:
    """What one camera has delivered so far."""

    photo_folder: Path
    frame: CameraFrame | None = None
    """The last one."""
    estimate: Estimate | None = None
    """The pose that was tracked in it. A pixel policy has none."""
    num_frames: int = 0
    num_tracked_frames: int = 0
    num_photos: int = 0
    last_photo_time: float = -math.inf


class FrameFeeder:
    """While it is entered, this passes each new frame to `runner.see`.

    Real cameras are polled by a thread, so that a slow frame never delays a command. In a simulation, time stands
    still between control steps, so `update` processes the frames itself.
    """

    def __init__(self, session: Session, runner: Runner, out: Path, photo_prefix: str) -> None:
        self.feeds = [CameraFeed(out / numbered("photos", index)) for index in range(len(runner.calibrations))]
        self._session = session
        self._runner = runner
        self._photo_prefix = photo_prefix
        self._stopping = threading.Event()
        self._thread_error: Exception | None = None
        self._thread = threading.Thread(target=self._poll_cameras, daemon=True)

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
        """Call this at each control step. It raises any error that ended the cameras' thread."""
        if self._thread_error:
            raise self._thread_error
        if self._session.driver.simulated:
            self._process_new_frames()

    def _poll_cameras(self) -> None:
        try:
            while not self._stopping.wait(_POLLING_PERIOD):
                self._process_new_frames()
        except Exception as error:
            self._thread_error = error

    def _process_new_frames(self) -> None:
        for index, feed in enumerate(self.feeds):
            frame = self._session.latest_frame(index)
            if frame is None or (feed.frame is not None and frame.time <= feed.frame.time):
                continue
            is_tracked, feed.estimate = show_frame(self._runner, frame, index)
            feed.frame = frame
            feed.num_frames += 1
            feed.num_tracked_frames += is_tracked
            if frame.time - feed.last_photo_time >= _SECONDS_BETWEEN_PHOTOS:
                self._save_photo(index, frame)

    def _save_photo(self, camera_index: int, frame: CameraFrame) -> None:
        feed = self.feeds[camera_index]
        if feed.num_photos == 0:
            camera = frame.scaled_intrinsics(self._runner.calibrations[camera_index].camera)
            write_camera(feed.photo_folder / "camera.json", camera)
        name = f"{self._photo_prefix}_{feed.num_photos:05d}"
        write_image(feed.photo_folder / f"{name}.jpg", frame.rgb)
        if frame.depth is not None:
            write_depth(feed.photo_folder / "depth" / f"{name}.png", valid_depth(frame.depth))
        feed.num_photos += 1
        feed.last_photo_time = frame.time


def numbered(name: str, camera_index: int) -> str:
    """The name of a camera's file or folder: `photos` for the first camera, and `photos_1` for the next."""
    return f"{name}_{camera_index}" if camera_index else name
