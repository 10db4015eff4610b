"""Simulated rollouts and `deploy`'s attempts, as LeRobot datasets."""

import numpy as np

from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.lerobot.dataset import LeRobotDataset
from perception.formats.lerobot.frames import read_all_frames
from perception.formats.lerobot.joints import ArmChoice, read_arm_logs


def test_the_experts_episodes_resume_as_if_unbroken(run, sim2real, mistake, tmp_path):
    command = ["record", run, "--width=64", "--out"]
    assert "Add --expert" in mistake(*command, tmp_path / "whole")
    sim2real(*command, tmp_path / "whole", "--expert", "--episodes=3")
    sim2real(*command, tmp_path / "resumed", "--expert", "--episodes=1")
    sim2real(*command, tmp_path / "resumed", "--expert", "--episodes=3")
    whole, resumed = (LeRobotDataset(tmp_path / name) for name in ("whole", "resumed"))
    assert np.array_equal(
        [episode.action for episode in whole.episodes], [episode.action for episode in resumed.episodes]
    )
    assert sum(episode.succeeded for episode in whole.episodes) >= 2

    policy = StoredPolicy(run / "policy.onnx")
    log = read_arm_logs(whole, policy.workcell.arm.joint_names, ArmChoice())[0]
    assert len(log.time) == policy.task.steps
    assert np.abs(log.position[-1] - log.position[0]).max() > 0.1
    assert np.abs(log.position[-1] - log.command[-1]).max() < 0.1
    frames = np.array([rgb for _, rgb in read_all_frames(whole.folder)], float)[:12]
    assert frames.shape[1:] == (48, 64, 3)
    assert np.abs(frames[-1] - frames[2]).max() > 60  # The policy's own camera would not have taken another.


def test_a_pixel_policy_records_its_own_actions(scripted_pixel_policy, two_camera_workcell, sim2real, tmp_path):
    targets = two_camera_workcell.home + 0.05
    sim2real(
        "record",
        scripted_pixel_policy(two_camera_workcell, [targets]),
        "--episodes=1",
        "--width=32",
        "--out",
        tmp_path / "episodes",
    )
    dataset = LeRobotDataset(tmp_path / "episodes")
    (log,) = read_arm_logs(dataset, two_camera_workcell.arm.joint_names, ArmChoice())
    assert np.allclose(log.command[-1], targets, atol=1e-5)
    assert len(dataset.cameras) == 2


def test_deploy_adds_its_attempts_with_their_outcomes(run, true_rig, sim2real, mistake, tmp_path):
    command = ["deploy", run, "--driver=sim", "--rig", true_rig, "--seconds=0.5", "--record", tmp_path / "episodes"]
    assert "Add --move" in mistake(*command, "--out", tmp_path / "dry")
    for name in ("first", "second"):
        sim2real(*command, "--move", "--out", tmp_path / name)
    dataset = LeRobotDataset(tmp_path / "episodes")
    assert [episode.succeeded for episode in dataset.episodes] == [False, False]  # Half a second is too short.
    assert len(list(read_all_frames(dataset.folder))) == 2 * round(0.5 * dataset.fps)


def test_exploration_changes_the_recorded_actions(run, true_rig, sim2real, mistake, tmp_path):
    command = ["deploy", run, "--driver=sim", "--rig", true_rig, "--seconds=1.5", "--move"]
    assert "Add --record" in mistake(*command, "--explore=0.04")
    last_actions = []
    for explore in ("0", "0.05"):
        episodes = tmp_path / f"episodes_{explore}"
        sim2real(*command, "--record", episodes, "--explore", explore, "--out", tmp_path / explore)
        last_actions.append(LeRobotDataset(episodes).episodes[0].action[-1])
    assert np.abs(last_actions[0] - last_actions[1]).max() > 1  # Degrees.
