import json
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.configs import build
from perception.formats.meshes import diameter_of
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, transform
from perception.render.config import RenderConfig
from perception.robot.config import Mount, WorkcellConfig
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.preflight import check_expert
from perception.robot.envs.view_ranges import for_workcell
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.convex import convex_pieces, volume
from perception.robot.model.loading import load_arm
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import TASKS, Task
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach

GANTRY = """<robot name="gantry"><link name="base"/>
<link name="beam"><visual><geometry><box size="0.02 0.02 0.02"/></geometry></visual>{mass}</link>
<link name="carriage">{mass}</link><link name="mast">{mass}</link>
<link name="palm"><visual><geometry><box size="0.03 0.1 0.02"/></geometry></visual>{mass}</link>
<link name="left"><visual><origin xyz="0 0.004 -0.04"/><geometry><box size="0.02 0.008 0.06"/></geometry></visual>
{mass}</link>
<link name="right"><visual><origin xyz="0 -0.004 -0.04"/><geometry><box size="0.02 0.008 0.06"/></geometry></visual>
{mass}</link>
<joint name="x" type="prismatic"><parent link="base"/><child link="beam"/><origin xyz="0 0 0.4"/><axis xyz="1 0 0"/>
<limit lower="0" upper="0.5" effort="80" velocity="1"/></joint>
<joint name="y" type="prismatic"><parent link="beam"/><child link="carriage"/><axis xyz="0 1 0"/>
<limit lower="-0.3" upper="0.3" effort="80" velocity="1"/></joint>
<joint name="z" type="prismatic"><parent link="carriage"/><child link="mast"/><axis xyz="0 0 1"/>
<limit lower="-0.35" upper="0" effort="80" velocity="1"/></joint>
<joint name="turn" type="continuous"><parent link="mast"/><child link="palm"/><axis xyz="0 0 1"/></joint>
<joint name="finger" type="prismatic"><parent link="palm"/><child link="left"/><axis xyz="0 1 0"/>
<limit lower="0" upper="0.04" effort="20" velocity="1"/></joint>
<joint name="finger2" type="prismatic"><parent link="palm"/><child link="right"/><axis xyz="0 1 0"/>
<limit lower="-0.04" upper="0" effort="20" velocity="1"/><mimic joint="finger" multiplier="-1"/></joint>
</robot>""".format(
    mass='<inertial><mass value="0.1"/><inertia ixx="1e-4" iyy="1e-4" izz="1e-4" ixy="0" ixz="0" iyz="0"/></inertial>'
)
ON_THE_WRIST = Mount("body4", (0.05, 0, 0.03), (0.05, 0, 1), (1, 0, 0))


def as_mesh(shape):
    return Mesh(Part(np.array(shape.vertices), np.array(shape.faces), diameter_of(shape.vertices)))


@pytest.fixture
def gantry(tmp_path):
    (tmp_path / "gantry.urdf").write_text(GANTRY)
    return WorkcellConfig(tmp_path / "gantry.urdf")


@pytest.mark.parametrize("name", TASKS)
def test_every_tasks_script_works_with_the_built_in_arm_and_part(name, mesh):
    task = build(Task, {"name": name}, "test")
    assert check_expert(lay_out_workcell(WorkcellConfig(), task, mesh), task) >= 0.9


def test_a_script_that_foresees_does_not_ring_when_its_commands_are_late(workcell, rng):
    stiff = replace(workcell.config, actuators={"all": {"kp": 400, "torque_limit": 60, "delay": 0.15}})
    task, ringing = Reach(), {}
    late = lay_out_workcell(stiff, task, workcell.mesh, checks=False)
    for foresees in (False, True):
        world, targets = Environment(late, task, 8, rng), []
        for _ in range(100):
            world.step(world.joints + task.expert_actions(world, foresees) * task.longest_steps(late.arm))
            targets.append(world.commanded.copy())
        ringing[foresees] = np.abs(np.diff(targets[-30:], axis=0)).mean()
    assert ringing[True] < ringing[False] / 10


def test_a_urdf_with_slides_mimic_fingers_and_no_servos_lifts(gantry, cube):
    task = Lift(max_joint_speed=10)
    workcell = lay_out_workcell(gantry, task, cube)
    assert workcell.arm.joint_names == ["x", "y", "z", "turn", "finger"]
    assert workcell.arm.jaws.gaps[[0, -1]] == pytest.approx([0, 0.08], abs=2e-3)
    assert check_expert(workcell, task) >= 0.9


@pytest.mark.real
@pytest.mark.parametrize("suffix", ["xml", "urdf"])
def test_the_so101_lifts_from_its_makers_files(suffix, shared, cube):
    workcell = lay_out_workcell(WorkcellConfig(shared / f"robots/so101/so101_new_calib.{suffix}"), Lift(), cube)
    assert workcell.arm.joint_names[::5] == ["shoulder_pan", "gripper"]
    assert check_expert(workcell, Lift()) >= 0.9


