"""The boards, and `rig camera`."""

import json
import re

import numpy as np
import pytest

from perception.formats.cameras import read_camera
from perception.formats.images import list_images, write_image
from perception.formats.recordings import write_video
from perception.geometry.poses import rigid, rotation_from_vector
from perception.rig.board import Boards

BOARDS = Boards.with_square()
BOARD = BOARDS.table


def board_pose(camera, pixel, rotation_vector, distance=0.42):
    """Returns the `camera_from_board` that puts the table board's centre at a pixel."""
    rotation = rotation_from_vector(np.array(rotation_vector, float))
    centre = camera.rays(np.array(pixel, float)) * distance
    return rigid(rotation, centre - rotation @ BOARD.centre)


def test_corners_are_detected_to_a_fraction_of_a_pixel(webcam, photograph_board):
    camera_from_board = board_pose(webcam, (400, 300), (0.4, -0.3, 0.5))
    photo = photograph_board(BOARD, camera_from_board)
    corners = BOARD.detect(photo)
    assert len(corners.points) > 30
    assert corners.reprojection_errors(webcam, camera_from_board).mean() < 0.15
    assert BOARDS.hand.detect(photo) is None


def test_the_printout_has_the_stated_size_which_is_remembered(sim2real, mistake, tmp_path):
    sim2real("rig", "camera", "--rig", tmp_path, "--square-mm", 40)
    sim2real("rig", "camera", "--rig", tmp_path)
    pdf = (tmp_path / "boards.pdf").read_bytes()
    widths_in_pixels = re.findall(rb"/Width (\d+)", pdf)
    widths_in_points = re.findall(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)
    assert len(widths_in_points) == 2
    mm_per_pixel = float(widths_in_points[0]) / 72 * 25.4 / int(widths_in_pixels[0])
    pixels_per_square = 420
    assert mm_per_pixel * pixels_per_square == pytest.approx(40, rel=1e-3)
    assert "between 5 and 200" in mistake("rig", "camera", "--rig", tmp_path, "--square-mm", 0.028)


def test_the_focal_length_and_distortion_are_recovered(webcam, photograph_board, sim2real, rng, tmp_path):
    views = tmp_path / "views"
    views_at_right_or_bottom = []
    for number in range(18):
        row, column = divmod(number % 9, 3)
        pixel = (150 + 170 * column, 110 + 130 * row)
        rotation_vector = (0.55 * np.cos(2.4 * number), 0.55 * np.sin(2.4 * number), rng.uniform(-0.3, 0.3))
        path = views / f"{number}.jpg"
        write_image(path, photograph_board(BOARD, board_pose(webcam, pixel, rotation_vector)))
        if 2 in (row, column):
            views_at_right_or_bottom.append(path)

    printed = sim2real("rig", "camera", views, "--rig", tmp_path, "--json", tmp_path / "result.json")
    assert "No view is missing" in printed
    fitted = read_camera(tmp_path / "camera.json")
    assert fitted.fx == pytest.approx(webcam.fx, rel=0.01)
    assert fitted.fy == pytest.approx(webcam.fy, rel=0.01)
    near_image_corners = np.array([[30.0, 30], [610, 450]])
    assert fitted.project(webcam.rays(near_image_corners)) == pytest.approx(near_image_corners, abs=3)
    assert 0.02 < json.loads((tmp_path / "result.json").read_text())["held_out_px"] < 0.3

    # With fewer views it says which are missing, and keeps the first result under a number.
    for path in views_at_right_or_bottom:
        path.unlink()
    assert "bottom right" in sim2real("rig", "camera", views, "--rig", tmp_path)
    assert read_camera(tmp_path / "camera.1.json") == fitted


def test_a_board_that_is_never_tilted_is_refused(webcam, photograph_board, mistake, tmp_path):
    poses = [board_pose(webcam, (220 + 40 * number, 240), (0, 0, number / 10), distance=0.5) for number in range(6)]
    write_video(tmp_path / "flat.mp4", [photograph_board(BOARD, pose) for pose in poses], 5)
    assert "turned away" in mistake("rig", "camera", tmp_path / "flat.mp4", "--rig", tmp_path)
    assert not (tmp_path / "camera.json").exists()


def test_a_live_calibration_says_what_to_do_next_and_ctrl_c_keeps_its_views(
    live_camera, webcam, photograph_board, sim2real, tmp_path
):
    frames = []
    for number in range(6):
        pose = board_pose(webcam, (220 + 40 * number, 240), (0.5 * np.cos(number), 0.5 * np.sin(number), 0))
        frames += [photograph_board(BOARD, pose), photograph_board(BOARD, pose)]  # The second adds no view.
    live_camera(frames)
    assert "View 6. Next: the board at the image's top left" in sim2real("rig", "camera", 0, "--rig", tmp_path)
    assert len(list_images(tmp_path / "camera")) == 6
    assert read_camera(tmp_path / "camera.json").fx == pytest.approx(webcam.fx, rel=0.02)
