"""The folder of views from which a hand-eye calibration is solved.

Each image has a JSON file of the same name beside it, with the joint readings by name. The images in `table/` show
the table board to a fixed camera, and need none.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from perception.console import say, track
from perception.errors import require
from perception.formats.calibrations import Calibration
from perception.formats.files import expecting, numbers, read_json, write_json
from perception.formats.images import read_image, read_images, write_image
from perception.formats.photos import list_photos
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.geometry.poses import transform
from perception.rig.board import AnyBoard, Corners
from perception.rig.board_description import DIAGNOSED_IMAGES, why_not_found
from perception.rig.handeye import BoardView, HandEyeSetup, HandEyeSolution
from perception.rig.handeye_quality import fit_hand_eye
from perception.runtime.frames import CameraFrame

TABLE_FOLDER = "table"
SIMULATED_MARKER = "simulated"
"""The name of an empty file among the views, which says that the simulated driver took them."""
_MAX_READING = 7.0  # Radians. A larger reading is probably in degrees.
_MAX_TABLE_SLOPE = np.radians(10)


def save_view(folder: Path, rgb: np.ndarray, readings: Mapping[str, float] | None = None) -> None:
    """Saves an image under the next number, with its joint readings if they are given."""
    used_numbers = [int(path.stem) for path in folder.glob("*.png") if path.stem.isdecimal()]
    path = folder / f"{max(used_numbers, default=-1) + 1:06d}.png"
    if readings is not None:
        write_json(path.with_suffix(".json"), {name: float(value) for name, value in readings.items()})
    write_image(path, rgb)


def read_views(folder: Path, camera: Camera, setup: HandEyeSetup) -> list[BoardView]:
    paths = [path for path in list_photos(folder) if TABLE_FOLDER not in path.relative_to(folder).parts]
    detections = detect_in_images(paths, camera, setup.board)
    return [BoardView(_read_joint_readings(path, setup), *found) for path, found in detections.items()]


def detect_in_images(paths: list[Path], camera: Camera, board: AnyBoard) -> dict[Path, tuple[Corners, Camera]]:
    """Each image's corners and its intrinsics. The user is told of those in which the board does not show."""
    detections = {}
    missed = []
    for path, rgb in track(read_images(paths), "Looking for the board", len(paths)):
        corners = board.detect(rgb)
        if corners is None:
            missed.append(path)
        else:
            detections[path] = (corners, CameraFrame(rgb, "rgb").scaled_intrinsics(camera))
    if len(missed) > len(detections):
        reason = why_not_found(board, [read_image(path) for path in missed[:DIAGNOSED_IMAGES]])
        require(not reason, f"The board shows in {len(detections)} of {len(paths)} images. {reason}")
    if missed:
        say(f"The board does not show in {len(missed)} image(s): {', '.join(path.name for path in missed[:3])}")
    return detections


def _read_joint_readings(image: Path, setup: HandEyeSetup) -> np.ndarray:
    """Returns the readings (J,) that go with an image. Joints beyond the chain do not matter, and are zero."""
    path = image.with_suffix(".json")
    names = setup.joint_names[: setup.num_chain_joints]
    content = f"the readings of {', '.join(names)}, in radians by name"
    require(path.is_file(), f"{image} has no {path.name} beside it. That must hold {content}.")
    stored = read_json(path)
    with expecting(path, content):
        values = numbers([stored[name] for name in names], len(names))
    require(np.abs(values).max() < _MAX_READING, f"{path} has values too large for radians. It must hold {content}.")
    return np.pad(values, (0, len(setup.joint_names) - len(names)))


def calibrate_from_folder(
    folder: Path,
    camera: Camera,
    setup: HandEyeSetup,
    link: str | None,
    tool: Chain,
    table_board: AnyBoard,
    thickness: float,
) -> Calibration:
    """Solves the camera's pose, the joint offsets and the table's plane from a folder of views.

    `link` names the link that carries the camera, if one does, and `tool` is the chain to the tool. Both are only
    stored. `thickness` is the table board's, in metres.
    """
    views = read_views(folder, camera, setup)
    solution, quality = fit_hand_eye(views, setup)
    first_positions = views[0].readings + solution.offsets
    quality["first_view"] = first_positions[: setup.num_chain_joints].tolist()
    quality["simulated"] = (folder / SIMULATED_MARKER).exists()

    base_from_boards = _table_board_poses(folder / TABLE_FOLDER, camera, solution, table_board)
    table = _fit_table_plane(base_from_boards, table_board, thickness) if base_from_boards else None
    if table is None:
        quality["missing"].append(f"the table board lying flat, in {folder / TABLE_FOLDER}")
    elif table[2] < np.cos(_MAX_TABLE_SLOPE):
        slope = np.degrees(np.arccos(table[2]))
        quality["warnings"].append(f"The table board leans by {slope:.0f} degrees, so no table is stored. Lay it flat.")
        table = None

    observable = setup.observable_joints
    return Calibration(
        camera=camera,
        mount_from_camera=solution.mount_from_camera,
        link=link,
        joint_offsets=dict(zip(setup.joint_names[observable], solution.offsets[observable].tolist(), strict=True)),
        table=table,
        tool=tool,
        quality=dict(quality),
    )


def _table_board_poses(folder: Path, camera: Camera, solution: HandEyeSolution, board: AnyBoard) -> list[np.ndarray]:
    """Returns `base_from_board` (4, 4) for each place where the table board was seen lying."""
    if solution.setup.eye_in_hand:
        return [solution.holder_from_board]
    if not folder.is_dir():
        return []
    poses = []
    for _, rgb in read_images(list_photos(folder)):
        corners = board.detect(rgb)
        if corners is not None:
            camera_from_board = corners.estimate_pose(CameraFrame(rgb, "rgb").scaled_intrinsics(camera))
            poses.append(solution.mount_from_camera @ camera_from_board)
    return poses


def _fit_table_plane(base_from_boards: Sequence[np.ndarray], board: AnyBoard, thickness: float) -> np.ndarray:
    """Returns the plane (4,), with an upward unit normal, under a board that is `thickness` metres thick."""
    points = np.vstack([transform(base_from_board, board.outline) for base_from_board in base_from_boards])
    centroid = points.mean(axis=0)
    _, _, principal_axes = np.linalg.svd(points - centroid)
    normal = principal_axes[2] * np.sign(principal_axes[2, 2])
    return np.append(normal, thickness - normal @ centroid)
