from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import trimesh
from scipy.spatial import Delaunay

from perception.errors import UserError
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, transform
from perception.render.config import RenderConfig
from perception.render.frame_generator import scene_number
from perception.scene.assets import make_assets, numbered_apart
from perception.scene.config import BinRanges, PartRanges, RobotRanges, SceneConfig
from perception.scene.layout import Arranger
from perception.scene.piles import drop_pile
from perception.scene.robot import load_robot, pose_robot
from perception.scene.sampler import Sampler

TEXTURES = np.zeros((3, 4, 4, 3), np.uint8)
URDF = """<robot name="two links">
  <material name="red"><color rgba="1 0 0 1"/></material>
  <link name="base">
    <visual><geometry><mesh filename="package://arm/meshes/base.dae"/></geometry></visual>
    <collision><origin xyz="0 0 0.2"/><geometry><cylinder radius="0.03" length="0.4"/></geometry></collision>
  </link>
  <link name="boom">
    <visual>
      <origin xyz="0.2 0 0"/><material name="red"/>
      <geometry><mesh filename="package://arm/meshes/boom.stl" scale="0.001 0.001 0.001"/></geometry>
    </visual>
    <collision><geometry><sphere radius="1"/></geometry></collision>
  </link>
  <joint name="lift" type="revolute">
    <parent link="base"/><child link="boom"/><origin xyz="0 0 0.4"/><axis xyz="0 1 0"/>
    <limit lower="0.6" upper="0.9" effort="1" velocity="1"/>
  </joint>
</robot>"""


def block(*sides):
    box = trimesh.creation.box(sides)
    return Mesh(Part(np.array(box.vertices) + 3, np.array(box.faces), float(np.linalg.norm(sides))))


@pytest.mark.parametrize("size", [0.01, 1.0])
def test_a_pile_lies_in_its_bin_with_no_part_inside_another(size, rng):
    assets = make_assets(block(size, size / 2, size / 3), TEXTURES, [block(size / 2, size / 2, size / 100)])
    pile = drop_pile(assets.bodies, 14, BinRanges(width=(1.5, 1.5)), rng)
    parts = [(assets.meshes[kind].part, pose) for kind, pose in pile.parts]
    corners, slack = np.array([transform(pose, part.vertices) for part, pose in parts]), 0.03 * size
    assert np.abs(corners[..., :2]).max() < 0.75 * assets.mesh.part.diameter + slack
    assert corners[..., 2].min() == pytest.approx(0, abs=slack)
    assert size / 3 < corners[0, :, 2].mean() < 1.5 * size
    for (one, pose), (other, other_pose) in combinations(parts, 2):
        core = Delaunay(other.centre + 0.85 * (other.vertices - other.centre))
        assert (core.find_simplex(transform(invert(other_pose) @ pose, one.random_points(50, rng))) >= 0).mean() < 0.05


def test_frames_share_a_pile_only_within_their_run_and_their_seed(mesh):
    scene = SceneConfig(part=PartRanges(instances=(3, 3), absent_prob=0), bin=BinRanges(prob=1, views=2))
    sampler = Sampler(scene, make_assets(mesh, TEXTURES))

    def pile(number, seed=0):
        placed = scene_number(number, RenderConfig(seed=seed, scene=scene), sampler).placed
        return sorted(part.world_from_mesh.tolist() for part in placed)

    assert pile(1) != pile(2) == pile(3) != pile(3, seed=1)


def test_scattered_parts_do_not_touch(mesh, rng):
    assets = make_assets(mesh, TEXTURES, [block(0.02, 0.02, 0.03)])
    layout = Arranger(SceneConfig(part=PartRanges(instances=(9, 9))), assets).arrange([0], rng)
    assert len(layout.parts) == 9
    assert {kind for kind, _ in layout.parts} == {0, 1}
    for (one, radius), (other, reach) in combinations(layout.spheres(assets), 2):
        assert np.linalg.norm(one - other) > 0.99 * (radius + reach)


def test_parts_with_one_id_are_numbered_apart(mesh):
    meshes = [replace(mesh, part=replace(mesh.part, object_id=number)) for number in (1, 1, 2, 8)]
    assert [it.part.object_id for it in numbered_apart(meshes)] == [1, 9, 2, 8]


def test_released_datasets_go_on_with_the_same_scenes(mesh):
    config = RenderConfig(appearances=2)
    sampler = Sampler(config.scene, make_assets(mesh, TEXTURES))
    scenes = [scene_number(number, config, sampler) for number in range(200)]
    assert sum(scene.ambient.sum() + scene.world_from_camera.sum() for scene in scenes) == pytest.approx(
        412.876506, abs=1e-5
    )


@pytest.fixture
def urdf(tmp_path):
    for folder in ("meshes", "urdf"):
        (tmp_path / folder).mkdir()
    trimesh.creation.box((400, 20, 20)).export(tmp_path / "meshes/boom.stl")
    (tmp_path / "urdf/arm.urdf").write_text(URDF)
    return tmp_path / "urdf/arm.urdf"


def test_a_urdf_robot_stands_on_the_ground_with_its_hand_over_the_part(urdf, rng, capsys):
    robot, part = load_robot(urdf), (np.array([1, 2, 0.03]), 0.04)
    assert "1 link(s)" in capsys.readouterr().err
    boom = robot.links[robot.hand]
    assert np.ptp(boom.part.vertices, axis=0) == pytest.approx([0.4, 0.02, 0.02], abs=1e-5)
    assert boom.colours[0].tolist() == [255, 0, 0]
    for _ in range(10):
        world_from_base, world_from_boom = pose_robot(robot, RobotRanges(), [part], np.array([0, 0, 3.0]), rng)
        assert world_from_base[2].tolist() == pytest.approx([0, 0, 1, 0])
        assert 0.6 <= np.arccos(world_from_boom[2, 2]) <= 0.9
        assert 0.03 < np.linalg.norm(transform(world_from_boom, np.array([0.4, 0, 0])) - part[0]) < 0.25
    assert not pose_robot(robot, RobotRanges(height=(50, 60)), [part], np.zeros(3), rng)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("boom.stl", "lost.stl", "lost.stl, which is not there"),
        ("</robot>", "", "not a valid"),
        ("revolute", "x", "not a valid"),
    ],
)
def test_a_broken_robot_is_named(old, new, message, urdf):
    urdf.write_text(URDF.replace(old, new))
    with pytest.raises(UserError, match=message):
        load_robot(urdf)
