"""Makes a folder of simulated images look like the real ones, with the CycleGAN that `fit` trained."""

import hashlib
import math
import shutil
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch.nn import functional

from perception.adapt.translator import Generator, Translator, apply_changes
from perception.console import say, track
from perception.errors import UserError, require
from perception.formats.checkpoints import Checkpoint, read_checkpoint
from perception.formats.dataset import is_dataset
from perception.formats.files import atomic, locked, read_json, sha256, visible_entries, write_json
from perception.formats.images import IMAGE_SUFFIXES, WRITABLE_SUFFIXES, read_images, write_image
from perception.formats.photos import is_photo, list_photos

_TRANSLATOR = "translator.ckpt"
_RECORD = ".translation.json"
_LABEL_SUFFIXES = {".csv", ".json", ".txt", ".yaml", ".yml"}
_MIN_SIDE = 16  # Pixels. The generator halves an image three times.


class _Record(TypedDict):
    """What decides an output folder's images. A folder is resumed only by the job that began it."""

    source: str
    translator_sha256: str
    seed: int


class TranslationCounts(NamedTuple):
    translated: int
    already_done: int
    copied: int
    """Label files, masks and depth images."""


class ImageTranslator:
    """The generator into the real domain, for images of any size."""

    def __init__(self, path: Path) -> None:
        checkpoint = read_checkpoint(path, "translator")
        translator = Translator()
        translator.load_state_dict(checkpoint["states"][0])
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        generator = translator.generators["to_real"].eval().to(self._device)
        assert isinstance(generator, Generator)
        self._generator = generator
        self._trained_pixels = _trained_pixels(path, checkpoint)

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray, rng: torch.Generator) -> np.ndarray:
        """Translates an (H, W, 3) uint8 image.

        The generator sees it at the scale of its training, and its gains and offsets are applied at full size.
        """
        image = torch.from_numpy(rgb).to(self._device).permute(2, 0, 1)[None] / 255
        height, width = rgb.shape[:2]
        scale = math.sqrt(self._trained_pixels / (height * width)) if self._trained_pixels else 1
        size = [max(_MIN_SIDE, round(side * scale)) for side in (height, width)]
        reduced = functional.interpolate(image, size, mode="bilinear", antialias=True)
        translated = apply_changes(image, self._generator.changes(reduced, rng)).clamp(0, 1)
        return (translated[0].permute(1, 2, 0) * 255).round().byte().cpu().numpy()

    def rng_for(self, name: str, seed: int) -> torch.Generator:
        """An image's noise depends only on its name and the seed, so a resumed job writes the same images."""
        digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
        return torch.Generator(self._device).manual_seed(int.from_bytes(digest[:7]))


def _trained_pixels(path: Path, checkpoint: Checkpoint) -> int | None:
    """The area of the translator's training images. Where its file does not say, the pose encoder beside it does."""
    if "size" in checkpoint:
        return math.prod(checkpoint["size"])
    for encoder in (path.with_name("best.ckpt"), path.with_name("last.ckpt")):
        if encoder.is_file():
            blueprint = read_checkpoint(encoder, "encoder")["encoder"]
            if "optics" in blueprint:
                return blueprint["optics"]["size"] ** 2
    say(f"{path} does not say which image size it was trained on, so it sees each image at full size.")
    return None


def find_translator(checkpoint: Path) -> Path:
    """`checkpoint` is the translator's, an encoder's from the same training, or the folder of a training or a run."""
    if checkpoint.is_dir():
        folders = [checkpoint, checkpoint / "encoder"]
    elif read_checkpoint(checkpoint)["kind"] == "translator":
        return checkpoint
    else:
        folders = [checkpoint.parent]
    for folder in folders:
        if (folder / _TRANSLATOR).is_file():
            return folder / _TRANSLATOR
    raise UserError(
        f"There is no {_TRANSLATOR} in {folders[0]}, so that training had no CycleGAN. "
        "Train one with `lightning fit -c configs/cyclegan.yaml`."
    )


def translate_folder(checkpoint: Path, source: Path, out: Path, seed: int = 0) -> TranslationCounts:
    """Writes each image of `source` to the same path in `out`, translated, and copies the labels. Resumes.

    `checkpoint` is as `find_translator` takes it.
    """
    translator_path = find_translator(checkpoint)
    images = _source_images(source, out)
    translator = ImageTranslator(translator_path)
    with locked(out):
        _claim(out, _Record(source=str(source.resolve()), translator_sha256=sha256(translator_path), seed=seed))
        pending = [path for path in images if not _is_current(out / path.relative_to(source), path)]
        translated = 0
        for path, rgb in track(read_images(pending), "Translating", len(pending)):
            name = path.relative_to(source)
            write_image(out / name, translator(rgb, translator.rng_for(name.as_posix(), seed)))
            translated += 1
        copied = _copy_labels(source, out)
    return TranslationCounts(translated, len(images) - len(pending), copied)


def _source_images(source: Path, out: Path) -> list[Path]:
    require(
        not is_dataset(source),
        f"{source} is a rendered dataset, which `fit` translates as it trains. Give a folder of image files.",
    )
    images = list_photos(source)
    require(
        not (out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve())),
        f"{out} overlaps {source}, whose images must not be replaced. Give a separate folder to write to.",
    )
    for path in images:
        require(
            path.suffix.lower() in WRITABLE_SUFFIXES,
            f"{path} is in a format that cannot be written, and its name must be kept. Convert it to PNG or JPEG.",
        )
    return images


def _claim(out: Path, record: _Record) -> None:
    path = out / _RECORD
    if visible_entries(out):
        require(path.is_file(), f"{out} already holds other files. Give an empty or new folder.")
        require(
            read_json(path) == record,
            f"{out} was begun with another translator, source or seed. Give a new folder, or delete that one.",
        )
    write_json(path, record)


def _is_current(result: Path, original: Path) -> bool:
    return result.is_file() and result.stat().st_mtime >= original.stat().st_mtime


def _copy_labels(source: Path, out: Path) -> int:
    """Copies tables, camera files, masks and depth images as they are, and returns how many there are."""
    label_files = []
    for path in sorted(source.rglob("*")):
        names = path.relative_to(source).parts
        is_label = path.suffix.lower() in _LABEL_SUFFIXES or (
            path.suffix.lower() in IMAGE_SUFFIXES and not is_photo(Path(*names))
        )
        if is_label and path.is_file() and not any(name.startswith(".") for name in names):
            label_files.append(path)
    for path in track(label_files, "Copying the labels", len(label_files)):
        copy = out / path.relative_to(source)
        if not _is_current(copy, path):
            with atomic(copy) as partial:
                shutil.copyfile(path, partial)
    return len(label_files)
