"""The camera files of other tools, lens models, and the checks that every camera gets."""

import json

import cv2
import numpy as np
import pytest
import torch
import yaml
from scipy.io import savemat

from perception.encoder.lifting import _rays
from perception.errors import UserError
from perception.formats.cameras import read_camera
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import transform
from perception.runtime import load_pose_estimator

CAMERA = Camera(640, 480, 600.0, 601.0, 322.0, 238.0, (-0.28, 0.07, 0.001, 0.002, 0.0))
PLAIN = {"width": 640, "height": 480, "fx": 600, "fy": 601, "cx": 322, "cy": 238}
KALIBR = {
    "camera_model": "pinhole",
    "distortion_model": "radtan",
    "distortion_coeffs": [-0.28, 0.07, 0.001, 0.002],
    "intrinsics": [600, 601, 322, 238],
    "resolution": [640, 480],
}
MATLAB = {
    "IntrinsicMatrix": [[600, 0, 0], [0, 601, 0], [323, 239, 1]],
    "RadialDistortion": [-0.28, 0.07],
    "TangentialDistortion": [0.001, 0.002],
    "EstimateTangentialDistortion": True,
    "ImageSize": [480, 640],
}
REALSENSE_STREAM = """ Intrinsic of "{}" / {}x480 / {{RGB8}}
  Width:      \t{}
  Height:     \t480
  PPX:        \t322
  PPY:        \t238
  Fx:         \t{}
  Fy:         \t601
  Distortion: \tInverse Brown Conrady
  Coeffs:     \t-0.28  \t0.07  \t0.001  \t0.002  \t0
  FOV (deg):  \t56.1 x 43.5

"""
TEXTS = {
    "kalibr.yaml": yaml.safe_dump({"cam0": KALIBR}),
    "cameras.txt": "# 2\n1 OPENCV 640 480 600 601 322 238 -0.28 0.07 0.001 0.002\n2 PINHOLE 64 48 60 60 32 24",
    "matlab.json": json.dumps(MATLAB),
    "listing.txt": "".join(
        REALSENSE_STREAM.format(name, width, width, fx)
        for name, width, fx in [("Depth", 640, 380), ("Color", 848, 610), ("Color", 640, 600)]
    ),
    "printed.txt": "[ 640x480  p[322 238]  f[600 601]  Inverse Brown Conrady [-0.28 0.07 0.001 0.002 0] ]",
    "nested.json": json.dumps({"intrinsics": PLAIN, "distortion": {"k1": -0.28, "k2": 0.07, "p1": 1e-3, "p2": 2e-3}}),
    "height_first.json": json.dumps({"K": CAMERA.matrix.tolist(), "size": [480, 640], "dist_coefs": CAMERA.distortion}),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(values, name="camera.json", size=(640, 480)):
        (tmp_path / name.partition("#")[0]).write_text(values if isinstance(values, str) else json.dumps(values))
        return read_camera(tmp_path / name, size)

    return write_and_read


@pytest.mark.parametrize("name", TEXTS)
def test_each_tools_text_gives_the_same_camera(name, read):
    assert read(TEXTS[name], name) == CAMERA
    assert read(TEXTS[name].replace("\n", "\r\n"), name) == CAMERA


def test_binary_files_give_it_too(tmp_path):
    views = np.array([np.zeros(2), None], object)
    np.savez(tmp_path / "a.npz", ret=0.2, mtx=CAMERA.matrix, dist=[CAMERA.distortion], rvecs=views)
    savemat(tmp_path / "b.mat", {"params": MATLAB})
    savemat(tmp_path / "c.mat", {"fc": [600, 601], "cc": [322, 238], "kc": CAMERA.distortion, "nx": 640, "ny": 480})
    for name in ("a.npz", "b.mat", "c.mat"):
        assert read_camera(tmp_path / name, (640, 480)) == CAMERA


def test_one_of_several_cameras_is_chosen_by_size_or_by_name(read):
    def section(name, fx, cx, cy):
        return f"[{name}]\nfx={fx}\nfy={fx}\ncx={cx}\ncy={cy}\nk1=-0.17\nk2=0.02\n\n"

    zed = section("LEFT_CAM_HD", 700, 640, 360) + section("RIGHT_CAM_HD", 702, 640, 360)
    zed += section("LEFT_CAM_VGA", 350, 336, 188) + "[STEREO]\nBaseline=120\n"
    assert read(zed, "SN1.conf", (1280, 720)) == Camera(1280, 720, 700, 700, 640, 360, (-0.17, 0.02, 0, 0, 0))
    assert read(zed, "SN1.conf#RIGHT_CAM_HD", None).fx == 702

    stereo = yaml.safe_dump({"cam0": KALIBR | {"intrinsics": [610, 611, 322, 238]}, "cam1": KALIBR})
    with pytest.raises(UserError, match="has the cameras cam0, cam1"):
        read(stereo, "chain.yaml")
    assert read(stereo, "chain.yaml#cam1") == CAMERA


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cx": 960, "cy": 540}, "about 1920x1080"),
        ({"cx": 0, "cy": 0}, "corner"),
        ({"cx": 0.5, "cy": 0.5}, "corner"),
        ({"fx": 4.0, "fy": 4.0}, "in pixels"),
        ({"radial": [-0.28, 0.07]}, "has radial"),
        ({"lens": {"my_distortion": [-0.28]}}, "has lens"),
        ({"model": "ftheta", "coeffs": [0.9, 0, 0, 0, 0]}, "ftheta"),
    ],
)
def test_an_implausible_camera_is_refused(changes, message, read):
    with pytest.raises(UserError, match=message):
        read(PLAIN | changes)


