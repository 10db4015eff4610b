"""Turns the network's outputs for crops of one instance into a pose and a confidence."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.pnp import refine_pose, solve_pose
from perception.geometry.poses import rigid, transform
from perception.geometry.symmetry import resolve_symmetric_points
from perception.geometry.views import View
from perception.runtime.pose.confidence import calibrated_confidence, pose_evidence
from perception.runtime.pose.estimate import Correspondences, Estimate
from perception.runtime.pose.maps import STRIDE, InputSpec, Maps, mask_centroids, to_feature_map, warp_map

_REPROJECTION_SIGMA = 1 / 28  # Of a crop's side: the error up to which a correspondence adds to the confidence.
_INLIER_THRESHOLD_FACTOR = 0.6  # Of that. The pose rests on the best correspondences, the confidence on fair ones too.
_MIN_COVERAGE = 0.2  # Of a feature-map pixel by the visible mask, for it to give a correspondence.
_FULL_WEIGHT_COVERAGE = 0.5
_LOG_SIZE_TOLERANCE = 0.5  # The confidence falls steeply once the log of the apparent size is this far off.


class _PointPairs(NamedTuple):
    """Weighted 2D-3D correspondences."""

    points: np.ndarray
    """(N, 3) in the mesh's frame."""
    pixels: np.ndarray
    """(N, 2) in the reference view."""
    weights: np.ndarray
    """(N,)"""


def _crop_correspondences(view: View, maps: Maps, reference: View) -> _PointPairs:
    """Takes one correspondence from each foreground pixel of a crop's feature maps."""
    if maps.instance_masks is None:
        foreground = maps.mask > 0.5
        crop_pixels = pixel_centres(maps.mask.shape, STRIDE)
        mask_weights = maps.mask
    else:
        visible = maps.instance_masks[0]
        coverage = to_feature_map(visible)
        foreground = coverage > _MIN_COVERAGE
        crop_pixels = mask_centroids(visible)
        mask_weights = np.minimum(coverage / _FULL_WEIGHT_COVERAGE, 1)
    return _PointPairs(
        points=maps.surface[foreground],
        pixels=reference.project(view.rays(crop_pixels[foreground])),
        weights=mask_weights[foreground] * maps.certainty[foreground],
    )


