import json

import cv2
import numpy as np
import pytest

from perception.deploy.posing import Poser
from perception.deploy.session import Session
from perception.errors import UserError
from perception.formats.calibrations import read_calibration
from perception.formats.cameras import write_camera
from perception.geometry.poses import invert, orbit, rigid, rotation_from_vector, transform
from perception.rig.board import Boards, Corners
from perception.rig.board_views import read_views, save_view
from perception.rig.handeye import BoardView, Linkage, Solution, fit_hand_eye
from perception.runtime import CameraFrame, Driver, JointState, Limits
from perception.runtime.control.safety import Joints, SafetyFilter

BOARDS = Boards.of()
OFFSETS = np.array([0, 0.05, -0.04, 0])
TABLE = rigid(np.diag([1.0, -1, -1]), np.array([0.2, 0.08, 0.013]))


def truth(workcell, on_wrist):
    """The built-in arm, with a camera that has the board before it at home."""
    arm = workcell.arm
    link = arm.model.body(int(arm.model.site("tool").bodyid[0])).name
    chain, board = (arm.chain_to(link), BOARDS.table) if on_wrist else (arm.chain, BOARDS.hand)
    hand, linkage = chain.pose(workcell.home[None])[0], Linkage(chain, on_wrist, arm.joint_names, arm.units, board)
    if on_wrist:
        lying = TABLE.copy()
        lying[:2, 3] = hand[:2, 3] - (TABLE[:3, :3] @ board.middle)[:2]
        return link, Solution(linkage, invert(hand) @ orbit(np.append(hand[:2, 3], 0), 0.35, 3, 1.4), lying, OFFSETS)
    eye = orbit(hand[:3, 3] - (0, 0, 0.05), 0.5, 0.3, 0.7)
    return None, Solution(
        linkage, eye, invert(hand) @ rigid(eye[:3, :3], hand[:3, 3] - eye[:3, :3] @ board.middle), OFFSETS
    )


def poses_in_view(solution, workcell, webcam, rng, count=24):
    readings = workcell.home + rng.uniform(-0.6, 0.6, (2000, 4))
    poses = solution.camera_from_board(readings)
    middles = poses[:, :3] @ np.append(solution.linkage.board.middle, 1)
    seen = (np.abs(middles[:, :2] / middles[:, 2:]) < (0.35, 0.25)).all(axis=1) & (poses[:, 2, 2] > 0.65)
    seen &= (middles[:, 2] > 0.25) & (middles[:, 2] < 0.6)
    return readings[seen][:count], poses[seen][:count]


@pytest.mark.parametrize("on_wrist", [False, True])
def test_the_camera_the_offsets_and_the_table_come_back(on_wrist, workcell, webcam, shoot, sim2real, rng, tmp_path):
    link, true = truth(workcell, on_wrist)
    for readings, pose in zip(*poses_in_view(true, workcell, webcam, rng), strict=True):
        named = dict(sorted(zip(workcell.arm.joint_names, readings + rng.normal(0, 0.0005, 4), strict=True)))
        save_view(tmp_path / "handeye", shoot(true.linkage.board, pose), named)
    mount = {"link": link, "position": [0, 0, 0], "looks_at": [1, 0, 0]} if on_wrist else {}
    (tmp_path / "cell.yaml").write_text(json.dumps({"mount": mount}))
    write_camera(tmp_path / "camera.json", webcam)
    command = "rig", "handeye", "--cell", tmp_path / "cell.yaml", "--rig", tmp_path, "--thickness-mm", 3
    lying, eye = true.holder_from_board, true.mount_from_camera
    if not on_wrist:
        lying = rigid(TABLE[:3, :3], eye[:3, 3] + 0.55 * eye[:3, 2] - TABLE[:3, :3] @ BOARDS.table.middle)
        save_view(tmp_path / "handeye/table", shoot(BOARDS.table, invert(eye) @ lying))
    assert "held-out error" in sim2real(*command)
    found = read_calibration(tmp_path / "calibration.json")
    error = invert(true.mount_from_camera) @ found.mount_from_camera
    assert np.linalg.norm(error[:3, 3]) < 0.003
    assert np.degrees(np.linalg.norm(cv2.Rodrigues(error[:3, :3])[0])) < 0.5
    assert found.joint_offsets == pytest.approx({"shoulder": 0.05, "elbow": -0.04}, abs=0.005)
    height = found.table @ lying @ np.append(BOARDS.table.middle, 1)
    assert (found.link, height) == (link, pytest.approx(0.003, abs=0.002))
    assert found.table[2] > np.cos(np.radians(0.5))
    assert 0 < found.quality["held_out_m"] < 0.003


