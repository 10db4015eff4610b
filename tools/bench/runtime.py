"""The runtime's frame rates, tracking and searching, against `locate` on the same frames; and its memory."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from perception.console import track
from perception.formats.images import list_images, read_image
from perception.runtime import CameraFrame, Tracker, load_pose_estimator, read_camera

_REPEATS, _HIDDEN, _CYCLE = 30, 10, 500


def rate(work: Callable[[], object], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        work()
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of photos that show the part")
    parser.add_argument("camera", type=Path)
    parser.add_argument("--count", type=int, default=10, help="photos to time")
    parser.add_argument("--frames", type=int, default=0, help="then watch the memory over this many")
    options = parser.parse_args()
    estimator, camera, paths = (
        load_pose_estimator(options.encoder),
        read_camera(options.camera),
        list_images(options.photos),
    )
    tracker, clock, rows, pairs = Tracker(estimator, camera), itertools.count(), [], []

    def show(rgb: np.ndarray) -> bool:
        return tracker.update(CameraFrame(rgb, "rgb", next(clock) / 30)).state == "tracking"

    for rgb in map(read_image, paths[:: max(1, len(paths) // options.count)]):
        if (found := estimator.estimate_pose(rgb, camera)) is None:
            continue
        hidden, (ys, xs) = rgb.copy(), np.nonzero(found.mask)
        hidden[max(ys.min() - 15, 0) : ys.max() + 15, max(xs.min() - 15, 0) : xs.max() + 15] = 110
        tracker.reset()
        pairs.append((rgb, hidden))
        phases = ((hidden, _HIDDEN), (rgb, 4), (rgb, _REPEATS), (hidden, _HIDDEN))
        searching, _, tracking, carried = (rate(lambda it=it: show(it), count) for it, count in phases)  # type: ignore[misc]
        back = next((number for number in range(1, 10) if show(rgb)), np.inf)
        rows.append([rate(lambda it=rgb: estimator.estimate_pose(it, camera), 2), tracking, searching, carried, back])  # type: ignore[misc]
    if not rows:
        parser.error(f"{options.encoder} finds the part in none of the photos tried, so there is nothing to track")
    whole, *rates = np.median(rows, axis=0)[:4]
    print(f"{camera.width}x{camera.height}, medians over {len(rows)} photos. locate: {whole:.1f} Hz")
    for name, hz in zip(("tracking", "searching", "hidden"), rates, strict=True):
        print(f"{name}: {hz:.1f} Hz, {hz / whole:.1f} times that")
    print(f"Frames until it is tracked again, after {_HIDDEN} hidden ones: {sorted(row[-1] for row in rows)}")
    for number in track(range(1, options.frames + 1), "Tracking", options.frames):
        show(pairs[number // _CYCLE % len(pairs)][number % _CYCLE < _HIDDEN])
        if number % max(1, options.frames // 10) == 0:
            print(f"{number} frames: {psutil.Process().memory_info().rss / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
