from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from perception.adapt import CycleGAN
from perception.adapt.context import FramePhaseContext, StepLogger
from perception.adapt.frame_pseudo_labelling import FramePseudoLabelling
from perception.adapt.frame_pseudo_labels import FramePseudoLabel, is_on_what_moved, label_frames
from perception.adapt.real_backgrounds import RealBackgrounds, clean_backgrounds
from perception.data.augment import AugmentConfig
from perception.data.background_subtraction import subtract_background
from perception.data.config import PhotoConfig
from perception.data.frame_batches import FrameBatches
from perception.data.frame_photos import load_frame_photos
from perception.data.frames import FolderFrames
from perception.encoder.pose import NetworkConfig
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.formats.visuomotor_spec import VisuomotorSpec

SPEC = VisuomotorSpec(64, 48, "rgb", ["object"], [])


@pytest.fixture(scope="module")
def photos(disc_photos):
    return load_frame_photos(disc_photos[0], SPEC, 100)


def is_red(images):
    return (images[..., 0] > 170) & (images[..., 1] < 90)


def pseudo_label(keypoints, masks, confidence=1.0):
    count = len(keypoints)
    return FramePseudoLabel(
        np.array(keypoints, float), np.ones(count), np.full(count, confidence), masks, np.zeros(0), confidence
    )


def mask_around(centre):
    distances = np.linalg.norm(np.stack(np.meshgrid(np.arange(16), np.arange(12)), -1) * 4 + 1.5 - centre, axis=2)
    return (distances < 6).astype(np.float32)


def test_a_fixed_camera_gives_its_background_away_at_any_exposure(photos, room, rng):
    gains = rng.uniform(0.8, 1.1, len(photos))
    scenes = subtract_background(
        [(photo.rgb * gain).astype(np.uint8) for photo, gain in zip(photos, gains, strict=True)]
    )
    for photo, scene, gain in zip(photos, scenes, gains, strict=True):
        assert np.abs(scene.background - room * gain).max() < 8
        assert (scene.foreground != is_red(photo.rgb)).sum() < 10


def test_a_moving_camera_has_no_static_background(photos):
    assert subtract_background([np.roll(photo.rgb, 5 * index, axis=1) for index, photo in enumerate(photos)]) is None


def test_backgrounds_show_no_part_with_a_fixed_camera_or_with_pseudo_labels(photos, disc_photos):
    assert not is_red(np.array(clean_backgrounds(photos, []))).any()
    of_moving_camera = [replace(photo, scene=None) for photo in photos]
    assert clean_backgrounds(of_moving_camera, []) == []
    labels = [pseudo_label([centre], mask_around(centre)[None]) for centre in disc_photos[1]]
    assert not is_red(np.array(clean_backgrounds(of_moving_camera, labels))).any()


def test_an_arm_that_never_moves_is_painted_out_too(photos, disc_photos):
    arm = np.array([30, 20])
    with_arm = []
    for photo in photos:
        images = [photo.rgb.copy(), photo.scene.background.copy()]
        for image in images:
            image[18:23, 28:33] = (220, 40, 40)
        with_arm.append(replace(photo, rgb=images[0], scene=photo.scene._replace(background=images[1])))
    labels = [
        pseudo_label([centre, arm], np.array([mask_around(centre), mask_around(arm)])) for centre in disc_photos[1]
    ]
    assert is_red(np.array(clean_backgrounds(with_arm, []))).any(axis=(1, 2)).all()
    assert not is_red(np.array(clean_backgrounds(with_arm, labels))).any()


def test_labels_stay_true_in_batches_of_pasted_and_pseudo_labelled_frames(make_folder, photos, disc_photos):
    source = FolderFrames(make_folder(masks=True, count=20), "rgb", 64)
    labels = [pseudo_label([centre], mask_around(centre)[None]) for centre in disc_photos[1]]
    labels[0] = pseudo_label([[0, 0]], mask_around([0, 0])[None], confidence=0.1)
    config = PhotoConfig(background_prob=1, pseudo_label_prob=0.8, hard_negative_prob=0.2)
    phase = FramePhaseContext(photos, labels, SPEC)
    hooks = [RealBackgrounds(config).frame_hook(phase), FramePseudoLabelling(config).frame_hook(phase)]
    augment = AugmentConfig(blur_prob=0, jpeg_prob=0, shift=0.03)
    batch = FrameBatches(source, range(20), augment, 10, 200, hooks=hooks)(0)

    is_absent = np.isnan(batch["keypoints"][:, 0, 0])
    assert 20 < is_absent.sum() < 60
    assert not is_red(batch["image"][is_absent]).any()
    shows_a_red_disc = is_red(batch["image"]).sum(axis=(1, 2)) > 40  # Some renders are camouflaged.
    assert shows_a_red_disc[~is_absent & ~batch["rendered"]].all()
    assert (shows_a_red_disc & batch["rendered"]).sum() > 30
    for image, keypoint in zip(batch["image"][shows_a_red_disc], batch["keypoints"][shows_a_red_disc, 0], strict=True):
        np.testing.assert_allclose(np.argwhere(is_red(image)).mean(axis=0)[::-1], keypoint, atol=0.6)
    assert (batch["image"][batch["rendered"]].std(axis=3).mean(axis=(1, 2)) > 10).all()  # None is grey any more.


def test_a_keypoint_off_the_foreground_is_not_on_what_moved(photos, disc_photos):
    centre = disc_photos[1][0]
    assert is_on_what_moved(centre, photos[0])
    assert not is_on_what_moved(centre + 12, photos[0])
    assert is_on_what_moved(centre + 12, replace(photos[0], scene=None))


def test_an_encoder_that_gives_one_answer_to_every_photo_is_not_trusted(photos):
    encoder = VisuomotorEncoder(NetworkConfig("test_resnet", False, 16), VisuomotorSpec(64, 48, "rgb", [], ["x"]))
    with torch.no_grad():
        encoder.label_head[-1].weight.zero_()
    assert max(label.confidence for label in label_frames(encoder, photos)) < 0.01


def test_a_halo_that_the_generator_paints_around_the_part_is_not_trained_on():
    mask = torch.zeros(1, 48, 64)
    mask[:, 20:28, 30:38] = 1
    images = (0.4 + 0.5 * mask)[:, None].repeat(1, 3, 1, 1)

    def brighten_and_ring(images, _):
        is_part = (images > 0.7).float()
        return images + 0.05 - 0.4 * (torch.nn.functional.max_pool2d(is_part, 7, 1, 3) - is_part)

    method = CycleGAN(prob=1, start=0)
    method._translate = brighten_and_ring
    batch = {"rendered": torch.tensor([True]), "object_mask": mask}
    step = SimpleNamespace(progress=0.5, batch=batch, generator=torch.Generator(), logger=StepLogger(print))
    torch.testing.assert_close(method.restyle(images, step), images + 0.05, atol=0.02, rtol=0)
