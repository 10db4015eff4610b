"""A training image's instance masks, blur and depth."""

from dataclasses import replace

import numpy as np
import pytest

from perception.adapt.pseudo_labels import labelled_views
from perception.data.augment import AugmentConfig
from perception.data.compositing import lens_blur
from perception.data.depth_noise import DepthNoiseConfig
from perception.data.hooks import BatchHook, Occluder
from perception.data.photos import Photo
from perception.data.samples import SampleMaker
from perception.data.warps import WarpedFrame, Warper
from perception.formats.bop import Frame, Instance
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid, transform
from perception.geometry.raster import draw_depth
from perception.runtime.pose.maps import InputSpec, mask_centroids

WARPER = Warper(64, AugmentConfig().narrowed(0))


class CoverLeftHalf(BatchHook):
    def occluder(self, visible, range_width, rng):
        alpha = np.zeros_like(visible)
        alpha[:, :32] = 1
        return Occluder(np.zeros((64, 64, 3), np.uint8), alpha)


def view_of(part, span, rng):
    """An unwarped frame with the part in its middle, 0.6 m away."""
    camera = Camera.centred(64, 64, span * 64 * 0.6 / part.diameter)
    pose = rigid(random_rotation(rng), np.array([0, 0, 0.6])) @ rigid(translation=-part.centre)
    depth = draw_depth(part, pose, camera).astype(np.float32)
    instance = Instance(part.object_id, pose, depth > 0, depth > 0)
    return WarpedFrame(Frame(np.zeros((64, 64, 3), np.uint8), depth, camera, [instance]), np.eye(2, 3))


def test_a_crop_is_labelled_at_its_visible_masks_centroids_and_keeps_its_amodal_mask(mesh, rng):
    part = mesh.part
    crop = view_of(part, 0.9, rng)
    instance = crop.frame.instances[0]
    sample = SampleMaker([part], WARPER, [CoverLeftHalf()], 1).make(crop, rng, is_rendered=True)

    visible, amodal, weight = np.moveaxis(sample["instance_masks"], 2, 0) / 255
    assert weight.all()
    assert np.array_equal(amodal, instance.mask)
    assert np.array_equal(visible, instance.mask & (np.arange(64) >= 32))
    on_part = sample["on_part"]
    assert (sample["mask"][on_part] < 0.4).any()
    points = transform(instance.camera_from_part, sample["surface"][on_part] * part.diameter + part.centre)
    assert crop.frame.camera.project(points) == pytest.approx(mask_centroids(visible)[on_part], abs=0.01)


def test_a_detection_view_teaches_no_instance_masks_and_an_empty_one_does(mesh, rng):
    maker = SampleMaker([mesh.part], WARPER, [], 1)
    wide = view_of(mesh.part, 0.4, rng)
    empty = wide._replace(frame=replace(wide.frame, instances=[]))
    assert not maker.make(wide, rng, is_rendered=True)["instance_masks"].any()
    assert (maker.make(empty, rng, is_rendered=True)["instance_masks"] == (0, 0, 255)).all()


def test_lens_blur_keeps_the_light_and_so_moves_an_edge_to_its_dark_side(rng):
    image = np.zeros((8, 32, 3), np.uint8)
    image[:, 16:] = 200
    rows = np.array([lens_blur(image, 2.0, rng)[4, :, 0] for _ in range(10)], float)
    assert np.square(rows).sum(axis=1) == pytest.approx(16 * 200**2, rel=0.01)
    assert (rows[:, 15] > 100).any()


def test_a_pseudo_labelled_photo_has_its_measured_depth_behind_a_pasted_occluder(mesh, rng):
    part = mesh.part
    photo = Photo(np.zeros((240, 320, 3), np.uint8), Camera.centred(320, 240, 400.0), np.full((240, 320), 0.9, "f4"))
    pose = rigid(translation=np.array([0, 0, 0.6]) - part.centre)
    views = labelled_views(photo, pose, np.ones((16, 16), np.float32), part, InputSpec(64, 0.9, 12, "rgbd"))
    warped = WarpedFrame(views.close, np.array([[1.0, 0, -32], [0, 1, -32]]))

    maker = SampleMaker([part], WARPER, [CoverLeftHalf()], 1, DepthNoiseConfig())
    depth = np.exp(maker.make(warped, rng, is_rendered=False)["depth"][0])

    assert depth[:, 33:] == pytest.approx(0.9, abs=1e-3)
    assert (depth[:, :31] < 0.6 - part.diameter / 2).all()
