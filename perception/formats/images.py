"""Photos, videos and live cameras. Every image inside the package is (H, W, 3) uint8 RGB."""

import io
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.console import say, track
from perception.errors import UserError, require
from perception.formats.cameras import open_capture
from perception.formats.files import atomic, require_file, write_bytes

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"}


def list_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted, without hidden files."""
    require(folder.is_dir(), f"{folder} is not a folder. Give a folder of images.")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(name.startswith(".") for name in path.relative_to(folder).parts)
        and path.is_file()
    )
    require(paths, f"{folder} holds no images. Put {', '.join(sorted(IMAGE_SUFFIXES))} files in it.")
    return paths


def read_image(path: Path) -> np.ndarray:
    """The image as a viewer shows it: turned by its EXIF tag, and 8-bit RGB whatever it was."""
    from PIL import Image, ImageOps

    require_file(path)
    try:
        with Image.open(io.BytesIO(path.read_bytes())) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is damaged or not an image. Replace or remove it.") from error


def read_images(paths: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    """The readable ones among `paths`. The others are named and counted."""
    skipped = []
    for path in paths:
        try:
            image = read_image(path)
        except UserError:
            skipped.append(path)
        else:
            yield path, image
    if skipped:
        require(len(skipped) < len(paths), f"{skipped[0]} and all images beside it are damaged. Replace them.")
        say(f"Skipped {len(skipped)} damaged image(s): {', '.join(map(str, skipped[:3]))}")


def encode_image(image: np.ndarray, suffix: str, quality: int = 95) -> bytes:
    """RGB (H, W, 3), or one channel (H, W) of 8 or 16 bits."""
    options = [
        cv2.IMWRITE_JPEG_QUALITY,
        quality,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
    ]
    stored = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    return cv2.imencode(suffix, stored, options if suffix in (".jpg", ".jpeg") else [])[1].tobytes()


def decode_image(content: bytes) -> np.ndarray:
    """The inverse of `encode_image`."""
    stored = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB) if stored.ndim == 3 else stored


def write_image(path: Path, image: np.ndarray) -> None:
    require(path.suffix.lower() in IMAGE_SUFFIXES, f"{path} does not name an image format. End it in .png or .jpg.")
    write_bytes(path, encode_image(image, path.suffix.lower()))


def read_radiance(path: Path) -> np.ndarray:
    """A Radiance .hdr file as (H, W, 3) float32 linear RGB."""
    content = np.frombuffer(path.read_bytes(), np.uint8)
    stored = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if len(content) else None
    require(
        stored is not None and stored.dtype == np.float32 and stored.ndim == 3,
        f"{path} is damaged or not a Radiance image. Replace or remove it.",
    )
    return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB)


def write_radiance(path: Path, image: np.ndarray) -> None:
    write_bytes(path, encode_image(image, ".hdr"))


def write_video(path: Path, frames: Sequence[np.ndarray], hz: float) -> None:
    """MP4, from RGB frames of one size."""
    with tempfile.TemporaryDirectory() as scratch:  # OpenCV takes the format from the name.
        name, size = Path(scratch, "video.mp4"), frames[0].shape[1::-1]
        writer = cv2.VideoWriter(str(name), cv2.VideoWriter.fourcc(*"mp4v"), hz, size)
        require(writer.isOpened(), f"This build of OpenCV cannot write {path}. Install opencv-python-headless.")
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        write_bytes(path, name.read_bytes())


def write_figure(path: Path, figure: Any) -> None:
    """A matplotlib figure, as PNG."""
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=110)


def is_live(source: Path) -> bool:
    """A source that is a number, and no file, is that camera."""
    live = str(source).isdecimal() and not source.exists()
    require(live or source.exists(), f"{source} does not exist. Give an image, a folder, a video or a camera's number.")
    return live


def read_frames(
    source: Path, title: str, most_hz: float = math.inf, size: tuple[int, int] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """The named images of a folder, a video or a live camera, which is asked for the width and height `size`."""
    if is_live(source):
        yield from ((f"Camera {source}", rgb) for rgb in read_video(int(str(source)), size))
    elif source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES:
        paths = list_images(source) if source.is_dir() else [source]
        yield from ((str(path), rgb) for path, rgb in track(read_images(paths), title, len(paths)))
    else:
        capture = cv2.VideoCapture(str(source))
        hz, length = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        capture.release()
        for number, rgb in enumerate(track(read_video(source), title, max(length, 1))):
            if number % max(1, int(hz / most_hz)) == 0:
                yield f"Frame {number} of {source}", rgb


def read_video(source: Path | int, size: tuple[int, int] | None = None) -> Iterator[np.ndarray]:
    """The frames of a video file, or of the live camera with that number."""
    capture = open_capture(source if isinstance(source, int) else str(source), size)
    try:
        for count in itertools.count():
            delivered, frame = capture.read()
            if not delivered:
                name = f"Camera {source}" if isinstance(source, int) else str(source)
                require(count, f"{name} gives no frames. Check that another program can show it.")
                return
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    finally:
        capture.release()
