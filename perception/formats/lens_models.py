"""Finds the lens distortion among a camera file's values, as OpenCV's five or eight coefficients.

A fisheye lens becomes the rational model that agrees with it, so nothing else in the package needs a second model.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say_once
from perception.errors import require
from perception.formats.files import numbers
from perception.geometry.camera import NO_DISTORTION, Camera

_MODEL_KEYS = ("distortionmodel", "lensmodel", "cameramodel", "model")
_LIST_KEY = re.compile(r"(lens)?dist(ortion)?(s|coef+(icient)?s?|param(eter)?s|vector)?|d|coef+s|kc|camdist")
_COEFFICIENT_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")  # In OpenCV's order.
_FISHEYE_KEYS = ("k1", "k2", "k3", "k4")
_LOOKS_LIKE_DISTORTION = re.compile(r"dist(?!ance)|coef|radial|tangential|^(xi|[ks]\d|p[12])$")

_OPENCV_COUNTS = (0, 4, 5, 8, 12, 14)
_OPENCV_MODELS = re.compile(  # librealsense projects through each of its Brown-Conrady models in this way.
    r"|none|pinhole|(full.?)?opencv|plumb.?bob|rational.*|radtan|radial.?tangential|.*brown.?conrady"
)
_FISHEYE_MODELS = re.compile("fisheye|equi|kannala")

_MAX_FISHEYE_ANGLE = np.radians(80)  # From the optical axis. The package's rays have z = 1, which ends at 90 degrees.
_FIT_SAMPLES = 200
_MAX_FIT_ERROR = 0.5  # Pixels.


def lens_distortion(fields: Mapping[str, Any], pinhole: Camera, path: Path) -> tuple[float, ...]:
    """k1, k2, p1, p2 and k3, followed by k4 to k6 if the lens needs them. `pinhole` has the file's other values."""
    model = next((str(fields[key]).lower() for key in _MODEL_KEYS if fields.get(key)), "")
    list_key = next((key for key in fields if _LIST_KEY.fullmatch(key) and _is_listing(fields[key])), None)
    _refuse_unread_terms(fields, list_key, path)
    is_fisheye = bool(fields.get("fisheyemodel") or _FISHEYE_MODELS.search(model))
    if list_key:
        listed = fields[list_key]
        coefficients = numbers(listed["data"] if isinstance(listed, Mapping) else listed, -1)
    else:
        coefficients = numbers([fields.get(key, 0) for key in (_FISHEYE_KEYS if is_fisheye else _COEFFICIENT_KEYS)], -1)

    if is_fisheye:
        require(
            len(coefficients) >= len(_FISHEYE_KEYS) and not coefficients[len(_FISHEYE_KEYS) :].any(),
            f"{path}: a fisheye lens has four coefficients, and it gives {len(coefficients)}. Give k1 to k4.",
        )
        return _rational_from_fisheye(coefficients[: len(_FISHEYE_KEYS)], pinhole, path)
    require(
        len(coefficients) in _OPENCV_COUNTS,
        f"{path}: distortion has {len(coefficients)} numbers. Give OpenCV's k1, k2, p1, p2 and optionally k3.",
    )
    # The model's name does not matter for zeros, or under this package's own key, which is always OpenCV's model.
    is_opencv_model = _OPENCV_MODELS.fullmatch(model) or not coefficients.any() or list_key == "distortion"
    require(
        is_opencv_model and not coefficients[len(_COEFFICIENT_KEYS) :].any(),
        f"{path} has a lens model ({model or 'unnamed'}) beyond OpenCV's plain, rational and fisheye ones. Calibrate "
        "with `sim2real rig camera`, or undistort the photos and give their new matrix.",
    )
    if len(coefficients) == len(_FISHEYE_KEYS) and coefficients.any() and not model and list_key != "distortion":
        say_once(
            f"Warning: {path} has four distortion terms and names no lens model, so they are taken for k1, k2, p1 and "
            "p2. If they are from cv2.fisheye, add distortion_model: fisheye. If not, add distortion_model: radtan."
        )
    padded = np.pad(coefficients, (0, len(_COEFFICIENT_KEYS)))[: len(_COEFFICIENT_KEYS)]
    is_rational = padded[len(NO_DISTORTION) :].any()
    return tuple((padded if is_rational else padded[: len(NO_DISTORTION)]).tolist())


def _is_listing(value: Any) -> bool:
    return value is not None and (not isinstance(value, Mapping) or "data" in value)


def _refuse_unread_terms(fields: Mapping[str, Any], list_key: str | None, path: Path) -> None:
    """Beside a list of coefficients, other such keys are usually their errors, or settings of the calibration."""
    if list_key:
        return
    for key, value in fields.items():
        names = [key, *value] if isinstance(value, Mapping) else [key]
        looks_like_distortion = any(_LOOKS_LIKE_DISTORTION.search(str(name).lower()) for name in names)
        if looks_like_distortion and key not in (*_COEFFICIENT_KEYS, *_MODEL_KEYS):
            require(
                isinstance(value, bool) or not re.search("[1-9]", str(value)),
                f"{path} has {key}, which looks like lens distortion and is not understood. Give it as "
                "distortion: [k1, k2, p1, p2, k3], or remove it.",
            )


def _rational_from_fisheye(coefficients: np.ndarray, pinhole: Camera, path: Path) -> tuple[float, ...]:
    """Fits the radial terms, out to the image's corners. Cleared of its denominator, the problem is linear."""

    def distorted(angles: np.ndarray) -> np.ndarray:
        return angles * np.polyval([*coefficients[::-1], 1], angles**2)

    corner_x = max(pinhole.cx, pinhole.width - pinhole.cx) / pinhole.fx
    corner_y = max(pinhole.cy, pinhole.height - pinhole.cy) / pinhole.fy
    angles = np.linspace(0, _MAX_FISHEYE_ANGLE, _FIT_SAMPLES)[1:]
    is_beyond_corner = distorted(angles) > np.hypot(corner_x, corner_y)
    if is_beyond_corner.any():
        angles = np.linspace(0, angles[is_beyond_corner][0], _FIT_SAMPLES)[1:]
    else:
        say_once(f"Warning: {path} sees over 80 degrees from its axis. Nothing beyond that is placed correctly.")

    radii = np.tan(angles)
    ratios = distorted(angles) / radii
    powers = radii[:, None] ** np.array([2, 4, 6])
    denominators = 1 + powers[:, 0]
    for _ in range(5):  # Weighing by the last denominators makes the residuals those in the image.
        weights = radii / denominators
        system = np.hstack([powers, -ratios[:, None] * powers]) * weights[:, None]
        terms, *_ = np.linalg.lstsq(system, (ratios - 1) * weights, rcond=None)
        denominators = 1 + powers @ terms[3:]
    errors = radii * ((1 + powers @ terms[:3]) / denominators - ratios) * max(pinhole.fx, pinhole.fy)
    require(
        (denominators > 0).all() and np.abs(errors).max() < _MAX_FIT_ERROR,
        f"{path} has fisheye coefficients that bend too sharply towards the corners. Calibrate with views out there.",
    )
    k1, k2, k3, k4, k5, k6 = terms.tolist()
    return (k1, k2, 0.0, 0.0, k3, k4, k5, k6)
