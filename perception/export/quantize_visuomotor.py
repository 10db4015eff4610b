"""Post-training static quantization of a visuomotor encoder.onnx to 8 bits, calibrated on real photos."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
from onnxruntime import quantization

from perception.errors import require
from perception.export.graph import Inputs
from perception.export.quantize import quantize_convolutions
from perception.formats.files import atomic, sha256
from perception.formats.models import serialize_model
from perception.runtime.visuomotor import EncodedImages, OnnxVisuomotorEncoder

MIN_PHOTOS = 4
MAX_PHOTOS = 64
_MAX_CALIBRATION_PHOTOS = 32


class VisuomotorQuantizationCost(TypedDict):
    """How the 8-bit encoder compares with the float one, on photos that did not calibrate it."""

    held_out_photos: int
    median_state_changes: dict[str, float]
    """By label, in its units."""
    relative_feature_change: float
    """The root mean square of the features' change, over that of their variation between the photos."""
    speed_ratio: float
    """How many times faster the 8-bit encoder is."""


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, photos: Sequence[Inputs]) -> None:
        self._photos = iter(photos)

    def get_next(self) -> Inputs | None:
        return next(self._photos, None)


def quantize_visuomotor(
    encoder: OnnxVisuomotorEncoder, out: Path, photos: Sequence[Inputs]
) -> VisuomotorQuantizationCost:
    """Writes an 8-bit copy of `encoder`, and returns what that changes.

    `photos` are at least MIN_PHOTOS inputs of its graph. Some calibrate, and the others measure the change.
    """
    source = encoder.path
    require("quantized_from_sha256" not in encoder.metadata, f"{source} is already 8-bit. Give the float encoder.")
    require(out.suffix == ".onnx" and out.resolve() != source.resolve(), f"--out is {out}. Give a new .onnx file.")
    stride = max(2, math.ceil(len(photos) / _MAX_CALIBRATION_PHOTOS))
    held_out_photos = [photo for index, photo in enumerate(photos) if index % stride != 0]

    model = quantize_convolutions(source, _CalibrationReader(photos[::stride]))
    metadata = encoder.metadata.copy()
    metadata["quantized_from_sha256"] = sha256(source)
    with atomic(out, keep_earlier=True) as partial:
        partial.write_bytes(serialize_model(model, metadata))
        return _measure_cost(encoder, OnnxVisuomotorEncoder(partial), held_out_photos)


def _measure_cost(
    float_encoder: OnnxVisuomotorEncoder, int8_encoder: OnnxVisuomotorEncoder, photos: Sequence[Inputs]
) -> VisuomotorQuantizationCost:
    before, float_seconds = _encode_all(float_encoder, photos)
    after, int8_seconds = _encode_all(int8_encoder, photos)
    state_changes = np.median(np.abs(after.state - before.state), axis=0)
    feature_change = np.square(after.features - before.features).mean()
    feature_variance = before.features.var(axis=0).mean()
    return {
        "held_out_photos": len(photos),
        "median_state_changes": dict(zip(float_encoder.state_names, state_changes.tolist(), strict=True)),
        "relative_feature_change": math.sqrt(feature_change / max(feature_variance, 1e-12)),
        "speed_ratio": float_seconds / int8_seconds,
    }


def _encode_all(encoder: OnnxVisuomotorEncoder, photos: Sequence[Inputs]) -> tuple[EncodedImages, float]:
    """Returns the photos' encodings as one batch, and the median seconds that one took."""
    encodings = []
    seconds = []
    for photo in photos:
        start_time = time.perf_counter()
        encodings.append(encoder.encode(photo.get("images"), photo.get("depth")))
        seconds.append(time.perf_counter() - start_time)
    fields = [np.concatenate(arrays) for arrays in zip(*encodings, strict=True)]
    return EncodedImages(*fields), float(np.median(seconds))
