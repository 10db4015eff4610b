import shutil
from pathlib import Path

import pytest

from perception.formats.configs import copy_shipped_configs, merged
from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.training.config import make_fit_config


@pytest.fixture
def project(run, tmp_path, monkeypatch):
    """The working directory is a user's folder, with the shipped configs and both default datasets."""
    monkeypatch.chdir(tmp_path)
    list(copy_shipped_configs(Path("configs")))
    dataset = Dataset(shutil.copytree(run / "synthetic", Path("datasets/synthetic")))
    for index in range(2):
        write_image(Path(f"datasets/real/{index}.png"), dataset[index].rgb)
    return tmp_path


@pytest.fixture
def fine_tuning(run, tmp_path):
    """Gives the config of a gentle training from the demo's encoder, on its data, with changes to any section."""

    def make(**changes):
        values = {
            "trainer": {"default_root_dir": str(tmp_path / "tuned"), "logger": False},
            "model": {"start_from": str(run / "encoder/best.ckpt"), "learning_rate": 1e-5, "head_learning_rate": 1e-5},
            "data": {
                "synthetic": str(run / "synthetic"),
                "real": str(run / "stand_in/unlabelled"),
                "camera": str(run / "stand_in/camera.json"),
                "batch_size": 4,
            },
        }
        return make_fit_config(merged(values, changes), "the test's config")

    return make
