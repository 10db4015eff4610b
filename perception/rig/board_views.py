"""The folder of views that hand-eye calibration is solved from.

Each image has a JSON file of the same name, with the joints' readings by name. Images in `table/` need none.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say, track
from perception.errors import require
from perception.formats.calibrations import Calibration
from perception.formats.files import expecting, numbers, read_json, write_json
from perception.formats.images import list_images, read_images, write_image
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.rig.board import Board
from perception.rig.handeye import BoardView, Linkage, fit_hand_eye, table_plane
from perception.runtime.frames import CameraFrame

TABLE = "table"
_MAX_RADIANS = 7.0
_MAX_SLOPE = np.radians(10)


def save_view(folder: Path, rgb: np.ndarray, readings: Mapping[str, float] | None = None) -> None:
    taken = [int(it.stem) for it in folder.glob("*.png") if it.stem.isdecimal()]
    path = folder / f"{max(taken, default=-1) + 1:06d}.png"
    if readings is not None:
        write_json(path.with_suffix(".json"), {name: float(value) for name, value in readings.items()})
    write_image(path, rgb)


def _readings(image: Path, linkage: Linkage) -> np.ndarray:
    path, names = image.with_suffix(".json"), linkage.joint_names[: len(linkage.chain.axes)]
    content = f"the readings of {', '.join(names)}, in radians by name"
    require(path.is_file(), f"{image} has no {path.name} beside it. That must hold {content}.")
    stored = read_json(path)
    with expecting(path, content):
        values = numbers([stored[name] for name in names], len(names))
    require(np.abs(values).max() < _MAX_RADIANS, f"{path} has values too large for radians. It must hold {content}.")
    return np.pad(values, (0, len(linkage.joint_names) - len(names)))


def read_views(folder: Path, camera: Camera, linkage: Linkage) -> list[BoardView]:
    paths, views, blank = [it for it in list_images(folder) if TABLE not in it.relative_to(folder).parts], [], []
    for path, rgb in track(read_images(paths), "Looking for the board", len(paths)):
        if corners := linkage.board.find(rgb):
            views.append(BoardView(_readings(path, linkage), corners, CameraFrame(rgb, "rgb").lens(camera)))
        else:
            blank.append(path.name)
    if blank:
        say(f"The board does not show in {len(blank)} image(s): {', '.join(blank[:3])}")
    return views


def _on_table(folder: Path, camera: Camera, board: Board) -> list[np.ndarray]:
    """`camera_from_board` in each image that shows it."""
    images = read_images(list_images(folder)) if folder.is_dir() else []
    return [it.pose(CameraFrame(rgb, "rgb").lens(camera)) for _, rgb in images if (it := board.find(rgb))]


def solve_folder(
    folder: Path, camera: Camera, linkage: Linkage, link: str | None, tool: Chain, table_board: Board, thickness: float
) -> Calibration:
    """`thickness` is the table board's, in metres."""
    views = read_views(folder, camera, linkage)
    solution, figures = fit_hand_eye(views, linkage)
    figures["first_view"] = (views[0].readings + solution.offsets)[: len(linkage.chain.axes)].tolist()
    lying: list[Any] = [solution.holder_from_board]
    if not linkage.carries_camera:
        lying = [solution.mount_from_camera @ it for it in _on_table(folder / TABLE, camera, table_board)]
    table = table_plane(lying, table_board, thickness) if lying else None
    if table is None:
        figures["missing"].append(f"the table board lying flat, in {folder / TABLE}")
    elif table[2] < np.cos(_MAX_SLOPE):
        slope, table = np.degrees(np.arccos(table[2])), None
        figures["warnings"].append(f"The table board leans by {slope:.0f} degrees, so no table is stored. Lay it flat.")
    offsets = dict(zip(linkage.joint_names, solution.offsets.tolist(), strict=True))
    measured = {name: offsets[name] for name in linkage.joint_names[linkage.measurable]}
    return Calibration(camera, solution.mount_from_camera, link, measured, table, None, tool, figures)
