from collections import Counter

import numpy as np
import pytest

from perception.formats.configs import build
from perception.formats.images import write_image
from perception.formats.migrations import earlier_render_defaults
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, transform
from perception.render.config import RenderConfig
from perception.render.frame_generator import sample_scene
from perception.scene.assets import make_assets
from perception.scene.config import MaterialRanges, PartRanges, SceneConfig, ViewRanges
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures


def test_scenes_keep_to_their_ranges(mesh, textures, rng):
    view = ViewRanges(crop_prob=1, crop_span=(0.5, 0.6), distance=(3, 4), elevation_deg=(20, 30))
    sampler = Sampler(SceneConfig(view, PartRanges(absent_prob=0)), make_assets(mesh, textures))
    part = mesh.part
    image_middle = (view.size - 1) / 2
    # The part is placed by a subset of its hull's vertices, so another vertex can be a little lower.
    max_ground_penetration = 0.03 * part.diameter

    for _ in range(60):
        scene = sampler.sample(rng)
        world_from_part = scene.placed[0].world_from_mesh
        centre = transform(world_from_part, part.centre)
        part_to_camera = scene.world_from_camera[:3, 3] - centre
        distance = np.linalg.norm(part_to_camera)
        assert 3 <= distance / part.diameter <= 4

        elevation_deg = np.degrees(np.arcsin(part_to_camera[2] / distance))
        assert 20 <= elevation_deg <= 30

        span = scene.camera.fx * part.diameter / distance / view.size
        assert 0.5 <= span <= 0.6

        centre_pixel = scene.camera.project(transform(invert(scene.world_from_camera), centre))
        assert np.abs(centre_pixel - image_middle).max() <= view.crop_shift * view.size

        lowest_z = transform(world_from_part, part.vertices)[:, 2].min()
        assert lowest_z == pytest.approx(0, abs=max_ground_penetration)

        shape_counts = Counter(shape.kind for shape in scene.shapes)
        assert max(shape_counts.values()) <= sampler.capacity.solids


def test_a_released_dataset_continues_with_the_same_scenes(mesh, textures):
    """The checksum changes if the order of the random draws does."""
    config = build(RenderConfig, {"appearances": 2, **earlier_render_defaults({})}, "a released dataset")
    sampler = Sampler(config.scene, make_assets(mesh, textures))

    scenes = [sample_scene(index, config, sampler) for index in range(200)]

    checksum = sum(scene.ambient.sum() + scene.world_from_camera.sum() for scene in scenes)
    assert checksum == pytest.approx(412.876506, abs=1e-5)


def test_a_mesh_with_no_colours_always_gets_a_random_material(mesh, textures, rng):
    sampler = Sampler(SceneConfig(), make_assets(Mesh(mesh.part), textures))

    instances = [placed for _ in range(20) for placed in sampler.sample(rng).placed]

    assert not any(placed.keeps_own_colours for placed in instances)
    assert np.std([placed.material.colour for placed in instances], axis=0).min() > 0.1


def test_textures_come_from_a_folder_when_one_is_given(tmp_path, rng):
    write_image(tmp_path / "a.png", np.full((9, 20, 3), (1, 2, 3), np.uint8))
    textures = make_textures(MaterialRanges(texture_folder=tmp_path), rng)
    assert np.unique(textures.reshape(-1, 3), axis=0).tolist() == [[1, 2, 3]]


def test_a_camera_that_looks_down_takes_any_roll(mesh, textures, rng):
    def image_up_heights(elevation_deg):
        view = ViewRanges(elevation_deg=elevation_deg, crop_shift=0, detection_shift=0, principal_shift=0)
        sampler = Sampler(SceneConfig(view=view), make_assets(mesh, textures))
        return np.array([-sampler.sample(rng).world_from_camera[2, 1] for _ in range(20)])

    assert (image_up_heights((50, 70)) > 0).all()
    assert 0.2 < (image_up_heights((78, 80)) < 0).mean() < 0.8


def test_by_default_only_a_mesh_without_colours_is_sometimes_metal(mesh, cube, textures, rng):
    def metal_fraction(part_mesh):
        sampler = Sampler(SceneConfig(part=PartRanges(absent_prob=0)), make_assets(part_mesh, textures))
        return np.mean([sampler.sample(rng).placed[0].material.is_metal for _ in range(40)])

    assert metal_fraction(mesh) == 0
    assert 0.3 < metal_fraction(cube) < 0.7
