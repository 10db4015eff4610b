"""`sim2real deploy`: checks what it can before it connects to the arm, and records what then happens."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from perception.console import say
from perception.deploy.attempt import Attempt
from perception.deploy.camera_delay import measure_camera_delay
from perception.deploy.drivers import SIMULATED_DRIVER, Connection
from perception.deploy.excitation import check_signals, play_signals, read_signals
from perception.deploy.runners import Runner, make_runner, show_frame
from perception.deploy.session import Session
from perception.deploy.table_guard import TableGuard
from perception.errors import UserError, require
from perception.formats.calibrations import Calibration, read_calibration, write_calibration
from perception.formats.cameras import camera_from_values, read_camera
from perception.formats.files import sha256, visible_entries, write_json
from perception.formats.lerobot.writer import LeRobotWriter, lerobot_units
from perception.formats.model_metadata import PolicyMetadata
from perception.formats.outcomes import FORMAT_VERSION, OUTCOMES, DeploymentRecord
from perception.geometry.link_hulls import LinkHulls
from perception.rig.folder import Rig
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy
from perception.runtime.control.policy_runner import PolicyRunner

_DRY_RUN_SECONDS = 10.0
_MAX_SECONDS = 3000  # Of one attempt.
_MAX_RECORDED_SECONDS = 60
_MAX_EXPLORATION = 0.05
_MAX_EXPLORATION_DEVIATIONS = 2
_TABLE_HEIGHT_TOLERANCE = 0.01  # Metres between the calibrated table and training's, beyond which the user is warned.


def policy_file(run: Path) -> Path:
    """Returns the policy.onnx in a run's folder, or `run` itself if it is a file."""
    path = run / "policy.onnx" if run.is_dir() else run
    require(path.is_file(), f"{path} does not exist. Give the folder of a run with a policy, or its policy.onnx.")
    return path


def deploy(
    run: Path,
    connection: Connection,
    rig: Rig,
    encoder: Path | None = None,
    attempts: int = 1,
    seconds: float | None = None,
    signals: Path | None = None,
    measure_delay: bool = False,
    out: Path | None = None,
    more_rigs: Sequence[Rig] = (),
    episodes: Path | None = None,
    explore: float = 0.0,
) -> DeploymentRecord:
    """Runs a policy on an arm, and returns what it wrote to outcomes.json. The arm ends where it began.

    Args:
        run: A run's folder, or a policy.onnx.
        connection: The arm, and whether it may move.
        rig: The folder with the calibration.
        encoder: An encoder to use in place of the policy's own, such as its 8-bit version.
        attempts: How many times to run the policy. A dry run makes one attempt.
        seconds: The length of each attempt. By default it is the task's, or 10 in a dry run.
        signals: A folder of excitation signals, which are played in place of the policy.
        measure_delay: Whether to measure the camera's delay in place of running the policy.
        out: A new folder for the recordings. By default it is the next deploy/NNN beside the policy.
        more_rigs: For each camera of a pixel policy after the first, the folder with its calibration.
        episodes: A LeRobot dataset, new or begun with this policy, to which each attempt is added.
        explore: The standard deviation, in radians, of the joint offsets that each of those attempts gets.
    """
    path = policy_file(run)
    limits = connection.parse_limits()
    policy = open_policy(path)
    metadata = _complete_metadata(policy)
    out = new_folder(out, path.parent)
    moves = connection.moves
    runs_policy = not (signals or measure_delay)
    require(
        rig.calibration_file.is_file() or not moves,
        f"{rig.calibration_file} is missing, and the arm does not move without it. Run `sim2real rig handeye`, or "
        "give --rig.",
    )
    require(moves or runs_policy, "--signals and --camera-delay move the arm. Add --move.")
    require(
        seconds is None or 0 < seconds <= _MAX_SECONDS,
        f"--seconds is {seconds}. It must be above 0, and at most {_MAX_SECONDS}.",
    )
    require(0 <= explore <= _MAX_EXPLORATION, f"--explore is {explore}. It must be from 0 to {_MAX_EXPLORATION} rad.")
    require(episodes or not explore, "--explore makes the attempts worse, to learn from them. Add --record.")
    if episodes:
        require(moves and runs_policy, "--record stores the policy's attempts. Add --move, or leave it out.")
        require(
            (seconds or 0) <= _MAX_RECORDED_SECONDS,
            f"--record holds an attempt in memory: at most {_MAX_RECORDED_SECONDS} --seconds.",
        )
    calibration = _load_calibration(rig, connection, metadata, path)
    more_calibrations = _more_calibrations(more_rigs, connection, policy)
    runner = make_runner(
        policy, encoder, [calibration, *more_calibrations], limits, dry_run=not (moves and runs_policy)
    )
    signal_logs = read_signals(signals, runner.joint_names) if signals else []
    home = np.array(metadata["home"])
    table = _table_guard(calibration, metadata, path)
    if table and moves:
        table.require_above(home[None], f"The home pose of {path}", "Train again, with another workcell.home.")
        check_signals(signal_logs, runner.safety_filter, table, home)
    if seconds is None:
        seconds = metadata["task_config"]["seconds"] if moves else _DRY_RUN_SECONDS

    writer = _open_episodes(episodes, runner, metadata, path, connection) if episodes else None
    driver = connection.open_driver(path)
    if isinstance(runner, PolicyRunner):
        runner.controller.estimator.corrects_scale = not driver.simulated
    record: DeploymentRecord = {
        "format_version": FORMAT_VERSION,
        "folder": str(out),
        "attempts": [],
        "task": metadata["task"],
        "policy_sha256": sha256(path),
        "driver": connection.driver,
        "simulated": driver.simulated,
        "moved": moves,
        "stopped": None,
        "camera_delay_s": calibration.camera_delay,
        "signals": [signal.name for signal in signal_logs],
        "trained_latency_s": _longest_trained_delay(metadata),
        "warnings": runner.warnings,
    }
    with Session(driver, runner.safety_filter, moves, table) as session:
        rest_pose = session.read_positions()
        if runs_policy or measure_delay:
            _open_cameras(session, runner, connection)
        write_json(out / OUTCOMES, record)
        try:
            if moves:
                session.move_to(home)
            if measure_delay:
                delay = measure_camera_delay(session, _pose_in_view(calibration, home))
                session.move_to(home)
                record["camera_delay_s"] = delay
                if connection.driver == SIMULATED_DRIVER and not calibration.is_simulated:
                    record["warnings"].append(f"{rig.calibration_file} is of a real arm, and is left as it was.")
                else:
                    write_calibration(rig.calibration_file, replace(calibration, camera_delay=delay))
                    say(f"Wrote the delay to {rig.calibration_file}.")
            if signal_logs:
                play_signals(session, signal_logs, home, out / "logs")
            if runs_policy:
                _run_attempts(session, runner, home, attempts if moves else 1, seconds, out, record, writer, explore)
            if moves:
                session.move_to(rest_pose, returning=True)
        except BaseException as error:
            session.stop()
            record["stopped"] = str(error) if isinstance(error, UserError) else type(error).__name__
            raise
        finally:
            write_json(out / OUTCOMES, record)
    return record


