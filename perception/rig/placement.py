"""The pose in which a part rests on the board, from many photos of it.

The encoder gives only a rough pose. The accuracy comes from the board, which gives each photo's camera and the plane
that the part rests on, and from fitting the part's contour to the edges in all the photos at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.outline import silhouette
from perception.geometry.part import Part
from perception.geometry.poses import nearest_rotation, rigid, rotation_about_z, transform
from perception.geometry.raster import draw_depth
from perception.geometry.support import lay_on
from perception.geometry.symmetry import nearest_symmetric_pose, symmetric_poses
from perception.geometry.views import crop_view, cut_view
from perception.runtime.pose.edges import edge_residuals, estimate_edges, estimate_foreground

_BOARD_PLANE = np.array([0, 0, -1.0, 0])  # In the board's own frame, with the unit normal out of the paper.
_AGREEMENT_THRESHOLD = 0.25  # Diameters between two poses that count as the same.
_VOTING_POINTS = 16
_CROP_SIZE = 224  # Pixels.
_CROP_SPAN = 0.75  # The part's diameter, as a fraction of the crop's side.
_FINITE_DIFFERENCE = 1e-4  # Diameters or radians.
# Each row is a new rendering of the contour. It lists, for each Gauss-Newton step, the standard deviation in pixels of
# the window in which an edge is sought.
_SEARCH_SCHEDULE = (
    (6.0, 6.0, 4.0, 4.0, 3.0, 3.0),
    (3.0, 3.0, 2.0, 2.0, 1.5, 1.5),
    (2.0, 2.0, 1.5, 1.5, 1.0, 1.0),
)


class PosedImage(NamedTuple):
    """An image whose camera's pose is known from the board."""

    rgb: np.ndarray
    camera: Camera
    camera_from_board: np.ndarray


class _Contour(NamedTuple):
    """The part's contour in one image, and the evidence for edges along its normals."""

    image: PosedImage
    points: np.ndarray
    """(N, 3) metres, in the part's frame."""
    pixels: np.ndarray
    """(N, 2) where the points were when the contour was rendered."""
    normals: np.ndarray
    """(N, 2) unit vectors in the image."""
    edge_probabilities: np.ndarray
    """(N, offsets) of where along each normal the part ends."""

    def normal_offsets(self, board_from_part: np.ndarray) -> np.ndarray:
        """Returns the pixels (N,) by which another pose moves each point along its normal."""
        camera_from_part = self.image.camera_from_board @ board_from_part
        projected = self.image.camera.project(transform(camera_from_part, self.points))
        return ((projected - self.pixels) * self.normals).sum(axis=1)


def pose_distance(part: Part, points: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Returns the mean distance in metres between the part's points (N, 3) under two poses, up to its symmetries."""
    homogeneous = np.column_stack([points, np.ones(len(points))]).T
    displacements = (symmetric_poses(part, second, first) - first) @ homogeneous
    return float(np.linalg.norm(displacements, axis=1).mean(axis=1).min())


def consensus_pose(part: Part, points: np.ndarray, poses: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """Averages the largest group of poses `board_from_part` that agree, by their distance over the points (N, 3).

    Returns that pose, set to rest on the board, and the size of the group.
    """
    points = points[:_VOTING_POINTS]
    metres = np.array([[pose_distance(part, points, first, second) for second in poses] for first in poses])
    distances = metres / part.diameter
    medoid = int(np.minimum(distances, _AGREEMENT_THRESHOLD).sum(axis=1).argmin())
    agreeing = np.array(poses)[distances[medoid] < _AGREEMENT_THRESHOLD]
    aligned = np.array([nearest_symmetric_pose(part, pose, poses[medoid][:3, :3]) for pose in agreeing])

    rotation = nearest_rotation(aligned[:, :3, :3].sum(axis=0))
    centres = aligned[:, :3] @ np.append(part.centre, 1)
    translation = np.median(centres, axis=0) - rotation @ part.centre
    return lay_on(_BOARD_PLANE, part, rigid(rotation, translation)), len(aligned)


def crop_around_part(image: PosedImage, part: Part, board_from_part: np.ndarray) -> PosedImage:
    """Returns an undistorted crop, from a virtual camera that is turned towards the part."""
    centre = transform(image.camera_from_board @ board_from_part, part.centre)
    view = crop_view(centre, part.diameter, _CROP_SIZE, _CROP_SPAN)
    view_from_board = view.view_from_camera @ image.camera_from_board
    return PosedImage(cut_view(image.rgb, image.camera, view), view.intrinsics, view_from_board)


def fit_to_contours(part: Part, crops: Sequence[PosedImage], board_from_part: np.ndarray) -> np.ndarray:
    """Slides and turns a pose in the board's plane until the part's contour meets the edges in all the crops."""
    for search_widths in _SEARCH_SCHEDULE:
        rendered = [_render_contour(part, crop, board_from_part) for crop in crops]
        contours = [contour for contour in rendered if contour is not None]
        for search_width in search_widths:
            step = _gauss_newton_step(part, contours, board_from_part, search_width)
            board_from_part = _moved_in_plane(part, board_from_part, step)
    return board_from_part


def _render_contour(part: Part, image: PosedImage, board_from_part: np.ndarray) -> _Contour | None:
    """Returns None if no point of the contour is in the image."""
    camera_from_part = image.camera_from_board @ board_from_part
    points, normals = silhouette(part, camera_from_part, image.camera)
    if not len(points):
        return None
    pixels = image.camera.project(transform(camera_from_part, points))
    mask = (draw_depth(part.coarse, camera_from_part, image.camera) > 0).astype(np.float32)
    foreground_probabilities = estimate_foreground(image.rgb, mask)
    edge_probabilities = estimate_edges(image.rgb.astype(np.float32), foreground_probabilities, pixels, normals)
    return _Contour(image, points, pixels, normals, edge_probabilities)


def _gauss_newton_step(
    part: Part, contours: Sequence[_Contour], board_from_part: np.ndarray, search_width: float
) -> np.ndarray:
    """Returns the step (3,) for `_moved_in_plane` that brings the contours nearest to their edges."""
    perturbed_poses = [_moved_in_plane(part, board_from_part, step) for step in _FINITE_DIFFERENCE * np.eye(3)]
    rows = []
    for contour in contours:
        offsets = contour.normal_offsets(board_from_part)
        perturbed_offsets = np.array([contour.normal_offsets(pose) for pose in perturbed_poses])
        jacobian = (perturbed_offsets - offsets).T / _FINITE_DIFFERENCE
        residuals, weights = edge_residuals(contour.edge_probabilities, offsets, search_width)
        rows.append(np.column_stack([jacobian, residuals]) * np.sqrt(weights)[:, None])
    damping = np.eye(3, 4)  # It keeps a round part from spinning.
    system = np.vstack([*rows, damping])
    return np.linalg.lstsq(system[:, :3], system[:, 3], rcond=None)[0]


def _moved_in_plane(part: Part, board_from_part: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Applies a step (3,): shifts along the board's x and y in diameters, and radians about the part's centre."""
    centre = transform(board_from_part, part.centre)
    rotation = rotation_about_z(step[2])
    shift = np.append(step[:2], 0) * part.diameter
    return rigid(rotation, centre - rotation @ centre + shift) @ board_from_part
