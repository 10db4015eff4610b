"""Choosing a back end, and adding one."""

import subprocess
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest

from perception.errors import UserError
from perception.formats.dataset import Dataset
from perception.render import registry
from perception.render.backends.base import Availability, GpuUse
from perception.render.registry import BackendOptions, backend_names, choose_backend
from perception.render.replicator.discovery import rtx_cards


def test_listing_the_names_imports_nothing_heavy():
    program = (
        "import sys; from perception.render.registry import backend_names; "
        "print(*backend_names(), 'numpy' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["replicator", "warp", "False"]


def test_a_new_back_end_needs_one_class_and_one_entry(dataset, tiny_config_file, sim2real, tmp_path, monkeypatch):
    class Replay:
        """Serves the frames of another dataset."""

        title = "a replay"
        gpu_use = GpuUse.NEVER

        def __init__(self):
            self.inputs = {"backend": "replay"}

        @staticmethod
        def availability(options):
            return Availability(usable=True, reason="it needs nothing")

        @classmethod
        def create(cls, config, options):
            return cls()

        def worker_count(self, requested):
            return 1

        @contextmanager
        def open(self, config, assets, worker_index):
            yield lambda numbers: (dataset[number] for number in numbers)

    module = ModuleType("replay_backend")
    module.Replay = Replay
    monkeypatch.setitem(sys.modules, "replay_backend", module)
    monkeypatch.setattr(registry, "_BACKENDS", {"replay": "replay_backend:Replay"} | registry._BACKENDS)

    assert backend_names() == ("replay", "replicator", "warp")
    command = ["render", "-c", tiny_config_file, "--out", tmp_path]
    assert "Picked --backend replay: it needs nothing." in sim2real(*command, "--n", 2)
    assert "Drawing with a replay" in sim2real(*command, "--n", 3, "--backend", "replay")
    assert len(Dataset(tmp_path)) == 3


def test_an_unknown_name_is_refused(tiny_config):
    with pytest.raises(UserError, match=r"no back end called cycles\. Use one of auto, replicator, warp"):
        choose_backend("cycles", tiny_config, BackendOptions())


def test_auto_says_what_it_picked_and_why(fake_isaac, tiny_config, dataset, monkeypatch, capsys):
    def assert_picks(name, reason, out=None):
        backend = choose_backend("auto", tiny_config, BackendOptions(), out)
        message = capsys.readouterr().err
        assert backend.inputs["backend"] == name
        assert f"Picked --backend {name}" in message
        assert reason in message

    monkeypatch.delenv("ISAACSIM_PATH", raising=False)
    assert_picks("warp", "Isaac Sim is not in this environment")
    monkeypatch.setenv("ISAACSIM_PATH", str(fake_isaac.python.parent))
    assert_picks("replicator", "python.sh has Isaac Sim")
    assert_picks("warp", "was started with it", out=dataset.folder)
    fake_isaac.set_cards("NVIDIA A100-SXM4-40GB", "NVIDIA H200")
    assert_picks("warp", "no RTX card")


@pytest.mark.parametrize(("visible", "cards"), [("1", (1,)), ("GPU-0a", (0,)), ("", ()), ("1,0", (0, 1))])
def test_hidden_cards_are_left_alone(visible, cards, fake_isaac, monkeypatch):
    fake_isaac.set_cards("NVIDIA A10G", "NVIDIA RTX PRO 6000 Blackwell")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert rtx_cards() == cards
