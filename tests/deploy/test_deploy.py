"""What `deploy` sends to an arm, and above all what it sends when things go wrong."""

import itertools
import json
import os
import shutil
import signal
import sys
import types
from dataclasses import replace
from time import sleep

import numpy as np
import pytest

from perception.deploy.camera_delay import estimate_delay
from perception.deploy.session import Session
from perception.deploy.table_guard import TableGuard
from perception.errors import UserError
from perception.formats.calibrations import read_calibration, write_calibration
from perception.formats.images import list_images
from perception.formats.joint_logs import read_joint_log, read_joint_logs, write_joint_log
from perception.formats.recordings import write_video
from perception.geometry.poses import rigid
from perception.robot.config import WorkcellConfig
from perception.robot.model.loading import robot_path
from perception.runtime import CameraFrame, Driver, JointState, Limits
from perception.runtime.control.safety import Joints, SafetyFilter

FRAME_PERIOD = 0.25  # Seconds.


@pytest.fixture
def image(clear_frames):
    """A frame that shows the part."""
    return clear_frames[0]


@pytest.fixture
def arm(workcell, image, monkeypatch):
    """A driver class that `deploy` can load as `bench:Arm`.

    The command makes the instance, so the arm's state is kept on the class, where a test can read and replace it.
    """

    class Arm(Driver):
        """Its joints go half way to their targets at each command, and its clock moves only in `wait`."""

        simulated = True
        clock = 0.0
        closed = False

        def before_read(self):
            """A test's hook, which may raise an error or return a false JointState."""

        def read(self):
            return self.before_read() or JointState(Arm.positions)

        def write(self, targets):
            Arm.commands.append(types.SimpleNamespace(targets=dict(targets), positions=Arm.positions))
            Arm.positions = {name: (position + targets[name]) / 2 for name, position in Arm.positions.items()}

        def frame(self):
            return CameraFrame(image, "rgb", last_frame_time(self.clock))

        def now(self):
            return self.clock

        def wait(self, until):
            self.clock = until

        def close(self):
            Arm.closed = True

    Arm.positions = dict(zip(workcell.arm.joint_names, workcell.home + 0.2, strict=True))
    Arm.commands = []
    monkeypatch.setitem(sys.modules, "bench", types.SimpleNamespace(Arm=Arm))
    return Arm


def last_frame_time(clock):
    return clock // FRAME_PERIOD * FRAME_PERIOD


def use_real_time(arm):
    """Puts the arm on the wall clock, so that its frames are processed in a thread."""
    arm.simulated = False
    arm.now = Driver.now
    arm.wait = Driver.wait


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(run, true_rig, out):
    return ["deploy", run, "--driver", "bench:Arm", "--rig", true_rig, "--out", out]


def read_record(out):
    return json.loads((out / "outcomes.json").read_text())


def test_a_dry_run_sends_nothing_and_logs_no_commands(arm, command, out, sim2real, tmp_path):
    printed = sim2real(*command, "--seconds", 1, "--rig", tmp_path / "no_rig")
    assert "The part is at" in printed
    assert "dry run" in printed
    assert "will be wrong" in printed
    assert not arm.commands
    assert arm.closed
    assert not (out / "logs").exists()
    assert len(list_images(out / "photos")) == 2


def test_a_run_homes_acts_and_returns_to_where_it_began(arm, command, out, workcell, sim2real, mistake):
    start = arm.positions
    home = dict(zip(workcell.arm.joint_names, workcell.home, strict=True))
    speed_limit = 0.5
    control_hz = 20

    sim2real(*command, "--move", "--seconds", 1.5, "--limit", f"speed={speed_limit}")

    log = read_joint_log(out / "logs/attempt_001.csv")
    assert dict(zip(log.joints, log.position[0], strict=True)) == pytest.approx(home, abs=1e-3)
    assert np.abs(np.diff(log.position, axis=0)).max() == pytest.approx(speed_limit / control_hz, rel=0.02)
    assert arm.positions == pytest.approx(start, abs=1e-3)
    (attempt,) = read_record(out)["attempts"]
    assert attempt["succeeded"] is None
    assert len(attempt["tool_path"]) == 1.5 * control_hz
    assert "is not empty" in mistake(*command)


