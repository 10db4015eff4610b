import json
from dataclasses import replace

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.calibrations import read_calibration
from perception.formats.joint_logs import read_joint_log
from perception.runtime import CameraFrame, JointState, Limits, PolicyRunner, SafetyStop
from perception.runtime.control.safety import Joints, SafetyFilter

JOINTS = Joints(["lift", "jaw"], np.array([[-1.0, 1], [0, 1]]), np.ones(2), np.array([False, True]))
STILL = {"jaw": 0.5, "lift": 0.0}


def step(guard, now, wanted, lift=0.0):
    guard.sense(JointState(STILL | {"lift": lift}), now)
    return guard.allow(None if wanted is None else np.array(wanted), 0.05)


def test_targets_keep_to_the_speed_and_then_to_the_step():
    guard = SafetyFilter(JOINTS, {}, Limits(speed=2, step=0.25))
    assert [step(guard, it / 20, [1, 0.5])["lift"] for it in range(4)] == pytest.approx([0.1, 0.2, 0.25, 0.25])


def test_targets_keep_to_the_range_in_the_models_radians():
    guard = SafetyFilter(JOINTS, {"lift": 0.1}, Limits(margin=0.05))
    assert step(guard, 0, [3, 0.5], lift=0.8)["lift"] == pytest.approx(0.85)


def test_no_wish_gets_past_the_limits(rng):
    guard, limits, lift = SafetyFilter(JOINTS, {}, Limits()), Limits(), 0.0
    for number in range(300):
        target = step(guard, number / 20, rng.choice([-9, -0.1, 0.1, 9, np.inf, np.nan], 2), lift)["lift"]
        assert abs(target) <= 1
        assert abs(target - lift) <= limits.step + 1e-9
        lift += 0.5 * (target - lift)


@pytest.mark.parametrize("wanted", [None, [np.nan, 0.5]])
def test_holding_neither_sinks_nor_lets_go(wanted):
    guard = SafetyFilter(JOINTS, {}, Limits())
    step(guard, 0, [0.1, 0.4])
    for number in range(1, 5):
        assert step(guard, number / 20, wanted, lift=0.05 - number / 100) == pytest.approx({"lift": 0.04, "jaw": 0.4})


@pytest.mark.parametrize(
    ("readings", "wanted", "seconds", "message"),
    [
        (JointState(STILL, temperatures={"jaw": 70}), 0, 0.1, "jaw is at 70 C"),
        (JointState(STILL, loads={"lift": -0.95}), 0, 1.1, "lift is over 90% of its torque"),
        (JointState(STILL | {"lift": 45}), 0, 0.1, "lift reads 45.00, outside its range"),
        (JointState(STILL | {"lift": 0.8}), 0, 0.1, "lift moved at 8.0 rad/s"),
        (JointState(STILL | {"lift": np.nan}), 0, 1.1, "reading is not a number"),
        (JointState(STILL), np.nan, 1.1, "targets are not numbers"),
    ],
)
def test_each_stop_comes_on_time_and_stays(readings, wanted, seconds, message):
    guard, now = SafetyFilter(JOINTS, {}, Limits()), 0
    step(guard, now, [0, 0.5])
    with pytest.raises(SafetyStop, match=message):
        for now in np.arange(1, 30) / 10:
            guard.sense(readings, now)
            guard.allow(np.array([wanted, 0.5]), 0.1)
    assert now == pytest.approx(seconds)
    assert guard.hold()["lift"] == (0.8 if "moved" in message else 0)
    with pytest.raises(SafetyStop, match=message):
        step(guard, 9, [0, 0.5])


@pytest.mark.parametrize(("hot", "jaw"), [("lift", 0.4), ("jaw", 0.5)])
def test_only_a_gripper_that_is_itself_hot_stops_squeezing(hot, jaw):
    guard = SafetyFilter(JOINTS, {}, Limits())
    step(guard, 0, [0, 0.4])
    with pytest.raises(SafetyStop):
        guard.sense(JointState(STILL, temperatures={hot: 70}), 0.1)
    assert guard.hold()["jaw"] == pytest.approx(jaw)


