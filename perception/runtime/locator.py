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
from perception.geometry.camera import Camera, cell_centres
from perception.geometry.outline import RecentOutlines
from perception.geometry.part import Part
from perception.geometry.pnp import refine_pose, solve_pose
from perception.geometry.poses import rigid, transform
from perception.geometry.support import rest_on, unit_plane
from perception.geometry.symmetry import match_twins
from perception.geometry.views import View, look_view
from perception.runtime.contour import Matches, fit_contour
from perception.runtime.depth_fit import fit_depth
from perception.runtime.estimate import Estimate, cells_in_frame, distinct
from perception.runtime.finder import best_scale, half_of, likely_centres, middle_part_only, search_views
from perception.runtime.maps import STRIDE, Maps, Network, Optics, network_inputs

MIN_CONFIDENCE = 0.2
"""Below this, an estimate is not reported by default."""
_CANDIDATES, _CANDIDATES_IN_A_CROWD = 4, 64
_HOPELESS = 0.01  # Share of a close view's cells that are sure of the part. It is far too few for a pose.
_TOLERANCE = 1 / 28  # Of a view's side: how far off a match may be and still count.
_SOLVER_STRICTNESS = 0.6  # The pose rests on the best matches; its confidence counts the fair ones too.
LAST_LOOKS = ((1.05, 0.0), (1.14, 0.17), (1.14, -0.17), (0.98, 0.08), (0.98, -0.08))
"""Zoom and roll of each. Their cells fall on different points, and their errors partly cancel."""


