"""Safe writing, JSON, checksums, locks and format versions."""

import hashlib
import io
import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from perception.errors import DISK_FULL, UserError, require


def _claim(partial: BinaryIO, path: Path) -> None:
    """Until `partial` is closed. Two jobs that wrote it at once would leave a mixture."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another job is writing {path}. Wait for it, or choose another name.") from error
        except OSError:  # Some network file systems have no locks.
            return


@contextmanager
def atomic(path: Path, keep_earlier: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` only if the block ends well.

    With `keep_earlier`, a file of other content is set aside first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("ab") as claimed:
        _claim(claimed, path)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if keep_earlier and path.is_file() and sha256(path) != sha256(partial):
                set_aside(path)
            if sys.platform == "win32":  # It renames no open file.
                claimed.close()
            partial.replace(path)
        except BaseException as error:
            with suppress(OSError):
                partial.unlink()
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                error.filename = str(path)
            raise


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def encode_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, encode_json(value))


def require_file(path: Path) -> None:
    require(not path.is_dir(), f"{path} is a folder. Give a file.")
    require(path.is_file(), f"{path} does not exist. Check the path.")


def read_text(path: Path) -> str:
    require_file(path)
    content = path.read_bytes()
    try:
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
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
    """Turns a missing key or a wrong type, met while picking a file's content apart, into a message."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. It must hold {what}.") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"{path} has a wrong value ({error}). It must hold {what}.") from error


def numbers(values: Any, *shape: int) -> np.ndarray:
    """For use inside `expecting`. JSON's null, NaN and Infinity would otherwise pass as floats."""
    array = np.array(values, float).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError(f"{values} is not finite")
    return array


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(*arrays: np.ndarray | None) -> str:
    """A short checksum of content, for noticing that an input has changed."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()[:16]


def check_version(path: Path | str, found: object, newest: int) -> None:
    if not isinstance(found, int | float) or found % 1 or found < 1:
        raise UserError(f"{path}: format_version is {found!r}. It must be a whole number, such as {newest}.")
    require(
        found <= newest,
        f"{path} has format version {found}, and this release reads up to {newest}. Upgrade sim2real-perception.",
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second job out of `folder`. The system frees the lock when a job is killed."""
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
    return [entry for entry in folder.iterdir() if not entry.name.startswith(".")]


def announce_replacing(path: Path) -> None:
    """For a result that is cheap to make again, and whose name the user gave."""
    if path.is_file():
        print(f"Replacing {path}.", file=sys.stderr)


def set_aside(path: Path) -> None:
    """Renames an earlier result, if there is one, before a new one takes its name."""
    if path.exists():
        names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in itertools.count(1))
        kept = path.rename(next(it for it in names if not it.exists()))
        print(f"The earlier {path.name} is now {kept}.", file=sys.stderr)
