"""Where in a frame the part might be, from the cells' votes."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.views import SIZE_MULTIPLE, View, whole_view
from perception.runtime.pose.maps import STRIDE, InputSpec, Maps

SMALLEST_SHARE = 1 / 18
"""The smallest diameter searched for, over the frame's longer side."""
_LEVEL_RATIO = 0.55
_VOTES_PER_VIEW = 200
_VOTES_IN_A_CROWD = 700
_MASK_FLOOR = 0.1
_MIN_IN_A_CROWD = 0.015  # Of a cluster's weight: less is a stray vote, and not worth a look.
_SEGMENTING_SPAN = 0.55
_OWN_REACH = 0.2  # Diameters.


def search_views(camera: Camera, input_spec: InputSpec) -> list[View]:
    """The whole frame at falling sizes, so that the part has a size that the network knows in one of them."""
    side = min(input_spec.smallest / SMALLEST_SHARE, max(camera.width, camera.height))  # Enlarging shows nothing new.
    views: list[View] = []
    while not views or side > 0.9 * input_spec.size:
        views.append(whole_view(camera, side / max(camera.width, camera.height)))
        side *= _LEVEL_RATIO
    return views


def half_of(view: View, which: int, input_spec: InputSpec) -> View:
    """The left (0) or the right (1). They overlap by a part that is too small for the next search view."""
    lens = view.lens
    width = min(lens.width, ceil((lens.width + input_spec.smallest / _LEVEL_RATIO) / 2 / SIZE_MULTIPLE) * SIZE_MULTIPLE)
    return replace(view, lens=lens.window(which * (lens.width - width), 0, width, lens.height))


def _votes(view: View, maps: Maps, diameter: float, crowded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Centres (N, 3) in the camera frame, and weights (N,) that sum to about the visible share of the part's box."""
    cells = np.argsort(-maps.mask, axis=None)[:_VOTES_PER_VIEW]
    cells = cells[maps.mask.ravel()[cells] > _MASK_FLOOR]
    thinning = 1
    if crowded:  # The surest cells would all be on a few of the parts.
        cells = np.flatnonzero(maps.mask > 0.5)
        thinning = 1 + len(cells) // _VOTES_IN_A_CROWD
        cells = cells[::thinning]
    sizes = maps.size.ravel()[cells].astype(float)
    centres = view.rays(maps.centre.reshape(-1, 2)[cells]) * (view.lens.fx * diameter / sizes)[:, None]
    return centres, thinning * np.square(maps.mask.ravel()[cells] * STRIDE / sizes)


def likely_centres(
    views: Sequence[View], maps: Sequence[Maps], diameter: float, most: int, crowded: bool = False
) -> list[np.ndarray]:
    """Up to `most` clusters of votes, the strongest first, each as a centre (3,) in the camera frame."""
    votes = [_votes(view, view_maps, diameter, crowded) for view, view_maps in zip(views, maps, strict=True)]
    centres, weights = (np.concatenate(parts) for parts in zip(*votes, strict=True))
    distances = np.linalg.norm(centres, axis=1)
    directions = centres / distances[:, None]
    sideways = np.square(distances[:, None] / diameter) * (2 - 2 * directions @ directions.T)
    lengthways = np.square(np.log(distances[:, None] / distances))
    closeness = np.exp(-sideways / (2 * 0.15**2) - lengthways / (2 * 0.25**2))
    found: list[np.ndarray] = []
    while len(found) < most and weights.any():
        peak = np.argmax((closeness @ weights) * (weights > 0))
        if crowded and closeness[peak] @ weights < _MIN_IN_A_CROWD:
            break
        found.append(np.average(centres, axis=0, weights=closeness[peak] * weights))
        weights = weights * (closeness[peak] < (0.3 if crowded else 0.05))  # In a pile, neighbours are close.
    return found


def best_scale(maps: Sequence[Maps], input_spec: InputSpec) -> int:
    """Which of the search views shows the parts nearest the middle of the sizes that were trained."""
    sizes = [np.average(it.size, weights=(it.mask > 0.5) + 1e-6) for it in maps]
    return int(np.abs(np.log(np.array(sizes) / (_SEGMENTING_SPAN * input_spec.size))).argmin())


def middle_part_only(view: View, maps: Maps) -> Maps:
    """With the mask cut to the cells that vote for the middle of a close view."""
    astray = np.linalg.norm(maps.centre - (view.lens.cx, view.lens.cy), axis=-1) / (_OWN_REACH * maps.size)
    return replace(maps, mask=maps.mask * np.exp(-0.5 * astray**4))
