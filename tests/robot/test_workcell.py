"""Loading an arm, laying out a workcell, and storing and rendering it."""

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
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.view_ranges import for_workcell
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.convex import convex_pieces, hull_volume
from perception.robot.model.loading import load_arm, robot_path
from perception.robot.model.workcell import Workcell
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach


def as_mesh(shape):
    """Converts a mesh of trimesh's."""
    return Mesh(Part(np.array(shape.vertices), np.array(shape.faces), diameter_of(shape.vertices)))


def test_the_chain_and_its_jacobian_equal_mujocos(gantry, lift_workcell, rng):
    gantry_arm, _ = load_arm(gantry)
    for arm in (gantry_arm, lift_workcell.arm):
        data = mujoco.MjData(arm.model)
        tool = data.site("tool")
        jacobian = np.zeros((6, arm.model.nv))
        low, high = arm.limits.T
        for _ in range(5):
            joints = rng.uniform(low, high)[None]
            data.qpos = arm.qpos(joints)[0]
            mujoco.mj_forward(arm.model, data)
            mujoco.mj_jacSite(arm.model, data, jacobian[:3], jacobian[3:], tool.id)
            base_from_tool = np.column_stack([tool.xmat.reshape(3, 3), tool.xpos])
            assert arm.chain.pose(joints)[0, :3] == pytest.approx(base_from_tool)
            assert arm.chain.jacobian(joints)[0] == pytest.approx(jacobian[:, : arm.num_arm_joints])


def test_the_home_pose_comes_from_the_config_and_then_from_the_keyframe(mesh, tmp_path):
    spec = mujoco.MjSpec.from_file(str(robot_path(WorkcellConfig(), grasps=False)))
    for key in list(spec.keys):
        spec.delete(key)
    spec.add_key(name="home", qpos=[0.1, 0.2, 1.3, 1.4])
    path = tmp_path / "arm.xml"
    path.write_text(spec.to_xml())
    config = WorkcellConfig(robot=path, home={"shoulder": -0.1})
    workcell = lay_out_workcell(config, Reach(), mesh, checks=False)
    assert workcell.home == pytest.approx([0.1, -0.1, 1.3, 1.4])


def test_a_concave_part_keeps_its_hollow():
    ring = as_mesh(trimesh.creation.annulus(r_min=0.03, r_max=0.04, height=0.02))
    true_volume = np.pi * (0.04**2 - 0.03**2) * 0.02
    pieces = convex_pieces(ring.part)
    assert len(pieces) > 1
    assert 0.7 < sum(hull_volume(piece) for piece in pieces) / true_volume < 1.5


@pytest.mark.parametrize("diameter", [0.02, 0.13, 0.3])
def test_the_default_layout_keeps_parts_of_any_size_in_view(diameter, mesh):
    resized = replace(mesh, part=replace(mesh.part, diameter=diameter))
    workcell = lay_out_workcell(WorkcellConfig(), Reach(), resized, Camera.centred(1920, 1080, 1400.0))
    camera = workcell.camera
    x_limits, y_limits = workcell.region.T
    corners = np.array([[x, y, diameter / 4] for x in x_limits for y in y_limits])
    pixels = camera.project(transform(invert(workcell.mount_from_camera), corners))
    assert (pixels > 0).all()
    assert (pixels < (camera.width, camera.height)).all()
    assert workcell.region.mean(axis=0) == pytest.approx([0.36, 0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"region": [[0.8, 0.9], [0, 0.1]]}, "cannot reach"),
        ({"mount": {"position": [1, 0, 0.5], "looks_at": [2, 0, 0]}}, "does not see"),
        ({"mount": {"position": [5, 0, 5]}}, "pixels across"),
        ({"mount": {"position": [0.36, 0, 0.8]}}, "workcell.mount.up"),
        ({"mount": {"position": [-0.15, 0, 0.35]}, "region": [[0.35, 0.4], [0, 0.01]]}, "the arm hides"),
        ({"mount": {"link": "hand", "position": [0, 0, 0], "looks_at": [1, 0, 0]}}, "Choose among body1"),
        ({"mount": {"link": "body4"}}, "needs a position and a looks_at"),
        ({"mount": {"looks_at": [1, 0, 0]}}, "position is not"),
        ({"tool": "tcp"}, "workcell.tool names tcp"),
        ({"home": {"pan": 90}}, "radians"),
        ({"actuators": {"elbo": {"kp": 3}}}, "Choose among pan, shoulder, elbow"),
        ({"actuators": {"all": {"dampng": 3}}}, "Did you mean damping"),
    ],
)
def test_a_workcell_that_cannot_work_is_refused(values, message, mesh):
    with pytest.raises(UserError, match=message):
        lay_out_workcell(build(WorkcellConfig, values, "test"), Reach(), mesh)


def test_a_part_too_large_to_reach_over_is_refused():
    box = as_mesh(trimesh.creation.box([0.6, 0.6, 0.6]))
    with pytest.raises(UserError, match="--task none"):
        lay_out_workcell(WorkcellConfig(), Reach(), box)


def test_a_part_too_wide_for_the_jaws_is_refused():
    box = as_mesh(trimesh.creation.box([0.15, 0.15, 0.15]))
    with pytest.raises(UserError, match="150 mm wide, and the jaws open to 120 mm"):
        lay_out_workcell(WorkcellConfig(), Lift(), box)


def test_a_stored_workcell_needs_no_robot_file(gantry, cube):
    workcell = lay_out_workcell(gantry, Lift(), cube)
    text = json.dumps(workcell.to_stored())
    gantry.robot.unlink()

    restored = Workcell.from_stored(json.loads(text), cube, "test")
    assert restored.arm.chain.pose(restored.home[None]) == pytest.approx(workcell.arm.chain.pose(workcell.home[None]))
    assert restored.arm.jaws.gaps == pytest.approx(workcell.arm.jaws.gaps)


def test_a_wrist_camera_moves_with_the_arm_over_a_raised_table(mesh, rng):
    mount = Mount(link="body4", position=(0.05, 0, 0.03), looks_at=(0.05, 0, 1), up=(1, 0, 0))
    config = WorkcellConfig(mount=mount, table_height=0.03, region=((0.36, 0.4), (-0.03, 0.03)))
    workcell = lay_out_workcell(config, Reach(), mesh)
    renderer = WorkcellRenderer(workcell, None, rng)

    base_from_part = workcell.place_part(rng)
    lowest_point = transform(base_from_part, mesh.part.vertices)[:, 2].min()
    assert lowest_point == pytest.approx(0.03, abs=0.004)

    joints = workcell.home + np.array([0.1, 0, 0, 0])
    base_from_camera = workcell.base_from_camera(joints)
    scene = renderer.sample_scene(base_from_part, rng)
    (instance,) = renderer.render(scene, base_from_part, joints, rng).instances
    assert base_from_camera @ instance.camera_from_part == pytest.approx(base_from_part, abs=1e-5)
    assert np.abs(base_from_camera - workcell.base_from_camera(workcell.home)).max() > 0.05
    assert for_workcell(RenderConfig(), workcell).scene.view.roll_deg == (-180, 180)
