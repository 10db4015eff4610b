"""One run of the policy on the arm, starting from its home position."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.console import say
from perception.deploy.frame_feeder import FrameFeeder, numbered
from perception.deploy.runners import Runner, draw_overlay, held_pose, part_centre
from perception.deploy.session import Session
from perception.formats.images import write_image
from perception.formats.lerobot.writer import RecordedEpisode
from perception.formats.outcomes import AttemptRecord, VerdictRecord

_MAX_HOLD_SECONDS = 6.0  # Of holding still without a break, after which an attempt is given up.
_LATE_STEP_PERIODS = 1.5  # A step is late if it begins more than this many control periods after the last.
_OPEN_JAW_TOLERANCE = 0.05  # Radians.
_SETTING_DOWN_SPEED = 0.15  # In rad/s.
_PATH_DECIMALS = 5


class _RecordedStep(NamedTuple):
    positions: np.ndarray
    targets: np.ndarray
    frames: list[np.ndarray]


class Attempt:
    """Runs the control loop, and records what happens. Its photos, joint log and overlay go into `out`."""

    def __init__(self, session: Session, runner: Runner, out: Path, number: int, keeps_frames: bool = False) -> None:
        self._keeps_frames = keeps_frames
        self._recorded_steps: list[_RecordedStep] = []
        self._session = session
        self._runner = runner
        self._out = out
        self._name = f"{number:03d}"
        self._period = 1 / runner.control_hz
        self._feeder = FrameFeeder(session, runner, out, self._name)
        self._step_times: list[float] = []
        self._latencies: list[float] = []
        self._held_steps_by_reason: Counter[str] = Counter()
        self._joint_path: list[np.ndarray] = []
        self._first_base_from_part: np.ndarray | None = None
        self._first_part_centre: np.ndarray | None = None
        self._verdict: VerdictRecord = {"succeeded": None}
        self._reason_for_giving_up: str | None = None

    def run(self, seconds: float) -> None:
        """Runs the policy until it has acted for `seconds`. In a dry run, the time of holding still counts too."""
        runner = self._runner
        runner.reset()
        log_file = self._out / f"logs/attempt_{self._name}.csv"
        runner.safety_filter.log_to(log_file if self._session.moves else None)
        with self._feeder:
            self._control_loop(round(seconds / self._period))
            self._session.read_positions()  # The arm is then held where it is, and not where it was a step ago.
            self._session.hold()
        runner.safety_filter.log_to(None)
        self._write_overlays()

    def _control_loop(self, remaining_steps: int) -> None:
        session = self._session
        runner = self._runner
        steps_held_in_a_row = 0
        while remaining_steps > 0 and not self._reason_for_giving_up:
            self._feeder.update()
            joint_state = session.read()
            now = session.driver.now()
            targets = runner.act(joint_state, now)
            session.send(targets)
            self._record_step(now)

            is_whole_second = len(self._step_times) % round(runner.control_hz) == 0
            if is_whole_second and not session.moves:
                say(self._dry_run_status())

            if runner.holding and session.moves:
                steps_held_in_a_row += 1
                if steps_held_in_a_row * self._period > _MAX_HOLD_SECONDS:
                    self._reason_for_giving_up = runner.holding
            else:
                steps_held_in_a_row = 0
                remaining_steps -= 1
            session.wait_for_next_step(self._period)

    def _record_step(self, start_time: float) -> None:
        runner = self._runner
        self._step_times.append(start_time)
        if runner.latency is not None:
            # The runner measures from the frame to the step's start. The command has only just been sent.
            self._latencies.append(runner.latency + self._session.driver.now() - start_time)
        if runner.holding:
            self._held_steps_by_reason[runner.holding] += 1
        elif runner.safety_filter.positions is not None:
            self._joint_path.append(runner.safety_filter.positions)
            targets = runner.safety_filter.targets
            frames = [feed.frame.rgb for feed in self._feeder.feeds if feed.frame is not None]
            if self._keeps_frames and targets is not None and len(frames) == len(self._feeder.feeds):
                self._recorded_steps.append(_RecordedStep(runner.safety_filter.positions, targets, frames))
            if self._first_part_centre is None:
                self._first_base_from_part = held_pose(runner)
                self._first_part_centre = part_centre(runner)

    def _dry_run_status(self) -> str:
        """Describes each joint's position, how far its target would lead it, and where the part is."""
        runner = self._runner
        positions = runner.safety_filter.positions
        targets = runner.safety_filter.targets
        if positions is None or targets is None:
            return f"Would hold still: {runner.holding}."
        joints = ", ".join(
            f"{name} {position:.2f} ({target - position:+.2f})"
            for name, position, target in zip(runner.joint_names, positions, targets, strict=True)
        )
        centre = part_centre(runner)
        if runner.holding or centre is None:
            return f"{joints}. Would hold still: {runner.holding}."
        x, y, z = centre
        return f"{joints}. The part is at {x:.3f} {y:.3f} {z:.3f} m."

    def _write_overlays(self) -> None:
        """Saves each camera's last frame, with the part drawn where the policy takes it to be."""
        for index, feed in enumerate(self._feeder.feeds):
            if feed.frame is not None:
                image = draw_overlay(self._runner, feed.frame, index, feed.estimate)
                write_image(self._out / f"overlays/{numbered(self._name, index)}.jpg", image)

    def judge(self) -> None:
        """Asks the simulation or the operator whether it worked. The robot's own pose estimate is no evidence."""
        verdict = self._session.verdict()
        if verdict:
            self._verdict = {**verdict, "judged_by": "simulation"}
            return
        answer = self._session.ask("Did it work? y or n, then Enter.")
        if answer and answer[0] in "yn":
            self._verdict = {"succeeded": answer[0] == "y", "judged_by": "operator"}

    def return_home(self, home: np.ndarray) -> None:
        """Moves to `home` (J,). A part in the jaws is first lowered to where it was grasped, so that it cannot drop."""
        session = self._session
        is_gripper = self._runner.safety_filter.joints.is_gripper
        if session.tool is not None and self._joint_path and self._may_hold_part(home):
            tool_heights = session.tool.pose(np.array(self._joint_path))[:, 2, 3]
            lowest = self._joint_path[int(tool_heights.argmin())]
            session.move_to(lowest, keep_grip=True, returning=True, speed=_SETTING_DOWN_SPEED)
            session.move_to(np.where(is_gripper, home, lowest), returning=True)  # Opens the jaws.
        session.move_to(home)

    def _may_hold_part(self, home: np.ndarray) -> bool:
        """Whether there are jaws that are not open as they are at `home` (J,)."""
        joints = self._runner.safety_filter.joints
        distances = joints.distances(self._session.read_positions(), home)
        return bool((distances[joints.is_gripper] > _OPEN_JAW_TOLERANCE).any())

    def episode(self) -> RecordedEpisode | None:
        """The steps in which the policy acted, or None if there were none. It needs `keeps_frames`."""
        if not self._recorded_steps:
            return None
        positions, targets, frames = zip(*self._recorded_steps, strict=True)
        return RecordedEpisode(
            np.array(positions), np.array(targets), list(zip(*frames, strict=True)), self._verdict["succeeded"]
        )

    def record(self) -> AttemptRecord:
        """Returns this attempt's entry in outcomes.json. It may be called after `run` has failed."""
        median_latency = None
        latency_95 = None
        if self._latencies:
            median_latency, latency_95 = np.quantile(self._latencies, [0.5, 0.95]).tolist()

        joint_path = np.reshape(self._joint_path, (-1, len(self._runner.joint_names)))
        tool_path = None
        if self._session.tool is not None:
            tool_path = self._session.tool.pose(joint_path)[:, :3, 3].round(_PATH_DECIMALS).tolist()

        return {
            **self._verdict,
            "gave_up": self._reason_for_giving_up,
            "seconds": len(self._step_times) * self._period,
            "held_seconds": {reason: steps * self._period for reason, steps in self._held_steps_by_reason.items()},
            "late_steps": int(np.sum(np.diff(self._step_times) > _LATE_STEP_PERIODS * self._period)),
            "frames": self._feeder.feeds[0].num_frames,
            "tracked_frames": self._feeder.feeds[0].num_tracked_frames,
            "median_latency_s": median_latency,
            "latency_95_s": latency_95,
            "first_base_from_part": _pose_as_list(self._first_base_from_part),
            "base_from_part": _pose_as_list(held_pose(self._runner)),
            "first_part_centre": None if self._first_part_centre is None else self._first_part_centre.tolist(),
            "joint_path": joint_path.round(_PATH_DECIMALS).tolist(),
            "tool_path": tool_path,
        }


def _pose_as_list(pose: np.ndarray | None) -> list[list[float]] | None:
    return None if pose is None else pose.tolist()
