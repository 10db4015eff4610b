"""What each cell should say, and the losses that teach it."""

from collections.abc import Sequence

import cv2
import numpy as np
from torch import Tensor
from torch.nn import functional

from perception.encoder.pose import REFERENCE_SIZE, PoseEncoder, to_atlas
from perception.formats.bop import Frame
from perception.geometry.camera import pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, rotation_about_z, transform
from perception.geometry.symmetry import canonical_pose
from perception.runtime.pose.maps import STRIDE

TARGETS = ("mask", "mask_weight", "on_part", "surface", "offset", "log_size")
"""What `supervised_losses` reads from a batch."""
_MASK_WEIGHT, _VOTE_WEIGHT = 6.0, 3.0


def to_feature_map(pixels: np.ndarray) -> np.ndarray:
    """(H, W) float32 to the mean of each cell."""
    return cv2.resize(pixels, None, fx=1 / STRIDE, fy=1 / STRIDE, interpolation=cv2.INTER_AREA)


def image_turn(image_from_frame: np.ndarray) -> np.ndarray:
    """(3, 3) the camera roll that a similarity (2, 3) amounts to."""
    return rotation_about_z(np.arctan2(image_from_frame[1, 0], image_from_frame[0, 0]))


def blank_targets(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Targets that teach only the `mask` (h, w)."""
    return {
        "mask": mask,
        "on_part": np.zeros(mask.shape, bool),
        "surface": np.zeros((*mask.shape, 3), np.float32),
        "offset": np.zeros((*mask.shape, 2), np.float32),
        "log_size": np.zeros(mask.shape, np.float32),
    }


def dense_targets(
    frame: Frame, parts: Sequence[Part], image_from_frame: np.ndarray, visible: np.ndarray
) -> dict[str, np.ndarray]:
    """Targets for an image that was cut from `frame`.

    `image_from_frame` (2, 3) is the similarity that cut it, and `visible` (S, S) float32 the share of each of
    its pixels that still shows a part. The targets are on (h, w) cells:
    `mask`; `on_part`, where the others apply; `surface` (3), in the atlas; `offset` (2); `log_size`.
    """
    mask = to_feature_map(visible)
    targets = blank_targets(mask)
    if not frame.instances:
        return targets
    camera, ids = frame.camera, [part.object_id for part in parts]
    linear, shift = image_from_frame[:, :2], image_from_frame[:, 2]
    cells = pixel_centres(mask.shape, STRIDE)
    sources = (cells - shift) @ np.linalg.inv(linear).T
    column, row = np.rint(sources).astype(int).clip(0, (camera.width - 1, camera.height - 1)).transpose(2, 0, 1)
    for instance in frame.instances:
        own, index = (mask > 0.4) & instance.visible[row, column], ids.index(instance.object_id)
        if not own.any():
            continue
        # The exact ray through the cell, with the nearest depth: any error lies along the line of sight.
        seen, part = camera.rays(sources[own]) * frame.depth[row[own], column[own], None], parts[index]
        pose = canonical_pose(part, instance.camera_from_part, image_turn(image_from_frame))
        centre = transform(pose, part.centre)
        size = camera.fx * part.diameter / centre[2] * np.hypot(*linear[0])
        targets["on_part"] |= own
        targets["surface"][own] = to_atlas(transform(invert(pose), seen), parts, index)
        targets["offset"][own] = (linear @ camera.project(centre) + shift - cells[own]) / size
        targets["log_size"][own] = np.log(size / REFERENCE_SIZE)
    return targets


def supervised_losses(encoder: PoseEncoder, cells: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Named losses, already weighted, from the decoder's features (B, h, w, C)."""
    votes, on_part = encoder.votes(cells), batch["on_part"]
    mask = functional.binary_cross_entropy_with_logits(votes.mask_logit, batch["mask"], batch["mask_weight"])
    # Wide views have few cells on the part, and the finder lives on them.
    share = on_part * on_part.sum(dim=(1, 2), keepdim=True).clamp(min=1).rsqrt()
    misses = (votes.offset - batch["offset"]).abs().sum(dim=-1) + (votes.log_size - batch["log_size"]).abs()
    soft = encoder.soft_classes(batch["surface"][on_part])
    surface = functional.cross_entropy(encoder.surface_head(cells[on_part]), soft, reduction="sum")
    return {
        "mask": _MASK_WEIGHT * mask,
        "votes": _VOTE_WEIGHT * (misses * share).sum() / share.sum().clamp(min=1),
        "surface": surface / max(len(soft), 1),
    }
