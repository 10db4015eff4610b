"""The built wheel, used from outside the checkout. Its dependencies are those of the test environment."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.e2e
ROOT = Path(__file__).parents[2]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def test_the_wheel_runs_the_pipeline_from_its_own_files(tiny_demo_arguments, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    installed = tmp_path / "installed"
    pip("install", "--no-deps", "--target", installed, *tmp_path.glob("*.whl"))
    work = tmp_path / "work"
    work.mkdir()

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        return subprocess.run(command, cwd=work, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert run(sys.executable, "-c", "import perception; print(perception.__file__)").startswith(str(installed))
    run(installed / "bin/sim2real", "init")
    assert {path.name for path in work.glob("configs/*")} == {path.name for path in ROOT.glob("configs/*")}
    assert "perception.adapt.DANN" in run(
        installed / "bin/lightning", "fit", "-c", "configs/dann.yaml", "--print_config"
    )
    run(installed / "bin/sim2real", *tiny_demo_arguments)
    for name in ("encoder.onnx", "policy.onnx", "report.html"):
        assert (work / "runs/demo" / name).is_file()
