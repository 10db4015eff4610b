"""export, predict and evaluate."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perception.cli import options as shared
from perception.errors import require

if TYPE_CHECKING:
    from perception.runtime import PoseEstimator


def _export(options: Namespace) -> None:
    from perception.export.checkpoint import export_checkpoint

    source = options.checkpoint
    if not options.int8:
        require(not (options.real or options.camera or options.scene), "--real, --camera and --scene need --int8.")
        export_checkpoint(source, options.out)
        return
    from perception.evaluate.scene import score_scene
    from perception.export.quantize import quantize_encoder
    from perception.report import text as summary
    from perception.runtime import load_pose_estimator

    exact = source if source.suffix.lower() == ".onnx" else export_checkpoint(source)
    out = options.out or exact.with_suffix(".int8.onnx")
    cost = quantize_encoder(exact, out, options.real or Path("datasets/real"), options.camera)
    lines = [f"Wrote {out}.", *summary.describe_quantization(cost)]
    for name, path in {"float": exact, "int8": out}.items() if options.scene else []:
        cost[name] = score_scene(load_pose_estimator(path), options.scene)
        lines.append(f"{name}: {summary.describe_scene(cost[name])[0]}")
    shared.report(options, lines, cost)


def _threshold(options: Namespace) -> float:
    from perception.runtime.pose.estimator import MIN_CONFIDENCE

    value = MIN_CONFIDENCE if options.min_confidence is None else options.min_confidence
    require(0 <= value <= 1, f"--min-confidence is {value}. It must be between 0 and 1.")
    return value


def _estimator(options: Namespace) -> "PoseEstimator":
    from perception.runtime import load_pose_estimator

    error = options.plane_error
    require(0 <= error < 1, f"--plane-error is {error}. It must be from 0 up to 1, in metres.")
    require(options.plane is not None or not error, "--plane-error needs --plane.")
    estimator = load_pose_estimator(options.model)
    estimator.plane_error = error
    return estimator


def _predict(options: Namespace) -> None:
    from perception.evaluate.predict import predict

    estimator, outputs = _estimator(options), (options.csv, options.overlay)
    for shot, found in predict(
        estimator, options.source, options.camera, *outputs, _threshold(options), options.plane, options.masks
    ):
        if not found:
            print(f"{shot.name}: not found", flush=True)
        for estimate in found:
            (x, y, z), which = estimate.camera_from_part[:3, 3], f"part {estimate.object_id}, " * estimator.reports_all
            place = f"origin at {x:.3f} {y:.3f} {z:.3f} m"
            print(f"{shot.name}: {which}{place}, confidence {estimate.confidence:.2f}", flush=True)


def _evaluate_policy(options: Namespace, task: str) -> None:
    from perception.report import text as summary

    model, target, pictures = options.model, options.target, options.overlay
    if target != task:
        require(Path(target).is_dir(), f"{model} is a policy for {task}, not {target}. Give {task}, or a BOP scene.")
        from perception.evaluate.replay import replay_policy

        scores = replay_policy(model, options.encoder, Path(target), options.object_id, options.seed)
        shared.report(options, summary.describe_replay(scores), scores)
        return
    from perception.evaluate.episodes import score_policy
    from perception.evaluate.sweep import sweep_policy

    video = pictures and pictures / "episodes.mp4"
    scores = score_policy(model, options.encoder, options.episodes, options.seed, pictures, video=video)
    if not options.no_sweep:
        scores["sweep"] = sweep_policy(
            model, min(options.episodes, 50), options.seed, pictures and pictures / "sweep.png"
        )
    shared.report(options, summary.describe_policy(scores), scores)


def _evaluate(options: Namespace) -> None:
    from perception.formats.models import open_model
    from perception.report import text as summary

    metadata = open_model(options.model)[1]
    if metadata["kind"] == "policy":
        _evaluate_policy(options, metadata["task"])
    else:
        from perception.evaluate.scene import score_scene

        estimator = _estimator(options)
        scores = score_scene(
            estimator, Path(options.target), options.overlay, _threshold(options), options.object_id, options.plane
        )
        shared.report(options, summary.describe_scene(scores), scores)


def add_commands(commands: Any) -> None:
    export = shared.add_command(commands, "export", "Write a checkpoint as ONNX, checked in onnxruntime", _export)
    export.add_argument("checkpoint", type=Path, help="with --int8, an encoder.onnx will do")
    export.add_argument("--out", type=Path, help="(default: encoder.onnx or policy.onnx beside the checkpoint)")
    export.add_argument("--int8", action="store_true", help="also write encoder.int8.onnx, and say what it costs")
    export.add_argument("--real", type=Path, metavar="DIR", help="photos to calibrate it on (default: datasets/real)")
    export.add_argument("--camera", type=Path, help="their intrinsics (default: a camera.json nearby)")
    export.add_argument("--scene", type=Path, help="a labelled BOP scene, to score both encoders on")
    shared.add_json(export)

    predict = shared.add_command(commands, "predict", "Estimate the part's pose in images", _predict)
    predict.add_argument("model", type=Path, help="encoder.onnx")
    predict.add_argument("source", type=Path, help="an image, folder, BOP scene, video, or a live camera's number")
    predict.add_argument("--camera", type=Path, help="intrinsics (default: the scene's, or a camera.json nearby)")
    predict.add_argument("--csv", type=Path, metavar="FILE", help="write poses in BOP's results format")
    predict.add_argument("--masks", type=Path, metavar="DIR", help="write PNGs that are N on a frame's Nth result")

    evaluate = shared.add_command(commands, "evaluate", "Score an encoder on a scene, or a policy on a task", _evaluate)
    evaluate.add_argument("model", type=Path, help="encoder.onnx or policy.onnx")
    evaluate.add_argument("target", help="a labelled BOP scene, or a policy's task")
    evaluate.add_argument("--object-id", type=int, help="the part's id in the scene (default: the encoder's)")
    evaluate.add_argument("--encoder", type=Path, help="for a policy (default: beside it, or where it was trained)")
    evaluate.add_argument("--episodes", type=int, default=100, help="for a policy (default: %(default)s)")
    evaluate.add_argument("--seed", type=shared.at_least(0), default=0, help="for a policy's episodes")
    evaluate.add_argument("--no-sweep", action="store_true", help="for a policy: do not look for where it breaks")
    shared.add_json(evaluate)
    for parser in (predict, evaluate):
        parser.add_argument("--overlay", type=Path, metavar="DIR", help="write pictures with the poses drawn on")
        parser.add_argument("--min-confidence", type=float, help="below this, an encoder's estimate is not reported")
        parser.add_argument(
            "--plane",
            type=float,
            nargs=4,
            metavar=("A", "B", "C", "D"),
            help="the table, Ax + By + Cz + D = 0 in the camera's frame and in metres; poses near it are set on it",
        )
        parser.add_argument(
            "--plane-error", type=float, default=0.0, metavar="M", help="how far off its height may be (default: 0)"
        )
