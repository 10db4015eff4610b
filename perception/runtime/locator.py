"""From a raw frame to a pose: find, look, PnP. Training, scoring and the robot share this one chain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from perception.errors import require
from perception.formats.cameras import check_frame_size
from perception.geometry.camera import Camera, cell_centres
from perception.geometry.part import Part
from perception.geometry.pnp import refine_pose, solve_pose
from perception.geometry.poses import rigid, transform
from perception.geometry.support import rest_on, unit_plane
from perception.geometry.symmetry import match_twins
from perception.geometry.views import View, look_view
from perception.runtime.contour import Matches, fit_contour
from perception.runtime.finder import likely_centres, search_views
from perception.runtime.maps import STRIDE, Maps, Network, Optics, network_inputs

MIN_CONFIDENCE = 0.2
"""Below this, an estimate is not reported by default."""
_CANDIDATES = 4
_TOLERANCE = 1 / 28  # Of a view's side: how far off a match may be and still count.
_SOLVER_STRICTNESS = 0.6  # The pose rests on the best matches; its confidence counts the fair ones too.
# Zoom and roll of the last looks. Their cells fall on different points, and their errors partly cancel.
_LAST_LOOKS = ((1.05, 0.0), (1.14, 0.17), (1.14, -0.17), (0.98, 0.08), (0.98, -0.08))


@dataclass(frozen=True)
class Estimate:
    camera_from_part: np.ndarray
    """(4, 4), metres, of the mesh in its own origin and axes."""
    confidence: float
    """0 to 1: how much of the part is seen and agrees with the pose. Not a calibrated probability."""
    matches: Matches

    @property
    def view(self) -> View:
        """A close view of the part."""
        return self.matches.view


class Locator:
    def __init__(self, network: Network, part: Part, optics: Optics) -> None:
        self._network, self.part, self.optics = network, part, optics
        self.probes = part.surface_points(256, np.random.default_rng(0))  # Fixed, so that poses repeat.

    def locate(
        self,
        frame: np.ndarray,
        camera: Camera,
        min_confidence: float = MIN_CONFIDENCE,
        plane: Sequence[float] | None = None,
    ) -> Estimate | None:
        """The part's pose in `frame`, (H, W, 3) uint8 RGB, or None if it is not found.

        `plane` is a table that it may lie on: a, b, c, d of ax + by + cz + d = 0, in the camera's frame, in metres.
        """
        table = None if plane is None else unit_plane(plane)
        best = self.settle(frame, camera, self.guesses(frame, camera), min_confidence)
        if best is None or table is None:
            return best
        return replace(best, camera_from_part=rest_on(table, self.part, best.camera_from_part))

    def guesses(self, frame: np.ndarray, camera: Camera) -> list[Estimate]:
        """A rough pose for each place that looks like the part, the likeliest first."""
        require(
            frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3,
            f"The frame is {frame.dtype} {frame.shape}. Give (height, width, 3) uint8 RGB.",
        )
        check_frame_size(frame, camera, "The frame")
        diameter = self.part.diameter
        wide = search_views(camera, self.optics)
        centres = likely_centres(wide, [self.see(frame, camera, [view])[0] for view in wide], diameter, _CANDIDATES)
        views = [self.close_view(centre) for centre in centres]
        # The wide views place the part roughly; a first look centres it.
        views = [
            self.close_view(centre)
            for view, maps in zip(views, self.see(frame, camera, views), strict=True)
            for centre in likely_centres([view], [maps], diameter, 1)
        ]
        guesses = [
            self._solve([view], [maps]) for view, maps in zip(views, self.see(frame, camera, views), strict=True)
        ]
        return sorted(filter(None, guesses), key=lambda guess: -guess.confidence)

    def settle(
        self, frame: np.ndarray, camera: Camera, guesses: Sequence[Estimate], min_confidence: float = MIN_CONFIDENCE
    ) -> Estimate | None:
        """The first of the guesses, made exact."""
        if not guesses:
            return None
        best = guesses[0]
        last = self.look(frame, camera, transform(best.camera_from_part, self.part.centre), _LAST_LOOKS)
        if last is not None and last.confidence > best.confidence / 2:
            best = last
        if best.confidence < min_confidence:
            return None
        pose = fit_contour(frame, camera, self.part, best.camera_from_part, best.matches)
        return replace(best, camera_from_part=pose)

    def look(
        self, frame: np.ndarray, camera: Camera, centre: np.ndarray, looks: Sequence[tuple[float, float]]
    ) -> Estimate | None:
        """One pose from close views of `centre` (3,), each with a zoom and a roll."""
        views = [self.close_view(centre, zoom, roll) for zoom, roll in looks]
        return self._solve(views, self.see(frame, camera, views))

    def close_view(self, centre: np.ndarray, zoom: float = 1.0, roll: float = 0.0) -> View:
        return look_view(centre, self.part.diameter, self.optics.size, self.optics.span * zoom, roll)

    def see(self, frame: np.ndarray, camera: Camera, views: Sequence[View]) -> list[Maps]:
        """The network's outputs for views of one size."""
        if not views:
            return []
        return [Maps(*one) for one in zip(*self._network(network_inputs(frame, camera, views)), strict=True)]

    def _solve(self, views: Sequence[View], maps: Sequence[Maps]) -> Estimate | None:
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
        return Estimate(rigid(main.camera_from_view) @ view_from_part, float(confidence), gathered)