def test_doubtful_cameras_get_a_warning(read, capsys):
    read(PLAIN | {"D": [-0.04, 0.01, 0, 0]})
    assert "distortion_model: fisheye" in capsys.readouterr().err
    read(PLAIN | {"cx": 424})
    assert "about 848x476" in capsys.readouterr().err
    read(PLAIN | {"D": [-0.04, 0.01, 0, 0], "distortion_model": "radtan"}, "named.json")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("seed", range(10))
def test_a_fisheye_lens_projects_as_in_opencv(seed, read):
    rng = np.random.default_rng(seed)
    focal = rng.uniform(320, 500)
    terms = rng.normal(0, [0.02, 0.005, 0.002, 0.0003])
    camera = read(PLAIN | {"fx": focal, "fy": focal, "D": terms.tolist(), "distortion_model": "equidistant"})
    pixels = pixel_centres((30, 40), 16).reshape(-1, 2)
    rays = cv2.convertPointsToHomogeneous(cv2.fisheye.undistortPoints(pixels[None], camera.matrix, terms)[0])[:, 0]
    is_in_range = np.linalg.norm(rays, axis=1) < 1 / np.cos(np.radians(75))
    assert np.abs(camera.project(rays) - pixels)[is_in_range].max() < 0.5
    for own_rays in (camera.rays(pixels), _rays(torch.tensor(pixels), camera).numpy()):
        assert np.abs(camera.project(own_rays) - pixels)[is_in_range].max() < 0.5


def test_a_released_encoder_finds_the_part_through_a_fisheye_lens(run, clear_frames, workcell, read):
    frame, _, _ = clear_frames
    pinhole = workcell.camera
    values = {key: value for key, value in vars(pinhole).items() if key != "distortion"}
    fisheye = read(values | {"D": [-0.5, 0, 0, 0], "distortion_model": "fisheye", "fx": 900, "fy": 900})
    in_pinhole = pinhole.project(fisheye.rays(pixel_centres(frame.shape[:2]))).astype(np.float32)
    photo = cv2.remap(frame, in_pinhole, None, cv2.INTER_LINEAR)
    assert len(fisheye.distortion) == 8

    estimator = load_pose_estimator(run / "encoder.onnx")
    estimates = [estimator.estimate_pose(photo, fisheye), estimator.estimate_pose(frame, pinhole)]
    found, expected = (transform(estimate.camera_from_part, estimator.part.centre) for estimate in estimates)
    assert found == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("name", TEXTS)
def test_a_damaged_text_gives_a_camera_or_a_message(name, read):
    rng = np.random.default_rng(0)
    messages = 0
    for _ in range(60):
        text = TEXTS[name]
        start = rng.integers(len(text))
        damaged = text[:start] + rng.choice(["", "x", "-", " 1e999 ", "\n", "["]) + text[start + rng.integers(1, 30) :]
        try:
            camera = read(damaged, name)
        except UserError:
            messages += 1
        else:
            assert np.isfinite([camera.fx, camera.fy, camera.cx, camera.cy, *camera.distortion]).all()
    assert messages > 10
