"""`rig handeye`: takes views of the board with a connected arm, if there is one, and solves the calibration."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.deploy.drivers import SIMULATED_DRIVER, Connection
from perception.deploy.job import policy_file
from perception.deploy.session import Session
from perception.deploy.table_guard import TableGuard
from perception.deploy.view_collector import MAX_CAMERA_DELAY, ViewCollector
from perception.errors import UserError, require
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.calibrations import Calibration, read_calibration, write_calibration
from perception.formats.files import set_aside, write_bytes
from perception.geometry.camera import Camera
from perception.rig.board import AnyBoard, Boards
from perception.rig.board_views import SIMULATED_MARKER, TABLE_FOLDER, calibrate_from_folder, save_view
from perception.rig.folder import Rig
from perception.rig.handeye import HandEyeSetup
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import check_mount
from perception.robot.model.arm import Arm
from perception.robot.model.loading import load_arm
from perception.robot.model.workcell import Workcell
from perception.runtime.control.controller import policy_joints
from perception.runtime.control.safety import SafetyFilter

_MAX_BOARD_THICKNESS = 0.05  # Metres.
_TOOL_HEIGHT = 0.8  # Above the table in the first pose, in widths of the hand board.
_MAX_REACH_ERROR = 0.02  # Metres.
# A joint stays at home in the first pose if that changes the tool's axis and its position by less than these.
_NEGLIGIBLE_TILT = 0.05  # Radians.
_NEGLIGIBLE_SHIFT = 0.03  # Metres.


def calibrate_hand_eye(
    run: Path | None,
    config: WorkcellConfig | None,
    connection: Connection | None,
    rig: Rig,
    camera: Camera,
    boards: Boards,
    num_views: int,
    keep_views: bool,
    thickness: float,
) -> Calibration:
    """Solves the calibration from the rig's folder of views, and writes calibration.json.

    Args:
        run: A run's folder or its policy.onnx, which describes the arm.
        config: A workcell, which describes the arm if there is no `run`.
        connection: The arm with which to take the views. Without it, they must be in the folder already.
        rig: Where the views and the result are kept.
        camera: The intrinsics.
        boards: The boards, at their printed size.
        num_views: How many views to take.
        keep_views: Whether to add to the views that are there, and not to replace them.
        thickness: The table board's, in metres.
    """
    require((run is None) != (config is None), "Say which arm it is: give RUN, or else --robot or --workcell.")
    require(run or not connection, "--driver needs RUN, for the arm's home pose. Without one, take the views yourself.")
    require(
        0 <= thickness <= _MAX_BOARD_THICKNESS,
        f"--thickness-mm is {thickness * 1000:g}. It must be between 0 and {_MAX_BOARD_THICKNESS * 1000:g}.",
    )
    if run is not None:
        policy = StoredPolicy(policy_file(run))
        config = policy.workcell.config
        arm = policy.workcell.arm
    else:
        assert config is not None
        policy = None
        arm = load_arm(config)[0]
    check_mount(arm, config, arm.jaws is not None)
    setup = _hand_eye_setup(arm, config, boards)

    folder = rig.hand_eye_views_folder
    earlier = _earlier_calibration(rig)
    if policy is not None and connection is not None:
        _keep_simulation_apart(rig, earlier, connection, keep_views)
        with _open_session(policy, connection) as session:
            rest_pose = session.read_positions()
            session.open_camera(connection.source, camera)
            # A frame of the wrong shape is refused before anything changes.
            session.wait_for_frame().scaled_intrinsics(camera)
            if not keep_views:
                set_aside(folder)
            _take_views(session, policy.workcell, setup, camera, boards.table, folder, num_views, keep_views)
            if session.moves:
                session.move_to(rest_pose, returning=True)

    require(folder.is_dir(), f"{folder} does not exist. Put views of the board there, or take them with --driver.")
    calibration = calibrate_from_folder(folder, camera, setup, config.mount.link, arm.chain, boards.table, thickness)
    if earlier and earlier.is_simulated == calibration.is_simulated:
        calibration = replace(calibration, camera_delay=earlier.camera_delay)
    set_aside(rig.calibration_file)
    write_calibration(rig.calibration_file, calibration)
    return calibration


def _earlier_calibration(rig: Rig) -> Calibration | None:
    """None if the rig has none that can be read. A damaged one is set aside like any other."""
    try:
        return read_calibration(rig.calibration_file)
    except UserError:
        return None


def _keep_simulation_apart(rig: Rig, earlier: Calibration | None, connection: Connection, keep_views: bool) -> None:
    """Refuses to put the simulated arm's calibration in a real one's place, or to mix their views."""
    folder = rig.hand_eye_views_folder
    has_simulated_views = (folder / SIMULATED_MARKER).exists()
    if connection.driver == SIMULATED_DRIVER:
        has_real_views = any(folder.glob("*")) and not has_simulated_views
        require(
            not has_real_views and (earlier is None or earlier.is_simulated),
            f"{rig.folder} is of a real arm. Give the simulated one a folder of its own, such as --rig rig_sim.",
        )
    else:
        require(not (keep_views and has_simulated_views), f"{folder} has the simulated arm's views. Leave --more out.")


def _hand_eye_setup(arm: Arm, config: WorkcellConfig, boards: Boards) -> HandEyeSetup:
    chain_to_camera = arm.chain_to(config.mount.link)
    eye_in_hand = chain_to_camera is not None
    return HandEyeSetup(
        chain=arm.chain if chain_to_camera is None else chain_to_camera,
        eye_in_hand=eye_in_hand,
        joint_names=arm.joint_names,
        units=arm.units,
        board=boards.table if eye_in_hand else boards.hand,
    )


def _open_session(policy: StoredPolicy, connection: Connection) -> Session:
    """Connects to the arm, with no joint offsets and a wide margin to the ends of the joints' ranges."""
    safety = SafetyFilter(policy_joints(policy.metadata), {}, connection.uncalibrated_limits())
    workcell = policy.workcell
    table = TableGuard(workcell.arm.link_hulls, workcell.table_height)
    if connection.moves:
        table.require_above(
            workcell.home[None], f"The home pose of {policy.path}", "Set workcell.home, and train again."
        )
    driver = connection.open_driver(policy.path)
    return Session(driver, safety, connection.moves, table)


