"""export, predict and evaluate."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from perception.cli import options as shared
from perception.cli.policy_evaluation import add_policy_options, evaluate_policy
from perception.errors import require

if TYPE_CHECKING:
    from perception.runtime import PoseEstimator


def _export(options: Namespace) -> None:
    from perception.export.checkpoint import export_checkpoint

    if options.int8:
        _export_int8(options)
    else:
        require(not (options.real or options.camera or options.scene), "--real, --camera and --scene need --int8.")
        export_checkpoint(options.checkpoint, options.out)


def _export_int8(options: Namespace) -> None:
    from perception.evaluate.scene import score_scene
    from perception.export.checkpoint import export_checkpoint
    from perception.export.quantize import quantize_encoder
    from perception.report import text
    from perception.runtime import load_pose_estimator

    is_onnx = options.checkpoint.suffix.lower() == ".onnx"
    float_encoder = options.checkpoint if is_onnx else export_checkpoint(options.checkpoint)
    int8_encoder = options.out or float_encoder.with_suffix(".int8.onnx")
    cost = quantize_encoder(float_encoder, int8_encoder, options.real or Path("datasets/real"), options.camera)
    lines = [f"Wrote {int8_encoder}.", *text.describe_quantization(cost)]
    figures: dict[str, object] = dict(cost)
    if options.scene:
        for name, path in (("float", float_encoder), ("int8", int8_encoder)):
            scores = score_scene(load_pose_estimator(path), options.scene)
            figures[name] = scores
            lines.append(f"{name}: {text.describe_scene(scores)[0]}")
    shared.report(options, lines, figures)


def _min_confidence(options: Namespace) -> float:
    from perception.runtime.pose.estimator import MIN_CONFIDENCE

    value = MIN_CONFIDENCE if options.min_confidence is None else options.min_confidence
    require(0 <= value <= 1, f"--min-confidence is {value}. It must be between 0 and 1.")
    return value


def _load_estimator(options: Namespace) -> "PoseEstimator":
    from perception.runtime import load_pose_estimator

    plane_error = options.plane_error
    require(0 <= plane_error < 1, f"--plane-error is {plane_error}. It must be from 0 up to 1, in metres.")
    require(options.plane is not None or not plane_error, "--plane-error needs --plane.")
    estimator = load_pose_estimator(options.model)
    estimator.plane_error = plane_error
    return estimator


def _predict(options: Namespace) -> None:
    from perception.evaluate.predict import predict

    estimator = _load_estimator(options)
    results = predict(
        estimator,
        options.source,
        options.camera,
        options.csv,
        options.overlay,
        _min_confidence(options),
        options.plane,
        options.masks,
    )
    for image, estimates in results:
        if not estimates:
            print(f"{image.name}: not found", flush=True)
        for estimate in estimates:
            x, y, z = estimate.camera_from_part[:3, 3]
            part = f"part {estimate.object_id}, " if estimator.reports_all else ""
            origin = f"origin at {x:.3f} {y:.3f} {z:.3f} m"
            print(f"{image.name}: {part}{origin}, confidence {estimate.confidence:.2f}", flush=True)


def _evaluate_encoder(options: Namespace) -> None:
    from perception.evaluate.scene import score_scene
    from perception.report.text import describe_scene

    estimator = _load_estimator(options)
    scene = Path(options.target)
    scores = score_scene(estimator, scene, options.overlay, _min_confidence(options), options.object_id, options.plane)
    shared.report(options, describe_scene(scores), scores)


def _evaluate(options: Namespace) -> None:
    from perception.formats.models import open_model

    _, metadata = open_model(options.model)
    if metadata["kind"] != "policy":
        _evaluate_encoder(options)
    else:
        evaluate_policy(options)


def _add_export(commands: shared.Subcommands) -> None:
    export = shared.add_command(commands, "export", "Write a checkpoint as ONNX, checked in onnxruntime", _export)
    export.add_argument("checkpoint", type=Path, help="with --int8, an encoder.onnx will do")
    export.add_argument("--out", type=Path, help="(default: encoder.onnx or policy.onnx beside the checkpoint)")
    export.add_argument("--int8", action="store_true", help="also write encoder.int8.onnx, and say what it costs")
    export.add_argument("--real", type=Path, metavar="DIR", help="photos to calibrate it on (default: datasets/real)")
    export.add_argument("--camera", type=Path, help="their intrinsics (default: a camera.json nearby)")
    export.add_argument("--scene", type=Path, help="a labelled BOP scene, to score both encoders on")
    shared.add_json(export)


def _add_estimator_options(parser: ArgumentParser) -> None:
    parser.add_argument("--overlay", type=Path, metavar="DIR", help="write pictures with the poses drawn on")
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


def _add_predict(commands: shared.Subcommands) -> None:
    predict = shared.add_command(commands, "predict", "Estimate the part's 6D pose in images", _predict)
    predict.add_argument("model", type=Path, help="encoder.onnx")
    predict.add_argument("source", type=Path, help="an image, folder, BOP scene, video, or a live camera's number")
    predict.add_argument("--camera", type=Path, help="intrinsics (default: the scene's, or a camera.json nearby)")
    predict.add_argument("--csv", type=Path, metavar="FILE", help="write poses in BOP's results format")
    predict.add_argument("--masks", type=Path, metavar="DIR", help="write PNGs that are N on a frame's Nth result")
    _add_estimator_options(predict)


def _add_evaluate(commands: shared.Subcommands) -> None:
    evaluate = shared.add_command(commands, "evaluate", "Score an encoder on a scene, or a policy on a task", _evaluate)
    evaluate.add_argument("model", type=Path, help="encoder.onnx or policy.onnx")
    evaluate.add_argument("target", help="a labelled BOP scene, or a policy's task")
    evaluate.add_argument("--object-id", type=int, help="the part's id in the scene (default: the encoder's)")
    add_policy_options(evaluate)
    shared.add_json(evaluate)
    _add_estimator_options(evaluate)


def add_commands(commands: shared.Subcommands) -> None:
    _add_export(commands)
    _add_predict(commands)
    _add_evaluate(commands)
