from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.patches import Patches, occluder, without_part
from perception.adapt.photos import Photo, Sighting, list_photos, split_photos
from perception.adapt.self_training import redraw
from perception.errors import UserError
from perception.formats.images import write_image
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou
from perception.runtime.maps import Optics


@pytest.fixture
def sighted(mesh, rng):
    """A black photo with the part in white."""
    camera, pose = Camera(320, 240, 400.0, 400.0, 150.0, 125.0), rigid(random_rotation(rng), np.array([0.1, 0.05, 0.6]))
    rgb = np.dstack([draw_depth(mesh.part, pose, camera) > 0] * 3) * np.uint8(255)
    return Photo(rgb, camera), Sighting(0, pose, 1.0, np.ones((24, 24), np.float32))


def test_redrawn_labels_lie_on_the_part(sighted, mesh):
    for frame in redraw(*sighted, mesh.part, Optics(96, 0.9, 17)):
        assert iou(frame.instances[0].visible, frame.rgb[..., 0] > 127) > 0.93


def test_backgrounds_have_the_part_painted_out(sighted, mesh):
    assert sighted[0].rgb.any()
    assert not without_part(*sighted, mesh.part).any()


def test_what_was_mistaken_for_the_part_is_shown_more_often(sighted, mesh, rng):
    photo, sighting = sighted
    photo.rgb[20:40, 20:40] = (255, 0, 0)

    def share_with_it(decoys):
        patches = Patches([photo], [replace(sighting, decoys=decoys)], mesh.part)
        return np.mean([patches.draw(48, rng)[0][..., 0].mean() > 20 for _ in range(200)])

    assert share_with_it(np.tile([30.0, 30, 20], (20, 1))) > 0.2 > 0.05 > share_with_it(np.zeros((0, 3)))


@pytest.mark.parametrize("side", [16, 64])
def test_occluders_hide_anything_from_little_to_most_of_a_part_of_any_size(side, rng):
    visible = np.zeros((96, 96), np.float32)
    visible[10 : 10 + side, 20 : 20 + side] = 1
    hidden = np.array([occluder(visible, rng)[visible > 0].mean() for _ in range(200)])
    assert np.mean(hidden < 0.25) > 0.2
    assert np.mean(hidden > 0.5) > 0.2
    assert hidden.max() < 0.99
    assert occluder(0 * visible, rng).shape == (96, 96)


def test_scoring_photos_are_kept_from_training_when_there_are_enough():
    training, scoring = split_photos(list(range(100)))
    assert len(scoring) == 15
    assert sorted(training + scoring) == list(range(100))
    assert split_photos([1, 2]) == ([1, 2], [1, 2])


def test_test_folders_and_label_images_never_count_as_photos(tmp_path):
    for name in ("unlabelled/a.png", "test/000001/rgb/a.png", "scene/mask_visib/a.png", "scene/depth/a.png"):
        write_image(tmp_path / name, np.zeros((4, 4, 3), np.uint8))
    assert list_photos(tmp_path) == [tmp_path / "unlabelled/a.png"]
    with pytest.raises(UserError, match="only test images"):
        list_photos(tmp_path / "scene")
