"""The user's unlabelled photos, and what training has learnt about where the part is in them."""

from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import cv2
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import camera_among, guess_camera
from perception.formats.depth import DepthFiles
from perception.formats.images import list_images, read_images
from perception.formats.lenses import Lenses, photos_camera
from perception.formats.recordings import photo_folder
from perception.geometry.camera import Camera

_LONGEST_SIDE = 960  # Larger photos are reduced, which bounds memory.
_FEW_SCORED = 8
ENOUGH_PHOTOS = 20
"""Fewer trusted photos than this are too little variety to lean on."""


@dataclass(frozen=True)
class Photo:
    rgb: np.ndarray
    camera: Camera
    depth: np.ndarray | None = None
    name: str = ""
    """Its path within the folder."""


@dataclass(frozen=True)
class PseudoLabel:
    """The encoder's own estimate in one photo: a model's label, and possibly wrong."""

    photo: int
    camera_from_part: np.ndarray
    confidence: float
    mask: np.ndarray
    """(h, w) chance that the part is visible, in the close view of this pose."""
    decoys: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    """(N, 4) other places that looked like the part: x, y and apparent diameter, in pixels, and the confidence."""


def list_photos(folder: Path) -> list[Path]:
    """The photos to adapt to. A BOP scene's masks and depth images are labels, and never among them."""
    folder = photo_folder(folder)
    paths = [
        path
        for path in list_images(folder)
        if not {"depth", "mask", "mask_visib", "test"} & set(path.relative_to(folder).parts[:-1])
    ]
    require(paths, f"{folder} holds only test images, masks or depth. Give a folder of unlabelled photos.")
    return paths


def find_camera(folder: Path, camera: Path | None) -> Camera | None:
    """The given camera file, or else the one among the photos."""
    if (camera := camera or camera_among(folder)) is None:
        say(f"There is no camera.json with {folder}, so the photos are taken to be from a 60 degree lens.")
        return None
    return photos_camera(camera, list_photos(folder))


def load_photos(folder: Path, camera: Camera | None, most: int, depths: DepthFiles | None = None) -> list[Photo]:
    """Up to `most` photos, evenly spread through the folder."""
    folder = photo_folder(folder)
    paths, photos = list_photos(folder), []
    chosen = np.unique(np.linspace(0, len(paths) - 1, min(most, len(paths))).round().astype(int))
    lenses = camera and Lenses(camera, paths)
    for path, rgb in read_images([paths[index] for index in chosen]):
        lens = lenses.of(rgb, path) if lenses else guess_camera(rgb)
        rgb, depth = depths.read(path, rgb) if depths else (rgb, None)
        factor = _LONGEST_SIDE / max(lens.width, lens.height)
        if factor < 1:
            lens = lens.scaled(factor)
            rgb = cv2.resize(rgb, (lens.width, lens.height), interpolation=cv2.INTER_AREA)
            if depth is not None:
                depth = cv2.resize(depth, (lens.width, lens.height), interpolation=cv2.INTER_NEAREST_EXACT)
        photos.append(Photo(rgb, lens, depth, path.relative_to(folder).as_posix()))
    return photos


def split_photos(photos: list[Photo]) -> tuple[list[Photo], list[Photo]]:
    """Those to train on, and those to score on: a seventh, in short runs, since neighbours are often alike.

    Of too few to split, all are trained on and some scored.
    """
    if len(photos) < 2 * ENOUGH_PHOTOS:
        return photos, photos[:: -(-len(photos) // _FEW_SCORED) or 1]
    scored = [index // 3 % 7 == 3 for index in range(len(photos))]
    return list(compress(photos, np.logical_not(scored))), list(compress(photos, scored))
