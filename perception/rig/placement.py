"""Where a part rests on the board, from many photos of it.

The encoder says only roughly how it lies. The pose then comes from the board, which gives each photo's camera and the
plane that the part rests on, and from the part's outline in all the photos at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.outline import silhouette
from perception.geometry.part import Part
from perception.geometry.poses import invert, nearest_rotation, rigid, rotation_about_z, transform
from perception.geometry.raster import draw_depth
from perception.geometry.support import lay_on
from perception.geometry.views import crop_view, cut_view
from perception.runtime.pose.contour import colour_chances, edge_chances, edge_pulls

_BOARD = np.array([0, 0, -1.0, 0])  # As a unit plane, in its own frame.
_AGREEING = 0.25  # Diameters.
_SIDE, _SPAN = 224, 0.75
_SPREADS = ((6.0, 4.0, 3.0), (3.0, 2.0, 1.5), (2.0, 1.5, 1.0))  # Pixels, for each drawing of the outline.


class Sight(NamedTuple):
    rgb: np.ndarray
    camera: Camera
    camera_from_board: np.ndarray


def distance(part: Part, probes: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Metres between where two poses put the points (N, 3), on average, for the nearest twin."""
    points = np.column_stack([probes, np.ones(len(probes))]).T
    return float(np.linalg.norm((second @ part.symmetries - first) @ points, axis=1).mean(axis=1).min())


def consensus(part: Part, probes: np.ndarray, guesses: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """The mean of the largest group of poses `board_from_part` that agree, resting on the board; and its size."""
    gaps = np.array([[distance(part, probes[:16], one, other) for other in guesses] for one in guesses]) / part.diameter
    leader = int(np.minimum(gaps, _AGREEING).sum(axis=1).argmin())
    twins = np.array(guesses)[gaps[leader] < _AGREEING, None] @ part.symmetries
    nearest = np.einsum("nsij,ij->ns", twins[..., :3, :3], guesses[leader][:3, :3]).argmax(axis=1)
    group = twins[np.arange(len(twins)), nearest]
    rotation, centre = nearest_rotation(group[:, :3, :3].sum(axis=0)), group[:, :3] @ np.append(part.centre, 1)
    return lay_on(_BOARD, part, rigid(rotation, np.median(centre, axis=0) - rotation @ part.centre)), len(group)


def _slid(part: Part, board_from_part: np.ndarray, step: np.ndarray) -> np.ndarray:
    """By x and y in diameters, and a turn about the part's centre."""
    centre, turn = transform(board_from_part, part.centre), rotation_about_z(step[2])
    return rigid(turn, centre - turn @ centre + np.append(step[:2], 0) * part.diameter) @ board_from_part


def close_up(sight: Sight, part: Part, board_from_part: np.ndarray) -> Sight:
    """Only the part's surroundings, undistorted."""
    view = crop_view(transform(sight.camera_from_board @ board_from_part, part.centre), part.diameter, _SIDE, _SPAN)
    turned = invert(rigid(view.camera_from_view)) @ sight.camera_from_board
    return Sight(cut_view(sight.rgb, sight.camera, view), view.lens, turned)


def fit_outlines(part: Part, close_ups: Sequence[Sight], board_from_part: np.ndarray) -> np.ndarray:
    """The pose, slid and turned on the board until its outline meets the photos' edges."""
    pose, nudges = board_from_part, 1e-4 * np.eye(3)
    for spreads in _SPREADS:
        edges = []
        for rgb, lens, camera_from_board in close_ups:
            outline, normals = silhouette(part, camera_from_board @ pose, lens)
            if len(outline):
                mask = (draw_depth(part.coarse, camera_from_board @ pose, lens) > 0).astype(np.float32)
                starts = lens.project(transform(camera_from_board @ pose, outline))
                chances = edge_chances(rgb.astype(np.float32), colour_chances(rgb, mask), starts, normals)
                edges.append((lens, camera_from_board, outline, normals, starts, chances))
        for spread in np.repeat(spreads, 2):
            tried, rows = [pose, *(_slid(part, pose, it) for it in nudges)], []
            for lens, camera_from_board, outline, normals, starts, chances in edges:
                here, *nudged = (
                    ((lens.project(transform(camera_from_board @ it, outline)) - starts) * normals).sum(axis=1)
                    for it in tried
                )
                gaps, trust = edge_pulls(chances, here, spread)
                rows.append(np.column_stack([(np.array(nudged) - here).T / 1e-4, gaps]) * np.sqrt(trust)[:, None])
            system = np.vstack([*rows, np.eye(3, 4)])  # The last rows keep a round part from spinning.
            pose = _slid(part, pose, np.linalg.lstsq(system[:, :3], system[:, 3], rcond=None)[0])
    return pose
