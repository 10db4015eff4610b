"""A plain folder of images from any simulator, with a `labels.csv`, a `masks` folder, both or neither."""

import csv
import io
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import read_text, require_size
from perception.formats.images import list_images, read_image
from perception.formats.photos import is_for_training, list_photos

LABELS = "labels.csv"
MASKS = "masks"
_FILE_COLUMN = "file"
_MAX_BYTES = 500_000_000
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_NUMBER_START = re.compile(r"[-+\N{MINUS SIGN}(]?[.,]?\d")
_UNKNOWN = ("", "nan", "na", "n/a")
_DELIMITERS = ",;\t"
_IMAGE_FOLDERS = ("", "rgb", "images")  # Where a file that labels.csv names may be, below the CSV's own folder.


@dataclass(frozen=True)
class LabelTable:
    """The content of a labels.csv."""

    names: list[str]
    """Its L numeric columns."""
    files: list[Path]
    """The image of each of its N rows."""
    values: np.ndarray
    """(N, L), and NaN where a field is empty."""


@dataclass(frozen=True)
class ImageFolder:
    files: list[Path]
    label_names: list[str]
    labels: np.ndarray
    """(N, L), and NaN where an image has no such label."""
    masks: list[Path] | None
    """One for each image."""


def read_labels(path: Path) -> LabelTable:
    """Reads a table with a `file` column and numeric columns, separated by commas, semicolons or tabs."""
    header, rows, delimiter = _read_table(path)
    file_index = [title.lower() for title in header].index(_FILE_COLUMN)
    # An untitled column is a spreadsheet's trailing one, or pandas' index.
    label_indices = [index for index, title in enumerate(header) if title and index != file_index]
    last_titled_column = max([file_index, *label_indices])
    text_indices = [
        index for index in label_indices if _is_text([fields[index] for _, fields in rows if index < len(fields)])
    ]
    if text_indices:
        say(f"{path}: {', '.join(header[index] for index in text_indices)} holds text, and is left out.")
    label_indices = [index for index in label_indices if index not in text_indices]
    names = [header[index] for index in label_indices]
    require(names, f"{path} has no numeric column. Add one, or remove the file.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    require(not repeated, f"{path} has two columns named {', '.join(repeated)}. Rename one.")
    require(rows, f"{path} has no rows. Add one for each image.")

    line_by_file: dict[Path, int] = {}
    values = []
    for line, fields in rows:
        require(
            len(fields) > last_titled_column and not any(fields[last_titled_column + 1 :]),
            f"{path}: line {line} has {len(fields)} values under {len(header)} names. Fix or remove that line.",
        )
        file = _find_image(path, fields[file_index], line)
        require(
            file not in line_by_file,
            f"{path}: lines {line_by_file.get(file)} and {line} are both for {file.name}. Remove one.",
        )
        line_by_file[file] = line
        for index in label_indices:
            require(
                delimiter != "," or not _THOUSANDS_OR_DECIMAL.fullmatch(fields[index]),
                f"{path}: the comma of {fields[index]} in line {line} may mark thousands or decimals. Remove it, or "
                "write a point.",
            )
        values.append([_parse_label(fields[index], header[index], line, path) for index in label_indices])
    return LabelTable(names, list(line_by_file), np.array(values))


def _read_table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]], str]:
    """Returns the titles, each row that is not blank with its line number, and the delimiter."""
    require_size(path, _MAX_BYTES, "Keep fewer rows or columns.")
    text = read_text(path)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [field.strip() for field in fields]) for fields in reader]
        except csv.Error as error:
            raise UserError(f"{path} is not a CSV file ({error}). Save it as one.") from error
        rows = [(line, fields) for line, fields in rows if any(fields)]
        for index, (_, fields) in enumerate(rows):  # A title, or Excel's `sep=;`, may stand above the header.
            if _FILE_COLUMN in (title.lower() for title in fields):
                return fields, rows[index + 1 :], delimiter
    raise UserError(f"{path} has no `file` column. Its first line must be like `file,x,y`.")


