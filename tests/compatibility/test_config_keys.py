"""A renamed config key has two spellings. Users may write either, and files store the first."""

import pytest
import yaml

from perception.errors import UserError
from perception.formats import migrations
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import load_config
from perception.formats.settings import require_same_settings
from perception.pipeline.config import RunConfig
from perception.policy.config import make_policy_config


def leaves(values, prefix=""):
    """Each dotted key of nested dicts, with its value."""
    found = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            found |= leaves(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = value
    return found


def test_every_released_key_is_taken_and_shown_under_its_present_name(released, sim2real, tmp_path):
    settings = yaml.safe_load((released / "run/config.yaml").read_text())
    settings["policy"] = yaml.safe_load((released / "run/policy/policy.yaml").read_text())
    del settings["policy"]["format_version"]
    fit_settings = read_checkpoint(released / "run/encoder/last.ckpt")["settings"]
    settings["fit"] = {"model": fit_settings["model"], "data": fit_settings["data"]}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))

    printed = yaml.safe_load(sim2real("demo", "-c", tmp_path / "run.yaml", "--print-config"))
    assert len(leaves(settings)) > 160
    assert leaves(settings).items() <= leaves(migrations.stored_keys(printed)).items()
    assert migrations.current_keys(printed) == printed
    assert printed["policy"]["ppo"]["num_envs"] == 256
    assert printed["fit"]["data"]["photos"]["pseudo_label_rounds"] == [0.7]
    assert printed["render"]["scene"]["view"]["crop_prob"] == 0.7


@pytest.mark.parametrize(("in_file", "in_override"), [("arms", "num_envs"), ("num_envs", "arms")])
def test_an_override_wins_whichever_spelling_each_uses(in_file, in_override, tmp_path):
    (tmp_path / "run.yaml").write_text(f"policy: {{ppo: {{{in_file}: 8}}, cell: {{imu: true}}}}")
    overrides = [f"policy.ppo.{in_override}=16", "policy.workcell.friction=0.5"]
    policy = load_config(RunConfig, tmp_path / "run.yaml", overrides).policy
    assert policy == {"ppo": {"num_envs": 16}, "workcell": {"imu": True, "friction": 0.5}}


def test_a_released_key_overrides_a_tasks_default():
    config = make_policy_config({"task": {"name": "lift"}, "ppo": {"discount": 0.5}, "cell": {"imu": True}}, "a test")
    assert (config.ppo.gamma, config.workcell.imu, config.workcell.uses_table) == (0.5, True, True)


def test_both_spellings_at_once_are_refused(tmp_path):
    (tmp_path / "run.yaml").write_text("render: {looks: 1, appearances: 2}")
    with pytest.raises(UserError, match=r"run\.yaml: looks and appearances are two names of one key"):
        load_config(RunConfig, tmp_path / "run.yaml")


def test_a_wrong_value_names_both_spellings(mistake):
    message = mistake("demo", "--set=policy.ppo.arms=1", "--print-config")
    assert "policy.ppo.num_envs is 1" in message
    assert "also called arms" in message


def test_joint_names_and_other_peoples_arguments_are_not_renamed():
    own_method = {"class_path": "mine.CycleGAN", "init_args": {"share": 1}}
    values = {
        "cell": {"home": {"robot": 0.1}, "actuators": {"gain": {"gain": 9}}},
        "model": {"methods": [own_method, {"class_path": "perception.adapt.CycleGAN", "init_args": {"share": 1}}]},
    }
    current = migrations.current_keys(values, "policy")
    assert current["workcell"] == {"home": {"robot": 0.1}, "actuators": {"gain": {"kp": 9}}}
    assert [method["init_args"] for method in current["model"]["methods"]] == [{"share": 1}, {"prob": 1}]
    assert migrations.stored_keys(current, "policy") == values


def test_settings_are_compared_across_spellings():
    message = {"subject": "It began", "fix": "Start again."}
    stored = {"ppo": {"arms": 8, "discount": 0.9}, "encoder_sha256": "a"}
    require_same_settings(stored, {"ppo": {"num_envs": 8, "gamma": 0.9}, "encoder_sha256": "a", "new": 1}, **message)
    with pytest.raises(UserError) as error:
        require_same_settings(stored, {"ppo": {"num_envs": 8, "gamma": 0.5}, "encoder_sha256": "b"}, **message)
    assert str(error.value) == (
        "It began with other settings: ppo.gamma was 0.9, now 0.5; the encoder is another. Start again."
    )
