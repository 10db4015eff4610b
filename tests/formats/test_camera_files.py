"""One camera, in the forms that calibration tools, ROS and people write."""

import io
import json
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
import yaml

from perception.errors import UserError
from perception.formats import cameras
from perception.formats.camera_files import stored_camera
from perception.formats.cameras import CameraFile, read_camera, write_camera
from perception.formats.photo_cameras import photos_camera
from perception.geometry.camera import Camera

SIZE = (640, 480)
CAMERA = Camera(640, 480, 572.5, 573.25, 325.5, 242.0)


def ros_calibration_file(camera):
    return yaml.dump(
        {
            "image_width": camera.width,
            "image_height": camera.height,
            "distortion_model": "plumb_bob",
            "camera_matrix": {"rows": 3, "cols": 3, "data": camera.matrix.ravel().tolist()},
            "distortion_coefficients": {"rows": 1, "cols": 5, "data": list(camera.distortion)},
        }
    )


def ros_topic_echo(camera):
    message = {
        "header": {"frame_id": "camera"},
        "width": camera.width,
        "height": camera.height,
        "k": camera.matrix.ravel().tolist(),
        "d": [*camera.distortion, 0, 0, 0],
        "distortion_model": "rational_polynomial",
        "binning_x": 0,
    }
    return (yaml.dump(message) + "---\n") * 2


def opencv_file(camera, suffix):
    storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    storage.write("image_width", camera.width)
    storage.write("image_height", camera.height)
    storage.write("calibration_time", "Monday")
    storage.write("cameraMatrix", camera.matrix)
    storage.write("distCoeffs", np.array([camera.distortion]))
    return storage.releaseAndGetString()


def open3d_file(camera):
    return json.dumps(
        {
            "width": camera.width,
            "height": camera.height,
            "intrinsic_matrix": camera.matrix.T.ravel().tolist(),
            "distortion": camera.distortion,
        }
    )


def bop_camera_file(camera):
    return json.dumps(vars(camera))


def bop_scene_file(camera):
    return json.dumps({image_id: {"cam_K": camera.matrix.ravel().tolist()} for image_id in range(3)})


def matrix_table(camera, delimiter=" ", decimal_mark="."):
    rows = [delimiter.join(repr(entry) for entry in row) for row in camera.matrix.tolist()]
    return "\n".join(rows).replace(".", decimal_mark)


def matrix_from_savetxt(camera):
    text = io.StringIO()
    np.savetxt(text, camera.matrix, header="K of camera 2")
    return text.getvalue()


def matrix_as_json(camera):
    return json.dumps(camera.matrix.tolist())


# Each form's file name, and the function that makes its text.
COMPLETE_FORMS = {
    "ros.yaml": ros_calibration_file,
    "echo.txt": ros_topic_echo,
    "open3d.json": open3d_file,
    "bop.json": bop_camera_file,
    "opencv.yml": partial(opencv_file, suffix=".yml"),
    "opencv.xml": partial(opencv_file, suffix=".xml"),
    "opencv.json": partial(opencv_file, suffix=".json"),
}
MATRIX_ONLY_FORMS = {
    "tabs.txt": partial(matrix_table, delimiter="\t"),
    "commas.csv": partial(matrix_table, delimiter=","),
    "excel.csv": partial(matrix_table, delimiter=";", decimal_mark=","),
    "savetxt.txt": matrix_from_savetxt,
    "list.json": matrix_as_json,
    "scene_camera.json": bop_scene_file,
}
FORMS = COMPLETE_FORMS | MATRIX_ONLY_FORMS

ENCODINGS_AND_NEWLINES = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


def random_camera(rng):
    width, height = rng.integers(200, 4000, 2).tolist()
    fx, fy = (max(width, height) * rng.uniform(0.2, 3, 2)).tolist()
    cx = width * rng.uniform(0.4, 0.6)
    cy = height * rng.uniform(0.4, 0.6)
    return Camera(width, height, fx, fy, cx, cy)


@pytest.mark.parametrize("name", COMPLETE_FORMS)
def test_a_complete_form_gives_the_camera_at_its_own_size_however_it_was_saved(name, rng, tmp_path):
    path = tmp_path / name
    for encoding, newline in ENCODINGS_AND_NEWLINES:
        distortion = tuple(rng.normal(0, 0.05, 5).tolist())
        camera = replace(random_camera(rng), distortion=distortion)
        path.write_text(FORMS[name](camera), encoding, newline=newline)

        assert CameraFile(path).size is not None
        assert read_camera(path, size=(1, 1)) == camera


@pytest.mark.parametrize("name", MATRIX_ONLY_FORMS)
def test_a_matrix_gives_the_camera_at_the_given_size_however_it_was_saved(name, rng, tmp_path):
    path = tmp_path / name
    for encoding, newline in ENCODINGS_AND_NEWLINES:
        camera = random_camera(rng)
        path.write_text(FORMS[name](camera), encoding, newline=newline)

        assert CameraFile(path).size is None
        assert read_camera(path, size=(camera.width, camera.height)) == camera


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_written_camera_round_trips_after_an_editor_has_saved_it(encoding, tmp_path):
    camera = replace(CAMERA, distortion=(0.1, 0.2, 0.0, 0.0, 0.3))
    path = tmp_path / "camera.json"
    write_camera(path, camera)
    path.write_text(path.read_text(), encoding=encoding)
    assert read_camera(path) == camera


