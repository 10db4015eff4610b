"""What keeps a GPU busy, as far as a CPU can show it."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from perception.data.config import DataConfig
from perception.data.datamodule import EncoderData
from perception.data.phased import default_workers
from perception.training.fit import fit

DANN = {"class_path": "perception.adapt.DANN"}


class HostReads(TorchDispatchMode, Callback):
    """Counts, by step, the operations whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.step = None

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        has_boolean_index = name.startswith("index") and isinstance(arguments[1], list)
        has_boolean_index = has_boolean_index and any(
            getattr(index, "dtype", None) == torch.bool for index in arguments[1]
        )
        if has_boolean_index or name in ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero"):
            self.counts[self.step] += 1
        return operation(*arguments, **(options or {}))

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step

    def on_train_batch_end(self, *_):
        self.step = None


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("perception.training.host_reads.runs_on_cpu", lambda trainer: False)


def test_only_every_tenth_step_waits_for_the_device(fine_tuning, as_on_a_gpu):
    data = {"photos": {"pseudo_label_rounds": [], "max_photos": 2}}
    with HostReads() as reads:
        fit(fine_tuning(trainer={"max_steps": 12}, model={"methods": [DANN]}, data=data), [reads])
    assert set(reads.counts) - {None} == {9, 11}


def test_a_divergence_between_two_reads_leaves_good_weights(fine_tuning, as_on_a_gpu, monkeypatch):
    class Spoil(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 2:
                module.encoder.vote_head.bias.data.fill_(float("nan"))

    monkeypatch.setattr("perception.training.callbacks.SECONDS_BETWEEN_SAVES", 0)
    result = fit(fine_tuning(trainer={"max_steps": 30}, data={"real": None}), [Spoil()])
    assert (result.diverged, result.steps) == (True, 9)
    assert not result.last_checkpoint.exists()
    assert all(weight.isfinite().all() for weight in torch.load(result.best_checkpoint)["state_dict"].values())


def test_no_float64_reaches_the_device_and_what_the_host_reads_stays():
    data = EncoderData(DataConfig())
    data.trainer = SimpleNamespace(testing=False)
    batch = {"focal": torch.ones(2, dtype=torch.float64), "range_width": torch.tensor(0.5, dtype=torch.float64)}
    moved = data.transfer_batch_to_device(batch, torch.device("meta"), 0)
    assert (moved["focal"].dtype, moved["focal"].device.type) == (torch.float32, "meta")
    assert moved["range_width"] == 0.5


@pytest.mark.parametrize(
    ("cores", "has_gpu", "workers"), [(4, False, 0), (16, False, 4), (4, True, 3), (1, True, 1), (64, True, 12)]
)
def test_a_gpu_gets_the_spare_cores_as_loaders(cores, has_gpu, workers):
    assert default_workers(cores, has_gpu) == workers
