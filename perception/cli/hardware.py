"""rig and deploy."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from perception.cli import options as shared
from perception.errors import require


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[xX](\d+)", text)):
        raise ArgumentTypeError(f"{text} is not a size such as 1280x720")
    return int(match[1]), int(match[2])


def _rig(options: Namespace) -> Any:
    from perception.rig.folder import Rig

    return Rig(options.rig)


def _connection(options: Namespace) -> Any:
    from perception.deploy.job import Connection

    require(options.driver or not options.move, "--move needs an arm. Give --driver.")
    return options.driver and Connection(options.driver, options.option, options.source, options.limit, options.move)


def _camera(options: Namespace) -> None:
    from perception.rig.intrinsics import calibrate_camera
    from perception.rig.summary import describe_camera

    rig = _rig(options)
    boards = rig.boards(options.square_mm)
    if options.source is None:
        print(
            f"Print {rig.write_printout(boards)}. Next: sim2real rig camera 0, or give a video or a folder of photos."
        )
        return
    figures = calibrate_camera(options.source, rig, boards.table, options.size)
    shared.report(options, [*describe_camera(figures), f"Wrote {rig.camera_file}. Next: sim2real rig capture"], figures)


def _capture(options: Namespace) -> None:
    from perception.rig.capture import capture_photos
    from perception.rig.summary import describe_capture

    camera = _rig(options).camera(None) if _rig(options).camera_file.is_file() else None
    figures = capture_photos(options.source, options.out, options.count, camera)
    shared.report(options, [*describe_capture(figures), f"Next: sim2real run --real {options.out}"], figures)


def _handeye(options: Namespace) -> None:
    from perception.deploy.handeye import calibrate_hand_eye, workcell_keys
    from perception.formats.configs import build
    from perception.rig.summary import describe_hand_eye
    from perception.robot.config import WorkcellConfig

    values = shared.workcell_values(options).get("workcell", {}) | ({"robot": options.robot} if options.robot else {})
    rig, workcell = _rig(options), build(WorkcellConfig, values, "the cell") if values or options.workcell else None
    known = rig, rig.camera(options.camera), rig.boards(options.square_mm)
    found = calibrate_hand_eye(
        options.run, workcell, _connection(options), *known, options.views, options.more, options.thickness_mm / 1000
    )
    lines = [*describe_hand_eye(found), "To train for this cell, its file needs:"]
    lines += [f"  {key}: {json.dumps(value)}" for key, value in workcell_keys(found).items()]
    figures = found.quality | {"joint_offsets": found.joint_offsets, "cell": workcell_keys(found)}
    shared.report(options, [*lines, f"Wrote {rig.calibration_file}. Next: sim2real deploy"], figures)


def _label(options: Namespace) -> None:
    from perception.rig.label import SCENE, label_photos
    from perception.rig.summary import describe_labels
    from perception.runtime import load_pose_estimator

    rig, out = _rig(options), options.out
    camera, board = rig.camera(options.camera), rig.boards(options.square_mm).table
    figures = label_photos(options.photos, out, load_pose_estimator(options.encoder), camera, board)
    after = f"Check {out / 'overlays'}. Next: sim2real evaluate {options.encoder} {out / SCENE}"
    shared.report(options, [*describe_labels(figures), after], figures)


def _deploy(options: Namespace) -> None:
    from perception.deploy.job import deploy
    from perception.deploy.summary import describe_deployment

    chosen = {name: getattr(options, name) for name in ("encoder", "attempts", "seconds", "signals", "delay", "out")}
    record = deploy(options.run, _connection(options), _rig(options), **chosen)
    shared.report(options, describe_deployment(record), record)


def _add_arm(parser: ArgumentParser, required: bool) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "KEY=VALUE"}
    parser.add_argument("--driver", required=required, help="sim, lerobot, or your own as module:Class")
    parser.add_argument("--option", help="for the driver, such as port=/dev/ttyACM0; may repeat", **repeated)
    parser.add_argument("--source", help="a webcam's number or device (default: the driver's camera, or 0)")
    parser.add_argument("--limit", help="a safety limit, such as speed=1; may repeat", **repeated)
    parser.add_argument("--move", action="store_true", help="send commands to the arm; without it, none is sent")


def _add_rig_steps(steps: Any) -> list[ArgumentParser]:
    camera = shared.add_command(
        steps, "camera", "Write the boards to print, or fit intrinsics to views of one", _camera
    )
    camera.add_argument("source", type=Path, nargs="?", help="a folder, a video or a live camera's number")
    camera.add_argument("--size", type=_size, metavar="WxH", help="to ask a live camera for")

    capture = shared.add_command(steps, "capture", "Save sharp and varied photos to adapt to", _capture)
    capture.add_argument("source", type=Path, help="a live camera's number, a video or a folder")
    capture.add_argument("--count", type=shared.at_least(1), default=100, help="(default: %(default)s)")
    capture.add_argument("--out", type=Path, default=Path("datasets/real"), help="(default: %(default)s)")

    handeye = shared.add_command(steps, "handeye", "Solve the camera's pose, joint offsets and the table", _handeye)
    handeye.add_argument("run", type=Path, nargs="?", metavar="RUN", help="a run or a policy.onnx, for its arm")
    shared.add_workcell(handeye)
    _add_arm(handeye, required=False)
    handeye.add_argument("--views", type=shared.at_least(1), default=30, help="to take (default: %(default)s)")
    handeye.add_argument("--more", action="store_true", help="add to the views, if board and camera have not moved")
    handeye.add_argument("--thickness-mm", type=float, default=0, metavar="MM", help="of the table board")

    label = shared.add_command(steps, "label", "Make a labelled test scene of the part on the board", _label)
    label.add_argument("encoder", type=Path, help="encoder.onnx, for the mesh and a first guess")
    label.add_argument("photos", type=Path, help="a folder, with a folder in it for each placement of the part")
    label.add_argument("--out", type=Path, default=Path("datasets/labelled"), help="(default: %(default)s)")
    for step in (handeye, label):
        step.add_argument("--camera", type=Path, help="intrinsics (default: camera.json in the rig's folder)")
    for step in (camera, handeye, label):
        step.add_argument("--square-mm", type=float, metavar="MM", help="of the boards; it is remembered (default: 28)")
    return [camera, capture, handeye, label]


def add_commands(commands: Any) -> None:
    summary = "Calibrate a camera and an arm with a printed board, and gather photos"
    rig = commands.add_parser("rig", help=summary, description=f"{summary}.")
    steps = _add_rig_steps(rig.add_subparsers(title="steps", metavar="STEP", required=True))

    deploy = shared.add_command(commands, "deploy", "Run the policy on an arm; a dry run without --move", _deploy)
    deploy.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a policy.onnx")
    _add_arm(deploy, required=True)
    deploy.add_argument("--encoder", type=Path, help="such as an 8-bit one (default: the policy's own)")
    deploy.add_argument("--attempts", type=shared.at_least(1), default=1, help="(default: %(default)s)")
    deploy.add_argument("--seconds", type=float, help="of each attempt (default: the task's, or 10 in a dry run)")
    deploy.add_argument("--signals", type=Path, metavar="DIR", help="play and log `identify`'s signals instead")
    deploy.add_argument("--camera-delay", dest="delay", action="store_true", help="sway the arm to measure it instead")
    deploy.add_argument("--out", type=Path, help="for the recordings (default: RUN/deploy/NNN)")
    for parser in (*steps, deploy):
        parser.add_argument("--rig", type=Path, default=Path("rig"), metavar="DIR", help="(default: %(default)s)")
        shared.add_json(parser)