def test_at_a_terminal_it_waits_for_the_part_and_asks_whether_it_worked(arm, command, out, sim2real, monkeypatch):
    keyboard, terminal = os.openpty()
    lines_by_time = {3: b"\n", 8: b"Yes\n"}

    def type_when_due(self):
        for time in [time for time in lines_by_time if time <= self.clock]:
            os.write(keyboard, lines_by_time.pop(time))

    arm.before_read = type_when_due
    with os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "Put the part" in sim2real(*command, "--move", "--seconds", 0.3)
    os.close(keyboard)
    (attempt,) = read_record(out)["attempts"]
    assert attempt["succeeded"] is True
    assert attempt["judged_by"] == "operator"


def press_ctrl_c(arm):
    os.kill(os.getpid(), signal.SIGINT)


def terminate(arm):
    os.kill(os.getpid(), signal.SIGTERM)


def pull_the_cable(arm):
    raise RuntimeError("the cable is out")


def overheat(arm):
    return JointState(arm.positions, temperatures={"pan": 80})


@pytest.mark.parametrize("fault_time", [0.2, 1.0], ids=["homing", "acting"])
@pytest.mark.parametrize(
    ("fault", "error_type", "reason"),
    [
        (press_ctrl_c, SystemExit, "KeyboardInterrupt"),
        (terminate, SystemExit, "KeyboardInterrupt"),
        (pull_the_cable, SystemExit, "failed in read(), with RuntimeError: the cable is out"),
        (overheat, SystemExit, "pan is at 80 C"),
    ],
    ids=["ctrl-c", "kill", "error", "heat"],
)
def test_whatever_ends_a_run_the_last_command_is_to_hold_still(
    fault, error_type, reason, fault_time, arm, command, out, sim2real
):
    arm.before_read = lambda self: fault(self) if self.clock > fault_time else None
    handler_before = signal.getsignal(signal.SIGINT)
    with pytest.raises(error_type):
        sim2real(*command, "--move")

    last_motion, stop = arm.commands[-2:]
    assert last_motion.targets != pytest.approx(last_motion.positions)
    assert stop.targets == pytest.approx(last_motion.positions)  # Where the arm was last read.
    assert arm.closed
    assert signal.getsignal(signal.SIGINT) == handler_before
    assert reason in read_record(out)["stopped"]


@pytest.mark.parametrize("bad_read", [1, 2, 10, 60])
def test_one_bad_reading_never_becomes_a_target(bad_read, arm, command, mistake):
    reads = itertools.count(1)
    arm.before_read = lambda self: JointState(self.positions | {"pan": -1.5}) if next(reads) == bad_read else None
    assert "Safety stop: pan" in mistake(*command, "--move")
    assert all(sent.targets["pan"] == pytest.approx(sent.positions["pan"], abs=0.3) for sent in arm.commands)


@pytest.mark.parametrize("field", ["loads", "temperatures"])
def test_a_load_or_a_temperature_that_is_not_a_number_stops_the_run(field, arm, command, mistake):
    arm.before_read = lambda self: JointState(self.positions, **{field: {"pan": np.nan}})
    assert "is not a number" in mistake(*command, "--move")
    assert not arm.commands


@pytest.mark.parametrize("method", ["__init__", "write", "frame", "wait", "arrange", "verdict"])
def test_an_error_in_any_of_the_drivers_methods_is_one_message(method, arm, command, mistake):
    def fail(self):
        raise ConnectionError("bus timed out")

    setattr(arm, method, lambda self, *_: fail(self))
    message = mistake(*command, "--move", "--seconds", 0.1)
    assert message.count("ConnectionError: bus timed out (test_deploy.py") == 1


