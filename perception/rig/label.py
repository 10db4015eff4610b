"""Photos of the part on the board, to a labelled BOP scene."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.bop import Frame, Instance, write_scene
from perception.formats.files import visible_entries
from perception.formats.images import list_images, read_image, read_images, write_image
from perception.formats.meshes import write_models
from perception.geometry.camera import Camera
from perception.geometry.drawing import MAGENTA, draw_outline
from perception.geometry.part import Mesh
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.rig.board import Board
from perception.rig.placement import Sight, close_up, consensus, distance, fit_outlines
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimator import PoseEstimator

SCENE = "test/000000"
_FEWEST, _ENOUGH, _MAX_FITTED = 4, 12, 40
_MIN_CORNERS = 8
_MIN_CONFIDENCE = 0.1
_SIDES = ("right", "lower", "left", "upper")
_LOW, _HIGH = np.radians([45, 55])


class _Photo(NamedTuple):
    path: Path
    camera: Camera
    camera_from_board: np.ndarray
    corner_miss: float
    """Pixels, of corners that the board's pose was not fitted to."""

    def sight(self) -> Sight:
        return Sight(read_image(self.path), self.camera, self.camera_from_board)


def _with_board(paths: list[Path], camera: Camera, board: Board) -> Iterator[_Photo]:
    for path, rgb in track(read_images(paths), "Looking for the board", len(paths)):
        lens, corners = CameraFrame(rgb, "rgb").lens(camera), board.find(rgb)
        if corners and len(corners.points) >= _MIN_CORNERS:
            held = np.arange(len(corners.points)) % 4 == 1
            miss = np.median(corners.only(held).misses(lens, corners.only(~held).pose(lens)))
            yield _Photo(path, lens, corners.pose(lens), float(miss))


def _missing(photos: list[_Photo], centre: np.ndarray) -> list[str]:
    sights = np.array([invert(it.camera_from_board)[:3, 3] for it in photos]) - centre
    sides = set(np.rint(np.arctan2(sights[:, 1], sights[:, 0]) / (np.pi / 2)).astype(int) % 4)
    elevations = np.arctan2(-sights[:, 2], np.linalg.norm(sights[:, :2], axis=1))
    return [
        *(f"from the board's {name} side" for at, name in enumerate(_SIDES) if at not in sides),
        *["from lower down"] * bool(elevations.min() > _LOW),
        *["from higher up"] * bool(elevations.max() < _HIGH),
        *[f"{_ENOUGH - len(photos)} more of any kind"] * (len(photos) < _ENOUGH),
    ]


def _place(folder: Path, photos: list[_Photo], estimator: PoseEstimator) -> tuple[np.ndarray, dict[str, Any]]:
    """`board_from_part`, which all of a folder's photos share."""
    require(
        len(photos) >= _FEWEST,
        f"The table board shows in {len(photos)} of the photos in {folder}, and {_ENOUGH} are wanted. Keep most of it "
        "in view, with squares 20 pixels wide or more.",
    )
    part, fitted, guesses = estimator.part, photos[:: 1 + (len(photos) - 1) // _MAX_FITTED], []
    for photo in track(fitted, "Finding the part", len(fitted)):
        if estimate := estimator.estimate_pose(read_image(photo.path), photo.camera, _MIN_CONFIDENCE):
            guesses.append(invert(photo.camera_from_board) @ estimate.camera_from_part)
    rough, agreeing = consensus(part, estimator.probes, guesses) if guesses else (np.eye(4), 0)
    require(
        agreeing >= max(3, len(guesses) / 3),
        f"The encoder finds the part in {len(guesses)} of {len(fitted)} photos in {folder}, and only {agreeing} "
        "agree on where it lies. It must not move on the board within a folder. If it did not, train for longer.",
    )
    close_ups = [close_up(it.sight(), part, rough) for it in fitted]
    pose, *halves = (fit_outlines(part, it, rough) for it in (close_ups, close_ups[::2], close_ups[1::2]))
    return pose, {
        "folder": str(folder),
        "photos": len(photos),
        "agreeing_share": agreeing / len(fitted),
        "held_out_px": float(np.median([it.corner_miss for it in photos])),
        "held_out_m": distance(part, estimator.probes, *halves),
        "missing": _missing(photos, transform(pose, part.centre)),
    }


def label_photos(source: Path, out: Path, estimator: PoseEstimator, camera: Camera, board: Board) -> dict[str, Any]:
    """Each folder in `source`, and `source` itself, holds the photos of one placement of the part."""
    require(
        not out.exists() or (out.is_dir() and not visible_entries(out)),
        f"{out} is not empty, and may hold labels. Give a new folder with --out.",
    )
    paths, part, labelled, placements = list_images(source), estimator.part, [], []
    for folder, group in itertools.groupby(sorted(paths, key=lambda it: it.parent), lambda it: it.parent):
        photos = list(_with_board(list(group), camera, board))
        pose, figures = _place(folder, photos, estimator)
        labelled += [(photo, photo.camera_from_board @ pose) for photo in photos]
        placements.append(figures)

    def frames() -> Iterator[Frame]:
        for number, (photo, pose) in enumerate(track(labelled, "Writing the scene", len(labelled))):
            rgb, depth = read_image(photo.path), draw_depth(part, pose, photo.camera)
            yield Frame(rgb, depth, photo.camera, [Instance(part.object_id, pose, depth > 0, depth > 0)])
            draw_outline(rgb, depth > 0, MAGENTA)
            write_image(out / f"overlays/{number:06d}.jpg", rgb)

    write_scene(out / SCENE, frames())
    write_models(out / "models", Mesh(part))
    return {"labelled": len(labelled), "without_board": len(paths) - len(labelled), "placements": placements}
