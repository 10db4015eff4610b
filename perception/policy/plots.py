"""Pictures of a policy's training."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from perception.robot.sim.dynamics import PARAMETERS

_COLUMNS = 6


def panels(count: int) -> tuple[Figure, list]:
    rows = -(-count // _COLUMNS)
    figure = Figure(figsize=(2.3 * _COLUMNS, 1.8 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, _COLUMNS, number + 1) for number in range(count)]


def bounds_figure(bounds: np.ndarray, success: Sequence[float], names: Sequence[str]) -> Figure:
    """`bounds` is (iterations, P, 2)."""
    figure, (first, *others) = panels(1 + len(names))
    first.plot(success, linewidth=0.6)
    first.set(title="success while exploring, %", ylim=(0, 101))
    for axes, name in zip(others, names, strict=True):
        axes.fill_between(range(len(bounds)), *bounds[:, list(PARAMETERS).index(name)].T, alpha=0.5, step="post")
        for limit in PARAMETERS[name].widest:
            axes.axhline(limit, color="grey", linestyle=":", linewidth=0.8)
        axes.set(title=name)
    figure.supxlabel("iteration; the dotted lines are as far as a range may widen")
    return figure
