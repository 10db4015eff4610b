import numpy as np
import pytest

from perception.data.photos import list_adaptation_photos, split_photos
from perception.errors import UserError
from perception.formats.images import write_image


def test_scoring_photos_are_held_out_when_there_are_enough():
    training, scoring = split_photos(list(range(100)))
    assert len(scoring) == 15
    assert sorted(training + scoring) == list(range(100))
    assert split_photos([1, 2]) == ([1, 2], [1, 2])


def test_test_folders_and_label_images_never_count_as_photos(tmp_path):
    for name in ("unlabelled/a.png", "test/000001/rgb/a.png", "scene/mask_visib/a.png", "scene/depth/a.png"):
        write_image(tmp_path / name, np.zeros((4, 4, 3), np.uint8))
    assert list_adaptation_photos(tmp_path) == [tmp_path / "unlabelled/a.png"]
    with pytest.raises(UserError, match="only test images"):
        list_adaptation_photos(tmp_path / "scene")
