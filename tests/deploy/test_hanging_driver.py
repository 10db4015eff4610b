"""A driver that never returns, in a process of its own, since a second signal ends that process."""

import signal
import subprocess
import sys

import pytest

DRIVER_MODULE = """
import time
import numpy as np
from perception.runtime import CameraFrame, Driver, JointState

class Arm(Driver):
    def __init__(self, interruptible):
        self.positions = {"pan": 0.5, "shoulder": -0.2, "elbow": 1.4, "wrist": 1.0}
        self.interruptible = interruptible
        self.writes = 0

    def hang_after_some_commands(self):
        while self.writes > 3:
            try:
                time.sleep(100)
            except KeyboardInterrupt:
                if self.interruptible:
                    raise

    def read(self):
        self.hang_after_some_commands()
        return JointState(self.positions)

    def write(self, targets):
        self.hang_after_some_commands()
        self.writes += 1
        self.positions = dict(targets)

    def frame(self):
        return CameraFrame(np.zeros((360, 480, 3), np.uint8), "rgb")
"""


def read_until(stream, words):
    assert any(words in line for line in stream), f"It ended without saying: {words}"


@pytest.mark.parametrize("interruptible", [True, False])
def test_it_says_to_cut_the_power_and_a_second_signal_ends_it(interruptible, run, true_rig, tmp_path):
    (tmp_path / "stuck.py").write_text(DRIVER_MODULE)
    driver = ["--driver", "stuck:Arm", "--option", f"interruptible={interruptible}", "--limit", "timeout=1"]
    command = [sys.executable, "-m", "perception", "deploy", run, *driver, "--rig", true_rig, "--out", "out", "--move"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            read_until(process.stderr, "read() has not returned for 1 s")
            process.send_signal(signal.SIGINT)
            if interruptible:
                read_until(process.stderr, "write() has not returned")
            process.send_signal(signal.SIGTERM)
            assert process.wait(timeout=60) == 130
            assert "power" in process.stderr.read()
        finally:
            process.kill()
