"""The visuomotor encoder's supervised losses. A batch holds these targets, for B images, K keypoints and L labels:

masks: (B, K, h, w) how much of each feature-map pixel the keypoint's object covers.
keypoints: (B, K, 2) image pixels, or NaN if the keypoint is absent.
is_known: (B, K) whether that keypoint and its mask are labelled.
labels: (B, L) in their own units, or NaN.
thumbnail: (B, H/8, W/8, 3) uint8: the image before its colours were augmented.
"""

import torch
from torch import Tensor
from torch.nn import functional

from perception.encoder.pose import pixel_centres_of
from perception.encoder.visuomotor import Prediction, VisuomotorEncoder
from perception.runtime.pose.maps import STRIDE

_HEATMAP_SIGMA = 0.6 * STRIDE  # Pixels.
_HEATMAP_WEIGHT = 0.5
_HUBER_THRESHOLD = 0.1  # Feature-map pixels for positions, and standard deviations for labels.
_MASK_WEIGHT = 5.0
_LABEL_WEIGHT = 2.0
_RECONSTRUCTION_WEIGHT = 100.0


def visuomotor_losses(encoder: VisuomotorEncoder, features: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weighted losses by name, from the decoder's features (B, h, w, width) of the labelled images."""
    prediction = encoder.predict(features, batch["keypoints"])
    losses: dict[str, Tensor] = {}
    if encoder.num_labelled_keypoints:
        losses |= _keypoint_losses(prediction, pixel_centres_of(features).flatten(0, 1), batch)
    if encoder.spec.label_names:
        targets = (batch["labels"] - encoder.label_mean) / encoder.label_scale
        errors = functional.smooth_l1_loss(
            prediction.labels, targets.nan_to_num(), reduction="none", beta=_HUBER_THRESHOLD
        )
        losses["labels"] = _LABEL_WEIGHT * _weighted_mean(errors, ~targets.isnan())
    if encoder.reconstruction_head is not None:
        # As in the deep spatial autoencoder (Finn et al., 2016), the keypoints must explain what differs among frames.
        thumbnails = batch["thumbnail"].flatten(1) / 255
        reconstructions = encoder.reconstruction_head(prediction.features)
        errors = reconstructions - thumbnails
        losses["reconstruction"] = _RECONSTRUCTION_WEIGHT * (errors - errors.mean(dim=0)).square().mean()
    return losses


def heatmap_targets(keypoints: Tensor, centres: Tensor) -> Tensor:
    """Returns a Gaussian (B, K, P) that sums to 1 around each keypoint (B, K, 2), or zeros if it is absent.

    `centres` is (P, 2), the feature-map pixels in the image.
    """
    squared_distances = (centres - keypoints.nan_to_num()[:, :, None]).square().sum(dim=3)
    is_present = ~keypoints[..., :1].isnan()
    return (-squared_distances / (2 * _HEATMAP_SIGMA**2)).softmax(dim=2) * is_present


def _keypoint_losses(prediction: Prediction, centres: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    keypoints = batch["keypoints"]
    is_known = batch["is_known"]
    count = keypoints.shape[1]
    is_absent = keypoints[..., 0].isnan()
    heatmaps = heatmap_targets(keypoints, centres)
    targets = torch.cat([heatmaps, is_absent[..., None].to(heatmaps)], dim=2)
    cross_entropy = -(targets * prediction.log_heatmaps[:, :count]).sum(dim=2)

    # Every pixel near a keypoint must vote for it, and so must their weighted mean, which is the output.
    positions = keypoints.nan_to_num()
    vote_errors = (_position_error(prediction.votes[:, :count], positions[:, :, None]) * heatmaps).sum(dim=2)
    position_errors = vote_errors + _position_error(prediction.keypoints[:, :count], positions)
    mask_errors = functional.binary_cross_entropy_with_logits(prediction.mask_logits, batch["masks"], reduction="none")
    return {
        "heatmap": _HEATMAP_WEIGHT * _weighted_mean(cross_entropy, is_known),
        "position": _weighted_mean(position_errors, is_known & ~is_absent),
        "mask": _MASK_WEIGHT * _weighted_mean(mask_errors.mean(dim=(2, 3)), is_known),
    }


def _position_error(predicted: Tensor, true: Tensor) -> Tensor:
    """Returns (...) for positions (..., 2) in image pixels."""
    offsets = (predicted - true) / STRIDE
    errors = functional.smooth_l1_loss(offsets, torch.zeros_like(offsets), reduction="none", beta=_HUBER_THRESHOLD)
    return errors.sum(dim=-1)


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
