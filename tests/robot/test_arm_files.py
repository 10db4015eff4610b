"""Arms as their makers ship them: industrial kinematics, linkages, xacro, and meshes that MuJoCo cannot read."""

import mujoco
import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.meshes import diameter_of
from perception.formats.robots import read_robot, robot_checksum, write_robot
from perception.geometry.part import Mesh, Part
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.preflight import check_expert
from perception.robot.model.loading import load_arm
from perception.robot.sysid.signals import write_signals
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach
from perception.scene.robot import link_meshes

# An arm with an offset wrist, and two turns at each joint. Each row is a joint's name, origin and axis, and the size
# and the middle of its link. With every joint at zero it lies flat, and its flange's shape is behind its last joint.
INDUSTRIAL_ARM = [
    ("a1", "0 0 0.15", "0 0 1", "0.1 0.1 0.1", "0 0 0"),
    ("a2", "0 0.1 0", "0 1 0", "0.44 0.08 0.08", "0.2 0 0"),
    ("a3", "0.4 -0.1 0", "0 1 0", "0.4 0.07 0.07", "0.18 0 0"),
    ("a4", "0.36 0.11 0", "0 1 0", "0.06 0.06 0.06", "0 0 0"),
    ("a5", "0 0 -0.09", "0 0 -1", "0.06 0.06 0.06", "0 0 0"),
    ("a6", "0 0.09 0", "0 1 0", "0.05 0.03 0.05", "0 -0.015 0"),
]
INERTIAL = '<inertial><mass value="1"/><inertia ixx="3e-3" iyy="3e-3" izz="3e-3" ixy="0" ixz="0" iyz="0"/></inertial>'

ARM_XACRO = """<robot name="arm" xmlns:xacro="http://www.ros.org/wiki/xacro">
  <xacro:arg name="turns" default="2"/>
  <xacro:include filename="$(find arm_description)/urdf/macros.xacro"/>
  <link name="base"/>
  {segments}
  <link name="tool0"/>
  <joint name="flange" type="fixed">
    <parent link="a6_link"/><child link="tool0"/><origin rpy="${{-pi / 2}} 0 0"/>
  </joint>
</robot>"""

MACROS_XACRO = f"""<robot xmlns:xacro="http://www.ros.org/wiki/xacro">
  <xacro:property name="turns" value="$(arg turns)"/>
  <xacro:macro name="segment" params="name parent xyz axis size middle">
    <link name="${{name}}_link">
      {INERTIAL}<visual><origin xyz="${{middle}}"/><geometry><box size="${{size}}"/></geometry></visual>
    </link>
    <joint name="${{name}}" type="revolute">
      <parent link="${{parent}}"/><child link="${{name}}_link"/><origin xyz="${{xyz}}"/><axis xyz="${{axis}}"/>
      <limit lower="${{-pi * turns}}" upper="${{pi * turns}}" effort="100" velocity="3"/>
    </joint>
  </xacro:macro>
</robot>"""

# Two parallelograms, whose motor pulls a tendon. All their joints inherit an arm's friction.
LINKAGE_SIDE = """
  <body name="{side}_crank" pos="0 {sign}0.04 0.03">
    <joint name="{side}_driver" axis="{sign}1 0 0" armature="0.005"/>
    <geom type="capsule" fromto="0 0 0 0 0 0.05" size="0.004"/>
    <body name="{side}_tip" pos="0 0 0.05">
      <joint name="{side}_pivot" axis="{sign}1 0 0" range="-1 1"/>
      <geom type="box" pos="0 0 0.03" size="0.012 0.004 0.03"/>
    </body>
  </body>
  <body name="{side}_rocker" pos="0 {sign}0.055 0.03">
    <joint name="{side}_idler" axis="{sign}1 0 0" range="-1 1"/>
    <geom type="capsule" fromto="0 0 0 0 0 0.05" size="0.004"/>
  </body>"""
