"""The runtime of a pixel policy, on a scripted ONNX file that reads one pixel."""

from dataclasses import replace

import cv2
import numpy as np
import onnx.parser
import onnxruntime
import pytest

from perception.errors import UserError
from perception.formats.calibrations import Calibration
from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_from_vector
from perception.runtime import CameraFrame, JointState, Limits, PixelPolicyRunner, PolicyRunner, SafetyStop
from perception.runtime.control.camera_match import match_intrinsics
from perception.runtime.control.onnx_policy import open_policy

WITH_PART = np.full((36, 48, 3), (255, 0, 0), np.uint8)
WITHOUT_PART = np.zeros_like(WITH_PART)


@pytest.fixture(scope="module")
def policy(scripted_pixel_policy, workcell):
    """It sends every joint a radian from home, or for a green of 1, to NaN."""
    return scripted_pixel_policy(workcell, [workcell.home + 1, np.full(4, np.nan)])


@pytest.fixture
def calibration(workcell):
    return Calibration(workcell.camera, workcell.mount_from_camera)


@pytest.fixture
def home(workcell):
    return dict(zip(workcell.arm.joint_names, workcell.home, strict=True))


def test_the_arm_holds_still_on_a_stale_frame_a_nan_and_a_lost_part(policy, calibration, home):
    runner = PixelPolicyRunner(policy, calibration, Limits(unseen=0.12))

    def reason_to_hold(now, pixels=None, positions=home):
        if pixels is not None:
            runner.see(CameraFrame(pixels[..., ::-1], "bgr", now))
        targets = runner.act(JointState(positions), now)
        if runner.holding:
            targets = runner.hold()  # The targets take two steps to come back.
        assert (targets != pytest.approx(home)) == (runner.holding is None)
        return runner.holding

    assert reason_to_hold(0) == "no fresh frame"
    assert reason_to_hold(0.1, WITHOUT_PART) == "the part is not in sight"
    assert reason_to_hold(0.2, WITH_PART) is None
    assert runner.latency == 0
    assert reason_to_hold(0.3, positions=home | {"pan": np.nan}) == "a value is not a number"
    assert reason_to_hold(0.6) is None
    assert runner.latency is None
    assert reason_to_hold(0.8) == "no fresh frame"
    assert reason_to_hold(0.82, WITHOUT_PART) == "the part is not in sight"  # The time of holding still counts too.
    assert reason_to_hold(0.85, WITH_PART) is None
    assert reason_to_hold(0.9, WITHOUT_PART) is None
    assert reason_to_hold(0.95) is None
    assert reason_to_hold(1.0) == "the part is not in sight"
    assert reason_to_hold(1.05, WITH_PART) is None
    assert reason_to_hold(1.1, WITH_PART + np.uint8([0, 1, 0])) == "a value is not a number"
    runner.reset()
    assert reason_to_hold(1.15) == "no fresh frame"


def test_the_limits_apply(policy, calibration, home):
    runner = PixelPolicyRunner(policy, calibration, Limits(speed=1.0))
    runner.see(CameraFrame(WITH_PART, "rgb", 0))
    assert runner.act(JointState(home), 0) == pytest.approx({name: value + 0.05 for name, value in home.items()})
    with pytest.raises(SafetyStop, match="Let it cool"):
        runner.act(JointState(home, temperatures={"pan": 90}), 0.05)


def test_every_camera_must_be_fresh_and_goes_to_its_own_input(scripted_pixel_policy, two_camera_workcell, home):
    policy = scripted_pixel_policy(two_camera_workcell, [two_camera_workcell.home + 1])
    first, second = [Calibration(camera.camera, camera.mount_from_camera) for camera in two_camera_workcell.cameras]
    with pytest.raises(UserError, match="more_calibrations"):
        PixelPolicyRunner(policy, first)
    runner = PixelPolicyRunner(policy, first, more_calibrations=[second])

    def reason_to_hold(now, *frames):
        for index, pixels in enumerate(frames):
            runner.see(CameraFrame(pixels, "rgb", now), index)
        runner.act(JointState(home), now)
        return runner.holding

    assert reason_to_hold(0, WITH_PART) == "no fresh frame"
    assert reason_to_hold(0.1, WITH_PART, WITHOUT_PART) == "the part is not in sight"
    assert reason_to_hold(0.2, WITHOUT_PART, WITH_PART) is None
    assert reason_to_hold(0.8, WITHOUT_PART) == "no fresh frame"
    with pytest.raises(UserError, match="camera_index is 2"):
        runner.see(CameraFrame(WITH_PART, "rgb"), 2)


