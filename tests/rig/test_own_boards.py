"""Other people's boards, views that cannot be used, and hand-eye calibration from the flange's poses."""

import json
import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from perception.errors import UserError
from perception.formats.calibrations import read_calibration
from perception.formats.cameras import read_camera, write_camera
from perception.formats.flange_poses import read_flange_poses
from perception.formats.images import write_image
from perception.geometry.poses import invert, rigid, rotation_from_vector, transform
from perception.rig.board import Board, Boards, Chessboard, Corners
from perception.rig.board_description import board_from_values, why_not_found
from perception.rig.handeye import BoardView, HandEyeSetup
from perception.rig.handeye_quality import fit_hand_eye

OURS = Boards.with_square().table
THEIRS = {"columns": 7, "rows": 6, "square_mm": 30, "marker_mm": 22, "dictionary": "DICT_5X5_100"}


def random_poses(board, count, seed=0):
    """`camera_from_board` for views that are tilted every way, all over the image."""
    rng = np.random.default_rng(seed)
    poses = []
    for _ in range(count):
        rotation = rotation_from_vector(rng.uniform(-0.55, 0.55, 3))
        poses.append(rigid(rotation, rng.uniform((-0.07, -0.04, 0.45), (0.07, 0.04, 0.5)) - rotation @ board.centre))
    return poses


@pytest.mark.parametrize("turn", [0, 1.5, 3.0])
@pytest.mark.parametrize(
    ("printed", "values"),
    [
        (Board(7, 6, 0.03, 0, cv2.aruco.DICT_5X5_100, 22 / 30), THEIRS),
        (Board(7, 6, 0.03, 0, cv2.aruco.DICT_5X5_100, 22 / 30, legacy=True), THEIRS),
        (Chessboard(7, 6, 0.03), {"columns": 7, "rows": 6, "square_mm": 30}),
        (Chessboard(6, 7, 0.03), {"columns": 6, "rows": 7, "square_mm": 30}),
    ],
)
def test_a_described_board_is_found_whichever_way_up(printed, values, turn, webcam, photograph_board):
    rotation = rotation_from_vector(np.array([0.3, 0.2, 0])) @ rotation_from_vector(np.array([0, 0, turn]))
    camera_from_board = rigid(rotation, np.array([0, 0, 0.5]) - rotation @ printed.centre)
    corners = board_from_values(values, "board.json").detect(photograph_board(printed, camera_from_board))
    assert len(corners.points) > 24
    assert corners.reprojection_errors(webcam, camera_from_board).mean() < 0.3


def test_the_reason_for_a_missing_board_is_named(photograph_board):
    def reason(printed, expected, mirrored=False):
        photo = photograph_board(printed, random_poses(printed, 1)[0])
        photo = np.ascontiguousarray(photo[:, ::-1]) if mirrored else photo
        assert expected.detect(photo) is None
        return why_not_found(expected, [photo])

    assert "not our board" in reason(replace(OURS, columns=8), OURS)
    assert "mirrored" in reason(OURS, OURS, mirrored=True)
    assert "not its inner corners" in reason(Chessboard(8, 7, 0.03), Chessboard(7, 6, 0.03))


@pytest.mark.e2e
def test_a_stretched_print_and_turned_photos_give_the_true_camera(webcam, photograph_board, sim2real, tmp_path):
    # Drawing inverts the pose by transposing it, so this makes the board 1.05 times as high.
    stretch = np.diag([1, 1 / 1.05, 1, 1])
    for index, pose in enumerate(random_poses(OURS, 16)):
        photo = photograph_board(OURS, pose @ stretch)
        exif = Image.Exif()
        exif[0x0112] = (1, 3, 6, 8)[index % 4]
        Image.fromarray(photo).save(tmp_path / f"{index}.jpg", exif=exif, quality=95)
    printed = sim2real("rig", "camera", tmp_path, "--rig", tmp_path / "rig")
    assert float(re.search(r"not square: they are (\S+) times", printed)[1]) == pytest.approx(1.05, abs=0.003)
    assert read_camera(tmp_path / "rig/camera.json").matrix == pytest.approx(webcam.matrix, abs=4)


def test_readings_of_the_wrong_scale_are_refused(workcell, webcam, rng):
    arm = workcell.arm
    board = Boards.with_square().hand
    setup = HandEyeSetup(arm.chain, False, arm.joint_names, arm.units, board)
    points = np.array([[x, y, 0] for x in range(1, 5) for y in range(1, 4)]) * board.square
    camera_from_base = rigid(translation=np.array([0, 0, 0.8])) @ invert(arm.chain.pose(workcell.home[None])[0])
    views = []
    for joints in workcell.home + rng.uniform(-0.3, 0.3, (12, 4)):
        pixels = webcam.project(transform(camera_from_base @ arm.chain.pose(joints[None])[0], points))
        views.append(BoardView(joints, Corners(points, pixels + rng.normal(0, 0.1, pixels.shape)), webcam))
    assert fit_hand_eye(views, setup)[1]["held_out_m"] < 0.003
    with pytest.raises(UserError, match="scale is wrong"):
        fit_hand_eye([view._replace(readings=view.readings * 0.9) for view in views], setup)


