"""A visuomotor encoder's estimates in unlabelled photos, and how far they can be trusted.

Each photo is encoded under several augmentations. An estimate is trusted if they agree on it, and, for a fixed camera,
if it puts the part where something has moved. The mean confidence is also the label-free score.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perception.data.augment import AugmentConfig, recolour, to_float
from perception.data.frame_photos import FramePhoto
from perception.data.frames import shift_image
from perception.encoder.depth import depth_planes
from perception.encoder.visuomotor import Prediction, VisuomotorEncoder

_VIEW_SHIFTS = ((0, 0), (2, 1), (-1, 2), (1, -1))  # Pixels. Each lies differently on the stride-4 grid.
_NO_SHIFT = np.zeros(2, int)
_PHOTOS_PER_BATCH = 32
_POSITION_TOLERANCE = 2.0  # Pixels of disagreement between views, at which the confidence falls to 1/e.
_LABEL_TOLERANCE = 0.3  # The same for other outputs, as a fraction of their spread over the photos.
_MIN_OUTPUT_NOISE = 1e-3
_FOREGROUND_MARGIN = 3  # Pixels.


@dataclass(frozen=True)
class FramePseudoLabel:
    """The estimate in one photo, for K labelled keypoints and L labels."""

    keypoints: np.ndarray
    """(K, 2) pixels."""
    presence: np.ndarray
    """(K,) the encoder's own probability that each is there."""
    keypoint_confidence: np.ndarray
    """(K,) from 0 to 1."""
    masks: np.ndarray
    """(K, h, w) probabilities on the feature map."""
    labels: np.ndarray
    """(L,) in their own units."""
    confidence: float
    """From 0 to 1: that of the first keypoint, or else that of the labels, or else that of the features."""

    def full_size_masks(self, image_shape: tuple[int, ...]) -> np.ndarray:
        """Returns (K, H, W) probabilities."""
        masks = [cv2.resize(mask, image_shape[1::-1]) for mask in self.masks]
        return np.array(masks, np.float32).reshape(-1, *image_shape[:2])

    def to_stored(self) -> tuple[Tensor | float, ...]:
        arrays = (self.keypoints, self.presence, self.keypoint_confidence, self.masks, self.labels)
        return (self.confidence, *(torch.tensor(array) for array in arrays))

    @classmethod
    def from_stored(cls, confidence: float, *tensors: Tensor) -> Self:
        keypoints, presence, keypoint_confidence, masks, labels = [tensor.numpy() for tensor in tensors]
        return cls(keypoints, presence, keypoint_confidence, masks, labels, confidence)


class _Views(NamedTuple):
    """The outputs for V views of N photos."""

    keypoints: np.ndarray
    """(V, N, K, 2) pixels of the unshifted photo."""
    presence: np.ndarray
    """(V, N, K)"""
    outputs: np.ndarray
    """(V, N, any) the standardized labels, or the features if there are none."""
    masks: np.ndarray
    """(N, K, h, w) in the first view, which is the photo itself."""