def _is_text(column: list[str]) -> bool:
    """Whether a column holds only words, such as remarks or class names."""
    known = [field for field in column if field.lower() not in _UNKNOWN]
    return bool(known) and not any(_NUMBER_START.match(field) for field in known)


def _find_image(table: Path, name: str, line: int) -> Path:
    relative = name.replace("\\", "/")
    for folder in _IMAGE_FOLDERS:
        path = table.parent / folder / relative
        if path.is_file():
            return path
    raise UserError(f"{table}: line {line} names {name!r}, which is not in {table.parent}. Fix or remove that line.")


def _parse_label(field: str, column: str, line: int, path: Path) -> float:
    """An empty field is NaN. A decimal comma and a typographic minus sign are read as meant."""
    if field.lower() in _UNKNOWN:
        return math.nan
    try:
        value = float(field.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.inf
    require(
        not math.isinf(value),
        f"{path}: line {line} has {field!r} under {column}, which is not a number. Fix it, or remove that column.",
    )
    return value


def read_image_folder(folder: Path) -> ImageFolder:
    """Lists a folder's training images with their labels. Those under a `test` folder are never among them."""
    images = [path for path in list_photos(folder) if is_for_training(path.relative_to(folder))]
    table_path = next((path for path in folder.iterdir() if path.name.lower() == LABELS), None)
    has_masks = (folder / MASKS).is_dir()
    if table_path or has_masks:
        refuse_test_folder(folder, "data.synthetic")

    names: list[str] = []
    labels = np.zeros((len(images), 0))
    if table_path:
        table = read_labels(table_path)
        names = table.names
        row_by_file = {file.resolve(): row for file, row in zip(table.files, table.values, strict=True)}
        labelled = [path for path in images if path.resolve() in row_by_file]
        if len(labelled) < len(images):
            say(f"{len(images) - len(labelled)} images in {folder} have no row in {table_path.name}, and are left out.")
        images = labelled
        labels = np.array([row_by_file[path.resolve()] for path in images]).reshape(-1, len(names))
    require(len(images) >= 2, f"{folder} holds {len(images)} images to train on. Add more.")
    empty = [name for name, column in zip(names, labels.T, strict=True) if np.isnan(column).all()]
    require(not empty, f"{table_path} has no value under {', '.join(empty)}. Remove that column.")
    return ImageFolder(images, names, labels, _match_masks(folder, images) if has_masks else None)


def refuse_test_folder(folder: Path, option: str) -> None:
    for path in (folder.absolute(), folder.resolve()):
        require(
            "test" not in (name.lower() for name in path.parts[-3:]),
            f"{folder} is under a test folder, and those labels are for scoring. Give {option} another folder.",
        )


def _match_masks(folder: Path, images: list[Path]) -> list[Path]:
    """A mask has its image's path below `masks`, with any suffix. A leading `rgb` or `images` may be left out."""
    mask_folder = folder / MASKS
    mask_by_name = {path.relative_to(mask_folder).with_suffix(""): path for path in list_images(mask_folder)}
    masks = []
    for image in images:
        name = image.relative_to(folder).with_suffix("")
        if name not in mask_by_name and name.parts[0] in _IMAGE_FOLDERS:
            name = Path(*name.parts[1:])
        require(name in mask_by_name, f"{image} has no mask. Put one at {mask_folder / name}.png.")
        masks.append(mask_by_name[name])
    return masks


def read_mask(path: Path) -> np.ndarray:
    """Reads (H, W) bool. Every pixel that is not black is on the object, so class ids and colours both work."""
    brightness = read_image(path).max(axis=2)
    if path.suffix.lower() in (".jpg", ".jpeg"):  # Compression leaves faint ringing around the edges.
        return brightness > brightness.max() // 2
    return brightness > 0
