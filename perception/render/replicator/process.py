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
from typing import Any

import numpy as np

from perception.errors import require
from perception.formats.files import write_json

WORKER = Path(__file__).with_name("worker.py")
_START_PATIENCE = 10  # Against a frame's: the first start on a machine compiles shaders for minutes.
_CLOSING_SECONDS = 30


class WorkerFailed(Exception):
    """It crashed or hung. A new one may do better."""


@dataclass(frozen=True)
class Capture:
    """What Replicator drew, through the centred camera."""

    rgb: np.ndarray
    depth: np.ndarray
    """(H, W) metres along z. Where there is nothing it is 0 or infinite, depending on the release."""
    labels: np.ndarray
    """(H, W) uint16: 1 more than the seat of the part that shows, or 0."""
    layout: str
    """The annotators' own types and shapes, in words."""
    peak_megabytes: float


class WorkerProcess:
    """`job` is as worker.py describes it, and `timeout` the seconds that a frame may take."""

    def __init__(self, python: Path, folder: Path, job: dict[str, Any], timeout: float) -> None:
        self.log, self._timeout, self.frames = folder / "isaac.log", timeout, 0
        write_json(folder / "job.json", job)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            # Its own session, because python.sh is a shell with Kit as its child, and both must end together.
            self._process = subprocess.Popen(
                [python, WORKER, folder / "job.json"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def request(self, scene: Path, subframes: int) -> None:
        assert self._process.stdin is not None
        scene.with_suffix(".npz").unlink(missing_ok=True)
        with suppress(BrokenPipeError):  # `collect` reports the death.
            self._process.stdin.write(json.dumps({"scene": str(scene), "subframes": subframes}).encode() + b"\n")

    def collect(self, scene: Path) -> Capture:
        answer, patience = scene.with_suffix(".npz"), self._timeout * (1 if self.frames else _START_PATIENCE)
        deadline = time.monotonic() + patience
        while self.status is None and not answer.is_file() and time.monotonic() < deadline:
            time.sleep(0.002)
        if not answer.is_file():
            raise WorkerFailed(f"Isaac Sim gave no frame in {patience:g} s" if self.status is None else self._death())
        self.frames += 1
        with np.load(answer) as stored:
            return Capture(**{name: array if array.ndim else array.item() for name, array in stored.items()})

    def _death(self) -> str:
        said = self.log.read_bytes()[self._log_start :].decode(errors="replace").strip()
        require(
            self.frames or not re.search("accept the EULA|ACCEPT_EULA", said),
            "Isaac Sim asks you to accept NVIDIA's licence, which only you can do. Read it, and if you agree, set "
            "OMNI_KIT_ACCEPT_EULA=YES (ACCEPT_EULA=Y in NVIDIA's container). Or render with --backend warp.",
        )
        last_line = said.rpartition("\n")[2][:200]
        return f"Isaac Sim ended with status {self.status} ({last_line or 'it printed nothing'})"

    def stop(self, gently: bool) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS if gently else 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