def _complete_metadata(policy: OpenPolicy) -> PolicyMetadata:
    """Returns the policy's metadata, with its home position and its workcell even if the file lacks them.

    Such a file is for the built-in arm. Laying out that workcell takes MuJoCo, which nothing else here needs.
    """
    metadata = policy.metadata.copy()
    if "home" not in metadata:
        from perception.evaluate.stored_policy import StoredPolicy

        workcell = StoredPolicy(policy.path).workcell
        metadata["home"] = workcell.home.tolist()
        metadata["cell"] = workcell.to_stored()
    return metadata


def new_folder(out: Path | None, parent: Path) -> Path:
    """Returns `out` if it is given, which must hold nothing, and otherwise the first free deploy/NNN in `parent`."""
    if out:
        require(not out.is_file(), f"{out} is a file. Give a folder with --out.")
        require(not out.exists() or not visible_entries(out), f"{out} is not empty. Give a new folder with --out.")
        return out
    number = 1
    while (parent / f"deploy/{number:03d}").exists():
        number += 1
    return parent / f"deploy/{number:03d}"


def _load_calibration(rig: Rig, connection: Connection, metadata: PolicyMetadata, policy: Path) -> Calibration:
    """Reads the rig's calibration. A dry run can do without one, and then has the camera where training had it."""
    if rig.calibration_file.is_file():
        return _read_rig(rig, connection)

    workcell = metadata["cell"]
    assert workcell
    reads_pixels = metadata.get("observation") == "pixels"
    if rig.camera_file.is_file():
        camera = read_camera(rig.camera_file)
    else:
        # Only the workcell's camera has the lens distortion that a pixel policy was trained with.
        camera = camera_from_values(workcell["camera"] if reads_pixels else metadata["camera"], policy)
    if reads_pixels:
        say(f"There is no {rig.calibration_file}, so nothing shows whether the camera is where training had it.")
    else:
        say(f"There is no {rig.calibration_file}, so the part's position on the table will be wrong.")
    return Calibration(camera, np.array(workcell["mount_from_camera"]), workcell["config"]["mount"]["link"])


def _read_rig(rig: Rig, connection: Connection) -> Calibration:
    calibration = read_calibration(rig.calibration_file)
    if calibration.is_simulated and connection.driver != SIMULATED_DRIVER:
        message = f"{rig.calibration_file} is of the simulated arm. Run `sim2real rig handeye` on this one."
        require(not connection.moves, message)
        say(f"Warning: {message}")
    return calibration


