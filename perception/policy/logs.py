"""What each iteration of a policy's training reports, and how that is written to TensorBoard.

Losses and statistics come from rsl_rl's algorithms, and get the tags that its `Logger` gives them. That class itself
is not used: it cannot be imported on a machine without git, it stores git diffs beside the logs, and it prints a table
at every iteration.
"""

from typing import NamedTuple

from torch.utils.tensorboard import SummaryWriter

from perception.policy.videos import RecordedEpisode

POLICY_STAGE = "policy"
"""The name of the last stage on state, which is the policy's own PPO."""


class UpdateMetrics(NamedTuple):
    """What the `update` of an rsl_rl algorithm returns."""

    losses: dict[str, float]
    """Mean losses by name, such as `surrogate`."""
    statistics: dict[str, float]
    """By tag: `Optimizer/learning_rate`, the action noise as `Model/mean_policy_std`, and for PPO `Model/kl`."""


class IterationLog(NamedTuple):
    stage: str
    iteration: int
    """Within the stage, from 1."""
    success_percent: float
    """Of the iteration's episodes in all processes, with exploration noise."""
    final_distance: float
    """Mean metres by which those episodes ended short of their goal."""
    update: UpdateMetrics
    rewards: dict[str, float]
    """Each weighted reward term's mean per step, in this process."""
    episode: RecordedEpisode | None
    """An episode of which a video is due."""


def write_scalars(writer: SummaryWriter, log: IterationLog) -> None:
    """The tags of every stage but the policy's own start with the stage's name."""
    scalars = {"success_percent": log.success_percent, "final_distance_m": log.final_distance}
    scalars |= {f"Loss/{name}": loss for name, loss in log.update.losses.items()}
    scalars |= {f"Reward/{name}": reward for name, reward in log.rewards.items()}
    scalars["Reward/total"] = sum(log.rewards.values())
    scalars |= log.update.statistics
    prefix = "" if log.stage == POLICY_STAGE else f"{log.stage}/"
    for tag, value in scalars.items():
        writer.add_scalar(prefix + tag, value, log.iteration)
