"""Poses for an image, a folder, a BOP scene, a video or a live camera."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.evaluate.overlay import check_overlay_folder, overlay, overlay_all
from perception.formats.bop import is_scene, read_scene_images, result_line, results_file, scene_id
from perception.formats.cameras import camera_beside, check_frame_size, read_camera, states_size
from perception.formats.depth import depth_files
from perception.formats.images import list_images, read_image, read_images, write_image
from perception.formats.lenses import Lenses, photos_camera
from perception.formats.recordings import is_live, is_recording, read_video
from perception.geometry.camera import Camera
from perception.runtime.pose.estimate import Estimate, instance_map
from perception.runtime.pose.estimator import PoseEstimator


@dataclass(frozen=True)
class Shot:
    name: str
    """Unique within its source, and usable as a relative path."""
    scene: int
    image_id: int
    rgb: np.ndarray
    camera: Camera
    depth: np.ndarray | None = None


def _image_ids(paths: list[Path]) -> dict[Path, int]:
    """A file's own number where its name is one. The others are numbered on from the highest, in order."""
    ids = {path: int(path.stem) for path in paths if path.stem.isdecimal()}
    others = [path for path in paths if path not in ids]
    return ids | {path: number for number, path in enumerate(others, max(ids.values(), default=-1) + 1)}


def read_shots(source: Path, camera_file: Path | None, inputs: str = "rgb") -> Iterator[Shot]:
    live = is_live(source)
    if is_scene(source):
        images = read_scene_images(source)
        given = photos_camera(camera_file, [it.path for it in images]) if camera_file else None
        for image in images:
            rgb, camera = image.read()
            yield Shot(
                image.path.stem, scene_id(source), image.image_id, rgb, given or camera, image.read_depth(inputs, rgb)
            )
        return
    camera_file = camera_beside(source, camera_file)
    depths = depth_files(inputs, camera_file)

    def shot(path: Path, rgb: np.ndarray, name: str, image_id: int) -> Shot:
        lens = lenses.of(rgb, path)
        rgb, depth = depths.read(path, rgb) if depths else (rgb, None)
        return Shot(name, 0, image_id, rgb, lens, depth)

    if live or is_recording(source):
        require(not depths, f"{source} has no depth, and the encoder needs it. Give a folder, or use the Python API.")
        own = read_camera(camera_file) if states_size(camera_file) else None
        size = (own.width, own.height) if own else None
        for number, rgb in enumerate(read_video(int(str(source)) if live else source, size)):
            camera = own = own or read_camera(camera_file, rgb.shape[1::-1])
            yield Shot(f"{number:06d}", 0, number, rgb, camera)
    elif source.is_dir():
        paths = list_images(source)
        if depths:
            paths = [path for path in paths if "depth" not in path.relative_to(source).parts[:-1]] or paths
        ids, lenses = _image_ids(paths), Lenses(photos_camera(camera_file, paths), paths)
        for path, rgb in read_images(paths):
            yield shot(path, rgb, path.relative_to(source).as_posix(), ids[path])
    else:
        rgb = read_image(source)
        lenses = Lenses(photos_camera(camera_file, [source]), [source])
        yield shot(source, rgb, source.name, _image_ids([source])[source])


def _find(estimator: PoseEstimator, shot: Shot, min_confidence: float, plane: Sequence[float] | None) -> list[Estimate]:
    arguments = shot.rgb, shot.camera, min_confidence, plane, shot.depth
    return (
        estimator.estimate_poses(*arguments)
        if estimator.reports_all
        else list(filter(None, [estimator.estimate_pose(*arguments)]))
    )


def _write_pictures(
    estimator: PoseEstimator, shot: Shot, found: list[Estimate], overlays: Path | None, masks: Path | None
) -> None:
    foreground = estimator.segment(shot.rgb, shot.camera, shot.depth) if estimator.reports_all else None
    segments = instance_map(found, shot.camera, foreground)
    if masks:
        write_image(masks / _named(shot, ".png"), segments)
    if overlays and estimator.reports_all:
        write_image(
            overlays / _named(shot, ".jpg"), overlay_all(shot.rgb, shot.camera, estimator.parts, found, segments)
        )
    elif overlays:
        write_image(
            overlays / _named(shot, ".jpg"), overlay(shot.rgb, shot.camera, estimator.part, next(iter(found), None))
        )


def _named(shot: Shot, suffix: str) -> str:
    return shot.name.removesuffix(suffix) + suffix


def predict(
    estimator: PoseEstimator,
    source: Path,
    camera: Path | None,
    csv: Path | None,
    overlays: Path | None,
    min_confidence: float,
    plane: Sequence[float] | None = None,
    masks: Path | None = None,
) -> Iterator[tuple[Shot, list[Estimate]]]:
    """Yields each frame's results as they are written."""
    check_overlay_folder(overlays, source)
    check_overlay_folder(masks, source)
    with ExitStack() as stack:
        results = None
        for shot in read_shots(source, camera, estimator.input_spec.inputs):
            check_frame_size(shot.rgb, shot.camera, f"{source}: {shot.name}")
            started = time.perf_counter()
            found = _find(estimator, shot, min_confidence, plane)
            seconds = time.perf_counter() - started
            if csv and results is None:  # Opened late, so that a wrong source leaves earlier results alone.
                results = stack.enter_context(results_file(csv))
            if results:
                results.writelines(
                    result_line(shot.scene, shot.image_id, it.object_id, it.confidence, it.camera_from_part, seconds)
                    for it in found
                )
            if overlays or masks:
                _write_pictures(estimator, shot, found, overlays, masks)
            yield shot, found
