"""Starts a Replicator worker, waits for its answers, and ends it whatever state it is in."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import write_json
from perception.render.replicator.worker import HOOK_FAILED, CaptureRequest, WorkerSettings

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
    """What Replicator drew in one step, through centred cameras: the whole mosaic, or one tile of it."""

    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray
    """(H, W) metres along z. Where there is nothing it is 0 or infinite, depending on the release of Isaac Sim."""
    labels: np.ndarray
    """(H, W): 1 more than the index of the mesh slot that is visible, or 0."""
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
        timeout: The seconds that a step may take.
    """

    def __init__(self, python: Path, folder: Path, settings: WorkerSettings, timeout: float) -> None:
        self.step_count = 0
        self._timeout = timeout
        self._log_path = folder / LOG_NAME
        settings_path = folder / "job.json"
        write_json(settings_path, dict(settings))
        # CUDA then numbers the cards as nvidia-smi does. Which are visible has decided the worker's card already.
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        with self._log_path.open("ab") as log:
            self._log_offset = log.tell()  # Earlier workers have written to the same log.
            self._process = subprocess.Popen(
                [python, WORKER_SCRIPT, settings_path],
                bufsize=0,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # python.sh is a shell with Isaac Sim as its child, and both must end together.
            )

    @property
    def exit_status(self) -> int | None:
        """None while it is running."""
        return self._process.poll()

    def request(self, scene_path: Path, subframes: int, hook_seeds: Mapping[str, int]) -> None:
        """Asks for a capture of a USD layer, and returns at once."""
        assert self._process.stdin is not None
        scene_path.with_suffix(".npz").unlink(missing_ok=True)
        request = CaptureRequest(scene=str(scene_path), subframes=subframes, hook_seeds=dict(hook_seeds))
        with suppress(BrokenPipeError):  # `collect` reports the death.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def collect(self, scene_path: Path) -> Capture:
        """Waits for a requested capture. Raises `WorkerFailed` if the worker dies or takes too long."""
        answer_path = scene_path.with_suffix(".npz")
        timeout = self._timeout
        if self.step_count == 0:
            timeout *= _FIRST_FRAME_TIMEOUT_FACTOR
        deadline = time.monotonic() + timeout
        while self.exit_status is None and not answer_path.is_file() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

        if answer_path.is_file():
            self.step_count += 1
            return _read_capture(answer_path)
        if self.exit_status is None:
            raise WorkerFailed(f"Isaac Sim gave no frame in {timeout:g} s")
        raise self._death_error()

    def _death_error(self) -> WorkerFailed:
        """Describes the death from the log. The licence or a hook raises a UserError, as no retry can help."""
        output = self._log_path.read_bytes()[self._log_offset :].decode(errors="replace").strip()
        asked_for_licence = self.step_count == 0 and re.search("accept the EULA|ACCEPT_EULA", output) is not None
        require(
            not asked_for_licence,
            "Isaac Sim asks you to accept NVIDIA's licence, which only you can do. Read it, and if you agree, set "
            "OMNI_KIT_ACCEPT_EULA=YES (ACCEPT_EULA=Y in NVIDIA's container). Or render with --backend warp.",
        )
        hook_fault = re.search(f"^{HOOK_FAILED}(.*)", output, re.MULTILINE)
        if hook_fault:
            raise UserError(f"The hook failed: {hook_fault[1]}. Fix it, or leave out replicator.hook.")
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
