from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.context import PhaseContext
from perception.adapt.labelling_round import label_photos
from perception.adapt.learned_texture import LearnedTexture
from perception.adapt.pseudo_labelling import PseudoLabelling
from perception.adapt.pseudo_labels import labelled_views
from perception.adapt.schedule import is_round_due
from perception.adapt.viewpoint_sampling import ViewpointSampler
from perception.data.config import PhotoConfig
from perception.data.photos import ENOUGH_PHOTOS, load_photos
from perception.geometry.poses import rigid, rotation_from_vector, transform
from perception.metrics.pose import iou
from perception.runtime import load_pose_estimator, read_camera
from perception.runtime.pose.maps import InputSpec


def test_rendered_labels_lie_on_the_part(labelled_photo, mesh):
    photo, label = labelled_photo
    for view in labelled_views(photo, label.camera_from_part, label.mask, mesh.part, InputSpec(96, 0.9, 17)):
        assert iou(view.instances[0].visible, view.rgb[..., 0] > 127) > 0.93


def test_a_round_keeps_the_earlier_hard_negatives_and_never_takes_the_part_for_one(run, rng):
    estimator = load_pose_estimator(run / "encoder.onnx")
    photos = load_photos(run / "stand_in/unlabelled", read_camera(run / "stand_in/camera.json"), 4)
    first_round = label_photos(estimator, photos, [], rng)
    second_round = label_photos(estimator, photos, first_round, rng)
    assert sum(len(label.hard_negatives) for label in first_round) > 0
    for before, after in zip(first_round, second_round, strict=True):
        assert np.array_equal(after.hard_negatives[: len(before.hard_negatives)], before.hard_negatives)
        camera = photos[after.photo_index].camera
        centre = transform(after.camera_from_part, estimator.part.centre)
        apparent_diameter = camera.fx * estimator.part.diameter / centre[2]
        distances = np.linalg.norm(after.hard_negatives[:, :2] - camera.project(centre), axis=1)
        assert np.all(distances > 0.6 * apparent_diameter)


def test_a_round_is_due_once_at_its_step_and_late_if_the_first_was_jumped_over():
    assert [step for step in range(6) if is_round_due(step, [3, 8], last_round_step=-1)] == [3, 4, 5]
    assert [step for step in range(10) if is_round_due(step, [3, 8], last_round_step=3)] == [8]


def test_only_trusted_labels_are_trained_on_and_fewer_of_them_less_often(labelled_photo, batches_with):
    photo, label = labelled_photo
    config = PhotoConfig(pseudo_label_prob=1, unseen_view_prob=1)
    labels = [label] * 5 + [replace(label, confidence=0.1)] * 15
    batch = batches_with(PseudoLabelling(config), 200, [photo], labels)(0)
    assert 1 - batch["rendered"].mean() == pytest.approx(5 / ENOUGH_PHOTOS, abs=0.08)


def test_viewpoints_like_those_in_the_photos_are_kept_and_some_of_the_rest(mesh):
    def rotated_about_x(angle):
        return rigid(rotation_from_vector(np.array([angle, 0, 0])), np.array([0, 0, 5.0]))

    sampler = ViewpointSampler(mesh.part, [rotated_about_x(0), rotated_about_x(3)], min_prob=0.2)
    probabilities = [sampler.keep_prob(rotated_about_x(angle)) for angle in (0.1, 1.5, 2.9)]
    assert probabilities == pytest.approx([1, 0.2, 1], abs=0.01)


def test_with_enough_trusted_labels_renders_are_kept_by_their_viewpoint(labelled_photo, renders, rng):
    photo, label = labelled_photo
    poses = {index: renders.poses(index)[0].camera_from_part for index in range(len(renders)) if renders.poses(index)}
    photographed = min(poses)
    labels = [replace(label, camera_from_part=poses[photographed])] * ENOUGH_PHOTOS
    method = PseudoLabelling(PhotoConfig(unseen_view_prob=0))

    def kept(labels):
        hook = method.batch_hook(PhaseContext([photo], labels, renders.mesh, InputSpec(16, 0.9, 9)))
        return [index for index in poses if hook.accepts_render(renders, index, rng)]

    assert kept(labels[:-1]) == list(poses)
    with_enough = kept(labels)
    assert photographed in with_enough
    assert len(with_enough) < len(poses) / 2


def test_a_texture_learned_from_some_views_colours_others(dataset, rng):
    frames = [dataset[index] for index in range(len(dataset))]
    frames = [frame for frame in frames if frame.instances and frame.instances[0].visible.sum() > 200]
    texture = LearnedTexture(dataset.mesh.part, frames[4:])

    def chromaticity(frame):
        colours = frame.rgb[frame.instances[0].visible] + 1.0
        return colours / colours.sum(axis=1, keepdims=True)

    errors = []
    errors_of_one_colour = []
    for frame in frames[:4]:
        textured = texture.apply(replace(frame, rgb=np.zeros_like(frame.rgb)), rng)
        assert not textured.rgb[~frame.instances[0].visible].any()
        truth = chromaticity(frame)
        errors.append(np.abs(chromaticity(textured) - truth).mean())
        errors_of_one_colour.append(np.abs(truth.mean(axis=0) - truth).mean())
    assert np.mean(errors) < 0.6 * np.mean(errors_of_one_colour)
