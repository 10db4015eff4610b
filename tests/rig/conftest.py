from types import SimpleNamespace

import numpy as np
import pytest

from perception.formats.bop import Frame
from perception.geometry.camera import Camera
from perception.render.boards import draw_board
from perception.render.held_out_camera import photograph


@pytest.fixture(scope="session")
def webcam():
    """A camera with barrel distortion, whose principal point is off centre."""
    return Camera(640, 480, 612.0, 615.0, 327.0, 233.0, (-0.22, 0.09, 0.0015, -0.001, 0.0))


@pytest.fixture
def photograph_board(webcam, rng):
    """Returns the webcam's blurred, noisy JPEG of a board against a grey background."""

    def take_photo(board, camera_from_board):
        grey = np.full((webcam.height, webcam.width, 3), 120, np.uint8)
        background = Frame(grey, np.zeros(grey.shape[:2]), webcam, [])
        return photograph(draw_board(background, board, camera_from_board), rng)

    return take_photo


@pytest.fixture
def live_camera(monkeypatch):
    """Makes camera 0 give a list of RGB frames, after which Ctrl-C is pressed."""

    def show(frames):
        def read():
            if not frames:
                raise KeyboardInterrupt
            return True, frames.pop(0)[..., ::-1]

        capture = SimpleNamespace(read=read, get=lambda _: 0, release=lambda: None)
        monkeypatch.setattr("perception.formats.recordings.open_capture", lambda *_: capture)

    return show
