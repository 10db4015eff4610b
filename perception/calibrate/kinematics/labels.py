"""The labels of a clip's frames: the arm's from its kinematics, and the part's from the teacher, smoothed in time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perception.adapt.frame_pseudo_labels import FramePseudoLabel
from perception.calibrate.kinematics.arm_shape import ArmShape
from perception.calibrate.kinematics.camera_fit import CameraFit, project
from perception.calibrate.kinematics.clips import CLIP_LENGTH, Clip
from perception.data.frames import LabelledFrame, keypoints_in_view
from perception.formats.visuomotor_spec import VisuomotorSpec

_STILL_DISTANCE = 2.0  # Pixels from the clip's median, within which an estimate says that the part lay still.


class PartLabel(NamedTuple):
    keypoint: np.ndarray
    """(2,) pixels."""
    mask: np.ndarray
    """(H, W) probabilities."""


def still_part(labels: Sequence[FramePseudoLabel], min_confidence: float, shape: tuple[int, ...]) -> PartLabel | None:
    """Where the part lies throughout a clip, or None if it may move. `labels` are the teacher's, in order.

    The first and the last frame, and most of all, must agree. A frame between them in which the teacher lost the part,
    or took something else for it, then learns from its neighbours.
    """
    keypoints = np.array([label.keypoints[0] for label in labels])
    median = np.median(keypoints, axis=0)
    distances = np.linalg.norm(keypoints - median, axis=1)
    agrees = (distances < _STILL_DISTANCE) & (np.array([label.confidence for label in labels]) >= min_confidence)
    if not (agrees[0] and agrees[-1] and 2 * agrees.sum() > CLIP_LENGTH):
        return None
    masks = [label.full_size_masks(shape)[0] for label, is_used in zip(labels, agrees, strict=True) if is_used]
    return PartLabel(keypoints[agrees].mean(axis=0), np.mean(masks, axis=0))


def label_clip(
    clip: Clip, part: PartLabel | None, shape: ArmShape, fit: CameraFit, spec: VisuomotorSpec
) -> list[LabelledFrame]:
    assert spec.workcell is not None
    camera = spec.workcell.cameras[0].camera
    arm = shape.arm
    joints = fit.joints(clip)
    points = fit.tool_points(arm, [clip])
    tool_keypoints = keypoints_in_view(project(camera, points), clip.frames[0].shape)
    values = {"tool_z": arm.chain.pose(joints)[:, 2, 3], "tool_depth": points[:, 2]}
    if arm.jaws is not None:
        values["jaw_gap"] = arm.jaws.gap_at(joints[:, -1])
    labels = np.transpose([values.get(name, np.full(CLIP_LENGTH, np.nan)) for name in spec.label_names])
    labels[np.isnan(tool_keypoints).any(axis=1)] = np.nan

    is_known = np.array([part is not None, True])
    part = part or PartLabel(np.full(2, np.nan), np.zeros((spec.height, spec.width), np.float32))
    frames = []
    for index, rgb in enumerate(clip.frames):
        arm_mask = shape.mask(shape.camera_from_links(joints[index], fit.camera_from_base), camera)
        masks = np.array([part.mask, arm_mask * (1 - part.mask)], np.float32)
        keypoints = np.array([part.keypoint, tool_keypoints[index]])
        frames.append(LabelledFrame(rgb, None, masks, keypoints, is_known, labels[index], is_rendered=False))
    return frames
