"""Checkpoints. They hold only plain values and tensors, so loading one runs no code."""

import io
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import atomic, check_version, require_file, set_aside
from perception.formats.migrations import upgrade_checkpoint

FORMAT_VERSION = 1


def stamp(kind: str) -> dict[str, Any]:
    return {"kind": kind, "format_version": FORMAT_VERSION}


def is_intact(path: Path) -> bool:
    """torch stores a checksum of each tensor, and reads none of them."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # The zip reader raises many types.
            return False


def read_checkpoint(path: Path, kind: str | None = None) -> dict[str, Any]:
    """`kind` is "encoder" or "policy", or None for either."""
    import torch

    require_file(path)
    damaged = f"{path} is damaged, or not a checkpoint. Give one that `fit` or `policy` wrote."
    require(is_intact(path), damaged)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises many types.
        raise UserError(damaged) from error
    require(
        isinstance(stored, dict) and "kind" in stored,
        f"{path} was not made by this package. Give a checkpoint that `fit` or `policy` wrote.",
    )
    check_version(path, stored.get("format_version"), FORMAT_VERSION)
    require(kind in (None, stored["kind"]), f"{path} holds the {stored['kind']}. Give the {kind}'s checkpoint.")
    return upgrade_checkpoint(stored)


def copy_checkpoint(source: Path, path: Path) -> None:
    with atomic(path) as partial:
        shutil.copyfile(source, partial)


def _spare(path: Path) -> Path:
    return path.with_name(f".{path.name}.spare")


@contextmanager
def resumable(path: Path) -> Iterator[Path]:
    """As `atomic`, for a checkpoint that work resumes from. It is kept twice, for `mend`."""
    with atomic(path) as partial:
        yield partial
    copy_checkpoint(path, _spare(path))


def restore_from_spare(path: Path) -> None:
    """Replaces a damaged checkpoint by its spare. One that was deleted stays so: that is how to start afresh."""
    if not path.is_file():
        with suppress(FileNotFoundError):
            _spare(path).unlink()
    elif not is_intact(path):
        require(
            _spare(path).is_file() and is_intact(_spare(path)),
            f"{path} is damaged, and there is no spare. Restore it, or move it away to train from the start.",
        )
        say(f"{path} is damaged, so its spare takes its place.")
        set_aside(path)
        copy_checkpoint(_spare(path), path)


def write_checkpoint(path: Path, content: dict[str, Any], spare: bool = False) -> None:
    import torch

    stored = io.BytesIO()  # On a full disk, torch's own writer raises an error that does not say so.
    torch.save(content, stored)
    with resumable(path) if spare else atomic(path) as partial:
        partial.write_bytes(stored.getbuffer())
