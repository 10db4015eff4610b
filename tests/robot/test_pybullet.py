"""PyBullet behind the environment: it agrees with MuJoCo where the physics is plain, and is not MuJoCo."""

from functools import partial

import numpy as np
import pytest

from perception.errors import UserError
from perception.robot.config import WorkcellConfig
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.sim.bullet.physics import BulletPhysics
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.place import Place
from perception.robot.tasks.reach import Reach


def step_response(workcell, physics):
    """The joint positions (T, J) after a step of all targets."""
    environment = Environment(workcell, Reach(), 1, np.random.default_rng(0), physics)
    environment.reset(np.array([0]), environment.base_from_part, starts=workcell.home[None])
    path = []
    for _ in range(12):
        environment.step(workcell.home[None] + 0.2 * workcell.arm.units)
        path.append((environment.joints[0] - workcell.home) / workcell.arm.units)
    return np.array(path)


def test_late_and_soft_servos_respond_as_in_mujoco(mesh):
    config = WorkcellConfig(actuators={"all": {"kp": 40, "delay": 0.1}})
    workcell = lay_out_workcell(config, Reach(), mesh, checks=False)
    in_bullet = step_response(workcell, BulletPhysics)
    difference = np.abs(in_bullet - step_response(workcell, "batch")).max()
    assert np.abs(in_bullet[1]).max() < 0.01
    assert in_bullet[-1].min() > 0.15
    assert 1e-6 < difference < 0.02


@pytest.mark.parametrize("task", [Lift(actions="integrated"), Place(actions="integrated")], ids=["lift", "place"])
def test_the_scripted_expert_grasps_and_the_tray_holds(task, cube, rng):
    workcell = lay_out_workcell(WorkcellConfig(), task, cube)
    environment = Environment(workcell, task, 3, rng, BulletPhysics)
    for _ in range(task.steps):
        environment.step(environment.targets_for(environment.expert_actions()))
    assert environment.succeeded().all()
    assert environment.part_clearance.min() > 0.002


def test_a_users_urdf_gives_the_masses_and_must_have_the_policys_kinematics(gantry, mesh):
    workcell = lay_out_workcell(gantry, Reach(), mesh)
    physics = partial(BulletPhysics, urdf=gantry.robot)
    text = gantry.robot.read_text()
    as_trained = step_response(workcell, physics)
    assert as_trained == pytest.approx(step_response(workcell, "batch"), abs=0.02)

    gantry.robot.write_text(text.replace('mass value="0.1"', 'mass value="1.5"'))
    assert step_response(workcell, physics)[-1, 2] < as_trained[-1, 2] - 0.03  # The vertical slide sags.

    for old, new, message in [('"0 1 0"', '"0 -1 0"', "after the joint y"), ('"yaw"', '"turn"', "lacks .* yaw")]:
        gantry.robot.write_text(text.replace(old, new))
        with pytest.raises(UserError, match=message):
            step_response(workcell, physics)