LINKAGE_MJCF = f"""<mujoco>
  <compiler angle="radian"/>
  <default><joint range="0 0.8" frictionloss="1" damping="0.01"/></default>
  <worldbody><body name="palm">
    <geom type="box" pos="0 0 0.015" size="0.02 0.06 0.015"/>
    {LINKAGE_SIDE.format(side="a", sign="+")}{LINKAGE_SIDE.format(side="b", sign="-")}
  </body></worldbody>
  <tendon><fixed name="both"><joint joint="a_driver" coef="0.5"/><joint joint="b_driver" coef="0.5"/></fixed></tendon>
  <equality>
    <connect body1="a_rocker" body2="a_tip" anchor="0 0 0.05"/>
    <connect body1="b_rocker" body2="b_tip" anchor="0 0 0.05"/>
    <joint joint1="b_driver" joint2="a_driver"/>
  </equality>
  <actuator><position tendon="both" kp="100"/></actuator>
</mujoco>"""

MESH_URDF = """<robot name="one"><link name="base"><visual>
  <geometry><mesh filename="package://arm_description/meshes/{name}"/></geometry>
</visual></link></robot>"""

COLLADA = """<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
  <asset><unit meter="0.001"/></asset>
  <library_effects><effect id="paint"><profile_COMMON><technique sid="common">
    <phong><diffuse><color>1 0 0 1</color></diffuse></phong>
  </technique></profile_COMMON></effect></library_effects>
  <library_materials><material id="red"><instance_effect url="#paint"/></material></library_materials>
  <library_geometries><geometry id="shape"><mesh>
    <source id="points">
      <float_array id="values" count="12">0 0 0 100 0 0 0 200 0 0 0 300</float_array>
      <technique_common><accessor source="#values" count="4" stride="3">
        <param name="X" type="float"/><param name="Y" type="float"/><param name="Z" type="float"/>
      </accessor></technique_common>
    </source>
    <vertices id="corners"><input semantic="POSITION" source="#points"/></vertices>
    <triangles count="4" material="red">
      <input semantic="VERTEX" source="#corners" offset="0"/><p>0 2 1 0 1 3 0 3 2 1 2 3</p>
    </triangles>
  </mesh></geometry></library_geometries>
  <library_visual_scenes><visual_scene id="scene"><node><translate>0 0 50</translate>
    <instance_geometry url="#shape"><bind_material><technique_common>
      <instance_material symbol="red" target="#red"/>
    </technique_common></bind_material></instance_geometry>
  </node></visual_scene></library_visual_scenes>
  <scene><instance_visual_scene url="#scene"/></scene>
</COLLADA>"""


@pytest.fixture
def package(tmp_path):
    """A ROS package, in a folder that has another name, as a clone's often does."""
    folder = tmp_path / "Arm_ROS2-main"
    (folder / "urdf").mkdir(parents=True)
    (folder / "meshes").mkdir()
    (folder / "package.xml").write_text("<package><name>arm_description</name></package>")
    return folder


@pytest.fixture
def arm_file(package):
    parents = ["base", *(f"{name}_link" for name, *_ in INDUSTRIAL_ARM)]
    segments = [
        f'<xacro:segment name="{name}" parent="{parent}" xyz="{xyz}" axis="{axis}" size="{size}" middle="{middle}"/>'
        for parent, (name, xyz, axis, size, middle) in zip(parents, INDUSTRIAL_ARM, strict=False)
    ]
    (package / "urdf/macros.xacro").write_text(MACROS_XACRO)
    path = package / "urdf/arm.urdf.xacro"
    path.write_text(ARM_XACRO.format(segments="\n".join(segments)))
    return path


@pytest.fixture
def arm_with_gripper(arm_file, tmp_path):
    (tmp_path / "gripper.xml").write_text(LINKAGE_MJCF)
    path = tmp_path / "robot.yaml"
    path.write_text(f"arm: {arm_file.relative_to(tmp_path)}\ngripper: gripper.xml\n")
    return path


