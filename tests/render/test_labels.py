"""The contract of a back end: labels agree with the mesh, projected by code that the renderer does not share."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from perception.formats.dataset import Dataset
from perception.formats.meshes import write_models
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import orbit, rigid
from perception.geometry.raster import draw_depth
from perception.render.job import render_dataset
from perception.render.warp_backend import WarpRenderer
from perception.scene.assets import make_assets
from perception.scene.description import Capacity, Material, Placed, Scene, Shape

TEXTURES = np.zeros((1, 4, 4, 3), np.uint8)
WHITE = Material(np.ones(3))


def outline_error(a, b):
    """Mean distance between two outlines in pixels: the area between them over their length."""
    contours, _ = cv2.findContours(a.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    return (a ^ b).sum() / max(1, sum(map(len, contours)))


def label_errors(frame, part, camera):
    """Errors of the outline and of the depth, both in pixels."""
    (instance,) = frame.instances
    depth = draw_depth(part, instance.camera_from_part, camera)
    both = instance.visible & (depth > 0)
    along_z = np.abs(frame.depth - depth)[both] * camera.fx / depth[both]
    return outline_error(instance.mask, depth > 0), along_z.mean() if both.any() else 0


@pytest.mark.parametrize(("principal_shift", "origin"), [(0.0, 0.0), (0.4, 0.0), (0.4, 1.5)])
def test_stored_labels_meet_the_projected_mesh(principal_shift, origin, tiny_config, mesh, tmp_path):
    moved = replace(mesh, part=replace(mesh.part, vertices=mesh.part.vertices + origin))
    view = replace(tiny_config.scene.view, principal_shift=principal_shift, aspect=(0.8, 1.2))
    config = replace(tiny_config, mesh=write_models(tmp_path, moved), scene=replace(tiny_config.scene, view=view))
    render_dataset(config, 24, tmp_path / "data", workers=1)
    dataset = Dataset(tmp_path / "data")
    frames = [frame for frame in dataset if frame.instances]
    errors = np.array([label_errors(frame, dataset.mesh.part, frame.camera) for frame in frames])
    assert errors.mean(axis=0).max() < 0.05  # The bar is half a pixel.
    assert any((frame.instances[0].mask > frame.instances[0].visible).any() for frame in frames)
    half_off = [label_errors(it, dataset.mesh.part, replace(it.camera, cx=it.camera.cx + 0.5))[0] for it in frames]
    assert np.mean(half_off) > 0.1


def test_a_wide_frame_with_an_off_centre_principal_point_and_an_occluder(mesh):
    camera, eye = Camera(120, 72, 200.0, 180.0, 75.3, 28.9), orbit(mesh.part.centre, 0.4, 0.5, 0.6)
    blocker = Shape("box", eye @ rigid(translation=np.array([0.05, 0, 0.21])), np.array([0.05, 0.1, 0.01]), WHITE)
    scene = Scene(camera, eye, [Placed(0, np.eye(4), WHITE, True)], [blocker], [], np.ones(3))
    (frame,) = WarpRenderer(make_assets(mesh, TEXTURES), Capacity(120, 72, 1, 1), batch=1).draw([scene])
    assert max(label_errors(frame, mesh.part, camera)) < 0.05
    (instance,) = frame.instances
    assert instance.mask[:, 76:].any()
    assert np.array_equal(instance.visible, instance.mask & (np.arange(120) < 75.3))
    assert frame.depth[30, 90] == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize("textured", [False, True])
def test_colours_and_textures_are_the_right_way_round(textured):
    """A square facing the camera, whose red rises to the right and whose green rises downwards."""
    uv = np.array([[0, 0], [1, 0], [1, 1], [0, 1.0]])
    square = Part(np.column_stack([uv - 0.5, np.zeros(4)]), np.array([[0, 2, 1], [0, 3, 2]]), 2**0.5)
    ramp = np.dstack([(pixel_centres((64, 64)) + 0.5) / 64 * 200, np.full((64, 64), 30)]).astype(np.uint8)
    colours = np.column_stack([uv * 200, np.full(4, 30)]).astype(np.uint8)
    mesh = Mesh(square, colours, ramp, uv) if textured else Mesh(square, colours)
    pose = rigid(translation=np.array([0, 0, 1.0]))
    scene = Scene(Camera.centred(64, 64, 64.0), np.eye(4), [Placed(0, pose, WHITE, True)], [], [], np.ones(3))
    (frame,) = WarpRenderer(make_assets(mesh, TEXTURES), Capacity(64, 64, 1, 1), batch=1).draw([scene])
    assert np.abs(frame.rgb.astype(int) - ramp)[2:-2, 2:-2].max() <= 3
