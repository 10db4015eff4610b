import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from perception.render.replicator import frames


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A python.sh with the stand-in for Isaac Sim, which draws small so as to be quick."""
    modules = f"{Path(__file__).with_name('stand_in_isaac')}:{Path(__file__).parents[2]}"
    python, events = (
        script(tmp_path / "isaac/python.sh", f'PYTHONPATH="{modules}" "{sys.executable}" "$@"'),
        tmp_path / "e",
    )
    settings = {"OMNI_KIT_ACCEPT_EULA": "YES", "STAND_IN_RELEASE": "6", "STAND_IN_EVENTS": events, "TMPDIR": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setattr(frames, "SMALLEST_SIDE", 160)
    frames.covering_lens.cache_clear()

    def cards(*names):
        script(tmp_path / "bin/nvidia-smi", "\n".join(f"echo '{at}, GPU-{at}ab, {it}'" for at, it in enumerate(names)))

    cards("NVIDIA GeForce RTX 4090")
    yield SimpleNamespace(
        python=python,
        cards=cards,
        events=lambda kind: [line for line in events.read_text().splitlines() if line.startswith(kind)],
        fault=lambda name, first=0, count=10**6: monkeypatch.setenv("STAND_IN_FAULT", f"{name},{first},{count}"),
        leftovers=lambda: list(tmp_path.glob("sim2real-replicator-*")),
    )
    frames.covering_lens.cache_clear()
