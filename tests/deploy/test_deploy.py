"""What `deploy` sends to an arm, and above all what it sends when things go wrong."""

import json
import os
import signal
import sys
import types

import numpy as np
import pytest

from perception.deploy.camera_delay import estimate_delay
from perception.deploy.session import Session
from perception.errors import UserError
from perception.formats.images import list_images
from perception.formats.joint_logs import read_joint_log, write_joint_log
from perception.formats.recordings import write_video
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
        (pull_the_cable, RuntimeError, "RuntimeError"),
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


def test_a_move_through_the_table_is_refused(arm, workcell):
    model = workcell.arm
    start = np.array([0, 1.2, 0, 0])
    goal = np.array([0, 1.2, 2.4, 1.5])
    table_height = model.chain.pose(np.array([start, goal]))[:, 2, 3].min()  # The path between them dips lower.
    arm.positions = dict(zip(model.joint_names, start, strict=True))
    safety = SafetyFilter(Joints(model.joint_names, model.limits, model.units, np.zeros(4, bool)), {}, Limits())
    session = Session(arm(), safety, moves=True, tool=model.chain, table_height=table_height)
    with session, pytest.raises(UserError, match="through the table"):
        session.move_to(goal)
    assert not arm.commands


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
