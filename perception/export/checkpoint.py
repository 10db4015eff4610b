"""Exports whichever model a checkpoint holds."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from perception.console import say
from perception.errors import require
from perception.formats.checkpoints import read_checkpoint

if TYPE_CHECKING:
    from perception.encoder.checkpoint import StoredEncoder
    from perception.policy.checkpoint import PolicyCheckpoint


def export_checkpoint(source: Path, out: Path | None = None) -> Path:
    """Writes `out`, or else encoder.onnx or policy.onnx beside the checkpoint, and returns its path."""
    checkpoint = read_checkpoint(source)
    kind = checkpoint["kind"]
    require(kind != "translator", f"{source} holds a CycleGAN translator. Give the encoder's best.ckpt.")
    out = out or source.with_name(f"{kind}.onnx")
    require(out.suffix == ".onnx", f"{out} does not end in .onnx. Give the path of the file to write.")

    # These imports are slow, and an encoder needs neither the physics nor rsl_rl.
    if kind == "encoder":
        from perception.export.encoder import export_encoder

        mismatch = export_encoder(cast("StoredEncoder", checkpoint), out)
    elif "pixels" in checkpoint:
        from perception.export.pixel_policy import export_pixel_policy

        mismatch = export_pixel_policy(cast("PolicyCheckpoint", checkpoint), out)
    else:
        from perception.export.policy import export_policy

        mismatch = export_policy(cast("PolicyCheckpoint", checkpoint), out)
    say(f"Wrote {out}. In onnxruntime it matches the checkpoint to {mismatch:.1g}.")
    return out
