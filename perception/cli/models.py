"""export, predict and evaluate."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from perception.cli import options as shared
from perception.cli import visuomotor
from perception.cli.policy_evaluation import add_policy_options, evaluate_policy, require_no_simulation_options
from perception.errors import require

if TYPE_CHECKING:
    from perception.runtime import PoseEstimator


def _export(options: Namespace) -> None:
    if not options.int8:
        require(not (options.real or options.camera or options.scene), "--real, --camera and --scene need --int8.")
    if options.features:
        _export_features(options)
    elif options.int8:
        _export_int8(options)
    else:
        _export_float(options, options.out)


def _export_float(options: Namespace, out: Path | None) -> Path:
    from perception.export.checkpoint import export_checkpoint

    if options.camera_index is not None:
        return visuomotor.export_for_camera(options.checkpoint, out, options.camera_index)
    return export_checkpoint(options.checkpoint, out)


def _export_features(options: Namespace) -> None:
    from perception.export.features import export_features

    require(not options.int8, "--features writes float32 files. Leave out --int8.")
    require(options.camera_index is None, "The features are the same for all cameras. Leave out --camera-index.")
    exported = export_features(options.checkpoint, options.out)
    lines = [
        f"Wrote {exported.onnx}, and {exported.torchscript} for torch.jit.load.",
        f"Both give {exported.feature_dim} features, and match the checkpoint to {exported.mismatch:.1g}.",
    ]
    shared.report(options, lines, {"feature_dim": exported.feature_dim, "mismatch": exported.mismatch})


def _export_int8(options: Namespace) -> None:
    from perception.evaluate.scene import score_scene
    from perception.export.quantize import quantize_encoder
    from perception.formats.models import model_kind
    from perception.report import text
    from perception.runtime import load_pose_estimator

    is_onnx = options.checkpoint.suffix.lower() == ".onnx"
    require(not is_onnx or options.camera_index is None, "--camera-index needs the checkpoint, not an ONNX file.")
    float_encoder = options.checkpoint if is_onnx else _export_float(options, None)
    int8_encoder = options.out or float_encoder.with_suffix(".int8.onnx")
    real = options.real or Path("datasets/real")
    if model_kind(float_encoder) == "visuomotor_encoder":
        visuomotor.export_int8(options, float_encoder, int8_encoder, real)
        return
    cost = quantize_encoder(float_encoder, int8_encoder, real, options.camera)
    lines = [f"Wrote {int8_encoder}.", *text.describe_quantization(cost)]
    figures: dict[str, object] = dict(cost)
    if options.scene:
        for name, path in (("float", float_encoder), ("int8", int8_encoder)):
            scores = score_scene(load_pose_estimator(path), options.scene)
            figures[name] = scores
            lines.append(f"{name}: {text.describe_scene(scores)[0]}")
    shared.report(options, lines, figures)


def _load_estimator(options: Namespace) -> "PoseEstimator":
    from perception.runtime import load_pose_estimator

    plane_error = options.plane_error
    require(0 <= plane_error < 1, f"--plane-error is {plane_error}. It must be from 0 up to 1, in metres.")
    require(options.plane is not None or not plane_error, "--plane-error needs --plane.")
    estimator = load_pose_estimator(options.model)
    estimator.plane_error = plane_error
    estimator.corrects_scale = not options.no_scale_correction
    return estimator


def _predict(options: Namespace) -> None:
    from perception.formats.models import model_kind

    if model_kind(options.model) == "visuomotor_encoder":
        visuomotor.predict(options)
    else:
        _predict_poses(options)


def _predict_poses(options: Namespace) -> None:
    from perception.evaluate.more_views import ViewSource
    from perception.evaluate.predict import Outputs, predict

    estimator = _load_estimator(options)
    min_confidence = shared.min_confidence(options)
    outputs = Outputs(
        csv=options.csv, poses=options.poses, coco=options.coco, overlays=options.overlay, masks=options.masks
    )
    views = [ViewSource(source, calibration) for source, calibration in options.view or []]
    results = predict(
        estimator, options.source, options.camera, outputs, min_confidence, options.plane, options.no_depth, views
    )
    for image, (estimates, best_confidence) in results:
        if not estimates:
            digits = 2 if round(best_confidence, 2) < min_confidence else 5  # It must not seem to reach the threshold.
            shortfall = f"best confidence {best_confidence:.{digits}f}, and --min-confidence is {min_confidence:g}"
            print(f"{image.name}: not found ({shortfall})", flush=True)
        for estimate in estimates:
            x, y, z = estimate.camera_from_part[:3, 3]
            part = f"part {estimate.object_id}, " if estimator.reports_all else ""
            line = f"{image.name}: {part}origin at {x:.3f} {y:.3f} {z:.3f} m, confidence {estimate.confidence:.2f}"
            if estimate.used_depth:
                line += ", with depth"
            elif estimate.depth_conflict:
                line += ", without its depth, which disagrees"
            print(line, flush=True)


def _evaluate_encoder(options: Namespace) -> None:
    from perception.evaluate.scene import score_scene
    from perception.report.text import describe_scene

    estimator = _load_estimator(options)
    scene = Path(options.target)
    scores = score_scene(
        estimator,
        scene,
        options.overlay,
        shared.min_confidence(options),
        options.object_id,
        options.plane,
        options.no_depth,
    )
    shared.report(options, describe_scene(scores), scores)


def _evaluate(options: Namespace) -> None:
    from perception.formats.models import model_kind

    kind = model_kind(options.model)
    if kind == "policy":
        evaluate_policy(options)
        return
    require_no_simulation_options(options)
    if kind == "visuomotor_encoder":
        visuomotor.evaluate(options)
    else:
        _evaluate_encoder(options)


def _add_export(commands: shared.Subcommands) -> None:
    export = shared.add_command(commands, "export", "Write a checkpoint as ONNX, checked in onnxruntime", _export)
    export.add_argument("checkpoint", type=Path, help="with --int8, an encoder.onnx will do")
    export.add_argument("--out", type=Path, help="(default: encoder.onnx or policy.onnx beside the checkpoint)")
    export.add_argument(
        "--features", action="store_true", help="write features.onnx and features.pt instead, for other trainers"
    )
    export.add_argument(
        "--camera-index", type=shared.at_least(0), help="for a visuomotor encoder of several cameras (default: 0)"
    )
    export.add_argument("--int8", action="store_true", help="also write encoder.int8.onnx, and say what it costs")
    export.add_argument("--real", type=Path, metavar="DIR", help="photos to calibrate it on (default: datasets/real)")
    export.add_argument("--camera", type=Path, help="their intrinsics (default: a camera.json nearby)")
    export.add_argument("--scene", type=Path, help="labelled images as `evaluate` takes them, to score both on")
    shared.add_json(export)


def _add_estimator_options(parser: ArgumentParser) -> None:
    parser.add_argument("--overlay", type=Path, metavar="DIR", help="write pictures with the estimates drawn on")
    parser.add_argument("--min-confidence", type=float, help="below this, an encoder's estimate is not reported")
    parser.add_argument(
        "--plane",
        type=float,
        nargs=4,
        metavar=("A", "B", "C", "D"),
        help="the table, Ax + By + Cz + D = 0 in the camera's frame and in metres; poses near it are moved onto it",
    )
    parser.add_argument(
        "--plane-error", type=float, default=0.0, metavar="M", help="how far off its height may be (default: 0)"
    )
    parser.add_argument("--no-depth", action="store_true", help="leave depth unused, with an encoder of colour")
    parser.add_argument(
        "--no-scale-correction", action="store_true", help="for renders: leave out the encoder's correction of distance"
    )


def _add_predict(commands: shared.Subcommands) -> None:
    predict = shared.add_command(commands, "predict", "Estimate poses, or the state, in images", _predict)
    predict.add_argument("model", type=Path, help="encoder.onnx")
    predict.add_argument(
        "source", type=Path, help="an image, folder, BOP scene, video, ROS bag, a live camera's number, or realsense"
    )
    predict.add_argument(
        "--camera", type=Path, help="intrinsics, which poses need (default: the scene's, or a camera.json nearby)"
    )
    predict.add_argument(
        "--csv", type=Path, metavar="FILE", help="write poses in BOP's results format, or a column for each state label"
    )
    predict.add_argument(
        "--poses", type=Path, metavar="FILE", help="write poses as a CSV of metres, quaternions and timestamps"
    )
    predict.add_argument("--masks", type=Path, metavar="DIR", help="write PNGs that are N on a frame's Nth result")
    predict.add_argument("--coco", type=Path, metavar="FILE", help="write boxes and masks in COCO's results format")
    predict.add_argument(
        "--view",
        type=Path,
        nargs=2,
        action="append",
        metavar=("SOURCE", "CALIBRATION"),
        help="another fixed camera, for one joint pose; --camera is then the first one's calibration.json; may repeat",
    )
    _add_estimator_options(predict)


def _add_evaluate(commands: shared.Subcommands) -> None:
    evaluate = shared.add_command(commands, "evaluate", "Score an encoder on a scene, or a policy on a task", _evaluate)
    evaluate.add_argument("model", type=Path, help="encoder.onnx or policy.onnx")
    evaluate.add_argument(
        "target", help="a labelled BOP scene, a folder with labels.csv, a workcell dataset, or a task"
    )
    evaluate.add_argument("--object-id", type=int, help="the part's id in the scene (default: the encoder's)")
    add_policy_options(evaluate)
    shared.add_json(evaluate)
    _add_estimator_options(evaluate)


def add_commands(commands: shared.Subcommands) -> None:
    _add_export(commands)
    _add_predict(commands)
    _add_evaluate(commands)
