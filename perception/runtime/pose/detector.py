"""Detects the part by Hough voting.

Each foreground pixel of a feature map votes for the part's centre and apparent size. The true size is known, so that
is a vote for a 3D point. The clusters of these votes are the detections.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.views import SIZE_MULTIPLE, View, whole_view
from perception.runtime.pose.maps import STRIDE, InputSpec, Maps

_SMALLEST_PART_FRACTION = 1 / 18  # The smallest apparent diameter that is searched for, over the frame's longer side.
_SMALL_PART_DISTANCE = 0.7  # Metres. A part that would look smaller from here is still searched for.
_MAX_ENLARGEMENT = 1.5
_LARGEST_LEVEL = 1600  # Pixels along its longer side. It bounds the memory.
_PYRAMID_RATIO = 0.55  # The size of each level, over that of the one before.
_SMALLEST_LEVEL = 0.9  # A level's longer side, over a crop's.

_MAX_VOTES = 200  # From each view.
_MAX_VOTES_CROWDED = 700
_MIN_VOTING_PROBABILITY = 0.1  # Of the mask.

_LATERAL_BANDWIDTH = 0.15  # Of the clustering kernel across the line of sight, in diameters.
_LOG_DISTANCE_BANDWIDTH = 0.25  # And along it.
_SUPPRESSION_AFFINITY = 0.05  # A vote with this kernel value to a cluster's mode belongs to that cluster.
_MIN_CLUSTER_WEIGHT_CROWDED = 0.015  # A lighter cluster is a stray vote, and not worth a crop.

_SEGMENTATION_SPAN = 0.55  # The middle of the apparent diameters in training, over a crop's side.
_CENTRAL_VOTE_RADIUS = 0.2  # Diameters. A pixel that votes further from a crop's middle is another instance's.


class _PileSettings(NamedTuple):
    min_voting_probability: float
    suppression_affinity: float
    """Higher than for one instance, since in a pile the neighbours are close."""


def _pile_settings(maps: Maps) -> _PileSettings:
    """Instance masks tell neighbours apart in the crops, so an encoder that has them can afford more candidates."""
    return _PileSettings(0.5, 0.3) if maps.instance_masks is None else _PileSettings(0.2, 0.6)


def search_views(camera: Camera, input_spec: InputSpec, diameter: float = math.inf) -> list[View]:
    """Returns an image pyramid of the whole frame, the finest level first.

    In one of the levels, the part has an apparent size that the network was trained on. A small `diameter`, in metres,
    adds finer levels.
    """
    frame_side = max(camera.width, camera.height)
    side = min(input_spec.smallest / _SMALLEST_PART_FRACTION, frame_side)  # Enlarging the frame shows nothing new.
    # A part of very few pixels is enlarged all the same, since the network has seen none so small.
    small_part_zoom = input_spec.smallest / (camera.fx * diameter / _SMALL_PART_DISTANCE)
    small_part_side = min(small_part_zoom, _MAX_ENLARGEMENT) * frame_side
    side = max(side, min(small_part_side, _LARGEST_LEVEL))
    views: list[View] = []
    while not views or side > _SMALLEST_LEVEL * input_spec.size:
        views.append(whole_view(camera, side / frame_side))
        side *= _PYRAMID_RATIO
    return views


def half_of(view: View, right: bool, input_spec: InputSpec) -> View:
    """Returns the left or the right half of a pyramid level.

    The halves overlap by the size of the largest part that is too small for the next level.
    """
    intrinsics = view.intrinsics
    overlap = input_spec.smallest / _PYRAMID_RATIO
    padded_width = math.ceil((intrinsics.width + overlap) / 2 / SIZE_MULTIPLE) * SIZE_MULTIPLE
    width = min(intrinsics.width, padded_width)
    left = intrinsics.width - width if right else 0
    return replace(view, intrinsics=intrinsics.window(left, 0, width, intrinsics.height))


class _Votes(NamedTuple):
    centres: np.ndarray
    """(N, 3) metres, in the camera frame."""
    weights: np.ndarray
    """(N,) For one instance, they sum to about its visible area over its apparent diameter squared."""


def _cast_votes(view: View, maps: Maps, diameter: float, crowded: bool) -> _Votes:
    probabilities = maps.mask.ravel()
    if crowded:  # The most confident pixels would all be on a few of the instances, so take an even sample.
        foreground = np.flatnonzero(probabilities > _pile_settings(maps).min_voting_probability)
        subsampling = 1 + len(foreground) // _MAX_VOTES_CROWDED
        voters = foreground[::subsampling]
    else:
        most_confident = np.argsort(-probabilities)[:_MAX_VOTES]
        subsampling = 1
        voters = most_confident[probabilities[most_confident] > _MIN_VOTING_PROBABILITY]
    apparent_sizes = maps.size.ravel()[voters].astype(float)
    rays = view.rays(maps.centre.reshape(-1, 2)[voters])
    depths = view.intrinsics.fx * diameter / apparent_sizes
    weights = subsampling * np.square(probabilities[voters] * STRIDE / apparent_sizes)
    return _Votes(rays * depths[:, None], weights)


def _affinities(centres: np.ndarray, diameter: float) -> np.ndarray:
    """Returns a Gaussian kernel (N, N) between votes (N, 3). It is wider along the line of sight, as their noise is."""
    distances = np.linalg.norm(centres, axis=1)
    directions = centres / distances[:, None]
    squared_chords = 2 - (2 * directions) @ directions.T
    squared_lateral = np.square(distances[:, None] / diameter) * squared_chords
    squared_log_ratios = np.square(np.log(distances[:, None] / distances))
    lateral_term = squared_lateral / (2 * _LATERAL_BANDWIDTH**2)
    distance_term = squared_log_ratios / (2 * _LOG_DISTANCE_BANDWIDTH**2)
    return np.exp(-lateral_term - distance_term)


def cluster_votes(
    views: Sequence[View], maps: Sequence[Maps], diameter: float, max_clusters: int, crowded: bool = False
) -> list[np.ndarray]:
    """Returns the centres (3,) of the detected instances in the camera frame, the strongest first.

    It repeatedly picks the vote with the highest kernel density, takes one mean-shift step from there, and removes the
    votes around it.
    """
    votes = [_cast_votes(view, view_maps, diameter, crowded) for view, view_maps in zip(views, maps, strict=True)]
    centres = np.concatenate([view_votes.centres for view_votes in votes])
    weights = np.concatenate([view_votes.weights for view_votes in votes])
    affinities = _affinities(centres, diameter)
    suppression_affinity = _pile_settings(maps[0]).suppression_affinity if crowded else _SUPPRESSION_AFFINITY

    clusters: list[np.ndarray] = []
    while len(clusters) < max_clusters and weights.any():
        densities = (affinities @ weights) * (weights > 0)
        affinity_to_mode = affinities[np.argmax(densities)]
        if crowded and affinity_to_mode @ weights < _MIN_CLUSTER_WEIGHT_CROWDED:
            break
        clusters.append(np.average(centres, axis=0, weights=affinity_to_mode * weights))
        weights = weights * (affinity_to_mode < suppression_affinity)
    return clusters


def best_pyramid_level(maps: Sequence[Maps], input_spec: InputSpec) -> int:
    """Returns the index of the level in which the parts' apparent size is nearest the middle of the trained range."""
    mean_sizes = np.array([np.average(level.size, weights=(level.mask > 0.5) + 1e-6) for level in maps])
    log_ratios = np.log(mean_sizes / (_SEGMENTATION_SPAN * input_spec.size))
    return int(np.abs(log_ratios).argmin())


def keep_central_instance(view: View, maps: Maps) -> Maps:
    """Fades out the visible masks at the pixels that do not vote for the middle of a crop."""
    vote_offsets = np.linalg.norm(maps.centre - (view.intrinsics.cx, view.intrinsics.cy), axis=-1)
    relative_offsets = vote_offsets / (_CENTRAL_VOTE_RADIUS * maps.size)
    return _scale_visible_masks(maps, np.exp(-0.5 * relative_offsets**4))


def keep_part(maps: Maps, part_index: int) -> Maps:
    """Clears the visible masks where the network sees another of its parts."""
    return _scale_visible_masks(maps, np.asarray(maps.part) == part_index)


def _scale_visible_masks(maps: Maps, factors: np.ndarray) -> Maps:
    """`factors` (h, w) has one for each feature-map pixel."""
    instance_masks = maps.instance_masks
    if instance_masks is not None:
        visible, amodal = instance_masks
        instance_masks = np.array([visible * factors.repeat(STRIDE, axis=0).repeat(STRIDE, axis=1), amodal])
    return replace(maps, mask=maps.mask * factors, instance_masks=instance_masks)