class Locator:
    """For `part`, which is one of the encoder's `parts`."""

    def __init__(self, network: Network, part: Part, optics: Optics, parts: Sequence[Part] = ()) -> None:
        self._network, self.part, self.optics, self.parts = network, part, optics, list(parts) or [part]
        self.probes = part.surface_points(256, np.random.default_rng(0))  # Fixed, so that poses repeat.
        self._depth: np.ndarray | None = None
        self.plane_error = 0.0
        """The standard deviation of a given table's height, in metres."""

    @property
    def reports_all(self) -> bool:
        """Whether the encoder was trained for more than one instance of one part."""
        return self.optics.crowded or len(self.parts) > 1

    @cached_property
    def _each_part(self) -> list["Locator"]:
        return [Locator(self._network, part, self.optics, self.parts) for part in self.parts]

    def locate(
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
        table, rgb, locator = None if plane is None else unit_plane(plane), self._rgb(frame, camera), self._given(depth)
        found = locator.settle(rgb, camera, locator.guesses(rgb, camera), min_confidence)
        return found and locator.rested(found, table)

    def locate_all(
        self,
        frame: np.ndarray | None,
        camera: Camera,
        min_confidence: float = MIN_CONFIDENCE,
        plane: Sequence[float] | None = None,
        depth: np.ndarray | None = None,
    ) -> list[Estimate]:
        """Every instance of each of the encoder's parts, the surest first. The arguments are those of `locate`."""
        table, rgb, found = None if plane is None else unit_plane(plane), self._rgb(frame, camera), []
        for locator in (one._given(depth) for one in self._each_part):
            locator.plane_error = self.plane_error
            for guess in distinct(locator.guesses(rgb, camera, _CANDIDATES_IN_A_CROWD)):
                if guess.confidence >= min_confidence / 3 and (
                    it := locator.settle(rgb, camera, [guess], min_confidence)
                ):
                    found.append(locator.rested(it, table))
        return distinct(found)

    def segment(self, frame: np.ndarray | None, camera: Camera, depth: np.ndarray | None = None) -> np.ndarray:
        """(H, W) bool: where any of the encoder's parts shows, even one that is too buried for a pose."""
        rgb, locator, views = self._rgb(frame, camera), self._given(depth), search_views(camera, self.optics)
        locator._check(rgb, camera)
        seen = [locator._outputs(rgb, camera, [view])[0] for view in views]
        best = best_scale(seen, self.optics)
        return cells_in_frame(seen[best].mask, views[best], camera, cv2.BORDER_REPLICATE) > 0.5

    def _rgb(self, frame: np.ndarray | None, camera: Camera) -> np.ndarray:
        require(frame is not None or self.optics.inputs == "depth", "The encoder needs a colour frame. Give one.")
        return np.zeros((camera.height, camera.width, 3), np.uint8) if frame is None else frame

    def _given(self, depth: np.ndarray | None) -> "Locator":
        """A locator for one frame, which has that frame's depth."""
        if depth is None:
            return self
        require(
            depth.ndim == 2 and depth.dtype.kind == "f",
            f"The depth is {depth.dtype} {depth.shape}. Give (height, width) floats, in metres.",
        )
        locator = copy.copy(self)
        locator._depth = valid_depth(depth)
        return locator

    def rested(self, estimate: Estimate, table: np.ndarray | None) -> Estimate:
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

    def guesses(self, frame: np.ndarray, camera: Camera, most: int = _CANDIDATES) -> list[Estimate]:
        """A rough pose for each place that looks like the part, the likeliest first."""
        self._check(frame, camera)
        wide = search_views(camera, self.optics)
        seen = [self.see(frame, camera, [view])[0] for view in wide]
        places = likely_centres(wide, seen, self.part.diameter, most, self.optics.crowded)
        views = [view for view, _ in self._centred(frame, camera, places)]
        seen = self._see_closely(frame, camera, views)
        guesses = [self._solve(camera, [view], [maps]) for view, maps in zip(views, seen, strict=True)]
        return sorted(filter(None, guesses), key=lambda guess: -guess.confidence)

    def quick_guess(self, frame: np.ndarray, camera: Camera, turn: int) -> Estimate | None:
        """A search for one frame among many, which leaves some of the work to the next `turn`.

        The finest view covers half of the frame. Of the likeliest place and one other, only the clearer gets a pose.
        """
        self._check(frame, camera)
        finest, *coarser = search_views(camera, self.optics)
        wide = [half_of(finest, turn % 2, self.optics) if coarser else finest, *coarser]
        with ThreadPoolExecutor(2) as pool:  # Half of the graph's time is in operators that use only one core.
            seen = list(pool.map(lambda view: self.see(frame, camera, [view])[0], wide))
        places = likely_centres(wide, seen, self.part.diameter, _CANDIDATES, self.optics.crowded)
        centred = self._centred(frame, camera, places[:1] + places[1 + turn % (_CANDIDATES - 1) :][:1])
        view, sure = max(centred, key=lambda it: it[1], default=(finest, 0))
        return self._solve(camera, [view], self._see_closely(frame, camera, [view])) if sure > _HOPELESS else None

    def _centred(self, frame: np.ndarray, camera: Camera, places: Sequence[np.ndarray]) -> list[tuple[View, float]]:
        """The wide views place the part roughly, and a first look centres it. With its share of sure cells."""
        views = [self.close_view(centre) for centre in places]
        return [
            (self.close_view(centre), float((maps.mask * maps.certainty).mean()))
            for view, maps in zip(views, self._see_closely(frame, camera, views), strict=True)
            for centre in likely_centres([view], [maps], self.part.diameter, 1)
        ]

    def settle(
        self, frame: np.ndarray, camera: Camera, guesses: Sequence[Estimate], min_confidence: float = MIN_CONFIDENCE
    ) -> Estimate | None:
        """The first of the guesses, made exact."""
        if not guesses:
            return None
        best = guesses[0]
        last = self.look(frame, camera, transform(best.camera_from_part, self.part.centre), LAST_LOOKS)
        if last is not None and last.confidence > best.confidence / 2:
            best = last
        return self.polish(frame, camera, best) if best.confidence >= min_confidence else None

    def polish(
        self, frame: np.ndarray, camera: Camera, rough: Estimate, recent: RecentOutlines | None = None
    ) -> Estimate:
        """Fitted to the depth, or else to the image's edges."""
        known = camera, self.part, rough.camera_from_part, rough.matches
        pose = fit_contour(frame, *known, recent) if self._depth is None else fit_depth(self._depth, *known)
        return replace(rough, camera_from_part=pose)

    def look(
        self, frame: np.ndarray, camera: Camera, centre: np.ndarray, looks: Sequence[tuple[float, float]]
    ) -> Estimate | None:
        """One pose from close views of `centre` (3,), each with a zoom and a roll."""
        views = [self.close_view(centre, zoom, roll) for zoom, roll in looks]
        return self._solve(camera, views, self._see_closely(frame, camera, views))

    def close_view(self, centre: np.ndarray, zoom: float = 1.0, roll: float = 0.0) -> View:
        return look_view(centre, self.part.diameter, self.optics.size, self.optics.span * zoom, roll)

    def see(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        """The network's outputs for views of one size. The masks show only this part."""
        seen, own = self._outputs(frame, camera, views) if views else [], self.parts.index(self.part)
        return [maps if maps.part is None else replace(maps, mask=maps.mask * (maps.part == own)) for maps in seen]

    def _outputs(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        inputs = self.optics.inputs
        require(
            inputs == "rgb" or self._depth is not None,
            f"The encoder was trained on {inputs}, and there is no depth image here. Use one trained on rgb.",
        )
        outputs = self._network(network_inputs(frame, camera, views, self._depth, inputs))
        return [Maps(*one) for one in zip(*outputs, strict=True)]

    def _see_closely(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        seen = self.see(frame, camera, views)
        return list(map(middle_part_only, views, seen)) if self.optics.crowded else seen

    def _solve(self, camera: Camera, views: Sequence[View], maps: Sequence[Maps]) -> Estimate | None:
        """One pose from the matches of all the views, gathered in the first."""
        main = views[0]
        cells = cell_centres(maps[0].mask.shape, STRIDE)
        matches = []
        for view, seen in zip(views, maps, strict=True):
            on = seen.mask > 0.5
            matches.append((seen.surface[on], main.project(view.rays(cells[on])), seen.mask[on] * seen.certainty[on]))
        points, pixels, weights = (np.concatenate(parts).astype(float) for parts in zip(*matches, strict=True))
        tolerance = _TOLERANCE * self.optics.size
        strict, symmetric = _SOLVER_STRICTNESS * tolerance, len(self.part.symmetries) > 1
        # Each view of a symmetric part may name another twin, so at first only one is asked.
        asked = slice(len(matches[0][0]) if symmetric else None)
        view_from_part = solve_pose(points[asked], pixels[asked], weights[asked], main.lens, strict)
        if symmetric and view_from_part is not None:
            points = np.concatenate(
                [match_twins(self.part, *match[:2], view_from_part, main.lens) for match in matches]
            )
            view_from_part = refine_pose(view_from_part, points, pixels, weights, main.lens, strict)
        if view_from_part is None or transform(view_from_part, self.probes)[:, 2].min() <= 0:
            return None
        errors = np.square(main.lens.project(transform(view_from_part, points)) - pixels).sum(axis=1)
        support = float(weights @ np.exp(-errors / (2 * tolerance**2))) / len(views)
        covered = np.unique(main.lens.project(transform(view_from_part, self.probes)) // STRIDE, axis=0)
        claimed = len(points) / len(views)
        # A pose that makes the part far smaller than the view was cut for explains its few cells too easily.
        expected = self.optics.span * self.optics.size
        size = main.lens.fx * self.part.diameter / transform(view_from_part, self.part.centre)[2]
        plausible = float(np.exp(-0.5 * (np.log(size / expected) / 0.5) ** 4))
        confidence = plausible * support / np.sqrt(claimed * max(claimed, len(covered)))
        gathered = Matches(main, maps[0].mask, points, pixels, weights / len(views), strict)
        return Estimate(
            rigid(main.camera_from_view) @ view_from_part, float(confidence), self.part.object_id, gathered, camera
        )
