"""One run of the policy, from home."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say
from perception.deploy.session import Session
from perception.deploy.watcher import Watcher
from perception.evaluate.overlay import overlay
from perception.formats.images import write_image
from perception.geometry.poses import transform
from perception.runtime.control.policy_runner import PolicyRunner

_PATIENCE = 6.0  # Seconds of holding still, in a row, after which an attempt is given up.
_LATE = 1.5  # Periods.


class Attempt:
    def __init__(self, session: Session, runner: PolicyRunner, out: Path, number: int) -> None:
        self._session, self._runner, self._out, self._name = session, runner, out, f"{number:03d}"
        self._watcher = Watcher(session, runner, out / "photos", self._name)
        self._times: list[float] = []
        self._latencies: list[float] = []
        self._holds: Counter[str] = Counter()
        self._joints: list[np.ndarray] = []
        self._first_pose: np.ndarray | None = None
        self._verdict: dict[str, Any] = {"succeeded": None}
        self.gave_up: str | None = None

    def run(self, seconds: float) -> None:
        """Only the time in which the policy acts counts. In a dry run, all of it does."""
        session, runner, driver, period = self._session, self._runner, self._session.driver, 1 / self._runner.control_hz
        runner.reset()
        runner.guard.log_to(self._out / f"logs/attempt_{self._name}.csv" if session.moves else None)
        steps, held = round(seconds / period), 0
        with self._watcher as watcher:
            while steps > 0 and not self.gave_up:
                watcher.catch_up()
                readings, now = driver.read(), driver.now()
                targets = runner.act(readings, now)
                session.send(targets)
                self._note(now)
                if not session.moves and len(self._times) % round(runner.control_hz) == 0:
                    say(self._status(targets))
                steps, held = steps - (not runner.holding or not session.moves), (held + 1) * bool(runner.holding)
                self.gave_up = runner.holding if session.moves and held * period > _PATIENCE else None
                session.pace(period)
            session.positions()
            session.send(runner.hold())
        runner.guard.log_to(None)
        if watcher.latest:
            (frame, track), part = watcher.latest, runner.controller.estimator.part
            drawn = overlay(frame.rgb, frame.lens(runner.calibration.camera), part, track.estimate)
            write_image(self._out / f"overlays/{self._name}.jpg", drawn)

    def _note(self, now: float) -> None:
        runner = self._runner
        self._times.append(now)
        if runner.latency is not None:
            self._latencies.append(runner.latency + self._session.driver.now() - now)
        if runner.holding:
            self._holds[runner.holding] += 1
        elif runner.guard.positions is not None:
            self._joints.append(runner.guard.positions)
            self._first_pose = runner.controller.base_from_part if self._first_pose is None else self._first_pose

    def _status(self, targets: dict[str, float]) -> str:
        runner, pose, positions = self._runner, self._runner.controller.base_from_part, self._runner.guard.positions
        if positions is None or runner.guard.targets is None:
            return f"Would hold still: {runner.holding}."
        each = zip(targets, positions, runner.guard.targets - positions, strict=True)
        joints = ", ".join(f"{name} {position:.2f} ({lead:+.2f})" for name, position, lead in each)
        if runner.holding or pose is None:
            return f"{joints}. Would hold still: {runner.holding}."
        x, y, z = transform(pose, runner.controller.estimator.part.centre)
        return f"{joints}. The part is at {x:.3f} {y:.3f} {z:.3f} m."

    def judge(self) -> None:
        """The robot's own belief is no evidence, so the simulation or a person says how it went."""
        if verdict := self._session.driver.verdict():
            self._verdict = verdict | {"judged_by": "simulation"}
        elif (answer := self._session.answer("Did it work? y or n, then Enter.")) and answer[0] in "yn":
            self._verdict = {"succeeded": answer[0] == "y", "judged_by": "operator"}

    def put_back(self, home: np.ndarray) -> None:
        """A part in the jaws is lowered to where it was taken, and not dropped."""
        session, grips = self._session, self._runner.guard.joints.grips
        if grips.any() and session.tool and self._joints:
            lowest = self._joints[int(session.tool.pose(np.array(self._joints))[:, 2, 3].argmin())]
            session.glide(lowest, keeps_grip=True)
            session.glide(np.where(grips, home, lowest))
        session.glide(home)

    def record(self) -> dict[str, Any]:
        runner, period, pose = self._runner, 1 / self._runner.control_hz, self._runner.controller.base_from_part
        tool, joints = self._session.tool, np.reshape(self._joints, (-1, len(runner.joint_names)))
        latency = np.quantile(self._latencies, [0.5, 0.95]).tolist() if self._latencies else (None, None)
        return self._verdict | {
            "gave_up": self.gave_up,
            "seconds": len(self._times) * period,
            "held_seconds": {reason: count * period for reason, count in self._holds.items()},
            "late_steps": int(np.sum(np.diff(self._times) > _LATE * period)),
            "frames": self._watcher.frames,
            "tracked_frames": self._watcher.tracked,
            "median_latency_s": latency[0],
            "latency_95_s": latency[1],
            "first_base_from_part": None if self._first_pose is None else self._first_pose.tolist(),
            "base_from_part": None if pose is None else pose.tolist(),
            "joint_path": joints.round(5).tolist(),
            "tool_path": tool and tool.pose(joints)[:, :3, 3].round(5).tolist(),
        }
