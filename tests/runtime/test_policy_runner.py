"""The whole runtime, on the demo's two ONNX files."""

import json
from dataclasses import replace

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.calibrations import read_calibration
from perception.formats.joint_logs import read_joint_log
from perception.runtime import CameraFrame, JointState, Limits, PolicyRunner


@pytest.fixture
def runner(run, true_rig, tmp_path):
    return PolicyRunner(
        run / "encoder.onnx",
        run / "policy.onnx",
        true_rig / "calibration.json",
        limits=Limits(unseen=1),
        log=tmp_path / "log.csv",
    )


def test_the_arm_holds_still_on_a_stale_frame_a_nan_and_a_lost_part(runner, workcell, clear_frames, tmp_path):
    with_part, without_part, _ = clear_frames
    # In reverse, since the order of the joints must not matter.
    home = dict(zip(workcell.arm.joint_names[::-1], workcell.home[::-1], strict=True))

    def reason_to_hold(now, frame=None, positions=home):
        """Takes one control step, and checks that the arm is told to move exactly when there is no reason to hold."""
        if frame is not None:
            runner.see(CameraFrame(frame, "rgb", now))
        targets = runner.act(JointState(positions), now)
        moves = targets != pytest.approx(home)
        assert moves == (runner.holding is None)
        return runner.holding

    assert reason_to_hold(0) == "no fresh frame"
    assert reason_to_hold(0.1, without_part) == "the part is not in sight"
    assert reason_to_hold(0.2, with_part) is None
    assert reason_to_hold(0.3, positions=home | {"pan": np.nan}) == "a value is not a number"
    assert reason_to_hold(0.6) is None
    assert reason_to_hold(0.8) == "no fresh frame"
    assert reason_to_hold(1.0, without_part) is None
    assert reason_to_hold(1.3, without_part) == "the part is not in sight"
    for step in range(20):
        assert reason_to_hold(1.35 + step / 20) is not None

    log = read_joint_log(tmp_path / "log.csv")
    logged_home = [home[name] for name in log.joints]
    assert log.position == pytest.approx(np.tile(logged_home, (28, 1)), abs=1e-6)
    commands_motion = np.abs(log.command - log.position).max(axis=1) > 0.01
    assert commands_motion.sum() == 3


def test_bare_arrays_and_lists_are_refused(runner, clear_frames):
    with pytest.raises(UserError, match="colour order"):
        runner.see(clear_frames[0])
    with pytest.raises(UserError, match="JointState"):
        runner.act([0, 0, 0, 0])


def test_a_frame_on_another_clock_is_refused(runner, clear_frames):
    _, without_part, _ = clear_frames
    runner.see(CameraFrame(without_part, "rgb", time=1.7e9))
    with pytest.raises(UserError, match="same clock"):
        runner.act(readings=JointState(dict.fromkeys(runner.joint_names, 0.0)), now=5.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"link": "hand"}, "on the link hand"), ({"joint_offsets": {"knee": 0.1}}, "an arm with knee")],
)
def test_a_calibration_for_another_rig_is_refused(change, message, run, true_rig):
    calibration = replace(read_calibration(true_rig / "calibration.json"), **change)
    with pytest.raises(UserError, match=message):
        PolicyRunner(run / "encoder.onnx", run / "policy.onnx", calibration)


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
    original = json.loads((true_rig / "calibration.json").read_text())
    edited = tmp_path / "calibration.json"
    edited.write_text(json.dumps(original | change))
    with pytest.raises(UserError, match=message):
        read_calibration(edited)