def _more_calibrations(rigs: Sequence[Rig], connection: Connection, policy: OpenPolicy) -> list[Calibration]:
    """Those of the cameras after the first. Without rigs, the cameras are taken to be as they were in training."""
    more_cameras = policy.cameras[1:]
    for flag, given in (("--more-rigs", rigs), ("--more-sources", connection.more_sources)):
        require(
            len(given) in (0, len(more_cameras)),
            f"{flag} has {len(given)} value(s), and {policy.path} has {len(more_cameras)} camera(s) after the first. "
            "Give one for each, or leave it out.",
        )
    if rigs or not more_cameras:
        return [_read_rig(rig, connection) for rig in rigs]
    say("Without --more-rigs, nothing shows whether the cameras after the first are as training had them.")
    workcell = policy.metadata["cell"]
    assert workcell
    calibrations = []
    for camera, mount in zip(more_cameras, workcell["config"]["more_mounts"], strict=True):
        intrinsics = camera_from_values(mount["camera"] or workcell["camera"], policy.path)
        calibrations.append(Calibration(intrinsics, np.array(camera["mount_from_camera"]), camera["link"]))
    return calibrations


def _open_cameras(session: Session, runner: Runner, connection: Connection) -> None:
    """Also shows the runner a frame of each, so that a wrong one is refused now, and a GPU builds its kernels."""
    sources = dict(enumerate([connection.source, *connection.more_sources]))
    for index, calibration in enumerate(runner.calibrations):
        session.open_camera(sources.get(index), calibration.camera, index)
        show_frame(runner, session.wait_for_frame(index=index), index)


def _table_guard(calibration: Calibration, metadata: PolicyMetadata, policy: Path) -> TableGuard | None:
    """A file without the links' shapes still has its workcell, but it takes MuJoCo to read that."""
    if "link_hulls" in metadata:
        links = LinkHulls.from_stored(metadata["link_hulls"])
    elif find_spec("mujoco"):
        from perception.robot.model.arm import Arm

        assert metadata["cell"]
        links = Arm.from_stored(metadata["cell"]["arm"]).link_hulls
    else:
        checked = "only the joints are" if calibration.tool else "nothing is"
        say(f"{policy} lacks the links' shapes, so {checked} checked against the table. Export it again.")
        if calibration.tool is None:
            return None
        links = LinkHulls.from_chain(calibration.tool)
    return TableGuard(links, _table_height(calibration, metadata, links))


def _table_height(calibration: Calibration, metadata: PolicyMetadata, links: LinkHulls) -> float:
    """Returns the table's height below the tool's home, in metres, and warns if training's differed."""
    assert metadata["cell"]
    trained_height = metadata["cell"]["config"]["table_height"]
    if calibration.table is None:
        return trained_height
    x, y = links.chain.pose(np.array([metadata["home"]]))[0, :2, 3]
    height = float(-(calibration.table @ (x, y, 0, 1)) / calibration.table[2])
    if abs(height - trained_height) > _TABLE_HEIGHT_TOLERANCE:
        say(f"The table is at {height:.3f} m, and training's was at {trained_height:.3f}. Set workcell.table_height.")
    return height


def _longest_trained_delay(metadata: PolicyMetadata) -> float:
    """Returns the upper end of the camera delay that training randomized over, in seconds."""
    ranges = metadata["ranges"] or {}
    _, longest = ranges.get("camera_delay", (0, 0))
    return longest


def _pose_in_view(calibration: Calibration, home: np.ndarray) -> np.ndarray:
    """Returns the joints (J,) of the hand-eye calibration's first view. At home the arm may not be in view."""
    chain_positions = calibration.quality.get("first_view", [])
    return np.concatenate([chain_positions, home[len(chain_positions) :]])


def _open_episodes(
    folder: Path, runner: Runner, metadata: PolicyMetadata, path: Path, connection: Connection
) -> LeRobotWriter:
    joints = runner.safety_filter.joints
    conversions = lerobot_units(joints.names, joints.ranges, (joints.units != 1).tolist())
    origin = {"simulated": connection.driver == SIMULATED_DRIVER, "policy_sha256": sha256(path)}
    return LeRobotWriter(folder, conversions, runner.control_hz, metadata["task"], origin)


def _exploration_offsets(runner: Runner, rng: np.random.Generator) -> np.ndarray:
    """(J,) for a standard deviation of one radian. The gripper gets none, as it would drop or crush the part."""
    joints = runner.safety_filter.joints
    deviations = rng.normal(size=len(joints.names)).clip(-_MAX_EXPLORATION_DEVIATIONS, _MAX_EXPLORATION_DEVIATIONS)
    return deviations * joints.units * ~joints.is_gripper


def _run_attempts(
    session: Session,
    runner: Runner,
    home: np.ndarray,
    count: int,
    seconds: float,
    out: Path,
    record: DeploymentRecord,
    writer: LeRobotWriter | None,
    explore: float,
) -> None:
    """Adds each attempt to `record` and to outcomes.json as soon as it ends, even if an error ends it."""
    for number in range(1, count + 1):
        session.arrange("part")
        if writer and explore:
            runner.exploration = explore * _exploration_offsets(runner, np.random.default_rng(writer.episode_count))
        attempt = Attempt(session, runner, out, number, keeps_frames=writer is not None)
        try:
            attempt.run(seconds)
            if session.moves:
                attempt.judge()
        finally:
            record["attempts"].append(attempt.record())
            write_json(out / OUTCOMES, record)
        if session.moves:
            attempt.return_home(home)
        if writer and (episode := attempt.episode()):  # Encoding takes seconds, so the arm goes home first.
            writer.add(episode)