def test_an_industrial_arm_starts_with_every_link_clear_and_reaches(arm_file, cube):
    workcell = lay_out_workcell(WorkcellConfig(robot=arm_file), Reach(), cube)
    arm = workcell.arm
    link_poses = arm.link_poses(arm.qpos(workcell.home[None])[0])
    heights = [
        (mesh.part.vertices @ pose[2, :3]).min() + pose[2, 3]
        for mesh, pose in zip(arm.links.values(), link_poses, strict=True)
    ]
    assert min(heights) > 0.05
    assert arm.link_hulls.heights(workcell.home[None])[0] == pytest.approx(heights, abs=1e-6)
    assert np.abs(workcell.home).max() <= np.pi
    assert check_expert(workcell, Reach()) == 1


def test_a_home_with_the_elbow_under_the_table_is_refused(arm_file, cube):
    home = {"a1": 0, "a2": 0.8, "a3": -2.2, "a4": 0, "a5": 0, "a6": 0}
    with pytest.raises(UserError, match=r"the link after a[23] is 1\d.\d cm under the table"):
        lay_out_workcell(WorkcellConfig(robot=arm_file, home=home), Reach(), cube)


def test_an_attached_linkage_closes_and_lifts(arm_with_gripper, cube):
    task = Lift(actions="integrated")
    workcell = lay_out_workcell(WorkcellConfig(robot=arm_with_gripper), task, cube)
    assert workcell.arm.joint_names == ["a1", "a2", "a3", "a4", "a5", "a6", "a_driver"]
    assert workcell.arm.jaws.gaps[0] < 0.006
    assert check_expert(workcell, task) >= 0.8


def test_a_reach_with_a_gripper_aims_its_fingertips_and_not_the_flange(arm_file, arm_with_gripper):
    bare, with_gripper = (load_arm(WorkcellConfig(robot=path))[0] for path in (arm_file, arm_with_gripper))
    offset = with_gripper.chain.base_from_end[:3, 3] - bare.chain.base_from_end[:3, 3]
    assert offset == pytest.approx([0, 0.14, 0], abs=1e-3)
    assert bare.chain.base_from_end[:3, 2] == pytest.approx([0, 1, 0])


@pytest.mark.parametrize(("leader", "follower"), [("drive_joint", "right_finger"), ("motor", "other_side")])
def test_the_joint_that_the_fingers_follow_is_the_gripper_whatever_its_name(leader, follower, gantry):
    text = gantry.robot.read_text().replace('"finger"', f'"{leader}"').replace('"finger2"', f'"{follower}"')
    gantry.robot.write_text(text)
    arm, _ = load_arm(gantry, part_width=0.03)
    assert arm.joint_names == ["x", "y", "z", "yaw", leader]


def test_signals_leave_out_passive_joints_and_find_room_above_the_table(arm_with_gripper, rng, tmp_path):
    first, *_ = write_signals(tmp_path / "signals", arm_with_gripper, rng)
    header = first.read_text().splitlines()[0]
    assert header.replace(".command", "") == "time,a1,a2,a3,a4,a5,a6,a_driver"


def test_an_assembled_robot_is_written_as_one_mjcf_file(arm_with_gripper, tmp_path):
    write_robot(tmp_path / "fitted/robot.xml", read_robot(arm_with_gripper, whole=True).spec, arm_with_gripper)
    paths = (arm_with_gripper, tmp_path / "fitted/robot.xml")
    original, written = (load_arm(WorkcellConfig(robot=path), part_width=0.03)[0] for path in paths)
    assert written.joint_names == original.joint_names
    assert written.jaws.gaps == pytest.approx(original.jaws.gaps, abs=1e-4)


