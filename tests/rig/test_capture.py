"""`rig capture`."""

import cv2
import numpy as np

from perception.formats.cameras import read_camera, write_camera
from perception.formats.images import list_images, read_image
from perception.formats.recordings import write_video
from perception.rig.capture import sharpness

FRAME_SIZE = (320, 240)
BURST_LENGTH = 5


def mosaic(colours):
    """Enlarges a few colours (rows, columns, 3) to a frame with sharp edges."""
    return cv2.resize(colours, FRAME_SIZE, interpolation=cv2.INTER_NEAREST)


def with_white_square(background, slot):
    return cv2.rectangle(background.copy(), (10 + 45 * slot, 20), (50 + 45 * slot, 60), (255, 255, 255), cv2.FILLED)


def slot_of_white_square(photo):
    left_edge = (photo[40, :, 0] > 240).argmax()
    return round((left_edge - 10) / 45)


def test_a_video_gives_one_sharp_photo_of_each_scene(sim2real, mistake, rng, tmp_path):
    desk = mosaic(rng.integers(60, 200, (15, 20, 3), np.uint8))
    frames = []
    for slot in range(6):
        sharp = with_white_square(desk, slot)
        shaken = cv2.blur(sharp, (15, 1))
        burst = [shaken] * BURST_LENGTH if slot == 3 else [shaken, sharp, shaken, shaken, sharp]
        frames += burst * 2
    write_video(tmp_path / "desk.mp4", frames, 30)
    out = tmp_path / "photos"
    command = ["rig", "capture", tmp_path / "desk.mp4", "--out", out, "--rig", tmp_path]

    sim2real(*command, "--count", 3)
    first_photo = (out / "000000.jpg").read_bytes()
    printed = sim2real(*command, "--count", 9)

    photos = [read_image(path) for path in list_images(out)]
    assert sorted(slot_of_white_square(photo) for photo in photos) == [0, 1, 2, 4, 5]
    assert min(sharpness(photo) for photo in photos) > 2 * sharpness(shaken)
    assert (out / "000000.jpg").read_bytes() == first_photo
    assert "4 more" in printed
    assert "bottom left" in printed
    assert "darker light" in printed
    assert "already has 5" in mistake(*command, "--count", 5)


def test_a_live_capture_saves_only_new_scenes_at_rest(live_camera, webcam, sim2real, rng, tmp_path):
    scenes = [mosaic(rng.integers(200, size=(6, 8, 3), dtype=np.uint8)) for _ in range(4)]
    frames = []
    for scene_index in (0, 0, 1, 2, 3, 3, 3, 0, 0):  # Scenes 1 and 2 pass quickly, as when a hand is in view.
        frames += [scenes[scene_index]] * BURST_LENGTH
    live_camera(frames)
    write_camera(tmp_path / "camera.json", webcam)

    sim2real("rig", "capture", 0, "--out", tmp_path / "photos", "--rig", tmp_path)

    saved_scenes = []
    for path in list_images(tmp_path / "photos"):
        differences = np.abs(read_image(path).astype(int) - scenes).mean(axis=(1, 2, 3))
        saved_scenes.append(differences.argmin())
    assert saved_scenes == [0, 3]
    assert read_camera(tmp_path / "photos/camera.json") == webcam.scaled(0.5)
