"""Hand-eye calibration of the built-in arm, from views that are made with a known solution."""

import json

import cv2
import numpy as np
import pytest

from perception.deploy.session import Session
from perception.deploy.view_collector import ViewCollector
from perception.errors import UserError
from perception.formats.calibrations import read_calibration
from perception.formats.cameras import write_camera
from perception.geometry.poses import invert, orbit, rigid, rotation_from_vector, transform
from perception.rig.board import Boards, Corners
from perception.rig.board_views import read_views, save_view
from perception.rig.handeye import BoardView, HandEyeSetup, HandEyeSolution, stack_readings
from perception.rig.handeye_quality import fit_hand_eye
from perception.runtime import CameraFrame, Driver, JointState, Limits
from perception.runtime.control.safety import Joints, SafetyFilter

BOARDS = Boards.with_square()
OFFSETS = np.array([0, 0.05, -0.04, 0])
FACE_UP = np.diag([1.0, -1, -1])  # The rotation of a board that lies on the table.
NUM_VIEWS = 24


def pose_with_centre_at(board, rotation, centre):
    return rigid(rotation, centre - rotation @ board.centre)


def wrist_link(arm):
    return arm.model.body(int(arm.model.site("tool").bodyid[0])).name


def fixed_camera_solution(workcell):
    """Returns a solution in which the hand holds its board squarely before the camera when the arm is at home."""
    arm = workcell.arm
    setup = HandEyeSetup(arm.chain, False, arm.joint_names, arm.units, BOARDS.hand)
    base_from_hand = arm.chain.pose(workcell.home[None])[0]
    hand_position = base_from_hand[:3, 3]
    base_from_camera = orbit(hand_position - (0, 0, 0.05), 0.5, 0.3, 0.7)
    base_from_board = pose_with_centre_at(BOARDS.hand, base_from_camera[:3, :3], hand_position)
    return HandEyeSolution(setup, base_from_camera, invert(base_from_hand) @ base_from_board, OFFSETS)


def wrist_camera_solution(workcell):
    """Returns a solution in which the camera looks down on the table board when the arm is at home."""
    arm = workcell.arm
    chain = arm.chain_to(wrist_link(arm))
    setup = HandEyeSetup(chain, True, arm.joint_names, arm.units, BOARDS.table)
    base_from_link = chain.pose(workcell.home[None])[0]
    x, y = base_from_link[:2, 3]
    base_from_camera = orbit(np.array([x, y, 0]), 0.35, 3, 1.4)
    base_from_board = pose_with_centre_at(BOARDS.table, FACE_UP, np.array([x, y, 0.013]))
    return HandEyeSolution(setup, invert(base_from_link) @ base_from_camera, base_from_board, OFFSETS)


def readings_that_show_the_board(truth, workcell, rng):
    """Returns random joint readings (NUM_VIEWS, 4) near home, at which the board is in view and faces the camera."""
    readings = workcell.home + rng.uniform(-0.6, 0.6, (2000, 4))
    camera_from_board = truth.camera_from_board(readings)
    x, y, z = (camera_from_board[:, :3] @ np.append(truth.setup.board.centre, 1)).T
    is_in_view = (np.abs(x / z) < 0.35) & (np.abs(y / z) < 0.25) & (z > 0.25) & (z < 0.6)
    faces_camera = camera_from_board[:, 2, 2] > 0.65
    return readings[is_in_view & faces_camera][:NUM_VIEWS]


@pytest.mark.parametrize("on_wrist", [False, True], ids=["fixed camera", "wrist camera"])
def test_the_camera_pose_the_offsets_and_the_table_are_recovered(
    on_wrist, workcell, webcam, photograph_board, sim2real, rng, tmp_path
):
    truth = wrist_camera_solution(workcell) if on_wrist else fixed_camera_solution(workcell)
    all_readings = readings_that_show_the_board(truth, workcell, rng)
    for readings, camera_from_board in zip(all_readings, truth.camera_from_board(all_readings), strict=True):
        noisy_readings = readings + rng.normal(0, 0.0005, 4)
        in_another_order = dict(sorted(zip(workcell.arm.joint_names, noisy_readings, strict=True)))
        save_view(tmp_path / "handeye", photograph_board(truth.setup.board, camera_from_board), in_another_order)
    if on_wrist:
        mount = {"link": wrist_link(workcell.arm), "position": [0, 0, 0], "looks_at": [1, 0, 0]}
        base_from_table_board = truth.holder_from_board
    else:
        mount = {}
        on_optical_axis = transform(truth.mount_from_camera, np.array([0, 0, 0.55]))
        base_from_table_board = pose_with_centre_at(BOARDS.table, FACE_UP, on_optical_axis)
        photo = photograph_board(BOARDS.table, invert(truth.mount_from_camera) @ base_from_table_board)
        save_view(tmp_path / "handeye/table", photo)
    workcell_file = tmp_path / "workcell.yaml"
    workcell_file.write_text(json.dumps({"mount": mount}))
    write_camera(tmp_path / "camera.json", webcam)

    printed = sim2real("rig", "handeye", "--workcell", workcell_file, "--rig", tmp_path, "--thickness-mm", 3)

    assert "held-out error" in printed
    calibration = read_calibration(tmp_path / "calibration.json")
    error = invert(truth.mount_from_camera) @ calibration.mount_from_camera
    rotation_error, _ = cv2.Rodrigues(error[:3, :3])
    assert np.linalg.norm(error[:3, 3]) < 0.003
    assert np.degrees(np.linalg.norm(rotation_error)) < 0.5
    assert calibration.link == mount.get("link")
    assert calibration.joint_offsets == pytest.approx({"shoulder": 0.05, "elbow": -0.04}, abs=0.005)
    board_height = calibration.table @ base_from_table_board @ np.append(BOARDS.table.centre, 1)
    assert board_height == pytest.approx(0.003, abs=0.002)
    assert calibration.table[2] > np.cos(np.radians(0.5))
    assert 0 < calibration.quality["held_out_m"] < 0.003


