"""Post-training static quantization of encoder.onnx to 8 bits, calibrated on the runtime's views of real photos."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import onnx
from onnxruntime import quantization

from perception.console import track
from perception.data.photos import Photo, find_camera, load_photos
from perception.errors import require
from perception.export.graph import Inputs
from perception.formats.cameras import camera_beside
from perception.formats.depth import depth_files
from perception.formats.files import atomic, sha256
from perception.formats.models import open_model, serialize_model
from perception.formats.recordings import is_recording
from perception.metrics.pose import pose_errors
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.maps import output_names
from perception.runtime.pose.onnx_encoder import load_pose_estimator, open_encoder

_MIN_PHOTOS = 4
_MAX_PHOTOS = 64
_MAX_CALIBRATION_PHOTOS = 12  # Each gives about six runs of the network.
_QUANTIZED_OPERATORS = ("Conv", "Relu", "Add", "MaxPool")  # The convolutions, and what joins them.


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


def quantize_encoder(source: Path, out: Path, real: Path, camera: Path | None) -> QuantizationCost:
    """Writes an 8-bit copy of a float encoder.onnx, and returns what that costs in accuracy and gains in speed.

    Args:
        source: The float encoder.
        out: The ONNX file to write.
        real: A folder or recording of the camera's photos. Some calibrate, and the others measure the cost.
        camera: Their camera file. By default, the one beside them.
    """
    float_estimator, metadata = open_encoder(source)
    require("quantized_from_sha256" not in metadata, f"{source} is already 8-bit. Give the float encoder.")
    require(out.suffix == ".onnx" and out.resolve() != source.resolve(), f"--out is {out}. Give a new .onnx file.")
    require(real.is_dir() or is_recording(real), f"{real} is not a folder. Give the camera's photos with --real.")

    camera = camera_beside(real, camera)
    photos = load_photos(
        real, find_camera(real, camera), _MAX_PHOTOS, depth_files(float_estimator.input_spec.inputs, camera)
    )
    require(len(photos) >= _MIN_PHOTOS, f"{real} has {len(photos)} photos. Give at least {_MIN_PHOTOS}.")
    stride = max(2, math.ceil(len(photos) / _MAX_CALIBRATION_PHOTOS))
    calibration_photos = photos[::stride]
    held_out_photos = [photo for index, photo in enumerate(photos) if index % stride != 0]

    model = quantize_convolutions(source, _CalibrationReader(source, float_estimator, calibration_photos))
    with atomic(out, keep_earlier=True) as partial:
        partial.write_bytes(serialize_model(model, {**metadata, "quantized_from_sha256": sha256(source)}))
        return _measure_cost(float_estimator, load_pose_estimator(partial), held_out_photos)


class _CalibrationReader(quantization.CalibrationDataReader):
    """Gives onnxruntime the inputs that the float network gets while the part's pose is estimated in each photo."""

    def __init__(self, source: Path, float_estimator: PoseEstimator, photos: Sequence[Photo]) -> None:
        self._session, _ = open_model(source)
        self._output_names = output_names(len(float_estimator.parts), float_estimator.settings.has_instance_masks)
        self._estimator = PoseEstimator(
            self._run_and_record,
            float_estimator.part,
            float_estimator.input_spec,
            float_estimator.parts,
            float_estimator.settings,
        )
        self._recorded: list[Inputs] = []
        self._inputs = self._generate_inputs(photos)

    def get_next(self) -> Inputs | None:
        return next(self._inputs, None)

    def _run_and_record(self, inputs: Inputs) -> list[np.ndarray]:
        self._recorded.append(inputs)
        return self._session.run(self._output_names, inputs)

    def _generate_inputs(self, photos: Sequence[Photo]) -> Iterator[Inputs]:
        for photo in track(photos, "Calibrating on the photos", len(photos)):
            self._estimator.estimate_pose(photo.rgb, photo.camera, depth=photo.depth)
            yield from self._recorded
            self._recorded.clear()


def _nodes_to_quantize(graph: onnx.GraphProto) -> list[str]:
    """Names the nodes from the first convolution to the last. The views' geometry and the heads need their floats."""
    convolutions = [index for index, node in enumerate(graph.node) if node.op_type == "Conv"]
    trunk = graph.node[convolutions[0] : convolutions[-1] + 1]
    float_tensors = {
        value.name for value in graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    return [node.name for node in trunk if node.op_type in _QUANTIZED_OPERATORS and node.output[0] in float_tensors]


def quantize_convolutions(source: Path, reader: quantization.CalibrationDataReader) -> onnx.ModelProto:
    """Returns the model in `source` with an 8-bit trunk, calibrated on the inputs that `reader` gives."""
    model = onnx.load(source)
    logging.disable(logging.WARNING)  # onnxruntime advises a preprocessing that the exporter has already done.
    try:
        with tempfile.TemporaryDirectory() as scratch:
            quantized_path = Path(scratch, "int8.onnx")
            quantization.quantize_static(
                model,
                quantized_path,
                reader,
                nodes_to_quantize=_nodes_to_quantize(model.graph),
                per_channel=True,
                reduce_range=True,  # Seven bits for the weights: processors without VNNI overflow on eight.
                activation_type=quantization.QuantType.QUInt8,
            )
            return onnx.load(quantized_path)
    finally:
        logging.disable(logging.NOTSET)


class _TimedEstimator:
    """Keeps how long each photo took, and counts those in which the part was detected."""

    def __init__(self, estimator: PoseEstimator) -> None:
        self._estimator = estimator
        self.seconds: list[float] = []
        self.detections = 0

    def estimate_pose(self, photo: Photo) -> Estimate | None:
        start_time = time.perf_counter()
        estimate = self._estimator.estimate_pose(photo.rgb, photo.camera, depth=photo.depth)
        self.seconds.append(time.perf_counter() - start_time)
        if estimate:
            self.detections += 1
        return estimate


def _measure_cost(
    float_estimator: PoseEstimator, int8_estimator: PoseEstimator, photos: Sequence[Photo]
) -> QuantizationCost:
    float_runs = _TimedEstimator(float_estimator)
    int8_runs = _TimedEstimator(int8_estimator)
    translation_errors = []
    rotation_errors = []
    for photo in track(photos, "Comparing the two", len(photos)):
        reference = float_runs.estimate_pose(photo)
        quantized = int8_runs.estimate_pose(photo)
        if reference and quantized:
            errors = pose_errors(
                reference.camera_from_part, quantized.camera_from_part, float_estimator.part, reference.camera
            )
            translation_errors.append(errors.translation)
            rotation_errors.append(errors.rotation)
    return {
        "held_out_photos": len(photos),
        "found_before": float_runs.detections,
        "found_after": int8_runs.detections,
        "median_shift_m": float(np.median(translation_errors)) if translation_errors else None,
        "median_turn_deg": float(np.degrees(np.median(rotation_errors))) if rotation_errors else None,
        "speed_ratio": float(np.median(float_runs.seconds) / np.median(int8_runs.seconds)),
    }
