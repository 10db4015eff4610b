"""Where policy.onnx breaks: each parameter in turn is pushed past its range, while the others vary as usual.

The part is seen through the encoder's measured errors, and not through rendered frames.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from perception.console import track
from perception.evaluate.stored_policy import StoredPolicy, summarize
from perception.formats.images import write_figure
from perception.policy.plots import panels
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import Episodes
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.sim.dynamics import PARAMETERS, Ranges, active_parameters

_POINTS_BEYOND = 3
_BROKEN = 0.5  # Share of the usual success.


class Trials:
    def __init__(self, policy: StoredPolicy, count: int, rng: np.random.Generator) -> None:
        self._policy, pose_source = policy, PerceptionNoiseModel.from_stored(policy.metadata.get("sight", {}))
        self._episodes = Episodes(
            Environment(policy.workcell, policy.task, count, rng), pose_source, policy.randomizer(), rng
        )

    def score(self, ranges: Ranges) -> dict[str, Any]:
        policy, episodes, count = self._policy, self._episodes, self._episodes.environment.count
        episodes.randomizer, episodes.outcomes = policy.randomizer(ranges), []
        episodes.restart()
        widths = {given.name: given.shape[-1] for given in policy.session.get_inputs()}
        state = {"state": np.zeros((count, widths["state"]), np.float32)} if "state" in widths else {}
        usual = policy.metadata.get("usual_features")
        features = {"features": np.tile(np.array(usual, np.float32), (count, 1))} if usual else {}
        for _ in range(policy.task.steps):
            targets, *following = policy.session.run(None, episodes.inputs | features | state)
            state = dict(zip(state, following, strict=True))
            episodes.step(targets)
        return summarize(episodes.outcomes)


def _values(name: str, usual: tuple[float, float]) -> tuple[list[float], list[float]]:
    """From each end of the usual range outwards."""
    low, high = (
        np.linspace(end, limit, 1 + _POINTS_BEYOND).round(6).tolist() if side * (limit - end) > 0 else [end]
        for side, end, limit in zip((-1, 1), usual, PARAMETERS[name].widest, strict=True)
    )
    return low, high


def sweep_policy(path: Path, episodes: int, seed: int, picture: Path | None = None) -> dict[str, Any]:
    policy = StoredPolicy(path)
    trials, names = (
        Trials(policy, episodes, np.random.default_rng([seed, 9])),
        active_parameters(policy.task.grasps, policy.workcell.config.imu),
    )
    usual, parameters = trials.score(policy.ranges)["success_percent"], {}
    for name in track(names, "Sweeping the dynamics", len(names)):
        sides = _values(name, getattr(policy.ranges, name))
        success = {
            value: trials.score(replace(policy.ranges, **{name: (value, value)}))["success_percent"]
            for value in sorted({*sides[0], *sides[1]})
        }
        below, above = (next((it for it in side if success[it] < _BROKEN * usual), None) for side in sides)
        parameters[name] = {
            "range": list(getattr(policy.ranges, name)),
            "values": list(success),
            "success_percent": list(success.values()),
            "breaks_below": below,
            "breaks_above": above,
        }
    sweep = {"sight": "measured errors", "episodes": episodes, "success_percent": usual, "parameters": parameters}
    if picture:
        write_figure(picture, _figure(sweep))
    return sweep


def _figure(sweep: dict[str, Any]) -> Figure:
    figure, each = panels(len(sweep["parameters"]))
    for axes, (name, curve) in zip(each, sweep["parameters"].items(), strict=True):
        axes.axvspan(*curve["range"], color="tab:blue", alpha=0.15, linewidth=5)  # The edge shows a single value.
        broken = curve["breaks_below"] is not None or curve["breaks_above"] is not None
        axes.plot(curve["values"], curve["success_percent"], marker=".", color="tab:red" if broken else "tab:blue")
        axes.set(title=name, ylim=(-2, 102))
    figure.supylabel(f"success of {sweep['episodes']} episodes, %")
    figure.supxlabel("the usual range is shaded; red where success halves")
    return figure