def test_the_chain_and_its_jacobian_equal_mujocos(gantry, lift_workcell, rng):
    for arm in (load_arm(gantry)[0], lift_workcell.arm):
        data, jacobian = mujoco.MjData(arm.model), np.zeros((6, arm.model.nv))
        for joints in rng.uniform(*arm.limits.T, (5, 1, len(arm.limits))):
            data.qpos = arm.qpos(joints)[0]
            mujoco.mj_forward(arm.model, data)
            mujoco.mj_jacSite(arm.model, data, jacobian[:3], jacobian[3:], data.site("tool").id)
            pose = np.column_stack([data.site("tool").xmat.reshape(3, 3), data.site("tool").xpos])
            assert arm.chain.pose(joints)[0, :3] == pytest.approx(pose)
            assert arm.chain.jacobian(joints)[0] == pytest.approx(jacobian[:, : len(arm.chain.axes)])


def test_a_concave_part_keeps_its_hollow():
    ring = as_mesh(trimesh.creation.annulus(0.03, 0.04, 0.02)).part
    pieces = convex_pieces(ring)
    assert len(pieces) > 1
    assert 0.7 < sum(map(volume, pieces)) / (np.pi * (0.04**2 - 0.03**2) * 0.02) < 1.5


@pytest.mark.parametrize("diameter", [0.02, 0.13, 0.3])
def test_the_cell_keeps_parts_of_any_size_in_view(diameter, mesh):
    sized = replace(mesh, part=replace(mesh.part, diameter=diameter))
    workcell = lay_out_workcell(WorkcellConfig(), Reach(), sized, Camera.centred(1920, 1080, 1400.0))
    corners = np.array([[x, y, diameter / 4] for x in workcell.region[:, 0] for y in workcell.region[:, 1]])
    pixels = workcell.camera.project(transform(invert(workcell.mount_from_camera), corners))
    assert ((pixels > 0) & (pixels < (workcell.camera.width, workcell.camera.height))).all()
    assert workcell.region.mean(axis=0) == pytest.approx([0.36, 0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"region": [[0.8, 0.9], [0, 0.1]]}, "cannot reach"),
        ({"mount": {"position": [1, 0, 0.5], "looks_at": [2, 0, 0]}}, "does not see"),
        ({"mount": {"position": [5, 0, 5]}}, "pixels across"),
        ({"mount": {"position": [0.36, 0, 0.8]}}, "cell.mount.up"),
        ({"mount": {"position": [-0.15, 0, 0.35]}, "region": [[0.35, 0.4], [0, 0.01]]}, "the arm hides"),
        ({"mount": {"link": "hand", "position": [0, 0, 0], "looks_at": [1, 0, 0]}}, "Choose among body1"),
        ({"tool": "tcp"}, "cell.tool names tcp"),
        ({"home": {"pan": 90}}, "radians"),
        ({"actuators": {"elbo": {"kp": 3}}}, "Choose among pan, shoulder, elbow"),
        ({"actuators": {"all": {"gian": 3}}}, "Did you mean gain"),
    ],
)
def test_a_cell_that_cannot_work_is_refused(values, message, mesh):
    with pytest.raises(UserError, match=message):
        lay_out_workcell(build(WorkcellConfig, values, "test"), Reach(), mesh)


def test_parts_too_large_or_too_heavy_are_refused(cube):
    with pytest.raises(UserError, match="--task none"):
        lay_out_workcell(WorkcellConfig(), Reach(), as_mesh(trimesh.creation.box([0.6] * 3)))
    with pytest.raises(UserError, match="150 mm wide, and the jaws open to 120 mm"):
        lay_out_workcell(WorkcellConfig(), Lift(), as_mesh(trimesh.creation.box([0.15] * 3)))
    with pytest.raises(UserError, match="scripted lift works in only 0%"):
        check_expert(lay_out_workcell(WorkcellConfig(part_mass=20), Lift(), cube), Lift())


def test_a_stored_cell_needs_no_file(gantry, cube):
    workcell = lay_out_workcell(gantry, Lift(), cube)
    text = json.dumps(workcell.to_stored())
    gantry.robot.unlink()
    again = Workcell.from_stored(json.loads(text), cube, "test")
    assert again.arm.chain.pose(again.home[None]) == pytest.approx(workcell.arm.chain.pose(workcell.home[None]))
    assert again.arm.jaws.gaps == pytest.approx(workcell.arm.jaws.gaps)


def test_a_wrist_camera_moves_with_the_arm_over_a_raised_table(mesh, rng):
    config = WorkcellConfig(mount=ON_THE_WRIST, table_height=0.03, region=((0.36, 0.4), (-0.03, 0.03)))
    workcell = lay_out_workcell(config, Reach(), mesh)
    stage, pose, joints = (
        WorkcellRenderer(workcell, None, rng),
        workcell.place_part(rng),
        workcell.home + np.array([0.1, 0, 0, 0]),
    )
    assert transform(pose, mesh.part.vertices)[:, 2].min() == pytest.approx(0.03, abs=0.004)
    (target,) = stage.render(stage.sample_scene(pose, rng), pose, joints, rng).instances
    assert workcell.base_from_camera(joints) @ target.camera_from_part == pytest.approx(pose, abs=1e-5)
    assert np.abs(workcell.base_from_camera(joints) - workcell.base_from_camera(workcell.home)).max() > 0.05
    assert for_workcell(RenderConfig(), workcell).scene.view.roll_deg == (-180, 180)
