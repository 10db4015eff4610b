"""Exports whichever model a checkpoint holds."""

from pathlib import Path

from perception.console import say
from perception.errors import require
from perception.formats.checkpoints import read_checkpoint


def export_checkpoint(source: Path, out: Path | None = None) -> Path:
    """Writes `out`, or else encoder.onnx or policy.onnx beside the checkpoint."""
    checkpoint = read_checkpoint(source)
    require(checkpoint["kind"] != "translator", f"{source} holds a CycleGAN translator. Give the encoder's best.ckpt.")
    out = out or source.with_name(f"{checkpoint['kind']}.onnx")
    require(out.suffix == ".onnx", f"{out} does not end in .onnx. Give the path of the file to write.")
    if checkpoint["kind"] == "encoder":
        from perception.export.encoder import export_encoder as export
    else:
        from perception.export.policy import export_policy as export
    mismatch = export(checkpoint, out)
    say(f"Wrote {out}. In onnxruntime it matches the checkpoint to {mismatch:.1g}.")
    return out
