"""A contact sheet of what a job would render, beside real photos."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.formats.images import list_images, read_images, write_image
from perception.formats.recordings import photo_folder
from perception.geometry.drawing import GREEN, MAGENTA, contact_sheet, draw_axes, draw_outline
from perception.geometry.part import Part
from perception.render.backends import Backend
from perception.render.config import RenderConfig
from perception.scene.assets import Assets

_CELL, _COLUMNS = 192, 6
_DEFAULT_PHOTOS = Path("datasets/real")


def _labelled(frame: Frame, parts: Sequence[Part]) -> np.ndarray:
    camera = frame.camera.scaled(_CELL / frame.camera.width)
    size = camera.width, camera.height
    image = cv2.resize(frame.rgb, size)
    by_id = {part.object_id: part for part in parts}
    for instance in reversed(frame.instances):
        for mask, colour in ((instance.mask, MAGENTA), (instance.visible, GREEN)):
            draw_outline(image, cv2.resize(mask.astype(np.float32), size) > 0.5, colour)
        draw_axes(image, by_id[instance.object_id], instance.camera_from_part, camera)
    return image


def preview_sheet(frames: Iterable[Frame], parts: Sequence[Part], real: Path | None = None) -> np.ndarray:
    """The visible outline is green and the hidden one magenta. Photos from `real` fill the right-hand side."""
    tiles = [_labelled(frame, parts) for frame in frames]
    sheet = contact_sheet(tiles, _COLUMNS, _CELL)
    if real is None:
        return sheet
    paths, wanted = list_images(photo_folder(real)), 2 * -(-len(tiles) // _COLUMNS)
    photos = [rgb for _, rgb in read_images(paths[:: max(1, len(paths) // wanted)][:wanted])]
    blanks = [np.full((1, 1, 3), 24, np.uint8)] * (wanted - len(photos))
    return np.hstack([sheet, contact_sheet(photos + blanks, 2, _CELL * 4 // 3, _CELL)])


def write_preview(
    backend: Backend, config: RenderConfig, assets: Assets, count: int, real: Path | None, out: Path
) -> None:
    """The first `count` frames that `render` would store."""
    if real is None and _DEFAULT_PHOTOS.is_dir() and any(_DEFAULT_PHOTOS.iterdir()):
        real = _DEFAULT_PHOTOS
    with backend.open(config, assets, 0) as frames:
        write_image(out, preview_sheet(frames(range(count)), [mesh.part for mesh in assets.part_meshes], real))
