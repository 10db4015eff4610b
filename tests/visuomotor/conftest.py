"""Plain folders of a red disc among grey bars, and photos of the same disc on another, fixed background."""

import cv2
import numpy as np
import pytest

from perception.formats.images import write_image

WIDTH = 64
HEIGHT = 48


def draw_disc(background, centre):
    mask = cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), tuple(centre.tolist()), 4, 255, -1)
    return np.where(mask[..., None], (220, 40, 40), background).astype(np.uint8), mask


def random_centre(rng):
    return rng.integers((6, 6), (WIDTH - 6, HEIGHT - 6))


@pytest.fixture(scope="session")
def make_folder(tmp_path_factory):
    def make(labels=False, masks=False, depth=False, count=120):
        rng = np.random.default_rng(0)
        folder = tmp_path_factory.mktemp("images")
        rows = ["file,x,y"]
        for index in range(count):
            name = f"{index:03d}.png"
            background = np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
            background[:, rng.integers(WIDTH)] = 120
            centre = random_centre(rng)
            rgb, mask = draw_disc(background, centre)
            write_image(folder / name, rgb)
            rows.append(f"{name},{centre[0]},{centre[1]}")
            if masks:
                write_image(folder / "masks" / name, mask)
            if depth:
                write_image(folder / "depth" / name, np.where(mask, 900, 1000).astype(np.uint16))
        if labels:
            (folder / "labels.csv").write_text("\n".join(rows))
        return folder

    return make


@pytest.fixture(scope="session")
def room():
    """The photos' background."""
    coarse = np.random.default_rng(1).integers(60, 200, (6, 8, 3), np.uint8)
    coarse[..., 0] //= 2
    return cv2.resize(coarse, (WIDTH, HEIGHT))


@pytest.fixture(scope="session")
def disc_photos(room, tmp_path_factory):
    """Their folder, and the disc's centre in each."""
    rng = np.random.default_rng(2)
    folder = tmp_path_factory.mktemp("photos")
    centres = np.array([random_centre(rng) for _ in range(12)])
    for index, centre in enumerate(centres):
        rgb, mask = draw_disc(room, centre)
        write_image(folder / f"{index:03d}.png", rgb)
        write_image(folder / "depth" / f"{index:03d}.png", np.where(mask, 900, 1000).astype(np.uint16))
    return folder, centres
