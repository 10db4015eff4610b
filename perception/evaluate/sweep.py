"""A robustness sweep of policy.onnx: each randomization parameter in turn is pushed beyond its training range.

The other parameters vary as they did in training. A pose policy reads the perception noise model, which holds
the encoder's measured errors. A pixel policy needs rendered frames, so it is scored only at the limits.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from perception.console import track
from perception.evaluate.pixel_episodes import PixelTrials
from perception.evaluate.results import RENDERED_FRAMES, EpisodeScores, ParameterSweep, Sweep
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import score_outcomes
from perception.formats.images import write_figure
from perception.formats.migrations import current_key_path, stored_key
from perception.policy.plots import make_panel_grid
from perception.robot.envs.episodes import Episodes
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.sim.dynamics import PARAMETERS, Ranges, active_parameters

MAX_PIXEL_SWEEP_EPISODES = 10
"""At each point of a pixel policy's sweep."""

_SWEEP_STREAM = 9
_VALUES_BEYOND_RANGE = 3  # On each side of the training range.
_FAILURE_FRACTION = 0.5  # The policy counts as failing below this fraction of its usual success rate.


class Trials:
    """A batch of `count` environments, in which an exported policy can be scored under any randomization ranges."""

    def __init__(self, policy: StoredPolicy, count: int, rng: np.random.Generator) -> None:
        self._policy = policy
        self._count = count
        noise_model = PerceptionNoiseModel.from_stored(policy.metadata["sight"])
        environment = policy.environment(count, rng)
        self._episodes = Episodes(environment, noise_model, policy.randomizer(), rng)

    def score(self, ranges: Ranges) -> EpisodeScores:
        """Runs one new episode in each environment."""
        episodes = self._episodes
        episodes.randomizer = self._policy.randomizer(ranges)
        episodes.outcomes = []
        episodes.restart()

        extra_inputs = self._initial_extra_inputs()
        for _ in range(self._policy.task.steps):
            outputs = self._policy.session.run(None, episodes.inputs | extra_inputs)
            if "state" in extra_inputs:
                extra_inputs["state"] = outputs[1]
            episodes.step(outputs[0])
        return score_outcomes(episodes.outcomes)

    def _initial_extra_inputs(self) -> dict[str, np.ndarray]:
        """The policy's inputs that the simulation does not give: a recurrent state, and the encoder's features."""
        inputs = {}
        for graph_input in self._policy.session.get_inputs():
            if graph_input.name == "state":
                inputs["state"] = np.zeros((self._count, graph_input.shape[-1]), np.float32)
        mean_features = self._policy.metadata["usual_features"]
        if mean_features:
            inputs["features"] = np.tile(np.array(mean_features, np.float32), (self._count, 1))
        return inputs


def sweep_policy(path: Path, episodes: int, seed: int, picture: Path | None = None) -> Sweep:
    """Scores the policy at `path` on `episodes` for each value of each parameter, and plots that to `picture`."""
    policy = StoredPolicy(path)
    reads_pixels = policy.opened.reads_pixels
    trials_class = PixelTrials if reads_pixels else Trials
    trials = trials_class(policy, episodes, np.random.default_rng([seed, _SWEEP_STREAM]))
    usual_success = trials.score(policy.ranges)["success_percent"]

    names = active_parameters(policy.task.touches_part, policy.workcell.config.imu)
    curves = {}
    for name in track(names, "Sweeping the dynamics", len(names)):
        curves[stored_key(name, "ranges")] = _sweep_parameter(trials, policy.ranges, name, usual_success)
    sweep: Sweep = {
        "sight": RENDERED_FRAMES if reads_pixels else "measured errors",
        "episodes": episodes,
        "success_percent": usual_success,
        "parameters": curves,
    }
    if picture:
        write_figure(picture, plot_sweep(sweep))
    return sweep


def _sweep_parameter(
    trials: Trials | PixelTrials, training_ranges: Ranges, name: str, usual_success: float
) -> ParameterSweep:
    low, high = getattr(training_ranges, name)
    lowest, highest = PARAMETERS[name].widest
    values_downwards = _evenly_spaced(low, lowest) if lowest < low else [low]
    values_upwards = _evenly_spaced(high, highest) if highest > high else [high]
    if isinstance(trials, PixelTrials):
        values_downwards = [lowest] if lowest < low else []
        values_upwards = [highest] if highest > high else []

    success_by_value = {}
    for value in sorted({*values_downwards, *values_upwards}):
        ranges = replace(training_ranges, **{name: (value, value)})
        success_by_value[value] = trials.score(ranges)["success_percent"]

    def first_failure(values: Sequence[float]) -> float | None:
        for value in values:
            if success_by_value[value] < _FAILURE_FRACTION * usual_success:
                return value
        return None

    return {
        "range": [low, high],
        "values": list(success_by_value),
        "success_percent": list(success_by_value.values()),
        "breaks_below": first_failure(values_downwards),
        "breaks_above": first_failure(values_upwards),
    }


def _evenly_spaced(range_end: float, limit: float) -> list[float]:
    """From one end of the training range out to the parameter's limit, including both."""
    return np.linspace(range_end, limit, 1 + _VALUES_BEYOND_RANGE).round(6).tolist()


def plot_sweep(sweep: Sweep) -> Figure:
    """One panel for each parameter, with the success rate against its value."""
    curves = sweep["parameters"]
    figure, all_axes = make_panel_grid(len(curves))
    for axes, (stored_name, curve) in zip(all_axes, curves.items(), strict=True):
        low, high = curve["range"]
        # The thick edge keeps a range of one value visible.
        axes.axvspan(low, high, color="tab:blue", alpha=0.15, linewidth=5)
        fails = curve["breaks_below"] is not None or curve["breaks_above"] is not None
        axes.plot(curve["values"], curve["success_percent"], marker=".", color="tab:red" if fails else "tab:blue")
        axes.set(title=current_key_path(stored_name, "ranges"), ylim=(-2, 102))
    figure.supylabel(f"success of {sweep['episodes']} episodes, %")
    figure.supxlabel("the training range is shaded; a curve is red if success halves")
    return figure
