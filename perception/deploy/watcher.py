"""Feeds a pilot with frames, and keeps some of them."""

import threading
from pathlib import Path
from typing import Self

from perception.deploy.session import Session
from perception.formats.cameras import write_camera
from perception.formats.images import write_image
from perception.runtime.control.policy_runner import PolicyRunner
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.tracker import Track

_SECONDS_BETWEEN_PHOTOS = 0.5


class Watcher:
    """A real camera is watched by a thread. In a simulation time stands still, so `catch_up` does the looking."""

    def __init__(self, session: Session, runner: PolicyRunner, photos: Path, prefix: str) -> None:
        self._session, self._runner, self._photos, self._prefix = session, runner, photos, prefix
        self.latest: tuple[CameraFrame, Track] | None = None
        self.frames = self.tracked = self._saved = 0
        self._saved_at, self._done = -float("inf"), threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if not self._session.driver.simulated:
            self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._done.set()
        if kind is not None:  # The arm must not wait for a frame to finish.
            self._session.stop()
        if self._thread.is_alive():
            self._thread.join(timeout=10)

    def catch_up(self) -> None:
        """Raises here whatever went wrong in the thread."""
        if self._error:
            raise self._error
        if self._session.driver.simulated:
            self._look()

    def _watch(self) -> None:
        try:
            while not self._done.wait(0.002):
                self._look()
        except Exception as error:
            self._error = error

    def _look(self) -> None:
        frame = self._session.frame()
        if frame is None or (self.latest and frame.time <= self.latest[0].time):
            return
        track = self._runner.see(frame)
        self.latest, self.frames, self.tracked = (frame, track), self.frames + 1, self.tracked + bool(track.estimate)
        if frame.time - self._saved_at >= _SECONDS_BETWEEN_PHOTOS:
            if not self._saved:
                write_camera(self._photos / "camera.json", frame.lens(self._runner.calibration.camera))
            write_image(self._photos / f"{self._prefix}_{self._saved:05d}.jpg", frame.rgb)
            self._saved, self._saved_at = self._saved + 1, frame.time