def table(rows, delimiter=","):
    return "\n".join(delimiter.join(map(str, row)) for row in rows)


WRITERS = {
    "kuka.csv": lambda t, r: "X,Y,Z,A,B,C\n" + table(np.hstack([1000 * t, r.as_euler("ZYX", degrees=True)])),
    "fanuc.csv": lambda t, r: table(np.hstack([1000 * t, r.as_euler("xyz", degrees=True)]), ";").replace(".", ","),
    "ur.txt": lambda t, r: "\n".join(f"p{row}" for row in np.hstack([t, r.as_rotvec()]).tolist()),
    "abb.csv": lambda t, r: table(
        [[f"image_{index}.png", *row] for index, row in enumerate(np.hstack([t, r.as_quat(scalar_first=True)]))][::-1]
    ),
    "numbered.txt": lambda t, r: table(np.column_stack([range(len(t)), t, r.as_rotvec()]), " "),
    "matrices.json": lambda t, r: json.dumps([rigid(*pose).tolist() for pose in zip(r.as_matrix(), t, strict=True)]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_controllers_table_has_the_true_poses_among_its_readings(name, rng, tmp_path):
    positions = rng.uniform(-1, 1, (11, 3))
    rotations = Rotation.random(11, rng=rng)
    text = WRITERS[name](positions, rotations)
    (tmp_path / name).write_text(text)
    poses = read_flange_poses(tmp_path / name)
    images = sorted(tmp_path / f"image_{index}.png" for index in range(11))
    numbers = [int(image.stem[6:]) for image in images]
    truth = np.array([rigid(*pose) for pose in zip(rotations.as_matrix(), positions, strict=True)])[numbers]
    assert any(np.allclose(candidate[poses.rows_of(images, name)], truth) for candidate in poses.candidates.values())

    for start in rng.integers(len(text), size=40):
        (tmp_path / name).write_text(text[:start] + rng.choice(["", "x", "1e999", "\n"]) + text[start + 9 :])
        try:
            damaged = read_flange_poses(tmp_path / name)
        except UserError:
            continue
        assert all(np.isfinite(candidate).all() for candidate in damaged.candidates.values())


@pytest.mark.e2e
def test_flange_poses_give_the_camera_on_either_side(webcam, photograph_board, sim2real, mistake, tmp_path):
    board = board_from_values(THEIRS, "board.json")
    mount_from_camera = rigid(rotation_from_vector(np.array([0.3, 2.0, -0.4])), np.array([0.1, 0.9, 0.4]))
    holder_from_board = rigid(rotation_from_vector(np.array([0.2, 0.1, 1.0])), np.array([0.02, -0.05, 0.1]))
    poses = random_poses(board, 10)
    for index, pose in enumerate(poses):
        write_image(tmp_path / f"{index}.png", photograph_board(board, pose))
    (tmp_path / "board.json").write_text(json.dumps(THEIRS))
    write_camera(tmp_path / "rig/camera.json", webcam)
    command = ["rig", "handeye", "--rig", tmp_path / "rig", "--flange-poses", tmp_path / "poses.csv"]
    command += ["--board", tmp_path / "board.json"]

    mount_from_holder = mount_from_camera @ np.array(poses) @ invert(holder_from_board)
    for flanges, flags in ((mount_from_holder, []), (np.linalg.inv(mount_from_holder), ["--camera-link=tool0"])):
        text = WRITERS["kuka.csv"](flanges[:, :3, 3], Rotation.from_matrix(flanges[:, :3, :3]))
        (tmp_path / "poses.csv").write_text(text)
        assert "KUKA" in sim2real(*command, *flags)
        calibration = read_calibration(tmp_path / "rig/calibration.json")
        assert calibration.mount_from_camera == pytest.approx(mount_from_camera, abs=0.005)
    assert "Name that link" in mistake(*command)


@pytest.mark.real
@pytest.mark.e2e
def test_real_photos_of_an_industrial_arm(shared, sim2real, tmp_path):
    folder = shared / "real/handeye"
    files = ["--flange-poses", folder / "flange_in_base_mm.json", "--board", folder / "board.json"]
    sim2real("rig", "handeye", *files, "--camera", folder / "camera.json", "--rig", tmp_path)
    position = read_calibration(tmp_path / "calibration.json").mount_from_camera[:3, 3]
    assert np.linalg.norm(position - (-0.020, 1.269, 0.286)) < 0.015


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,(4),5,6", r"line 1: \(4\) is not"),
        ("1,2,3,4,5,6\n1,2,,4,5,6", "line 2 has 5"),
        ("c,b,a,z,y,x\n1,2,3,4,5,6", "x, y and z first"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(text, message, tmp_path):
    (tmp_path / "poses.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_flange_poses(tmp_path / "poses.csv")
