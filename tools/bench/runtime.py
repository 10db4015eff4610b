"""The tracker's frame rates in each state, against `estimate_pose` on the same frames; and its memory."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from perception.console import track
from perception.formats.images import list_images, read_image
from perception.runtime import Camera, CameraFrame, PoseEstimator, Tracker, load_pose_estimator, read_camera

_CAMERA_HZ = 30
_TRACKED_FRAMES = 30
_HIDDEN_FRAMES = 10
_FRAMES_PER_PHOTO = 500
_COVER_MARGIN = 15  # Pixels.


class Rates(NamedTuple):
    """Frames a second."""

    estimate_pose: float
    tracking: float
    searching: float
    hidden: float


class FrameFeeder:
    """Gives a tracker frames as a camera would."""

    def __init__(self, estimator: PoseEstimator, camera: Camera) -> None:
        self.tracker = Tracker(estimator, camera)
        self._frame_numbers = itertools.count()

    def show(self, rgb: np.ndarray) -> bool:
        """Returns whether the part is tracked."""
        frame = CameraFrame(rgb, "rgb", next(self._frame_numbers) / _CAMERA_HZ)
        return self.tracker.update(frame).state == "tracking"


def rate(work: Callable[[np.ndarray], object], rgb: np.ndarray, count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        work(rgb)
    return count / (time.perf_counter() - started)


def painted_over(rgb: np.ndarray, mask: np.ndarray) -> np.ndarray:
    ys, xs = np.nonzero(mask)
    rows = slice(max(ys.min() - _COVER_MARGIN, 0), ys.max() + _COVER_MARGIN)
    columns = slice(max(xs.min() - _COVER_MARGIN, 0), xs.max() + _COVER_MARGIN)
    covered = rgb.copy()
    covered[rows, columns] = 110
    return covered


def watch_memory(feeder: FrameFeeder, photos: list[tuple[np.ndarray, np.ndarray]], frames: int) -> None:
    """Each of `photos` is a frame with the part, and that frame with the part painted over."""
    for number in track(range(1, frames + 1), "Tracking", frames):
        visible, covered = photos[number // _FRAMES_PER_PHOTO % len(photos)]
        feeder.show(covered if number % _FRAMES_PER_PHOTO < _HIDDEN_FRAMES else visible)
        if number % max(1, frames // 10) == 0:
            print(f"{number} frames: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of photos that show the part")
    parser.add_argument("camera", type=Path)
    parser.add_argument("--count", type=int, default=10, help="photos to time")
    parser.add_argument("--frames", type=int, default=0, help="then watch the memory over this many")
    options = parser.parse_args()
    estimator = load_pose_estimator(options.encoder)
    camera = read_camera(options.camera)
    paths = list_images(options.photos)
    feeder = FrameFeeder(estimator, camera)

    photos = []
    rates = []
    frames_to_recover = []
    for rgb in map(read_image, paths[:: max(1, len(paths) // options.count)]):
        estimate = estimator.estimate_pose(rgb, camera)
        if estimate is None:
            continue
        covered = painted_over(rgb, estimate.mask)
        photos.append((rgb, covered))
        feeder.tracker.reset()
        searching = rate(feeder.show, covered, _HIDDEN_FRAMES)
        rate(feeder.show, rgb, 4)  # The tracker detects the part.
        tracking = rate(feeder.show, rgb, _TRACKED_FRAMES)
        hidden = rate(feeder.show, covered, _HIDDEN_FRAMES)
        frames_to_recover.append(next((number for number in range(1, 10) if feeder.show(rgb)), np.inf))
        single_frame = rate(lambda frame: estimator.estimate_pose(frame, camera), rgb, 2)
        rates.append(Rates(single_frame, tracking, searching, hidden))
    if not rates:
        parser.error(f"{options.encoder} detects the part in none of the photos tried, so there is nothing to track")

    medians = Rates(*np.median(rates, axis=0))
    print(f"{camera.width}x{camera.height}, medians over {len(rates)} photos.")
    for name, hz in medians._asdict().items():
        print(f"{name}: {hz:.1f} Hz, {hz / medians.estimate_pose:.1f} times estimate_pose")
    print(f"Frames until it is tracked again, after {_HIDDEN_FRAMES} hidden ones: {sorted(frames_to_recover)}")
    watch_memory(feeder, photos, options.frames)


if __name__ == "__main__":
    main()
