"""The choice of onnxruntime's execution provider."""

import pytest

from perception.errors import UserError
from perception.formats.models import best_providers
from perception.runtime import CameraFrame, Tracker, load_pose_estimator

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


def test_tensorrt_comes_first_only_with_a_cache_and_profiles_or_by_name(monkeypatch):
    available = ["AzureExecutionProvider", CPU, CUDA, TENSORRT]
    monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
    assert best_providers(available) == [CUDA, CPU]
    monkeypatch.setenv("ORT_TENSORRT_PROFILE_MIN_SHAPES", "views:1x3x3")
    assert best_providers(available) == [TENSORRT, CUDA, CPU]
    monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "0")
    assert best_providers(available) == [CUDA, CPU]
    monkeypatch.setenv("SIM2REAL_PROVIDER", "tensorrt")
    assert best_providers(available) == [TENSORRT, CUDA, CPU]


def test_the_environment_can_rule_out_the_faster_providers(monkeypatch):
    monkeypatch.setenv("SIM2REAL_PROVIDER", "CUDA")
    assert best_providers([TENSORRT, CUDA, CPU]) == [CUDA, CPU]
    with pytest.raises(UserError, match="has only cpu"):
        best_providers([CPU])


def test_warming_up_runs_every_shape_that_tracking_and_estimation_use(run, clear_scene, clear_frames):
    estimator = load_pose_estimator(run / "encoder.onnx")
    network = estimator._network
    shapes = set()

    def recording_network(inputs):
        shapes.add(tuple(value.shape for value in inputs.values()))
        return network(inputs)

    estimator._network = recording_network
    rgb, _, _ = clear_frames
    camera = clear_scene[0].workcell.camera
    estimator.warm_up(camera)
    warmed = set(shapes)
    assert estimator.estimate_pose(rgb, camera) is not None
    tracker = Tracker(estimator, camera)
    for index, image in enumerate([0 * rgb, 0 * rgb, rgb, rgb]):
        tracker.update(CameraFrame(image, "rgb", time=index / 30))
    assert shapes == warmed
