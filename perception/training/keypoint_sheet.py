"""A figure of images with the encoder's keypoints, for the training log."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

_COLUMNS = 4
_INCHES_PER_IMAGE = 2.4


def keypoint_sheet(
    images: np.ndarray, keypoints: np.ndarray, names: Sequence[str], truth: np.ndarray | None = None
) -> Figure:
    """Draws estimates as crosses and labels as rings, with a legend.

    Args:
        images: (N, H, W, 3) uint8, or floats from 0 to 1.
        keypoints: (N, A, 2) pixels. The first K are those that `names` lists, and the others are learned.
        truth: (N, K, 2) pixels, or NaN.
    """
    height, width = images.shape[1:3]
    rows = -(-len(images) // _COLUMNS)
    figure = Figure(
        (_COLUMNS * _INCHES_PER_IMAGE, rows * _INCHES_PER_IMAGE * height / width + 0.4), layout="constrained"
    )
    all_axes = figure.subplots(rows, _COLUMNS, squeeze=False).ravel()
    for axes in all_axes:
        axes.set_axis_off()
    for index, (axes, image) in enumerate(zip(all_axes, images, strict=False)):
        axes.imshow(image)
        axes.set_autoscale_on(False)
        for number, name in enumerate(names):
            colour = f"C{number + 1}"
            axes.plot(*keypoints[index, number], "+", color=colour, markersize=12, label=f"{name}, estimated")
            if truth is not None:
                axes.plot(*truth[index, number], "o", color=colour, fillstyle="none", label=f"{name}, labelled")
        learned = keypoints[index, len(names) :]
        if len(learned):
            axes.plot(*learned.T, ".", color="C9", label="learned keypoints")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=_COLUMNS, frameon=False)
    return figure
