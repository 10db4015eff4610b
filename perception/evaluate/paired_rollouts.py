"""Attempts on an arm, against twins: simulated episodes with the part where the robot saw it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from perception.console import say
from perception.evaluate.episodes import tool_paths
from perception.evaluate.stored_policy import StoredPolicy, success_rate
from perception.formats.files import sha256
from perception.formats.images import write_figure
from perception.formats.outcomes import Attempted, read_outcomes
from perception.metrics.transfer import normalised_dtw, signed_rank_p

_TOLERANCE, _SETTLED = 0.03, 0.01  # Metres.
_MAX_TWINS, _DRAWN = 40, 6


def _attempts(files: Sequence[Path], policy: StoredPolicy) -> tuple[list[Attempted], bool]:
    """And whether the arm was simulated. A real arm's attempts are never pooled with a simulated one's."""
    deployments, own = [], sha256(policy.path)
    for path in files:
        deployment = read_outcomes(path, policy.task.grasps)
        if deployment.policy_sha256 not in (None, own):
            say(f"{path} is of another policy, and is left out.")
        elif deployment.attempts:
            deployments.append(deployment)
    simulated = all(it.simulated for it in deployments)
    return [one for it in deployments if it.simulated == simulated for one in it.attempts], simulated


def _measures(path: np.ndarray, hz: float) -> dict[str, float]:
    away = np.flatnonzero(np.linalg.norm(path - path[-1], axis=1) > _SETTLED)
    return {
        "seconds_to_settle": (away[-1] + 1) / hz if len(away) else 0.0,
        "path_length_m": float(np.linalg.norm(np.diff(path, axis=0), axis=1).sum()),
    }


def _figure(pairs: Sequence[tuple[np.ndarray, np.ndarray]], hz: float) -> Figure:
    figure = Figure(figsize=(min(11, 3.6 * len(pairs)), 2.6), layout="constrained")
    panels = figure.subplots(1, len(pairs), sharey=True, squeeze=False)[0]
    for axes, pair in zip(panels, pairs, strict=True):
        for path, style in zip(pair, ("--", "-"), strict=True):
            for values, name, colour in zip(path.T, "xyz", ("tab:red", "tab:green", "tab:blue"), strict=True):
                axes.plot(np.arange(len(path)) / hz, values, style, color=colour, label=name * (style == "-"))
    panels[0].set_ylabel("the tool's place, m")
    panels[0].legend(frameon=False)
    figure.supxlabel("seconds; the twin is dashed", fontsize="medium")
    return figure


def compare_with_paired_rollouts(path: Path, files: Sequence[Path], seed: int, picture: Path) -> dict[str, Any] | None:
    """`files` are outcomes.json's. None if the arm moved in none of them."""
    policy = StoredPolicy(path)
    (attempts, simulated), hz = _attempts(files, policy), policy.task.control_hz
    if not attempts:
        return None
    judged = [it.succeeded for it in attempts if it.succeeded is not None]
    result: dict[str, Any] = {"simulated": simulated, "attempts": len(attempts), "judged": len(judged)}
    result |= success_rate(judged) if judged else {}
    seen = [(it.base_from_part, it.tool_path) for it in attempts if it.base_from_part is not None][-_MAX_TWINS:]
    twins = tool_paths(policy, [pose for pose, _ in seen], seed)
    # An attempt that was given more time than the task's is compared over the task's.
    pairs = [(twin, own[: policy.task.steps]) for twin, (_, own) in zip(twins, seen, strict=True)]
    if not (pairs := [pair for pair in pairs if min(map(len, pair)) > 1]):
        return result
    write_figure(picture, _figure(pairs[-_DRAWN:], hz))
    sim, real = ([_measures(it, hz) for it in side] for side in zip(*pairs, strict=True))
    paired = {}
    for name in sim[0]:
        ours, theirs = (np.array([it[name] for it in side]) for side in (sim, real))
        medians = {"sim": float(np.median(ours)), "real": float(np.median(theirs))}
        paired[name] = medians | {"wilcoxon_p": signed_rank_p(ours, theirs)}
    ndtw = float(np.mean([normalised_dtw(*pair, _TOLERANCE) for pair in pairs]))
    return result | {"twins": len(pairs), "ndtw": ndtw, "paired": paired}
