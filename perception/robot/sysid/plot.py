"""The plot of a fit: commands, logged positions and the model's positions, with a row a joint and a column a log."""

import numpy as np
from matplotlib.figure import Figure

from perception.robot.sysid.plant import Recording

_MAX_TRAINING_COLUMNS = 5
_MAX_HELD_OUT_COLUMNS = 2


def plot_replays(
    training: Recording, training_positions: np.ndarray, held_out: Recording, held_out_positions: np.ndarray
) -> Figure:
    """Plots the first fitted logs and then held-out ones. The positions (L, T, J) are the model's replay of each."""
    joints = training.plant.joints
    training_names = training.names[:_MAX_TRAINING_COLUMNS]
    held_out_names = held_out.names[:_MAX_HELD_OUT_COLUMNS]
    num_training_logs = len(training_names)
    num_logs = num_training_logs + len(held_out_names)
    inches = (3.6 * num_logs, 0.6 + max(3, 1.7 * len(joints)))
    figure = Figure(figsize=inches, layout="constrained")
    grid = figure.subplots(len(joints), num_logs, sharex="col", squeeze=False)

    for index, name in enumerate(training_names):
        _plot_log(grid[:, index], training, index, training_positions, name)
    for index, name in enumerate(held_out_names):
        _plot_log(grid[:, num_training_logs + index], held_out, index, held_out_positions, f"{name}, held out")
    for axes, joint in zip(grid[:, 0], joints, strict=True):
        axes.set_ylabel(joint, parse_math=False)
    grid[0, 0].legend(frameon=False)
    return figure


def _plot_log(column: np.ndarray, recording: Recording, log_index: int, positions: np.ndarray, title: str) -> None:
    """Draws one log into a column (J,) of the figure's axes."""
    scored = recording.scored[log_index]
    time = recording.time[scored]
    for joint, axes in enumerate(column):
        axes.plot(time, recording.command[log_index, scored, joint], "0.7", label="command", linewidth=1)
        axes.plot(time, recording.position[log_index, scored, joint], "k", label="logged", linewidth=1)
        axes.plot(time, positions[log_index, scored, joint], "C1", label="model", linewidth=1)
    column[0].set_title(title, parse_math=False)
    column[-1].set_xlabel("seconds")
