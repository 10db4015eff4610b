"""Exports a visuomotor encoder as encoder.onnx."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from perception.encoder.features import images_or_blank
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import require
from perception.export.graph import write_graph
from perception.export.image_batches import DYNAMIC_AXES, INPUT_DESCRIPTIONS, example_batches
from perception.formats.model_metadata import VisuomotorMetadata
from perception.formats.models import FORMAT_VERSION
from perception.formats.visuomotor_spec import VisuomotorSpec

_OUTPUT_DESCRIPTIONS = {
    "features": "(N, D) float32; the first are x, y (from -1 to 1) and the presence of each of num_keypoints",
    "state": "(N, S) float32 estimates of the labels in state_names, in the labels' units",
}


class _Graph(nn.Module):
    """The arguments' names are the input names of encoder.onnx."""

    def __init__(self, encoder: VisuomotorEncoder, camera_index: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.camera_index = camera_index

    def forward(self, *, images: Tensor | None = None, depth: Tensor | None = None) -> tuple[Tensor, Tensor]:
        encoding = self.encoder.encode(images_or_blank(images, depth), depth, self.camera_index)
        return encoding.features, encoding.state


def export_visuomotor(checkpoint: Mapping[str, Any], path: Path, camera_index: int = 0) -> float:
    """Writes the ONNX file for one of the encoder's cameras, and returns its largest mismatch with the checkpoint."""
    encoder = VisuomotorEncoder.rebuild(checkpoint)
    spec = encoder.spec
    examples = example_batches(spec.inputs, (spec.width, spec.height))
    metadata: VisuomotorMetadata = {
        "kind": "visuomotor_encoder",
        "format_version": FORMAT_VERSION,
        "inputs": {name: INPUT_DESCRIPTIONS[name] for name in examples[0]},
        "outputs": _OUTPUT_DESCRIPTIONS,
        "state_names": _state_names(spec, camera_index),
        "feature_dim": encoder.feature_dim,
        "keypoint_names": spec.keypoint_names,
        "num_keypoints": encoder.num_keypoints,
        "camera_index": camera_index,
        "spec": spec.to_stored(),
    }
    graph = _Graph(encoder, camera_index)
    return write_graph(path, graph, examples, DYNAMIC_AXES, list(_OUTPUT_DESCRIPTIONS), metadata)


def _state_names(spec: VisuomotorSpec, camera_index: int) -> list[str]:
    """They depend on the camera, since one on a link gives positions in that link's frame."""
    cameras = len(spec.workcell.cameras) if spec.workcell else 1
    require(
        0 <= camera_index < cameras,
        f"--camera-index is {camera_index}, and the encoder has {cameras} camera(s). Count them from 0.",
    )
    if spec.workcell is None:
        return spec.state_names
    one_camera = replace(spec.workcell, cameras=[spec.workcell.cameras[camera_index]])
    return replace(spec, workcell=one_camera).state_names
