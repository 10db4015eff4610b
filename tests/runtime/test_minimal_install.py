"""The runtime, in an interpreter that can import only numpy, OpenCV, onnxruntime and this package."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch

import perception
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.checkpoints import read_checkpoint
from perception.policy.actor import Interface, Policy
from perception.robot.envs.environment import Environment
from perception.runtime.control.controller import observe_pose
from perception.runtime.control.held_pose import HeldPose

REPLAY = """
import sys
import numpy as np
from perception.runtime import CameraFrame, Controller, read_camera

run, episode = sys.argv[1], dict(np.load("episode.npz"))
controller = Controller(f"{run}/encoder.onnx", f"{run}/policy.onnx", read_camera(f"{run}/stand_in/camera.json"), episode["eye"])
frames, poses, targets = iter(episode["frames"]), [], []
for step, joints in enumerate(episode["joints"]):
    if step % episode["every"] == 0:
        found = controller.see(CameraFrame(next(frames)[..., ::-1], "bgr"))
        poses.append(found.camera_from_part if found else np.zeros((4, 4)))
    named = controller.act(dict(sorted(zip(controller.joint_names, joints))))
    targets.append([named[name] for name in controller.joint_names])
np.savez("replayed.npz", poses=poses, targets=targets)
"""

DRIVER = """
import numpy as np
from perception.runtime import CameraFrame, Driver, Readings

class Ideal(Driver):
    def __init__(self):
        self.positions, self.rgb = {"pan": 0, "shoulder": -0.2, "elbow": 1.4, "wrist": 1.0}, np.load("frame.npy")
    def read(self):
        return Readings(self.positions)
    def write(self, targets):
        self.positions = dict(targets)
    def frame(self):
        return CameraFrame(self.rgb, "rgb")
"""


@pytest.fixture
def alone(tmp_path):
    packages = tmp_path / "packages"
    packages.mkdir()
    for module in (np, cv2, onnxruntime, perception):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    for libraries in Path(np.__file__).parents[1].glob("*.libs"):
        (packages / libraries.name).symlink_to(libraries)

    def call(*arguments):
        command = [sys.executable, "-S", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(packages)}, capture_output=True, text=True)

    assert "No module named 'torch'" in call("-c", "import torch").stderr
    return call


def test_it_gives_trainings_poses_and_actions_over_a_whole_episode(alone, run, clear_scene, rng, tmp_path):
    stored, trained = StoredPolicy(run / "policy.onnx"), read_checkpoint(run / "policy/policy.ckpt")
    workcell, task, eye = stored.workcell, stored.task, stored.workcell.mount_from_camera
    estimator = torch_pose_estimator(PoseEncoder.rebuild(read_checkpoint(run / "encoder/best.ckpt")))
    hidden, weights = trained["config"]["ppo"]["hidden"], trained["ppo"]["actor_state_dict"]
    policy = Policy(Interface(workcell, task, "none"), hidden, weights).eval()
    world, (stage, scene, pose), belief = Environment(workcell, task, 1, rng), clear_scene, HeldPose(1)
    world.reset(np.array([0]), pose[None], starts=workcell.home[None])
    frames, joints, poses, targets = [], [], [], []
    for step in range(task.steps):
        if step % task.steps_per_frame == 0:
            frames.append(stage.render(scene, world.base_from_part[0], world.joints[0], rng).rgb)
            estimate = observe_pose(estimator, frames[-1], workcell.camera, eye, workcell.known_table, False).estimate
            poses.append(estimate.camera_from_part if estimate else np.zeros((4, 4)))
            belief.offer(np.array([0]), (eye @ poses[-1])[None], np.array([estimate.confidence if estimate else 0]))
        joints.append(world.joints[0])
        with torch.no_grad():
            (target,) = policy(**{key: torch.from_numpy(it) for key, it in belief.policy_inputs(world.joints).items()})
        targets.append(target[0].numpy())
        belief.wait(1 / task.control_hz)
        world.step(target.numpy())
    np.savez(tmp_path / "episode.npz", frames=frames, joints=joints, eye=eye, every=task.steps_per_frame)
    assert alone("-c", REPLAY, run).stderr == ""
    replayed = np.load(tmp_path / "replayed.npz")
    assert np.ptp(targets, axis=0).max() > 0.2
    assert replayed["poses"] == pytest.approx(np.array(poses), abs=1e-3)
    assert replayed["targets"] == pytest.approx(np.array(targets), abs=1e-3)


def test_it_deploys_on_a_users_driver(alone, run, true_rig, clear_frames, tmp_path):
    (tmp_path / "mine.py").write_text(DRIVER)
    np.save(tmp_path / "frame.npy", clear_frames[0])
    arguments = ["--driver", "mine:Ideal", "--rig", true_rig, "--limit", "frame_age=9", "--out", "out", "--seconds", 1]
    result = alone("-m", "perception", "deploy", run, *arguments, "--move")
    assert "Attempt 1 ended" in result.stdout, result.stderr
    assert "to a command" in result.stdout
