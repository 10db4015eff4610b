"""Frames from wherever they are: a folder, a video, a ROS bag or a live camera."""

import hashlib
import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from perception.console import say, track
from perception.errors import require
from perception.formats.bags import count_bag, is_bag, read_bag, split_topic
from perception.formats.cameras import Size, open_capture
from perception.formats.files import write_bytes
from perception.formats.images import list_images, read_images, write_image

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".webm", ".wmv"}
_MAX_EXTRACTED = 400


def is_recording(source: Path) -> bool:
    return is_bag(source) or (source.suffix.lower() in VIDEO_SUFFIXES and source.is_file())


def is_live(source: Path) -> bool:
    """A source that is a number, and no file, is that camera."""
    live = str(source).isdecimal() and not source.exists()
    require(
        live or source.exists() or is_bag(source),
        f"{source} does not exist. Give an image, a folder, a video, a ROS bag or a camera's number.",
    )
    return live


def _length(source: Path) -> tuple[int, float]:
    """The frames that a recording says it has, and how many in a second."""
    if is_bag(source):
        return count_bag(source)
    capture = cv2.VideoCapture(str(source))
    length, hz = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    return max(length, 1), hz


def read_video(source: Path | int, size: Size | None = None) -> Iterator[np.ndarray]:
    """The frames of a recording, or of the live camera with that number."""
    if isinstance(source, Path) and is_bag(source):
        yield from read_bag(source)
        return
    capture = open_capture(source if isinstance(source, int) else str(source), size)
    stated = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    try:
        for count in itertools.count():
            delivered, frame = capture.read()
            if not delivered:
                name = f"Camera {source}" if isinstance(source, int) else str(source)
                require(count, f"{name} gives no frames. Check that another program can show it.")
                if count < 0.9 * stated:
                    say(f"{name} ends after {count} of its {stated:.0f} frames. It may be damaged.")
                return
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    finally:
        capture.release()


def read_frames(
    source: Path, title: str, most_hz: float = math.inf, size: Size | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Named images. A live camera is asked for `size`."""
    if is_live(source):
        yield from ((f"Camera {source}", rgb) for rgb in read_video(int(str(source)), size))
    elif is_recording(source):
        length, hz = _length(source)
        for number, rgb in enumerate(track(read_video(source), title, length)):
            if number % max(1, int(hz / most_hz)) == 0:
                yield f"Frame {number} of {source}", rgb
    else:
        paths = list_images(source) if source.is_dir() else [source]
        yield from ((str(path), rgb) for path, rgb in track(read_images(paths), title, len(paths)))


def photo_folder(source: Path) -> Path:
    """A folder as it is. Of a recording, frames from all along it are written once, to the user's cache."""
    if not is_recording(source):
        return source
    path, topic = split_topic(source)
    states = [
        (it.stat().st_size, it.stat().st_mtime_ns) for it in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    key = hashlib.sha256(repr((path.resolve(), topic, states)).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sim2real/frames", key)
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        length = _length(source)[0]
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for number, rgb in enumerate(track(read_video(source), f"Taking frames from {path.name}", length)):
                if number % -(-length // _MAX_EXTRACTED) == 0:
                    write_image(Path(scratch, f"frames/{number:06d}.png"), rgb)
            require(Path(scratch, "frames").is_dir(), f"{source} has no frames. Give another recording.")
            with suppress(*[OSError] * folder.is_dir()):  # Another job got there first.
                Path(scratch, "frames").rename(folder)
        say(f"Frames of {source} are kept in {folder}.")
    return folder


def write_video(path: Path, frames: Sequence[np.ndarray], hz: float) -> None:
    """MP4, from RGB frames of one size."""
    with tempfile.TemporaryDirectory() as scratch:  # OpenCV takes the format from the name.
        name, size = Path(scratch, "video.mp4"), frames[0].shape[1::-1]
        writer = cv2.VideoWriter(str(name), cv2.VideoWriter.fourcc(*"mp4v"), hz, size)
        require(writer.isOpened(), f"This build of OpenCV cannot write {path}. Install opencv-python-headless.")
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        # OpenCV ignores a write that fails.
        require(_length(name)[1] > 0, f"{path} could not be written. Free some space in {Path(scratch).parent}.")
        write_bytes(path, name.read_bytes())
