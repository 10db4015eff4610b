"""`deploy --signals`: plays excitation signals on the arm, and logs its response for system identification."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perception.console import say
from perception.deploy.drivers import SIMULATED_DRIVER, Connection
from perception.deploy.session import Session
from perception.deploy.table_guard import TableGuard
from perception.errors import require
from perception.formats.joint_logs import JointLog, read_joint_logs
from perception.runtime.control.limits import Joints
from perception.runtime.control.safety import SafetyFilter

if TYPE_CHECKING:
    from perception.robot.config import WorkcellConfig


def read_signals(source: Path, joint_names: Sequence[str]) -> list[JointLog]:
    """Reads the files that `identify --signals` wrote. They must command at least one of the arm's joints."""
    signals = read_joint_logs(source, to_play=True)
    commanded = signals[0].joints
    require(
        any(name in joint_names for name in commanded),
        f"{source} is for {', '.join(commanded)}, and the arm has {', '.join(joint_names)}. Write signals "
        "with `sim2real identify --signals DIR --robot FILE`.",
    )
    unknown = [name for name in commanded if name not in joint_names]
    if unknown:
        say(f"The policy does not drive {', '.join(unknown)}, so those signals are left out.")
    return signals


def signal_commands(signal: JointLog, joint_names: Sequence[str], home: np.ndarray) -> np.ndarray:
    """The signal's targets (T, J). The joints that it does not name stay at `home` (J,)."""
    commands = np.tile(home, (len(signal.time), 1))
    for joint, name in enumerate(joint_names):
        if name in signal.joints:
            commands[:, joint] = signal.command[:, signal.joints.index(name)]
    return commands


def check_signals(signals: Sequence[JointLog], safety: SafetyFilter, table: TableGuard, home: np.ndarray) -> None:
    """Refuses a signal that would take a link into the table."""
    for signal in signals:
        commands = safety.within_range(signal_commands(signal, safety.joints.names, home))
        table.require_above(commands, f"The signal {signal.name}", "Write the signals again, for this workcell.")


def play_signals(session: Session, signals: Sequence[JointLog], home: np.ndarray, log_folder: Path) -> None:
    """Plays each signal, and returns to `home` (J,) after it.

    The logs hold the commands that the safety limits let through, so they stay true when a signal is cut down.
    """
    for number, signal in enumerate(signals, 1):
        say(f"Playing {signal.name}, signal {number} of {len(signals)}.")
        commands = signal_commands(signal, session.safety.joints.names, home)
        session.move_to(commands[0])
        session.safety.log_to(log_folder / f"{signal.name}.csv")
        for command, period in zip(commands[:-1], np.diff(signal.time), strict=True):
            session.step(command, period)
        session.safety.log_to(None)
        session.move_to(home)


def record_signals(config: "WorkcellConfig", connection: Connection, source: Path, out: Path) -> None:
    """Plays the signals on an arm that has no policy and no calibration yet, and logs them in `out`.

    The arm ends where it began.
    """
    from perception.robot.model.loading import load_arm_with_any_gripper

    require(connection.moves, "--signals moves the arm. Add --move.")
    require(connection.driver != SIMULATED_DRIVER, "The simulated arm is made from a policy. Give RUN.")
    arm = load_arm_with_any_gripper(config)
    is_gripper = np.arange(len(arm.joint_names)) >= arm.num_arm_joints
    joints = Joints(arm.joint_names, arm.limits, arm.units, is_gripper)
    safety = SafetyFilter(joints, {}, connection.uncalibrated_limits())
    table = TableGuard(arm.link_hulls, config.table_height)
    signals = read_signals(source, arm.joint_names)

    with Session(connection.open_driver(), safety, moves=True, table=table) as session:
        rest_pose = session.read_positions()
        check_signals(signals, safety, table, rest_pose)
        centre = signal_commands(signals[0], arm.joint_names, rest_pose)[0]
        play_signals(session, signals, centre, out)
        session.move_to(rest_pose, returning=True)
