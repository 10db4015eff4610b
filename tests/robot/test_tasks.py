"""The task registry and the scripted experts."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.configs import build
from perception.robot.config import WorkcellConfig
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.preflight import check_expert
from perception.robot.tasks import TASKS, Task, register_task, registry
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.place import Place
from perception.robot.tasks.reach import Reach


def test_the_built_in_tasks_are_registered_in_order():
    assert list(TASKS.items()) == [("lift", Lift), ("place", Place), ("reach", Reach)]


def test_a_config_without_a_name_is_a_reach():
    assert build(Task, {}, "test") == Reach()


def test_a_registered_task_is_built_from_a_config(monkeypatch):
    monkeypatch.setattr(registry, "TASKS", dict(TASKS))

    @register_task
    @dataclass(frozen=True)
    class Hover(Reach):
        name: str = "hover"
        hover_height: float = 0.1

    assert build(Task, {"name": "hover", "hover_height": 0.2}, "test") == Hover(hover_height=0.2)


def test_a_task_cannot_take_the_name_of_another():
    class Unnamed(Task):
        pass

    with pytest.raises(ValueError, match="Reach is already registered as 'reach'"):
        register_task(Unnamed)


@pytest.mark.parametrize("name", ["push", ["lift"]], ids=str)
def test_an_unknown_task_is_refused_with_the_choices(name):
    with pytest.raises(UserError, match=r"The task is .* Choose among lift, place, reach, or"):
        build(Task, {"name": name}, "test")


def test_importing_the_tasks_loads_neither_torch_nor_mujoco():
    program = "import sys, perception.robot.tasks; print(sorted({'torch', 'mujoco'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize("name", TASKS)
def test_each_scripted_expert_succeeds_with_the_built_in_arm_and_part(name, mesh):
    task = build(Task, {"name": name}, "test")
    workcell = lay_out_workcell(WorkcellConfig(), task, mesh)
    assert check_expert(workcell, task) >= 0.9


def test_delay_compensation_keeps_the_expert_from_oscillating(mesh, rng):
    task = Reach()
    config = WorkcellConfig(actuators={"all": {"kp": 400, "torque_limit": 60, "delay": 0.15}})
    workcell = lay_out_workcell(config, task, mesh, checks=False)

    def final_oscillation(compensate_delay):
        """The mean change of the joint targets from step to step, long after the tool should have arrived."""
        environment = Environment(workcell, task, 8, rng)
        targets = []
        for _ in range(100):
            actions = environment.expert_actions(compensate_delay)
            targets.append(environment.joints + actions * task.action_scale(workcell.arm))
            environment.step(targets[-1])
        return np.abs(np.diff(targets[-30:], axis=0)).mean()

    uncompensated = final_oscillation(compensate_delay=False)
    compensated = final_oscillation(compensate_delay=True)
    assert compensated < uncompensated / 10


def test_a_urdf_with_slides_mimic_fingers_and_no_servos_lifts(gantry, cube):
    task = Lift(max_joint_speed=10)
    workcell = lay_out_workcell(gantry, task, cube)
    assert workcell.arm.joint_names == ["x", "y", "z", "yaw", "finger"]
    assert workcell.arm.jaws.gaps[[0, -1]] == pytest.approx([0, 0.08], abs=2e-3)
    assert check_expert(workcell, task) >= 0.9


@pytest.mark.real
@pytest.mark.parametrize("suffix", ["xml", "urdf"])
def test_the_so101_lifts_from_its_makers_files(suffix, shared, cube):
    config = WorkcellConfig(robot=shared / f"robots/so101/so101_new_calib.{suffix}")
    workcell = lay_out_workcell(config, Lift(), cube)
    assert workcell.arm.joint_names[::5] == ["shoulder_pan", "gripper"]
    assert check_expert(workcell, Lift()) >= 0.9


def test_a_part_too_heavy_for_the_expert_is_refused(lift_workcell):
    workcell = replace(lift_workcell, config=WorkcellConfig(part_mass=20))
    with pytest.raises(UserError, match="scripted lift works in only 0%"):
        check_expert(workcell, Lift())
