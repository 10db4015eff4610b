"""`rig handeye`: takes views with a connected arm if there is one, and solves them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from perception.deploy.drivers import open_driver
from perception.deploy.job import Connection, policy_file
from perception.deploy.posing import CAMERA_DELAY, Poser
from perception.deploy.session import Session
from perception.errors import require
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.calibrations import Calibration, write_calibration
from perception.formats.files import set_aside, write_bytes
from perception.geometry.camera import Camera
from perception.rig.board import Board, Boards
from perception.rig.board_views import TABLE, save_view, solve_folder
from perception.rig.folder import Rig
from perception.rig.handeye import Linkage
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import check_mount
from perception.robot.model.arm import Arm
from perception.robot.model.loading import load_arm
from perception.robot.model.workcell import Workcell
from perception.runtime.control.controller import policy_joints
from perception.runtime.control.safety import SafetyFilter

_SIMULATED = "simulated"  # A file among the views that marks them.
_LIFT = 0.8  # Of the hand board's width: the tool's height as it shows it.
_MARGIN = 0.15  # Radians. The offsets are not known yet, so a hard stop may be this much nearer than it seems.


def _linkage(arm: Arm, config: WorkcellConfig, boards: Boards) -> Linkage:
    carrier = arm.chain_to(config.mount.link)
    board = boards.table if carrier else boards.hand
    return Linkage(carrier or arm.chain, carrier is not None, arm.joint_names, arm.units, board)


def _showing_pose(workcell: Workcell, board: Board) -> np.ndarray:
    """Joints (J,). A fixed camera may not see the hand at home, but it does see the region."""
    if workcell.carrier:
        return workcell.home
    arm, place = workcell.arm, np.append(workcell.region.mean(axis=0), workcell.table + _LIFT * board.size[0])
    joints, miss, _ = arm.solve(place, downwards=True)
    # A joint that hardly moves the tool, such as a wrist's roll or the gripper, stays at home.
    shifts = arm.chain.pose(np.where(np.eye(len(joints)), workcell.home, joints)) - arm.chain.pose(joints[None])
    idle = (np.linalg.norm(shifts[:, :3, 2:], axis=1) < (0.05, 0.03)).all(axis=1)
    return np.where(idle, workcell.home, joints) if miss < 0.02 else workcell.home


def _take_views(
    policy: StoredPolicy, connection: Connection, camera: Camera, boards: Boards, folder: Path, count: int, more: bool
) -> None:
    workcell, linkage = policy.workcell, _linkage(policy.workcell.arm, policy.workcell.config, boards)
    limits = connection.parsed_limits()
    guard = SafetyFilter(policy_joints(policy.metadata), {}, replace(limits, margin=max(limits.margin, _MARGIN)))
    driver = open_driver(connection.driver, connection.options, policy.path)
    with Session(driver, guard, connection.moves, workcell.arm.chain, workcell.table) as session:
        rest, poser = session.positions(), Poser(session, linkage, camera, folder)
        session.open_camera(connection.source, camera)
        session.fresh_frame().lens(camera)
        if not more:
            set_aside(folder)
        if driver.simulated:
            write_bytes(folder / _SIMULATED, b"")
        if session.moves:
            session.glide(workcell.home)
        if not linkage.carries_camera and not (folder / TABLE).exists():
            session.arrange("board on table", boards.table)
            rgb = session.fresh_frame(CAMERA_DELAY).rgb
            while (
                not boards.table.find(rgb)
                and session.answer("It is not seen. Move it and press Enter, or s to skip.") == ""
            ):
                rgb = session.fresh_frame(CAMERA_DELAY).rgb
            save_view(folder / TABLE, rgb)
        if session.moves:
            session.glide(showing := _showing_pose(workcell, linkage.board))
        if not more or driver.simulated:
            session.arrange("board on table" if linkage.carries_camera else "board in hand", linkage.board)
        if session.moves:
            poser.by_itself(count, showing, workcell.table, np.random.default_rng(len(list(folder.glob("*.png")))))
            session.glide(workcell.home)
            if not linkage.carries_camera and not driver.simulated:
                session.answer("Take the board off the hand, unless you mean to add views. Then press Enter.")
            session.glide(rest)
        else:
            with suppress(KeyboardInterrupt):
                poser.by_hand(count)


def calibrate_hand_eye(
    run: Path | None,
    workcell: WorkcellConfig | None,
    connection: Connection | None,
    rig: Rig,
    camera: Camera,
    boards: Boards,
    count: int,
    more: bool,
    thickness: float,
) -> Calibration:
    """The arm is that of the `run`'s policy, or else of `cell`. `thickness` is the table board's, in metres."""
    require((run is None) != (workcell is None), "Say which arm it is: give RUN, or else --robot or --cell.")
    require(run or not connection, "--driver needs RUN, for the arm's home pose. Without one, take the views yourself.")
    require(0 <= thickness <= 0.05, f"--thickness-mm is {thickness * 1000:g}. It must be between 0 and 50.")
    policy, folder = run and StoredPolicy(policy_file(run)), rig.board_views
    config = policy.workcell.config if policy else workcell or WorkcellConfig()
    arm = policy.workcell.arm if policy else load_arm(config)[0]
    check_mount(arm, config, arm.jaws is not None)
    if policy and connection:
        _take_views(policy, connection, camera, boards, folder, count, more)
    require(folder.is_dir(), f"{folder} does not exist. Put views of the board there, or take them with --driver.")
    linkage = _linkage(arm, config, boards)
    calibration = solve_folder(folder, camera, linkage, config.mount.link, arm.chain, boards.table, thickness)
    calibration.quality["simulated"] = (folder / _SIMULATED).exists()
    set_aside(rig.calibration_file)
    write_calibration(rig.calibration_file, calibration)
    return calibration


def workcell_keys(calibration: Calibration) -> dict[str, Any]:
    """What a cell's config needs, for training on the camera and the table as they are."""
    pose, table = calibration.mount_from_camera, calibration.table
    points = {"position": pose[:3, 3], "looks_at": pose[:3, 3] + pose[:3, 2], "up": -pose[:3, 1]}
    mount = {name: it.round(4).tolist() for name, it in points.items()} | (
        {"link": it} if (it := calibration.link) else {}
    )
    return {"mount": mount} | ({} if table is None else {"table_height": round(float(-table[3] / table[2]), 4)})