@pytest.mark.parametrize(
    ("shift", "degrees", "message"),
    [(0.003, 0.1, None), (0.04, 0, "4.0 cm and 0.0 degrees"), (0, 2, "0.0 cm and 2.0 degrees")],
)
def test_a_camera_that_has_moved_is_reported(shift, degrees, message, policy, calibration, caplog):
    displacement = rigid(rotation_from_vector(np.radians([degrees, 0, 0])), np.array([shift, 0, 0]))
    moved = replace(calibration, mount_from_camera=calibration.mount_from_camera @ displacement)
    warnings = PixelPolicyRunner(policy, moved).warnings
    if message is None:
        assert not warnings
    else:
        assert message in warnings[0]
        assert message in caplog.text


@pytest.mark.parametrize(("shift", "turn_deg"), [(0.06, (0, 0, 0)), (0, (0, 0, 6)), (0, (4.5, 0, 0))])
def test_a_camera_that_has_moved_far_is_refused(shift, turn_deg, policy, calibration):
    """The tilt is under 5 degrees, but displaces the part by over 5 cm."""
    displacement = rigid(rotation_from_vector(np.radians(turn_deg)), np.array([shift, 0, 0]))
    moved = replace(calibration, mount_from_camera=calibration.mount_from_camera @ displacement)
    with pytest.raises(UserError, match="does not move an arm"):
        PixelPolicyRunner(policy, moved)
    assert PixelPolicyRunner(policy, moved, dry_run=True).warnings


def test_frames_are_resampled_to_the_lens_of_training():
    trained = Camera.centred(64, 48, 60.0)
    actual = Camera(320, 240, 330.0, 330.0, 170.0, 110.0, (-0.3, 0.1, 0.0, 0.0, 0.0))
    point = np.array([0.3, -0.2, 1.0])
    image = cv2.circle(np.zeros((240, 320, 3), np.uint8), np.rint(actual.project(point)).astype(int), 3, (255,) * 3, -1)

    rgb, depth = match_intrinsics(image, image[..., 0] / 255, actual, trained)

    expected = trained.resized(320, 240).project(point)
    assert np.argwhere(rgb[..., 0] > 127).mean(axis=0)[::-1] == pytest.approx(expected, abs=0.7)
    assert np.argwhere(depth > 0).mean(axis=0)[::-1] == pytest.approx(expected, abs=0.7)
    assert np.array_equal(match_intrinsics(image, None, actual, actual.resized(64, 48))[0], image)


def test_each_runner_refuses_the_other_kind_of_policy(policy, run, calibration):
    with pytest.raises(UserError, match="with PixelPolicyRunner"):
        PolicyRunner(run / "encoder.onnx", policy, calibration)
    with pytest.raises(UserError, match="with PolicyRunner"):
        PixelPolicyRunner(run / "policy.onnx", calibration)


def test_wrong_frames_are_refused(policy, calibration):
    runner = PixelPolicyRunner(policy, calibration)
    with pytest.raises(UserError, match="colour order"):
        runner.see(WITH_PART)
    with pytest.raises(UserError, match="another shape"):
        runner.see(CameraFrame(WITH_PART[:20], "rgb"))
    with pytest.raises(UserError, match="metres as floats"):
        CameraFrame(WITH_PART, "rgb", depth=np.zeros((36, 48), np.uint16))


def test_depth_that_is_not_a_number_counts_as_no_reading(policy):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        policy (uint8[B, H, W, 3] images, float[B, H, W] depth, float[B, 4] joints, float[B, 5] state)
            => (float[B, 4] joint_targets, float[B, 5] next_state)
        {
            total = ReduceSum <keepdims = 0> (depth)
            joint_targets = Add (joints, total)
            next_state = Identity (state)
        }""")
    opened = open_policy(policy)
    metadata = opened.metadata | {"cameras": [opened.cameras[0] | {"depth_input": "depth"}]}
    opened = replace(opened, session=onnxruntime.InferenceSession(model.SerializeToString()), metadata=metadata)
    depth = np.array([[[0.5, np.nan], [np.inf, -np.inf]]])
    step = opened.act_on_frames([WITH_PART[None, :2, :2]], np.zeros((1, 4)), opened.initial_state(), depths=[depth])
    assert step.joint_targets.tolist() == [[0.5] * 4]
