"""How surfaces are shaded: their normals, and metal."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import orbit, rigid
from perception.render.surfaces import corner_normals
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import make_assets
from perception.scene.config import PartRanges, SceneConfig
from perception.scene.description import Capacity, Light, Material, MeshInstance, Scene, Shape
from perception.scene.sampler import Sampler

GREY_TEXTURES = np.full((1, 4, 4, 3), 128, np.uint8)


def test_a_discs_faces_are_flat_up_to_its_chamfer_and_its_rim_is_smooth():
    profile = [(0, 0), (1.9, 0), (2, 0.1), (2, 0.4), (1.9, 0.5), (0, 0.5)]
    disc = trimesh.creation.revolve(profile, sections=24)
    soup = disc.triangles.reshape(-1, 3)  # As in an STL file, no vertex is shared.

    normals = corner_normals(soup, np.arange(len(soup)).reshape(-1, 3))

    is_top = disc.face_normals[:, 2] > 0.99
    is_rim = np.abs(disc.face_normals[:, 2]) < 0.01
    assert normals[is_top].reshape(-1, 3) == pytest.approx(np.tile([0, 0, 1], (3 * is_top.sum(), 1)))
    assert normals[is_rim] == pytest.approx(disc.triangles[is_rim] * (0.5, 0.5, 0), abs=0.01)


def test_a_metal_ball_mirrors_the_light_and_the_ground_where_the_law_of_reflection_says():
    ball = trimesh.creation.icosphere(3, radius=0.05)
    mesh = Mesh(Part(np.array(ball.vertices), np.array(ball.faces), diameter=0.1))
    camera = Camera.centred(64, 64, 1000.0)
    centre = np.array([0, 0, 0.05])
    world_from_camera = orbit(centre, 2.0, azimuth=0.3, elevation=0.5)
    to_light = np.array([0, 0.6, 0.8])
    metal = Material(np.full(3, 0.2), shininess=0.6, is_metal=True)
    placed = MeshInstance(0, rigid(orbit(centre, 1, 1, 1)[:3, :3], centre), metal, keeps_own_colours=False)
    red_ground = Shape("plane", np.eye(4), np.full(3, 9.0), Material(np.array([1.0, 0, 0])))
    light = Light(-to_light, np.full(3, 0.5), casts_shadow=False)
    scene = Scene(camera, world_from_camera, [placed], [red_ground], [light], ambient=np.full(3, 0.4))
    renderer = WarpRenderer(make_assets(mesh, GREY_TEXTURES), Capacity(64, 64, solids=1, lights=1), batch=2)

    matte_scene = replace(scene, placed=[replace(placed, material=Material(metal.colour))])
    frame, matte_frame = renderer.draw([scene, matte_scene])

    half_vector = to_light - world_from_camera[:3, 2]
    highlight = centre + 0.05 * half_vector / np.linalg.norm(half_vector)
    highlight_pixel = camera.project((highlight - world_from_camera[:3, 3]) @ world_from_camera[:3, :3])
    brightest_row, brightest_column = np.unravel_index(frame.rgb[..., 1].argmax(), (64, 64))
    assert (brightest_column, brightest_row) == pytest.approx(highlight_pixel, abs=1.5)
    red, green, _ = frame.rgb[52, 32]
    assert red > 50
    assert green < 10
    outside = ~frame.instances[0].visible
    assert np.array_equal(frame.rgb[outside], matte_frame.rgb[outside])

    same_ball = Shape("ellipsoid", placed.world_from_mesh, np.full(3, 0.05), metal)
    (clutter_frame,) = renderer.draw([replace(scene, placed=[], shapes=[red_ground, same_ball])])
    assert np.median(np.abs(clutter_frame.rgb.astype(int) - frame.rgb)[~outside]) <= 2


@pytest.mark.parametrize("metal_prob", [0.0, 0.5, 1.0])
def test_metal_prob_is_the_fraction_of_metal_parts(metal_prob, mesh, rng):
    config = SceneConfig(part=PartRanges(metal_prob=metal_prob, absent_prob=0))
    sampler = Sampler(config, make_assets(mesh, GREY_TEXTURES))
    parts = [sampler.sample(rng).placed[0] for _ in range(60)]
    assert np.mean([part.material.is_metal for part in parts]) == pytest.approx(metal_prob, rel=0.3)
    assert all(part.keeps_own_colours != part.material.is_metal for part in parts)