def test_a_matrix_in_numpys_own_format_is_read_and_a_pickle_is_not(tmp_path):
    path = tmp_path / "K.npy"
    np.save(path, CAMERA.matrix)
    assert read_camera(path, SIZE) == CAMERA

    np.save(path, CAMERA.matrix.astype(object))
    with pytest.raises(UserError, match="matrix of numbers"):
        read_camera(path, SIZE)


@pytest.mark.parametrize(("key", "degrees"), [("hfov", 90), ("vfov", 73.7398), ("DFOV", 102.6804)])
def test_a_field_of_view_is_enough_as_an_argument_or_in_a_file(key, degrees, tmp_path):
    (tmp_path / "camera.yaml").write_text(f"{key}: {degrees}\nwidth: 640\nheight: 480\n")
    from_argument = read_camera(f"{key}={degrees}", SIZE)
    from_file = read_camera(tmp_path / "camera.yaml")

    for camera in (from_argument, from_file):
        assert (camera.fx, camera.fy, camera.cx, camera.cy) == pytest.approx((320, 320, 319.5, 239.5), abs=1e-3)


def test_a_parsed_file_gives_its_size_and_its_camera_without_being_read_again(tmp_path):
    path = tmp_path / "camera.json"
    write_camera(path, CAMERA)
    camera_file = CameraFile(path)
    path.unlink()

    assert camera_file.size == SIZE
    assert camera_file.camera() == CAMERA


def test_pairing_photos_with_their_camera_parses_its_file_once(tmp_path, monkeypatch):
    path = tmp_path / "camera.json"
    write_camera(path, CAMERA)
    parsed = []

    def record_and_parse(path):
        parsed.append(path)
        return stored_camera(path)

    monkeypatch.setattr(cameras, "stored_camera", record_and_parse)

    assert photos_camera(path, photos=[]) == CAMERA
    assert parsed == [path]


def bop_camera_file_with(**changes):
    return json.dumps(vars(CAMERA) | changes)


WITH_THIN_PRISM = replace(CAMERA, distortion=(*CAMERA.distortion, 0, 0, 0, 0.01))
UNCALIBRATED = replace(CAMERA, fx=0, fy=0)


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        pytest.param(matrix_table(CAMERA), None, "which image size", id="no size"),
        pytest.param(matrix_table(CAMERA), (1280, 960), "about 651x484, and these are 1280x960", id="another size"),
        pytest.param(matrix_table(CAMERA) + " 0 0 0", SIZE, "12 numbers", id="too many numbers"),
        pytest.param("1 2 3\n4 5 6\n7 8 9", SIZE, "not a camera matrix", id="another matrix"),
        pytest.param("fov: 70", SIZE, "hfov, vfov or dfov", id="angle without a direction"),
        pytest.param("hfov: 1.2", SIZE, "in degrees", id="radians"),
        pytest.param("hfov: 70\nvfov: 43", SIZE, "may be a crop", id="angles of another aspect ratio"),
        pytest.param(
            ros_calibration_file(replace(CAMERA, distortion=(0.1, 0, 0, 0, 0))).replace("plumb_bob", "division"),
            None,
            "division",
            id="other model",
        ),
        pytest.param(ros_topic_echo(WITH_THIN_PRISM), None, "beyond OpenCV's", id="thin prism"),
        pytest.param(ros_topic_echo(CAMERA).replace("binning_x: 0", "binning_x: 2"), None, "binned", id="binning"),
        pytest.param(ros_topic_echo(UNCALIBRATED), None, "never calibrated", id="uncalibrated"),
        pytest.param(opencv_file(CAMERA, ".xml")[:200], None, "FileStorage", id="cut short"),
        pytest.param(bop_camera_file_with(fx=None), None, "wrong value", id="null"),
        pytest.param(bop_camera_file_with(fx=-1), None, "focal length", id="negative focal length"),
        pytest.param(bop_camera_file_with(distortion=[1]), None, "k1", id="one coefficient"),
    ],
)
def test_an_ambiguous_or_wrong_file_is_refused_with_the_cause(text, size, message, tmp_path):
    (tmp_path / "camera").write_text(text)
    with pytest.raises(UserError, match=message):
        read_camera(tmp_path / "camera", size)


@pytest.mark.parametrize("name", FORMS)
def test_a_file_with_a_piece_missing_never_crashes_the_reader(name, rng, tmp_path):
    text = FORMS[name](CAMERA)
    path = tmp_path / name
    messages = []
    for start in rng.integers(len(text), size=40):
        end = start + rng.integers(1, 30)
        path.write_text(text[:start] + text[end:])
        try:
            read_camera(path, SIZE)
        except UserError as error:
            messages.append(str(error))

    assert len(messages) > 5
    assert all(name in message for message in messages)
