"""Relative and integrated actions, in the exported graph and in the simulation."""

import numpy as np
import pytest
import torch

from perception.policy.actor import Interface
from perception.policy.config import make_policy_config
from perception.robot.config import WorkcellConfig
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.model.loading import robot_path
from perception.robot.tasks.actions import MAX_LEAD
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach


def inputs_at(joints, confidence=1.0):
    return {"confidence": torch.full((len(joints),), confidence), "joint_positions": torch.tensor(joints).float()}


@pytest.mark.parametrize("memory", ["none", "history", "recurrent"])
@pytest.mark.parametrize("actions", ["relative", "integrated"])
def test_the_graph_gives_the_targets_that_the_scripted_expert_counts_on(actions, memory, lift_workcell, rng):
    task = Lift(actions=actions)
    environment = Environment(lift_workcell, task, 3, rng)
    interface = Interface(lift_workcell, task, memory)
    history = torch.zeros(3, interface.history_size)
    for _ in range(12):
        action = rng.uniform(-0.3, 1, environment.joints.shape)
        targets, history = interface.joint_targets(torch.tensor(action).float(), inputs_at(environment.joints), history)
        np.testing.assert_allclose(targets, environment.targets_for(action), atol=1e-5)
        environment.step(targets.numpy())


def test_a_blocked_joints_target_stops_at_the_lead_and_the_grippers_at_one_step(lift_workcell):
    task = Lift(actions="integrated")
    interface = Interface(lift_workcell, task, "history")
    middle = lift_workcell.arm.limits.mean(axis=1)
    history = torch.zeros(1, interface.history_size)
    for _ in range(10):
        targets, history = interface.joint_targets(torch.ones(1, len(middle)), inputs_at(middle[None]), history)
    lead = targets[0].numpy() - middle
    assert lead[:-1] == pytest.approx(MAX_LEAD, abs=1e-6)
    assert lead[-1] == pytest.approx(task.action_scale(lift_workcell.arm)[-1], abs=1e-6)


@pytest.mark.parametrize("confidence", [1.0, 0.0])
def test_a_soft_arm_sinks_under_relative_actions_and_not_under_integrated_ones(confidence, cube, rng, tmp_path):
    """With a confidence of 0 the part is unseen, and the arm must hold still whatever the action."""
    robot = tmp_path / "arm.xml"
    robot.write_text(robot_path(WorkcellConfig(), grasps=True).read_text().replace(' gravcomp="1"', ""))
    config = WorkcellConfig(robot=robot, actuators={"all": {"kp": 40, "kd": 3}})
    workcell = lay_out_workcell(config, Lift(), cube, checks=False)
    drops = {}
    for actions in ("relative", "integrated"):
        task = Lift(actions=actions, start_spread=0)
        environment = Environment(workcell, task, 1, rng)
        interface = Interface(workcell, task, "history")
        history = torch.zeros(1, interface.history_size)
        action = torch.full((1, len(workcell.home)), 1 - confidence)
        heights = []
        for _ in range(20):
            targets, history = interface.joint_targets(action, inputs_at(environment.joints, confidence), history)
            environment.step(targets.numpy())
            heights.append(environment.base_from_tool[0, 2, 3])
        drops[actions] = heights[7] - heights[-1]  # After the servos have taken up their load.
    assert drops["relative"] > 0.02
    assert abs(drops["integrated"]) < 0.001


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "relative"),
        ({"task": {"name": "lift"}}, "integrated"),
        ({"workcell": {"robot": "arm.xml"}}, "integrated"),
        ({"task": {"name": "lift", "actions": "relative"}}, "relative"),
        ({"task": {"actions": "integrated"}}, "integrated"),
    ],
)
def test_new_policies_with_memory_integrate_their_actions(values, expected):
    assert make_policy_config(values, "test").task.actions == expected


def test_a_stored_task_without_the_key_has_relative_actions():
    assert Reach().actions == Lift().actions == "relative"
