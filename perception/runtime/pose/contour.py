"""Refines a pose against the image itself, whose edges are far sharper than the network's cells."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.outline import RecentOutlines, across, silhouette
from perception.geometry.part import Part
from perception.geometry.pnp import Residuals, gauss_newton_step, reprojection_residuals
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.views import View, cut_view
from perception.runtime.pose.maps import warp_map

_SIDE, _ZOOM = 224, 0.82
_REACH, _WINDOW = 14, 4  # Pixels: how far an edge is looked for, and how far its two sides are compared.
_BINS = 8
_COLOUR, _GRADIENT = 3.0, 2.0
_SPREADS = (5.0, 3.0, 2.0, 1.5)  # Pixels, narrowing as the pose settles.
_STRAY = 0.1  # Chance that an edge is not the part's.
_OUTLINE_WEIGHT = 500.0  # Of the whole outline, against 1 for a certain match.


@dataclass(frozen=True)
class Correspondences:
    """What the network says, gathered in one view."""

    view: View
    mask: np.ndarray
    """(h, w) its cells' chance of showing the part."""
    points: np.ndarray
    """(N, 3) in the mesh's frame."""
    pixels: np.ndarray
    """(N, 2)"""
    weights: np.ndarray
    """(N,), at most 1 for each cell of the view."""
    tolerance: float
    """Pixels."""


def colour_chances(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(H, W) float32 chance that a pixel is the part's by its colour alone, learnt from this image's rough `mask`."""
    bins = np.ravel_multi_index(tuple(np.moveaxis(image // (256 // _BINS), 2, 0)), (_BINS,) * 3)
    near = cv2.dilate((mask > 0.5).astype(np.uint8), np.ones((2 * _REACH + 1,) * 2, np.uint8)) > 0
    inside, outside = (
        np.bincount(bins[side], minlength=_BINS**3) / max(side.sum(), 1) + 1e-4
        for side in (mask > 0.7, near & (mask < 0.3))
    )
    return (inside / (inside + outside)).clip(0.1, 0.9).astype(np.float32)[bins]


def edge_chances(image: np.ndarray, colours: np.ndarray, pixels: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """(N, 2 * _REACH + 1) chances of where along each normal the part ends."""
    offsets = np.arange(-_REACH - _WINDOW, _REACH + _WINDOW) + 0.5
    inside = across(colours, pixels, normals, offsets)
    windows = np.lib.stride_tricks.sliding_window_view(np.stack([np.log(inside), np.log1p(-inside)]), _WINDOW, axis=2)
    before, after = windows.mean(axis=3)
    steps = np.linalg.norm(np.diff(across(image, pixels, normals, offsets[_WINDOW - 1 : 1 - _WINDOW]), axis=1), axis=2)
    evidence = _COLOUR * (before[:, :-_WINDOW] + after[:, _WINDOW:]) + _GRADIENT * np.log1p(steps)
    chances = np.exp(evidence - evidence.max(axis=1, keepdims=True))
    return chances / chances.sum(axis=1, keepdims=True)


def edge_pulls(chances: np.ndarray, places: np.ndarray, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """(N,) each: pixels to the edge near each of `places` along its normal, and the chance that there is one."""
    gaps = np.arange(-_REACH, _REACH + 1.0) - places[:, None]
    near = chances * np.exp(-0.5 * np.square(gaps / spread))
    found = near.sum(axis=1) + 1e-9
    return (near * gaps).sum(axis=1) / found, found / (found + _STRAY)


def fit_contour(
    frame: np.ndarray,
    camera: Camera,
    part: Part,
    camera_from_part: np.ndarray,
    matches: Correspondences,
    recent: RecentOutlines | None,
) -> np.ndarray:
    """The pose that best meets both the image's edges and the network's matches.

    With `recent`, the fit is a short one, for a frame among many.
    """
    rough = matches.view.lens
    scale = _ZOOM * _SIDE / rough.width
    view = replace(matches.view, lens=Camera.centred(_SIDE, _SIDE, rough.fx * scale))
    lens, image = view.lens, cut_view(frame, camera, view, 1 if recent and view.lens.fx > camera.fx else 2)
    mask = warp_map(matches.mask, matches.view, view)
    colours, matched = colour_chances(image, mask), lens.project(rough.rays(matches.pixels))
    pose = invert(rigid(view.camera_from_view)) @ camera_from_part
    for spreads in [_SPREADS] if recent else [np.repeat(_SPREADS, 2).tolist()] * 2:
        outline, normals = (recent or silhouette)(part, pose, lens)
        if not len(outline):
            return camera_from_part
        starts = lens.project(transform(pose, outline))
        chances = edge_chances(image.astype(np.float32), colours, starts, normals)
        # Where the network sees no part just inside the outline, the edges there are an occluder's.
        seen = across(mask, starts, normals, np.array([-3.0, -6.0])).max(axis=1)
        for spread in spreads:
            moved, points = transform(pose, outline), transform(pose, matches.points)
            if min(moved[:, 2].min(), points[:, 2].min()) <= 0:
                return camera_from_part
            gaps, trust = edge_pulls(chances, ((lens.project(moved) - starts) * normals).sum(axis=1), spread)
            edges = Residuals(moved, normals, gaps, _OUTLINE_WEIGHT / len(outline) * seen * trust)
            pose = (
                gauss_newton_step(
                    lens,
                    edges,
                    reprojection_residuals(points, matched, matches.weights, lens, matches.tolerance * scale),
                )
                @ pose
            )
    return rigid(view.camera_from_view) @ pose