def test_a_stiff_servo_with_no_rotor_gets_one(tmp_path):
    path = tmp_path / "wrist.xml"
    path.write_text("""<mujoco><worldbody><body><joint name="roll"/><geom size="0.02"/></body></worldbody>
        <actuator><position joint="roll" kp="800" kv="80" forcerange="-20 20"/></actuator></mujoco>""")
    model = load_arm(WorkcellConfig(robot=path))[0].model
    data = mujoco.MjData(model)
    data.ctrl = 0.1
    mujoco.mj_step(model, data, 1000)
    assert abs(data.qvel[0]) < 1e-3


def test_xacro_arguments_come_from_a_robot_yaml_file(arm_file, tmp_path):
    path = tmp_path / "robot.yaml"
    path.write_text(f"arm: {arm_file}\narguments: {{turns: 0.5}}")
    assert read_robot(path).model.joint("a1").range == pytest.approx([-np.pi / 2, np.pi / 2])

    checksum = robot_checksum(path)
    arm_file.write_text(arm_file.read_text().replace("0.15", "0.2"))
    assert robot_checksum(path) != checksum
    path.write_text(f"arm: {arm_file}\narguments: {{turn: 0.5}}")
    with pytest.raises(UserError, match=r"has no argument turn\. Its arguments.* are turns"):
        read_robot(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("find arm_description", "find other_description", "needs the ROS package other_description"),
        ("-pi / 2", "tilt", "could not be expanded: name 'tilt' is not defined"),
        ('parent link="a6_link"', 'parent link="a7_link"', "MuJoCo cannot load"),
    ],
)
def test_a_broken_xacro_file_is_refused_with_the_cause(old, new, message, arm_file):
    arm_file.write_text(arm_file.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        read_robot(arm_file)


def read_link(package, name, content):
    (package / "meshes" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    path = package / "urdf/one.urdf"
    path.write_text(MESH_URDF.format(name=name))
    (link,) = link_meshes(read_robot(path).model).values()
    return link


def bounds(link):
    return np.array([link.part.vertices.min(axis=0), link.part.vertices.max(axis=0)])


def test_collada_keeps_its_unit_its_node_and_its_colour(package):
    link = read_link(package, "link.DAE", COLLADA)
    assert bounds(link) == pytest.approx(np.array([[0, 0, 0.05], [0.1, 0.2, 0.35]]), abs=1e-6)
    assert (link.colours == (255, 0, 0)).all()


@pytest.mark.parametrize(("file_type", "subdivisions"), [("stl_ascii", 1), ("stl", 7)], ids=["ascii", "327680 faces"])
def test_an_stl_file_that_mujoco_refuses_is_read(file_type, subdivisions, package):
    sphere = trimesh.creation.icosphere(subdivisions, radius=0.1)
    link = read_link(package, "link.stl", sphere.export(file_type=file_type))
    assert bounds(link) == pytest.approx(sphere.bounds, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("link.stl", trimesh.creation.box().export(file_type="stl")[:-60], "is cut short"),
        ("link.stl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("link.dae", COLLADA[:500], "could not be read as COLLADA"),
        ("link.glb", "anything", "not STL, OBJ or DAE"),
    ],
    ids=["cut", "pointer", "broken", "other"],
)
def test_an_unreadable_mesh_is_named_with_the_cause(name, content, message, package):
    with pytest.raises(UserError, match=message):
        read_link(package, name, content)


def test_an_m8_bolt_is_lifted():
    head = trimesh.creation.cylinder(radius=0.0075, height=0.0053, sections=6)
    shank = trimesh.creation.cylinder(radius=0.004, segment=[(0, 0, 0), (0, 0, 0.04)])
    bolt = head + shank
    mesh = Mesh(Part(np.array(bolt.vertices), np.array(bolt.faces), diameter_of(bolt.vertices)))
    task = Lift(actions="integrated")
    assert check_expert(lay_out_workcell(WorkcellConfig(), task, mesh), task) >= 0.9
