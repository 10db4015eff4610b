import json

import numpy as np
import onnx
import pytest
import torch

from perception.errors import UserError
from perception.evaluate.features import open_pose_estimator
from perception.export.checkpoint import export_checkpoint
from perception.export.graph import write_graph
from perception.formats.bop import read_scene_images
from perception.formats.files import sha256
from perception.runtime import Controller


@pytest.fixture(scope="module")
def encoder_onnx(run, tmp_path_factory):
    """The demo's encoder, exported by the code under test."""
    return export_checkpoint(run / "encoder/best.ckpt", tmp_path_factory.mktemp("export") / "encoder.onnx")


@pytest.fixture(scope="module")
def estimators(run, encoder_onnx):
    """The same encoder in onnxruntime and in torch."""
    return open_pose_estimator(encoder_onnx), open_pose_estimator(run / "encoder/best.ckpt")


@pytest.fixture(scope="module")
def scene_images(run):
    return read_scene_images(run / "stand_in/test/000000")


def test_onnx_and_checkpoint_give_the_same_pose_in_every_raw_frame(estimators, scene_images):
    onnx_estimator, torch_estimator = estimators
    differences = []
    for image in scene_images:
        rgb, camera = image.read()
        onnx_pose = onnx_estimator.estimate_pose(rgb, camera).camera_from_part
        torch_pose = torch_estimator.estimate_pose(rgb, camera).camera_from_part
        differences.append(np.abs(onnx_pose - torch_pose).max())
    # Refinement makes discrete choices, which rounding can tip in a frame or two of the eight.
    assert max(differences) < 3e-3
    assert sum(difference > 1e-4 for difference in differences) <= 2


def test_onnx_and_checkpoint_give_the_same_maps_at_every_pixel(estimators, scene_images):
    onnx_estimator, torch_estimator = estimators
    tied_pixels = 0
    for image in scene_images:
        rgb, camera = image.read()
        crop = onnx_estimator.estimate_pose(rgb, camera).view
        (onnx_maps,) = onnx_estimator.run_network(rgb, camera, [crop])
        (torch_maps,) = torch_estimator.run_network(rgb, camera, [crop])
        for name in ("mask", "centre", "size", "features"):
            assert getattr(onnx_maps, name) == pytest.approx(getattr(torch_maps, name), rel=1e-3, abs=1e-3), name

        surface_differs = np.abs(onnx_maps.surface - torch_maps.surface).max(axis=-1) > 1e-5
        certainty_differs = np.abs(onnx_maps.certainty - torch_maps.certainty) > 1e-3
        tied_pixels += np.count_nonzero(surface_differs | certainty_differs)
    # Where two surface points are equally likely, rounding picks the winner. There are 2,048 pixels in all.
    assert tied_pixels <= 2


def test_the_command_writes_a_self_describing_file_where_it_is_told(run, sim2real, mistake, tmp_path):
    policy_onnx = tmp_path / "chosen.onnx"
    assert "matches the checkpoint" in sim2real("export", run / "policy/policy.ckpt", "--out", policy_onnx)
    assert list(tmp_path.iterdir()) == [policy_onnx]
    assert "not a checkpoint" in mistake("export", policy_onnx)

    model = onnx.load(policy_onnx, load_external_data=False)
    onnx.checker.check_model(model)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["format_version"] == 1
    assert metadata["joint_names"] == ["pan", "shoulder", "elbow", "wrist"]
    assert metadata["joint_units"] == "rad"
    assert metadata["control_hz"] == 20
    assert metadata["encoder_sha256"] == sha256(run / "encoder.onnx")
    assert list(metadata["inputs"]) == [graph_input.name for graph_input in model.graph.input]


def test_a_file_holds_no_paths_of_the_machine_that_exported_it(encoder_onnx):
    assert b"site-packages" not in encoder_onnx.read_bytes()


def test_a_mismatch_fails_and_writes_nothing(tmp_path):
    class DifferentWhenExported(torch.nn.Module):
        def forward(self, x):
            return x + (0.1 if torch.onnx.is_in_onnx_export() else 0.2)

    examples = [{"x": np.zeros(3, np.float32)}]
    metadata = {"kind": "policy", "format_version": 1}
    with pytest.raises(UserError, match="differs from the checkpoint"):
        write_graph(tmp_path / "model.onnx", DifferentWhenExported(), examples, {}, ["y"], metadata)
    assert not list(tmp_path.iterdir())


def convolution_bytes(path):
    """The size of the convolutions' weights, which are most of the file with a full-size backbone."""
    return sum(weights.ByteSize() for weights in onnx.load(path).graph.initializer if len(weights.dims) == 4)


def test_an_8_bit_encoder_is_smaller_says_what_it_costs_and_suits_the_policy(
    run, workcell, sim2real, mistake, tmp_path
):
    float_path = run / "encoder.onnx"
    int8_path = tmp_path / "int8.onnx"
    quantizing = ["--int8", "--real", run / "stand_in/unlabelled"]
    scoring = ["--scene", run / "stand_in/test", "--json", tmp_path / "cost.json"]
    assert "poses differ by" in sim2real("export", float_path, *quantizing, "--out", int8_path, *scoring)
    assert convolution_bytes(int8_path) < 0.3 * convolution_bytes(float_path)
    assert float_path.stat().st_size - int8_path.stat().st_size > 0.6 * convolution_bytes(float_path)

    cost = json.loads((tmp_path / "cost.json").read_text())
    assert 0 < cost["median_shift_m"] < 0.01
    assert cost["int8"]["mspd_recall"] > cost["float"]["mspd_recall"] - 15

    controller = Controller(int8_path, run / "policy.onnx", workcell.camera, workcell.mount_from_camera)
    assert controller.joint_names == workcell.arm.joint_names
    assert "already 8-bit" in mistake("export", int8_path, *quantizing)
