"""Plots of a policy's training."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perception.robot.sim.dynamics import PARAMETERS

_COLUMNS = 6
_PANEL_WIDTH = 2.3  # Inches.
_PANEL_HEIGHT = 1.8  # Inches.


def make_panel_grid(count: int) -> tuple[Figure, list[Axes]]:
    """Makes a figure with a grid of `count` small plots."""
    rows = math.ceil(count / _COLUMNS)
    figure = Figure(figsize=(_PANEL_WIDTH * _COLUMNS, _PANEL_HEIGHT * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, _COLUMNS, index + 1) for index in range(count)]


def bounds_figure(bounds_history: np.ndarray, success_percent: Sequence[float], names: Sequence[str]) -> Figure:
    """Plots the success, and how adaptive randomization moved the range of each dynamics parameter in `names`.

    `bounds_history` is (iterations, parameters, 2), in the order of `PARAMETERS`.
    """
    figure, (success_axes, *parameter_axes) = make_panel_grid(1 + len(names))
    success_axes.plot(success_percent, linewidth=0.6)
    success_axes.set(title="success while exploring, %", ylim=(0, 101))

    iterations = range(len(bounds_history))
    for axes, name in zip(parameter_axes, names, strict=True):
        lower, upper = bounds_history[:, list(PARAMETERS).index(name)].T
        axes.fill_between(iterations, lower, upper, alpha=0.5, step="post")
        for limit in PARAMETERS[name].widest:
            axes.axhline(limit, color="grey", linestyle=":", linewidth=0.8)
        axes.set(title=name)
    figure.supxlabel("iteration; the dotted lines are as far as a range may widen")
    return figure
