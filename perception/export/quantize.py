"""An 8-bit copy of encoder.onnx, calibrated on the views that the runtime takes of real photos."""

import json
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import onnx
from onnxruntime import quantization

from perception.console import track
from perception.data.photos import Photo, find_camera, load_photos
from perception.errors import require
from perception.formats.cameras import camera_beside
from perception.formats.depth import depth_files
from perception.formats.files import atomic, sha256
from perception.formats.models import open_model
from perception.formats.recordings import is_recording
from perception.metrics.pose import pose_errors
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.maps import output_names
from perception.runtime.pose.onnx_encoder import load_pose_estimator, open_encoder

_MAX_PHOTOS, _MIN_PHOTOS = 64, 4
_CALIBRATING = 12  # Photos at most. Each gives about six runs of the network.


class QuantizationCost(TypedDict):
    """How the 8-bit encoder compares with the float one, on photos that did not calibrate it."""

    held_out_photos: int
    found_before: int
    """Photos in which the float encoder detects the part."""
    found_after: int
    """Photos in which the 8-bit encoder does."""
    median_shift_m: float | None
    """Between the two poses' translations. None if there is no photo in which both detect the part."""
    median_turn_deg: float | None
    """Between their rotations."""
    speed_ratio: float
    """How many times faster a pose is estimated with the 8-bit encoder."""


def _runs(source: Path, photos: Sequence[Photo]) -> Iterator[dict[str, np.ndarray]]:
    """The inputs that the float encoder gets while it locates the part."""
    session, own, given = open_model(source)[0], load_pose_estimator(source), []

    def network(inputs: dict[str, np.ndarray]) -> Any:
        given.append(inputs)
        return session.run(output_names(len(own.parts)), inputs)

    estimator = PoseEstimator(network, own.part, own.input_spec, own.parts)
    for photo in track(photos, "Calibrating on the photos", len(photos)):
        estimator.estimate_pose(photo.rgb, photo.camera, depth=photo.depth)
        yield from given
        given.clear()


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, runs: Iterator[dict[str, np.ndarray]]) -> None:
        self._runs = runs

    def get_next(self) -> Any:
        return next(self._runs, None)


def _quantized(source: Path, photos: Sequence[Photo]) -> onnx.ModelProto:
    """Only the convolutions, and what joins them. The views' geometry and the heads need their floats."""
    model = onnx.load(source)
    kinds = [node.op_type for node in model.graph.node]
    first, last = kinds.index("Conv"), len(kinds) - kinds[::-1].index("Conv")
    joining = ("Conv", "Relu", "Add", "MaxPool")
    floats = {it.name for it in model.graph.value_info if it.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    nodes = [it.name for it in model.graph.node[first:last] if it.op_type in joining and it.output[0] in floats]
    logging.disable(logging.WARNING)  # It advises a preprocessing that the exporter has already done.
    try:
        with tempfile.TemporaryDirectory() as scratch:
            # Seven bits for the weights: processors without VNNI overflow on eight.
            settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
            target = Path(scratch, "int8.onnx")
            quantization.quantize_static(
                model, target, _Reader(_runs(source, photos)), nodes_to_quantize=nodes, **settings
            )
            return onnx.load(target)
    finally:
        logging.disable(logging.NOTSET)


def _located(estimator: PoseEstimator, photo: Photo) -> tuple[Estimate | None, float]:
    started = time.perf_counter()
    return estimator.estimate_pose(photo.rgb, photo.camera, depth=photo.depth), time.perf_counter() - started


def _cost(exact: PoseEstimator, small: PoseEstimator, photos: Sequence[Photo]) -> QuantizationCost:
    rows = [(*_located(exact, it), *_located(small, it)) for it in track(photos, "Comparing the two", len(photos))]
    before, slow, after, fast = zip(*rows, strict=True)
    pairs = [(it, other) for it, other in zip(before, after, strict=True) if it and other]
    errors = [pose_errors(it.camera_from_part, other.camera_from_part, exact.part, it.camera) for it, other in pairs]
    return {
        "held_out_photos": len(photos),
        "found_before": sum(map(bool, before)),
        "found_after": sum(map(bool, after)),
        "median_shift_m": float(np.median([it.translation for it in errors])) if pairs else None,
        "median_turn_deg": float(np.degrees(np.median([it.rotation for it in errors]))) if pairs else None,
        "speed_ratio": float(np.median(slow) / np.median(fast)),
    }


def quantize_encoder(source: Path, out: Path, real: Path, camera: Path | None) -> QuantizationCost:
    """Returns how far its poses are from the float encoder's, on photos that did not calibrate it."""
    exact, metadata = open_encoder(source)
    require("quantized_from_sha256" not in metadata, f"{source} is already 8-bit. Give the float encoder.")
    require(out.suffix == ".onnx" and out.resolve() != source.resolve(), f"--out is {out}. Give a new .onnx file.")
    require(real.is_dir() or is_recording(real), f"{real} is not a folder. Give the camera's photos with --real.")
    camera = camera_beside(real, camera)
    photos = load_photos(real, find_camera(real, camera), _MAX_PHOTOS, depth_files(exact.input_spec.inputs, camera))
    require(len(photos) >= _MIN_PHOTOS, f"{real} has {len(photos)} photos. Give at least {_MIN_PHOTOS}.")
    every = max(2, -(-len(photos) // _CALIBRATING))
    model = _quantized(source, photos[::every])
    described = dict(metadata) | {"quantized_from_sha256": sha256(source)}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in described.items()})
    with atomic(out, keep_earlier=True) as partial:
        partial.write_bytes(model.SerializeToString())
        return _cost(exact, load_pose_estimator(partial), [it for at, it in enumerate(photos) if at % every])
