from itertools import combinations

import numpy as np
import pytest
import trimesh
from scipy.spatial import Delaunay

from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, transform
from perception.render.config import RenderConfig
from perception.render.frame_generator import sample_scene
from perception.scene.assets import make_assets
from perception.scene.config import BinRanges, PartRanges, SceneConfig
from perception.scene.layout import LayoutSampler
from perception.scene.piles import drop_pile
from perception.scene.sampler import Sampler


def block(*sides):
    """A box whose origin is far from its centre."""
    box = trimesh.creation.box(sides)
    return Mesh(Part(np.array(box.vertices) + 3, np.array(box.faces), float(np.linalg.norm(sides))))


@pytest.mark.parametrize("size", [0.01, 1.0])
def test_a_pile_lies_in_its_bin_with_no_part_inside_another(size, textures, rng):
    brick = block(size, size / 2, size / 3)
    sheet = block(size / 2, size / 2, size / 100)
    assets = make_assets(brick, textures, [sheet])

    pile = drop_pile(assets.bodies, 14, BinRanges(width=(1.5, 1.5)), rng)

    instances = [(assets.meshes[body_index].part, pose) for body_index, pose in pile.parts]
    corners = np.array([transform(pose, part.vertices) for part, pose in instances])
    penetration = 0.03 * size
    assert np.abs(corners[..., :2]).max() < 0.75 * brick.part.diameter + penetration
    assert corners[..., 2].min() == pytest.approx(0, abs=penetration)
    top_part_height = corners[0, :, 2].mean()
    assert size / 3 < top_part_height < 1.5 * size

    for (part, world_from_part), (other, world_from_other) in combinations(instances, 2):
        other_interior = Delaunay(other.centre + 0.85 * (other.vertices - other.centre))
        points_in_other = transform(invert(world_from_other) @ world_from_part, part.random_points(50, rng))
        is_inside = other_interior.find_simplex(points_in_other) >= 0
        assert is_inside.mean() < 0.05


def test_only_consecutive_frames_of_one_seed_share_a_pile(mesh, textures):
    config = SceneConfig(part=PartRanges(instances=(3, 3), absent_prob=0), bin=BinRanges(prob=1, views=2))
    sampler = Sampler(config, make_assets(mesh, textures))

    def part_poses(frame_index, seed=0):
        scene = sample_scene(frame_index, RenderConfig(seed=seed, scene=config), sampler)
        return sorted(placed.world_from_mesh.tolist() for placed in scene.placed)

    assert part_poses(1) != part_poses(2)
    assert part_poses(2) == part_poses(3)
    assert part_poses(3) != part_poses(3, seed=1)


def test_scattered_parts_do_not_touch(mesh, textures, rng):
    assets = make_assets(mesh, textures, [block(0.02, 0.02, 0.03)])
    config = SceneConfig(part=PartRanges(instances=(9, 9)))

    layout = LayoutSampler(config, assets).sample([0], rng)

    assert len(layout.parts) == 9
    assert {body_index for body_index, _ in layout.parts} == {0, 1}
    for first, second in combinations(layout.spheres(assets), 2):
        assert np.linalg.norm(first.centre - second.centre) > 0.99 * (first.radius + second.radius)
