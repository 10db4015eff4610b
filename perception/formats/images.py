"""Photos. Every image inside the package is (H, W, 3) uint8 RGB."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.cameras import MAX_PIXELS, Size
from perception.formats.files import atomic, require_file, write_bytes

_WRITTEN = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_HEIF = {".heic", ".heif"}
IMAGE_SUFFIXES = _WRITTEN | _HEIF | {".avif", ".jfif", ".pgm"}
# Pillow goes by content, and would hand PostScript under any name to an interpreter.
_FORMATS = ["JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "AVIF", "GIF"]
_EXIF_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_CLUTTER = (".", "@eaDir", "__MACOSX")


class Damaged(UserError):
    """An image that may be passed over among others."""


def list_images(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted, without hidden files."""
    require(folder.is_dir(), f"{folder} is not a folder. Give a folder of images.")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(name.startswith(_CLUTTER) for name in path.relative_to(folder).parts)
        and path.is_file()
    )
    require(paths, f"{folder} holds no images. Put {', '.join(sorted(IMAGE_SUFFIXES))} files in it.")
    return paths


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A Pillow image, of which only the header has been read."""
    from PIL import Image

    require_file(path)
    with path.open("rb") as file:
        heif = path.suffix.lower() in _HEIF or file.read(12)[4:] in (b"ftypheic", b"ftypheix")
        if heif:
            try:
                import pillow_heif
            except ImportError as error:
                raise UserError(f"{path} is HEIC, which needs an extra: `pip install pillow-heif`.") from error
            pillow_heif.register_heif_opener()
        Image.init()
        formats = [it for it in _FORMATS + ["HEIF"] * heif if it in Image.OPEN]
        too_large = f"{path} has over {MAX_PIXELS // 10**6} million pixels. Reduce it."
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
                require(image.width * image.height <= MAX_PIXELS, too_large)
                yield image
        except Image.DecompressionBombError as error:
            raise UserError(too_large) from error
        except (EOFError, OSError, RuntimeError, SyntaxError, ValueError) as error:
            raise Damaged(f"{path} is damaged or not an image. Replace or remove it.") from error


def image_sizes(paths: Iterable[Path]) -> list[Size]:
    """As `read_image` would give them, without the damaged ones."""
    sizes = []
    for path in paths:
        with suppress(Damaged), _opened(path) as image:
            sizes.append(image.size[:: -1 if image.getexif().get(_EXIF_ORIENTATION) in _SIDEWAYS else 1])
    return sizes


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips to white. Industrial cameras leave the top bits of 16 empty."""
    if grey.dtype.kind == "f":
        return np.rint(np.nan_to_num(grey) * (255 if grey.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    return (grey >> next((it - 8 for it in (8, 10, 12) if grey.max() < 2**it), 8)).astype(np.uint8)


def read_image(path: Path) -> np.ndarray:
    """The image as a viewer shows it: turned by its EXIF tag, and 8-bit RGB whatever it was."""
    from PIL import Image, ImageCms, ImageOps

    with _opened(path) as stored:
        image: Any = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_eight_bits(np.asarray(image)))
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            with suppress(ImageCms.PyCMSError):
                image = ImageCms.profileToProfile(
                    image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
        return np.array(image.convert("RGB"))


def read_images(paths: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    """The readable ones among `paths`. The others are named and counted."""
    skipped = []
    for path in paths:
        try:
            image = read_image(path)
        except Damaged:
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
    require(path.suffix.lower() in _WRITTEN, f"{path} does not name an image format. End it in .png or .jpg.")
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


def write_figure(path: Path, figure: Any) -> None:
    """A matplotlib figure, as PNG."""
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
