"""From a raw frame to a pose: detect, crop, solve PnP, refine. Training, scoring and the robot share this one chain."""

import copy
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import check_frame_size
from perception.geometry.camera import Camera, valid_depth
from perception.geometry.outline import ContourCache
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.support import rest_on, unit_plane
from perception.geometry.views import View, crop_view
from perception.runtime.pose.detector import (
    best_pyramid_level,
    cluster_votes,
    half_of,
    keep_central_instance,
    keep_part,
    search_views,
)
from perception.runtime.pose.estimate import Estimate, map_to_frame, most_confident_first, suppress_duplicates
from perception.runtime.pose.maps import InputSpec, Maps, Network, network_inputs, output_names
from perception.runtime.pose.refiner import Refiner
from perception.runtime.pose.settings import EstimatorSettings
from perception.runtime.pose.solver import PoseSolver

MIN_CONFIDENCE = 0.2
"""By default, an estimate below this confidence is not reported."""

FINAL_CROPS = ((1.05, 0.0), (1.14, 0.17), (1.14, -0.17), (0.98, 0.08), (0.98, -0.08))
"""The zoom, and the roll in radians, of each crop for the final pose. This is test-time augmentation: the crops'
feature-map pixels fall on different points of the part, and their errors partly cancel."""

# The network leans towards the size that it usually saw, the more so the less of the part is visible. So zooms that
# average over 1 place an occluded part too far.
_CROPS_WITH_INSTANCE_MASKS = ((1.03, 0.08), (0.97, -0.08), (1.0, 0.0), (1.06, -0.17), (0.94, 0.17))
_FINAL_CROPS_WITH_INSTANCE_MASKS = 2
_CONCLUSIVE_INLIER_SCORE = 0.5  # If the strongest detection has this, the others are not examined.
_PROBE_COUNT = 256
_MAX_DETECTIONS = 4
_MAX_DETECTIONS_MULTI_INSTANCE = 64
_MIN_FOREGROUND_FRACTION = 0.01  # Of a crop. With less, there are far too few correspondences for a pose.


PyramidCache = dict[Camera, Maps]
"""The network's outputs for one frame's pyramid levels, by their intrinsics. All of an encoder's parts can share it."""


class _CentredCrop(NamedTuple):
    view: View
    foreground_fraction: float
    """The mean of mask times certainty, in the crop that centred this one."""


class SearchResult(NamedTuple):
    estimates: list[Estimate]
    """The most confident first."""
    best_confidence: float
    """Of any candidate, even one below the threshold. It is 0 if there was none."""


