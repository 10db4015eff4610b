"""The user's unlabelled photos, at a visuomotor encoder's size."""

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from perception.console import say
from perception.data.background_subtraction import StaticScene, subtract_background
from perception.data.frames import resize_depth
from perception.data.photos import load_photos
from perception.formats.depth import DepthFiles
from perception.formats.visuomotor_spec import VisuomotorSpec

_MAX_STRETCH = 1.2  # Sides are rounded to multiples of 16, which alone can stretch a small image nearly this much.


@dataclass(frozen=True)
class FramePhoto:
    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray | None = None
    """(H, W) metres."""
    name: str = ""
    """Its path within the folder."""
    scene: StaticScene | None = None
    """Only if its camera is fixed."""

    @property
    def moving_pixels(self) -> np.ndarray | None:
        """(H, W) bool: where the part can be, or None if background subtraction says nothing of that."""
        if self.scene is None or not self.scene.foreground.any():
            return None
        return self.scene.foreground


def load_frame_photos(
    folder: Path, spec: VisuomotorSpec, max_photos: int, depths: DepthFiles | None = None
) -> list[FramePhoto]:
    """Reads and reduces the photos. Those in one subfolder are taken to be from one camera."""
    size = (spec.width, spec.height)
    originals = load_photos(folder, None, max_photos, depths)
    stretch = (originals[0].camera.width / originals[0].camera.height) / (spec.width / spec.height)
    if not 1 / _MAX_STRETCH <= stretch <= _MAX_STRETCH:
        say(
            f"The photos in {folder} have another aspect ratio than the training images, and are stretched to "
            f"{spec.width} x {spec.height}. Render with their camera's size."
        )

    photos = []
    for original in originals:
        rgb = cv2.resize(original.rgb, size, interpolation=cv2.INTER_AREA)
        depth = None if original.depth is None else resize_depth(original.depth, size)
        photos.append(FramePhoto(rgb, depth, original.name))

    analysed = []
    for _, group in groupby(sorted(photos, key=_subfolder), key=_subfolder):
        analysed += with_static_scenes(list(group))
    return analysed


def with_static_scenes(photos: list[FramePhoto]) -> list[FramePhoto]:
    """One camera's photos, each with its `scene` if that camera is fixed."""
    scenes = subtract_background([photo.rgb for photo in photos])
    if scenes is None:
        return photos
    return [replace(photo, scene=scene) for photo, scene in zip(photos, scenes, strict=True)]


def _subfolder(photo: FramePhoto) -> PurePosixPath:
    return PurePosixPath(photo.name).parent
