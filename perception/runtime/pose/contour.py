"""Region-based contour fitting: refines a pose against the image, whose edges are far sharper than the feature maps.

Colour histograms of the foreground and the background are learnt from the frame itself. On a search line along each
normal of the rendered contour, they and the image gradient give a distribution of where the true contour is.
Gauss-Newton steps move the rendered contour there, while the network's correspondences constrain what a silhouette
cannot.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.outline import ContourCache, sample_along_normals, silhouette
from perception.geometry.part import Part
from perception.geometry.pnp import Linearized, Residuals, gauss_newton_step, linearize, reprojection_residuals
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.views import cut_view
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.maps import warp_map

# The fit has a crop of its own. All lengths below are in its pixels.
_CROP_SIZE = 224
_CROP_ZOOM = 0.82  # Against the network's crop. It leaves room for the search lines.

_BINS_PER_CHANNEL = 8
_MIN_FOREGROUND_MASK = 0.7  # The mask's probability above which a pixel enters the foreground's histogram.
_MAX_BACKGROUND_MASK = 0.3
_HISTOGRAM_FLOOR = 1e-4
_COLOUR_PROBABILITY_RANGE = (0.1, 0.9)  # No single pixel's colour is decisive.

_SEARCH_RADIUS = 14  # How far along a normal the edge is searched for, each way.
_REGION_LENGTH = 4  # How many pixels on each side of a possible edge are compared with the histograms.
_COLOUR_WEIGHT = 3.0  # In the log-likelihood of an edge. A third of it loses many poses of metal parts.
_GRADIENT_WEIGHT = 2.0
_OUTLIER_PROBABILITY = 0.1  # That an edge is not the part's.
_VISIBILITY_OFFSETS = np.array([-3.0, -6.0])  # Along the outward normal, so just inside the contour.
_CONTOUR_WEIGHT = 500.0  # Of the whole contour, against 1 for a certain correspondence.

# The contour is rendered once for each inner tuple, and one step is taken for each sigma in it. A sigma is the width of
# the window in which an edge is accepted, and narrows as the pose converges.
_FULL_SCHEDULE = ((5.0, 5.0, 3.0, 3.0, 2.0, 2.0, 1.5, 1.5),) * 2
_TRACKING_SCHEDULE = ((5.0, 3.0, 2.0, 1.5),)


class _SearchLines(NamedTuple):
    points: np.ndarray
    """(N, 3) the contour, in the mesh's frame."""
    centres: np.ndarray
    """(N, 2) where it was in the crop when it was rendered."""
    normals: np.ndarray
    """(N, 2)"""
    edge_distributions: np.ndarray
    """From `estimate_edges`."""
    weights: np.ndarray
    """(N,)"""


def _colour_histogram(colour_bins: np.ndarray, region: np.ndarray) -> np.ndarray:
    counts = np.bincount(colour_bins[region], minlength=_BINS_PER_CHANNEL**3)
    return counts / max(region.sum(), 1) + _HISTOGRAM_FLOOR


