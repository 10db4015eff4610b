"""Where a part ends in an image: a distribution of the edge's position on a search line along each contour normal.

The image gradient says exactly where there are edges. Which of them is the part's is judged by the network's amodal
mask or, for an encoder without one, by colour histograms of the frame itself. All lengths are in pixels.
"""

import cv2
import numpy as np

from perception.geometry.outline import sample_along_normals

_BINS_PER_CHANNEL = 8
_MIN_FOREGROUND_MASK = 0.7  # The mask's probability above which a pixel enters the foreground's histogram.
_MAX_BACKGROUND_MASK = 0.3
_HISTOGRAM_FLOOR = 1e-4
_COLOUR_PROBABILITY_RANGE = (0.1, 0.9)  # No single pixel's colour is decisive.

_SEARCH_RADIUS = 14  # How far along a normal the edge is searched for, each way.
_REGION_LENGTH = 4  # How many pixels on each side of a possible edge are compared with the histograms.
_COLOUR_WEIGHT = 3.0  # In the log-likelihood of an edge. A third of it loses many poses of metal parts.
_GRADIENT_WEIGHT = 2.0
_OUTLIER_PROBABILITY = 0.1  # That an edge is not the part's.

_GRADIENT_WEIGHT_WITH_MASK = 2.0
_TEXTURE_WEIGHT = 0.3  # Neighbouring samples are far from independent.
_EDGE_HALF_WIDTH = 2.5  # In the pixels of the frame or of the image, whichever are larger.
_SURELY_INSIDE = 0.85  # A probability of the amodal mask.
_SURELY_OUTSIDE = 0.1
_MIN_TEXTURE_VARIANCE = 0.05
_MIN_MASK_SLOPE = 1e-3  # The mask rules out no edge entirely.
_LINE_OFFSETS = np.arange(-_SEARCH_RADIUS - 1, _SEARCH_RADIUS + 1) + 0.5  # The possible edges lie between these.


def _colour_histogram(colour_bins: np.ndarray, region: np.ndarray) -> np.ndarray:
    counts = np.bincount(colour_bins[region], minlength=_BINS_PER_CHANNEL**3)
    return counts / max(region.sum(), 1) + _HISTOGRAM_FLOOR


