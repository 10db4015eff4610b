from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.cut_paste import Patches, occluder, without_part
from perception.adapt.pseudo_labelling import redraw, survey
from perception.data.augment import AugmentConfig
from perception.data.photos import Photo, PseudoLabel, list_photos, load_photos, split_photos
from perception.data.samples import SampleMaker
from perception.errors import UserError
from perception.formats.images import write_image
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid, transform
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou
from perception.runtime import load_pose_estimator, read_camera
from perception.runtime.pose.maps import InputSpec


@pytest.fixture
def sighted(mesh, rng):
    """A black photo with the part in white."""
    camera, pose = Camera(320, 240, 400.0, 400.0, 150.0, 125.0), rigid(random_rotation(rng), np.array([0.1, 0.05, 0.6]))
    rgb = np.dstack([draw_depth(mesh.part, pose, camera) > 0] * 3) * np.uint8(255)
    return Photo(rgb, camera), PseudoLabel(0, pose, 1.0, np.ones((24, 24), np.float32))


def test_redrawn_labels_lie_on_the_part(sighted, mesh):
    for frame in redraw(*sighted, mesh.part, InputSpec(96, 0.9, 17)):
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

    assert share_with_it(np.tile([30.0, 30, 20, 0.5], (20, 1))) > 0.2 > 0.05 > share_with_it(np.zeros((0, 4)))


def test_decoys_are_framed_like_the_part_and_the_most_convincing_come_most(sighted, mesh, rng):
    photo, sighting = sighted
    photo.rgb[20:40, 60:80], photo.rgb[200:220, 20:40] = (255, 0, 0), (0, 255, 0)
    decoys = np.array([[70.0, 30, 20, 0.85], [30, 210, 20, 0.05]])
    patches = Patches([photo], [replace(sighting, decoys=decoys)], mesh.part)
    maker = SampleMaker([mesh.part], 48, AugmentConfig(roll_deg=0), patches, 0, 0)
    views = np.array([maker.decoy_view(*patches.decoy(rng), 0.5, rng) for _ in range(200)]) > 127
    squares = views.any(axis=3)
    upright = squares.any(axis=1).sum(axis=1) * squares.any(axis=2).sum(axis=1)
    assert np.all(squares.sum(axis=(1, 2)) >= upright - 4), "roll_deg is 0, so only a corner may be missing"
    assert views[:, 24, 24, :2].mean(axis=0) == pytest.approx([0.9, 0.1], abs=0.06)
    assert np.median(views.any(axis=3).mean(axis=(1, 2))) == pytest.approx(0.5**2, rel=0.15)


def test_a_survey_keeps_the_earlier_decoys_and_never_takes_the_part_for_one(run, rng):
    estimator = load_pose_estimator(run / "encoder.onnx")
    photos = load_photos(run / "stand_in/unlabelled", read_camera(run / "stand_in/camera.json"), 4)
    first = survey(estimator, photos, [], rng)
    assert sum(len(sighting.decoys) for sighting in first) > 0
    for before, after in zip(first, survey(estimator, photos, first, rng), strict=True):
        assert np.array_equal(after.decoys[: len(before.decoys)], before.decoys)
        camera, centre = photos[after.photo].camera, transform(after.camera_from_part, estimator.part.centre)
        gaps = np.linalg.norm(after.decoys[:, :2] - camera.project(centre), axis=1)
        assert np.all(gaps > 0.6 * camera.fx * estimator.part.diameter / centre[2])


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
