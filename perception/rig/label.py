"""`rig label`: turns photos of the part on the table board into a labelled BOP scene."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.bop import Frame, Instance, write_scene
from perception.formats.files import visible_entries
from perception.formats.images import read_image, read_images, write_image
from perception.formats.meshes import write_models
from perception.formats.photos import list_photos
from perception.geometry.camera import Camera
from perception.geometry.drawing import MAGENTA, draw_outline
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.rig.board import AnyBoard
from perception.rig.placement import PosedImage, consensus_pose, crop_around_part, fit_to_contours, pose_distance
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimator import PoseEstimator

SCENE_FOLDER = "test/000000"
_MIN_PHOTOS = 4  # Of one placement, like the next two.
_RECOMMENDED_PHOTOS = 12
_MAX_FITTED_PHOTOS = 40
_MIN_CORNERS = 8
_MIN_CONFIDENCE = 0.1
_MIN_AGREEING_ESTIMATES = 3
_BOARD_SIDES = ("right", "lower", "left", "upper")  # In steps of 90 degrees from the board's x axis.
_LOW_ELEVATION = np.radians(45)  # Some photo should be from below this, and some from above the next.
_HIGH_ELEVATION = np.radians(55)


class PlacementResult(TypedDict):
    """How well the part was located in one placement on the board."""

    folder: str
    photos: int
    agreeing_share: float
    """The fraction of the fitted photos in which the encoder's estimate agrees with the consensus."""
    held_out_px: float
    """The median reprojection error of board corners that the board's pose was not fitted to."""
    held_out_m: float
    """The distance between the part's poses as fitted to two halves of the photos."""
    missing: list[str]
    """The photos that the user should still add."""


class LabellingResult(TypedDict):
    """What `rig label --json` writes."""

    labelled: int
    without_board: int
    placements: list[PlacementResult]


class _Photo(NamedTuple):
    """A photo in which the board shows. Its pixels stay on disk."""

    path: Path
    camera: Camera
    camera_from_board: np.ndarray
    held_out_error: float
    """The median reprojection error in pixels of a quarter of the corners, under a pose fitted to the rest."""

    def load(self) -> PosedImage:
        return PosedImage(read_image(self.path), self.camera, self.camera_from_board)


class _Label(NamedTuple):
    photo: _Photo
    camera_from_part: np.ndarray


def label_photos(source: Path, out: Path, estimator: PoseEstimator, camera: Camera, board: AnyBoard) -> LabellingResult:
    """Writes a BOP scene, the part's model and overlays to `out`.

    Each folder in `source`, and `source` itself, holds the photos of one placement of the part on the board.
    """
    require(
        not out.exists() or (out.is_dir() and not visible_entries(out)),
        f"{out} is not empty, and may hold labels. Give a new folder with --out.",
    )
    paths = sorted(list_photos(source), key=lambda path: path.parent)
    labels = []
    placements = []
    for folder, folder_paths in itertools.groupby(paths, key=lambda path: path.parent):
        photos = _photos_with_board(list(folder_paths), camera, board)
        board_from_part, placement = _fit_placement(folder, photos, estimator)
        labels += [_Label(photo, photo.camera_from_board @ board_from_part) for photo in photos]
        placements.append(placement)

    write_scene(out / SCENE_FOLDER, _labelled_frames(labels, estimator.part, out / "overlays"), [estimator.part])
    write_models(out / "models", Mesh(estimator.part))
    return {"labelled": len(labels), "without_board": len(paths) - len(labels), "placements": placements}


def _photos_with_board(paths: list[Path], camera: Camera, board: AnyBoard) -> list[_Photo]:
    photos = []
    for path, rgb in track(read_images(paths), "Looking for the board", len(paths)):
        intrinsics = CameraFrame(rgb, "rgb").scaled_intrinsics(camera)
        corners = board.detect(rgb)
        if corners is None or len(corners.points) < _MIN_CORNERS:
            continue
        is_held_out = np.arange(len(corners.points)) % 4 == 1
        pose_from_the_rest = corners.select(~is_held_out).estimate_pose(intrinsics)
        errors = corners.select(is_held_out).reprojection_errors(intrinsics, pose_from_the_rest)
        photos.append(_Photo(path, intrinsics, corners.estimate_pose(intrinsics), float(np.median(errors))))
    return photos


