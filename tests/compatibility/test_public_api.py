"""Uses every name of docs/api.md, under its present spelling and under the one that was first released."""

import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

import perception.policy.gym  # noqa: F401
from perception import adapt, runtime

API_PAGE = Path(__file__).parents[2] / "docs/api.md"

FIRST_NAMES = SimpleNamespace(
    load="load_locator",
    estimator="Locator",
    estimator_argument="locator",
    estimate_one="locate",
    estimate_all="locate_all",
    runner="Pilot",
    joint_state="Readings",
)
PRESENT_NAMES = SimpleNamespace(
    load="load_pose_estimator",
    estimator="PoseEstimator",
    estimator_argument="estimator",
    estimate_one="estimate_pose",
    estimate_all="estimate_poses",
    runner="PolicyRunner",
    joint_state="JointState",
)
either_spelling = pytest.mark.parametrize("names", [FIRST_NAMES, PRESENT_NAMES], ids=["first", "present"])


@pytest.fixture
def camera(run):
    return runtime.read_camera(path=run / "stand_in/camera.json", size=None)


@pytest.fixture
def home(workcell):
    return dict(zip(workcell.arm.joint_names, workcell.home.tolist(), strict=True))


@pytest.mark.parametrize("package", ["perception.runtime", "perception.adapt", "perception.tasks"])
def test_the_api_page_lists_exactly_the_public_names(package):
    listed = set(re.findall(rf"^\| `{package}\.(\w+)", API_PAGE.read_text(), flags=re.MULTILINE))
    assert listed == set(import_module(package).__all__)


@either_spelling
def test_the_pose_estimator(names, run, camera, workcell, clear_frames):
    frame, _, base_from_part = clear_frames
    estimator = getattr(runtime, names.load)(path=run / "encoder.onnx", object_id=None)
    assert isinstance(estimator, getattr(runtime, names.estimator))
    assert camera == runtime.Camera(width=480, height=360, fx=452, fy=451, cx=243.5, cy=176, distortion=(0,) * 5)

    base_from_camera = workcell.base_from_camera(workcell.home)
    estimator.plane_error = 0.005
    arguments = {"frame": frame, "camera": camera, "min_confidence": 0.2, "plane": base_from_camera[2], "depth": None}
    estimate = getattr(estimator, names.estimate_one)(**arguments)
    assert isinstance(estimate, runtime.Estimate)
    np.testing.assert_allclose((base_from_camera @ estimate.camera_from_part)[:3, 3], base_from_part[:3, 3], atol=0.02)
    assert estimate.confidence > 0.2
    assert estimate.object_id == 1

    (only,) = getattr(estimator, names.estimate_all)(**arguments)
    np.testing.assert_allclose(only.camera_from_part, estimate.camera_from_part, atol=1e-6)
    segmented = estimator.segment(frame=frame, camera=camera, depth=None)
    assert (segmented & estimate.mask).sum() > 0.7 * (segmented | estimate.mask).sum()


@either_spelling
def test_the_tracker(names, run, camera, clear_frames):
    frame, empty_frame, _ = clear_frames
    estimator = getattr(runtime, names.load)(run / "encoder.onnx")
    tracker = runtime.Tracker(**{names.estimator_argument: estimator}, camera=camera, min_confidence=0.2)
    for time in (0.0, 0.1, 0.2):
        camera_frame = runtime.CameraFrame(pixels=frame[..., ::-1], order="bgr", time=time, stretched=False)
        track = tracker.update(frame=camera_frame, world_from_camera=None)
    np.testing.assert_array_equal(camera_frame.rgb, frame)
    assert isinstance(track, runtime.Track)
    assert (track.state, track.time) == ("tracking", 0.2)
    np.testing.assert_array_equal(track.camera_from_part, track.estimate.camera_from_part)
    tracker.reset()
    assert tracker.update(runtime.CameraFrame(empty_frame, "rgb")).state == "searching"


def test_the_controller(run, camera, workcell, home, clear_frames):
    controller = runtime.Controller(
        encoder=run / "encoder.onnx",
        policy=run / "policy.onnx",
        camera=camera,
        base_from_camera=workcell.mount_from_camera,
    )
    assert (controller.joint_names, controller.control_hz) == (list(home), 20)
    assert controller.see(frame=clear_frames[0], joints=None)
    assert controller.act(joints=home, imu=None) != pytest.approx(home, abs=0.01)
    controller.reset()
    assert controller.act(home) == pytest.approx(home)


