"""What export, predict and evaluate do for a visuomotor encoder. Their arguments are in `cli.models`."""

from argparse import Namespace
from pathlib import Path

from perception.cli import options as shared
from perception.console import say
from perception.errors import require

_POSE_ONLY_OPTIONS = (
    "min_confidence",
    "plane",
    "plane_error",
    "masks",
    "poses",
    "object_id",
    "coco",
    "view",
    "no_depth",
    "no_scale_correction",
)
_OPTION_DEFAULTS = {"plane_error": 0.0, "no_depth": False, "no_scale_correction": False}


def _refuse_pose_options(options: Namespace) -> None:
    for name in _POSE_ONLY_OPTIONS:
        default = _OPTION_DEFAULTS.get(name)
        require(
            getattr(options, name, default) == default,
            f"--{name.replace('_', '-')} is for a pose encoder, and {options.model} is a visuomotor one. Leave it out.",
        )


def export_for_camera(source: Path, out: Path | None, camera_index: int) -> Path:
    from perception.encoder.loading import is_visuomotor
    from perception.export.visuomotor import export_visuomotor
    from perception.formats.checkpoints import read_checkpoint

    checkpoint = read_checkpoint(source, "encoder")
    require(is_visuomotor(checkpoint), f"{source} holds a pose encoder. Leave out --camera-index.")
    out = out or source.with_name(f"encoder.camera{camera_index}.onnx")
    require(out.suffix == ".onnx", f"{out} does not end in .onnx. Give the path of the file to write.")
    mismatch = export_visuomotor(checkpoint, out, camera_index)
    say(f"Wrote {out}. In onnxruntime it matches the checkpoint to {mismatch:.1g}.")
    return out


def export_int8(options: Namespace, float_encoder: Path, int8_encoder: Path, real: Path) -> None:
    from perception.evaluate.state_scores import describe_states, score_states
    from perception.evaluate.whole_frames import sample_graph_inputs
    from perception.export.quantize_visuomotor import MAX_PHOTOS, MIN_PHOTOS, quantize_visuomotor
    from perception.runtime.visuomotor import OnnxVisuomotorEncoder

    encoder = OnnxVisuomotorEncoder(float_encoder)
    photos = sample_graph_inputs(encoder, real, options.camera, MAX_PHOTOS)
    require(len(photos) >= MIN_PHOTOS, f"{real} has {len(photos)} photos. Give at least {MIN_PHOTOS}.")
    cost = quantize_visuomotor(encoder, int8_encoder, photos)
    lines = [
        f"Wrote {int8_encoder}. It runs at {cost['speed_ratio']:.1f} times the speed on this machine.",
        f"On {cost['held_out_photos']} held-out photos, its features differ from the float encoder's by "
        f"{cost['relative_feature_change']:.0%} of their variation between photos.",
    ]
    changes = [f"{name} {change:.2g}" for name, change in cost["median_state_changes"].items()]
    if changes:
        lines.append(f"Median changes of the state: {', '.join(changes)}.")
    figures: dict[str, object] = dict(cost)
    if options.scene:
        for name, path in (("float", float_encoder), ("int8", int8_encoder)):
            scores = score_states(path, options.scene)
            figures[name] = scores
            lines.append(f"{name}: {describe_states(scores)[0]}")
    shared.report(options, lines, figures)


def predict(options: Namespace) -> None:
    from perception.evaluate.state_predictions import describe_state, predict_states
    from perception.runtime.visuomotor import OnnxVisuomotorEncoder

    _refuse_pose_options(options)
    encoder = OnnxVisuomotorEncoder(options.model)
    for prediction in predict_states(encoder, options.source, options.camera, options.csv, options.overlay):
        remarks = [*describe_state(prediction.state), *(f"{name} not seen" for name in prediction.unseen)]
        print(f"{prediction.name}: {', '.join(remarks) or 'encoded'}", flush=True)


def evaluate(options: Namespace) -> None:
    from perception.evaluate.state_scores import describe_states, label_table, score_states

    _refuse_pose_options(options)
    scores = score_states(options.model, Path(options.target), options.overlay)
    shared.report(options, [*describe_states(scores), *shared.aligned(label_table(scores))], scores)
