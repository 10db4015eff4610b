"""Success rates, with their confidence intervals."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest

from perception.evaluate.results import EpisodeScores, PolicyScores, SuccessRate
from perception.evaluate.stored_policy import StoredPolicy
from perception.robot.envs.episodes import Outcome
from perception.robot.sim.dynamics import NOMINAL


def success_rate(succeeded: Sequence[bool]) -> SuccessRate:
    """The percentage of successes, with Wilson's 95% interval."""
    test = binomtest(sum(succeeded), len(succeeded))
    interval = test.proportion_ci(method="wilson")
    return {
        "success_percent": float(100 * test.statistic),
        "interval_95": [float(100 * interval.low), float(100 * interval.high)],
    }


def score_outcomes(outcomes: Sequence[Outcome]) -> EpisodeScores:
    """The success rate of some episodes, and their median final distance from the goal."""
    return {
        **success_rate([outcome.succeeded for outcome in outcomes]),
        "median_distance_m": float(np.median([outcome.miss for outcome in outcomes])),
    }


def policy_scores(
    policy: StoredPolicy, outcomes: Sequence[Outcome], control_outcomes: Sequence[Outcome]
) -> PolicyScores:
    """Of episodes on the held-out simulated camera, and of their control on other episodes' frames."""
    task = policy.task
    return {
        "task": task.name,
        "aim": task.success_criterion,
        "camera": "simulated stand-in",
        "randomized": policy.ranges != NOMINAL,
        "episodes": len(outcomes),
        "tolerance_m": getattr(task, "tolerance", None),
        "camera_hz": task.camera_hz,
        **score_outcomes(outcomes),
        "with_other_episodes_frames": score_outcomes(control_outcomes),
    }
