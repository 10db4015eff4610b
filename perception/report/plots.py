"""The report's figures."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perception.metrics.transfer import flattened


def feature_map(stages: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """From the features of the renders and of the photos, `before` adaptation and `after` it."""
    figure = Figure(figsize=(5.5 * len(stages), 4), layout="constrained")
    panels = figure.subplots(1, len(stages), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (stage, sides) in zip(panels, stages.items(), strict=True):
        renders, photos = flattened(*sides)
        axes.scatter(*renders.T, 12, "tab:blue", alpha=0.5, linewidths=0, label="renders")
        axes.scatter(*photos.T, 22, "tab:orange", marker="x", label="photos")
        axes.set(title=f"{stage.capitalize()} adaptation" * (len(stages) > 1), xlabel="towards the photos' mean")
    panels[0].set_ylabel("the widest spread across that")
    panels[0].legend(frameon=False)
    return figure


def _losses(folder: Path) -> dict[str, dict[int, float]]:
    """Each loss by step, across the logs of every resumption."""
    curves: dict[str, dict[int, float]] = {}
    for log in sorted(folder.rglob("events.out.tfevents.*"), key=lambda path: path.stat().st_mtime):
        events = EventAccumulator(str(log), {"scalars": 0, "images": 1}).Reload()
        for tag in events.Tags()["scalars"]:
            if tag.startswith("loss/") and tag != "loss/total":
                curves.setdefault(tag[5:], {}).update({event.step: event.value for event in events.Scalars(tag)})
    return curves


def training_curves(run: Path, metrics: Mapping[str, Any]) -> Figure:
    policy = metrics.get("policy_training")
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    losses, *others = figure.subplots(1, 2 if policy else 1, squeeze=False)[0]
    for name, curve in _losses(run / "encoder").items():
        losses.plot(*zip(*sorted(curve.items()), strict=True), label=name, linewidth=0.8)
    losses.set(title="Encoder losses", xlabel="step", ylim=(0, None))
    if policy:
        start = 1
        for name, success in (policy.get("earlier_success", {}) | {"PPO": policy["success_percent"]}).items():
            if success:
                others[0].plot(range(start, start + len(success)), success, label=name.replace("_", " "), linewidth=0.8)
            start += len(success)
        others[0].set(title="Policy success while exploring, %", xlabel="iteration", ylim=(0, 101))
    for axes in (it for it in figure.axes if it.lines):
        axes.legend(frameon=False)
    return figure
