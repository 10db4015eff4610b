"""Exports an encoder's feature extractor, for trainers in environments that lack this package."""

from pathlib import Path
from typing import NamedTuple

from perception.encoder.features import find_checkpoint, load_frozen_encoder
from perception.errors import require
from perception.export.graph import write_graph
from perception.export.image_batches import DYNAMIC_AXES, INPUT_DESCRIPTIONS, example_batches
from perception.export.torchscript import write_torchscript
from perception.formats.model_metadata import FeaturesMetadata
from perception.formats.models import FORMAT_VERSION


class ExportedFeatures(NamedTuple):
    onnx: Path
    torchscript: Path
    feature_dim: int
    mismatch: float
    """The largest of either file with the checkpoint."""


def export_features(checkpoint: Path, out: Path | None = None) -> ExportedFeatures:
    """Writes what `perception.load_encoder` returns as ONNX, and beside that as TorchScript with the suffix .pt.

    `out` is the ONNX file, or a folder for features.onnx. By default it is the checkpoint's folder.
    """
    checkpoint = find_checkpoint(checkpoint)
    out = out or checkpoint.parent
    if out.is_dir() or not out.suffix:
        out = out / "features.onnx"
    require(out.suffix == ".onnx", f"{out} does not end in .onnx. Give the ONNX file to write, or a folder.")
    torchscript = out.with_suffix(".pt")
    require(torchscript.resolve() != checkpoint.resolve(), f"{torchscript} is the checkpoint. Give another --out.")

    encoder = load_frozen_encoder(checkpoint)
    examples = example_batches(encoder.inputs, encoder.image_size)
    metadata: FeaturesMetadata = {
        "kind": "features",
        "format_version": FORMAT_VERSION,
        "inputs": {name: INPUT_DESCRIPTIONS[name] for name in examples[0]},
        "outputs": {"features": f"(N, {encoder.feature_dim}) float32"},
        "feature_dim": encoder.feature_dim,
        "image_size": list(encoder.image_size),
    }
    onnx_mismatch = write_graph(out, encoder.network, examples, DYNAMIC_AXES, ["features"], metadata)
    torchscript_mismatch = write_torchscript(torchscript, encoder, examples)
    return ExportedFeatures(out, torchscript, encoder.feature_dim, max(onnx_mismatch, torchscript_mismatch))
