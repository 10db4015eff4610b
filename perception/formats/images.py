"""Reads and writes image files. Inside the package, every photo is (H, W, 3) uint8 RGB."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.colour_order import to_eight_bits
from perception.formats.files import atomic, require_file, write_bytes
from perception.formats.intrinsics import MAX_PIXELS, Size

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image as PillowImage
    from PIL.ImageFile import ImageFile

WRITABLE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_HEIF_SUFFIXES = {".heic", ".heif"}
IMAGE_SUFFIXES = WRITABLE_SUFFIXES | _HEIF_SUFFIXES | {".avif", ".jfif", ".pgm"}

# Pillow tells a format by the content. Without this list, it would hand PostScript under any name to an interpreter.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "AVIF", "GIF")
_HEIF_SIGNATURES = (b"ftypheic", b"ftypheix")  # Bytes 4 to 12 of the file.
_EXIF_ORIENTATION_TAG = 0x0112
UPSIDE_DOWN = 3
"""The EXIF orientation of a photo that was taken so."""
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # Those that swap the width and the height.
_QUARTER_TURNS = {6: 1, UPSIDE_DOWN: 2, 8: 3}  # Clockwise, by orientation.
_HIDDEN_PREFIXES = (".", "@eaDir", "__MACOSX")  # Synology's thumbnails and macOS's zip files add the last two.
_MAX_NAMED_IMAGES = 3  # In the message about damaged ones.
_FIGURE_DPI = 110
_DEEP_SAMPLES = re.compile(r";16|65535")  # In Pillow's description of how the pixels are stored.


class DamagedImage(UserError):
    """An image cannot be decoded. It may be skipped if there are others."""


def list_images(folder: Path) -> list[Path]:
    """Lists the images in a folder and below it, sorted, without hidden files."""
    require(folder.is_dir(), f"{folder} is not a folder. Give a folder of images.")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES and not _is_hidden(path.relative_to(folder)) and path.is_file()
    )
    require(paths, f"{folder} holds no images. Put {', '.join(sorted(IMAGE_SUFFIXES))} files in it.")
    return paths


def _is_hidden(relative_path: Path) -> bool:
    return any(name.startswith(_HIDDEN_PREFIXES) for name in relative_path.parts)


@contextmanager
def _open_image(path: Path) -> Iterator["ImageFile"]:
    """Reads only an image's header. An error while its pixels are decoded inside the block is a `DamagedImage` too."""
    from PIL import Image

    require_file(path)
    with path.open("rb") as file:
        formats = list(_PILLOW_FORMATS)
        if path.suffix.lower() in _HEIF_SUFFIXES or file.read(12)[4:] in _HEIF_SIGNATURES:
            _register_heif(path)
            formats.append("HEIF")
        Image.init()
        available_formats = [name for name in formats if name in Image.OPEN]
        too_large = f"{path} has over {MAX_PIXELS // 10**6} million pixels. Reduce it."
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(file, formats=available_formats) as image:
                require(image.width * image.height <= MAX_PIXELS, too_large)
                yield image
        except Image.DecompressionBombError as error:
            raise UserError(too_large) from error
        except (EOFError, OSError, RuntimeError, SyntaxError, ValueError) as error:
            raise DamagedImage(f"{path} is damaged or not an image. Replace or remove it.") from error


def _register_heif(path: Path) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise UserError(f"{path} is HEIC, which needs an extra: `pip install pillow-heif`.") from error
    pillow_heif.register_heif_opener()


def image_sizes(paths: Iterable[Path]) -> list[Size]:
    """Reads from their headers the sizes at which `read_image` would return images. Damaged ones are left out."""
    sizes = []
    for path in paths:
        with suppress(DamagedImage), _open_image(path) as image:
            width, height = image.size
            is_sideways = image.getexif().get(_EXIF_ORIENTATION_TAG) in _SIDEWAYS_ORIENTATIONS
            sizes.append((height, width) if is_sideways else (width, height))
    return sizes


def orientation(path: Path) -> int:
    """The EXIF tag by which `read_image` turns an image. It is 1 for one that it leaves as it is, or a damaged one."""
    with suppress(DamagedImage), _open_image(path) as image:
        if "exif" in image.info:
            return image.getexif().get(_EXIF_ORIENTATION_TAG, 1)
    return 1


def unturned(rgb: np.ndarray, exif_orientation: int) -> np.ndarray:
    """Undoes the rotation that `read_image` made."""
    return np.ascontiguousarray(np.rot90(rgb, _QUARTER_TURNS.get(exif_orientation, 0)))


