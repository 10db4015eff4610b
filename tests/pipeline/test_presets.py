import numpy as np
import pytest
import yaml

from perception.formats.meshes import write_models
from perception.geometry.camera import Camera
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import RunFolder
from perception.pipeline.gpu_findings import GpuSupport, describe_cards
from perception.pipeline.presets import PRESETS, SMALL, choose_preset
from perception.pipeline.stage_configs import fit_config, policy_config
from perception.runtime import load_pose_estimator
from perception.runtime.visuomotor import OnnxVisuomotorEncoder


@pytest.mark.parametrize(
    ("minutes", "gigabytes", "preset"),
    [(600, 0, "small"), (10, 24, "small"), (30, 4, "small"), (30, 24, "base"), (240, 12, "base"), (240, 24, "large")],
)
def test_the_preset_follows_the_gpu_and_the_minutes(minutes, gigabytes, preset):
    assert choose_preset(minutes, gigabytes) == preset


def test_small_is_the_defaults(tmp_path):
    run = RunFolder(tmp_path, RunConfig())
    fit = fit_config(run)
    scene = run.config.render.scene
    policy = policy_config(run)
    small = PRESETS[SMALL]
    assert (small.backbone, small.decoder_width) == (fit.model.network.backbone, fit.model.network.width)
    assert (small.crop_size, small.frame_width) == (scene.view.size, scene.pixels.width)
    assert (small.batch_size, small.num_envs) == (fit.data.batch_size, policy.ppo.num_envs)


def test_a_gpu_picks_a_preset_that_users_keys_override_and_a_begun_run_keeps(sim2real, run, tmp_path, monkeypatch):
    def settings(*arguments):
        return yaml.safe_load(sim2real("run", "--print-config", *arguments).partition("Picked --preset")[0])

    monkeypatch.setattr("perception.cli.project.gpu_gigabytes", lambda: 24.0)
    picked = settings("--set=fit.data.batch_size=10")
    assert (picked["preset"], picked["render"]["scene"]["view"]["size"]) == ("base", 128)
    assert (picked["fit"]["data"]["batch_size"], picked["policy"]["ppo"]["num_envs"]) == (10, 1024)
    assert settings("--preset=small")["render"]["scene"]["view"]["size"] == 96
    assert settings("--out", run)["preset"] == "small"
    (tmp_path / "config.yaml").write_text("preset: large")
    assert settings("--out", tmp_path)["fit"]["data"]["batch_size"] == 64


def test_several_parts_get_a_wider_decoder_unless_the_user_or_a_begun_run_has_another(sim2real, mesh, tmp_path):
    first = write_models(tmp_path / "first", mesh)
    second = write_models(tmp_path / "second", mesh)

    def width(*arguments):
        printed = sim2real("run", "--print-config", "--preset=small", "--mesh", *arguments)
        return yaml.safe_load(printed)["fit"]["model"]["network"]["width"]

    assert width(first) == 64
    assert width(first, second) == 128
    assert width(first, second, "--set=fit.model.network.width=32") == 32
    (tmp_path / "config.yaml").write_text("fit: {}")
    assert width(first, second, "--out", tmp_path) == 64
    (tmp_path / "config.yaml").write_text("fit: {model: {network: {width: 128}}}")
    assert width(first, second, "--out", tmp_path) == 128


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("preset", "observation", "backbone"),
    [
        ("small", "pose", None),
        ("base", "pose", None),
        ("large", "pixels", None),
        ("small", "pose", "test_vit"),
    ],
)
def test_each_preset_trains_and_exports(preset, observation, backbone, sim2real, run, mesh, tmp_path):
    """With the presets' own networks and image sizes. The batches are cut down, as two cores take seconds over one."""
    inputs = ["--mesh", write_models(tmp_path / "models", mesh), "--real", run / "stand_in/unlabelled"]
    inputs += ["--camera", run / "stand_in/camera.json", "--observation", observation, "--task=none"]
    settings = ["counts={frames: 8, steps: 2, photos: 2}", "render.scene.materials.texture_count=2"]
    settings += ["fit.data={batch_size: 2, real: null}", "fit.model.network.pretrained=false"]
    settings += ["counts.policy_iterations=1", "counts.episodes=2"]
    settings += [f"fit.model.network.backbone={backbone}"] if backbone else []
    sim2real(
        "run", "--preset", preset, *inputs, *(f"--set={setting}" for setting in settings), "--out", tmp_path / "run"
    )

    model = tmp_path / "run/encoder.onnx"
    if observation == "pixels":
        assert OnnxVisuomotorEncoder(model).spec.width == PRESETS[preset].frame_width
        return
    estimator = load_pose_estimator(model)
    assert estimator.input_spec.size == PRESETS[preset].crop_size
    assert estimator.segment(np.zeros((100, 300, 3), np.uint8), Camera.centred(300, 100, 200.0)).shape == (100, 300)


@pytest.mark.parametrize(
    ("driver", "support", "reasons"),
    [
        ("580.65.06", GpuSupport("13.0", True, True, True), []),
        ("570.133", GpuSupport("13.0", False, True, False), ["needs driver 580 or newer", "onnxruntime-gpu"]),
        ("580.65.06", GpuSupport(None, False, True, True), ["torch is a CPU build"]),
        ("580.65.06", GpuSupport("13.0", False, False, True), ["torch sees no device", "Warp sees no device"]),
    ],
)
def test_doctor_says_why_a_card_is_unused(driver, support, reasons, monkeypatch):
    monkeypatch.setattr("perception.pipeline.gpu_findings.query_cards", lambda *_: [["NVIDIA RTX 4090", driver]])
    names, unused = describe_cards(support)
    assert "RTX 4090" in names
    assert all(reason in sentence for reason, sentence in zip(reasons, unused, strict=True))
