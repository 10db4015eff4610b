"""The pose encoder's dense training targets, and its supervised losses.

Targets are on the (h, w) pixels of the feature map:

- `mask` (h, w): the fraction of the pixel that shows a part.
- `on_part` (h, w) bool: where the next three apply.
- `surface` (h, w, 3): the point of the part that is seen in the pixel, in the atlas. `Maps.surface` says where.
- `offset` (h, w, 2): from the pixel to the part's centre, in apparent diameters.
- `log_size` (h, w): the log of the apparent diameter over REFERENCE_SIZE.

A batch also holds `mask_weight` (h, w), the weight of each pixel in the mask loss, and `instance_masks` (H, W, 3)
uint8: the visible and the amodal mask of a crop's central instance, and the weight of their loss, all up to 255.
In training it holds `unlabelled_parts` (P,) bool too: the parts that an image may show without a label.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perception.encoder.batch_masks import true_indices
from perception.encoder.pose import REFERENCE_SIZE, PoseEncoder
from perception.encoder.surface import to_atlas
from perception.formats.bop import Frame
from perception.geometry.camera import pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, rotation_about_z, transform
from perception.geometry.symmetry import canonical_pose
from perception.runtime.pose.maps import STRIDE, mask_centroids, to_feature_map

_MIN_PART_COVERAGE = 0.4  # The fraction of a feature-map pixel above which it counts as on the part.
_MIN_CENTRAL_COVERAGE = 0.15  # Likewise for a crop's central instance, whose thin pieces must count too.
_INSTANCE_MASK_LOSS_WEIGHT = 11.0
_MASK_LOSS_WEIGHT = 6.0
_VOTE_LOSS_WEIGHT = 3.0
_CLASSIFIED_BACKGROUND_FRACTION = 0.1  # Of a batch's pixels. The rest have too low a mask to add much to its loss.


def blank_targets(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Returns targets that supervise only the `mask` (h, w)."""
    return {
        "mask": mask,
        "on_part": np.zeros(mask.shape, bool),
        "surface": np.zeros((*mask.shape, 3), np.float32),
        "offset": np.zeros((*mask.shape, 2), np.float32),
        "log_size": np.zeros(mask.shape, np.float32),
        "instance_masks": np.zeros((STRIDE * mask.shape[0], STRIDE * mask.shape[1], 3), np.uint8),
    }


