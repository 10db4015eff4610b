"""The runtime, in an interpreter that can import only numpy, OpenCV, onnxruntime and this package."""

import json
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

REPLAY_SCRIPT = """
import sys
import numpy as np
from perception.runtime import CameraFrame, Controller, read_camera

run = sys.argv[1]
episode = dict(np.load("episode.npz"))
camera = read_camera(f"{run}/stand_in/camera.json")
controller = Controller(f"{run}/encoder.onnx", f"{run}/policy.onnx", camera, episode["base_from_camera"])
frames = iter(episode["frames"])
poses = []
targets = []
for step, positions in enumerate(episode["joints"]):
    if step % episode["steps_per_frame"] == 0:
        estimate = controller.see(CameraFrame(next(frames)[..., ::-1], "bgr"))
        poses.append(estimate.camera_from_part if estimate else np.zeros((4, 4)))
    alphabetical = dict(sorted(zip(controller.joint_names, positions)))
    targets_by_name = controller.act(alphabetical)
    targets.append([targets_by_name[name] for name in controller.joint_names])
np.savez("replayed.npz", poses=poses, targets=targets)
"""

DRIVER_MODULE = """
import numpy as np
from perception.runtime import CameraFrame, Driver, JointState

class IdealArm(Driver):
    def __init__(self):
        self.positions = {"pan": 0, "shoulder": -0.2, "elbow": 1.4, "wrist": 1.0}
        self.rgb = np.load("frame.npy")

    def read(self):
        return JointState(self.positions)

    def write(self, targets):
        self.positions = dict(targets)

    def frame(self):
        return CameraFrame(self.rgb, "rgb")
"""


@pytest.fixture
def minimal_python(tmp_path):
    """Runs Python in `tmp_path`, without any other installed package."""
    packages = tmp_path / "packages"
    packages.mkdir()
    for module in (np, cv2, onnxruntime, perception):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    site_packages = Path(np.__file__).parents[1]
    for shared_libraries in site_packages.glob("*.libs"):
        (packages / shared_libraries.name).symlink_to(shared_libraries)

    def call(*arguments):
        command = [sys.executable, "-S", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(packages)}, capture_output=True, text=True)

    assert "No module named 'torch'" in call("-c", "import torch").stderr
    return call


def roll_out_in_torch(run, clear_scene, rng):
    """Simulates one episode with the run's checkpoints in place of its ONNX files. Returns what the replay needs."""
    stored = StoredPolicy(run / "policy.onnx")
    workcell = stored.workcell
    task = stored.task
    base_from_camera = workcell.mount_from_camera
    estimator = torch_pose_estimator(PoseEncoder.rebuild(read_checkpoint(run / "encoder/best.ckpt")))
    checkpoint = read_checkpoint(run / "policy/policy.ckpt")
    hidden_sizes = checkpoint["config"]["ppo"]["hidden"]
    policy = Policy(Interface(workcell, task, "none"), hidden_sizes, checkpoint["ppo"]["actor_state_dict"]).eval()

    renderer, scene, base_from_part = clear_scene
    env_ids = np.array([0])
    env = Environment(workcell, task, 1, rng)
    env.reset(env_ids, base_from_part[None], starts=workcell.home[None])
    held_pose = HeldPose(1)
    episode = {"frames": [], "poses": [], "joints": [], "targets": []}
    for step in range(task.steps):
        if step % task.steps_per_frame == 0:
            rgb = renderer.render(scene, env.base_from_part[0], env.joints[0], rng).rgb
            estimate = observe_pose(
                estimator, rgb, workcell.camera, base_from_camera, workcell.known_table, with_features=False
            ).estimate
            episode["frames"].append(rgb)
            episode["poses"].append(estimate.camera_from_part if estimate else np.zeros((4, 4)))
            if estimate:
                observed_pose = base_from_camera @ estimate.camera_from_part
                held_pose.update(env_ids, observed_pose[None], np.array([estimate.confidence]))
        inputs = {name: torch.from_numpy(value) for name, value in held_pose.policy_inputs(env.joints).items()}
        with torch.no_grad():
            (targets,) = policy(**inputs)
        episode["joints"].append(env.joints[0])
        episode["targets"].append(targets[0].numpy())
        held_pose.wait(1 / task.control_hz)
        env.step(targets.numpy())
    return episode | {"base_from_camera": base_from_camera, "steps_per_frame": task.steps_per_frame}


def test_it_reproduces_the_poses_and_actions_of_torch_over_an_episode(minimal_python, run, clear_scene, rng, tmp_path):
    episode = roll_out_in_torch(run, clear_scene, rng)
    assert np.ptp(episode["targets"], axis=0).max() > 0.2
    np.savez(tmp_path / "episode.npz", **episode)

    assert minimal_python("-c", REPLAY_SCRIPT, run).stderr == ""
    replayed = np.load(tmp_path / "replayed.npz")
    assert replayed["poses"] == pytest.approx(np.array(episode["poses"]), abs=1e-3)
    assert replayed["targets"] == pytest.approx(np.array(episode["targets"]), abs=1e-3)


def test_it_deploys_on_a_users_driver(minimal_python, run, true_rig, clear_frames, tmp_path):
    with_part, _, _ = clear_frames
    (tmp_path / "my_driver.py").write_text(DRIVER_MODULE)
    np.save(tmp_path / "frame.npy", with_part)
    arm = ["--driver", "my_driver:IdealArm", "--rig", true_rig, "--limit", "frame_age=9"]
    result = minimal_python("-m", "perception", "deploy", run, *arm, "--out", "out", "--seconds", 1, "--move")
    assert "Attempt 1 ended" in result.stdout, result.stderr
    assert "to a command" in result.stdout


def test_it_deploys_a_pixel_policy_with_no_encoder_file(
    minimal_python, scripted_pixel_policy, workcell, true_rig, tmp_path
):
    policy = scripted_pixel_policy(workcell, [workcell.home + 0.2])
    (tmp_path / "my_driver.py").write_text(DRIVER_MODULE)
    np.save(tmp_path / "frame.npy", np.full((36, 48, 3), 255, np.uint8))
    arm = ["--driver", "my_driver:IdealArm", "--rig", true_rig, "--limit", "frame_age=9"]
    result = minimal_python("-m", "perception", "deploy", policy, *arm, "--out", "out", "--move")
    assert "Attempt 1 ended." in result.stdout, result.stderr
    (attempt,) = json.loads((tmp_path / "out/outcomes.json").read_text())["attempts"]
    assert attempt["joint_path"][-1] == pytest.approx(workcell.home + 0.2, abs=1e-4)
