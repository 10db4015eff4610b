"""Notices depth that grossly disagrees with the colour image, before it can move a pose."""

import numpy as np

from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.runtime.pose.depth_fit import MIN_DEPTH_READINGS, depth_at
from perception.runtime.pose.estimate import Estimate

_MAX_DISTANCE_RATIO = 1.25  # Either way. The distance from colour is seldom 10% off, even under heavy occlusion.

_MAX_POINTS = 150
_RELIEF_TOLERANCE = 0.05  # Diameters by which a reading may depart from the part's shape.
_GOOD_AGREEMENT = 0.8  # The fraction of the readings within that tolerance.
_POOR_AGREEMENT = 0.3
_CLEARLY_BETTER = 0.15  # A difference of two such fractions.
_BETTER_THAN_FLAT = 0.075
_SHIFTS = np.linspace(-0.6, 0.6, 21)  # Apparent diameters, along x and along y.
_MIN_SHIFT = 0.1  # Apparent diameters. An error in rotation can look like a smaller one.


def depth_conflict(depth: np.ndarray, estimate: Estimate, part: Part, checks_alignment: bool) -> str | None:
    """Returns why the depth (H, W), in metres, cannot belong to this estimate's frame, or None if it can."""
    correspondences = estimate.correspondences
    camera = estimate.camera
    camera_points = transform(estimate.camera_from_part, correspondences.points)
    pixels = camera.project(correspondences.view.rays(correspondences.pixels))
    expected = camera_points[:, 2]
    distance = np.median(expected)

    # These are the readings that `fit_depth` would use.
    readings = depth_at(pixels, depth)
    has_reading = readings > 0
    if has_reading.sum() < MIN_DEPTH_READINGS:
        return None
    ratio = np.median(readings[has_reading] / expected[has_reading])
    if not 1 / _MAX_DISTANCE_RATIO < ratio < _MAX_DISTANCE_RATIO:
        return (
            f"The depth puts the part {ratio * distance:.3g} m away, and its size in the image {distance:.3g} m. "
            "Check the depth's units, its alignment to the colour image, and the mesh's units."
        )

    errors = np.linalg.norm(correspondences.view.project(camera_points) - correspondences.pixels, axis=1)
    inliers = np.flatnonzero(errors < correspondences.inlier_threshold)
    if not checks_alignment or len(inliers) < MIN_DEPTH_READINGS:
        return None
    chosen = inliers[:: 1 + len(inliers) // _MAX_POINTS]
    apparent_diameter = np.array([camera.fx, camera.fy]) * part.diameter / distance
    shift = _better_shift(depth, pixels[chosen], expected[chosen], apparent_diameter, _RELIEF_TOLERANCE * part.diameter)
    if shift is None:
        return None
    return (
        f"The depth shows the part about {np.linalg.norm(shift):.0f} pixels from where the colour image does. "
        "Align the depth to the colour."
    )


def _agreement(readings: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    """The fraction (S,) of each row of `readings` (S, N) that has the shape of `expected` (N,), at any distance.

    Missing readings do not count. A row with too few of the others gets 0.
    """
    has_reading = readings > 0
    counts = has_reading.sum(axis=1)
    offsets = np.where(has_reading, readings - expected, np.inf)
    medians = np.take_along_axis(np.sort(offsets, axis=1), counts[:, None] // 2, axis=1)
    agreeing = np.abs(offsets - np.nan_to_num(medians, posinf=0)) < tolerance
    return agreeing.sum(axis=1) / np.maximum(counts, 1) * (counts >= MIN_DEPTH_READINGS)


def _better_shift(
    depth: np.ndarray, pixels: np.ndarray, expected: np.ndarray, apparent_diameter: np.ndarray, tolerance: float
) -> np.ndarray | None:
    """Returns the shift (2,) in pixels at which the depth clearly has the part's shape, if it lacks it at `pixels`."""
    readings = depth_at(pixels, depth)
    (unshifted,) = _agreement(readings[None], expected, tolerance)
    if unshifted >= _GOOD_AGREEMENT:
        return None
    shifts = np.stack(np.meshgrid(_SHIFTS, _SHIFTS), axis=-1).reshape(-1, 2) * apparent_diameter
    shifted_readings = depth_at(pixels + shifts[:, None], depth)
    covers_part = (shifted_readings > 0).sum(axis=1) >= _GOOD_AGREEMENT * (readings > 0).sum()
    shifted = _agreement(shifted_readings, expected, tolerance) * covers_part

    # The table beside a flat part has its shape too, so a shift must do better than any plane would.
    plane_terms = np.column_stack([pixels, np.ones(len(pixels))])
    plane = plane_terms @ np.linalg.lstsq(plane_terms, expected, rcond=None)[0]
    (flat,) = _agreement(plane[None], expected, tolerance)

    needed = max(_GOOD_AGREEMENT, unshifted + _CLEARLY_BETTER)
    if unshifted > _POOR_AGREEMENT:  # Below it, the readings are of no use even if they are the part's.
        needed = max(needed, flat + _BETTER_THAN_FLAT)
    best = shifts[shifted.argmax()]
    is_gross = np.linalg.norm(best / apparent_diameter) > _MIN_SHIFT
    return best if is_gross and shifted.max() > needed else None
