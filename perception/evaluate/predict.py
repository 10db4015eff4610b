"""Poses for an image, a folder, a BOP scene, a video or a live camera."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import UserError, require
from perception.evaluate.overlay import check_overlay_folder, overlay
from perception.formats.bop import is_scene, read_scene_images, result_line, results_file, scene_id
from perception.formats.cameras import check_frame_size, read_camera
from perception.formats.images import VIDEO_SUFFIXES, list_images, read_image, read_images, read_video, write_image
from perception.geometry.camera import Camera
from perception.runtime.locator import Estimate, Locator


@dataclass(frozen=True)
class Shot:
    name: str
    """Unique within its source, and usable as a relative path."""
    scene: int
    image_id: int
    rgb: np.ndarray
    camera: Camera


def _camera_for(source: Path, given: Path | None) -> Camera:
    """The given camera file, or a camera.json among the images or one folder up."""
    folder = source if source.is_dir() else source.parent
    for path in [given] if given else filter(Path.is_file, [folder / "camera.json", folder.parent / "camera.json"]):
        return read_camera(path)
    raise UserError(f"There is no camera.json beside {source}, and poses need intrinsics. Give them with --camera.")


def _image_ids(paths: list[Path]) -> dict[Path, int]:
    """A file's own number where its name is one. The others are numbered on from the highest, in order."""
    ids = {path: int(path.stem) for path in paths if path.stem.isdecimal()}
    others = [path for path in paths if path not in ids]
    return ids | {path: number for number, path in enumerate(others, max(ids.values(), default=-1) + 1)}


def read_shots(source: Path, camera_file: Path | None) -> Iterator[Shot]:
    """A `source` that is a number, and no file, is that live camera."""
    live = str(source).isdecimal() and not source.exists()
    require(live or source.exists(), f"{source} does not exist. Give an image, a folder, a video or a camera's number.")
    if is_scene(source):
        given = read_camera(camera_file) if camera_file else None
        for image in read_scene_images(source):
            rgb, camera = image.read()
            yield Shot(image.path.stem, scene_id(source), image.image_id, rgb, given or camera)
        return
    camera = _camera_for(source, camera_file)
    if live or source.suffix.lower() in VIDEO_SUFFIXES:
        for number, rgb in enumerate(read_video(int(str(source)) if live else source)):
            yield Shot(f"{number:06d}", 0, number, rgb, camera)
    elif source.is_dir():
        paths = list_images(source)
        ids = _image_ids(paths)
        for path, rgb in read_images(paths):
            yield Shot(path.relative_to(source).as_posix(), 0, ids[path], rgb, camera)
    else:
        yield Shot(source.name, 0, _image_ids([source])[source], read_image(source), camera)


def predict(
    locator: Locator,
    source: Path,
    camera: Path | None,
    csv: Path | None,
    overlays: Path | None,
    min_confidence: float,
    plane: Sequence[float] | None = None,
) -> Iterator[tuple[Shot, Estimate | None]]:
    """Yields each result as it is written."""
    check_overlay_folder(overlays, source)
    with ExitStack() as stack:
        results = None
        for shot in read_shots(source, camera):
            check_frame_size(shot.rgb, shot.camera, f"{source}: {shot.name}")
            started = time.perf_counter()
            estimate = locator.locate(shot.rgb, shot.camera, min_confidence, plane)
            seconds = time.perf_counter() - started
            if csv and results is None:  # Opened late, so that a wrong source leaves earlier results alone.
                results = stack.enter_context(results_file(csv))
            if results and estimate:
                ids = shot.scene, shot.image_id, locator.part.object_id
                results.write(result_line(*ids, estimate.confidence, estimate.camera_from_part, seconds))
            if overlays:
                name = shot.name if shot.name.endswith(".jpg") else f"{shot.name}.jpg"
                write_image(overlays / name, overlay(shot.rgb, shot.camera, locator.part, estimate))
            yield shot, estimate
