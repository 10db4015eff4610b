import io
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import yaml

from perception.errors import UserError
from perception.formats.cameras import read_camera
from perception.geometry.camera import Camera

PLAIN = Camera(640, 480, 572.5, 573.25, 325.5, 242.0)


def ros_file(camera):
    matrices = {"camera_matrix": camera.matrix.ravel(), "distortion_coefficients": np.array(camera.distortion)}
    values = {key: {"rows": 1, "cols": len(it), "data": it.tolist()} for key, it in matrices.items()}
    return yaml.dump(
        {"image_width": camera.width, "image_height": camera.height, "distortion_model": "plumb_bob"} | values
    )


def ros_echo(camera):
    values = {"width": camera.width, "height": camera.height, "k": camera.matrix.ravel().tolist(), "binning_x": 0}
    values |= {
        "d": [*camera.distortion, 0, 0, 0],
        "distortion_model": "rational_polynomial",
        "header": {"frame_id": "a"},
    }
    return (yaml.dump(values) + "---\n") * 2


def opencv(suffix):
    def write(camera):
        storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
        values = {"image_width": camera.width, "image_height": camera.height, "calibration_time": "Monday"}
        for key, value in (
            values | {"cameraMatrix": camera.matrix, "distCoeffs": np.array([camera.distortion])}
        ).items():
            storage.write(key, value)
        return storage.releaseAndGetString()

    return write


def open3d(camera):
    matrix = {"intrinsic_matrix": camera.matrix.T.ravel().tolist(), "distortion": camera.distortion}
    return json.dumps({"width": camera.width, "height": camera.height} | matrix)


def table(delimiter, decimal="."):
    return lambda camera: "\n".join(delimiter.join(map(repr, row)) for row in camera.matrix.tolist()).replace(
        ".", decimal
    )


def savetxt(camera):
    np.savetxt(text := io.StringIO(), camera.matrix, header="K of camera 2")
    return text.getvalue()


def bop_scene(camera):
    return json.dumps({number: {"cam_K": camera.matrix.ravel().tolist()} for number in range(3)})


WHOLE = {"ros.yaml": ros_file, "echo.txt": ros_echo, "open3d.json": open3d, "bop.json": lambda it: json.dumps(vars(it))}
WHOLE |= {f"opencv{suffix}": opencv(suffix) for suffix in (".yml", ".xml", ".json")}
BARE = {"tabs.txt": table("\t"), "commas.csv": table(","), "excel.csv": table(";", ","), "savetxt.txt": savetxt}
BARE |= {"list.json": lambda it: json.dumps(it.matrix.tolist()), "scene_camera.json": bop_scene}


@pytest.mark.parametrize("name", WHOLE | BARE)
def test_any_camera_comes_back_from_each_form_however_it_was_saved(name, rng, tmp_path):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        size = rng.integers(200, 4000, 2)
        lens = rng.uniform(200, 3000, 2).tolist() + (size * rng.uniform(0.4, 0.6, 2)).tolist()
        camera = Camera(*size.tolist(), *lens, tuple((rng.normal(0, 0.05, 5) * (name in WHOLE)).tolist()))
        (tmp_path / name).write_text((WHOLE | BARE)[name](camera), encoding, newline=newline)
        assert read_camera(tmp_path / name, (1, 1) if name in WHOLE else tuple(size.tolist())) == camera


def test_a_matrix_in_numpys_own_format_is_read_and_a_pickle_is_not(tmp_path):
    np.save(tmp_path / "K.npy", PLAIN.matrix)
    assert read_camera(tmp_path / "K.npy", (640, 480)) == PLAIN
    np.save(tmp_path / "K.npy", PLAIN.matrix.astype(object))
    with pytest.raises(UserError, match="matrix of numbers"):
        read_camera(tmp_path / "K.npy", (640, 480))


@pytest.mark.parametrize("angle", ["hfov=90", "vfov=73.7398", "DFOV=102.6804"])
def test_a_field_of_view_is_enough(angle, tmp_path):
    (tmp_path / "c.yaml").write_text(f"{angle.replace('=', ': ')}\nwidth: 640\nheight: 480\n")
    for camera in (read_camera(angle, (640, 480)), read_camera(tmp_path / "c.yaml")):
        assert (camera.fx, camera.fy, camera.cx, camera.cy) == pytest.approx((320, 320, 319.5, 239.5), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        (table(" ")(PLAIN), None, "which image size"),
        (table(" ")(PLAIN), (1280, 960), "about 651x484, and these are 1280x960"),
        (table(" ")(PLAIN) + " 0 0 0", (640, 480), "12 numbers"),
        ("1 2 3\n4 5 6\n7 8 9", (640, 480), "not a camera matrix"),
        ("fov: 70", (640, 480), "hfov, vfov or dfov"),
        ("hfov: 1.2", (640, 480), "in degrees"),
        ("hfov: 70\nvfov: 43", (640, 480), "may be a crop"),
        (ros_file(PLAIN).replace("plumb_bob", "equidistant"), None, "equidistant"),
        (ros_echo(replace(PLAIN, distortion=(0, 0, 0, 0, 0, 0.1, 0, 0, 0, 0, 0))), None, "beyond OpenCV's"),
        (ros_echo(PLAIN).replace("binning_x: 0", "binning_x: 2"), None, "binned"),
        (ros_echo(replace(PLAIN, fx=0, fy=0)), None, "never calibrated"),
        (opencv(".xml")(PLAIN)[:200], None, "FileStorage"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, size, message, tmp_path):
    (tmp_path / "camera").write_text(text)
    with pytest.raises(UserError, match=message):
        read_camera(tmp_path / "camera", size)


@pytest.mark.parametrize("name", WHOLE | BARE)
def test_a_file_with_a_piece_missing_never_crashes_the_reader(name, rng, tmp_path):
    text, refused = (WHOLE | BARE)[name](PLAIN), 0
    for start in rng.integers(len(text), size=40):
        (tmp_path / name).write_text(text[:start] + text[start + rng.integers(1, 30) :])
        try:
            read_camera(tmp_path / name, (640, 480))
        except UserError as error:
            refused += name in str(error)
    assert refused > 5
