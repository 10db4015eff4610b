import cv2
import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.depth import DepthFiles, depth_files

RGB = np.full((4, 6, 3), 9, np.uint8)
DEPTH_COUNTS = np.full((4, 6), 8000, np.uint16)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)


@pytest.mark.parametrize("photo_name", ["a.jpg", "rgb/a.png"])
def test_depth_is_found_by_the_photos_name_and_scaled_by_the_camera_file(photo_name, tmp_path):
    save(tmp_path / photo_name, RGB)
    save(tmp_path / "depth/a.png", DEPTH_COUNTS)
    (tmp_path / "camera.json").write_text('{"Depth_Scale": 0.1}')

    image = depth_files("rgbd", tmp_path / "camera.json").read(tmp_path / photo_name, RGB)

    assert image.rgb is RGB
    assert image.depth == pytest.approx(0.8)


def test_floats_are_metres_and_a_depth_image_may_be_the_photo_itself(tmp_path):
    path = tmp_path / "a.tiff"
    row = [0.7, np.nan, np.inf, -1, 0.9, 0.9]
    save(path, np.array([row] * 4, np.float32))

    image = DepthFiles(scale=0.1, alone=True).read(path, RGB)

    assert image.depth[0] == pytest.approx([0.7, 0, 0, 0, 0.9, 0.9])
    assert image.rgb[0, 0, 0] == 255  # The nearest reading is drawn brightest,
    assert image.rgb[0, 1, 0] == 0  # and a missing one black.
    with pytest.raises(UserError, match="has no depth image"):
        DepthFiles(scale=1, alone=False).read(path, RGB)


@pytest.mark.parametrize(
    ("stored", "scale", "message"),
    [
        (RGB, 1, "not as colours"),
        (DEPTH_COUNTS[1:], 1, "not the size"),
        (DEPTH_COUNTS, 0.001, "0.008 m away"),
    ],
)
def test_a_depth_image_that_would_be_misread_is_refused(stored, scale, message, tmp_path):
    save(tmp_path / "depth/a.png", stored)
    with pytest.raises(UserError, match=message):
        DepthFiles(scale, alone=False).read(tmp_path / "a.jpg", RGB)