class PoseEstimator:
    """Estimates 6D poses in single frames. Get one from `load_pose_estimator`.

    Args:
        network: The encoder.
        part: The part whose pose `estimate_pose` estimates.
        input_spec: The crops that the encoder was trained on.
        parts: All of the encoder's parts in its order, if it has several.
        settings: What the encoder stores about the steps after its network. By default, the first release's.
    """

    def __init__(
        self,
        network: Network,
        part: Part,
        input_spec: InputSpec,
        parts: Sequence[Part] = (),
        settings: EstimatorSettings | None = None,
    ) -> None:
        self.part = part
        self.parts = list(parts) or [part]
        self.input_spec = input_spec
        self.settings = settings or EstimatorSettings()
        self.corrects_scale = True
        """Whether the stored scale correction applies. Renders show the mesh itself, and need none."""
        self.surface_samples = part.surface_points(_PROBE_COUNT, np.random.default_rng(0))
        """(P, 3) points spread evenly over the part's surface. Their seed is fixed, so that results repeat."""
        self.plane_error = 0.0
        """The standard deviation of a given table's height, in metres."""
        self._network = network
        weights_by_part = self.settings.confidence_weights
        confidence_weights = weights_by_part[self.parts.index(part)] if weights_by_part else ()
        self._solver = PoseSolver(part, self.surface_samples, input_spec, confidence_weights)
        self._depth: np.ndarray | None = None
        """One frame's depth, in the copies that `with_depth` makes."""
        self._has_warned = threading.Event()
        """It is shared with those copies."""

    @property
    def distance_scale(self) -> float:
        """The factor on the distance of a pose that comes from colour alone."""
        scales = self.settings.distance_scales
        return scales[self.parts.index(self.part)] if scales and self.corrects_scale else 1.0

    @property
    def augmented_crops(self) -> Sequence[tuple[float, float]]:
        """Like `FINAL_CROPS`, for this encoder's version."""
        return _CROPS_WITH_INSTANCE_MASKS if self.settings.has_instance_masks else FINAL_CROPS

    @property
    def reports_all(self) -> bool:
        """Whether the encoder was trained for several instances or parts, so that `estimate_poses` suits it."""
        return self.input_spec.crowded or len(self.parts) > 1

    def estimate_pose(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float = MIN_CONFIDENCE,
        plane: Sequence[float] | None = None,
        depth: np.ndarray | None = None,
    ) -> Estimate | None:
        """Estimates the pose of the most confident instance of the part. Returns None if none is detected.

        Args:
            frame: (H, W, 3) uint8 RGB. It may be None for an encoder that reads only depth.
            camera: The frame's intrinsics.
            min_confidence: The lowest confidence that counts as a detection.
            plane: A table that the part may rest on: a, b, c and d of ax + by + cz + d = 0, in the camera's frame, in
                metres.
            depth: (H, W) float metres along z, aligned to the frame.
        """
        estimates = self._search_one(frame, camera, min_confidence, plane, depth).estimates
        return estimates[0] if estimates else None

    def estimate_poses(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float = MIN_CONFIDENCE,
        plane: Sequence[float] | None = None,
        depth: np.ndarray | None = None,
    ) -> list[Estimate]:
        """Estimates the pose of every instance of each of the encoder's parts, the most confident first.

        The arguments are those of `estimate_pose`.
        """
        return self._search_all(frame, camera, min_confidence, plane, depth).estimates

    def estimate_reported(
        self,
        frame: np.ndarray,
        camera: Camera,
        min_confidence: float,
        plane: Sequence[float] | None,
        depth: np.ndarray | None,
    ) -> SearchResult:
        """The poses that the commands report: every instance if `reports_all`, and otherwise one at most."""
        search = self._search_all if self.reports_all else self._search_one
        return search(frame, camera, min_confidence, plane, depth)

    # Aliases: the names of the first release.
    locate = estimate_pose
    locate_all = estimate_poses

    def segment(self, frame: np.ndarray | None, camera: Camera, depth: np.ndarray | None = None) -> np.ndarray:
        """Returns the mask (H, W) bool of all the encoder's parts, even those too occluded to get a pose."""
        rgb = self._frame_or_blank(frame, camera)
        estimator = self.with_depth(depth)
        estimator._check_frame(rgb, camera)
        pyramid = self._search_views(camera)
        maps = [estimator._run_for_all_parts(rgb, camera, [view])[0] for view in pyramid]
        level = best_pyramid_level(maps, self.input_spec)
        return map_to_frame(maps[level].mask, pyramid[level], camera, cv2.BORDER_REPLICATE) > 0.5

    def warm_up(self, camera: Camera) -> None:
        """Runs the network once on every shape that tracking or `estimate_pose` gives it for this camera.

        A GPU's provider plans each new shape when it first meets it, which takes far longer than a control step.
        """
        frame = np.zeros((camera.height, camera.width, 3), np.uint8)
        estimator = self.with_depth(np.ones(frame.shape[:2]))
        pyramid = self._search_views(camera)
        halves = [half_of(pyramid[0], right, self.input_spec) for right in (False, True)] if len(pyramid) > 1 else []
        for view in [*pyramid, *halves]:
            estimator.run_network(frame, camera, [view])
        crop = self.crop_view(np.array([0, 0, 10 * self.part.diameter]))
        for count in range(1, max(_MAX_DETECTIONS, len(FINAL_CROPS)) + 1):
            estimator.run_network(frame, camera, [crop] * count)

    # The steps of `estimate_pose`, which the tracker and pseudo-labelling also use one by one.

    def detect(
        self,
        frame: np.ndarray,
        camera: Camera,
        max_detections: int = _MAX_DETECTIONS,
        pyramid_cache: PyramidCache | None = None,
    ) -> list[Estimate]:
        """Searches the whole frame, and returns a rough pose for each detection, the most confident first."""
        centres = self._detect_centres(frame, camera, max_detections, {} if pyramid_cache is None else pyramid_cache)
        return self._solve_detections(frame, camera, centres)

    def detect_quickly(self, frame: np.ndarray, camera: Camera, frame_index: int) -> Estimate | None:
        """A cheaper `detect` for video, which spreads the search over successive values of `frame_index`.

        The finest pyramid level covers the left and the right half of the frame in turn. The strongest detection and
        one of the others, in turn, get a crop. Only the one with more foreground gets a pose.
        """
        self._check_frame(frame, camera)
        pyramid = self._search_views(camera)
        if len(pyramid) > 1:
            pyramid[0] = half_of(pyramid[0], right=frame_index % 2 == 1, input_spec=self.input_spec)
        with ThreadPoolExecutor(2) as pool:  # Half of the graph's time is in operators that use only one core.
            pyramid_maps = list(pool.map(lambda view: self.run_network(frame, camera, [view])[0], pyramid))
        centres = cluster_votes(pyramid, pyramid_maps, self.part.diameter, _MAX_DETECTIONS, self.input_spec.crowded)

        other_rank = 1 + frame_index % (_MAX_DETECTIONS - 1)
        examined = [centre for rank, centre in enumerate(centres) if rank in (0, other_rank)]
        crops = self._centre_crops(frame, camera, examined)
        best = max(crops, key=lambda crop: crop.foreground_fraction, default=None)
        if best is not None and best.foreground_fraction > _MIN_FOREGROUND_FRACTION:
            return self._solve_crops(frame, camera, [best.view])
        return None

    def finalize(
        self, frame: np.ndarray, camera: Camera, detections: Sequence[Estimate], min_confidence: float = MIN_CONFIDENCE
    ) -> Estimate | None:
        """Estimates the first detection's pose again from new crops, and refines it.

        Returns None if there is no detection, or if the confidence ends below `min_confidence`.
        """
        if not detections:
            return None
        estimate = self._solve_again(frame, camera, detections[0])
        return self.refine(frame, estimate) if estimate.confidence >= min_confidence else None

    def refine(self, frame: np.ndarray, estimate: Estimate, contour_cache: ContourCache | None = None) -> Estimate:
        """Fits the pose to the image's edges, to the depth, or to both."""
        refiner = Refiner(self.part, self.input_spec.inputs, self.settings, self.distance_scale)
        refined = refiner.refine(frame, self._depth, estimate, contour_cache)
        if refined.depth_conflict and not self._has_warned.is_set():
            self._has_warned.set()
            say(f"Warning: {refined.depth_conflict} Where they disagree, poses are not fitted to the depth.")
        return refined

    def rest_on_plane(self, estimate: Estimate, table: np.ndarray | None) -> Estimate:
        """Moves the estimate on to the `table`, a unit plane (4,) in the camera's frame, if it is near it."""
        if table is None:
            return estimate
        pose = rest_on(table, self.part, estimate.camera_from_part, self.plane_error)
        return replace(estimate, camera_from_part=pose)

    def estimate_from_crops(
        self, frame: np.ndarray, camera: Camera, centre: np.ndarray, crops: Sequence[tuple[float, float]]
    ) -> Estimate | None:
        """Solves one unrefined pose from crops around `centre` (3,), each given by its zoom and its roll."""
        views = [self.crop_view(centre, zoom, roll) for zoom, roll in crops]
        return self._solve_crops(frame, camera, views)

    def crop_view(self, centre: np.ndarray, zoom: float = 1.0, roll: float = 0.0) -> View:
        """Returns a crop like those in training, for a part whose centre (3,) in the camera frame is given."""
        return crop_view(centre, self.part.diameter, self.input_spec.size, self.input_spec.span * zoom, roll)

    def run_network(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        """Returns the network's outputs for views of one size, with masks that show only this estimator's part."""
        if not views:
            return []
        return [self._keep_own_part(maps) for maps in self._run_for_all_parts(frame, camera, views)]

    def _keep_own_part(self, maps: Maps) -> Maps:
        return maps if maps.part is None else keep_part(maps, self.parts.index(self.part))

    def _search_one(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float,
        plane: Sequence[float] | None,
        depth: np.ndarray | None,
    ) -> SearchResult:
        table = None if plane is None else unit_plane(plane)
        rgb = self._frame_or_blank(frame, camera)
        estimator = self.with_depth(depth)
        detections = estimator._detect_best(rgb, camera)
        if not detections:
            return SearchResult([], 0.0)
        candidate = estimator._solve_again(rgb, camera, detections[0])
        if candidate.confidence < min_confidence:
            return SearchResult([], candidate.confidence)
        estimate = estimator.rest_on_plane(estimator.refine(rgb, candidate), table)
        return SearchResult([estimate], estimate.confidence)

    def _search_all(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float,
        plane: Sequence[float] | None,
        depth: np.ndarray | None,
    ) -> SearchResult:
        table = None if plane is None else unit_plane(plane)
        rgb = self._frame_or_blank(frame, camera)
        estimates = []
        best_confidence = 0.0
        pyramid_cache: PyramidCache = {}
        for part in self.parts:
            estimator = self.for_part(part.object_id).with_depth(depth)
            detections = estimator.detect(rgb, camera, _MAX_DETECTIONS_MULTI_INSTANCE, pyramid_cache)
            for candidate in suppress_duplicates(detections, self.parts):
                if candidate.confidence >= min_confidence / 3:  # New crops may still raise it.
                    candidate = estimator._solve_again(rgb, camera, candidate)
                best_confidence = max(best_confidence, candidate.confidence)
                if candidate.confidence >= min_confidence:
                    estimates.append(estimator.rest_on_plane(estimator.refine(rgb, candidate), table))
        return SearchResult(suppress_duplicates(estimates, self.parts), best_confidence)

    def _detect_best(self, frame: np.ndarray, camera: Camera) -> list[Estimate]:
        """Like `detect`, but it may stop at the first good detection."""
        centres = self._detect_centres(frame, camera, _MAX_DETECTIONS, {})
        if not self.settings.has_instance_masks or self.input_spec.crowded:
            return self._solve_detections(frame, camera, centres)
        strongest = self._solve_detections(frame, camera, centres[:1])
        if strongest and strongest[0].inlier_score > _CONCLUSIVE_INLIER_SCORE:
            return strongest
        return most_confident_first(strongest + self._solve_detections(frame, camera, centres[1:]))

    def _search_views(self, camera: Camera) -> list[View]:
        if not self.settings.has_instance_masks:
            return search_views(camera, self.input_spec)
        return search_views(camera, self.input_spec, self.part.diameter)

    def _detect_centres(
        self, frame: np.ndarray, camera: Camera, max_detections: int, pyramid_cache: PyramidCache
    ) -> list[np.ndarray]:
        self._check_frame(frame, camera)
        pyramid = self._search_views(camera)
        for view in pyramid:
            if view.intrinsics not in pyramid_cache:
                (pyramid_cache[view.intrinsics],) = self._run_for_all_parts(frame, camera, [view])
        pyramid_maps = [self._keep_own_part(pyramid_cache[view.intrinsics]) for view in pyramid]
        return cluster_votes(pyramid, pyramid_maps, self.part.diameter, max_detections, self.input_spec.crowded)

    def _solve_detections(self, frame: np.ndarray, camera: Camera, centres: Sequence[np.ndarray]) -> list[Estimate]:
        views = [crop.view for crop in self._centre_crops(frame, camera, centres)]
        detections = []
        for view, maps in zip(views, self.run_on_crops(frame, camera, views), strict=True):
            detection = self._solver.solve(camera, [view], [maps])
            if detection is not None:
                detections.append(detection)
        return most_confident_first(detections)

    def _solve_again(self, frame: np.ndarray, camera: Camera, detection: Estimate) -> Estimate:
        """Solves a detection's pose from crops that its rough pose centres. It keeps the rough one if they fail."""
        centre = transform(detection.camera_from_part, self.part.centre)
        crops = self.augmented_crops
        if self.settings.has_instance_masks:
            crops = crops[:_FINAL_CROPS_WITH_INSTANCE_MASKS]
        estimate = self.estimate_from_crops(frame, camera, centre, crops)
        if estimate is None or estimate.inlier_score <= detection.inlier_score / 2:
            return detection
        if self.settings.has_instance_masks and self.input_spec.crowded:  # New crops may mix in a neighbour.
            return most_confident_first([estimate, detection])[0]
        return estimate

    def _run_for_all_parts(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        modality = self.input_spec.inputs
        require(
            modality == "rgb" or self._depth is not None,
            f"The encoder was trained on {modality}, and there is no depth image here. Use one trained on rgb.",
        )
        batched_outputs = self._network(network_inputs(frame, camera, views, self._depth, modality))
        names = output_names(len(self.parts), self.settings.has_instance_masks)
        return [Maps(**dict(zip(names, outputs, strict=True))) for outputs in zip(*batched_outputs, strict=True)]

    def run_on_crops(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        """Like `run_network`, but each mask shows only the instance in the middle of its crop."""
        outputs = self.run_network(frame, camera, views)
        if not self.input_spec.crowded:
            return outputs
        return [keep_central_instance(view, maps) for view, maps in zip(views, outputs, strict=True)]

    def _solve_crops(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> Estimate | None:
        return self._solver.solve(camera, views, self.run_on_crops(frame, camera, views))

    def _centre_crops(self, frame: np.ndarray, camera: Camera, centres: Sequence[np.ndarray]) -> list[_CentredCrop]:
        """Corrects each rough centre (3,) by the votes of a first crop. A centre that gets no votes is dropped."""
        views = [self.crop_view(centre) for centre in centres]
        crops = []
        for view, maps in zip(views, self.run_on_crops(frame, camera, views), strict=True):
            clusters = cluster_votes([view], [maps], self.part.diameter, max_clusters=1)
            if clusters:
                foreground_fraction = float((maps.mask * maps.certainty).mean())
                crops.append(_CentredCrop(self.crop_view(clusters[0]), foreground_fraction))
        return crops

    @cached_property
    def _part_estimators(self) -> dict[int, "PoseEstimator"]:
        return {
            part.object_id: PoseEstimator(self._network, part, self.input_spec, self.parts, self.settings)
            for part in self.parts
        }

    def for_part(self, object_id: int) -> "PoseEstimator":
        """Returns an estimator like this one, for any of the encoder's parts."""
        estimator = self._part_estimators[object_id]
        estimator.plane_error = self.plane_error
        estimator.corrects_scale = self.corrects_scale
        estimator._has_warned = self._has_warned
        return estimator

    def with_depth(self, depth: np.ndarray | None) -> "PoseEstimator":
        """Returns a shallow copy that holds one frame's depth, or this estimator if there is no depth."""
        if depth is None:
            return self
        require(
            depth.ndim == 2 and depth.dtype.kind == "f",
            f"The depth is {depth.dtype} {depth.shape}. Give (height, width) floats, in metres.",
        )
        estimator = copy.copy(self)
        estimator._depth = valid_depth(depth)
        return estimator

    def _frame_or_blank(self, frame: np.ndarray | None, camera: Camera) -> np.ndarray:
        if frame is not None:
            return frame
        require(self.input_spec.inputs == "depth", "The encoder needs a colour frame. Give one.")
        return np.zeros((camera.height, camera.width, 3), np.uint8)

    def _check_frame(self, frame: np.ndarray, camera: Camera) -> None:
        require(
            frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3,
            f"The frame is {frame.dtype} {frame.shape}. Give (height, width, 3) uint8 RGB.",
        )
        check_frame_size(frame, camera, "The frame")
        if self._depth is not None:
            check_frame_size(self._depth, camera, "The depth")
