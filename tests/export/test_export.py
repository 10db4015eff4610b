import json

import numpy as np
import onnx
import pytest
import torch

from perception.errors import UserError
from perception.evaluate.features import open_pose_estimator
from perception.export.graph import write_graph
from perception.formats.bop import read_scene_images
from perception.formats.files import sha256
from perception.formats.models import encode_metadata
from perception.runtime import Controller


def test_onnx_and_checkpoint_give_the_same_poses_from_raw_frames(run):
    exported, trained = open_pose_estimator(run / "encoder.onnx"), open_pose_estimator(run / "encoder/last.ckpt")
    pairs = [
        [estimator.estimate_pose(*image.read()) for estimator in (exported, trained)]
        for image in read_scene_images(run / "stand_in/test/000000")[:4]
    ]
    gaps = [np.abs(a.camera_from_part - b.camera_from_part).max() for a, b in pairs if a or b]
    assert np.median(gaps) < 1e-3


def test_the_files_describe_themselves_and_not_the_machine(run):
    model = onnx.load(run / "policy.onnx", load_external_data=False)
    onnx.checker.check_model(model)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["joint_names"] == ["pan", "shoulder", "elbow", "wrist"]
    assert (metadata["joint_units"], metadata["control_hz"], metadata["format_version"]) == ("rad", 20, 1)
    assert metadata["encoder_sha256"] == sha256(run / "encoder.onnx")
    assert list(metadata["inputs"]) == [entry.name for entry in model.graph.input]
    assert b"site-packages" not in (run / "encoder.onnx").read_bytes()


def test_a_mismatch_fails_and_writes_nothing(tmp_path):
    class Drifting(torch.nn.Module):
        def forward(self, x):
            return x + (0.1 if torch.onnx.is_in_onnx_export() else 0.2)

    cases = [{"x": np.zeros(3, np.float32)}]
    with pytest.raises(UserError, match="differs from the checkpoint"):
        write_graph(tmp_path / "a.onnx", Drifting(), cases, {}, ["y"], encode_metadata("policy", {}))
    assert not list(tmp_path.iterdir())


def test_the_export_command_writes_where_it_is_told(run, sim2real, mistake, tmp_path):
    assert "matches the checkpoint" in sim2real("export", run / "policy/policy.ckpt", "--out", tmp_path / "p.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["p.onnx"]
    assert "not a checkpoint" in mistake("export", tmp_path / "p.onnx")


def test_an_8_bit_encoder_is_smaller_says_what_it_costs_and_suits_the_policy(
    run, workcell, sim2real, mistake, tmp_path
):
    small, photos = tmp_path / "small.onnx", ["--int8", "--real", run / "stand_in/unlabelled"]
    scored = "--scene", run / "stand_in/test", "--json", tmp_path / "j"
    assert "poses differ by" in sim2real("export", run / "encoder.onnx", *photos, "--out", small, *scored)
    cost = json.loads((tmp_path / "j").read_text())
    assert small.stat().st_size < 0.4 * (run / "encoder.onnx").stat().st_size
    assert 0 < cost["median_shift_m"] < 0.01
    assert cost["int8"]["mspd_recall"] > cost["float"]["mspd_recall"] - 15
    assert Controller(small, run / "policy.onnx", workcell.camera, workcell.mount_from_camera).joint_names
    assert "already 8-bit" in mistake("export", small, *photos)
