"""What all formats share: atomic writes, text and JSON, messages about bad content, checksums, locks and versions."""

import codecs
import hashlib
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from perception.errors import DISK_FULL, UserError, require

UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_FINGERPRINT_LENGTH = 16  # Hexadecimal digits.


@contextmanager
def atomic(path: Path, keep_earlier: bool = False) -> Iterator[Path]:
    """Yields a temporary path to write to. That file replaces `path` only if the block ends without an error.

    With `keep_earlier`, an existing file of other content is renamed, and not overwritten.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("ab") as lock_holder:
        _lock_until_closed(lock_holder, path)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if keep_earlier and path.is_file() and sha256(path) != sha256(partial):
                set_aside(path)
            if sys.platform == "win32":  # Windows cannot rename an open file.
                lock_holder.close()
            partial.replace(path)
        except BaseException as error:
            with suppress(OSError):
                partial.unlink()
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                error.filename = str(path)  # The message should name the file that the user knows.
            raise


def _lock_until_closed(partial: BinaryIO, path: Path) -> None:
    """Locks the temporary file of `path`. Two jobs that wrote it at once would leave a mixture of both."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise UserError(f"Another job is writing {path}. Wait for it, or choose another name.") from error
    except OSError:  # Some network file systems have no locks.
        return


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically, and makes its folder if need be."""
    with atomic(path) as partial:
        partial.write_bytes(content)


def copy_folder(source: Path, destination: Path) -> None:
    """Unlike `shutil.copytree`, it leaves the permissions behind, so the copy of a read-only folder can be changed."""
    for path in source.rglob("*"):
        if path.is_file():
            write_bytes(destination / path.relative_to(source), path.read_bytes())


def encode_json(value: Any) -> bytes:
    """Encodes indented JSON. NaN and infinity are errors, because other languages' parsers refuse them."""
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, encode_json(value))


def require_file(path: Path) -> None:
    require(not path.is_dir(), f"{path} is a folder. Give a file.")
    require(path.is_file(), f"{path} does not exist. Check the path.")


def require_size(path: Path, max_bytes: int, advice: str) -> None:
    """Refuses what is no file, or too large to parse in memory."""
    require_file(path)
    require(path.stat().st_size <= max_bytes, f"{path} is over {max_bytes // 10**6:,} MB. {advice}")


def read_text(path: Path) -> str:
    """Reads UTF-8 text, or UTF-16 with a byte order mark. All line endings become newlines."""
    require_file(path)
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith(UTF16_BOMS) else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Check the path, or save the file as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}. Fix that line.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply. Check the path.") from error


@contextmanager
def expecting(path: Path | str, what: str) -> Iterator[None]:
    """Turns the error from a missing key or a wrong value in a file's content into a message for the user.

    `what` completes the sentence "It must hold ...".
    """
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. It must hold {what}.") from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path} has a wrong value ({error}). It must hold {what}.") from error


def numbers(values: Any, *shape: int) -> np.ndarray:
    """Converts parsed values to a finite float array of `shape`, or raises an error that `expecting` reports.

    JSON's null, NaN and Infinity would otherwise pass as floats.
    """
    array = np.array(values, float).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError(f"{values} is not finite")
    return array


def one_line(error: object) -> str:
    """A library's error message, with single spaces in place of its line breaks and indentation."""
    return " ".join(str(error).split())


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*arrays: np.ndarray | None) -> str:
    """A short checksum of the arrays' content, for noticing that an input has changed."""
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(array.tobytes())
    return digest.hexdigest()[:_FINGERPRINT_LENGTH]


def check_version(path: Path | str, found: object, newest: int) -> None:
    """Refuses a file whose `format_version`, which is `found`, is malformed or newer than this release reads."""
    if not isinstance(found, int | float) or found % 1 != 0 or found < 1:
        raise UserError(f"{path}: format_version is {found!r}. It must be a whole number, such as {newest}.")
    require(
        found <= newest,
        f"{path} has format version {found}, and this release reads up to {newest}. Upgrade sim2real-perception.",
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes a folder, and keeps a second job out of it. The operating system frees the lock of a job that is killed."""
    from filelock import FileLock, Timeout

    require(not folder.is_file(), f"{folder} is a file. Give a folder to write to.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another job is writing to {folder}. Wait for it, or choose another folder.") from error
    try:
        yield
    finally:
        lock.release()


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder without its hidden entries, such as locks and temporary files."""
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".")]


def announce_replacing(path: Path) -> None:
    """Tells the user that a file will be overwritten. It suits a result that they named, and can cheaply make again."""
    if path.is_file():
        print(f"Replacing {path}.", file=sys.stderr)


def set_aside(path: Path) -> None:
    """Renames an earlier result, if there is one, to `NAME.1.SUFFIX` or the next free number."""
    if not path.exists():
        return
    number = 1
    while _numbered(path, number).exists():
        number += 1
    new_path = path.rename(_numbered(path, number))
    print(f"The earlier {path.name} is now {new_path}.", file=sys.stderr)


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")
