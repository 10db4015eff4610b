"""The rasterizer, against the ray caster and against geometry that is worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import rigid
from perception.geometry.raster import draw_depth
from perception.render.frame_generator import load_assets, sample_scene
from perception.render.lens import Lens
from perception.render.rasterizer import Label, Rasterizer, cameras_of
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import make_assets
from perception.scene.config import ClutterRanges
from perception.scene.description import Light, Material, MeshInstance, Scene, Shape, Sphere
from perception.scene.sampler import Sampler
from perception.scene.simplify import simplified

CAMERA = Camera.centred(64, 48, focal=100)
FROM_ABOVE = rigid(np.diag([1.0, -1, -1]), np.array([0, 0, 0.33]))  # The cube's top is 0.3 m away.
WHITE = Material(np.ones(3))
GROUND = Shape("plane", np.eye(4), np.ones(3), WHITE)
STRIPES = np.tile(np.array([0, 255], np.uint8).repeat(64)[None, None, :, None], (1, 128, 1, 3))


@pytest.fixture(scope="module")
def rasterizer(cube):
    return Rasterizer(make_assets(cube, STRIPES), Sphere(np.zeros(3), 0.15))


def cube_scene(x=0.0, shapes=(), lights=(), ambient=1.0, camera=CAMERA):
    placed = MeshInstance(0, rigid(translation=np.array([x, 0, 0.015])), WHITE, keeps_own_colours=False)
    return Scene(camera, FROM_ABOVE, [placed], list(shapes), list(lights), np.full(3, ambient))


def draw(rasterizer, scenes, supersample=1):
    return rasterizer.draw(rasterizer.pack(scenes, slots=4, lights=3), cameras_of(scenes), supersample)


@pytest.mark.parametrize("has_texture", [False, True])
def test_masks_depth_and_colours_agree_with_the_ray_caster(tiny_config, has_texture):
    no_clutter = ClutterRanges(distractors=(0, 0), occlusion_prob=0)
    config = replace(tiny_config, scene=replace(tiny_config.scene, clutter=no_clutter))
    assets = load_assets(config)
    if has_texture:
        vertices = assets.mesh.part.vertices[:, :2]
        uv = 0.05 + 0.9 * (vertices - vertices.min(axis=0)) / np.ptp(vertices, axis=0)
        ramps = np.dstack([*np.indices((64, 64)) * 4, np.full((64, 64), 99)]).astype(np.uint8)
        assets = make_assets(replace(assets.mesh, texture=ramps, uv=uv), assets.textures)
    sampler = Sampler(config.scene, assets)
    scenes = [sample_scene(number, config, sampler) for number in (0, 1, 3, 4, 5, 6)]
    # The two differ in their shadows, which only the ray caster's planes cast. Only it has ambient occlusion.
    scenes = [replace(scene, ambient_occlusion=0) for scene in scenes]
    scenes = [replace(scene, lights=[replace(light, casts_shadow=False) for light in scene.lights]) for scene in scenes]

    frames = WarpRenderer(assets, sampler.capacity, batch=len(scenes)).draw(scenes)
    images = draw(Rasterizer(assets, Sphere(np.zeros(3), 0.4)), scenes)
    for frame, rgba, depth, labels in zip(frames, *images, strict=True):
        mask = frame.instances[0].visible
        assert mask.sum() > 10
        assert np.sum((labels == Label.PART) != mask) <= 2
        assert np.quantile(np.abs(depth - frame.depth), 0.99) < 1e-4
        assert np.median(np.abs(rgba[mask, :3].astype(int) - frame.rgb[mask])) <= 4


@pytest.mark.parametrize("supersample", [2, 3, 4])
def test_edges_are_averaged_and_masks_are_not_shifted(rasterizer, supersample):
    # The cube's top is 10 pixels wide. Moved by half a pixel, it covers half of the columns 27 and 37.
    images = draw(rasterizer, [cube_scene(x=0.0015 + 1e-6)], supersample)
    coverage = images.rgba[0, 24, :, 3] / 255
    assert coverage[28:37].tolist() == [1] * 9
    assert coverage[[27, 37]] == pytest.approx(0.5, abs=0.17)
    assert coverage.sum() == pytest.approx(10, abs=0.02)
    assert np.abs(images.rgba[0, ..., 0].astype(int) - images.rgba[0, ..., 3]).max() <= 1  # White, premultiplied.
    if supersample % 2 == 0:
        assert np.nonzero(images.labels[0])[1].mean() == pytest.approx(32, abs=0.01)


def test_a_shadow_falls_away_from_the_light(rasterizer):
    light = Light(np.array([1, 0, -1]) / np.sqrt(2), np.ones(3), casts_shadow=True)
    scenes = [
        cube_scene(shapes=[GROUND], lights=[replace(light, casts_shadow=casts)], ambient=0) for casts in (True, False)
    ]
    shadowed, unshadowed = draw(rasterizer, scenes).rgba[:, 24, :, 0] / 255
    # The shadow reaches from x = 1.5 cm to 4.5 cm, which are the columns 36 and 45.
    assert unshadowed == pytest.approx(np.sqrt(0.5), abs=0.01)
    assert shadowed[38:44] == pytest.approx(0.3 * np.sqrt(0.5), abs=0.01)
    assert shadowed[np.r_[:35, 47:64]] == pytest.approx(np.sqrt(0.5), abs=0.01)


def test_a_texture_finer_than_the_pixels_is_averaged(rasterizer):
    grounds = [replace(GROUND, material=Material(np.ones(3), texture=0, repeat=repeat)) for repeat in (20, 2000)]
    coarse, fine = draw(rasterizer, [cube_scene(x=9, shapes=[ground]) for ground in grounds]).rgba[..., 0]
    assert (coarse.min(), coarse.max()) == (0, 255)
    assert np.abs(fine - 127.5).max() <= 1


def test_a_lens_puts_the_part_where_the_distorted_camera_projects_it(rasterizer):
    camera = replace(Camera.centred(128, 96, focal=100), distortion=(-0.3, 0.05, 0, 0, 0))
    scenes = [cube_scene(x=0.16, camera=camera)]
    labels = Lens(camera).draw(rasterizer, rasterizer.pack(scenes, 1, 1), cameras_of(scenes), 1).labels[0]
    outer_edge = np.array([0.175, 0, 0.3])
    column = camera.project(outer_edge)[0]
    assert camera.cx + 100 * 0.175 / 0.3 - column > 4
    # The last pixel is up to one pixel inside the edge, and resampling moves it by up to half of one.
    assert column - 1.5 <= np.nonzero(labels)[1].max() <= column + 0.5


def test_simplifying_keeps_the_shape_and_the_centre():
    surface = trimesh.creation.cylinder(0.03, 0.08, sections=64).subdivide().subdivide().subdivide()
    mesh = Mesh(Part(np.array(surface.vertices), np.array(surface.faces), diameter=0.1))
    simple = simplified(mesh, tolerance=0.002).part
    assert len(simple.faces) < len(mesh.part.faces) / 10
    assert np.allclose(simple.centre, mesh.part.centre)

    camera = Camera.centred(96, 96, focal=300)
    pose = trimesh.transformations.euler_matrix(1, 0.4, 0) + rigid(np.zeros((3, 3)), np.array([0, 0, 0.4]))
    before, after = (draw_depth(part, pose, camera) for part in (mesh.part, simple))
    assert np.mean((before > 0) != (after > 0)) < 0.01
    assert np.quantile(np.abs(before - after)[before * after > 0], 0.95) < 0.002
