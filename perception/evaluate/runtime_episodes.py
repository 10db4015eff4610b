"""Scores a policy through all that the robot runs: the tracker, the holds and the safety filter."""

import math
from collections import Counter
from pathlib import Path

import numpy as np

from perception.console import track
from perception.evaluate.pixel_episodes import PixelTrials
from perception.evaluate.results import RuntimeScores
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import score_outcomes
from perception.formats.calibrations import Calibration
from perception.formats.models import find_policy_encoder
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.sensors import DROPPED, Sensors, joint_state
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.sim.delay import DelayLine
from perception.runtime import CameraFrame, JointState, PixelPolicyRunner, PolicyRunner, SafetyStop
from perception.runtime.control.safe_runner import SafeRunner

_RUNTIME_STREAM = 17
_MIN_CAMERA_HZ = 5.0  # The tracker needs frames more often than a pose policy's training has them.
_ENV_IDS = np.array([0])


class _Tally:
    """Steps the runners of all episodes, and counts what their safety filters do."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self._stops: dict[SafeRunner, str] = {}
        self._stop_counts: Counter[str] = Counter()
        self._steps = 0
        self._held_steps = 0
        self._limited_steps = 0

    def step(self, runner: SafeRunner, state: JointState, now: float) -> np.ndarray:
        """The targets (J,)."""
        runner.safety_filter.targets_are_sent = True
        try:
            targets = runner.act(state, now)
        except SafetyStop as stop:
            self._stops[runner] = str(stop)
            targets = runner.hold()
        self._steps += 1
        self._held_steps += runner.holding is not None
        self._limited_steps += runner.safety_filter.was_limited
        return np.array(list({**state.positions, **targets}.values()))

    def finish(self, runner: SafeRunner, outcome: Outcome) -> None:
        """An episode with a safety stop is a failure, wherever it left the part."""
        if stop := self._stops.pop(runner, None):
            self._stop_counts[stop] += 1
        self.outcomes.append(Outcome(outcome.succeeded and not stop, outcome.miss))

    def scores(self) -> RuntimeScores:
        return {
            **score_outcomes(self.outcomes),
            "held_percent": 100 * self._held_steps / self._steps,
            "limited_percent": 100 * self._limited_steps / self._steps,
            "safety_stops": dict(self._stop_counts.most_common()),
        }


def score_through_runtime(policy: StoredPolicy, encoder: Path | None, episodes: int, seed: int) -> RuntimeScores:
    """Runs episodes with rendered frames, the dynamics of training and the default limits."""
    rng = np.random.default_rng([seed, _RUNTIME_STREAM])
    tally = _Tally()
    if policy.opened.reads_pixels:
        _run_pixel_episodes(policy, episodes, tally, rng)
    else:
        encoder = encoder or find_policy_encoder(policy.path, policy.metadata)
        renderer = WorkcellRenderer(policy.workcell, None, rng)
        for _ in track(range(episodes), "Running episodes through the runtime", episodes):
            _run_pose_episode(policy, encoder, renderer, tally, rng)
    return tally.scores()


def _run_pose_episode(
    policy: StoredPolicy, encoder: Path, renderer: WorkcellRenderer, tally: _Tally, rng: np.random.Generator
) -> None:
    workcell = policy.workcell
    task = policy.task
    environment = policy.environment(1, rng)
    dynamics, _ = policy.randomizer().draw(1, len(workcell.home), rng)
    environment.reset(_ENV_IDS, workcell.place_part(rng)[None], dynamics)
    sensors = Sensors(environment, rng)
    scene = renderer.sample_scene(environment.base_from_part[0], rng)
    calibration = Calibration(workcell.camera, sensors.calibration[0], workcell.config.mount.link)
    runner = PolicyRunner(encoder, policy.opened, calibration)
    runner.controller.estimator.corrects_scale = False

    steps_per_frame = min(task.steps_per_frame, max(1, math.floor(task.control_hz / _MIN_CAMERA_HZ)))
    camera_latency: DelayLine[np.ndarray] = DelayLine()
    for step in range(task.steps):
        now = step / task.control_hz
        if step % steps_per_frame == 0 and (delay := int(sensors.frame_delays(_ENV_IDS)[0])) != DROPPED:
            poses = environment.base_from_part[0], environment.joints[0]
            frame = renderer.render(scene, *poses, rng, base_from_objects=environment.base_from_objects[0])
            camera_latency.send(frame.rgb, delay)
        for rgb in camera_latency.receive():
            runner.see(CameraFrame(rgb, "rgb", now))
        camera_latency.advance()
        readings = sensors.readings(np.array([step > 0]))
        state = joint_state(runner.joint_names, sensors.joints()[0], readings, 0)
        environment.step(tally.step(runner, state, now)[None])
    tally.finish(runner, Outcome(bool(environment.succeeded()[0]), float(environment.miss()[0])))


def _run_pixel_episodes(policy: StoredPolicy, count: int, tally: _Tally, rng: np.random.Generator) -> None:
    """The episodes are rendered in batches, and each has a runner of its own."""
    task = policy.task
    episodes = PixelTrials(policy, count, rng).episodes
    num_envs = episodes.environment.num_envs
    first, *others = [Calibration(view.camera, view.mount_from_camera, view.link) for view in policy.workcell.cameras]
    others = others[: len(policy.opened.cameras) - 1]

    batch_starts = range(0, count, num_envs)
    for batch_start in track(batch_starts, "Running episodes through the runtime", len(batch_starts)):
        runners = [PixelPolicyRunner(policy.opened, first, more_calibrations=others) for _ in range(num_envs)]
        episodes.outcomes = []
        for step in range(task.steps):
            now = step / task.control_hz
            targets = []
            for env_id, runner in enumerate(runners):
                for index in range(len(runner.calibrations)):
                    depth = episodes.depths[index][env_id] if policy.opened.reads_depth else None
                    frame = CameraFrame(episodes.frames[index][env_id], "rgb", now, stretched=True, depth=depth)
                    runner.see(frame, index)
                joints = episodes.inputs["joints"][env_id]
                state = joint_state(runner.joint_names, joints, episodes.sensor_readings, env_id)
                targets.append(tally.step(runner, state, now))
            episodes.step(np.array(targets))
        for runner, outcome in zip(runners[: count - batch_start], episodes.outcomes, strict=False):
            tally.finish(runner, outcome)
