import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from perception.formats.configs import to_dict, write_yaml
from perception.render.replicator import layout

REPOSITORY = Path(__file__).parents[2]
FAKE_ISAAC_MODULES = Path(__file__).with_name("fake_isaac")


def write_shell_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class FakeIsaac:
    """An installation of the fake Isaac Sim in a folder, and a fake nvidia-smi that lists one RTX card."""

    def __init__(self, folder, monkeypatch):
        self.python = folder / "isaac/python.sh"
        self._folder = folder
        self._event_log = folder / "events.log"
        self._monkeypatch = monkeypatch
        write_shell_script(self.python, f'PYTHONPATH="{FAKE_ISAAC_MODULES}:{REPOSITORY}" "{sys.executable}" "$@"')
        self.set_cards("NVIDIA GeForce RTX 4090")
        self.set_release("6")
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=":")
        monkeypatch.setenv("FAKE_ISAAC_EVENTS", str(self._event_log))
        monkeypatch.setenv("OMNI_KIT_ACCEPT_EULA", "YES")  # Only the fake reads it.
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr("tempfile.tempdir", str(folder))

    def set_cards(self, *names):
        lines = [f"echo '{index}, GPU-{index}ab, {name}'" for index, name in enumerate(names)]
        write_shell_script(self._folder / "bin/nvidia-smi", "\n".join(lines))

    def set_release(self, major_version):
        self._monkeypatch.setenv("FAKE_ISAAC_RELEASE", major_version)
        self.python.with_name("VERSION").write_text(f"{major_version}.1.0-rc.19+release.26219")

    def start_together(self, count):
        """Otherwise the first worker to start can draw a tiny job alone, as it cannot with the real start-up time."""
        self._monkeypatch.setenv("FAKE_ISAAC_PEERS", str(count))

    def inject_fault(self, name, first_step=0, steps=10**6):
        self._monkeypatch.setenv("FAKE_ISAAC_FAULT", f"{name},{first_step},{steps}")

    def events(self, kind):
        """The logged lines of one kind: start, step, pause or close."""
        return [line for line in self._event_log.read_text().splitlines() if line.startswith(kind)]

    def take_cost(self):
        """The steps and the drawn pixels since the last call."""
        pixels = [int(event.partition("=")[2]) for event in self.events("step")]
        self._event_log.unlink()
        return len(pixels), sum(pixels)

    def leftover_folders(self):
        return list(self._folder.glob("sim2real-replicator-*"))


@pytest.fixture(scope="session")
def install_fake_isaac(tmp_path_factory):
    """A context manager that gives a `FakeIsaac`. Inside it, this process asks for small captures, which are quick."""

    @contextmanager
    def install():
        folder = tmp_path_factory.mktemp("isaac")
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(layout, "MIN_MOSAIC_SIDE", 160)
            yield FakeIsaac(folder, monkeypatch)

    return install


@pytest.fixture
def fake_isaac(install_fake_isaac):
    with install_fake_isaac() as isaac:
        yield isaac


@pytest.fixture(scope="session")
def tiny_config_file(tiny_config, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    write_yaml(path, to_dict(tiny_config))
    return path


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    """A folder with a copy of `dataset`, which the test may change."""
    return shutil.copytree(dataset.folder, tmp_path / "copy")