def _take_views(
    session: Session,
    workcell: Workcell,
    setup: HandEyeSetup,
    camera: Camera,
    table_board: AnyBoard,
    folder: Path,
    num_views: int,
    board_is_in_place: bool,
) -> None:
    """Saves views to `folder`, with one of the table for a fixed camera. An arm that moves itself ends at home."""
    simulated = session.driver.simulated
    if simulated:
        write_bytes(folder / SIMULATED_MARKER, b"")
    if session.moves:
        session.move_to(workcell.home)
    if not setup.eye_in_hand and not (folder / TABLE_FOLDER).exists():
        _take_table_view(session, table_board, folder / TABLE_FOLDER)

    first_pose = None
    if session.moves:
        first_pose = _first_pose(workcell, setup.board)
        session.move_to(first_pose)
    if simulated or not board_is_in_place:  # A simulation starts anew each time, without the board.
        session.arrange("board on table" if setup.eye_in_hand else "board in hand", setup.board)

    collector = ViewCollector(session, setup, camera, folder)
    if first_pose is None:
        with suppress(KeyboardInterrupt):
            collector.collect_by_hand(num_views)
        return

    num_earlier_views = len(list(folder.glob("*.png")))
    rng = np.random.default_rng(num_earlier_views)  # Views that are added then come from other poses.
    collector.collect_automatically(num_views, first_pose, workcell.table_height, rng)
    session.move_to(workcell.home)
    if not setup.eye_in_hand and not simulated:
        session.ask("Take the board off the hand, unless you mean to add views. Then press Enter.")


def _take_table_view(session: Session, board: AnyBoard, folder: Path) -> None:
    """Saves an image of the board lying on the table. The operator may try again until the board is detected."""
    session.arrange("board on table", board)
    rgb = session.wait_for_frame(MAX_CAMERA_DELAY).rgb
    while board.detect(rgb) is None:
        if session.ask("It is not seen. Move it and press Enter, or s to skip.") != "":
            break
        rgb = session.wait_for_frame(MAX_CAMERA_DELAY).rgb
    save_view(folder, rgb)


def _first_pose(workcell: Workcell, board: AnyBoard) -> np.ndarray:
    """Returns the joint positions (J,) around which the views are taken.

    A fixed camera may not see the hand at home, but it does see the region in which the part lies. So the hand starts
    above that, if it can reach there.
    """
    if workcell.camera_chain:
        return workcell.home
    arm = workcell.arm
    above_region = np.append(workcell.region.mean(axis=0), workcell.table_height + _TOOL_HEIGHT * board.size[0])
    joints, reach_error, _ = arm.solve_from(workcell.home, above_region, downwards=True)
    if reach_error >= _MAX_REACH_ERROR:
        return workcell.home

    # A joint that hardly moves the tool, such as a wrist's roll or the gripper, stays at home.
    with_one_joint_at_home = np.where(np.eye(len(joints)), workcell.home, joints)
    pose_changes = arm.chain.pose(with_one_joint_at_home) - arm.chain.pose(joints[None])
    tilts = np.linalg.norm(pose_changes[:, :3, 2], axis=1)
    shifts = np.linalg.norm(pose_changes[:, :3, 3], axis=1)
    stays_at_home = (tilts < _NEGLIGIBLE_TILT) & (shifts < _NEGLIGIBLE_SHIFT)
    return np.where(stays_at_home, workcell.home, joints)