@either_spelling
def test_the_policy_runner_with_a_users_driver(names, run, true_rig, home, clear_frames, tmp_path):
    class Arm(runtime.Driver):
        positions = home
        temperature = 30

        def read(self):
            temperatures = {"elbow": self.temperature}
            joint_state = getattr(runtime, names.joint_state)
            return joint_state(positions=self.positions, loads={}, temperatures=temperatures, imu=None)

        def write(self, targets):
            self.positions = dict(targets)

        def frame(self):
            return runtime.CameraFrame(clear_frames[0], "rgb", time=0.0)

    limits = runtime.Limits(
        speed=1, step=0.3, margin=0.03, overrun=0.25, load=0.9, temperature=60, patience=1, frame_age=0.5, unseen=5
    )
    runner = getattr(runtime, names.runner)(
        encoder=run / "encoder.onnx",
        policy=run / "policy.onnx",
        calibration=true_rig / "calibration.json",
        limits=limits,
        log=tmp_path / "log.csv",
    )
    arm = Arm()
    assert (runner.joint_names, runner.control_hz) == (list(home), 20)
    for _ in range(2):  # A search covers half of the frame at a time.
        runner.see(frame=arm.frame())
    arm.write(runner.act(readings=arm.read(), now=0.05))
    assert runner.holding is None
    steps = np.subtract(list(arm.positions.values()), list(home.values()))
    assert np.abs(steps).max() == pytest.approx(limits.speed / runner.control_hz)

    runner.reset()
    runner.act(arm.read(), 0.1)
    assert runner.holding
    arm.temperature = 61
    with pytest.raises(runtime.SafetyStop):
        runner.act(arm.read(), 0.15)
    assert runner.hold() == pytest.approx(arm.positions)
    arm.close()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("DANN", {"weight": 0.3, "warm_up": 0.2, "hidden": 8}),
        ("MMD", {"weight": 0.3, "warm_up": 0.2, "bandwidths": (0.5, 2.0)}),
        ("CORAL", {"weight": 0.3, "warm_up": 0.2}),
    ],
)
def test_the_feature_alignment_methods(name, arguments):
    method = getattr(adapt, name)(**arguments)
    method.build(4)
    generator = torch.Generator().manual_seed(0)
    rendered = torch.randn(64, 4, generator=generator)
    real = 3 * torch.randn(64, 4, generator=generator)
    assert method.strength(0.1) == pytest.approx(0.15)
    assert method(rendered, real, 1.0) > 0.01


def test_the_other_methods_take_their_arguments():
    assert adapt.Contrastive(weight=0.3, warm_up=0.2, temperature=0.5).strength(1) == 0.3
    assert adapt.PGD(radius=0.01, warm_up=0.2, steps=1, share=0.5).strength(1) == 0.01
    common = {"start": 0.1, "steps": 3, "consistency": 0.2, "translator": None}
    first = adapt.CycleGAN(share=0.3, most_movement=2.0, **common)
    present = adapt.CycleGAN(prob=0.3, max_movement=2.0, **common)
    assert first.max_movement == present.max_movement == 2.0
    assert first.strength(1) == present.strength(1) == 0.3


def test_a_users_own_method():
    class MeanMatching(adapt.Method):
        def forward(self, rendered, real, progress):
            return self.strength(progress) * (rendered.mean(0) - real.mean(0)).square().mean()

    method = MeanMatching(weight=2.0, warm_up=0.5)
    method.build(3)
    assert method(torch.zeros(4, 3), torch.ones(5, 3), 0.25) == pytest.approx(1.0)


@pytest.mark.parametrize("task", ["Reach", "Lift"])
def test_the_gymnasium_environments(task):
    config = {"cell": {"table_height": 0.0}, "randomization": {"mode": "fixed", "ranges": {"gain": [0.9, 1.1]}}}
    environments = gymnasium.make_vec(f"sim2real/{task}-v0", num_envs=2, mesh=None, config=config)
    first, _ = environments.reset(seed=0)
    second, *_ = environments.step(np.ones(environments.action_space.shape))
    assert second in environments.observation_space
    assert not np.allclose(first, second)
