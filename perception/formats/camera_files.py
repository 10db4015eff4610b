"""The many ways of writing down a camera, each brought to plain values."""

import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.bags import bag_camera, is_bag
from perception.formats.files import expecting, read_json, read_text, require_file

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_ANGLE = re.compile(r"([hvd]?fov)=(.*)", re.I)


def _plain(node: Any) -> Any:
    """From a `cv2.FileNode`."""
    if node.isMap():
        return {key: _plain(node.getNode(key)) for key in node.keys()}  # noqa: SIM118
    if node.isSeq():
        return [_plain(node.at(at)) for at in range(node.size())]
    return node.string() if node.isString() else node.real()


def _opencv(path: Path, text: str) -> Any:
    try:
        storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        return _plain(storage.root())
    except (cv2.error, SystemError, RecursionError) as error:
        raise UserError(f"{path} is not a file that OpenCV's FileStorage can read. Save it again.") from error


def _bare_matrix(path: Path, text: str) -> list[float]:
    lines = [line.partition("#")[0] for line in text.splitlines()]
    rows = "\n".join(line for line in lines if not re.search(r"[^\W\d_eE]", line.replace("array", "")))
    # Nine numbers that have been cut at their decimal commas are more than nine.
    readings = [_NUMBER.findall(it) for it in (rows, re.sub(r"(?<=\d),(?=\d)", ".", rows))]
    found = next((it for it in readings if len(it) == 9), None)
    if found is None:
        raise UserError(
            f"{path} has {len(readings[0])} numbers on lines without words, and a camera matrix has 9. Give its rows."
        )
    return [float(it) for it in found]


def stored_camera(path: Path) -> Any:
    """A mapping, or a bare matrix as a list. A `path` that is no file may be an angle, such as hfov=70."""
    if not path.exists() and (angle := _ANGLE.fullmatch(path.name)):
        return {angle[1]: angle[2]}
    if is_bag(path):
        values = bag_camera(path)
        require(values, f"{path} has no camera_info beside its images. Give a camera file.")
        return values
    require_file(path)
    if path.suffix.lower() == ".npy":
        with expecting(path, "a 3 x 3 matrix of numbers"):
            return np.load(path, allow_pickle=False, mmap_mode="r").reshape(9).tolist()
    text = read_text(path).lstrip()
    require(text, f"{path} is empty. Give a camera file.")
    if text.startswith(("%YAML:", "<")) or "!!opencv-matrix" in text:
        return _opencv(path, text if text.startswith(("%", "<")) else f"%YAML:1.0\n---\n{text}")
    if text.startswith("{") and path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    if not re.search(r"^[^#\n]*\w['\"]?\s*:", text, re.M):
        return _bare_matrix(path, text)
    from perception.formats.configs import parse_yaml

    return parse_yaml(re.split(r"\n---\s*$", text, maxsplit=1, flags=re.M)[0] if "header:" in text else text, str(path))
