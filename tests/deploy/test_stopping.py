"""What reaches the arm when things go wrong."""

import json
import os
import signal
import sys
import types

import numpy as np
import pytest

from perception.deploy.excitation import delay_between
from perception.deploy.session import Session
from perception.errors import UserError
from perception.formats.images import list_images
from perception.formats.joint_logs import read_joint_log, write_joint_log
from perception.formats.recordings import write_video
from perception.runtime import CameraFrame, Driver, JointState, Limits
from perception.runtime.control.safety import Joints, SafetyFilter


@pytest.fixture
def arm(workcell, clear_frames, monkeypatch):
    """The class of a driver, as `bench:Arm`. Its servos go half way in each step, and `fault` runs before each read."""

    class Arm(Driver):
        simulated, clock, closed, sent = True, 0.0, False, []
        positions = dict(zip(workcell.arm.joint_names, workcell.home + 0.2, strict=True))  # noqa: RUF012

        def fault(self):
            return None

        def read(self):
            return self.fault() or JointState(Arm.positions)

        def write(self, targets):
            Arm.sent.append((dict(targets), Arm.positions))
            Arm.positions = {name: (it + targets[name]) / 2 for name, it in Arm.positions.items()}

        def frame(self):
            return CameraFrame(clear_frames[0], "rgb", self.clock // 0.25 * 0.25)

        def now(self):
            return self.clock

        def wait(self, until):
            self.clock = until

        def close(self):
            Arm.closed = True

    monkeypatch.setitem(sys.modules, "bench", types.SimpleNamespace(Arm=Arm))
    return Arm


@pytest.fixture
def command(run, true_rig, tmp_path):
    return "deploy", run, "--driver", "bench:Arm", "--rig", true_rig, "--out", tmp_path / "out"


def outcomes(tmp_path):
    return json.loads((tmp_path / "out/outcomes.json").read_text())


def test_a_dry_run_sends_nothing_and_logs_no_commands(arm, command, sim2real, tmp_path):
    printed = sim2real(*command, "--seconds", 1, "--rig", tmp_path / "none")
    assert all(it in printed for it in ("The part is at", "dry run", "will be wrong"))
    assert (arm.sent, arm.closed, (tmp_path / "out/logs").exists()) == ([], True, False)
    assert len(list_images(tmp_path / "out/photos")) == 2


def test_a_run_homes_acts_and_returns_to_where_it_began(arm, command, workcell, sim2real, mistake, tmp_path):
    start = arm.positions
    sim2real(*command, "--move", "--seconds", 1.5, "--limit", "speed=0.5")
    log, (attempt,) = read_joint_log(tmp_path / "out/logs/attempt_001.csv"), outcomes(tmp_path)["attempts"]
    assert dict(zip(log.joints, log.position[0], strict=True)) == pytest.approx(
        dict(zip(workcell.arm.joint_names, workcell.home, strict=True)), abs=1e-3
    )
    assert np.abs(np.diff(log.position, axis=0)).max() == pytest.approx(0.5 / 20, rel=0.02)
    assert arm.positions == pytest.approx(start, abs=1e-3)
    assert (attempt["succeeded"], len(attempt["tool_path"])) == (None, 30)
    assert "is not empty" in mistake(*command)


def test_at_a_terminal_it_waits_for_the_part_and_asks_how_it_went(arm, command, sim2real, monkeypatch, tmp_path):
    keyboard, terminal = os.openpty()
    keys = [(3, b"\n"), (8, b"Yes\n")]
    arm.fault = lambda self: (
        None if not keys or self.clock < keys[0][0] else os.write(keyboard, keys.pop(0)[1]) and None
    )
    with os.fdopen(terminal) as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        assert "Put the part" in sim2real(*command, "--move", "--seconds", 0.3)
    os.close(keyboard)
    (attempt,) = outcomes(tmp_path)["attempts"]
    assert (attempt["succeeded"], attempt["judged_by"]) == (True, "operator")


def raising(error):
    raise error


@pytest.mark.parametrize("seconds", [0.2, 1.0], ids=["homing", "acting"])
@pytest.mark.parametrize(
    ("fault", "ending", "reason"),
    [
        (lambda _: os.kill(os.getpid(), signal.SIGINT), SystemExit, "KeyboardInterrupt"),
        (lambda _: os.kill(os.getpid(), signal.SIGTERM), SystemExit, "KeyboardInterrupt"),
        (lambda _: raising(RuntimeError("the cable is out")), RuntimeError, "RuntimeError"),
        (lambda it: JointState(it.positions, temperatures={"pan": 80}), SystemExit, "pan is at 80 C"),
    ],
    ids=["ctrl-c", "kill", "error", "heat"],
)
def test_whatever_ends_a_run_the_last_command_is_to_stay(
    fault, ending, reason, seconds, arm, command, sim2real, tmp_path
):
    arm.fault = lambda self: fault(self) if self.clock > seconds else None
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(ending):
        sim2real(*command, "--move")
    (moving, last_read), (stop, _) = arm.sent[-2:]
    assert moving != pytest.approx(last_read)
    assert stop == pytest.approx(last_read)
    assert (arm.closed, signal.getsignal(signal.SIGINT)) == (True, handler)
    assert reason in outcomes(tmp_path)["stopped"]


def test_a_blocked_joint_stops_the_homing(arm, command, workcell, mistake):
    arm.fault = lambda self: JointState(self.positions | {"elbow": workcell.home[2] + 0.2})
    assert "elbow ended 0.20 rad from its target" in mistake(*command, "--move")


def test_a_camera_that_freezes_ends_the_attempt(arm, command, clear_frames, sim2real):
    arm.frame = lambda self: CameraFrame(clear_frames[0], "rgb", min(self.clock // 0.25 * 0.25, 1.0))
    assert "given up: no fresh frame" in sim2real(*command, "--move")


def test_a_fault_in_the_cameras_thread_stops_the_arm(arm, command, clear_frames, mistake):
    arm.simulated, arm.now, arm.wait = False, Driver.now, Driver.wait
    arm.frame = lambda self: CameraFrame(clear_frames[0][:200] if self.sent else clear_frames[0], "rgb")
    assert "another shape" in mistake(*command, "--move")
    assert arm.closed


def test_a_driver_without_a_camera_gets_the_source(arm, command, clear_frames, sim2real, mistake, tmp_path):
    arm.simulated, arm.now, arm.wait, arm.frame = False, Driver.now, Driver.wait, Driver.frame
    write_video(tmp_path / "film.mp4", [clear_frames[0]] * 300, 10)
    assert "gives no frames" in mistake(*command, "--source", tmp_path / "lost.mp4")
    sim2real(*command, "--source", tmp_path / "film.mp4", "--seconds", 1)
    assert outcomes(tmp_path)["attempts"][0]["tracked_frames"] > 0


def test_a_glide_through_the_table_is_refused(arm, workcell):
    joints = Joints(workcell.arm.joint_names, workcell.arm.limits, workcell.arm.units, np.zeros(4, bool))
    start, goal = np.array([0, 1.2, 0, 0]), np.array([0, 1.2, 2.4, 1.5])
    table = workcell.arm.chain.pose(np.array([start, goal]))[:, 2, 3].min()
    arm.positions = dict(zip(joints.names, start, strict=True))
    with Session(arm(), SafetyFilter(joints, {}, Limits()), True, workcell.arm.chain, table) as session:  # noqa: SIM117
        with pytest.raises(UserError, match="through the table"):
            session.glide(goal)
    assert not arm.sent


def test_signals_are_logged_as_the_limits_let_them_through(arm, command, workcell, sim2real, tmp_path):
    time = np.arange(100) / 100
    names, steps = ["pan", "gripper"], np.outer(time > 0.3, [0.6, 1]) + np.array([workcell.home[0], 0])
    write_joint_log(tmp_path / "signals/steps.csv", names, time, command=steps)
    assert "does not drive gripper" in sim2real(*command, "--move", "--signals", tmp_path / "signals")
    log = read_joint_log(tmp_path / "out/logs/steps.csv")
    pan = log.command[:, log.joints.index("pan")] - workcell.home[0]
    assert log.time == pytest.approx(time[:-1])
    assert pan[[30, 31, 32, -1]] == pytest.approx([0, 0.03, 0.06, 0.6], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--driver", "ros"], "module:Class"),
        (["--driver", "lost:Arm"], "cannot be loaded"),
        (["--driver", "pathlib:Path"], "subclass of perception.runtime.Driver"),
        (["--driver", "perception.runtime:Driver"], "lacks read and write"),
        (["--driver", "lerobot"], "KEY=VALUE: port, id"),
        (["--option", "port"], "KEY=VALUE"),
        (["--limit", "sped=1"], "Choose among speed"),
        (["--camera-delay"], "Add --move"),
    ],
)
def test_mistakes_touch_nothing(arguments, message, arm, command, mistake, tmp_path):
    assert message in mistake(*command, *arguments)
    assert not arm.sent
    assert not (tmp_path / "out").exists()


def test_a_cameras_delay_is_found_between_its_frames_and_not_in_a_still_scene(rng):
    times, frame_times, places = np.arange(0, 5, 0.02), np.arange(0.6, 5, 1 / 15), np.linspace(-2, 2, 60)
    images = np.exp(-np.square(places - np.sin(3.7 * (frame_times[:, None] - 0.123))) * 4)
    noise = rng.normal(0, 0.02, images.shape)
    assert delay_between(times, np.sin(3.7 * times), frame_times, images + noise) == pytest.approx(0.123, abs=0.004)
    with pytest.raises(UserError, match="do not follow"):
        delay_between(times, np.sin(3.7 * times), frame_times, noise)
