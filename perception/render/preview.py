"""A contact sheet of the frames that a job would render, with their labels, beside real photos."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.formats.images import read_images, write_image
from perception.formats.photos import list_photos
from perception.formats.recordings import photo_folder
from perception.geometry.drawing import GREEN, MAGENTA, contact_sheet, draw_axes, draw_outline
from perception.geometry.part import Part
from perception.render.backends import Backend
from perception.render.config import RenderConfig
from perception.scene.assets import Assets

_TILE_PIXELS = 192
_FRAME_COLUMNS = 6
_PHOTO_COLUMNS = 2
_CROP_COLUMNS = 3
_PHOTO_TILE_WIDTH = _TILE_PIXELS * 4 // 3
_BLANK_GREY = 24
_CYAN = (0, 220, 255)
_DEFAULT_PHOTO_FOLDER = Path("datasets/real")


def write_preview(
    backend: Backend,
    config: RenderConfig,
    assets: Assets,
    count: int,
    real: Path | None,
    out: Path,
    crops: Sequence[np.ndarray] = (),
) -> None:
    """Writes a sheet of the first `count` frames that `render` would store, and of the photos in `real`.

    Any `crops` of the part in those photos are shown in their place, at the frames' scale.
    """
    parts = [mesh.part for mesh in assets.part_meshes]
    with backend.open(config, assets, worker_index=0) as frame_source:
        frames = list(frame_source(range(count)))
    if not crops:
        write_sheet(frames, parts, real, out)
        return
    blank_tiles = [_blank_tile()] * (crop_count(count) - len(crops))
    crop_sheet = contact_sheet([*crops, *blank_tiles], _CROP_COLUMNS, _TILE_PIXELS)
    write_image(out, np.hstack([preview_sheet(frames, parts), crop_sheet]))


def crop_count(frame_count: int) -> int:
    """How many crops of photos fit beside that many frames."""
    return _CROP_COLUMNS * math.ceil(frame_count / _FRAME_COLUMNS)


def _blank_tile() -> np.ndarray:
    return np.full((1, 1, 3), _BLANK_GREY, np.uint8)


def write_sheet(frames: Iterable[Frame], parts: Sequence[Part], real: Path | None, out: Path) -> None:
    """Writes a `preview_sheet`. Without `real`, the photos are those in the default folder, if it has any."""
    if real is None and _DEFAULT_PHOTO_FOLDER.is_dir() and any(_DEFAULT_PHOTO_FOLDER.iterdir()):
        real = _DEFAULT_PHOTO_FOLDER
    write_image(out, preview_sheet(frames, parts, real))


def preview_sheet(frames: Iterable[Frame], parts: Sequence[Part], real: Path | None = None) -> np.ndarray:
    """An RGB image with the frames on the left, and any photos from the folder `real` on the right."""
    tiles = [_draw_labels(frame, parts) for frame in frames]
    frame_sheet = contact_sheet(tiles, _FRAME_COLUMNS, _TILE_PIXELS)
    if real is None:
        return frame_sheet
    rows = math.ceil(len(tiles) / _FRAME_COLUMNS)
    return np.hstack([frame_sheet, _photo_sheet(real, rows)])


def _draw_labels(frame: Frame, parts: Sequence[Part]) -> np.ndarray:
    """The frame as a tile, with each part's axes, its visible outline in green and its hidden one in magenta.

    A workcell's frame has the arm's outline and the keypoints in place of axes.
    """
    camera = frame.camera.scaled(_TILE_PIXELS / frame.camera.width)
    size = (camera.width, camera.height)

    def resize_mask(mask: np.ndarray) -> np.ndarray:
        return cv2.resize(mask.astype(np.float32), size) > 0.5

    image = cv2.resize(frame.rgb, size)
    if frame.workcell:
        draw_outline(image, resize_mask(frame.workcell.arm_mask), _CYAN)
    parts_by_id = {part.object_id: part for part in parts}
    for instance in reversed(frame.instances):  # The first is the one that the camera frames, so it goes on top.
        draw_outline(image, resize_mask(instance.mask), MAGENTA)
        draw_outline(image, resize_mask(instance.visible), GREEN)
        if not frame.workcell:
            draw_axes(image, parts_by_id[instance.object_id], instance.camera_from_part, camera)
    if frame.workcell:
        _draw_keypoints(image, (frame.workcell.keypoints[:, :2] + 0.5) * camera.width / frame.camera.width - 0.5)
    return image


def _draw_keypoints(image: np.ndarray, pixels: np.ndarray) -> None:
    """Marks the part's and the tool's `pixels` (K, 2), if they are in the image."""
    for (x, y), colour in zip(pixels.tolist(), (GREEN, _CYAN), strict=False):
        if 0 <= x < image.shape[1] and 0 <= y < image.shape[0]:
            cv2.circle(image, (round(x), round(y)), 3, (0, 0, 0), cv2.FILLED)
            cv2.circle(image, (round(x), round(y)), 2, colour, cv2.FILLED)


def _photo_sheet(real: Path, rows: int) -> np.ndarray:
    """Photos spread evenly through the folder. Blank tiles fill the rows if there are too few."""
    tile_count = _PHOTO_COLUMNS * rows
    paths = list_photos(photo_folder(real))
    stride = max(1, len(paths) // tile_count)
    tiles = [rgb for _, rgb in read_images(paths[::stride][:tile_count])]
    while len(tiles) < tile_count:
        tiles.append(_blank_tile())
    return contact_sheet(tiles, _PHOTO_COLUMNS, _PHOTO_TILE_WIDTH, _TILE_PIXELS)
