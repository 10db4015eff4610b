"""Hand-eye calibration from the flange's poses, for an arm whose controller reports those and needs no robot file."""

import warnings
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.calibrations import Calibration
from perception.formats.flange_poses import read_flange_poses
from perception.formats.photos import list_photos
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.rig.board import AnyBoard
from perception.rig.board_views import detect_in_images
from perception.rig.handeye import BoardView, HandEyeSetup, closed_form_error
from perception.rig.handeye_quality import fit_hand_eye

# Any pose is that of three slides and three hinges, so the solver for an arm's joints serves here too.
_FREE_CHAIN = Chain(np.zeros((6, 3)), np.eye(3)[[0, 1, 2, 2, 1, 0]], np.arange(6) < 3, np.eye(4))
_COORDINATES = ("x", "y", "z", "yaw", "pitch", "roll")
_MAX_ERROR_RATIO = 3  # Over the error with the camera on the other side.


def calibrate_from_flange(
    poses_file: Path, folder: Path, camera: Camera, board: AnyBoard, link: str | None
) -> Calibration:
    """`folder` has the images. `link` names the flange if it carries the camera. With None, it carries the board."""
    poses = read_flange_poses(poses_file)
    images = list_photos(folder)
    row_by_image = dict(zip(images, poses.rows_of(images, poses_file), strict=True))
    detections = detect_in_images(images, camera, board)

    def setup_with(eye_in_hand: bool) -> HandEyeSetup:
        return HandEyeSetup(_FREE_CHAIN, eye_in_hand, _COORDINATES, np.ones(6), board, has_joints=False)

    views_by_convention = {
        name: [
            BoardView(_coordinates(base_from_flange[row_by_image[path]]), *found) for path, found in detections.items()
        ]
        for name, base_from_flange in poses.candidates.items()
    }
    setup = setup_with(link is not None)
    errors = {name: closed_form_error(views, setup) for name, views in views_by_convention.items()}
    convention = min(errors, key=errors.__getitem__)
    swapped_error = min(closed_form_error(views, setup_with(link is None)) for views in views_by_convention.values())
    require(
        not errors[convention] > _MAX_ERROR_RATIO * swapped_error,
        "The views fit a fixed camera and a board on the flange. Leave out --camera-link."
        if link
        else "The views fit a camera on the flange. Name that link with --camera-link.",
    )
    if len(errors) > 1:
        say(f"The rotations in {poses_file} fit best as {convention}.")
    solution, quality = fit_hand_eye(views_by_convention[convention], setup)
    return Calibration(camera, solution.mount_from_camera, link, quality=dict(quality))


def _coordinates(base_from_flange: np.ndarray) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    with warnings.catch_warnings(action="ignore"):  # In gimbal lock the angles are not unique, and still right.
        return np.append(base_from_flange[:3, 3], Rotation.from_matrix(base_from_flange[:3, :3]).as_euler("ZYX"))
