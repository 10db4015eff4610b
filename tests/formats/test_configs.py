import pytest

from perception.errors import UserError
from perception.formats.configs import build, load_config, to_stored
from perception.render.config import RenderConfig


def load_text(text, folder, overrides=(), flags=None):
    path = folder / "config.yaml"
    path.write_text(text)
    return load_config(RenderConfig, path, overrides, flags)


def exponential_aliases(levels):
    """A few lines of YAML that expand to 9 ** levels values."""
    lines = ["a0: &a0 [1]"]
    for level in range(1, levels + 1):
        references = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} [{references}]")
    return "\n".join(lines)


def test_flags_beat_overrides_which_beat_the_file(tmp_path):
    config = load_text(
        "seed: 1\nshard_size: 5\nscene: {view: {size: 64, crop_prob: 0.1}}",
        tmp_path,
        overrides=["seed=2", "scene.view.size=32"],
        flags={"seed": 3, "shard_size": None},
    )

    assert config.seed == 3
    assert config.scene.view.size == 32
    assert config.scene.view.crop_prob == 0.1
    assert config.shard_size == 5
    assert build(RenderConfig, to_stored(config), "the stored config") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scene: {lihgts: {}}", "Did you mean scene.lights"),
        ("Shard_Size: 5", "Did you mean shard_size"),
        ("scene: {view: {look_shar: 0.5}}", "Did you mean scene.view.crop_prob"),
        ("SEED: 5", "Did you mean seed"),
        ("scene: {view: {distance: [9, 2]}}", r"scene.view.distance is \[9.0, 2.0\]. Put the lower"),
        ("scene: {view: {size: big}}", "scene.view.size is 'big'"),
        ("scene: {part: {absent_prob: .nan}}", "between 0 and 1"),
        ("scene: 3", "scene must hold"),
        ("format_version: 99", "Upgrade"),
        ("format_version: '1'", "format_version is '1'. It must be a whole number"),
        ("seed: [", "not valid YAML"),
        ("seed: 1\nseed: 2", "seed.*twice"),
    ],
)
def test_the_message_about_a_mistake_names_the_key(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_text(text, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("scene: " + "{a: " * 40 + "1" + "}" * 40, "over 32 levels", id="deep"),
        pytest.param("scene: " + "[" * 5000 + "]" * 5000, "over 32 levels", id="too deep to parse"),
        pytest.param("scene: &loop [*loop]", "over 32 levels", id="loop"),
        pytest.param(exponential_aliases(12), "100,000 values", id="aliases"),
        pytest.param("seed: !!python/object/apply:os.getpid []", "not valid YAML", id="code"),
    ],
)
def test_a_config_that_would_hang_or_run_code_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_text(text, tmp_path)