@pytest.fixture
def truth(workcell):
    return fixed_camera_solution(workcell)


@pytest.fixture
def readings(truth, workcell, rng):
    return readings_that_show_the_board(truth, workcell, rng)


@pytest.fixture
def project_views(webcam, rng):
    """Makes views by projecting the hand board's corners with a little noise, for the faults that need no images."""
    points = np.array([[x, y, 0] for x in range(1, 5) for y in range(1, 4)]) * BOARDS.hand.square

    def project(all_readings, board_poses, board_scale=1.0):
        views = []
        for readings, camera_from_board in zip(all_readings, board_poses, strict=True):
            pixels = webcam.project(transform(camera_from_board, points * board_scale))
            pixels += rng.normal(0, 0.1, pixels.shape)
            views.append(BoardView(readings, Corners(points, pixels), webcam))
        return views

    return project


def test_a_joint_that_reads_backwards_is_refused(truth, readings, project_views):
    views = project_views(readings * (1, 1, -1, 1), truth.camera_from_board(readings))
    with pytest.raises(UserError, match="robot file's direction"):
        fit_hand_eye(views, truth.setup)


def test_turning_about_one_axis_is_refused_and_the_still_joint_is_named(truth, readings, project_views, workcell):
    readings[:, 0] = workcell.home[0]
    views = project_views(readings, truth.camera_from_board(readings))
    with pytest.raises(UserError, match=r"two different axes.*pan turned further"):
        fit_hand_eye(views, truth.setup)


def test_a_print_that_was_shrunk_to_fit_is_noticed(truth, readings, project_views):
    board_poses = truth.camera_from_board(readings)
    _, shrunk_quality = fit_hand_eye(project_views(readings, board_poses, board_scale=0.95), truth.setup)
    _, true_size_quality = fit_hand_eye(project_views(readings, board_poses), truth.setup)
    assert "about 26.6 mm" in shrunk_quality["warnings"][0]
    assert not true_size_quality["warnings"]


def test_a_few_views_with_a_knocked_board_do_no_harm(truth, readings, project_views):
    board_poses = truth.camera_from_board(readings)
    knock = rigid(rotation_from_vector(np.array([0.3, 0, 0.2])), np.array([0.02, 0, 0]))
    board_poses[:2] = board_poses[:2] @ knock
    solution, _ = fit_hand_eye(project_views(readings, board_poses), truth.setup)
    assert solution.mount_from_camera == pytest.approx(truth.mount_from_camera, abs=0.003)


class HandGuidedArm(Driver):
    """An arm that rests in three poses, and is moved to the second from 2 to 3 s and to the third from 5 to 6 s."""

    def __init__(self, joint_names, poses, photos):
        self.joint_names = joint_names
        self.poses = poses
        self.photos = photos
        self.clock = 0.0

    def read(self):
        pose_index = np.interp(self.clock, [2, 3, 5, 6], [0, 1, 1, 2])
        positions = [np.interp(pose_index, range(3), joint_positions) for joint_positions in self.poses.T]
        return JointState(dict(zip(self.joint_names, positions, strict=True)))

    def write(self, targets):
        pytest.fail("An arm that is moved by hand must get no commands.")

    def frame(self):
        return CameraFrame(self.photos[min(2, int(self.clock / 2.8))], "rgb", self.clock)

    def now(self):
        return self.clock

    def wait(self, until):
        self.clock = until


def test_an_arm_that_is_moved_by_hand_gives_one_view_of_each_pose_that_it_rests_in(
    truth, readings, workcell, webcam, photograph_board, tmp_path
):
    arm = workcell.arm
    poses = readings[:3]
    photos = [photograph_board(BOARDS.hand, board_pose) for board_pose in truth.camera_from_board(poses)]
    wide_ranges = arm.limits + np.array([-1, 1])
    safety = SafetyFilter(Joints(arm.joint_names, wide_ranges, arm.units, np.zeros(4, bool)), {}, Limits())
    session = Session(HandGuidedArm(arm.joint_names, poses, photos), safety, moves=False, table=None)

    ViewCollector(session, truth.setup, webcam, tmp_path).collect_by_hand(9)

    assert stack_readings(read_views(tmp_path, webcam, truth.setup)) == pytest.approx(poses, abs=0.01)
