"""The user's unlabelled photos, held in memory."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import camera_among, guess_camera
from perception.formats.depth import DepthFiles, DepthReader, depth_scale, find_depth
from perception.formats.images import read_images
from perception.formats.photo_cameras import PhotoCameras, photos_camera
from perception.formats.photos import is_for_training, list_photos
from perception.formats.recordings import photo_folder
from perception.geometry.camera import Camera

ENOUGH_PHOTOS = 20
"""Fewer photos with trusted pseudo-labels than this have too little variety to rely on."""

_MAX_SIDE = 960  # Pixels. Larger photos are reduced, which bounds memory.
_HELD_OUT_RUN_LENGTH = 3  # Consecutive photos.
_HELD_OUT_PERIOD = 7  # One run in this many is held out.
_MAX_SCORED_OF_FEW = 8


@dataclass(frozen=True)
class Photo:
    rgb: np.ndarray
    """(H, W, 3) uint8."""
    camera: Camera
    depth: np.ndarray | None = None
    """(H, W) metres."""
    name: str = ""
    """Its path within the folder."""


AnyPhoto = TypeVar("AnyPhoto")


class PhotoSplit(NamedTuple, Generic[AnyPhoto]):
    training: list[AnyPhoto]
    scoring: list[AnyPhoto]
    """Those on which the label-free score chooses a checkpoint."""


def list_adaptation_photos(folder: Path) -> list[Path]:
    """Returns the photos to adapt to. Test images are never among them."""
    folder = photo_folder(folder)
    paths = [path for path in list_photos(folder) if is_for_training(path.relative_to(folder))]
    require(paths, f"{folder} holds only test images, masks or depth. Give a folder of unlabelled photos.")
    return paths


def find_camera(folder: Path, camera: Path | None) -> Camera | None:
    """Reads the given camera file, or else the one among the photos. Returns None if there is neither."""
    camera_file = camera or camera_among(folder)
    if camera_file is None:
        say(f"There is no camera.json with {folder}, so the photos are taken to be from a 60 degree lens.")
        return None
    return photos_camera(camera_file, list_adaptation_photos(folder))


def load_photos(folder: Path, camera: Camera | None, max_photos: int, depths: DepthFiles | None = None) -> list[Photo]:
    """Reads up to `max_photos` photos, evenly spread through the folder. With no camera, each gets a guessed one."""
    folder = photo_folder(folder)
    paths = list_adaptation_photos(folder)
    cameras = PhotoCameras(camera, paths) if camera else None
    photos = []
    for path, rgb in read_images(_evenly_spread(paths, max_photos)):
        photo_camera = cameras.camera_for(rgb, path) if cameras else guess_camera(rgb)
        depth = None
        if depths:
            rgb, depth = depths.read(path, rgb)
        photo = Photo(rgb, photo_camera, depth, path.relative_to(folder).as_posix())
        photos.append(_limit_size(photo))
    return photos


def load_photos_with_depth(folder: Path, camera_file: Path | None, max_photos: int) -> list[Photo]:
    """Reads up to `max_photos` of the photos that have a usable depth image. A guessed camera would be of no use."""
    paths = list_adaptation_photos(folder)
    paths_with_depth = [path for path in paths if find_depth(path)]
    if camera_file is None or not paths_with_depth:
        return []
    cameras = PhotoCameras(photos_camera(camera_file, paths), paths)
    depths = DepthReader()
    photos = []
    for path, rgb in read_images(_evenly_spread(paths_with_depth, max_photos)):
        _, depth = depths.read(path, rgb, partial(depth_scale, camera_file))
        if depth is not None:
            photos.append(_limit_size(Photo(rgb, cameras.camera_for(rgb, path), depth)))
    return photos


def _evenly_spread(paths: list[Path], max_count: int) -> list[Path]:
    count = min(max_count, len(paths))
    indices = np.unique(np.linspace(0, len(paths) - 1, count).round().astype(int))
    return [paths[index] for index in indices]


def _limit_size(photo: Photo) -> Photo:
    scale = _MAX_SIDE / max(photo.camera.width, photo.camera.height)
    if scale >= 1:
        return photo
    camera = photo.camera.scaled(scale)
    size = (camera.width, camera.height)
    rgb = cv2.resize(photo.rgb, size, interpolation=cv2.INTER_AREA)
    depth = None if photo.depth is None else cv2.resize(photo.depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return replace(photo, rgb=rgb, camera=camera, depth=depth)


def split_photos(photos: list[AnyPhoto]) -> PhotoSplit[AnyPhoto]:
    """Holds out a seventh of the photos for scoring, in short runs, since neighbouring photos are often alike.

    If there are too few to split, all are trained on and some of them are scored as well.
    """
    if len(photos) < 2 * ENOUGH_PHOTOS:
        stride = max(1, math.ceil(len(photos) / _MAX_SCORED_OF_FEW))
        return PhotoSplit(photos, photos[::stride])
    split: PhotoSplit[AnyPhoto] = PhotoSplit([], [])
    for index, photo in enumerate(photos):
        run = index // _HELD_OUT_RUN_LENGTH
        if run % _HELD_OUT_PERIOD == _HELD_OUT_PERIOD // 2:
            split.scoring.append(photo)
        else:
            split.training.append(photo)
    return split