@pytest.fixture
def views(workcell, webcam, rng):
    """Exact corners but for a little noise, for the faults that no image is needed for."""
    true = truth(workcell, False)[1]
    points = np.array([[x, y, 0] for x in range(1, 5) for y in range(1, 4)]) * BOARDS.hand.square

    def make(readings, poses, scale=1.0):
        pixels = [webcam.project(transform(it, points * scale)) + rng.normal(0, 0.1, (12, 2)) for it in poses]
        return [BoardView(joints, Corners(points, it), webcam) for joints, it in zip(readings, pixels, strict=True)]

    return true, make, *poses_in_view(true, workcell, webcam, rng)


def test_a_joint_that_reads_backwards_is_refused(views):
    true, make, readings, poses = views
    with pytest.raises(UserError, match="robot file's direction"):
        fit_hand_eye(make(readings * (1, 1, -1, 1), poses), true.linkage)


def test_turning_about_one_axis_is_refused_and_the_still_joint_named(views, workcell):
    true, make, readings, _ = views
    readings[:, 0] = workcell.home[0]
    with pytest.raises(UserError, match=r"two different axes.*pan turned further"):
        fit_hand_eye(make(readings, true.camera_from_board(readings)), true.linkage)


def test_a_print_that_was_shrunk_to_fit_is_noticed(views):
    true, make, readings, poses = views
    assert "about 26.6 mm" in fit_hand_eye(make(readings, poses, 0.95), true.linkage)[1]["warnings"][0]
    assert not fit_hand_eye(make(readings, poses), true.linkage)[1]["warnings"]


def test_a_few_views_with_a_knocked_board_do_no_harm(views):
    true, make, readings, poses = views
    poses[:2] = poses[:2] @ rigid(rotation_from_vector(np.array([0.3, 0, 0.2])), np.array([0.02, 0, 0]))
    found = fit_hand_eye(make(readings, poses), true.linkage)[0]
    assert found.mount_from_camera == pytest.approx(true.mount_from_camera, abs=0.003)


def test_an_arm_that_is_moved_by_hand_gives_one_view_of_each_pose_that_it_rests_in(
    views, workcell, webcam, shoot, tmp_path
):
    true, _, readings, poses = views
    photos, names = [shoot(BOARDS.hand, it) for it in poses[:3]], workcell.arm.joint_names

    class Limp(Driver):
        clock, write = 0.0, None

        def read(self):
            share = np.interp(self.clock, [2, 3, 5, 6], [0, 1, 1, 2])
            return JointState(
                {name: np.interp(share, range(3), it) for name, it in zip(names, readings[:3].T, strict=True)}
            )

        def frame(self):
            return CameraFrame(photos[min(2, int(self.clock / 2.8))], "rgb", self.clock)

        def now(self):
            return self.clock

        def wait(self, until):
            self.clock = until

    guard = SafetyFilter(
        Joints(names, workcell.arm.limits + np.array([-1, 1]), workcell.arm.units, np.zeros(4, bool)), {}, Limits()
    )
    Poser(Session(Limp(), guard, False, None, 0), true.linkage, webcam, tmp_path).by_hand(9)
    assert np.array([it.readings for it in read_views(tmp_path, webcam, true.linkage)]) == pytest.approx(
        readings[:3], abs=0.01
    )
