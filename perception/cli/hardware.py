"""The commands that work with a real camera and arm: `rig` and its four steps, and `deploy`."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _SubParsersAction
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from perception.cli import options as shared
from perception.errors import require

if TYPE_CHECKING:
    from perception.deploy.drivers import Connection
    from perception.formats.calibrations import Calibration
    from perception.rig.folder import Rig
    from perception.robot.config import WorkcellConfig


def add_commands(commands: _SubParsersAction) -> None:
    summary = "Calibrate a camera and an arm with a printed board, and gather photos"
    rig = commands.add_parser("rig", help=summary, description=f"{summary}.")
    steps = rig.add_subparsers(title="steps", metavar="STEP", required=True)
    _add_camera_step(steps)
    _add_capture_step(steps)
    _add_handeye_step(steps)
    _add_label_step(steps)
    _add_deploy_command(commands)


def _add_camera_step(steps: _SubParsersAction) -> None:
    summary = "Write the boards to print, or fit intrinsics to views of one"
    parser = shared.add_command(steps, "camera", summary, _run_camera)
    parser.add_argument("source", type=Path, nargs="?", help="a folder, a video or a live camera's number")
    parser.add_argument("--size", type=_parse_size, metavar="WxH", help="to ask a live camera for")
    _add_board(parser)
    _add_rig_and_json(parser)


def _run_camera(options: Namespace) -> None:
    from perception.rig.folder import Rig
    from perception.rig.intrinsics import calibrate_camera
    from perception.rig.printout import write_printout
    from perception.rig.summary import describe_camera

    rig = Rig(options.rig)
    boards = rig.boards(options.square_mm, options.board)
    if options.source is None:
        if boards.table == boards.hand:
            print(
                f"{rig.folder} has your own board. Next: sim2real rig camera 0, or give a video or a folder of photos."
            )
            return
        write_printout(rig.printout_file, boards)
        print(f"Print {rig.printout_file}. Next: sim2real rig camera 0, or give a video or a folder of photos.")
        return
    result = calibrate_camera(options.source, rig, boards.table, options.size)
    shared.report(options, [*describe_camera(result), f"Wrote {rig.camera_file}. Next: sim2real rig capture"], result)


def _add_capture_step(steps: _SubParsersAction) -> None:
    parser = shared.add_command(steps, "capture", "Save sharp and varied photos to adapt to", _run_capture)
    parser.add_argument("source", type=Path, help="a live camera's number, a video or a folder")
    parser.add_argument("--count", type=shared.at_least(1), default=100, help="(default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("datasets/real"), help="(default: %(default)s)")
    _add_rig_and_json(parser)


def _run_capture(options: Namespace) -> None:
    from perception.rig.capture import capture_photos
    from perception.rig.folder import Rig
    from perception.rig.summary import describe_capture

    rig = Rig(options.rig)
    camera = rig.read_camera() if rig.camera_file.is_file() else None
    result = capture_photos(options.source, options.out, options.count, camera)
    shared.report(options, [*describe_capture(result), f"Next: sim2real run --real {options.out}"], result)


def _add_handeye_step(steps: _SubParsersAction) -> None:
    parser = shared.add_command(steps, "handeye", "Solve the camera's pose, joint offsets and the table", _run_handeye)
    parser.add_argument("run", type=Path, nargs="?", metavar="RUN", help="a run or a policy.onnx, for its arm")
    shared.add_workcell(parser)
    _add_connection(parser, required=False)
    parser.add_argument("--views", type=shared.at_least(1), default=30, help="to take (default: %(default)s)")
    parser.add_argument("--more", action="store_true", help="add to the views, if board and camera have not moved")
    parser.add_argument("--thickness-mm", type=float, default=0, metavar="MM", help="of the table board")
    flange = parser.add_argument_group("from the flange's poses, in place of a robot file and joint readings")
    flange.add_argument("--flange-poses", type=Path, metavar="FILE", help="in the base frame, one for each image")
    flange.add_argument("--images", type=Path, metavar="DIR", help="(default: the folder of that file)")
    flange.add_argument("--camera-link", metavar="NAME", help="the flange's name, if it carries the camera")
    _add_camera_file(parser)
    _add_board(parser)
    _add_rig_and_json(parser)


def _calibrate_from_flange(options: Namespace, rig: "Rig") -> "Calibration":
    from perception.formats.calibrations import write_calibration
    from perception.formats.files import set_aside
    from perception.rig.flange import calibrate_from_flange

    require(
        not (options.run or options.driver or _workcell_config(options)),
        "--flange-poses needs no arm. Leave out RUN, --robot, --workcell and --driver.",
    )
    boards = rig.boards(options.square_mm, options.board)
    board = boards.table if options.camera_link else boards.hand
    folder = options.images or options.flange_poses.parent
    camera = rig.read_camera(options.camera)
    calibration = calibrate_from_flange(options.flange_poses, folder, camera, board, options.camera_link)
    set_aside(rig.calibration_file)
    write_calibration(rig.calibration_file, calibration)
    return calibration


def _calibrate_from_joints(options: Namespace, rig: "Rig") -> "Calibration":
    from perception.deploy.handeye import calibrate_hand_eye

    require(not (options.images or options.camera_link), "--images and --camera-link go with --flange-poses.")
    return calibrate_hand_eye(
        run=options.run,
        config=_workcell_config(options),
        rig=rig,
        camera=rig.read_camera(options.camera),
        boards=rig.boards(options.square_mm, options.board),
        connection=_connection(options),
        num_views=options.views,
        keep_views=options.more,
        thickness=options.thickness_mm / 1000,
    )


def _run_handeye(options: Namespace) -> None:
    from perception.formats.calibrations import workcell_values
    from perception.rig.folder import Rig
    from perception.rig.summary import describe_hand_eye

    rig = Rig(options.rig)
    calibration = (_calibrate_from_flange if options.flange_poses else _calibrate_from_joints)(options, rig)
    measured = workcell_values(calibration)
    lines = describe_hand_eye(calibration)
    lines.append("To train for this workcell, its file needs:")
    lines += [f"  {key}: {json.dumps(value)}" for key, value in measured.items()]
    lines.append(f"Wrote {rig.calibration_file}. Next: sim2real deploy {options.run or 'RUN'} --rig {options.rig}")
    shared.report(options, lines, {**calibration.quality, "joint_offsets": calibration.joint_offsets, "cell": measured})


def _add_label_step(steps: _SubParsersAction) -> None:
    parser = shared.add_command(steps, "label", "Make a labelled test scene of the part on the board", _run_label)
    parser.add_argument("encoder", type=Path, help="encoder.onnx, for the mesh and a first guess")
    parser.add_argument("photos", type=Path, help="a folder, with a folder in it for each placement of the part")
    parser.add_argument("--out", type=Path, default=Path("datasets/labelled"), help="(default: %(default)s)")
    _add_camera_file(parser)
    _add_board(parser)
    _add_rig_and_json(parser)


def _run_label(options: Namespace) -> None:
    from perception.rig.folder import Rig
    from perception.rig.label import SCENE_FOLDER, label_photos
    from perception.rig.summary import describe_labels
    from perception.runtime import load_pose_estimator

    rig = Rig(options.rig)
    camera = rig.read_camera(options.camera)
    board = rig.boards(options.square_mm, options.board).table
    result = label_photos(options.photos, options.out, load_pose_estimator(options.encoder), camera, board)
    lines = describe_labels(result)
    scene = options.out / SCENE_FOLDER
    lines.append(f"Check {options.out / 'overlays'}. Next: sim2real evaluate {options.encoder} {scene}")
    shared.report(options, lines, result)


def _add_deploy_command(commands: _SubParsersAction) -> None:
    parser = shared.add_command(commands, "deploy", "Run the policy on an arm; a dry run without --move", _run_deploy)
    parser.add_argument("run", type=Path, nargs="?", metavar="RUN", help="a run's folder, or a policy.onnx")
    _add_connection(parser, required=True)
    parser.add_argument("--encoder", type=Path, help="such as an 8-bit one (default: the policy's own)")
    more_cameras = parser.add_argument_group("a pixel policy's cameras after the first")
    more_cameras.add_argument("--more-sources", nargs="+", default=[], metavar="SOURCE", help="their webcams")
    more_cameras.add_argument("--more-rigs", type=Path, nargs="+", default=[], metavar="DIR", help="their calibrations")
    parser.add_argument("--attempts", type=shared.at_least(1), default=1, help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, help="of each attempt (default: the task's, or 10 in a dry run)")
    parser.add_argument("--signals", type=Path, metavar="DIR", help="play and log `identify`'s signals instead")
    shared.add_workcell(parser)
    parser.add_argument("--camera-delay", action="store_true", help="sway the arm to measure it instead")
    parser.add_argument("--out", type=Path, help="for the recordings (default: RUN/deploy/NNN)")
    parser.add_argument("--record", type=Path, metavar="DIR", help="also add each attempt to this LeRobot dataset")
    parser.add_argument("--explore", type=float, default=0.0, metavar="RAD", help="vary those attempts, for `finetune`")
    _add_rig_and_json(parser)


def _run_deploy(options: Namespace) -> None:
    from perception.deploy.job import deploy
    from perception.deploy.summary import describe_deployment
    from perception.rig.folder import Rig

    connection = _connection(options)
    require(connection, "--driver is empty. Give sim, lerobot, ros2, or your own as module:Class.")
    assert connection
    config = _workcell_config(options)
    require(
        (options.run is None) == (config is not None) and (options.run or options.signals),
        "Give RUN. Only --signals can do without it, and then needs --robot or --workcell in its place.",
    )
    if config is not None:
        _play_signals_without_run(options, config, connection)
        return
    record = deploy(
        options.run,
        replace(connection, more_sources=options.more_sources),
        Rig(options.rig),
        encoder=options.encoder,
        attempts=options.attempts,
        seconds=options.seconds,
        signals=options.signals,
        measure_delay=options.camera_delay,
        out=options.out,
        more_rigs=[Rig(folder) for folder in options.more_rigs],
        episodes=options.record,
        explore=options.explore,
    )
    shared.report(options, describe_deployment(record), record)


def _play_signals_without_run(options: Namespace, config: "WorkcellConfig", connection: "Connection") -> None:
    from perception.deploy.excitation import record_signals
    from perception.deploy.job import new_folder

    require(not options.camera_delay, "--camera-delay needs RUN. Give it, or leave that out.")
    logs = new_folder(options.out, Path("runs")) / "logs"
    record_signals(config, connection, options.signals, logs)
    shared.report(options, [f"Next: sim2real identify {logs} --robot {config.robot or 'FILE'}"], {"logs": str(logs)})


def _add_connection(parser: ArgumentParser, required: bool) -> None:
    parser.add_argument("--driver", required=required, help="sim, lerobot, ros2, or your own as module:Class")
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for the driver, such as port=/dev/ttyACM0; may repeat",
    )
    parser.add_argument(
        "--source", help="a webcam's number or device, or realsense (default: the driver's camera, or 0)"
    )
    parser.add_argument(
        "--limit", action="append", default=[], metavar="KEY=VALUE", help="a safety limit, such as speed=1; may repeat"
    )
    parser.add_argument("--move", action="store_true", help="send commands to the arm; without it, none is sent")


def _connection(options: Namespace) -> "Connection | None":
    """Returns None if no --driver is given."""
    from perception.deploy.drivers import Connection

    require(options.driver or not options.move, "--move needs an arm. Give --driver.")
    if not options.driver:
        return None
    return Connection(options.driver, options.option, options.source, options.limit, options.move)


def _workcell_config(options: Namespace) -> "WorkcellConfig | None":
    """Returns the workcell that --workcell and --robot describe, or None if neither is given."""
    from perception.formats.configs import build
    from perception.robot.config import WorkcellConfig

    if not options.workcell and not options.robot:
        return None
    values = dict(shared.workcell_values(options).get("workcell", {}))
    if options.robot:
        values["robot"] = options.robot
    return build(WorkcellConfig, values, "the workcell")


def _add_camera_file(parser: ArgumentParser) -> None:
    parser.add_argument("--camera", type=Path, help="intrinsics (default: camera.json in the rig's folder)")


def _add_board(parser: ArgumentParser) -> None:
    parser.add_argument("--board", type=Path, metavar="FILE", help="describes your own ChArUco board or chessboard")
    parser.add_argument("--square-mm", type=float, metavar="MM", help="of the boards; it is remembered (default: 28)")


def _add_rig_and_json(parser: ArgumentParser) -> None:
    parser.add_argument("--rig", type=Path, default=Path("rig"), metavar="DIR", help="(default: %(default)s)")
    shared.add_json(parser)


def _parse_size(text: str) -> tuple[int, int]:
    """Reads a width and a height, as in 1280x720."""
    match = re.fullmatch(r"(\d+)[xX](\d+)", text)
    if not match:
        raise ArgumentTypeError(f"{text} is not a size such as 1280x720")
    return int(match[1]), int(match[2])
