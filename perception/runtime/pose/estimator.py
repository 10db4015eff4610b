"""From a raw frame to a pose: find, look, PnP. Training, scoring and the robot share this one chain."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from perception.errors import require
from perception.formats.cameras import check_frame_size
from perception.formats.depth import valid_depth
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.outline import RecentOutlines
from perception.geometry.part import Part
from perception.geometry.pnp import refine_pose, solve_pose
from perception.geometry.poses import rigid, transform
from perception.geometry.support import rest_on, unit_plane
from perception.geometry.symmetry import resolve_symmetric_points
from perception.geometry.views import View, crop_view
from perception.runtime.pose.contour import Correspondences, fit_contour
from perception.runtime.pose.depth_fit import fit_depth
from perception.runtime.pose.detector import best_scale, half_of, likely_centres, middle_part_only, search_views
from perception.runtime.pose.estimate import Estimate, distinct, map_to_frame
from perception.runtime.pose.maps import STRIDE, InputSpec, Maps, Network, network_inputs

MIN_CONFIDENCE = 0.2
"""Below this, an estimate is not reported by default."""
_CANDIDATES, _CANDIDATES_IN_A_CROWD = 4, 64
_HOPELESS = 0.01  # Share of a close view's cells that are sure of the part. It is far too few for a pose.
_TOLERANCE = 1 / 28  # Of a view's side: how far off a match may be and still count.
_SOLVER_STRICTNESS = 0.6  # The pose rests on the best matches; its confidence counts the fair ones too.
FINAL_CROPS = ((1.05, 0.0), (1.14, 0.17), (1.14, -0.17), (0.98, 0.08), (0.98, -0.08))
"""Zoom and roll of each. Their cells fall on different points, and their errors partly cancel."""


class PoseEstimator:
    """For `part`, which is one of the encoder's `parts`."""

    def __init__(self, network: Network, part: Part, input_spec: InputSpec, parts: Sequence[Part] = ()) -> None:
        self._network, self.part, self.input_spec, self.parts = network, part, input_spec, list(parts) or [part]
        self.probes = part.surface_points(256, np.random.default_rng(0))  # Fixed, so that poses repeat.
        self._depth: np.ndarray | None = None
        self.plane_error = 0.0
        """The standard deviation of a given table's height, in metres."""

    @property
    def reports_all(self) -> bool:
        """Whether the encoder was trained for more than one instance of one part."""
        return self.input_spec.crowded or len(self.parts) > 1

    @cached_property
    def _each_part(self) -> list["PoseEstimator"]:
        return [PoseEstimator(self._network, part, self.input_spec, self.parts) for part in self.parts]

    def estimate_pose(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float = MIN_CONFIDENCE,
        plane: Sequence[float] | None = None,
        depth: np.ndarray | None = None,
    ) -> Estimate | None:
        """The part's pose in `frame`, (H, W, 3) uint8 RGB, or None if it is not found.

        `plane` is a table that it may lie on: a, b, c, d of ax + by + cz + d = 0, in the camera's frame, in metres.
        `depth` is (H, W) float metres along z, aligned to the frame. An encoder of depth alone needs no frame.
        """
        table, rgb, estimator = (
            None if plane is None else unit_plane(plane),
            self._rgb(frame, camera),
            self._given(depth),
        )
        found = estimator.finalize(rgb, camera, estimator.detect(rgb, camera), min_confidence)
        return found and estimator.rest_on_plane(found, table)

    def estimate_poses(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float = MIN_CONFIDENCE,
        plane: Sequence[float] | None = None,
        depth: np.ndarray | None = None,
    ) -> list[Estimate]:
        """Every instance of each of the encoder's parts, the surest first. The arguments are those of `locate`."""
        table, rgb, found = None if plane is None else unit_plane(plane), self._rgb(frame, camera), []
        for estimator in (one._given(depth) for one in self._each_part):
            estimator.plane_error = self.plane_error
            for guess in distinct(estimator.detect(rgb, camera, _CANDIDATES_IN_A_CROWD)):
                if guess.confidence >= min_confidence / 3 and (
                    it := estimator.finalize(rgb, camera, [guess], min_confidence)
                ):
                    found.append(estimator.rest_on_plane(it, table))
        return distinct(found)

    # The names that these were first released under.
    locate = estimate_pose
    locate_all = estimate_poses

    def segment(self, frame: np.ndarray | None, camera: Camera, depth: np.ndarray | None = None) -> np.ndarray:
        """(H, W) bool: where any of the encoder's parts shows, even one that is too buried for a pose."""
        rgb, estimator, views = self._rgb(frame, camera), self._given(depth), search_views(camera, self.input_spec)
        estimator._check(rgb, camera)
        seen = [estimator._outputs(rgb, camera, [view])[0] for view in views]
        best = best_scale(seen, self.input_spec)
        return map_to_frame(seen[best].mask, views[best], camera, cv2.BORDER_REPLICATE) > 0.5

    def _rgb(self, frame: np.ndarray | None, camera: Camera) -> np.ndarray:
        require(frame is not None or self.input_spec.inputs == "depth", "The encoder needs a colour frame. Give one.")
        return np.zeros((camera.height, camera.width, 3), np.uint8) if frame is None else frame

    def _given(self, depth: np.ndarray | None) -> "PoseEstimator":
        """A locator for one frame, which has that frame's depth."""
        if depth is None:
            return self
        require(
            depth.ndim == 2 and depth.dtype.kind == "f",
            f"The depth is {depth.dtype} {depth.shape}. Give (height, width) floats, in metres.",
        )
        estimator = copy.copy(self)
        estimator._depth = valid_depth(depth)
        return estimator

    def rest_on_plane(self, estimate: Estimate, table: np.ndarray | None) -> Estimate:
        """Set on the `table`, a unit plane in the camera's frame, if it is near it."""
        if table is None:
            return estimate
        pose = rest_on(table, self.part, estimate.camera_from_part, self.plane_error)
        return replace(estimate, camera_from_part=pose)

    def _check(self, frame: np.ndarray, camera: Camera) -> None:
        require(
            frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3,
            f"The frame is {frame.dtype} {frame.shape}. Give (height, width, 3) uint8 RGB.",
        )
        check_frame_size(frame, camera, "The frame")
        if self._depth is not None:
            check_frame_size(self._depth, camera, "The depth")

    def detect(self, frame: np.ndarray, camera: Camera, most: int = _CANDIDATES) -> list[Estimate]:
        """A rough pose for each place that looks like the part, the likeliest first."""
        self._check(frame, camera)
        wide = search_views(camera, self.input_spec)
        seen = [self.run_network(frame, camera, [view])[0] for view in wide]
        places = likely_centres(wide, seen, self.part.diameter, most, self.input_spec.crowded)
        views = [view for view, _ in self._centred(frame, camera, places)]
        seen = self._see_closely(frame, camera, views)
        guesses = [self._solve(camera, [view], [maps]) for view, maps in zip(views, seen, strict=True)]
        return sorted(filter(None, guesses), key=lambda guess: -guess.confidence)

    def detect_quickly(self, frame: np.ndarray, camera: Camera, turn: int) -> Estimate | None:
        """A search for one frame among many, which leaves some of the work to the next `turn`.

        The finest view covers half of the frame. Of the likeliest place and one other, only the clearer gets a pose.
        """
        self._check(frame, camera)
        finest, *coarser = search_views(camera, self.input_spec)
        wide = [half_of(finest, turn % 2, self.input_spec) if coarser else finest, *coarser]
        with ThreadPoolExecutor(2) as pool:  # Half of the graph's time is in operators that use only one core.
            seen = list(pool.map(lambda view: self.run_network(frame, camera, [view])[0], wide))
        places = likely_centres(wide, seen, self.part.diameter, _CANDIDATES, self.input_spec.crowded)
        centred = self._centred(frame, camera, places[:1] + places[1 + turn % (_CANDIDATES - 1) :][:1])
        view, sure = max(centred, key=lambda it: it[1], default=(finest, 0))
        return self._solve(camera, [view], self._see_closely(frame, camera, [view])) if sure > _HOPELESS else None

    def _centred(self, frame: np.ndarray, camera: Camera, places: Sequence[np.ndarray]) -> list[tuple[View, float]]:
        """The wide views place the part roughly, and a first look centres it. With its share of sure cells."""
        views = [self.crop_view(centre) for centre in places]
        return [
            (self.crop_view(centre), float((maps.mask * maps.certainty).mean()))
            for view, maps in zip(views, self._see_closely(frame, camera, views), strict=True)
            for centre in likely_centres([view], [maps], self.part.diameter, 1)
        ]

    def finalize(
        self, frame: np.ndarray, camera: Camera, guesses: Sequence[Estimate], min_confidence: float = MIN_CONFIDENCE
    ) -> Estimate | None:
        """The first of the guesses, made exact."""
        if not guesses:
            return None
        best = guesses[0]
        last = self.estimate_from_crops(frame, camera, transform(best.camera_from_part, self.part.centre), FINAL_CROPS)
        if last is not None and last.confidence > best.confidence / 2:
            best = last
        return self.refine(frame, camera, best) if best.confidence >= min_confidence else None

    def refine(
        self, frame: np.ndarray, camera: Camera, rough: Estimate, recent: RecentOutlines | None = None
    ) -> Estimate:
        """Fitted to the depth, or else to the image's edges."""
        known = camera, self.part, rough.camera_from_part, rough.correspondences
        pose = fit_contour(frame, *known, recent) if self._depth is None else fit_depth(self._depth, *known)
        return replace(rough, camera_from_part=pose)

    def estimate_from_crops(
        self, frame: np.ndarray, camera: Camera, centre: np.ndarray, looks: Sequence[tuple[float, float]]
    ) -> Estimate | None:
        """One pose from close views of `centre` (3,), each with a zoom and a roll."""
        views = [self.crop_view(centre, zoom, roll) for zoom, roll in looks]
        return self._solve(camera, views, self._see_closely(frame, camera, views))

    def crop_view(self, centre: np.ndarray, zoom: float = 1.0, roll: float = 0.0) -> View:
        return crop_view(centre, self.part.diameter, self.input_spec.size, self.input_spec.span * zoom, roll)

    def run_network(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        """The network's outputs for views of one size. The masks show only this part."""
        seen, own = self._outputs(frame, camera, views) if views else [], self.parts.index(self.part)
        return [maps if maps.part is None else replace(maps, mask=maps.mask * (maps.part == own)) for maps in seen]

    def _outputs(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        inputs = self.input_spec.inputs
        require(
            inputs == "rgb" or self._depth is not None,
            f"The encoder was trained on {inputs}, and there is no depth image here. Use one trained on rgb.",
        )
        outputs = self._network(network_inputs(frame, camera, views, self._depth, inputs))
        return [Maps(*one) for one in zip(*outputs, strict=True)]

    def _see_closely(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        seen = self.run_network(frame, camera, views)
        return list(map(middle_part_only, views, seen)) if self.input_spec.crowded else seen

    def _solve(self, camera: Camera, views: Sequence[View], maps: Sequence[Maps]) -> Estimate | None:
        """One pose from the matches of all the views, gathered in the first."""
        main = views[0]
        cells = pixel_centres(maps[0].mask.shape, STRIDE)
        matches = []
        for view, seen in zip(views, maps, strict=True):
            on = seen.mask > 0.5
            matches.append((seen.surface[on], main.project(view.rays(cells[on])), seen.mask[on] * seen.certainty[on]))
        points, pixels, weights = (np.concatenate(parts).astype(float) for parts in zip(*matches, strict=True))
        tolerance = _TOLERANCE * self.input_spec.size
        strict, symmetric = _SOLVER_STRICTNESS * tolerance, len(self.part.symmetries) > 1
        # Each view of a symmetric part may name another twin, so at first only one is asked.
        asked = slice(len(matches[0][0]) if symmetric else None)
        view_from_part = solve_pose(points[asked], pixels[asked], weights[asked], main.lens, strict)
        if symmetric and view_from_part is not None:
            points = np.concatenate(
                [resolve_symmetric_points(self.part, *match[:2], view_from_part, main.lens) for match in matches]
            )
            view_from_part = refine_pose(view_from_part, points, pixels, weights, main.lens, strict)
        if view_from_part is None or transform(view_from_part, self.probes)[:, 2].min() <= 0:
            return None
        errors = np.square(main.lens.project(transform(view_from_part, points)) - pixels).sum(axis=1)
        support = float(weights @ np.exp(-errors / (2 * tolerance**2))) / len(views)
        covered = np.unique(main.lens.project(transform(view_from_part, self.probes)) // STRIDE, axis=0)
        claimed = len(points) / len(views)
        # A pose that makes the part far smaller than the view was cut for explains its few cells too easily.
        expected = self.input_spec.span * self.input_spec.size
        size = main.lens.fx * self.part.diameter / transform(view_from_part, self.part.centre)[2]
        plausible = float(np.exp(-0.5 * (np.log(size / expected) / 0.5) ** 4))
        confidence = plausible * support / np.sqrt(claimed * max(claimed, len(covered)))
        gathered = Correspondences(main, maps[0].mask, points, pixels, weights / len(views), strict)
        return Estimate(
            rigid(main.camera_from_view) @ view_from_part, float(confidence), self.part.object_id, gathered, camera
        )
