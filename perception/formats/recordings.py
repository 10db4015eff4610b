"""Reads frames from any source: an image, a folder, a video, a ROS bag, a LeRobot dataset or a live camera.

It also writes videos.
"""

import hashlib
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from perception.console import say, track
from perception.errors import require
from perception.formats.bags import RecordingLength, TimedImage, bag_length, is_bag, read_bag, split_topic
from perception.formats.cameras import open_capture
from perception.formats.files import write_bytes
from perception.formats.images import IMAGE_SUFFIXES, read_images, write_image
from perception.formats.intrinsics import Size
from perception.formats.lerobot.dataset import is_lerobot_dataset
from perception.formats.lerobot.frames import count_frames, read_all_frames
from perception.formats.photos import list_photos

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".webm", ".wmv"}

_MAX_EXTRACTED_FRAMES = 400
_MIN_DELIVERED_FRACTION = 0.9  # Of the frames that a video's header states, which is often only an estimate.


def is_recording(source: Path) -> bool:
    """Whether a source is a video, a folder of nothing but videos, a ROS bag or a LeRobot dataset."""
    return is_bag(source) or is_lerobot_dataset(source) or bool(_videos(source))


def _videos(source: Path) -> list[Path]:
    """A folder that has images is taken for those."""
    if not source.is_dir():
        return [source] if source.suffix.lower() in VIDEO_SUFFIXES and source.is_file() else []
    videos = []
    for path in source.rglob("[!.]*"):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return []
        if path.suffix.lower() in VIDEO_SUFFIXES:
            videos.append(path)
    return sorted(videos)


def is_live(source: Path) -> bool:
    """Whether a source is a live camera: a number that names no file. Any other source must exist."""
    is_camera_number = str(source).isdecimal() and not source.exists()
    require(
        is_camera_number or source.exists() or is_recording(source),
        f"{source} does not exist. Give an image, a folder, a video, a ROS bag or a camera's number.",
    )
    return is_camera_number


def read_video(source: Path | int, size: Size | None = None) -> Iterator[np.ndarray]:
    """Yields the (H, W, 3) uint8 RGB frames of a recording, or of the live camera with that number.

    A live camera is asked for `size`.
    """
    for image in read_timed_video(source, size):
        yield image.rgb


def read_timed_video(source: Path | int, size: Size | None = None) -> Iterator[TimedImage]:
    """As `read_video`, with a bag's stamps, the time since a video's start, or the system's time at arrival."""
    if isinstance(source, int):
        for image in _read_capture(open_capture(source, size), f"Camera {source}"):
            yield TimedImage(image.rgb, time.time_ns())
    elif is_bag(source):
        yield from read_bag(source)
    elif is_lerobot_dataset(source):
        hz = _stated_length(source).hz
        for number, rgb in read_all_frames(source):
            yield TimedImage(rgb, round(number / hz * 1e9))
    else:
        for video in _videos(source) or [source]:
            yield from _read_capture(open_capture(str(video), size), str(video))


def _read_capture(capture: cv2.VideoCapture, name: str) -> Iterator[TimedImage]:
    stated_frames = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    delivered_frames = 0
    try:
        while True:
            has_frame, bgr = capture.read()
            if not has_frame:
                break
            milliseconds = max(capture.get(cv2.CAP_PROP_POS_MSEC), 0)
            yield TimedImage(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), round(milliseconds * 1e6))
            delivered_frames += 1
    finally:
        capture.release()
    require(delivered_frames, f"{name} gives no frames. Check that another program can show it.")
    if delivered_frames < _MIN_DELIVERED_FRACTION * stated_frames:
        say(f"{name} ends after {delivered_frames} of its {stated_frames:.0f} frames. It may be damaged.")


def read_frames(
    source: Path, title: str, max_hz: float = math.inf, size: Size | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each (H, W, 3) uint8 RGB image of any source, after a name for it that messages can use.

    Args:
        source: An image, a folder, a video, a ROS bag or a camera's number.
        title: The label of the progress bar.
        max_hz: Frames of a recording are skipped, to bring it down to about this rate.
        size: What a live camera is asked for.
    """
    if is_live(source):
        for rgb in read_video(int(str(source)), size):
            yield f"Camera {source}", rgb
    elif is_recording(source):
        length = _stated_length(source)
        for number, rgb in enumerate(track(read_video(source), title, length.frames)):
            stride = max(1, int(length.hz / max_hz))
            if number % stride == 0:
                yield f"Frame {number} of {source}", rgb
    else:
        paths = list_photos(source) if source.is_dir() else [source]
        for path, rgb in track(read_images(paths), title, len(paths)):
            yield str(path), rgb


def photo_folder(source: Path) -> Path:
    """Returns a folder with a source's photos.

    A folder is returned as it is. Evenly spaced frames of a recording are written to the user's cache, once.
    """
    if not is_recording(source):
        return source
    folder = _cache_folder(source)
    if not folder.is_dir():
        _extract_frames(source, folder)
        say(f"Frames of {source} are kept in {folder}.")
    return folder


def _cache_folder(recording: Path) -> Path:
    """Its name changes whenever the recording does."""
    path, topic = split_topic(recording)
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    sizes_and_times = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    identity = repr((path.resolve(), topic, sizes_and_times))
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "sim2real/frames", name)


def _extract_frames(recording: Path, folder: Path) -> None:
    """The folder appears only when it is complete."""
    path, _ = split_topic(recording)
    folder.parent.mkdir(parents=True, exist_ok=True)
    frame_count = _stated_length(recording).frames
    stride = math.ceil(frame_count / _MAX_EXTRACTED_FRAMES)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "frames")
        frames = _every_nth_frame(recording, stride)
        for number, rgb in track(frames, f"Taking frames from {path.name}", math.ceil(frame_count / stride)):
            write_image(partial / f"{number:06d}.png", rgb)
        require(partial.is_dir(), f"{recording} has no frames. Give another recording.")
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # If it is there, another job has extracted the same frames.
                raise


def _every_nth_frame(recording: Path, stride: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each after its number."""
    if is_lerobot_dataset(recording):
        return read_all_frames(recording, stride)
    return islice(enumerate(read_video(recording)), 0, None, stride)


def _stated_length(recording: Path) -> RecordingLength:
    """The length that a recording's header or index gives."""
    if is_bag(recording):
        return bag_length(recording)
    if is_lerobot_dataset(recording):
        return RecordingLength(*count_frames(recording))
    if recording.is_dir():
        lengths = [_stated_length(video) for video in _videos(recording)]
        return RecordingLength(sum(length.frames for length in lengths), lengths[0].hz)
    capture = cv2.VideoCapture(str(recording))
    frames = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    hz = capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    return RecordingLength(max(frames, 1), hz)


def write_video(path: Path, frames: Sequence[np.ndarray], hz: float) -> None:
    """Writes (H, W, 3) uint8 RGB frames of one size as an MP4 file."""
    height, width = frames[0].shape[:2]
    with tempfile.TemporaryDirectory() as scratch:
        scratch_video = Path(scratch, "video.mp4")  # OpenCV takes the format from the name.
        writer = cv2.VideoWriter(str(scratch_video), cv2.VideoWriter.fourcc(*"mp4v"), hz, (width, height))
        require(writer.isOpened(), f"This build of OpenCV cannot write {path}. Install opencv-python-headless.")
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        # OpenCV ignores a write that fails, so check that the result can be opened.
        require(
            _stated_length(scratch_video).hz > 0,
            f"{path} could not be written. Free some space in {Path(scratch).parent}.",
        )
        write_bytes(path, scratch_video.read_bytes())
