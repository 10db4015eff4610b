import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.geometry.poses import transform
from perception.scene.config import RobotRanges
from perception.scene.description import Sphere
from perception.scene.robot import load_robot, pose_robot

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


@pytest.fixture
def urdf(tmp_path):
    """A ROS package in which the boom's mesh exists, and the base's does not."""
    (tmp_path / "meshes").mkdir()
    (tmp_path / "urdf").mkdir()
    trimesh.creation.box((400, 20, 20)).export(tmp_path / "meshes/boom.stl")
    (tmp_path / "urdf/arm.urdf").write_text(URDF)
    return tmp_path / "urdf/arm.urdf"


def test_a_urdf_gives_its_links_their_size_and_colour(urdf, capsys):
    robot = load_robot(urdf)

    assert "1 link(s)" in capsys.readouterr().err
    boom = robot.links[robot.hand]
    assert np.ptp(boom.part.vertices, axis=0) == pytest.approx([0.4, 0.02, 0.02], abs=1e-5)
    assert boom.colours[0].tolist() == [255, 0, 0]


def test_the_robot_stands_on_the_ground_with_its_hand_over_the_part(urdf, rng):
    robot = load_robot(urdf)
    part = Sphere(np.array([1, 2, 0.03]), 0.04)
    camera_position = np.array([0, 0, 3.0])

    for _ in range(10):
        world_from_base, world_from_boom = pose_robot(robot, RobotRanges(), [part], camera_position, rng)
        assert world_from_base[2].tolist() == pytest.approx([0, 0, 1, 0])
        joint_angle = np.arccos(world_from_boom[2, 2])
        assert 0.6 <= joint_angle <= 0.9
        boom_tip = transform(world_from_boom, np.array([0.4, 0, 0]))
        assert 0.03 < np.linalg.norm(boom_tip - part.centre) < 0.25

    out_of_reach = RobotRanges(height=(50, 60))
    assert pose_robot(robot, out_of_reach, [part], camera_position, rng) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("boom.stl", "lost.stl", "lost.stl, which is not there"),
        ("</robot>", "", "not well-formed XML"),
        ("revolute", "x", "invalid joint type"),
    ],
)
def test_a_broken_urdf_is_refused_with_the_cause(old, new, message, urdf):
    urdf.write_text(URDF.replace(old, new))
    with pytest.raises(UserError, match=message):
        load_robot(urdf)
