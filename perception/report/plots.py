"""The report's plots of features and of training."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perception.metrics.transfer import project_to_2d
from perception.report.schema import PolicyTraining, RunMetrics

_LOSS_TAG_PREFIX = "loss/"
_EVENTS_TO_KEEP = {"scalars": 0, "images": 1}  # To TensorBoard, 0 means all.


def feature_map(stages: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """A two-dimensional projection of the encoder's features, with one panel for each stage.

    `stages` has the features of the renders (n, D) and of the photos (m, D), "before" adaptation and "after" it.
    """
    figure = Figure(figsize=(5.5 * len(stages), 4), layout="constrained")
    panels = figure.subplots(1, len(stages), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (stage, (render_features, photo_features)) in zip(panels, stages.items(), strict=True):
        renders, photos = project_to_2d(render_features, photo_features)
        axes.scatter(renders[:, 0], renders[:, 1], s=12, c="tab:blue", alpha=0.5, linewidths=0, label="renders")
        axes.scatter(photos[:, 0], photos[:, 1], s=22, c="tab:orange", marker="x", label="photos")
        axes.set_xlabel("from the renders' mean towards the photos' mean")
        if len(stages) > 1:
            axes.set_title(f"{stage.capitalize()} adaptation")
    panels[0].set_ylabel("first principal component of the rest")
    panels[0].legend(frameon=False)
    return figure


def training_curves(run: Path, metrics: RunMetrics) -> Figure:
    """The encoder's losses, from the run's TensorBoard logs, and the policy's success if there is a policy."""
    policy_training = metrics.get("policy_training")
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, 2 if policy_training else 1, squeeze=False)[0]
    _plot_losses(panels[0], _read_losses(run / "encoder"))
    if policy_training:
        _plot_policy_success(panels[1], policy_training)
    for axes in panels:
        if axes.lines:
            axes.legend(frameon=False)
    return figure


def _read_losses(folder: Path) -> dict[str, dict[int, float]]:
    """Each loss term by step. A resumed training has several logs, and the latest value of a step is kept."""
    losses: dict[str, dict[int, float]] = {}
    logs = sorted(folder.rglob("events.out.tfevents.*"), key=lambda path: path.stat().st_mtime)
    for log in logs:
        events = EventAccumulator(str(log), _EVENTS_TO_KEEP).Reload()
        for tag in events.Tags()["scalars"]:
            if not tag.startswith(_LOSS_TAG_PREFIX) or tag == "loss/total":
                continue
            curve = losses.setdefault(tag.removeprefix(_LOSS_TAG_PREFIX), {})
            for event in events.Scalars(tag):
                curve[event.step] = event.value
    return losses


def _plot_losses(axes: Axes, losses: Mapping[str, Mapping[int, float]]) -> None:
    for name, curve in losses.items():
        steps = sorted(curve)
        axes.plot(steps, [curve[step] for step in steps], label=name, linewidth=0.8)
    axes.set(title="Encoder losses", xlabel="step", ylim=(0, None))


def _plot_policy_success(axes: Axes, training: PolicyTraining) -> None:
    """The phases of training follow each other along one axis of iterations."""
    success_by_phase = training["earlier_success"] | {"PPO": training["success_percent"]}
    first_iteration = 1
    for phase, success in success_by_phase.items():
        if success:
            iterations = range(first_iteration, first_iteration + len(success))
            axes.plot(iterations, success, label=phase.replace("_", " "), linewidth=0.8)
        first_iteration += len(success)
    axes.set(title="Policy success during training, %", xlabel="iteration", ylim=(0, 101))