def estimate_foreground(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns each pixel's foreground probability (H, W) float32, judged by its colour alone.

    The histograms come from this image, (H, W, 3) uint8: the foreground's from inside the rough `mask` (H, W) of
    probabilities, and the background's from a band around it.
    """
    red, green, blue = np.moveaxis(image // (256 // _BINS_PER_CHANNEL), 2, 0)
    colour_bins = np.ravel_multi_index((red, green, blue), (_BINS_PER_CHANNEL,) * 3)
    kernel_side = 2 * _SEARCH_RADIUS + 1
    near_part = cv2.dilate((mask > 0.5).astype(np.uint8), np.ones((kernel_side, kernel_side), np.uint8)) > 0
    foreground = _colour_histogram(colour_bins, mask > _MIN_FOREGROUND_MASK)
    background = _colour_histogram(colour_bins, near_part & (mask < _MAX_BACKGROUND_MASK))
    posterior = (foreground / (foreground + background)).clip(*_COLOUR_PROBABILITY_RANGE)
    return posterior.astype(np.float32)[colour_bins]


def estimate_edges(
    image: np.ndarray, foreground_probability: np.ndarray, pixels: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Returns a distribution (N, 2 * _SEARCH_RADIUS + 1) of where the part ends on each search line.

    Args:
        image: (H, W, 3) float32.
        foreground_probability: (H, W), from `estimate_foreground`.
        pixels: (N, 2) the middle of each line.
        normals: (N, 2) its outward direction.
    """
    # The samples lie at half-integer offsets, and the possible edges between them.
    offsets = np.arange(-_SEARCH_RADIUS - _REGION_LENGTH, _SEARCH_RADIUS + _REGION_LENGTH) + 0.5

    # An edge should have foreground colours just before it, and background colours just after it.
    probabilities = sample_along_normals(foreground_probability, pixels, normals, offsets)
    log_probabilities = np.stack([np.log(probabilities), np.log1p(-probabilities)])
    windows = np.lib.stride_tricks.sliding_window_view(log_probabilities, _REGION_LENGTH, axis=2)
    log_foreground, log_background = windows.mean(axis=3)
    region_term = log_foreground[:, :-_REGION_LENGTH] + log_background[:, _REGION_LENGTH:]

    # It should also have a strong gradient.
    inner_offsets = offsets[_REGION_LENGTH - 1 : 1 - _REGION_LENGTH]
    colours = sample_along_normals(image, pixels, normals, inner_offsets)
    gradient_term = np.log1p(np.linalg.norm(np.diff(colours, axis=1), axis=2))

    log_likelihoods = _COLOUR_WEIGHT * region_term + _GRADIENT_WEIGHT * gradient_term
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    return likelihoods / likelihoods.sum(axis=1, keepdims=True)


def edge_residuals(edge_distributions: np.ndarray, offsets: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each contour point's residual (N,) in pixels along its normal, and the probability (N,) of an inlier.

    The residual is the expected distance to the edge, within a Gaussian window of `sigma` pixels around the point.
    `edge_distributions` come from `estimate_edges`, and `offsets` (N,) say where the points are on their search lines.
    """
    distances = np.arange(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1.0) - offsets[:, None]
    windowed = edge_distributions * np.exp(-0.5 * np.square(distances / sigma))
    mass = windowed.sum(axis=1) + 1e-9
    residuals = (windowed * distances).sum(axis=1) / mass
    return residuals, mass / (mass + _OUTLIER_PROBABILITY)


class ContourFit:
    """The residuals of a pose in one frame: against the image's edges, and against the network's correspondences.

    A tracker passes its `contour_cache`, and gets a shorter fit.
    """

    def __init__(
        self, frame: np.ndarray, part: Part, estimate: Estimate, contour_cache: ContourCache | None = None
    ) -> None:
        self._part = part
        self._correspondences = estimate.correspondences
        self._render_contour = contour_cache or silhouette
        self.schedule = _TRACKING_SCHEDULE if contour_cache else _FULL_SCHEDULE

        network_view = estimate.view
        scale = _CROP_ZOOM * _CROP_SIZE / network_view.intrinsics.width
        self._intrinsics = Camera.centred(_CROP_SIZE, _CROP_SIZE, network_view.intrinsics.fx * scale)
        view = replace(network_view, intrinsics=self._intrinsics)
        self.view_from_camera = invert(rigid(view.camera_from_view))

        # A crop that enlarges the frame cannot alias, so a tracker saves the time of supersampling it.
        supersampling = 1 if contour_cache and self._intrinsics.fx > estimate.camera.fx else 2
        crop = cut_view(frame, estimate.camera, view, supersampling)
        self._crop = crop.astype(np.float32)
        self._mask = warp_map(self._correspondences.mask, network_view, view)
        self._foreground_probability = estimate_foreground(crop, self._mask)
        self._matched_pixels = self._intrinsics.project(network_view.intrinsics.rays(self._correspondences.pixels))
        self._inlier_threshold = self._correspondences.inlier_threshold * scale

    def search_lines(self, view_from_part: np.ndarray) -> _SearchLines | None:
        """Renders the contour, and looks for edges along its normals. Returns None if it has left the crop."""
        contour, normals = self._render_contour(self._part, view_from_part, self._intrinsics)
        if not len(contour):
            return None
        centres = self._intrinsics.project(transform(view_from_part, contour))
        edge_distributions = estimate_edges(self._crop, self._foreground_probability, centres, normals)
        # Where the network sees no part just inside the contour, the edges belong to an occluder.
        visibility = sample_along_normals(self._mask, centres, normals, _VISIBILITY_OFFSETS).max(axis=1)
        return _SearchLines(contour, centres, normals, edge_distributions, _CONTOUR_WEIGHT / len(contour) * visibility)

    def residuals(self, view_from_part: np.ndarray, lines: _SearchLines, sigma: float) -> Linearized | None:
        """They are in the view's frame. Returns None if the part has come to lie behind the camera."""
        contour_points = transform(view_from_part, lines.points)
        matched_points = transform(view_from_part, self._correspondences.points)
        if min(contour_points[:, 2].min(), matched_points[:, 2].min()) <= 0:
            return None
        offsets = ((self._intrinsics.project(contour_points) - lines.centres) * lines.normals).sum(axis=1)
        distances, inlier_probability = edge_residuals(lines.edge_distributions, offsets, sigma)
        contour_residuals = Residuals(contour_points, lines.normals, distances, lines.weights * inlier_probability)
        point_residuals = reprojection_residuals(
            matched_points,
            self._matched_pixels,
            self._correspondences.weights,
            self._intrinsics,
            self._inlier_threshold,
        )
        return linearize(self._intrinsics, contour_residuals, point_residuals)


def fit_contours(
    fits: Sequence[ContourFit], camera_from_worlds: Sequence[np.ndarray], initial_pose: np.ndarray
) -> np.ndarray:
    """Returns the `world_from_part` (4, 4) near `initial_pose` that best fits the frames of one or more cameras.

    If the part leaves a crop or comes to lie behind a camera, the pose is returned unchanged.
    """
    view_from_worlds = [fit.view_from_camera @ pose for fit, pose in zip(fits, camera_from_worlds, strict=True)]
    pose = initial_pose
    for sigmas in fits[0].schedule:
        lines_by_view = [
            fit.search_lines(view_from_world @ pose)
            for fit, view_from_world in zip(fits, view_from_worlds, strict=True)
        ]
        for sigma in sigmas:
            groups = []
            for fit, view_from_world, lines in zip(fits, view_from_worlds, lines_by_view, strict=True):
                residuals = None if lines is None else fit.residuals(view_from_world @ pose, lines, sigma)
                if residuals is None:
                    return initial_pose
                groups.append(residuals.transformed(invert(view_from_world)))
            pose = gauss_newton_step(*groups) @ pose
    return pose
