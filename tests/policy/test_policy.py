import shutil

import mujoco
import numpy as np
import pytest
import torch

from perception.formats.checkpoints import read_checkpoint
from perception.policy.actor import Interface
from perception.robot.arm import Arm
from perception.robot.reach import Reach


def test_the_graphs_kinematics_equal_mujocos(mesh, rng):
    arm = Arm()
    data, interface = mujoco.MjData(arm.model), Interface(arm, Reach(), mesh.part)
    for joints in rng.uniform(*arm.limits.T, (10, 4)):
        data.qpos = joints
        mujoco.mj_kinematics(arm.model, data)
        tool = interface.tool_position(torch.tensor(joints[None]).float())
        assert tool[0].numpy() == pytest.approx(data.site("tool").xpos, abs=1e-6)


def test_targets_are_bounded_in_step_and_range(mesh):
    interface = Interface(Arm(), Reach(max_joint_speed=2, control_hz=20), mesh.part)
    targets = interface.targets(torch.tensor([[9.0, -9, 0.5, 1]]), torch.ones(1), torch.tensor([[0.0, 0, 1, 1.88]]))
    assert targets[0].tolist() == pytest.approx([0.1, -0.1, 1.05, 1.9])


def test_ppo_learns_and_resumes(run, sim2real, mistake, tmp_path):
    before = read_checkpoint(run / "policy/policy.ckpt", "policy")["success"]
    assert np.mean(before[:3]) < 5 < 30 < np.mean(before[-10:])
    out = shutil.copytree(run / "policy", tmp_path / "policy")
    command = ["policy", "-c", run / "policy/policy.yaml", "--out", out]
    sim2real(*command, "--set", "iterations=66")
    after = read_checkpoint(out / "policy.ckpt")["success"]
    assert after[:60] == before
    assert len(after) == 66
    assert after[-1] > 30
    assert "task.clearance was" in mistake(*command, "--set", "task.clearance=0.05")