def test_a_call_that_comes_back_late_stops_the_run(arm, command, mistake):
    arm.before_read = lambda self: sleep(0.5) if self.clock > 0.1 else None
    message = mistake(*command, "--move", "--limit", "timeout=0.2")
    assert "Cut the power" in message
    assert "Safety stop: the driver's read() took" in message


def test_a_blocked_joint_stops_the_homing(arm, command, workcell, mistake):
    arm.before_read = lambda self: JointState(self.positions | {"elbow": workcell.home[2] + 0.2})
    assert "elbow ended 0.20 rad from its target" in mistake(*command, "--move")


def test_a_camera_that_freezes_ends_the_attempt(arm, command, image, sim2real):
    arm.frame = lambda self: CameraFrame(image, "rgb", min(last_frame_time(self.clock), 1.0))
    assert "given up: no fresh frame" in sim2real(*command, "--move")


def test_a_fault_in_the_cameras_thread_stops_the_arm(arm, command, image, mistake):
    use_real_time(arm)
    arm.frame = lambda self: CameraFrame(image[:200] if self.commands else image, "rgb")
    assert "another shape" in mistake(*command, "--move")
    assert arm.closed


def test_a_driver_without_a_camera_takes_frames_from_the_source(arm, command, out, image, sim2real, mistake, tmp_path):
    use_real_time(arm)
    arm.frame = Driver.frame
    write_video(tmp_path / "video.mp4", [image] * 300, 10)
    assert "gives no frames" in mistake(*command, "--source", tmp_path / "missing.mp4")
    sim2real(*command, "--source", tmp_path / "video.mp4", "--seconds", 1)
    (attempt,) = read_record(out)["attempts"]
    assert attempt["tracked_frames"] > 0


def open_session(arm, model, start, table_height):
    arm.positions = dict(zip(model.joint_names, start, strict=True))
    safety = SafetyFilter(Joints(model.joint_names, model.limits, model.units, np.zeros(4, bool)), {}, Limits())
    return Session(arm(), safety, moves=True, table=TableGuard(model.link_hulls, table_height))


def test_a_move_through_the_table_is_refused(arm, workcell):
    start = np.array([0, 1.2, 0, 0])
    goal = np.array([0, 1.2, 2.4, 1.5])
    table_height = workcell.arm.link_hulls.heights(np.array([start, goal]))[:, -1].min()  # The path dips lower.
    with open_session(arm, workcell.arm, start, table_height) as session:
        with pytest.raises(UserError, match="through the table"):
            session.move_to(goal)
        assert not arm.commands


def test_a_move_is_refused_for_a_link_under_the_table_while_the_tool_is_above_it(arm, workcell):
    model = workcell.arm
    goal = np.array([0, 1.45, 1.0, -0.45])
    path = np.linspace(workcell.home, goal)
    raised_tip = replace(
        model.chain, base_from_end=model.chain.base_from_end @ rigid(translation=np.array([-0.4, 0, 0]))
    )
    assert raised_tip.pose(path)[:, 2, 3].min() > 0.1
    with open_session(arm, model, workcell.home, table_height=0.06) as session:
        session.table = replace(session.table, links=replace(model.link_hulls, chain=raised_tip))
        with pytest.raises(UserError, match=r"the link after \w+ would pass through the table"):
            session.move_to(goal)
        assert not arm.commands


def test_a_home_under_the_measured_table_is_refused_before_connecting(arm, command, true_rig, mistake, tmp_path):
    calibration = read_calibration(true_rig / "calibration.json")
    write_calibration(tmp_path / "calibration.json", replace(calibration, table=np.array([0, 0, 1, -0.6])))
    assert "cm under the table" in mistake(*command, "--move", "--rig", tmp_path)
    assert not arm.closed


