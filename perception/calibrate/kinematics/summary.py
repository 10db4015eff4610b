"""Whether a camera's fitted pose can be trusted, and the files that tell the user of it."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from perception.calibrate.kinematics.arm_shape import ArmShape
from perception.calibrate.kinematics.camera_fit import CameraFit, ToolKeypoints
from perception.calibrate.kinematics.clips import MIDDLE, Clip
from perception.formats.calibrations import Calibration, workcell_values, write_calibration
from perception.formats.configs import write_yaml
from perception.formats.images import write_image
from perception.formats.lerobot.dataset import LeRobotDataset
from perception.geometry.poses import invert
from perception.robot.model.workcell import Workcell

_MIN_INLIERS = 20
_MIN_INLIER_FRACTION = 0.5  # Of the frames in which the encoder finds the tool.
_MIN_SPREAD = 0.02  # The standard deviation of the tool's positions across their main direction, over their distance.
_PICTURE_GRID = (3, 4)
_OUTLINE_RGB = (0, 255, 255)


def reason_to_distrust(tool_points: np.ndarray, keypoints: ToolKeypoints) -> str | None:
    """`tool_points` (n, 3) are where a fit puts the tool, in the camera's frame."""
    found = int(keypoints.is_present.sum())
    if found < _MIN_INLIERS:
        return f"the encoder finds the tool in only {found} frames. Check the camera's name, or train for longer"
    inliers = keypoints.inliers(tool_points)
    if len(inliers) < max(_MIN_INLIERS, _MIN_INLIER_FRACTION * found):
        return (
            f"the joints agree with the encoder in only {len(inliers)} of {found} frames. Check the arm, the units and "
            "the intrinsics, and that the camera stayed still"
        )
    spreads = np.linalg.svd(inliers - inliers.mean(axis=0), compute_uv=False) / np.sqrt(len(inliers))
    if spreads[1] < _MIN_SPREAD * inliers[:, 2].mean():
        return "the tool keeps to one line. Record episodes that move it all over the workcell"
    return None


def camera_error(fit: CameraFit, workcell: Workcell) -> tuple[float, float]:
    """Metres and degrees between the fitted pose and the workcell's."""
    error = fit.camera_from_base @ workcell.mount_from_camera
    return float(np.linalg.norm(error[:3, 3])), float(np.degrees(Rotation.from_matrix(error[:3, :3]).magnitude()))


def write_results(
    folder: Path, fit: CameraFit, dataset: LeRobotDataset, workcell: Workcell, shape: ArmShape, clips: Sequence[Clip]
) -> None:
    arm = workcell.arm
    is_simulated = bool(dataset.our_info and dataset.our_info.get("simulated"))
    calibration = Calibration(
        camera=workcell.camera,
        mount_from_camera=invert(fit.camera_from_base),
        joint_offsets=dict(zip(arm.joint_names, fit.joint_offsets.tolist(), strict=True)),
        tool=arm.chain,
        quality={"simulated": is_simulated},
    )
    write_yaml(folder / "mount.yaml", workcell_values(calibration))
    # What `deploy` recorded has offsets in it already, which this file would lack.
    if is_simulated or not dataset.our_info:
        write_calibration(folder / "calibration.json", calibration)

    rows, columns = _PICTURE_GRID
    camera = workcell.camera.resized(*clips[0].key_frame.shape[1::-1])
    pictures = []
    for index in np.linspace(0, len(clips) - 1, rows * columns).round().astype(int):
        clip = clips[index]
        mask = shape.mask(shape.camera_from_links(fit.joints(clip)[MIDDLE], fit.camera_from_base), camera)
        outlines, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        pictures.append(cv2.drawContours(clip.key_frame.copy(), outlines, -1, _OUTLINE_RGB))
    sheet = np.vstack([np.hstack(pictures[row * columns : (row + 1) * columns]) for row in range(rows)])
    write_image(folder / "kinematics.jpg", sheet)