def dense_targets(
    frame: Frame,
    parts: Sequence[Part],
    image_from_frame: np.ndarray,
    visible: np.ndarray,
    instance_masks: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Returns the targets for a training image that was cut from a labelled frame.

    Args:
        frame: With depth, and with each instance's pose and mask.
        parts: The encoder's parts.
        image_from_frame: (2, 3) the similarity transform from the frame's pixels to the image's.
        visible: (H, W) float32, the fraction of each of the image's pixels that still shows a part.
        instance_masks: That target, if the image is a crop of the frame's first instance or shows none.
    """
    mask = to_feature_map(visible)
    targets = blank_targets(mask)
    if instance_masks is not None:
        targets["instance_masks"] = instance_masks
    if not frame.instances:
        return targets

    camera = frame.camera
    object_ids = [part.object_id for part in parts]
    linear = image_from_frame[:, :2]
    shift = image_from_frame[:, 2]
    zoom = np.hypot(linear[0, 0], linear[0, 1])
    camera_roll = rotation_about_z(np.arctan2(linear[1, 0], linear[0, 0]))

    # Which point of each feature-map pixel is labelled, in the image and in the frame.
    image_pixels = pixel_centres(mask.shape, STRIDE)
    labelled_pixels = image_pixels
    is_covered = mask > _MIN_PART_COVERAGE
    if instance_masks is not None:
        central = instance_masks[..., 0] / np.float32(255)
        is_central = to_feature_map(central) > _MIN_CENTRAL_COVERAGE
        labelled_pixels = np.where(is_central[..., None], mask_centroids(central), image_pixels)
        is_covered |= is_central
    frame_pixels = (labelled_pixels - shift) @ np.linalg.inv(linear).T
    nearest_pixels = np.rint(frame_pixels).astype(int).clip(0, (camera.width - 1, camera.height - 1))
    columns = nearest_pixels[..., 0]
    rows = nearest_pixels[..., 1]

    for instance in frame.instances:
        part_index = object_ids.index(instance.object_id)
        part = parts[part_index]
        on_instance = is_covered & instance.visible[rows, columns]
        if not on_instance.any():
            continue

        # The exact ray through each point, with the nearest depth: any error lies along the line of sight.
        depths = frame.depth[rows[on_instance], columns[on_instance], None]
        points_in_camera = camera.rays(frame_pixels[on_instance]) * depths
        camera_from_part = canonical_pose(part, instance.camera_from_part, camera_roll)
        points_in_part = transform(invert(camera_from_part), points_in_camera)

        centre_in_camera = transform(camera_from_part, part.centre)
        centre_in_image = linear @ camera.project(centre_in_camera) + shift
        apparent_diameter = camera.fx * part.diameter / centre_in_camera[2] * zoom

        targets["on_part"] |= on_instance
        targets["surface"][on_instance] = to_atlas(points_in_part, parts, part_index)
        targets["offset"][on_instance] = (centre_in_image - image_pixels[on_instance]) / apparent_diameter
        targets["log_size"][on_instance] = np.log(apparent_diameter / REFERENCE_SIZE)
    return targets


def supervised_losses(encoder: PoseEncoder, feature_map: Tensor, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the `mask`, `votes` and `surface` losses, already weighted, for a feature map (B, h, w, C)."""
    votes = encoder.votes(feature_map)
    on_part = batch["on_part"]
    mask_weight = batch["mask_weight"]
    if len(encoder.parts) > 1 and "unlabelled_parts" in batch:
        mask_weight = mask_weight * (1 - _unlabelled_part_probs(encoder, feature_map, votes.mask_logit, batch))
    mask_loss = functional.binary_cross_entropy_with_logits(votes.mask_logit, batch["mask"], mask_weight)

    # Detection depends on wide views, in which few pixels are on the part. So each of theirs weighs more.
    part_pixel_counts = on_part.sum(dim=(1, 2), keepdim=True)
    vote_weights = on_part * part_pixel_counts.clamp(min=1).rsqrt()
    offset_errors = (votes.offset - batch["offset"]).abs().sum(dim=-1)
    size_errors = (votes.log_size - batch["log_size"]).abs()
    vote_errors = offset_errors + size_errors

    indices = true_indices(batch, "on_part")
    soft_labels = encoder.soft_labels(batch["surface"].flatten(0, 2).index_select(0, indices))
    surface_logits = encoder.surface_head(feature_map.flatten(0, 2).index_select(0, indices))
    surface_loss_sum = functional.cross_entropy(surface_logits, soft_labels, reduction="sum")
    return {
        "mask": _MASK_LOSS_WEIGHT * mask_loss,
        "votes": _VOTE_LOSS_WEIGHT * (vote_errors * vote_weights).sum() / vote_weights.sum().clamp(min=1),
        "surface": surface_loss_sum / max(len(soft_labels), 1),
    }


@torch.no_grad()
def _unlabelled_part_probs(
    encoder: PoseEncoder, feature_map: Tensor, mask_logit: Tensor, batch: Mapping[str, Tensor]
) -> Tensor:
    """Returns (B, h, w): the probability that a background pixel's class is a part for which its image has no label.

    Such a pixel may show that part, which the teacher missed. Taught as background, it would be missed for good.
    """
    unlabelled_parts = batch["unlabelled_parts"]
    is_doubtful = (batch["mask"] == 0) & unlabelled_parts.any(dim=1)[:, None, None]
    logits = mask_logit.masked_fill(~is_doubtful, -torch.inf).flatten()
    indices = logits.topk(int(_CLASSIFIED_BACKGROUND_FRACTION * len(logits))).indices
    point_probs = encoder.surface_head(feature_map.flatten(0, 2)[indices]).softmax(dim=-1)
    part_probs = point_probs.unflatten(-1, (len(encoder.parts), -1)).sum(dim=-1)
    image_indices = indices // mask_logit[0].numel()
    probs = (part_probs * unlabelled_parts[image_indices]).sum(dim=-1)
    return probs.new_zeros(len(logits)).scatter(0, indices, probs).view_as(mask_logit) * is_doubtful


def instance_mask_loss(logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Returns the weighted loss of `PoseEncoder.instance_mask_logits`."""
    targets = batch["instance_masks"].permute(0, 3, 1, 2).contiguous() / 255
    loss = functional.binary_cross_entropy_with_logits(logits, targets[:, :2], targets[:, 2:])
    return _INSTANCE_MASK_LOSS_WEIGHT * loss
