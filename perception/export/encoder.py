"""Exports an encoder as encoder.onnx. The graph of a visuomotor one is in `export.visuomotor`."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from perception.encoder.checkpoint import StoredEncoder
from perception.encoder.inference import FrameEncoder
from perception.encoder.loading import is_visuomotor
from perception.encoder.pose import PoseEncoder
from perception.export.graph import Inputs, largest_error, write_graph
from perception.export.visuomotor import export_visuomotor
from perception.formats.configs import to_stored
from perception.formats.model_metadata import EncoderMetadata, StoredInputSpec
from perception.formats.models import FORMAT_VERSION, encode_mesh
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh
from perception.geometry.views import View, crop_view, whole_view
from perception.runtime.pose.maps import STRIDE, InputSpec, network_inputs

# The descriptions are stored in the file's metadata. A cell there is a feature-map pixel.
_INPUT_DESCRIPTIONS = {
    "frame": "(H, W, 3) uint8 RGB, as the camera gave it",
    "camera": "(9,) fx, fy, cx, cy, k1, k2, p1, p2, k3, in OpenCV's convention",
    "views": "(B, 3, 3) from a view's pixel (x, y, 1) to a direction in the camera's frame",
    "rows": "(h,) 0, 1, ... h - 1, for views h pixels high; a multiple of 16",
    "columns": "(w,) likewise",
    "depth": "(H, W) float32 metres along z, aligned to the frame; 0 where there is no reading",
}
_OUTPUT_DESCRIPTIONS = {
    "mask": "(B, h/4, w/4) chance that the part is visible",
    "centre": "(B, h/4, w/4, 2) votes for the part's centre, x and y in the view's pixels",
    "size": "(B, h/4, w/4) votes for the part's diameter, in the view's pixels",
    "surface": "(B, h/4, w/4, 3) the point seen at each cell's centre, metres in the mesh's frame",
    "certainty": "(B, h/4, w/4) chance that the point is near the truth",
    "features": "(B, C) summary of the part's appearance",
    "part": "(B, h/4, w/4) int64: which part the other outputs speak of, as an index into object_ids",
    "instance_masks": "(B, 2, h, w) chances of the visible and the amodal mask of the instance in a crop's middle",
}
_DYNAMIC_AXES = {
    "frame": {0: "H", 1: "W"},
    "depth": {0: "H", 1: "W"},
    "views": {0: "B"},
    "rows": {0: "h"},
    "columns": {0: "w"},
}
_ARGMAX_OUTPUTS = ("surface", "certainty", "part")  # These depend on which surface point is the likeliest.


def export_encoder(checkpoint: StoredEncoder, path: Path) -> float:
    """Writes the ONNX file, and returns the largest mismatch between it and the checkpoint."""
    if is_visuomotor(checkpoint):
        return export_visuomotor(checkpoint, path)
    encoder = PoseEncoder.rebuild(checkpoint)
    examples = _example_inputs(encoder.input_spec)
    outputs = encoder.output_names
    metadata: EncoderMetadata = {
        "kind": "encoder",
        "format_version": FORMAT_VERSION,
        "inputs": {name: _INPUT_DESCRIPTIONS[name] for name in examples[0]},
        "outputs": {name: _OUTPUT_DESCRIPTIONS[name] for name in outputs},
        "stride": STRIDE,
        "optics": cast(StoredInputSpec, to_stored(encoder.input_spec)),
        "object_id": encoder.part.object_id,
        "diameter_m": encoder.part.diameter,
        "mesh": encode_mesh(Mesh(encoder.part)),
        "object_ids": [part.object_id for part in encoder.parts],
        "more_meshes": [encode_mesh(Mesh(part)) for part in encoder.parts[1:]],
        "estimator": encoder.estimator_settings.to_stored(),
    }
    return write_graph(path, FrameEncoder(encoder), examples, _DYNAMIC_AXES, outputs, metadata, _measure_mismatch)


def _example_inputs(input_spec: InputSpec) -> list[Inputs]:
    """Three crops of one frame, and a reduced view of a frame of another size."""
    rng = np.random.default_rng(0)
    landscape = _distorting_camera(200, 152)
    portrait = _distorting_camera(136, 240)
    crops = [crop_view(np.array([x, 0.1, 1]), 0.3, input_spec.size, 0.9) for x in (-0.2, 0, 0.2)]
    return [
        _random_inputs(landscape, crops, input_spec, rng),
        _random_inputs(portrait, [whole_view(portrait, 0.5)], input_spec, rng),
    ]


def _distorting_camera(width: int, height: int) -> Camera:
    return replace(Camera.centred(width, height, 190.0), distortion=(-0.1, 0.02, 0.001, -0.002, 0.0))


def _random_inputs(camera: Camera, views: list[View], input_spec: InputSpec, rng: np.random.Generator) -> Inputs:
    """The inputs for a frame of smooth noise, with a depth image that has holes."""
    coarse_noise = rng.integers(256, size=(12, 12, 3), dtype=np.uint8)
    frame = cv2.resize(coarse_noise, (camera.width, camera.height))
    has_reading = frame[..., 1] > 40
    depth = (1 + frame[..., 0] / 2000) * has_reading
    return network_inputs(frame, camera, views, depth, input_spec.inputs)


def _measure_mismatch(name: str, expected: np.ndarray, actual: np.ndarray) -> float:
    if name in _ARGMAX_OUTPUTS and np.isfinite(actual).all():
        # Where two surface points tie, rounding picks the winner. So 1% of the values may differ outright, and the
        # others must agree ten times more closely.
        return float(np.quantile(np.abs(actual - expected), 0.99)) * 10
    return largest_error(name, expected, actual)
