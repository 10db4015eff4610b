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
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import make_assets
from perception.scene.description import Capacity, Material, MeshInstance, Scene, Shape

WHITE = Material(np.ones(3))
MAX_ERROR_PIXELS = 0.05  # A tenth of the half pixel that a wrong convention would give.


def outline_error(frame, part, camera):
    """The mean distance in pixels between the labelled and the true outline: the area between them over its length."""
    (instance,) = frame.instances
    true_mask = draw_depth(part, instance.camera_from_part, camera) > 0
    contours, _ = cv2.findContours(instance.mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    outline_length = sum(len(contour) for contour in contours)
    return (instance.mask ^ true_mask).sum() / max(1, outline_length)


def depth_error(frame, part):
    """The mean error of the visible part's depth, measured in the width of a pixel at that depth."""
    (instance,) = frame.instances
    true_depth = draw_depth(part, instance.camera_from_part, frame.camera)
    compared = instance.visible & (true_depth > 0)
    if not compared.any():
        return 0
    errors = np.abs(frame.depth - true_depth)[compared]
    return np.mean(errors * frame.camera.fx / true_depth[compared])


def draw_in_ambient_light(mesh, camera, world_from_camera, world_from_mesh, shapes=()):
    assets = make_assets(mesh, np.zeros((1, 4, 4, 3), np.uint8))
    renderer = WarpRenderer(assets, Capacity(camera.width, camera.height, solids=1, lights=1), batch=1)
    placed = MeshInstance(0, world_from_mesh, WHITE, keeps_own_colours=True)
    (frame,) = renderer.draw([Scene(camera, world_from_camera, [placed], list(shapes), lights=[], ambient=np.ones(3))])
    return frame


@pytest.mark.parametrize(("principal_shift", "origin_offset"), [(0.0, 0.0), (0.4, 0.0), (0.4, 1.5)])
def test_stored_labels_meet_the_projected_mesh(principal_shift, origin_offset, tiny_config, mesh, tmp_path):
    moved_mesh = replace(mesh, part=replace(mesh.part, vertices=mesh.part.vertices + origin_offset))
    view = replace(tiny_config.scene.view, principal_shift=principal_shift, aspect=(0.8, 1.2))
    config = replace(tiny_config, mesh=write_models(tmp_path, moved_mesh), scene=replace(tiny_config.scene, view=view))
    render_dataset(config, 24, tmp_path / "data", workers=1)

    dataset = Dataset(tmp_path / "data")
    part = dataset.mesh.part
    frames = [frame for frame in dataset if frame.instances]
    assert np.mean([outline_error(frame, part, frame.camera) for frame in frames]) < MAX_ERROR_PIXELS
    assert np.mean([depth_error(frame, part) for frame in frames]) < MAX_ERROR_PIXELS
    assert any((frame.instances[0].mask & ~frame.instances[0].visible).any() for frame in frames)

    # The measure is fine enough to notice half a pixel.
    shifted_errors = [outline_error(frame, part, replace(frame.camera, cx=frame.camera.cx + 0.5)) for frame in frames]
    assert np.mean(shifted_errors) > 0.1


def test_a_wide_frame_with_an_off_centre_principal_point_and_an_occluder(mesh):
    camera = Camera(120, 72, 200.0, 180.0, 75.3, 28.9)
    world_from_camera = orbit(mesh.part.centre, 0.4, 0.5, 0.6)
    # It is 0.2 m from the camera, and hides everything to the right of the optical axis.
    world_from_occluder = world_from_camera @ rigid(translation=np.array([0.05, 0, 0.21]))
    occluder = Shape("box", world_from_occluder, np.array([0.05, 0.1, 0.01]), WHITE)

    frame = draw_in_ambient_light(mesh, camera, world_from_camera, np.eye(4), [occluder])
    assert outline_error(frame, mesh.part, camera) < MAX_ERROR_PIXELS
    assert depth_error(frame, mesh.part) < MAX_ERROR_PIXELS
    (instance,) = frame.instances
    left_of_axis = np.arange(camera.width) < camera.cx
    assert instance.mask[:, ~left_of_axis].any()
    assert np.array_equal(instance.visible, instance.mask & left_of_axis)
    assert frame.depth[30, 90] == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize("textured", [False, True])
def test_colours_and_textures_are_the_right_way_round(textured):
    """A square fills the image. Its red rises to the right, and its green rises downwards."""
    uv = np.array([[0, 0], [1, 0], [1, 1], [0, 1.0]])
    square = Part(np.column_stack([uv - 0.5, np.zeros(4)]), np.array([[0, 2, 1], [0, 3, 2]]), 2**0.5)
    red_and_green = (pixel_centres((64, 64)) + 0.5) / 64 * 200
    ramp = np.dstack([red_and_green, np.full((64, 64), 30)]).astype(np.uint8)
    corner_colours = np.column_stack([uv * 200, np.full(4, 30)]).astype(np.uint8)
    mesh = Mesh(square, corner_colours, ramp, uv) if textured else Mesh(square, corner_colours)

    one_metre_ahead = rigid(translation=np.array([0, 0, 1.0]))
    frame = draw_in_ambient_light(mesh, Camera.centred(64, 64, 64.0), np.eye(4), one_metre_ahead)
    assert np.abs(frame.rgb.astype(int) - ramp)[2:-2, 2:-2].max() <= 3
