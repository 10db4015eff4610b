"""encoder.onnx."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from perception.encoder.inference import FrameEncoder
from perception.encoder.pose import PoseEncoder
from perception.export.graph import Inputs, largest_error, write_graph
from perception.formats.configs import to_stored
from perception.formats.model_metadata import EncoderMetadata, StoredInputSpec
from perception.formats.models import FORMAT_VERSION, encode_mesh, encode_metadata
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh
from perception.geometry.views import crop_view, whole_view
from perception.runtime.pose.maps import STRIDE, network_inputs, output_names

_INPUTS = {
    "frame": "(H, W, 3) uint8 RGB, as the camera gave it",
    "camera": "(9,) fx, fy, cx, cy, k1, k2, p1, p2, k3, in OpenCV's convention",
    "views": "(B, 3, 3) from a view's pixel (x, y, 1) to a direction in the camera's frame",
    "rows": "(h,) 0, 1, ... h - 1, for views h pixels high; a multiple of 16",
    "columns": "(w,) likewise",
    "depth": "(H, W) float32 metres along z, aligned to the frame; 0 where there is no reading",
}
_OUTPUTS = {
    "mask": "(B, h/4, w/4) chance that the part is visible",
    "centre": "(B, h/4, w/4, 2) votes for the part's centre, x and y in the view's pixels",
    "size": "(B, h/4, w/4) votes for the part's diameter, in the view's pixels",
    "surface": "(B, h/4, w/4, 3) the point seen at each cell's centre, metres in the mesh's frame",
    "certainty": "(B, h/4, w/4) chance that the point is near the truth",
    "features": "(B, C) summary of the part's appearance",
    "part": "(B, h/4, w/4) int64: which part the other outputs speak of, as an index into object_ids",
}


def check_cases(encoder: PoseEncoder) -> list[Inputs]:
    """Close views through a distorting lens, and a reduced frame of another size."""
    rng = np.random.default_rng(0)
    cases: list[Inputs] = []
    for width, height in ((200, 152), (136, 240)):
        frame = cv2.resize(rng.integers(256, size=(12, 12, 3), dtype=np.uint8), (width, height))
        camera = replace(Camera.centred(width, height, 190.0), distortion=(-0.1, 0.02, 0.001, -0.002, 0.0))
        close = [crop_view(np.array([x, 0.1, 1]), 0.3, encoder.input_spec.size, 0.9) for x in (-0.2, 0, 0.2)]
        depth = (1 + frame[..., 0] / 2000) * (frame[..., 1] > 40)
        views = [whole_view(camera, 0.5)] if cases else close
        cases.append(network_inputs(frame, camera, views, depth, encoder.input_spec.inputs))
    return cases


def _mismatch(name: str, expected: np.ndarray, got: np.ndarray) -> float:
    if name in ("surface", "certainty", "part") and np.isfinite(got).all():
        # Where two surface points tie, rounding picks the winner; so a few cells may differ outright.
        return float(np.quantile(np.abs(got - expected), 0.99)) * 10
    return largest_error(name, expected, got)


def export_encoder(checkpoint: dict[str, Any], path: Path) -> float:
    encoder = PoseEncoder.rebuild(checkpoint)
    cases, outputs = check_cases(encoder), output_names(len(encoder.parts))
    metadata: EncoderMetadata = {
        "kind": "encoder",
        "format_version": FORMAT_VERSION,
        "inputs": {name: _INPUTS[name] for name in cases[0]},
        "outputs": {name: _OUTPUTS[name] for name in outputs},
        "stride": STRIDE,
        "optics": cast(StoredInputSpec, to_stored(encoder.input_spec)),
        "object_id": encoder.part.object_id,
        "diameter_m": encoder.part.diameter,
        "mesh": encode_mesh(Mesh(encoder.part)),
        "object_ids": [part.object_id for part in encoder.parts],
        "more_meshes": [encode_mesh(Mesh(part)) for part in encoder.parts[1:]],
    }
    free_axes = {"frame": {0: "H", 1: "W"}, "views": {0: "B"}, "rows": {0: "h"}, "columns": {0: "w"}}
    free_axes["depth"] = free_axes["frame"]
    described = encode_metadata(metadata)
    return write_graph(path, FrameEncoder(encoder), cases, free_axes, outputs, described, _mismatch)
