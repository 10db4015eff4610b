import shutil

import yaml


def printed_settings(sim2real, *arguments):
    return yaml.safe_load(sim2real("demo", *arguments, "--print-config"))


def test_the_demos_work_is_fixed_unless_minutes_are_given(sim2real, tmp_path):
    assert None not in printed_settings(sim2real, "--out", tmp_path)["counts"].values()
    assert set(printed_settings(sim2real, "--out", tmp_path, "--minutes", 5)["counts"].values()) == {None}
    lift_counts = printed_settings(sim2real, "--out", tmp_path, "--task", "lift")["counts"]
    assert lift_counts["steps"]
    assert lift_counts["policy_iterations"] is None


def test_a_demo_that_an_earlier_release_began_keeps_its_defaults(run, sim2real, tmp_path):
    copy = shutil.copytree(run, tmp_path / "demo")
    stored = yaml.safe_load((copy / "config.yaml").read_text())
    # What `sim2real demo` alone stored in that release.
    stored["render"]["scene"]["view"] |= {"size": 96, "elevation_deg": [5.0, 88.0]}
    stored["fit"] = {"data": {"photos": {"surveys": [0.3, 0.65]}}}
    (copy / "config.yaml").write_text(yaml.safe_dump(stored))

    settings = printed_settings(sim2real, "--out", copy)
    assert settings["render"]["scene"]["view"]["size"] == 96
    assert settings["render"]["scene"]["view"]["elevation_deg"] == [5, 88]
    assert settings["fit"]["data"]["batch_size"] == 24
    assert settings["fit"]["data"]["photos"]["pseudo_label_rounds"] == [0.3, 0.65]
    assert set(settings["counts"].values()) == {None}  # So the stored ones are used.
