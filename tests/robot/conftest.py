"""Fixtures for the tests of the simulated robot."""

import pytest

from perception.robot.config import WorkcellConfig

INERTIAL = '<inertial><mass value="0.1"/><inertia ixx="1e-4" iyy="1e-4" izz="1e-4" ixy="0" ixz="0" iyz="0"/></inertial>'

GANTRY_URDF = f"""
<robot name="gantry">
  <link name="base"/>
  <link name="beam"><visual><geometry><box size="0.02 0.02 0.02"/></geometry></visual>{INERTIAL}</link>
  <link name="carriage">{INERTIAL}</link>
  <link name="mast">{INERTIAL}</link>
  <link name="palm"><visual><geometry><box size="0.03 0.1 0.02"/></geometry></visual>{INERTIAL}</link>
  <link name="left">
    <visual><origin xyz="0 0.004 -0.04"/><geometry><box size="0.02 0.008 0.06"/></geometry></visual>{INERTIAL}
  </link>
  <link name="right">
    <visual><origin xyz="0 -0.004 -0.04"/><geometry><box size="0.02 0.008 0.06"/></geometry></visual>{INERTIAL}
  </link>
  <joint name="x" type="prismatic">
    <parent link="base"/><child link="beam"/><origin xyz="0 0 0.4"/><axis xyz="1 0 0"/>
    <limit lower="0" upper="0.5" effort="80" velocity="1"/>
  </joint>
  <joint name="y" type="prismatic">
    <parent link="beam"/><child link="carriage"/><axis xyz="0 1 0"/>
    <limit lower="-0.3" upper="0.3" effort="80" velocity="1"/>
  </joint>
  <joint name="z" type="prismatic">
    <parent link="carriage"/><child link="mast"/><axis xyz="0 0 1"/>
    <limit lower="-0.35" upper="0" effort="80" velocity="1"/>
  </joint>
  <joint name="yaw" type="continuous">
    <parent link="mast"/><child link="palm"/><axis xyz="0 0 1"/>
  </joint>
  <joint name="finger" type="prismatic">
    <parent link="palm"/><child link="left"/><axis xyz="0 1 0"/>
    <limit lower="0" upper="0.04" effort="20" velocity="1"/>
  </joint>
  <joint name="finger2" type="prismatic">
    <parent link="palm"/><child link="right"/><axis xyz="0 1 0"/>
    <limit lower="-0.04" upper="0" effort="20" velocity="1"/><mimic joint="finger" multiplier="-1"/>
  </joint>
</robot>
"""


@pytest.fixture
def gantry(tmp_path):
    """The config of a workcell whose robot is a URDF with slides, a continuous joint, a mimic finger and no servos."""
    path = tmp_path / "gantry.urdf"
    path.write_text(GANTRY_URDF)
    return WorkcellConfig(robot=path)