def test_a_signal_into_the_table_is_refused(arm, command, mistake, tmp_path):
    time = np.arange(100) / 100
    write_joint_log(tmp_path / "signals/dive.csv", ["shoulder"], time, command=1.5 * time[:, None])
    assert "The signal dive has the link after wrist" in mistake(*command, "--move", "--signals", tmp_path / "signals")
    assert not arm.commands


def test_signals_are_played_before_there_is_any_run(arm, out, sim2real, mistake, tmp_path):
    start = arm.positions
    robot = robot_path(WorkcellConfig(), grasps=False)
    sim2real("identify", "--signals", tmp_path / "signals", "--robot", robot)
    command = ["deploy", "--driver", "bench:Arm", "--signals", tmp_path / "signals", "--out", out]
    assert "Give RUN" in mistake(*command, "--move")
    assert "Add --move" in mistake(*command, "--robot", robot)

    assert "Next: sim2real identify" in sim2real(*command, "--robot", robot, "--move")

    logs = read_joint_logs(out / "logs")
    assert [log.name for log in logs] == ["chirp", "ramps", "steps"]
    assert min(np.ptp(log.position, axis=0).min() for log in logs) > 0.05
    assert arm.positions == pytest.approx(start, abs=1e-3)


def test_the_simulated_arm_leaves_a_real_calibration_alone(run, true_rig, sim2real, mistake, monkeypatch, tmp_path):
    rig = shutil.copytree(true_rig, tmp_path / "rig")
    before = (rig / "calibration.json").read_bytes()
    monkeypatch.setattr("perception.deploy.job.measure_camera_delay", lambda *_: 0.08)
    simulated_arm = [run, "--driver", "sim", "--move", "--rig", rig]

    assert "left as it was" in sim2real("deploy", *simulated_arm, "--camera-delay", "--out", tmp_path / "out")
    assert "is of a real arm" in mistake("rig", "handeye", *simulated_arm, "--camera", run / "stand_in/camera.json")
    assert [path.read_bytes() for path in rig.iterdir()] == [before]


def test_signals_are_logged_as_the_limits_let_them_through(arm, command, out, workcell, sim2real, tmp_path):
    time = np.arange(100) / 100
    steps = np.outer(time > 0.3, [0.6, 1]) + np.array([workcell.home[0], 0])
    write_joint_log(tmp_path / "signals/steps.csv", ["pan", "gripper"], time, command=steps)

    assert "does not drive gripper" in sim2real(*command, "--move", "--signals", tmp_path / "signals")

    log = read_joint_log(out / "logs/steps.csv")
    pan = log.command[:, log.joints.index("pan")] - workcell.home[0]
    assert log.time == pytest.approx(time[:-1])
    assert pan[[30, 31, 32, -1]] == pytest.approx([0, 0.03, 0.06, 0.6], abs=1e-4)  # A ramp at the limit of 3 rad/s.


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
def test_a_mistake_moves_nothing_and_writes_nothing(arguments, message, arm, command, out, mistake):
    assert message in mistake(*command, *arguments)
    assert not arm.commands
    assert not out.exists()


def test_the_cameras_delay_is_resolved_below_a_frame_period_and_a_still_scene_is_refused(rng):
    true_delay = 0.123
    times = np.arange(0, 5, 0.02)
    angles = np.sin(3.7 * times)
    frame_times = np.arange(0.6, 5, 1 / 15)
    # Each image is one row of pixels, with a bright spot at the delayed angle.
    spot_positions = np.sin(3.7 * (frame_times - true_delay))
    images = np.exp(-np.square(np.linspace(-2, 2, 60) - spot_positions[:, None]) * 4)
    noise = rng.normal(0, 0.02, images.shape)

    assert estimate_delay(times, angles, frame_times, images + noise) == pytest.approx(true_delay, abs=0.004)
    with pytest.raises(UserError, match="do not follow"):
        estimate_delay(times, angles, frame_times, noise)
