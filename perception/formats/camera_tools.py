"""Parses the camera files of COLMAP, the ZED, RealSense's tools and MATLAB, into the keys that `intrinsics` reads.

A file of several cameras becomes a mapping from each one's name to its values.
"""

import configparser
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import numbers, one_line

_COLMAP_LINE = re.compile(r"^ *(\d+) +([A-Z_]{3,}) +(\d+) +(\d+) +(.*)$", re.MULTILINE)
_COLMAP_PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
}

_ZED_SECTION = re.compile(r"^\[(LEFT|RIGHT)_CAM_", re.MULTILINE)
_ZED_SIZES = {
    "2K": (2208, 1242),
    "FHD": (1920, 1080),
    "FHD1200": (1920, 1200),
    "HD": (1280, 720),
    "SVGA": (960, 600),
    "VGA": (672, 376),
}

_REALSENSE_HEADING = re.compile(r'Intrinsic of "([^"]+)" */ *(\d+x\d+).*')  # In `rs-enumerate-devices -c`.
_REALSENSE_PRINTED = re.compile(r"(\d+)x(\d+) +p\[(\S+) (\S+)\] +f\[(\S+) (\S+)\] +([^\[]*?) *\[([^\]]*)\]")


def parse_tool_text(path: Path, text: str) -> dict[str, Any] | None:
    """Returns None for a text that is of none of these tools."""
    text = text.replace("\t", " ")
    if _COLMAP_LINE.search(text):
        return _parse_colmap(path, text)
    if _ZED_SECTION.search(text):
        return _parse_zed(path, text)
    if _REALSENSE_HEADING.search(text):
        return _parse_realsense_listing(text)
    if printed := _REALSENSE_PRINTED.search(text):  # As Python prints pyrealsense2's intrinsics.
        *values, model, coefficients = printed.groups()
        keys = ("width", "height", "ppx", "ppy", "fx", "fy")
        return dict(zip(keys, map(float, values), strict=True)) | {"model": model, "coeffs": coefficients.split()}
    return None


def _parse_colmap(path: Path, text: str) -> dict[str, Any]:
    cameras = {}
    for camera_id, model, width, height, parameters in _COLMAP_LINE.findall(text):
        require(
            model in _COLMAP_PARAMETERS,
            f"{path} has COLMAP's {model} model. Calibrate with one of {', '.join(_COLMAP_PARAMETERS)}.",
        )
        names = _COLMAP_PARAMETERS[model].split()
        require(
            len(parameters.split()) == len(names),
            f"{path}: {model} has the parameters {', '.join(names)}, and camera {camera_id} gives another number.",
        )
        values = dict(zip(names, map(float, parameters.split()), strict=True))
        if "f" in values:
            values["fx"] = values["fy"] = values.pop("f")
        lens = "fisheye" if "FISHEYE" in model else "opencv"
        cameras[f"camera{camera_id}"] = {"width": int(width), "height": int(height), "model": lens, **values}
    return cameras


def _parse_zed(path: Path, text: str) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise UserError(f"{path} is damaged ({one_line(error)}). Download it again.") from error
    cameras = {}
    for name in parser.sections():
        side, _, mode = name.partition("_CAM_")
        if mode in _ZED_SIZES:
            # Some models' files have their whole lens model in a section of its own.
            lens = dict(parser[f"{side}_DISTO"]) if parser.has_section(f"{side}_DISTO") else {}
            values = {key: value.replace(",", ".") for key, value in (dict(parser[name]) | lens).items()}
            cameras[name] = {"resolution": _ZED_SIZES[mode], **values}
    return cameras


def _parse_realsense_listing(text: str) -> dict[str, Any]:
    _, *pieces = _REALSENSE_HEADING.split(text)
    cameras = {}
    for stream, size, lines in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        values = dict(re.findall(r"^ *(Width|Height|PP[XY]|F[xy]|Distortion|Coeffs): *(.*?) *$", lines, re.MULTILINE))
        lens = {"model": values.pop("Distortion"), "coeffs": values.pop("Coeffs").split()}
        cameras[f"{stream.replace(' ', '')}_{size}"] = values | lens
    return cameras


def read_matlab(path: Path) -> dict[str, Any]:
    """The variables of a .mat file, or the fields of its only struct."""
    from scipy.io import loadmat

    advice = "Save its numbers alone: s = toStruct(cameraParams); save('camera.mat', '-struct', 's', '-v7')."
    try:
        stored = loadmat(path, simplify_cells=True)
    except Exception as error:  # SciPy's reader raises whatever it happens to meet.
        raise UserError(f"{path} cannot be read ({one_line(error)}). {advice}") from error
    require("__function_workspace__" not in stored, f"{path} holds a MATLAB object. {advice}")
    variables = {name: value for name, value in stored.items() if not name.startswith("__")}
    structs = [value for value in variables.values() if isinstance(value, dict)]
    return structs[0] if len(variables) == len(structs) == 1 else variables


def from_matlab(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts the normalized keys of MATLAB's cameraParameters, or of Bouguet's toolbox. Others stay as they are."""
    if {"fc", "cc"} <= fields.keys():
        fx, fy, cx, cy = numbers([*np.ravel(fields["fc"]), *np.ravel(fields["cc"])], 4).tolist()
        size = {"width": fields.get("nx"), "height": fields.get("ny")}
        return {"fx": fx, "fy": fy, "cx": cx, "cy": cy, "distortion": fields.get("kc", []), **size}
    if "radialdistortion" not in fields or not {"k", "intrinsicmatrix", "focallength"} & fields.keys():
        return fields

    if "k" in fields or "intrinsicmatrix" in fields:
        matrix = numbers(fields.get("k", fields.get("intrinsicmatrix")), 3, 3)
        matrix = matrix.T if matrix[2, :2].any() else matrix
    else:
        matrix = np.diag([*numbers(fields["focallength"], 2), 1])
        matrix[:2, 2] = numbers(fields["principalpoint"], 2)
    matrix[:2, 2] -= 1  # MATLAB counts pixels from 1.
    radial = numbers(fields["radialdistortion"], -1).tolist()
    tangential = numbers(fields.get("tangentialdistortion", [0, 0]), 2).tolist()
    converted = {"k": matrix, "distortion": [*radial[:2], *tangential, *radial[2:]]}
    if np.size(fields.get("imagesize", [])):
        converted["size"] = numbers(fields["imagesize"], 2)[::-1]
    return converted