def _fit_placement(folder: Path, photos: list[_Photo], estimator: PoseEstimator) -> tuple[np.ndarray, PlacementResult]:
    """Returns the `board_from_part` (4, 4) that all of a folder's photos have in common, and its quality."""
    require(
        len(photos) >= _MIN_PHOTOS,
        f"The table board shows in {len(photos)} of the photos in {folder}, and {_RECOMMENDED_PHOTOS} are wanted. "
        "Keep most of it in view, with squares 20 pixels wide or more.",
    )
    part = estimator.part
    stride = 1 + (len(photos) - 1) // _MAX_FITTED_PHOTOS
    fitted_photos = photos[::stride]
    rough_pose, num_agreeing = _vote_on_pose(folder, fitted_photos, estimator)

    crops = [crop_around_part(photo.load(), part, rough_pose) for photo in fitted_photos]
    board_from_part = fit_to_contours(part, crops, rough_pose)
    from_even_photos = fit_to_contours(part, crops[0::2], rough_pose)
    from_odd_photos = fit_to_contours(part, crops[1::2], rough_pose)
    placement: PlacementResult = {
        "folder": str(folder),
        "photos": len(photos),
        "agreeing_share": num_agreeing / len(fitted_photos),
        "held_out_px": float(np.median([photo.held_out_error for photo in photos])),
        "held_out_m": pose_distance(part, estimator.surface_samples, from_even_photos, from_odd_photos),
        "missing": _missing_photos(photos, transform(board_from_part, part.centre)),
    }
    return board_from_part, placement


def _vote_on_pose(folder: Path, photos: list[_Photo], estimator: PoseEstimator) -> tuple[np.ndarray, int]:
    """Returns the rough `board_from_part` on which the encoder's estimates agree, and how many of them do."""
    poses = []
    for photo in track(photos, "Estimating the part's pose", len(photos)):
        estimate = estimator.estimate_pose(read_image(photo.path), photo.camera, _MIN_CONFIDENCE)
        if estimate:
            poses.append(invert(photo.camera_from_board) @ estimate.camera_from_part)

    board_from_part = np.eye(4)
    num_agreeing = 0
    if poses:
        board_from_part, num_agreeing = consensus_pose(estimator.part, estimator.surface_samples, poses)
    require(
        num_agreeing >= max(_MIN_AGREEING_ESTIMATES, len(poses) / 3),
        f"The encoder detects the part in {len(poses)} of {len(photos)} photos in {folder}, and only {num_agreeing} "
        "agree on where it lies. It must not move on the board within a folder. If it did not, train for longer.",
    )
    return board_from_part, num_agreeing


def _missing_photos(photos: list[_Photo], part_centre: np.ndarray) -> list[str]:
    """Describes the photos that the user should still add. `part_centre` is (3,) metres in the board's frame."""
    camera_positions = np.array([invert(photo.camera_from_board)[:3, 3] for photo in photos])
    to_cameras = camera_positions - part_centre
    azimuths = np.arctan2(to_cameras[:, 1], to_cameras[:, 0])
    elevations = np.arctan2(-to_cameras[:, 2], np.linalg.norm(to_cameras[:, :2], axis=1))
    covered_sides = set(np.rint(azimuths / (np.pi / 2)).astype(int) % 4)

    missing = [f"from the board's {name} side" for side, name in enumerate(_BOARD_SIDES) if side not in covered_sides]
    if elevations.min() > _LOW_ELEVATION:
        missing.append("from lower down")
    if elevations.max() < _HIGH_ELEVATION:
        missing.append("from higher up")
    if len(photos) < _RECOMMENDED_PHOTOS:
        missing.append(f"{_RECOMMENDED_PHOTOS - len(photos)} more of any kind")
    return missing


def _labelled_frames(labels: list[_Label], part: Part, overlay_folder: Path) -> Iterator[Frame]:
    """Yields each photo as a frame in which the part counts as wholly visible, and then writes its overlay."""
    for number, (photo, camera_from_part) in enumerate(track(labels, "Writing the scene", len(labels))):
        rgb = read_image(photo.path)
        depth = draw_depth(part, camera_from_part, photo.camera)
        mask = depth > 0
        yield Frame(rgb, depth, photo.camera, [Instance(part.object_id, camera_from_part, mask, mask)])
        draw_outline(rgb, mask, MAGENTA)
        write_image(overlay_folder / f"{number:06d}.jpg", rgb)
