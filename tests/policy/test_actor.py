import pytest
import torch

from perception.policy.actor import Interface
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach

STEPS_OF_A_TENTH = Reach(max_joint_speed=2, control_hz=20)  # An action of 1 is a step of 0.1 rad.


def test_forward_kinematics_equal_those_of_the_arms_chain(lift_workcell, rng):
    lower_limits, upper_limits = lift_workcell.arm.limits.T
    joint_positions = rng.uniform(lower_limits, upper_limits, (10, 6))
    poses = Interface(lift_workcell, Lift(), "none").tool_pose(torch.tensor(joint_positions).float())
    assert poses.numpy() == pytest.approx(lift_workcell.arm.chain.pose(joint_positions), abs=1e-5)


def test_targets_are_bounded_in_step_and_range(workcell):
    interface = Interface(workcell, STEPS_OF_A_TENTH, "none")
    inputs = {"confidence": torch.ones(1), "joint_positions": torch.tensor([[0.0, 0, 1, 1.88]])}
    targets, _ = interface.joint_targets(torch.tensor([[9.0, -9, 0.5, 1]]), inputs, torch.zeros(1, 0))
    assert targets[0].tolist() == pytest.approx([0.1, -0.1, 1.05, 1.9])


def test_the_history_holds_motions_and_actions_newest_first(workcell):
    interface = Interface(workcell, STEPS_OF_A_TENTH, "history")
    history = torch.zeros(1, interface.history_size)
    for position, action in [(0.5, 0.3), (0.52, -0.7)]:
        inputs = {"confidence": torch.ones(1), "joint_positions": torch.full((1, 4), position)}
        _, history = interface.joint_targets(torch.full((1, 4), action), inputs, history)

    last_positions = [0.52] * 4
    has_last_step = [1]
    second_step = [0.2] * 4 + [-0.7] * 4
    first_step = [0] * 4 + [0.3] * 4
    steps_not_yet_taken = [0] * 16
    expected = last_positions + has_last_step + second_step + first_step + steps_not_yet_taken
    assert history[0].tolist() == pytest.approx(expected, abs=1e-5)
