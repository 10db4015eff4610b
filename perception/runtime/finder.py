"""Where in a frame the part might be, from the cells' votes."""

from collections.abc import Sequence

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.views import View, whole_view
from perception.runtime.maps import STRIDE, Maps, Optics

SMALLEST_SHARE = 1 / 18
"""The smallest diameter searched for, over the frame's longer side."""
_LEVEL_RATIO = 0.55
_VOTES_PER_VIEW = 200
_MASK_FLOOR = 0.1


def search_views(camera: Camera, optics: Optics) -> list[View]:
    """The whole frame at falling sizes, so that the part has a size that the network knows in one of them."""
    side = min(optics.smallest / SMALLEST_SHARE, max(camera.width, camera.height))  # Enlarging shows nothing new.
    views: list[View] = []
    while not views or side > 0.9 * optics.size:
        views.append(whole_view(camera, side / max(camera.width, camera.height)))
        side *= _LEVEL_RATIO
    return views


def _votes(view: View, maps: Maps, diameter: float) -> tuple[np.ndarray, np.ndarray]:
    """Centres (N, 3) in the camera frame, and weights (N,) that sum to about the visible share of the part's box."""
    cells = np.argsort(-maps.mask, axis=None)[:_VOTES_PER_VIEW]
    cells = cells[maps.mask.ravel()[cells] > _MASK_FLOOR]
    sizes = maps.size.ravel()[cells].astype(float)
    centres = view.rays(maps.centre.reshape(-1, 2)[cells]) * (view.lens.fx * diameter / sizes)[:, None]
    return centres, np.square(maps.mask.ravel()[cells] * STRIDE / sizes)


def likely_centres(views: Sequence[View], maps: Sequence[Maps], diameter: float, most: int) -> list[np.ndarray]:
    """Up to `most` clusters of votes, the strongest first, each as a centre (3,) in the camera frame."""
    votes = [_votes(view, view_maps, diameter) for view, view_maps in zip(views, maps, strict=True)]
    centres, weights = (np.concatenate(parts) for parts in zip(*votes, strict=True))
    distances = np.linalg.norm(centres, axis=1)
    directions = centres / distances[:, None]
    sideways = np.square(distances[:, None] / diameter) * (2 - 2 * directions @ directions.T)
    lengthways = np.square(np.log(distances[:, None] / distances))
    closeness = np.exp(-sideways / (2 * 0.15**2) - lengthways / (2 * 0.25**2))
    found: list[np.ndarray] = []
    while len(found) < most and weights.any():
        peak = np.argmax((closeness @ weights) * (weights > 0))
        found.append(np.average(centres, axis=0, weights=closeness[peak] * weights))
        weights = weights * (closeness[peak] < 0.05)
    return found
