import cv2
import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.depth import DepthFiles, depth_files

RGB = np.full((4, 6, 3), 9, np.uint8)
COUNTS = np.full((4, 6), 8000, np.uint16)


def saved(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)
    return path


@pytest.mark.parametrize(("photo", "depth"), [("a.jpg", "depth/a.png"), ("rgb/a.png", "depth/a.png")])
def test_depth_is_found_by_its_name_and_scaled_by_the_camera_file(photo, depth, tmp_path):
    saved(tmp_path / depth, COUNTS)
    (tmp_path / "camera.json").write_text('{"Depth_Scale": 0.1}')
    picture, metres = depth_files("rgbd", tmp_path / "camera.json").read(saved(tmp_path / photo, RGB), RGB)
    assert picture is RGB
    assert metres == pytest.approx(0.8)


def test_floats_are_metres_and_may_stand_alone(tmp_path):
    path = saved(tmp_path / "a.tiff", np.array([[0.7, np.nan, np.inf, -1, 0.9, 0.9]] * 4, np.float32))
    picture, depth = DepthFiles(0.1, alone=True).read(path, RGB)
    assert depth[0] == pytest.approx([0.7, 0, 0, 0, 0.9, 0.9])
    assert picture[0, :2, 0].tolist() == [255, 0]
    with pytest.raises(UserError, match="has no depth image"):
        DepthFiles(1, alone=False).read(path, RGB)


@pytest.mark.parametrize(
    ("stored", "scale", "message"),
    [(RGB, 1, "not as colours"), (COUNTS[1:], 1, "not the size"), (COUNTS, 0.001, "0.008 m away")],
)
def test_what_would_be_misread_is_refused(stored, scale, message, tmp_path):
    saved(tmp_path / "depth/a.png", stored)
    with pytest.raises(UserError, match=message):
        DepthFiles(scale, alone=False).read(tmp_path / "a.jpg", RGB)
