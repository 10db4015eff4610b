"""Starts a Replicator worker, waits for its answers, and ends it whatever state it is in."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.formats.files import write_json
from perception.render.replicator.worker import CaptureRequest, WorkerSettings

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
LOG_NAME = "isaac.log"
_FIRST_FRAME_TIMEOUT_FACTOR = 10  # The first start on a machine compiles shaders for minutes.
_POLL_SECONDS = 0.002
_CLOSE_TIMEOUT_SECONDS = 30
_MAX_QUOTED_CHARACTERS = 200


class WorkerFailed(Exception):
    """The worker crashed or hung. A new one may do better."""


@dataclass(frozen=True)
class Capture:
    """What Replicator drew of one scene, through the centred camera."""

    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray
    """(H, W) metres along z. Where there is nothing it is 0 or infinite, depending on the release of Isaac Sim."""
    labels: np.ndarray
    """(H, W) uint16: 1 more than the mesh slot of the part that is visible, or 0."""
    layout: str
    """The types and shapes of the annotators' arrays, in words."""
    peak_megabytes: float
    """The worker's peak memory so far."""


class WorkerProcess:
    """One running `worker.py`. Requests are answered in order, and several may be outstanding.

    Args:
        python: Isaac Sim's interpreter.
        folder: Where its settings and its log are written.
        settings: What it opens and draws.
        timeout: The seconds that a frame may take.
    """

    def __init__(self, python: Path, folder: Path, settings: WorkerSettings, timeout: float) -> None:
        self.frame_count = 0
        self._timeout = timeout
        self._log_path = folder / LOG_NAME
        settings_path = folder / "job.json"
        write_json(settings_path, dict(settings))
        with self._log_path.open("ab") as log:
            self._log_offset = log.tell()  # Earlier workers have written to the same log.
            self._process = subprocess.Popen(
                [python, WORKER_SCRIPT, settings_path],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # python.sh is a shell with Isaac Sim as its child, and both must end together.
            )

    @property
    def exit_status(self) -> int | None:
        """None while it is running."""
        return self._process.poll()

    def request(self, scene_path: Path, subframes: int) -> None:
        """Asks for a capture of a USD scene, and returns at once."""
        assert self._process.stdin is not None
        scene_path.with_suffix(".npz").unlink(missing_ok=True)
        request = CaptureRequest(scene=str(scene_path), subframes=subframes)
        with suppress(BrokenPipeError):  # `collect` reports the death.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def collect(self, scene_path: Path) -> Capture:
        """Waits for a requested capture. Raises `WorkerFailed` if the worker dies or takes too long."""
        answer_path = scene_path.with_suffix(".npz")
        timeout = self._timeout
        if self.frame_count == 0:
            timeout *= _FIRST_FRAME_TIMEOUT_FACTOR
        deadline = time.monotonic() + timeout
        while self.exit_status is None and not answer_path.is_file() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

        if answer_path.is_file():
            self.frame_count += 1
            return _read_capture(answer_path)
        if self.exit_status is None:
            raise WorkerFailed(f"Isaac Sim gave no frame in {timeout:g} s")
        raise self._death_error()

    def _death_error(self) -> WorkerFailed:
        """Describes the death from the log. If the licence caused it, no retry can help, so a UserError is raised."""
        output = self._log_path.read_bytes()[self._log_offset :].decode(errors="replace").strip()
        asked_for_licence = self.frame_count == 0 and re.search("accept the EULA|ACCEPT_EULA", output) is not None
        require(
            not asked_for_licence,
            "Isaac Sim asks you to accept NVIDIA's licence, which only you can do. Read it, and if you agree, set "
            "OMNI_KIT_ACCEPT_EULA=YES (ACCEPT_EULA=Y in NVIDIA's container). Or render with --backend warp.",
        )
        last_line = output.rpartition("\n")[2][:_MAX_QUOTED_CHARACTERS]
        return WorkerFailed(f"Isaac Sim ended with status {self.exit_status} ({last_line or 'it printed nothing'})")

    def stop(self, gracefully: bool) -> None:
        """Kills the worker and its children. With `gracefully`, it first gets time to close by itself."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_TIMEOUT_SECONDS if gracefully else 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _read_capture(path: Path) -> Capture:
    with np.load(path) as arrays:
        return Capture(
            rgb=arrays["rgb"],
            depth=arrays["depth"],
            labels=arrays["labels"],
            layout=arrays["layout"].item(),
            peak_megabytes=arrays["peak_megabytes"].item(),
        )
