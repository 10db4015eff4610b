import json
import re
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from perception.formats.cameras import read_camera, write_camera
from perception.formats.images import list_images, read_image, write_image
from perception.formats.recordings import write_video
from perception.geometry.poses import rigid, rotation_from_vector
from perception.rig.board import Boards
from perception.rig.capture import sharpness

BOARD = Boards.of().table


def held(webcam, pixel, turn, distance=0.42):
    rotation = rotation_from_vector(np.array(turn, float))
    return rigid(rotation, webcam.rays(np.array(pixel, float)) * distance - rotation @ BOARD.middle)


def test_corners_are_found_where_they_are(webcam, shoot):
    pose = held(webcam, (400, 300), (0.4, -0.3, 0.5))
    corners = BOARD.find(shoot(BOARD, pose))
    assert len(corners.points) > 30
    assert corners.misses(webcam, pose).mean() < 0.15
    assert Boards.of().hand.find(shoot(BOARD, pose)) is None


def test_the_printout_has_the_stated_size_and_it_is_remembered(sim2real, mistake, tmp_path):
    sim2real("rig", "camera", "--rig", tmp_path, "--square-mm", 40)
    sim2real("rig", "camera", "--rig", tmp_path)
    content = (tmp_path / "boards.pdf").read_bytes()
    pixels, points = (re.findall(it, content) for it in (rb"/Width (\d+)", rb"/MediaBox \[ 0 0 ([\d.]+)"))
    assert len(points) == 2
    assert float(points[0]) / 72 * 25.4 / int(pixels[0]) * 420 == pytest.approx(40, rel=1e-3)
    assert "between 5 and 200" in mistake("rig", "camera", "--rig", tmp_path, "--square-mm", 0.028)


def test_the_focal_length_and_distortion_come_back(webcam, shoot, sim2real, rng, tmp_path):
    for number in range(18):
        pixel = np.array([150 + 170 * (number % 3), 110 + 130 * (number // 3 % 3)])
        turn = 0.55 * np.cos(2.4 * number), 0.55 * np.sin(2.4 * number), rng.uniform(-0.3, 0.3)
        write_image(tmp_path / f"views/{number}.jpg", shoot(BOARD, held(webcam, pixel, turn)))
    assert "No view is missing" in sim2real(
        "rig", "camera", tmp_path / "views", "--rig", tmp_path, "--json", tmp_path / "j"
    )
    found = read_camera(tmp_path / "camera.json")
    assert (found.fx, found.fy) == pytest.approx((webcam.fx, webcam.fy), rel=0.01)
    corners = np.array([[30.0, 30], [610, 450]])
    assert found.project(webcam.rays(corners)) == pytest.approx(corners, abs=3)
    assert 0.02 < json.loads((tmp_path / "j").read_text())["held_out_px"] < 0.3
    for path in list_images(tmp_path / "views"):
        if int(path.stem) % 3 == 2 or int(path.stem) % 9 > 5:
            path.unlink()
    printed = sim2real("rig", "camera", tmp_path / "views", "--rig", tmp_path)
    assert "bottom right" in printed
    assert read_camera(tmp_path / "camera.1.json") == found


def test_a_board_that_is_never_tilted_is_refused(webcam, shoot, mistake, tmp_path):
    frames = [shoot(BOARD, held(webcam, (220 + 40 * it, 240), (0, 0, it / 10), 0.5)) for it in range(6)]
    write_video(tmp_path / "flat.mp4", frames, 5)
    assert "turned away" in mistake("rig", "camera", tmp_path / "flat.mp4", "--rig", tmp_path)
    assert not (tmp_path / "camera.json").exists()


def test_capture_keeps_one_sharp_photo_of_each_scene(sim2real, mistake, rng, tmp_path):
    desk, frames = cv2.resize(rng.integers(60, 200, (15, 20, 3), np.uint8), (320, 240), None, 0, 0, 0), []
    for number in range(6):
        scene = cv2.rectangle(desk.copy(), (10 + 45 * number, 20), (50 + 45 * number, 60), (255, 255, 255), -1)
        shaken = cv2.blur(scene, (15, 1))
        frames += [shaken] * 10 if number == 3 else [shaken, scene, shaken, shaken, scene] * 2
    write_video(tmp_path / "desk.mp4", frames, 30)
    command = "rig", "capture", tmp_path / "desk.mp4", "--out", tmp_path / "photos", "--rig", tmp_path
    sim2real(*command, "--count", 3)
    first = (tmp_path / "photos/000000.jpg").read_bytes()
    printed = sim2real(*command, "--count", 9)
    photos = [read_image(path) for path in list_images(tmp_path / "photos")]
    assert sorted(round(((it[40, :, 0] > 240).argmax() - 10) / 45) for it in photos) == [0, 1, 2, 4, 5]
    assert min(map(sharpness, photos)) > 2 * sharpness(shaken)
    assert (tmp_path / "photos/000000.jpg").read_bytes() == first
    assert all(it in printed for it in ("4 more", "bottom left", "darker light"))
    assert "already has 5" in mistake(*command, "--count", 5)


@pytest.fixture
def live(monkeypatch):
    """Makes camera 0 show these frames, and then Ctrl-C is pressed."""

    def show(frames):
        def read():
            if not frames:
                raise KeyboardInterrupt
            return True, frames.pop(0)[..., ::-1]

        capture = SimpleNamespace(read=read, get=lambda _: 0, release=lambda: None)
        monkeypatch.setattr("perception.formats.recordings.open_capture", lambda *_: capture)

    return show


def test_a_live_calibration_says_what_to_do_next_and_ctrl_c_keeps_its_views(live, webcam, shoot, sim2real, tmp_path):
    turns = [(0.5 * np.cos(it), 0.5 * np.sin(it), 0) for it in range(6)]
    live([shoot(BOARD, held(webcam, (220 + 40 * at, 240), it)) for at, it in enumerate(turns) for _ in range(2)])
    assert "View 6. Next: the board at the image's top left" in sim2real("rig", "camera", 0, "--rig", tmp_path)
    assert len(list_images(tmp_path / "camera")) == 6
    assert read_camera(tmp_path / "camera.json").fx == pytest.approx(webcam.fx, rel=0.02)


def test_a_live_capture_waits_until_the_hand_has_gone(live, webcam, sim2real, rng, tmp_path):
    desks = [cv2.resize(rng.integers(200, size=(6, 8, 3), dtype=np.uint8), (320, 240), None, 0, 0, 0) for _ in range(5)]
    live([desks[number] for number in (0, 0, 1, 2, 3, 3, 3, 0, 0) for _ in range(5)])
    write_camera(tmp_path / "camera.json", webcam)
    sim2real("rig", "capture", 0, "--out", tmp_path / "photos", "--rig", tmp_path)
    photos = [read_image(it).astype(int) for it in list_images(tmp_path / "photos")]
    assert [np.abs(it - desks).mean(axis=(1, 2, 3)).argmin() for it in photos] == [0, 3]
    assert read_camera(tmp_path / "photos/camera.json") == webcam.scaled(0.5)
