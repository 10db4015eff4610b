"""Compares attempts on an arm with paired rollouts: simulated episodes with the part where the robot saw it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from perception.console import say, track
from perception.evaluate.episode_camera import EpisodeCamera
from perception.evaluate.pixel_episodes import PixelTrials
from perception.evaluate.results import DeploymentComparison, PairedMeasure
from perception.evaluate.rollout import RolloutRunner
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import success_rate
from perception.formats.files import sha256
from perception.formats.images import write_figure
from perception.formats.outcomes import AttemptOutcome, read_outcomes
from perception.geometry.support import lay_on
from perception.metrics.transfer import normalised_dtw, signed_rank_p
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.runtime.control.onnx_policy import PolicyStep

_SIMULATION_STREAM = 12
_CAMERA_STREAM = 13
_MAX_PAIRS = 40  # The latest attempts are used.
_MAX_PLOTTED_PAIRS = 6
_DTW_TOLERANCE = 0.03  # Metres. Paths that are this far apart throughout score 1 / e.
_SETTLING_RADIUS = 0.01  # Metres from its final position, within which the tool has settled.
_COORDINATE_COLOURS = {"x": "tab:red", "y": "tab:green", "z": "tab:blue"}


class _PathPair(NamedTuple):
    """The tool's positions (T, 3) in the base frame, at each control step. The two may differ in length."""

    rollout: np.ndarray
    attempt: np.ndarray


def compare_with_paired_rollouts(
    path: Path, files: Sequence[Path], seed: int, picture: Path
) -> DeploymentComparison | None:
    """Scores the attempts in some outcomes.json `files` of the policy at `path`, and plots the paths to `picture`.

    Returns None if the arm moved in none of them.
    """
    policy = StoredPolicy(path)
    attempts, simulated = _read_attempts(files, policy)
    if not attempts:
        return None

    known_outcomes = [attempt.succeeded for attempt in attempts if attempt.succeeded is not None]
    result: DeploymentComparison = {"simulated": simulated, "attempts": len(attempts), "judged": len(known_outcomes)}
    if known_outcomes:
        rate = success_rate(known_outcomes)
        result["success_percent"] = rate["success_percent"]
        result["interval_95"] = rate["interval_95"]

    pair = _pair_with_pixel_rollouts if policy.opened.reads_pixels else _pair_with_rollouts
    pairs = [paths for paths in pair(policy, attempts, seed) if len(paths.rollout) > 1 and len(paths.attempt) > 1]
    if not pairs:
        return result
    control_hz = policy.task.control_hz
    write_figure(picture, _plot_paths(pairs[-_MAX_PLOTTED_PAIRS:], control_hz))
    result["twins"] = len(pairs)
    result["ndtw"] = float(np.mean([normalised_dtw(pair.rollout, pair.attempt, _DTW_TOLERANCE) for pair in pairs]))
    result["paired"] = {
        "seconds_to_settle": _compare_pairs(pairs, lambda tool_path: _steps_to_settle(tool_path) / control_hz),
        "path_length_m": _compare_pairs(pairs, _path_length),
    }
    return result


def _read_attempts(files: Sequence[Path], policy: StoredPolicy) -> tuple[list[AttemptOutcome], bool]:
    """This policy's attempts, and whether they are of a simulated arm.

    Real and simulated attempts are never pooled. If there are any real ones, the simulated ones are left out.
    """
    policy_checksum = sha256(policy.path)
    deployments = []
    for path in files:
        deployment = read_outcomes(path, policy.task.touches_part)
        if deployment.policy_sha256 not in (None, policy_checksum):
            say(f"{path} is of another policy, and is left out.")
        elif deployment.attempts:
            deployments.append(deployment)

    simulated = all(deployment.simulated for deployment in deployments)
    attempts = []
    for deployment in deployments:
        if deployment.simulated == simulated:
            attempts += deployment.attempts
    return attempts, simulated


def _pair_with_rollouts(policy: StoredPolicy, attempts: Sequence[AttemptOutcome], seed: int) -> list[_PathPair]:
    """Simulates each of the latest attempts that detected the part."""
    controller = policy.controller(None)
    rng = np.random.default_rng([seed, _SIMULATION_STREAM])
    renderer = WorkcellRenderer(policy.workcell, None, rng)
    runner = RolloutRunner(policy, controller, rng)
    table_plane = np.array([0, 0, 1, -policy.workcell.table_height])

    attempts = [attempt for attempt in attempts if attempt.base_from_part is not None][-_MAX_PAIRS:]
    pairs = []
    for index, attempt in track(enumerate(attempts), "Running paired rollouts", len(attempts)):
        assert attempt.base_from_part is not None
        base_from_part = lay_on(table_plane, policy.workcell.part, attempt.base_from_part)
        camera = EpisodeCamera(renderer, runner, base_from_part, [seed, _CAMERA_STREAM, index])
        rollout_path = _simulate_tool_path(runner, camera, base_from_part)
        pairs.append(_pair(policy, rollout_path, attempt))
    return pairs


