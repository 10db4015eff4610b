import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from perception.formats.configs import load_config
from perception.policy.config import PolicyConfig
from perception.render.config import RenderConfig

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "perception"],
        ["-m", "perception", "run"],
        ["-m", "perception", "fit"],
        ["generators/render.py"],
        ["tools/gap.py"],
        ["tools/export_onnx.py"],
    ],
)
def test_help_imports_nothing_heavy(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *command, "--help"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "usage:" in result.stdout
    assert not re.search(r"\| +(numpy|torch|cv2)$", result.stderr, re.MULTILINE)


def test_init_writes_configs_that_load_and_keeps_edits(sim2real, tmp_path):
    sim2real("init", tmp_path)
    assert load_config(PolicyConfig, tmp_path / "configs/reach.yaml").out == Path("runs/reach")
    assert load_config(RenderConfig, tmp_path / "configs/upright.yaml").scene.part.resting == 0
    (tmp_path / "configs/dann.yaml").write_text("mine")
    sim2real("init", tmp_path)
    assert (tmp_path / "configs/dann.yaml").read_text() == "mine"


def test_a_printed_config_loads_again(sim2real, tmp_path):
    (tmp_path / "c.yaml").write_text(sim2real("render", "--seed", 4, "--print-config"))
    assert load_config(RenderConfig, tmp_path / "c.yaml") == RenderConfig(seed=4)


def test_a_runs_printed_config_shows_every_stage_and_loads_again(sim2real, tmp_path):
    overrides = ["--set=fit.model.methods+=[{class_path: perception.adapt.MMD}]", "--set=fit.data.seed=5"]
    printed = sim2real("run", *overrides, "--task", "lift", "--print-config")
    settings = yaml.safe_load(printed)
    assert settings["fit"]["data"]["batch_size"] == 24
    assert settings["fit"]["data"]["seed"] == 5
    assert [method["class_path"] for method in settings["fit"]["model"]["methods"]] == ["perception.adapt.MMD"]
    assert settings["policy"]["ppo"]["gamma"] == 0.97
    assert "real" not in settings["fit"]["data"]  # The run sets it, and null would mean source-only.
    (tmp_path / "run.yaml").write_text(printed)
    assert yaml.safe_load(sim2real("run", "-c", tmp_path / "run.yaml", "--print-config")) == settings


@pytest.mark.parametrize("flag", ["--workcell", "--cell"])
def test_a_workcell_file_reaches_the_policy_config(flag, sim2real, tmp_path):
    (tmp_path / "workcell.yaml").write_text("table_height: 0.02")
    printed = sim2real("policy", flag, tmp_path / "workcell.yaml", "--print-config")
    assert yaml.safe_load(printed)["workcell"]["table_height"] == 0.02


def test_fits_long_help_describes_our_keys(sim2real, capsys):
    with pytest.raises(SystemExit):
        sim2real("fit", "--help-all")
    assert "--data.photos.pseudo_label_rounds" in capsys.readouterr().out


def test_doctor_tries_every_stage(sim2real, capsys):
    with pytest.raises(SystemExit) as stop:
        sim2real("doctor")
    assert stop.value.code == 0
    assert re.search(r"ok +Rendering.*\nok +Physics.*\nok +Training", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["render"], "--n is missing"),
        (["render", "--n", 0], "at least 1"),
        (["render", "--n", 1, "--mesh", "lost.obj"], "lost.obj does not exist"),
        (["render", "--n", 1, "--backend", "replicator"], "Give --isaac-python"),
        (["render", "--n", 1, "--isaac-python", "lost.sh"], "lost.sh cannot be run"),
        (["render", "--n", 1, "--isaac-python", sys.executable], "has no isaacsim package"),
        (["render", "--n", 1, "--from-bop", "."], "needs the part's --mesh"),
        (["convert", "--to", "bop", "--out", "bop"], "holds no dataset"),
        (["run"], "--mesh is missing"),
        (["demo", "--set=fit.data.batchsize=8"], "fit.data.batchsize"),
        (["demo", "--set=fit.data.batch_size=1"], "fit.data.batch_size"),
        (["demo", "--set=fit.data=8"], "fit.data"),
        (["demo", "--set=fit.trainer.max_step=8"], "fit.trainer.max_step"),
        (["demo", "--set=fit.model.methods=[{class_path: perception.adapt.DAN}]"], "fit.model.methods"),
        (["demo", "--set=policy.ppo.gama=0.9"], "Did you mean policy.ppo.gamma?"),
        (["policy"], "sim2real export"),
        (["evaluate", "lost.onnx", "reach"], "lost.onnx does not exist"),
    ],
)
def test_mistakes_exit_with_a_message_and_leave_nothing(arguments, message, mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in mistake(*arguments)
    assert not list(tmp_path.iterdir())