def _mean_masks(views: Sequence[View], maps: Sequence[Maps]) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the visible mask in the first view, and the amodal one if the network predicts it."""
    if maps[0].instance_masks is None:
        return maps[0].mask, None
    sums = maps[0].instance_masks.copy()
    for view, crop_maps in zip(views[1:], maps[1:], strict=True):
        assert crop_maps.instance_masks is not None
        sums += [warp_map(mask, view, views[0], cv2.BORDER_REPLICATE) for mask in crop_maps.instance_masks]
    visible, amodal = sums / len(views)
    return visible, amodal


def _concatenate(per_crop: Sequence[_PointPairs]) -> _PointPairs:
    return _PointPairs(
        points=np.concatenate([pairs.points for pairs in per_crop]).astype(float),
        pixels=np.concatenate([pairs.pixels for pairs in per_crop]).astype(float),
        weights=np.concatenate([pairs.weights for pairs in per_crop]).astype(float),
    )


class PoseSolver:
    """Solves for the pose of `part`. The `surface_samples` (P, 3) are points spread evenly over its surface.

    Without `confidence_weights`, a pose's confidence is its inlier score.
    """

    def __init__(
        self, part: Part, surface_samples: np.ndarray, input_spec: InputSpec, confidence_weights: Sequence[float] = ()
    ) -> None:
        self._confidence_weights = confidence_weights
        self._part = part
        self._surface_samples = surface_samples
        self._expected_size = input_spec.span * input_spec.size
        self._sigma = _REPROJECTION_SIGMA * input_spec.size
        self._inlier_threshold = _INLIER_THRESHOLD_FACTOR * self._sigma

    def solve(self, camera: Camera, views: Sequence[View], maps: Sequence[Maps]) -> Estimate | None:
        """Estimates one pose from the correspondences of all the crops, or returns None if none fits.

        The views share an optical centre, so every correspondence can be expressed in the first, the reference view.
        """
        reference = views[0]
        intrinsics = reference.intrinsics
        per_crop = [
            _crop_correspondences(view, crop_maps, reference) for view, crop_maps in zip(views, maps, strict=True)
        ]
        if len(self._part.symmetries) > 1:
            view_from_part, pairs = self._solve_symmetric(per_crop, intrinsics)
        else:
            pairs = _concatenate(per_crop)
            view_from_part = solve_pose(pairs.points, pairs.pixels, pairs.weights, intrinsics, self._inlier_threshold)
        if view_from_part is None or transform(view_from_part, self._surface_samples)[:, 2].min() <= 0:
            return None

        visible_mask, amodal_mask = _mean_masks(views, maps)
        correspondences = Correspondences(
            view=reference,
            mask=visible_mask,
            points=pairs.points,
            pixels=pairs.pixels,
            weights=pairs.weights / len(views),
            inlier_threshold=self._inlier_threshold,
            amodal_mask=amodal_mask,
        )
        inlier_score = self._inlier_score(view_from_part, pairs, intrinsics, crop_count=len(views))
        estimate = Estimate(
            camera_from_part=rigid(reference.camera_from_view) @ view_from_part,
            confidence=inlier_score,
            object_id=self._part.object_id,
            correspondences=correspondences,
            camera=camera,
            inlier_score=inlier_score,
        )
        if not self._confidence_weights:
            return estimate
        evidence = pose_evidence(estimate, self._surface_samples)
        return replace(estimate, confidence=calibrated_confidence(self._confidence_weights, evidence))

    def _solve_symmetric(
        self, per_crop: Sequence[_PointPairs], intrinsics: Camera
    ) -> tuple[np.ndarray | None, _PointPairs]:
        """Returns `view_from_part` or None, and all the correspondences, made consistent with that pose.

        In each crop the network may predict another symmetric pose. So RANSAC uses only the first crop, and the others
        join for the refinement, once their model points have been mapped to the same symmetric pose.
        """
        first = _concatenate(per_crop[:1])
        view_from_part = solve_pose(first.points, first.pixels, first.weights, intrinsics, self._inlier_threshold)
        if view_from_part is None:
            return None, first
        consistent = []
        for crop in per_crop:
            points = resolve_symmetric_points(self._part, crop.points, crop.pixels, view_from_part, intrinsics)
            consistent.append(crop._replace(points=points))
        pairs = _concatenate(consistent)
        refined = refine_pose(
            view_from_part, pairs.points, pairs.pixels, pairs.weights, intrinsics, self._inlier_threshold
        )
        return refined, pairs

    def _inlier_score(
        self, view_from_part: np.ndarray, pairs: _PointPairs, intrinsics: Camera, crop_count: int
    ) -> float:
        """Scores a pose from 0 to 1, by its soft inlier count over the area that the part should cover.

        That area is the predicted mask's. If the posed mesh covers more, as under occlusion, it is the geometric mean
        of the two. Counts and areas are in feature-map pixels, per crop.
        """
        reprojected = intrinsics.project(transform(view_from_part, pairs.points))
        squared_errors = np.square(reprojected - pairs.pixels).sum(axis=1)
        soft_inliers = float(pairs.weights @ np.exp(-squared_errors / (2 * self._sigma**2))) / crop_count

        mask_area = len(pairs.points) / crop_count
        probe_pixels = intrinsics.project(transform(view_from_part, self._surface_samples))
        mesh_area = len(np.unique(probe_pixels // STRIDE, axis=0))
        area = np.sqrt(mask_area * max(mask_area, mesh_area))

        # A pose that makes the part far smaller than the crop was sized for explains its few pixels too easily.
        depth = transform(view_from_part, self._part.centre)[2]
        apparent_size = intrinsics.fx * self._part.diameter / depth
        log_size_error = np.log(apparent_size / self._expected_size)
        size_prior = float(np.exp(-0.5 * (log_size_error / _LOG_SIZE_TOLERANCE) ** 4))
        return float(size_prior * soft_inliers / area)
