"""ros, the node that publishes poses."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from perception.cli import options as shared


def _run_node(options: Namespace) -> None:
    from perception.formats.cameras import read_camera
    from perception.runtime import load_pose_estimator
    from perception.runtime.ros.pose_node import PoseTopics, run_pose_node

    min_confidence = shared.min_confidence(options)
    estimator = load_pose_estimator(options.run / "encoder.onnx" if options.run.is_dir() else options.run)
    camera = read_camera(options.camera) if options.camera else None
    topics = PoseTopics(options.image, options.camera_info, options.depth, options.output, options.child_frame)
    with suppress(KeyboardInterrupt):  # That is how a node is ended.
        run_pose_node(estimator, topics, camera, min_confidence, options.track)


def add_commands(commands: shared.Subcommands) -> None:
    parser = shared.add_command(commands, "ros", "Run a ROS 2 node that publishes the part's pose and TF", _run_node)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or an encoder.onnx")
    parser.add_argument("--image", default="/camera/color/image_raw", metavar="TOPIC", help="(default: %(default)s)")
    intrinsics = parser.add_mutually_exclusive_group()
    intrinsics.add_argument("--camera-info", metavar="TOPIC", help="(default: camera_info beside the image's topic)")
    intrinsics.add_argument("--camera", type=Path, metavar="FILE", help="intrinsics, in place of that topic")
    parser.add_argument("--depth", metavar="TOPIC", help="depth that is aligned to the image")
    parser.add_argument("--output", default="/sim2real", metavar="NAMESPACE", help="(default: %(default)s)")
    parser.add_argument(
        "--child-frame", default="part", metavar="NAME", help="the part's, in TF (default: %(default)s)"
    )
    parser.add_argument("--min-confidence", type=float, help="below this, an estimate is not published")
    parser.add_argument("--track", action="store_true", help="follow one part, which is faster and steadier")