def test_a_stalled_gripper_and_a_brief_strain_stop_nothing():
    guard = SafetyFilter(JOINTS, {}, Limits())
    for number in range(60):
        assert guard.sense(JointState(STILL, {"jaw": 1, "lift": number % 10 > 0}), number / 10) is not None


@pytest.mark.parametrize("values", [{"speed": 0}, {"step": -1}, {"load": np.nan}, {"speed": "fast"}, {"unseen": 9}])
def test_a_limit_that_limits_nothing_is_refused(values):
    with pytest.raises(UserError, match=f"limit {next(iter(values))}"):
        Limits(**values)


@pytest.fixture
def runner(run, true_rig, tmp_path):
    files = run / "encoder.onnx", run / "policy.onnx", true_rig / "calibration.json"
    return PolicyRunner(*files, Limits(unseen=1), tmp_path / "log.csv")


def test_the_pilot_holds_still_on_a_stale_frame_a_nan_and_a_lost_part(runner, workcell, clear_frames, tmp_path):
    home = dict(zip(workcell.arm.joint_names[::-1], workcell.home[::-1], strict=True))

    def moves(now, frame=None, positions=home):
        if frame is not None:
            runner.see(CameraFrame(frame, "rgb", now))
        return runner.act(JointState(positions), now) != pytest.approx(home)

    assert (moves(0), runner.holding) == (False, "no fresh frame")
    assert (moves(0.1, clear_frames[1]), runner.holding) == (False, "the part is not in sight")
    assert (moves(0.2, clear_frames[0]), runner.holding) == (True, None)
    assert (moves(0.3, None, home | {"pan": np.nan}), runner.holding) == (False, "a value is not a number")
    assert moves(0.6)
    assert (moves(0.8), runner.holding) == (False, "no fresh frame")
    assert moves(1.0, clear_frames[1])
    assert (moves(1.3, clear_frames[1]), runner.holding) == (False, "the part is not in sight")
    for number in range(20):
        moves(1.35 + number / 20)
    log = read_joint_log(tmp_path / "log.csv")
    assert log.position == pytest.approx(np.tile([home[name] for name in log.joints], (28, 1)), abs=1e-6)
    assert (np.abs(log.command - log.position).max(axis=1) > 0.01).sum() == 3


def test_the_pilot_refuses_what_would_fail_silently(runner, run, clear_frames):
    files = run / "encoder.onnx", run / "policy.onnx"
    with pytest.raises(UserError, match="colour order"):
        runner.see(clear_frames[0])
    with pytest.raises(UserError, match="Readings"):
        runner.act([0, 0, 0, 0])
    runner.see(CameraFrame(clear_frames[1], "rgb", 1.7e9))
    with pytest.raises(UserError, match="same clock"):
        runner.act(JointState(dict.fromkeys(runner.joint_names, 0.0)), 5.0)
    with pytest.raises(UserError, match="on the link hand"):
        PolicyRunner(*files, replace(runner.calibration, link="hand"))
    with pytest.raises(UserError, match="an arm with knee"):
        PolicyRunner(*files, replace(runner.calibration, joint_offsets={"knee": 0.1}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mount_from_camera": [[1, 0, 0, 400], [0, 1, 0, 0], [0, 0, 1, 300], [0, 0, 0, 1]]}, "not a pose"),
        ({"mount_from_camera": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0.4, 0, 0.3, 1]]}, "not a pose"),
        ({"joint_offsets": {"pan": 12}}, "Give radians"),
        ({"joint_ofsets": {}}, "unknown key joint_ofsets"),
        ({"camera_delay": 80}, "Give seconds"),
        ({"table": [0, 0, 0, 0]}, "not a plane"),
        ({"format_version": 2}, "Upgrade"),
    ],
)
def test_a_calibration_that_was_edited_wrongly_is_refused(change, message, true_rig, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(json.loads((true_rig / "calibration.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        read_calibration(tmp_path / "c.json")