def _pair_with_pixel_rollouts(policy: StoredPolicy, attempts: Sequence[AttemptOutcome], seed: int) -> list[_PathPair]:
    """Likewise. A pixel policy estimates only the part's centre, so the part's orientation is random."""
    located = [(attempt, attempt.part_centre) for attempt in attempts if attempt.part_centre is not None][-_MAX_PAIRS:]
    rng = np.random.default_rng([seed, _SIMULATION_STREAM])
    part_poses = [policy.workcell.place_part(rng, centre[:2]) for _, centre in located]
    if not part_poses:
        return []
    tool_positions = []

    def record_positions(episodes: PixelEpisodes, step: PolicyStep) -> None:
        positions = episodes.environment.base_from_tool[:, :3, 3]
        tool_positions.append(np.where(step.has_seen_part[:, None], positions, np.nan))

    PixelTrials(policy, len(located), rng, part_poses=part_poses).run(record_positions)
    batches = np.split(np.array(tool_positions), len(tool_positions) // policy.task.steps)
    paths = np.concatenate(batches, axis=1).swapaxes(0, 1)  # (episodes, T, 3)
    return [
        _pair(policy, path[np.isfinite(path[:, 0])], attempt)
        for path, (attempt, _) in zip(paths, located, strict=False)
    ]


def _pair(policy: StoredPolicy, rollout_path: np.ndarray, attempt: AttemptOutcome) -> _PathPair:
    """An attempt that was given more time than the task's is compared over the task's."""
    return _PathPair(rollout_path, attempt.tool_path[: policy.task.steps])


def _simulate_tool_path(runner: RolloutRunner, camera: EpisodeCamera, base_from_part: np.ndarray) -> np.ndarray:
    """The tool's positions (T, 3) in one episode. As in an attempt's record, they begin once the part is detected."""
    positions = []

    def record_position(_step: int) -> None:
        if runner.controller.base_from_part is not None:
            positions.append(runner.environment.base_from_tool[0, :3, 3].copy())

    runner.run(base_from_part, camera.observe, record_position)
    return np.reshape(positions, (-1, 3))


def _steps_to_settle(tool_path: np.ndarray) -> int:
    """The number of control steps after which the tool stays near its final position."""
    distances_to_end = np.linalg.norm(tool_path - tool_path[-1], axis=1)
    unsettled_steps = np.flatnonzero(distances_to_end > _SETTLING_RADIUS)
    return int(unsettled_steps[-1]) + 1 if len(unsettled_steps) > 0 else 0


def _path_length(tool_path: np.ndarray) -> float:
    return float(np.linalg.norm(np.diff(tool_path, axis=0), axis=1).sum())


def _compare_pairs(pairs: Sequence[_PathPair], measure: Callable[[np.ndarray], float]) -> PairedMeasure:
    """Applies `measure` to both paths of every pair, and tests the differences by Wilcoxon's signed ranks."""
    of_rollouts = np.array([measure(pair.rollout) for pair in pairs])
    of_attempts = np.array([measure(pair.attempt) for pair in pairs])
    return {
        "sim": float(np.median(of_rollouts)),
        "real": float(np.median(of_attempts)),
        "wilcoxon_p": signed_rank_p(of_rollouts, of_attempts),
    }


def _plot_paths(pairs: Sequence[_PathPair], control_hz: float) -> Figure:
    """One panel for each pair, with the tool's three coordinates against time."""
    figure = Figure(figsize=(min(11, 3.6 * len(pairs)), 2.6), layout="constrained")
    panels = figure.subplots(1, len(pairs), sharey=True, squeeze=False)[0]
    for axes, pair in zip(panels, pairs, strict=True):
        rollout_times = np.arange(len(pair.rollout)) / control_hz
        attempt_times = np.arange(len(pair.attempt)) / control_hz
        for column, (name, colour) in enumerate(_COORDINATE_COLOURS.items()):
            axes.plot(rollout_times, pair.rollout[:, column], "--", color=colour)
            axes.plot(attempt_times, pair.attempt[:, column], "-", color=colour, label=name)
    panels[0].set_ylabel("tool position, m")
    panels[0].legend(frameon=False)
    figure.supxlabel("seconds; the paired rollout is dashed", fontsize="medium")
    return figure
