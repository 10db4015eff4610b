"""Contour fitting: refines a pose against the image, whose edges are far sharper than the feature maps.

On a search line along each normal of the rendered contour, `edges` gives a distribution of where the true contour is.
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
from perception.geometry.poses import invert, transform
from perception.geometry.views import cut_view
from perception.runtime.pose.edges import edge_residuals, estimate_edges, estimate_edges_from_mask, estimate_foreground
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.maps import warp_map

# The fit has a crop of its own. All lengths below are in its pixels.
_CROP_SIZE = 224
_MAX_CROP_SIZE = 384
_CROP_ZOOM = 0.82  # Against the network's crop. It leaves room for the search lines.

_VISIBILITY_OFFSETS = np.array([-3.0, -6.0])  # Along the outward normal, so just inside the contour.
_WEIGHT_WITHOUT_MASKS = 500.0  # Of the whole contour, against 1 for a certain correspondence.


class _Step(NamedTuple):
    sigma: float
    """The width of the window in which an edge is accepted. It narrows as the pose converges."""
    weight: float
    """With instance masks, the whole contour's weight at a sigma of 1, in a crop that is not enlarged."""


def _steps(sigmas: Sequence[float], weight: float) -> list[_Step]:
    return [_Step(sigma, weight) for sigma in sigmas]


_SIGMAS = (5.0, 5.0, 3.0, 3.0, 2.0, 2.0, 1.5, 1.5)
_FIRST_WEIGHT = 2000.0  # At first the correspondences hold the pose, or it could settle on the wrong edges.
_FINAL_WEIGHT = 6000.0
# The contour is rendered once for each inner list.
_FULL_SCHEDULE = [_steps(_SIGMAS, _FIRST_WEIGHT), _steps(_SIGMAS, _FINAL_WEIGHT)]
_TRACKING_SCHEDULE = [_steps([5.0], _FIRST_WEIGHT) + _steps([3.0, 2.0, 1.5], _FINAL_WEIGHT)]


class _SearchLines(NamedTuple):
    points: np.ndarray
    """(N, 3) the contour, in the mesh's frame."""
    centres: np.ndarray
    """(N, 2) where it was in the crop when it was rendered."""
    normals: np.ndarray
    """(N, 2)"""
    edge_distributions: np.ndarray
    """From `estimate_edges`."""
    visibility: np.ndarray
    """(N,) from 0 to 1."""


def _crop_size(estimate: Estimate) -> int:
    """With instance masks, a part that is large in the frame is fitted at the frame's own resolution."""
    if estimate.correspondences.amodal_mask is None:
        return _CROP_SIZE
    crop = estimate.view.intrinsics
    frame_pixels = crop.width * estimate.camera.fx / crop.fx / _CROP_ZOOM
    return int(np.clip(frame_pixels, _CROP_SIZE, _MAX_CROP_SIZE))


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
        size = _CROP_SIZE if contour_cache else _crop_size(estimate)
        scale = _CROP_ZOOM * size / network_view.intrinsics.width
        self._intrinsics = Camera.centred(size, size, network_view.intrinsics.fx * scale)
        view = replace(network_view, intrinsics=self._intrinsics)
        self.view_from_camera = view.view_from_camera

        self._enlargement = max(1.0, self._intrinsics.fx / estimate.camera.fx)
        # A crop that enlarges the frame cannot alias, so a tracker saves the time of supersampling it.
        supersampling = 1 if contour_cache and self._enlargement > 1 else 2
        crop = cut_view(frame, estimate.camera, view, supersampling)
        self._crop = crop.astype(np.float32)
        self._mask = warp_map(self._correspondences.mask, network_view, view)
        amodal_mask = self._correspondences.amodal_mask
        if amodal_mask is None:
            self._foreground_probability = estimate_foreground(crop, self._mask)
        else:
            self._foreground_probability = warp_map(amodal_mask, network_view, view, cv2.BORDER_REPLICATE)
        self._matched_pixels = self._intrinsics.project(network_view.intrinsics.rays(self._correspondences.pixels))
        self._inlier_threshold = self._correspondences.inlier_threshold * scale

    def search_lines(self, view_from_part: np.ndarray) -> _SearchLines | None:
        """Renders the contour, and looks for edges along its normals. Returns None if it has left the crop."""
        contour, normals = self._render_contour(self._part, view_from_part, self._intrinsics)
        if not len(contour):
            return None
        centres = self._intrinsics.project(transform(view_from_part, contour))
        # Where the network sees no part just inside the contour, the edges belong to an occluder.
        visibility = sample_along_normals(self._mask, centres, normals, _VISIBILITY_OFFSETS).max(axis=1)
        foreground = self._foreground_probability
        if self._correspondences.amodal_mask is None:
            edge_distributions = estimate_edges(self._crop, foreground, centres, normals)
        else:
            edge_distributions = estimate_edges_from_mask(
                self._crop, foreground, centres, normals, visibility, self._enlargement
            )
        return _SearchLines(contour, centres, normals, edge_distributions, visibility)

    def residuals(self, view_from_part: np.ndarray, lines: _SearchLines, step: _Step) -> Linearized | None:
        """They are in the view's frame. Returns None if the part has come to lie behind the camera."""
        contour_points = transform(view_from_part, lines.points)
        matched_points = transform(view_from_part, self._correspondences.points)
        if min(contour_points[:, 2].min(), matched_points[:, 2].min()) <= 0:
            return None
        offsets = ((self._intrinsics.project(contour_points) - lines.centres) * lines.normals).sum(axis=1)
        distances, inlier_probability = edge_residuals(lines.edge_distributions, offsets, step.sigma)
        has_masks = self._correspondences.amodal_mask is not None
        # A narrower window trusts the edges more, and an enlarged crop shows them no better than the frame does.
        contour_weight = step.weight / (step.sigma * self._enlargement) if has_masks else _WEIGHT_WITHOUT_MASKS
        weights = contour_weight / len(distances) * lines.visibility * inlier_probability
        contour_residuals = Residuals(contour_points, lines.normals, distances, weights)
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
    for steps in fits[0].schedule:
        lines_by_view = [
            fit.search_lines(view_from_world @ pose)
            for fit, view_from_world in zip(fits, view_from_worlds, strict=True)
        ]
        for step in steps:
            groups = []
            for fit, view_from_world, lines in zip(fits, view_from_worlds, lines_by_view, strict=True):
                residuals = None if lines is None else fit.residuals(view_from_world @ pose, lines, step)
                if residuals is None:
                    return initial_pose
                groups.append(residuals.transformed(invert(view_from_world)))
            pose = gauss_newton_step(*groups) @ pose
    return pose
