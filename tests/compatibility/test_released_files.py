"""What the release of format version 1 stored still opens, resumes and exports. See tests/artifacts/README.md."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import yaml

from perception.formats.calibrations import read_calibration, write_calibration
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import load_config, to_stored
from perception.formats.dataset import Dataset
from perception.formats.images import read_image
from perception.formats.joint_logs import read_joint_logs
from perception.formats.outcomes import read_outcomes
from perception.pipeline.config import RunConfig
from perception.report.schema import read_metrics
from perception.runtime import load_pose_estimator, read_camera

# The ends of the dotted keys that files have gained since that release. Every other key must be as it was.
ADDED_KEYS = (
    "observation",
    "pixels",
    "more_mounts",
    "network.frozen",
    "network.keypoints",
    "network.max_stride",
    "reward_weights",
    "ppo.critic_warm_up",
    "videos",
    "sensors",
    "file_sha256",
    "sensor_dropout",
    "actions",
    "servo",
    "link_hulls",
    "warnings",
    "estimator",
    "part.metal_prob",
    "view.overhead_deg",
    "bin.min_elevation_deg",
    "clutter.meshes",
    "clutter.target_prob",
    "scene.shading",
    "clutter_meshes",
    "augment.lens_blur",
    "augment.contact_shadow",
    "first_part_centre",
    "preset",
    "replicator.tiles",
    "replicator.views",
    "replicator.environment",
    "replicator.environment_prob",
    "replicator.environment_anchor",
    "replicator.materials",
    "replicator.material_prob",
    "replicator.hook",
)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def onnx_metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def without_added_keys(values, prefix="."):
    if not isinstance(values, dict):
        return values
    endings = tuple(f".{key}" for key in ADDED_KEYS)
    return {
        key: without_added_keys(value, f"{prefix}{key}.")
        for key, value in values.items()
        if not f"{prefix}{key}".endswith(endings)
    }


def key_paths(values, prefix=""):
    """Every dotted key of nested dicts, but for the added ones."""
    paths = set()
    for key, value in without_added_keys(values).items():
        paths.add(f"{prefix}{key}")
        if isinstance(value, dict):
            paths |= key_paths(value, f"{prefix}{key}.")
    return paths


def test_the_dataset_opens_and_grows_with_the_same_frames(copy, released, sim2real, tmp_path):
    original = Dataset(released / "run/synthetic")
    (tmp_path / "render.yaml").write_text(yaml.safe_dump(read_yaml(copy / "config.yaml")["render"]))
    printed = sim2real("render", "-c", tmp_path / "render.yaml", "--n", 44, "--workers", 1, "--out", copy / "synthetic")
    assert "32 are kept" in printed

    grown = Dataset(copy / "synthetic")
    assert (len(original), len(grown)) == (40, 44)
    assert without_added_keys(grown.manifest.config) == original.manifest.config
    for index in range(32, 40):  # The last shard was rendered again.
        assert np.abs(grown[index].rgb.astype(int) - original[index].rgb).mean() < 0.5


def test_the_encoder_gives_the_scores_that_the_release_stored(released, sim2real, tmp_path):
    stored = read_metrics(released / "run/metrics.json")["stand_in_scene"]
    sim2real("evaluate", released / "run/encoder.onnx", released / "run/stand_in/test", "--json", tmp_path / "j")
    scores = json.loads((tmp_path / "j").read_text())
    assert scores.keys() == {"format_version", *stored, "detection", "fitted_to_depth"}
    assert scores["found"] == stored["found"] == 8
    assert scores["mask_iou"] == pytest.approx(stored["mask_iou"], abs=2e-3)
    assert scores["median_translation_m"] == pytest.approx(stored["median_translation_m"], abs=3e-4)


def test_the_best_checkpoint_exports_to_the_released_encoder(released, sim2real, tmp_path):
    original = released / "run/encoder.onnx"
    exported = tmp_path / "encoder.onnx"
    sim2real("export", released / "run/encoder/best.ckpt", "--out", exported)
    metadata = onnx_metadata(exported)
    stored_metadata = onnx_metadata(original)
    assert key_paths(metadata) == key_paths(stored_metadata)
    assert metadata["optics"] == stored_metadata["optics"]

    photo = read_image(released / "run/stand_in/unlabelled/000000.jpg")
    camera = read_camera(released / "run/stand_in/camera.json")
    before = load_pose_estimator(original).estimate_pose(photo, camera)
    after = load_pose_estimator(exported).estimate_pose(photo, camera)
    np.testing.assert_allclose(after.camera_from_part, before.camera_from_part, atol=1e-4)


def test_the_last_checkpoint_trains_on_and_keeps_its_keys(copy, sim2real):
    before = read_checkpoint(copy / "encoder/last.ckpt")
    printed = sim2real(
        "fit",
        *("-c", copy / "encoder/fit.yaml"),
        f"--data.synthetic={copy / 'synthetic'}",
        f"--data.real={copy / 'stand_in/unlabelled'}",
        f"--data.camera={copy / 'stand_in/camera.json'}",
        f"--trainer.default_root_dir={copy / 'encoder'}",
        "--trainer.max_steps=3502",
    )
    assert "at step 3500" in printed

    after = read_checkpoint(copy / "encoder/last.ckpt")
    assert after["global_step"] == 3502
    assert after["state_dict"].keys() == before["state_dict"].keys()
    assert without_added_keys(after["settings"]) == before["settings"]
    assert after["EncoderData"].keys() == before["EncoderData"].keys()
    assert len(after["EncoderData"]["sightings"]) == len(before["EncoderData"]["sightings"]) > 0
    head = "encoder.vote_head.weight"
    assert not torch.equal(after["state_dict"][head], before["state_dict"][head])
    torch.testing.assert_close(after["state_dict"][head], before["state_dict"][head], atol=0.01, rtol=0)


def test_the_policy_checkpoint_exports_to_the_released_policy(released, sim2real, tmp_path):
    import onnxruntime

    original = released / "run/policy.onnx"
    exported = tmp_path / "policy.onnx"
    sim2real("export", released / "run/policy/policy.ckpt", "--out", exported)
    metadata = onnx_metadata(exported)
    stored_metadata = onnx_metadata(original)
    assert key_paths(metadata) == key_paths(stored_metadata)
    for key in ("cell", "ranges", "sight", "task_config", "encoder_sha256"):
        assert without_added_keys(metadata[key]) == stored_metadata[key]

    base_from_part = np.eye(4, dtype=np.float32)[None]
    base_from_part[0, :3, 3] = (0.35, 0.05, 0.0)
    inputs = {
        "base_from_part": base_from_part,
        "confidence": np.float32([0.8]),
        "age": np.float32([0.1]),
        "joint_positions": np.float32([stored_metadata["home"]]),
    }
    (before,) = onnxruntime.InferenceSession(original).run(None, inputs)
    (after,) = onnxruntime.InferenceSession(exported).run(None, inputs)
    assert np.abs(before - inputs["joint_positions"]).max() > 0.01
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_the_policy_checkpoint_trains_on_and_keeps_its_keys(copy, sim2real):
    before = read_checkpoint(copy / "policy/policy.ckpt")
    stored_config = read_yaml(copy / "policy/policy.yaml")
    printed = sim2real(
        "policy",
        *("-c", copy / "policy/policy.yaml"),
        *("--encoder", copy / "encoder.onnx"),
        *("--dataset", copy / "synthetic"),
        *("--camera", copy / "stand_in/camera.json"),
        *("--out", copy / "policy"),
        "--set=iterations=102",
    )
    assert "at iteration 100 of 102" in printed

    after = read_checkpoint(copy / "policy/policy.ckpt")
    assert after["success"][:100] == before["success"]
    assert len(after["success"]) == 102
    assert key_paths(after) == key_paths(before)
    assert key_paths(read_yaml(copy / "policy/policy.yaml")) == key_paths(stored_config)


def test_the_run_config_is_stored_again_as_it_was(released):
    path = released / "run/config.yaml"
    assert {"format_version": 1, **without_added_keys(to_stored(load_config(RunConfig, path)))} == read_yaml(path)


def test_the_run_resumes_and_reports_with_its_own_results(copy, released, demo_arguments, sim2real):
    assert "Resuming" in sim2real(*demo_arguments, "--out", copy)
    metrics = read_metrics(copy / "metrics.json")
    stored = json.loads((released / "run/metrics.json").read_text())
    assert metrics | {"cores": None} == stored | {"cores": None}
    config = read_yaml(copy / "config.yaml")
    # The defaults that have changed since are now stated.
    assert config["policy"].pop("task") == {"actions": "relative"}
    assert config["policy"].pop("cell") == {"servo": "file"}
    assert config["policy"].pop("randomization") == {"ranges": {"action_delay": [0, 0.08]}}
    assert without_added_keys(config) == read_yaml(released / "run/config.yaml")

    sim2real("report", copy, "--deployment", released / "deploy")
    assert read_metrics(copy / "metrics.json")["deployment"]["success_percent"] == 100
    assert "100% of 6 episodes" in (copy / "report.html").read_text()


def test_the_calibration_is_stored_again_as_it_was_and_drives_the_arm(copy, released, sim2real, tmp_path):
    original = released / "rig/calibration.json"
    rewritten = tmp_path / "rig/calibration.json"
    write_calibration(rewritten, read_calibration(original))
    assert json.loads(rewritten.read_text()) == json.loads(original.read_text())

    sim2real("deploy", copy, "--driver", "sim", "--move", "--rig", rewritten.parent, "--out", tmp_path / "deployed")
    outcomes = json.loads((tmp_path / "deployed/outcomes.json").read_text())
    stored = json.loads((released / "deploy/outcomes.json").read_text())
    assert key_paths(outcomes) == key_paths(stored)
    assert without_added_keys(outcomes["attempts"][0]).keys() == stored["attempts"][0].keys()
    assert outcomes["attempts"][0]["succeeded"]


def test_the_deployments_recordings_open(released):
    (attempt,) = read_outcomes(released / "deploy/outcomes.json", False).attempts
    assert attempt.succeeded
    (log,) = read_joint_logs(released / "deploy/logs")
    assert set(log.joints) == {"pan", "shoulder", "elbow", "wrist"}