def label_frames(encoder: VisuomotorEncoder, photos: Sequence[FramePhoto]) -> list[FramePseudoLabel]:
    """Returns an estimate for each photo. The augmentations are always the same, so that scores can be compared."""
    if not photos:
        return []
    was_training = encoder.training
    encoder.eval()
    views = _encode_views(encoder, photos)
    encoder.train(was_training)

    keypoints = np.median(views.keypoints, axis=0)
    disagreement = np.linalg.norm(views.keypoints - keypoints, axis=3).mean(axis=0)
    presence = views.presence.mean(axis=0)
    keypoint_confidence = presence * np.exp(-np.square(disagreement / _POSITION_TOLERANCE))
    outputs = views.outputs.mean(axis=0)
    # Relative to the spread over the photos, or an encoder that gave one answer to all would be trusted most.
    output_noise = np.sqrt(views.outputs.var(axis=0).mean(axis=1)) + _MIN_OUTPUT_NOISE
    output_spread = np.sqrt(outputs.var(axis=0).mean()) + _MIN_OUTPUT_NOISE
    output_confidence = np.exp(-np.square(output_noise / (_LABEL_TOLERANCE * output_spread)))

    num_labels = len(encoder.spec.label_names)
    labels = outputs[:, :num_labels] * encoder.label_scale.cpu().numpy() + encoder.label_mean.cpu().numpy()
    pseudo_labels = []
    for index, photo in enumerate(photos):
        confidence = output_confidence[index]
        if encoder.num_labelled_keypoints:
            if not is_on_what_moved(keypoints[index, 0], photo):
                keypoint_confidence[index, 0] = 0
            confidence = keypoint_confidence[index, 0]
        pseudo_labels.append(
            FramePseudoLabel(
                keypoints=keypoints[index],
                presence=presence[index],
                keypoint_confidence=keypoint_confidence[index],
                masks=views.masks[index],
                labels=labels[index],
                confidence=float(confidence),
            )
        )
    return pseudo_labels


def is_on_what_moved(keypoint: np.ndarray, photo: FramePhoto) -> bool:
    """Whether a keypoint (2,) lies on the photo's foreground. It is true if that is not known."""
    moving = photo.moving_pixels
    if moving is None:
        return True
    offsets = np.argwhere(moving)[:, ::-1] - keypoint
    return bool(np.linalg.norm(offsets, axis=1).min() <= _FOREGROUND_MARGIN)


@torch.no_grad()
def _encode_views(encoder: VisuomotorEncoder, photos: Sequence[FramePhoto]) -> _Views:
    count = encoder.num_labelled_keypoints
    # Only keypoints can be shifted back. Other outputs may be positions too, so their views differ in colour alone.
    can_shift = encoder.spec.workcell is not None or (count > 0 and not encoder.spec.label_names)
    generator = torch.Generator(encoder.label_mean.device).manual_seed(0)
    keypoints = []
    presence = []
    outputs = []
    masks = []
    for view, view_shift in enumerate(_VIEW_SHIFTS):
        shift = np.array(view_shift) * can_shift
        for start in range(0, len(photos), _PHOTOS_PER_BATCH):
            batch = photos[start : start + _PHOTOS_PER_BATCH]
            prediction = predict_photos(encoder, batch, shift, generator if view else None)
            keypoints.append(prediction.keypoints[:, :count].cpu().numpy() - shift)
            presence.append(prediction.presence[:, :count].cpu().numpy())
            outputs.append((prediction.labels if encoder.spec.label_names else prediction.features).cpu().numpy())
            if view == 0:
                masks.append(functional.sigmoid(prediction.mask_logits).cpu().numpy())

    def by_view(batches: list[np.ndarray]) -> np.ndarray:
        return np.array(np.split(np.concatenate(batches), len(_VIEW_SHIFTS)))

    return _Views(by_view(keypoints), by_view(presence), by_view(outputs), np.concatenate(masks))


def predict_photos(
    encoder: VisuomotorEncoder,
    photos: Sequence[FramePhoto],
    shift: np.ndarray = _NO_SHIFT,
    generator: torch.Generator | None = None,
) -> Prediction:
    """Runs the encoder on shifted photos. With a generator, their colours are augmented too."""
    device = encoder.label_mean.device
    images = to_float(torch.from_numpy(np.stack([shift_image(photo.rgb, shift) for photo in photos])).to(device))
    if generator is not None:
        images = recolour(images, AugmentConfig(), generator)
    depths = [shift_image(photo.depth, shift) for photo in photos if photo.depth is not None]
    planes = depth_planes(torch.from_numpy(np.stack(depths)).to(device)).permute(0, 3, 1, 2) if depths else None
    return encoder.predict(encoder(encoder.network_input(images, planes)).decoder)
