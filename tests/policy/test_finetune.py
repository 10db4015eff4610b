"""Fine-tuning on recorded episodes. test_pixel_policy.py has the same for pixels."""

import pytest
import torch

from perception.errors import UserError
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.files import read_json
from perception.policy.actor import Interface
from perception.policy.recorded_steps import RecordedSteps
from perception.policy.step_weights import advantage_weights, cloning_weights
from perception.robot.tasks.reach import Reach


def episode(start, succeeded, steps=1):
    return RecordedSteps(torch.full((steps, 60), float(start)), torch.zeros(steps, 2), succeeded)


def test_cloning_leaves_out_only_known_failures():
    episodes = [episode(0, True, 2), episode(0, False, 3), episode(0, None)]
    assert cloning_weights(episodes).tolist() == [1, 1, 0, 0, 0, 1]


def test_a_success_counts_for_more_from_a_start_that_mostly_fails():
    easy = [episode(0, True)] * 9 + [episode(0, False)]
    hard = [episode(1, True)] + [episode(1, False)] * 9
    weights = advantage_weights([*easy, *hard, episode(1, None)])
    assert weights[10] > 4 * weights[0] > 0
    assert weights[0] > 1 > weights[11] > weights[9]
    assert weights[20] == 0


@pytest.mark.parametrize("succeeded", [True, False, None])
def test_advantages_need_both_outcomes(succeeded):
    with pytest.raises(UserError, match="needs both outcomes"):
        advantage_weights([episode(start, succeeded) for start in range(3)])


@pytest.mark.parametrize("actions", ["relative", "integrated"])
def test_an_action_is_recovered_from_its_targets(workcell, actions):
    interface = Interface(workcell, Reach(actions=actions), "history")
    inputs = {
        "joint_positions": torch.tensor(workcell.home[None], dtype=torch.float32),
        "base_from_part": torch.eye(4)[None],
        "confidence": torch.ones(1),
        "age": torch.zeros(1),
    }
    history = torch.zeros(1, interface.history_size)
    for action in torch.tensor([[[0.2, -0.1, 0.3, 0.0]], [[-0.1, 0.2, 0.1, 0.2]]]):
        targets, next_history = interface.joint_targets(action, inputs, history)
        assert torch.allclose(interface.action_for(targets, inputs["joint_positions"], history), action, atol=1e-4)
        history = next_history


@pytest.mark.e2e
def test_a_released_pose_policy_is_fine_tuned_and_keeps_its_skill(run, sim2real, mistake, tmp_path):
    sim2real("record", run, "--expert", "--episodes=2", "--out", tmp_path / "episodes")
    command = ["finetune", run, tmp_path / "episodes", "--updates=200", "--simulation-weight=0.7"]
    sim2real(*command, "--out", tmp_path / "tuned", "--json", tmp_path / "figures.json")
    figures = read_json(tmp_path / "figures.json")
    assert figures["action_errors"][1] < figures["action_errors"][0]
    assert figures["simulated_success"][1] > 80
    assert StoredPolicy(tmp_path / "tuned/policy.onnx").task == StoredPolicy(run / "policy.onnx").task
    assert (tmp_path / "tuned/encoder.onnx").read_bytes() == (run / "encoder.onnx").read_bytes()
    assert "holds a policy" in mistake(*command, "--out", tmp_path / "tuned")
