"""Reads the frames that `predict` works on, from an image, a folder, a BOP scene, a recording or a live camera."""

import re
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.formats.bop import is_scene, read_scene_images, scene_id
from perception.formats.cameras import CameraFile, camera_beside
from perception.formats.depth import DepthReader, depth_scale
from perception.formats.images import read_image, read_images
from perception.formats.photo_cameras import PhotoCameras, photos_camera
from perception.formats.photos import list_photos
from perception.formats.recordings import is_live, is_recording, read_timed_video
from perception.geometry.camera import Camera
from perception.runtime.drivers.realsense import RealSenseStream, is_realsense

_NO_SCENE = 0  # The scene id in BOP results, for a source that is not a BOP scene.
_UNIX_TIME = re.compile(r"(\d{10})(?:\.(\d{1,9})|(\d{9}))")  # In seconds with decimals, or in nanoseconds.


@dataclass(frozen=True)
class SourceFrame:
    """One image of a source, with its intrinsics and the ids under which its results are written."""

    name: str
    """Unique within its source, and usable as a relative path."""
    scene_id: int
    image_id: int
    rgb: np.ndarray
    """(H, W, 3) uint8."""
    camera: Camera
    depth: np.ndarray | None = None
    """(H, W) metres."""
    time_ns: int | None = None
    """When it was taken, if the source says: since the start of a video, and otherwise usually since 1970."""


def read_source(source: Path, camera_file: Path | None, depths: DepthReader) -> Iterator[SourceFrame]:
    """Reads a source's frames lazily.

    Without `camera_file`, the intrinsics are the BOP scene's or the RealSense's, or those of a file near the source.
    """
    if is_realsense(str(source)) and not source.exists():
        return _read_realsense(str(source), camera_file, depths)
    live = is_live(source)
    if is_scene(source):
        return _read_scene(source, camera_file, depths)
    if source.name in ("rgb", "gray") and is_scene(source.parent):
        return _read_scene(source.parent, camera_file, depths)
    if scenes := _scenes_below(source):
        return (
            replace(frame, name=f"{scene.relative_to(source).as_posix()}/{frame.name}")
            for scene in scenes
            for frame in _read_scene(scene, camera_file, depths)
        )

    camera_file = camera_beside(source, camera_file)
    if live or is_recording(source):
        require(
            not depths.is_required,
            f"{source} has no depth, and the encoder needs it. Give a folder or a RealSense, or use the Python API.",
        )
        return _read_video(int(str(source)) if live else source, camera_file)
    if source.is_dir():
        return _read_folder(source, camera_file, depths)
    return _read_single_image(source, camera_file, depths)


def _scenes_below(source: Path) -> list[Path]:
    """The scenes of a BOP split. Each has its own intrinsics, which the dataset's camera.json only approximates."""
    scenes = sorted(path.parent for path in source.rglob("scene_camera.json")) if source.is_dir() else []
    if scenes:
        others = [path for path in list_photos(source) if not any(map(path.is_relative_to, scenes))]
        require(
            not others and len({scene_id(scene) for scene in scenes}) == len(scenes),
            f"{source} holds the BOP scene {scenes[0]} among other images or splits. Give one split or one folder.",
        )
    return scenes


def _read_realsense(source: str, camera_file: Path | None, depths: DepthReader) -> Iterator[SourceFrame]:
    given = CameraFile(camera_file) if camera_file else None
    with closing(RealSenseStream(source, given.size if given else None)) as stream:
        camera = None
        for index in count():
            frame = stream.read()
            if camera is None:
                height, width = frame.rgb.shape[:2]
                camera = given.camera((width, height)) if given else stream.factory_camera()
            depth = None if depths.ignores_depth else frame.depth
            yield SourceFrame(f"{index:06d}", _NO_SCENE, index, frame.rgb, camera, depth, time.time_ns())


def _read_scene(scene: Path, camera_file: Path | None, depths: DepthReader) -> Iterator[SourceFrame]:
    images = read_scene_images(scene)
    given_camera = None
    if camera_file:
        given_camera = photos_camera(camera_file, [image.path for image in images])
    for image in images:
        rgb, scene_camera = image.read()
        depth = image.read_depth(depths, rgb)
        yield SourceFrame(image.path.stem, scene_id(scene), image.image_id, rgb, given_camera or scene_camera, depth)


def _read_video(source: Path | int, camera_file: Path) -> Iterator[SourceFrame]:
    """`source` is a recording, or a live camera's number."""
    parsed = CameraFile(camera_file)
    camera = parsed.camera() if parsed.size else None
    for index, (rgb, time_ns) in enumerate(read_timed_video(source, parsed.size)):
        if camera is None:
            height, width = rgb.shape[:2]
            camera = parsed.camera((width, height))
        yield SourceFrame(f"{index:06d}", _NO_SCENE, index, rgb, camera, time_ns=time_ns)


def _read_folder(folder: Path, camera_file: Path, depths: DepthReader) -> Iterator[SourceFrame]:
    paths = list_photos(folder)
    scale = cache(partial(depth_scale, camera_file))
    image_ids = _image_ids(paths)
    cameras = PhotoCameras(photos_camera(camera_file, paths), paths)
    for path, rgb in read_images(paths):
        camera = cameras.camera_for(rgb, path)
        rgb, depth = depths.read(path, rgb, scale)
        name = path.relative_to(folder).as_posix()
        yield SourceFrame(name, _NO_SCENE, image_ids[path], rgb, camera, depth, _time_in_name(path))


def _read_single_image(path: Path, camera_file: Path, depths: DepthReader) -> Iterator[SourceFrame]:
    rgb = read_image(path)
    camera = PhotoCameras(photos_camera(camera_file, [path]), [path]).camera_for(rgb, path)
    rgb, depth = depths.read(path, rgb, partial(depth_scale, camera_file))
    yield SourceFrame(path.name, _NO_SCENE, _image_ids([path])[path], rgb, camera, depth, _time_in_name(path))


def _time_in_name(path: Path) -> int | None:
    """The nanoseconds in a name such as 1305031102.175304.png, which frames get when they are taken out of a bag."""
    match = _UNIX_TIME.fullmatch(path.stem)
    if not match:
        return None
    seconds, decimals, nanoseconds = match.groups()
    return int(seconds + (nanoseconds or decimals.ljust(9, "0")))


def _image_ids(paths: list[Path]) -> dict[Path, int]:
    """A file whose name is a number gets that id. The others are numbered in order, after the highest such id.

    Of files with the same number, as in left/1.png and right/1.png, only the first keeps it. BOP's tools would take
    them for one image, and refuse its two times.
    """
    first_with_number = {int(path.stem): path for path in reversed(paths) if path.stem.isdecimal()}
    image_ids = {path: number for number, path in first_with_number.items()}
    next_id = max(image_ids.values(), default=-1) + 1
    for path in paths:
        if path not in image_ids:
            image_ids[path] = next_id
            next_id += 1
    return image_ids
