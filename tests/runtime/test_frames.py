import cv2
import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.models import best_providers
from perception.geometry.poses import transform
from perception.runtime import Camera, CameraFrame, Controller

CAMERA = Camera(640, 480, 570.0, 575.0, 335.0, 230.0, (-0.2, 0.05, 0.002, -0.001, 0.0))


def test_every_colour_order_gives_the_same_rgb(rng):
    rgb = rng.integers(256, size=(4, 6, 3), dtype=np.uint8)
    for order, channels in {"rgb": [0, 1, 2], "bgr": [2, 1, 0], "rgba": [0, 1, 2, 0], "bgra": [2, 1, 0, 0]}.items():
        assert (CameraFrame(rgb[..., channels], order).rgb == rgb).all()
    assert (CameraFrame(rgb[..., 0], "grey").rgb == rgb[..., :1]).all()


@pytest.mark.parametrize(
    ("pixels", "order", "message"),
    [
        (np.zeros((4, 4, 3), np.uint8), "yuv", "Choose among rgb"),
        (np.zeros((4, 4, 4), np.uint8), "bgr", r"\(height, width, 3\)"),
        (np.zeros((4, 4, 3)), "rgb", "float64"),
        (None, "bgr", "The frame is object"),
    ],
)
def test_a_frame_that_is_not_as_stated_is_refused(pixels, order, message):
    with pytest.raises(UserError, match=message):
        CameraFrame(pixels, order)


@pytest.mark.parametrize("size", [(320, 240), (1280, 960), (427, 320), (300, 300)])
def test_a_spot_is_where_the_resized_lens_says(size):
    point = np.array([0.4, -0.25, 1.0])
    away = np.dstack(np.meshgrid(range(640), range(480))) - CAMERA.project(point)
    image = (255 * np.exp(-np.square(away).sum(axis=2) / 100)).astype(np.uint8)
    frame = CameraFrame(cv2.resize(image, size), "grey", stretched=size[0] == size[1])
    moments = cv2.moments(frame.pixels)
    assert frame.lens(CAMERA).project(point) == pytest.approx(
        [moments[it] / moments["m00"] for it in ("m10", "m01")], abs=0.05
    )


def test_another_shape_may_be_a_crop_and_is_refused():
    with pytest.raises(UserError, match="another shape"):
        CameraFrame(np.zeros((720, 1280), np.uint8), "grey").lens(CAMERA)


def test_a_controller_finds_the_same_place_in_a_larger_bgr_frame(run, workcell, clear_frames):
    controller = Controller(run / "encoder.onnx", run / "policy.onnx", workcell.camera, workcell.mount_from_camera)
    larger = CameraFrame(cv2.resize(clear_frames[0][..., ::-1], (960, 720), interpolation=cv2.INTER_CUBIC), "bgr")
    to_stored, resized = (
        transform(controller.see(it).camera_from_part, workcell.part.centre) for it in (clear_frames[0], larger)
    )
    assert resized == pytest.approx(to_stored, abs=0.015)
    assert controller.see(larger).camera == workcell.camera.scaled(2)


def test_the_fastest_provider_comes_first(monkeypatch):
    cpu, cuda, tensorrt = (f"{it}ExecutionProvider" for it in ("CPU", "CUDA", "Tensorrt"))
    assert best_providers(["AzureExecutionProvider", cpu, cuda, tensorrt]) == [tensorrt, cuda, cpu]
    monkeypatch.setenv("SIM2REAL_PROVIDER", "CUDA")
    assert best_providers([tensorrt, cuda, cpu]) == [cuda, cpu]
    with pytest.raises(UserError, match="has only cpu"):
        best_providers([cpu])
