"""Motions that measure the arm and the camera."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from perception.console import say, track
from perception.deploy.session import PERIOD, Session
from perception.errors import require
from perception.formats.joint_logs import JointLog, read_joint_logs
from perception.runtime.control.safety import Joints

_SWAY, _SWAY_PERIOD, _SWAYS = 0.2, 1.7, 3  # Radians each way; seconds, which no frame rate divides; times.
_DELAYS = np.arange(-0.1, 0.5, 0.002)
_MIN_FRAMES, _CLEAR = 15, 0.6


def read_signals(source: Path, joints: Joints) -> list[JointLog]:
    signals = read_joint_logs(source, to_play=True)
    known = [name for name in signals[0].joints if name in joints.names]
    require(
        known,
        f"{source} is for {', '.join(signals[0].joints)}, and the arm has {', '.join(joints.names)}. Write signals "
        "with `sim2real identify --signals DIR --robot FILE`.",
    )
    if others := [name for name in signals[0].joints if name not in known]:
        say(f"The policy does not drive {', '.join(others)}, so those signals are left out.")
    return signals


def play_signals(session: Session, signals: Sequence[JointLog], home: np.ndarray, logs: Path) -> None:
    """The logs hold what the limits let through, so they stay true when a signal is cut down."""
    for signal in track(signals, "Playing the signals", len(signals)):
        commands = np.tile(home, (len(signal.time), 1))
        for at, name in enumerate(session.guard.joints.names):
            if name in signal.joints:
                commands[:, at] = signal.command[:, signal.joints.index(name)]
        session.glide(commands[0])
        session.guard.log_to(logs / f"{signal.name}.csv")
        for command, period in zip(commands, np.diff(signal.time), strict=False):
            session.tick(command, period)
        session.guard.log_to(None)
        session.glide(home)


def delay_between(times: np.ndarray, angles: np.ndarray, frame_times: np.ndarray, images: np.ndarray) -> float:
    """Seconds by which images (F, pixels) lag a joint that goes back and forth.

    At the right delay, the way out and the way back show the same image at the same angle.
    """
    require(len(images) >= _MIN_FRAMES, f"The camera gave {len(images)} frames as the arm swayed. Check it.")
    unexplained, scaled = [], np.interp(angles, (angles.min(), angles.max()), (-1, 1))
    for delay in _DELAYS:
        basis = np.polynomial.chebyshev.chebvander(np.interp(frame_times - delay, times, scaled), 5)
        unexplained.append(np.square(images - basis @ (np.linalg.pinv(basis) @ images)).sum())
    best = int(np.argmin(unexplained))
    require(
        unexplained[best] < _CLEAR * max(unexplained) and 0 < best < len(_DELAYS) - 1,
        "The frames do not follow the arm's motion. Check that the camera sees the arm, and that nothing else moves.",
    )
    return round(float(_DELAYS[best]), 3)


def measure_camera_delay(session: Session, middle: np.ndarray) -> float:
    """Sways the first joint about `middle` (J,), and compares the frames with its readings."""
    session.glide(middle)
    sway, readings, frames = np.eye(len(middle))[0] * _SWAY * session.guard.joints.units, [], {}
    for elapsed in np.arange(0, _SWAYS * _SWAY_PERIOD, PERIOD):
        readings.append((session.driver.now(), session.positions()[0]))
        if (frame := session.frame()) and frame.time not in frames and frame.time > readings[0][0] + _DELAYS[-1]:
            small = cv2.resize(frame.rgb, (64, 48), interpolation=cv2.INTER_AREA).astype(np.float32)
            frames[frame.time] = cv2.GaussianBlur(small, (0, 0), 1).ravel()
        session.tick(middle + sway * np.sin(2 * np.pi * elapsed / _SWAY_PERIOD))
    session.glide(middle)
    times, angles = np.transpose(readings)
    return delay_between(times, angles, np.array(list(frames)), np.array(list(frames.values())))
