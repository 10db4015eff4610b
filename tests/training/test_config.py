"""FitConfig, and the two spellings of its keys in dicts, files and flags."""

from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
import torch
import yaml

from perception.errors import UserError
from perception.formats.configs import read_yaml, write_yaml
from perception.training.cli import run_command
from perception.training.config import FitConfig, make_fit_config, make_methods

CONFIGS = Path(__file__).parents[2] / "configs"
OWN_METHOD = """
import torch

from perception.adapt import Method


class Own(Method):
    def __init__(self, share: float = 0.5, data: dict | None = None):
        super().__init__(share, 0)
        self.layer = torch.nn.Linear(2, 2)
"""


def with_method(class_path, **init_args):
    return {"model": {"methods": [{"class_path": class_path, "init_args": init_args}]}}


@pytest.fixture
def printed_config(capsys):
    """Gives the config that `fit` makes of some arguments."""

    def parse(*arguments):
        with pytest.raises(SystemExit):
            run_command(["fit", *map(str, arguments), "--print_config"])
        return yaml.safe_load(capsys.readouterr().out)

    return parse


def test_an_empty_config_has_the_defaults_and_is_frozen():
    config = make_fit_config({}, "a.yaml")
    assert config.model == FitConfig().model
    assert config.data == FitConfig().data
    assert config.trainer.max_steps == 6000
    assert config.trainer.default_root_dir == Path("runs/encoder")
    with pytest.raises(FrozenInstanceError):
        config.seed = 1


def test_values_are_typed_and_survive_a_round_trip_without_touching_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {
        "seed_everything": 3,
        "trainer": {
            "max_steps": 7,
            "callbacks": [{"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}],
            "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}},
        },
        "model": {"learning_rate": "3e-4", "methods+": [{"class_path": "MMD"}]},
        "data": {"real": "missing", "photos": {"surveys": [0.5]}},
        "data.photos.most": 8,
    }
    config = make_fit_config(values, "a.yaml")
    assert config.seed == 3
    assert config.trainer.max_steps == 7
    assert config.model.learning_rate == 3e-4
    assert config.model.methods[0].class_path == "perception.adapt.MMD"
    assert config.data.real == Path("missing")
    assert config.data.photos.max_photos == 8
    assert config.to_dict()["data"]["photos"]["pseudo_label_rounds"] == [0.5]
    assert make_fit_config(config.to_dict(), "again") == config
    assert not list(tmp_path.iterdir())


def test_every_shipped_training_config_is_valid():
    configs = [read_yaml(path) for path in CONFIGS.glob("*.yaml")]
    training_configs = [values for values in configs if "trainer" in values or "data" in values]
    assert len(training_configs) >= 14
    for values in training_configs:
        make_fit_config(values, "a shipped config")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": {"lerning_rate": 1}}, "unknown key fit.model.lerning_rate. Did you mean fit.model.learning_rate?"),
        ({"model": {"learning_rate": 0}}, "fit.model.learning_rate is 0.0. It must be above 0"),
        ({"model": {"network": {"width": 1}}}, "fit.model.network.width is 1"),
        ({"data": 3}, "fit.data must hold `key: value` lines"),
        ({"data": {"batch_size": "many"}}, "fit.data.batch_size is 'many'"),
        ({"data": {"batch_size": 1}}, "fit.data.batch_size is 1. It must be at least 2"),
        ({"data": {"photos": {"most": 0}}}, "fit.data.photos.max_photos is 0"),
        ({"data": {"photos": {"most": 1, "max_photos": 2}}}, "are two names of one key"),
        ({"trainer": {"max_steps": -1}}, "fit.trainer.max_steps must be above 0"),
        ({"trainer": {"accelerator": "abacus"}}, "fit.trainer is not valid"),
        ({"seed_everything": -1}, "fit.seed_everything is -1"),
        (with_method("DANN", weight=-1), "fit.model.methods is not valid: DANN's weight is -1.0"),
        (with_method("DANN", wieght=1), "fit.model.methods is"),
        (with_method("no_such_module.Method"), "fit.model.methods is"),
        (with_method("DANN") | {"data": {"real": None}}, "fit.data.real is null"),
        (with_method("CycleGAN") | {"data": {"inputs": "depth"}}, "translates colour alone"),
        (with_method("CycleGAN") | {"data": {"inputs": "rgbd"}}, "translates colour alone"),
    ],
)
def test_a_mistake_names_its_source_and_key(values, message):
    with pytest.raises(UserError) as error:
        make_fit_config(values, "run.yaml", "fit.")
    assert str(error.value).startswith("run.yaml: ")
    assert message in str(error.value)


def test_a_users_own_method_gets_its_arguments_as_written(tmp_path, monkeypatch):
    (tmp_path / "own_method.py").write_text(OWN_METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    init_args = {"share": 0.25, "data": {"photos": {"most": 1}}}
    random_state = torch.get_rng_state()
    config = make_fit_config(with_method("own_method.Own", **init_args), "a.yaml")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert config.model.methods[0].init_args == init_args
    assert make_methods(config.model)[0].weight == 0.25


def test_flags_take_the_released_spelling(printed_config):
    data = printed_config(
        "--data.photos.surveys",
        "[0.1]",
        "--data.photos.surveys+=0.2",
        "--data.photos={most: 8}",
        "--data={photos: {control: false}}",
        "--data.augment.blur_share=0.1",
    )["data"]
    assert data["photos"]["pseudo_label_rounds"] == [0.1, 0.2]
    assert data["photos"]["max_photos"] == 8
    assert data["photos"]["source_only_warm_up"] is False
    assert data["augment"]["blur_prob"] == 0.1


def test_files_take_the_released_spelling(printed_config, tmp_path):
    values = with_method("perception.adapt.CycleGAN", share=0.7) | {"data.photos.decoy_share": 0.5}
    write_yaml(tmp_path / "fit.yaml", values)
    write_yaml(tmp_path / "other.yaml", {"data": {"augment": {"jpeg_share": 0.3}}})
    (tmp_path / "photos.yaml").write_text("most: 5")
    config = printed_config(
        "-c", tmp_path / "fit.yaml", "-c", tmp_path / "other.yaml", "--data.photos", tmp_path / "photos.yaml"
    )
    assert config["model"]["methods"][0]["init_args"]["prob"] == 0.7
    assert config["data"]["augment"]["jpeg_prob"] == 0.3
    assert config["data"]["photos"]["hard_negative_prob"] == 0.5
    assert config["data"]["photos"]["max_photos"] == 5


def test_share_is_renamed_for_cyclegan_and_not_for_pgd(printed_config):
    cyclegan, pgd = printed_config(
        f"--config={CONFIGS / 'cyclegan.yaml'}",
        "--model.methods.share=0.7",
        "--model.methods.init_args.most_movement=2",
        f"--config={CONFIGS / 'pgd.yaml'}",
        "--model.methods.share=0.4",
    )["model"]["methods"]
    assert cyclegan["init_args"]["prob"] == 0.7
    assert cyclegan["init_args"]["max_movement"] == 2
    assert pgd["init_args"]["share"] == 0.4
