"""The poses of an arm's flange in its base frame, as industrial controllers report them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.files import expecting, numbers, read_json, read_text, require_size

_CONTENT = "for each image a 4 x 4 matrix, or x, y and z with three angles or a quaternion"
_MAX_BYTES = 10_000_000
_MAX_METRES = 10  # A larger position is in millimetres.
_POSE_SIZES = (6, 7, 12, 16)
_UNIT_TOLERANCE = 0.01
_COLUMN_NAMES = {*"xyzabcwpr", "rx", "ry", "rz", "qx", "qy", "qz", "qw", "roll", "pitch", "yaw"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_EULER_CONVENTIONS = {
    "angles about z, y and x (KUKA's A, B, C)": "ZYX",
    "roll, pitch and yaw (FANUC's W, P, R)": "xyz",
    "angles about the moving x, y and z": "XYZ",
    "angles about z, y and z": "ZYZ",
}


class FlangePoses(NamedTuple):
    names: list[str] | None
    """Of the N images, or None if the file has only their order."""
    candidates: dict[str, np.ndarray]
    """`base_from_flange` (N, 4, 4) in metres, by each convention that its numbers could be in."""

    def rows_of(self, images: Sequence[Path], path: Path) -> list[int]:
        """Each image's row. `path` names the file in messages."""
        if self.names is None:
            count = len(next(iter(self.candidates.values())))
            require(
                count == len(images),
                f"{path} has {count} poses for {len(images)} images. Start each row with its image's name or number.",
            )
            in_order = sorted(images, key=lambda image: (_key(image.stem)[0], image.name))
            return [in_order.index(image) for image in images]
        keys = [_key(Path(name).stem if Path(name).suffix[1:].isalpha() else name) for name in self.names]
        require(len(set(keys)) == len(keys), f"{path} has two poses for one image. Keep one.")
        for image in images:
            require(_key(image.stem) in keys, f"{path} has no pose for {image.name}. Add it, or remove that image.")
        return [keys.index(_key(image.stem)) for image in images]


def _key(name: str) -> tuple[int, str]:
    """`7`, `007` and `image_7` are the same."""
    digits = re.findall(r"\d+", name)
    return (int(digits[0]), "") if len(digits) == 1 else (-1, name)


def read_flange_poses(path: Path) -> FlangePoses:
    """Reads JSON, as a list or by image, or a table with a row for each image. Lengths are metres or millimetres."""
    require_size(path, _MAX_BYTES, f"It must hold {_CONTENT}.")
    with expecting(path, _CONTENT):
        if path.suffix.lower() == ".json":
            stored = read_json(path)
            names = list(stored) if isinstance(stored, dict) else None
            rows = [
                list(np.ravel(list(row.values()) if isinstance(row, dict) else row))
                for row in (stored.values() if names else stored)
            ]
        else:
            names, rows = _read_table(path)
        require(
            rows and len({len(row) for row in rows}) == 1, f"{path} has no rows of one length. It must hold {_CONTENT}."
        )
        values = numbers(rows, len(rows), -1)
    is_quaternion = values.shape[1] == 7 and np.allclose(np.linalg.norm(values[:, 3:], axis=1), 1, atol=_UNIT_TOLERANCE)
    if names is None and values.shape[1] - 1 in _POSE_SIZES and not is_quaternion and not (values[:, 0] % 1).any():
        names = [str(int(number)) for number in values[:, 0]]
        values = values[:, 1:]
    require(values.shape[1] in _POSE_SIZES, f"{path} has {values.shape[1]} numbers a row. It must hold {_CONTENT}.")
    return FlangePoses(names, _candidates(values, path))


def _read_table(path: Path) -> tuple[list[str] | None, list[list[str]]]:
    """A line with fewer than three numbers is a heading or a comment."""
    names = []
    rows: list[list[str]] = []
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        line = line.partition("#")[0].replace("\N{MINUS SIGN}", "-").strip()
        if ";" in line or "\t" in line:
            line = line.replace(",", ".")
        line = re.sub(r"^\((.*,.*)\)$|p?\[(.*)\]", r"\1\2", line)  # Universal Robots write p[...].
        fields = re.findall(r"[^\s,;\"]+", line)
        if sum(bool(_NUMBER.fullmatch(field)) for field in fields) < 3:
            axes = [field.lower() for field in fields if field.lower() in _COLUMN_NAMES]
            require(len(axes) < 6 or axes[:3] == ["x", "y", "z"], f"{path}, line {number}: put x, y and z first.")
            continue
        if not _NUMBER.fullmatch(fields[0]):
            names.append(fields.pop(0))
        for field in fields:
            require(_NUMBER.fullmatch(field), f"{path}, line {number}: {field} is not a plain number. Correct it.")
        require(
            not rows or len(fields) == len(rows[0]),
            f"{path}, line {number} has {len(fields)} numbers, and the first row has {len(rows[0] if rows else [])}. "
            "Fill empty fields, and remove thousands separators.",
        )
        rows.append(fields)
    return (names if len(names) == len(rows) else None), rows


def _candidates(values: np.ndarray, path: Path) -> dict[str, np.ndarray]:
    from scipy.spatial.transform import Rotation

    positions = values[:, :3]
    rest = values[:, 3:]
    if values.shape[1] >= 12:
        matrices = values.reshape(len(values), -1, 4)
        if values.shape[1] == 16 and matrices[:, 3, :3].any():  # Stored by columns.
            matrices = matrices.mT
        positions = matrices[:, :3, 3]
        stored = matrices[:, :3, :3]
        is_rotation = (
            np.allclose(stored @ stored.mT, np.eye(3), atol=_UNIT_TOLERANCE) and (np.linalg.det(stored) > 0).all()
        )
        require(is_rotation, f"{path} has a matrix that is no pose. It must hold {_CONTENT}.")
        rotations = {"matrices": Rotation.from_matrix(stored)}
    elif values.shape[1] == 7:
        is_unit = np.allclose(np.linalg.norm(rest, axis=1), 1, atol=_UNIT_TOLERANCE)
        require(
            is_unit, f"{path} has seven numbers a row, and the last four are no unit quaternion. Check its columns."
        )
        rotations = {
            "quaternions with w last": Rotation.from_quat(rest),
            "quaternions with w first": Rotation.from_quat(rest, scalar_first=True),
        }
    else:
        angles = np.radians(rest) if np.abs(rest).max() > 2 * np.pi else rest
        rotations = {name: Rotation.from_euler(axes, angles) for name, axes in _EULER_CONVENTIONS.items()}
        rotations["rotation vectors"] = Rotation.from_rotvec(angles)

    candidates = {}
    for name, rotation in rotations.items():
        poses = np.tile(np.eye(4), (len(values), 1, 1))
        poses[:, :3, :3] = rotation.as_matrix()
        poses[:, :3, 3] = positions / (1000 if np.abs(positions).max() > _MAX_METRES else 1)
        candidates[name] = poses
    return candidates
