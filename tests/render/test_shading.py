"""Ambient occlusion, antialiasing and exposure."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from perception.geometry.camera import Camera
from perception.geometry.poses import invert, orbit, rigid, transform
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import make_assets
from perception.scene.config import LightRanges, SceneConfig, ShadingRanges
from perception.scene.description import Capacity, Material, MeshInstance, Scene, Shape
from perception.scene.sampler import Sampler

GREY_TEXTURES = np.full((1, 4, 4, 3), 128, np.uint8)
CAMERA = Camera.centred(64, 64, 250.0)


@pytest.fixture(scope="module")
def renderer(cube):
    return WarpRenderer(make_assets(cube, GREY_TEXTURES), Capacity(64, 64, solids=1, lights=1), batch=2)


def cube_on_ground(ground_colour):
    """A white 3 cm cube in ambient light."""
    centre = np.array([0, 0, 0.015])
    placed = MeshInstance(0, rigid(translation=centre), Material(np.ones(3)), keeps_own_colours=False)
    ground = Shape("plane", np.eye(4), np.full(3, 9.0), Material(np.full(3, ground_colour)))
    return Scene(CAMERA, orbit(centre, 0.4, azimuth=0.3, elevation=0.7), [placed], [ground], [], np.full(3, 0.8))


def test_ambient_occlusion_darkens_the_ground_only_where_the_part_touches_it(renderer):
    scene = cube_on_ground(1.0)
    plain, occluded = renderer.draw([scene, replace(scene, ambient_occlusion=1.0)])

    def remaining_light(point):
        column, row = CAMERA.project(transform(invert(scene.world_from_camera), np.array(point))).round().astype(int)
        return occluded.rgb[row, column, 0] / plain.rgb[row, column, 0]

    assert remaining_light((0.017, 0, 0)) < 0.85
    assert remaining_light((0.045, 0, 0)) > 0.97
    assert remaining_light((0, 0, 0.03)) > 0.97


def test_antialiasing_gives_the_edges_their_coverage_and_leaves_the_labels(renderer, cube):
    scene = cube_on_ground(0.0)
    aliased, smooth = renderer.draw([scene, replace(scene, samples=5)])
    fine_renderer = WarpRenderer(make_assets(cube, GREY_TEXTURES), Capacity(512, 512, solids=1, lights=1), batch=1)
    (fine,) = fine_renderer.draw([replace(scene, camera=CAMERA.scaled(8))])
    coverage = cv2.resize(fine.instances[0].visible.astype(np.float32), (64, 64), interpolation=cv2.INTER_AREA)

    def coverage_error(frame):
        return np.abs((frame.rgb[..., 0] / frame.rgb.max()) ** 2.2 - coverage).sum()

    assert coverage_error(smooth) < 0.5 * coverage_error(aliased)
    assert np.array_equal(smooth.instances[0].visible, aliased.instances[0].visible)
    assert np.array_equal(smooth.depth, aliased.depth)


def test_the_exposure_bounds_the_sum_of_the_lights(mesh, rng):
    def brightnesses(exposure, **lights):
        config = SceneConfig(shading=ShadingRanges(exposure=exposure), lights=LightRanges(**lights))
        sampler = Sampler(config, make_assets(mesh, GREY_TEXTURES))
        scenes = [sampler.sample(rng) for _ in range(30)]
        return np.array([scene.ambient.mean() + sum(light.colour.mean() for light in scene.lights) for scene in scenes])

    assert np.ptp(brightnesses(None)) > 0.7
    assert brightnesses("auto").max() == pytest.approx(1.5)
    assert brightnesses("auto", intensity=(0.1, 0.1), ambient=(0.2, 0.2)).max() < 0.4
    exposed = brightnesses((1.1, 1.3))
    assert (exposed.min(), exposed.max()) == pytest.approx((1.1, 1.3))
