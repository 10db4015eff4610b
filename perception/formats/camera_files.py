"""Parses each form that a camera file takes into plain dicts and lists, which `intrinsics` then interprets."""

import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.bags import bag_camera, is_bag, split_topic
from perception.formats.camera_tools import parse_tool_text, read_matlab
from perception.formats.files import expecting, read_json, read_text, require_size

_FIELD_OF_VIEW = re.compile(r"([hvd]?fov)=(.*)", re.IGNORECASE)
_YAML_KEY = re.compile(r"^[^#\n]*\w['\"]?\s*:", re.MULTILINE)
_YAML_DOCUMENT_END = re.compile(r"\n---\s*$", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_LETTER = re.compile(r"[^\W\d_eE]")  # Any but the e of an exponent.
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_MATRIX_ENTRIES = 9
_MAX_BYTES = 100_000_000
_MAX_ARRAY_BYTES = 1000


def stored_camera(path: Path) -> Any:
    """Returns a camera file's content: a mapping, or a list for a bare matrix.

    A `path` that does not exist may be a field of view, such as `hfov=70`.
    """
    field_of_view = _FIELD_OF_VIEW.fullmatch(path.name)
    if field_of_view and not path.exists():
        key, degrees = field_of_view.groups()
        return {key: degrees}
    if is_bag(path):
        camera_info = bag_camera(path)
        require(camera_info, f"{path} has no camera_info beside its images. Give a camera file.")
        return camera_info
    if not path.exists() and split_topic(path)[0].is_file():
        path, _ = split_topic(path)
    require_size(path, _MAX_BYTES, "Give a camera file.")
    if path.suffix.lower() == ".mat":
        return read_matlab(path)
    if path.suffix.lower() == ".npz":
        return _read_arrays(path)
    require(path.suffix.lower() != ".bin", f"{path} is binary. Have COLMAP's model_converter write it as TXT.")
    require(
        path.suffix.lower() not in (".pkl", ".pickle", ".p"), f"{path} is a pickle, which could run code. Use np.savez."
    )
    if path.suffix.lower() == ".npy":
        with expecting(path, "a 3 x 3 matrix of numbers"):
            return np.load(path, allow_pickle=False, mmap_mode="r").reshape(_MATRIX_ENTRIES).tolist()
    return _parse_text_file(path)


def _read_arrays(path: Path) -> dict[str, Any]:
    """Only the small arrays of numbers or text. A calibration's file often holds all its views too."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for entry in archive.infolist():
                if entry.file_size <= _MAX_ARRAY_BYTES:
                    with suppress(ValueError):  # An array of objects would need unpickling.
                        array = np.lib.format.read_array(archive.open(entry), allow_pickle=False)
                        arrays[entry.filename.removesuffix(".npy")] = array.tolist()
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not what np.savez writes. Save it again.") from error
    require("arr_0" not in arrays, f"{path} does not name its arrays. Save it with np.savez(file, mtx=..., dist=...).")
    return arrays


def _parse_text_file(path: Path) -> Any:
    """The form is told from the content, since OpenCV, ROS and others use the same suffixes."""
    text = read_text(path).lstrip()
    require(text, f"{path} is empty. Give a camera file.")
    if text.startswith(("%YAML:", "<")) or "!!opencv-matrix" in text:
        return _parse_opencv(path, text)
    if text.startswith("{") and path.suffix.lower() not in (".yaml", ".yml"):
        return read_json(path)
    if cameras := parse_tool_text(path, text):
        return cameras
    if _YAML_KEY.search(text):
        return _parse_yaml(path, text)
    return _parse_bare_matrix(path, text)


def _parse_opencv(path: Path, text: str) -> Any:
    if not text.startswith(("%", "<")):  # OpenCV needs the YAML header, which people remove for other parsers.
        text = f"%YAML:1.0\n---\n{text}"
    try:
        storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        return _plain_value(storage.root())
    except (cv2.error, SystemError, RecursionError) as error:
        raise UserError(f"{path} is not a file that OpenCV's FileStorage can read. Save it again.") from error


def _plain_value(node: cv2.FileNode) -> Any:
    if node.isMap():
        keys = node.keys()
        return {key: _plain_value(node.getNode(key)) for key in keys}
    if node.isSeq():
        return [_plain_value(node.at(index)) for index in range(node.size())]
    return node.string() if node.isString() else node.real()


def _parse_yaml(path: Path, text: str) -> Any:
    from perception.formats.configs import parse_yaml

    if "header:" in text:  # The echo of a ROS topic has one document for each message. The first will do.
        text = _YAML_DOCUMENT_END.split(text, maxsplit=1)[0]
    return parse_yaml(text, str(path))


def _parse_bare_matrix(path: Path, text: str) -> list[float]:
    """Reads nine numbers with any separators. Comments and lines with words are skipped, but for NumPy's "array"."""
    lines = [line.partition("#")[0] for line in text.splitlines()]
    rows = "\n".join(line for line in lines if not _LETTER.search(line.replace("array", "")))
    entries = _NUMBER.findall(rows)
    count = len(entries)
    if count != _MATRIX_ENTRIES:  # Nine numbers that have been cut at their decimal commas are more than nine.
        entries = _NUMBER.findall(_DECIMAL_COMMA.sub(".", rows))
    require(
        len(entries) == _MATRIX_ENTRIES,
        f"{path} has {count} numbers on lines without words, and a camera matrix has 9. Give its rows.",
    )
    return [float(entry) for entry in entries]
