import numpy as np
import pytest

from perception.formats.bop import Frame
from perception.geometry.camera import Camera
from perception.render.boards import draw_board
from perception.render.held_out_camera import photograph


@pytest.fixture(scope="session")
def webcam():
    return Camera(640, 480, 612.0, 615.0, 327.0, 233.0, (-0.22, 0.09, 0.0015, -0.001, 0.0))


@pytest.fixture
def shoot(webcam, rng):
    """A soft, noisy JPEG of a board on grey."""

    def photo(board, camera_from_board):
        empty = Frame(np.full((480, 640, 3), 120, np.uint8), np.zeros((480, 640)), webcam, [])
        return photograph(draw_board(empty, board, camera_from_board), rng)

    return photo