def estimate_foreground(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns each pixel's foreground probability (H, W) float32, judged by its colour alone.

    The histograms come from this image, (H, W, 3) uint8: the foreground's from inside the rough `mask` (H, W) of
    probabilities, and the background's from a band around it.
    """
    red, green, blue = np.moveaxis(image // (256 // _BINS_PER_CHANNEL), 2, 0)
    colour_bins = np.ravel_multi_index((red, green, blue), (_BINS_PER_CHANNEL,) * 3)
    kernel_side = 2 * _SEARCH_RADIUS + 1
    near_part = cv2.dilate((mask > 0.5).astype(np.uint8), np.ones((kernel_side, kernel_side), np.uint8)) > 0
    foreground = _colour_histogram(colour_bins, mask > _MIN_FOREGROUND_MASK)
    background = _colour_histogram(colour_bins, near_part & (mask < _MAX_BACKGROUND_MASK))
    posterior = (foreground / (foreground + background)).clip(*_COLOUR_PROBABILITY_RANGE)
    return posterior.astype(np.float32)[colour_bins]


def estimate_edges(
    image: np.ndarray, foreground_probability: np.ndarray, pixels: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Returns a distribution (N, 2 * _SEARCH_RADIUS + 1) of where the part ends on each search line.

    Args:
        image: (H, W, 3) float32.
        foreground_probability: (H, W), from `estimate_foreground`.
        pixels: (N, 2) the middle of each line.
        normals: (N, 2) its outward direction.
    """
    # The samples lie at half-integer offsets, and the possible edges between them.
    offsets = np.arange(-_SEARCH_RADIUS - _REGION_LENGTH, _SEARCH_RADIUS + _REGION_LENGTH) + 0.5

    # An edge should have foreground colours just before it, and background colours just after it.
    probabilities = sample_along_normals(foreground_probability, pixels, normals, offsets)
    log_probabilities = np.stack([np.log(probabilities), np.log1p(-probabilities)])
    windows = np.lib.stride_tricks.sliding_window_view(log_probabilities, _REGION_LENGTH, axis=2)
    log_foreground, log_background = windows.mean(axis=3)
    region_term = log_foreground[:, :-_REGION_LENGTH] + log_background[:, _REGION_LENGTH:]

    return _softmax(_COLOUR_WEIGHT * region_term + _GRADIENT_WEIGHT * _log_gradients(image, pixels, normals))


def estimate_edges_from_mask(
    image: np.ndarray,
    amodal_mask: np.ndarray,
    pixels: np.ndarray,
    normals: np.ndarray,
    visibility: np.ndarray,
    enlargement: float,
) -> np.ndarray:
    """Like `estimate_edges`, with the probabilities (H, W) of the amodal mask in place of colours.

    Those fall along a line as the edge's cumulative distribution does. Unlike colours, they are not misled by a dark
    rim or a shadow. The image counts as far as the contour's `visibility` (N,), from 0 to 1, allows.
    `enlargement` is the number of its pixels for each of the frame's, at least 1, and widens its edges.
    """
    probabilities = sample_along_normals(amodal_mask, pixels, normals, _LINE_OFFSETS)
    slopes = np.maximum(-np.diff(probabilities, axis=1), 0)
    log_gradients = _log_gradients(image, pixels, normals)
    # A wrong pose can be very far away, and its crop enlarged without limit.
    edge_half_width = int(min(_EDGE_HALF_WIDTH * enlargement, len(_LINE_OFFSETS)))
    inside_probs = probabilities[:, 1:] + slopes / 2
    texture_term = _texture_log_likelihoods(log_gradients, inside_probs, visibility, edge_half_width)
    image_term = _GRADIENT_WEIGHT_WITH_MASK * log_gradients + _TEXTURE_WEIGHT * texture_term
    return _softmax(np.log(slopes + _MIN_MASK_SLOPE) + visibility[:, None] * image_term)


def _texture_log_likelihoods(
    log_gradients: np.ndarray, inside_probs: np.ndarray, visibility: np.ndarray, edge_half_width: int
) -> np.ndarray:
    """For each possible edge (N, K): how well the gradients before it suit the part, and those after it the background.

    Each side's are taken to be normal, with the mean that this frame shows. So on a plain table, a highlight of a shiny
    part is not taken for its edge, and nor is the pattern of a cloth for that of a plain part.
    """
    means = []
    variance = _MIN_TEXTURE_VARIANCE
    for is_on_side in (inside_probs > _SURELY_INSIDE, inside_probs < _SURELY_OUTSIDE):
        weights = is_on_side * visibility[:, None] + 1e-6
        means.append(np.average(log_gradients, weights=weights))
        variance += np.average(np.square(log_gradients - means[-1]), weights=weights) / 2
    inside_mean, outside_mean = means
    log_ratios = (inside_mean - outside_mean) / variance * (log_gradients - (inside_mean + outside_mean) / 2)
    # The samples beside an edge share its own gradient, which would push it towards the plainer side. So each of them
    # counts for the side that suits it better.
    padding = ((0, 0), (edge_half_width + 1, edge_half_width))
    count = log_ratios.shape[1]
    against_inside = np.pad(np.minimum(log_ratios, 0), padding).cumsum(axis=1)[:, :count]
    for_inside = np.pad(np.maximum(log_ratios, 0), padding).cumsum(axis=1)[:, -count:]
    return against_inside + for_inside


def _log_gradients(image: np.ndarray, pixels: np.ndarray, normals: np.ndarray) -> np.ndarray:
    colours = sample_along_normals(image, pixels, normals, _LINE_OFFSETS)
    return np.log1p(np.linalg.norm(np.diff(colours, axis=1), axis=2))


def _softmax(log_likelihoods: np.ndarray) -> np.ndarray:
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    return likelihoods / likelihoods.sum(axis=1, keepdims=True)


def edge_residuals(edge_distributions: np.ndarray, offsets: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each contour point's residual (N,) in pixels along its normal, and the probability (N,) of an inlier.

    The residual is the expected distance to the edge, within a Gaussian window of `sigma` pixels around the point.
    `edge_distributions` come from `estimate_edges`, and `offsets` (N,) say where the points are on their search lines.
    """
    distances = np.arange(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1.0) - offsets[:, None]
    windowed = edge_distributions * np.exp(-0.5 * np.square(distances / sigma))
    mass = windowed.sum(axis=1) + 1e-9
    residuals = (windowed * distances).sum(axis=1) / mass
    return residuals, mass / (mass + _OUTLIER_PROBABILITY)
