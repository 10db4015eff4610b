"""Runs real rclpy, in a network namespace that has only loopback, since DDS discovery multicasts."""

import os
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
ROS_PYTHON = REPOSITORY / ".venv-ros/bin/python"
# The namespace has its own process ids too, so that no node outlives its test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]


@pytest.fixture
def run_with_ros(tmp_path):
    """Runs a script of this folder in `tmp_path`, with only ROS, the light runtime and this package."""
    if not ROS_PYTHON.exists():
        pytest.skip("ROS is not installed: make install-ros")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(Path.home()),  # For the renderer's compiled kernels.
        "ROS_HOME": str(tmp_path),
        "PYTHONPATH": str(REPOSITORY),
        "OMP_NUM_THREADS": "1",
        "FASTDDS_BUILTIN_TRANSPORTS": "UDPv4",  # Shared memory would reach beyond the namespace.
    }

    def call(script, *arguments):
        command = [*UNSHARE, ROS_PYTHON, Path(__file__).with_name(script), *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return call