def zoom_settings(paths: Iterable[Path]) -> dict[Path, float]:
    """The EXIF focal length times the digital zoom, of the images that state one. Only their ratios mean anything."""
    from PIL.ExifTags import IFD, Base

    settings = {}
    for path in paths:
        with suppress(DamagedImage, TypeError), _open_image(path) as image:
            if "exif" in image.info:  # Otherwise Pillow would decode a whole PNG file, in search of the tags.
                tags = dict(image.getexif()) | image.getexif().get_ifd(IFD.Exif)
                # A phone's equivalent focal length has its digital zoom in it.
                optical = float(tags.get(Base.FocalLength, 0)) * max(1, float(tags.get(Base.DigitalZoomRatio, 1)))
                settings[path] = float(tags.get(Base.FocalLengthIn35mmFilm, 0)) or optical
    return {path: value for path, value in settings.items() if value > 0}


def read_image(path: Path) -> np.ndarray:
    """Reads an image as a viewer shows it: rotated by its EXIF tag, and as (H, W, 3) uint8 RGB whatever it was."""
    from PIL import Image, ImageOps

    with _open_image(path) as stored:
        is_deep_colour = stored.mode.startswith("RGB") and _DEEP_SAMPLES.search(str(stored.tile))
        image = ImageOps.exif_transpose(stored)
        if is_deep_colour:  # Pillow keeps only the top 8 bits.
            bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
            image = Image.fromarray(to_eight_bits(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)))
        elif image.mode.startswith(("I", "F")):  # One channel of integers with more than 8 bits, or of floats.
            image = Image.fromarray(to_eight_bits(np.asarray(image)))
        elif image.mode == "CMYK":
            image = _apply_colour_profile(image)
        return np.array(image.convert("RGB"))


def _apply_colour_profile(image: "PillowImage") -> "PillowImage":
    """Converts an image to sRGB by its embedded ICC profile. Without a usable one, it is returned unchanged."""
    from PIL import ImageCms

    profile = image.info.get("icc_profile")
    if not profile:
        return image
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    except ImageCms.PyCMSError:
        return image


def read_images(paths: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    """Yields each readable image after its path. The damaged ones are reported at the end."""
    skipped = []
    for path in paths:
        try:
            image = read_image(path)
        except DamagedImage:
            skipped.append(path)
        else:
            yield path, image
    if skipped:
        require(len(skipped) < len(paths), f"{skipped[0]} and all images beside it are damaged. Replace them.")
        names = ", ".join(str(path) for path in skipped[:_MAX_NAMED_IMAGES])
        say(f"Skipped {len(skipped)} damaged image(s): {names}")


def encode_image(image: np.ndarray, suffix: str, quality: int = 95) -> bytes:
    """Encodes (H, W, 3) RGB, or one (H, W) channel of 8 or 16 bits. A JPEG has `quality`, and no chroma subsampling."""
    options = []
    if suffix in (".jpg", ".jpeg"):
        options += [cv2.IMWRITE_JPEG_QUALITY, quality]
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    stored = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image
    _, encoded = cv2.imencode(suffix, stored, options)
    return encoded.tobytes()


def decode_image(content: bytes) -> np.ndarray:
    """The inverse of `encode_image`."""
    stored = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB) if stored.ndim == 3 else stored


def write_image(path: Path, image: np.ndarray) -> None:
    """Writes any image that `encode_image` takes, in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    require(suffix in WRITABLE_SUFFIXES, f"{path} does not name an image format. End it in .png or .jpg.")
    write_bytes(path, encode_image(image, suffix))


def read_radiance(path: Path) -> np.ndarray:
    """Reads a Radiance .hdr file as (H, W, 3) float32 linear RGB."""
    content = np.frombuffer(path.read_bytes(), np.uint8)
    stored = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if len(content) else None
    require(
        stored is not None and stored.dtype == np.float32 and stored.ndim == 3,
        f"{path} is damaged or not a Radiance image. Replace or remove it.",
    )
    return cv2.cvtColor(stored, cv2.COLOR_BGR2RGB)


def write_radiance(path: Path, image: np.ndarray) -> None:
    """The inverse of `read_radiance`."""
    write_bytes(path, encode_image(image, ".hdr"))


def write_figure(path: Path, figure: "Figure") -> None:
    """Writes a matplotlib figure as a PNG file."""
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=_FIGURE_DPI)
