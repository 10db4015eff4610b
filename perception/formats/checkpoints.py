"""Reads and writes checkpoints. They hold only plain values and tensors, so loading one runs no code."""

import io
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import atomic, check_version, require_file, set_aside
from perception.formats.migrations import upgrade_checkpoint

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]
"""What `torch.load` returns. Each kind adds its own keys to `checkpoint_header`'s, and Lightning adds more."""


def checkpoint_header(kind: str) -> Checkpoint:
    """The keys by which `read_checkpoint` knows a checkpoint of this package. Add the content to them."""
    return {"kind": kind, "format_version": FORMAT_VERSION}


def is_intact(path: Path) -> bool:
    """Verifies the checksums in a checkpoint's zip archive. torch writes them, but does not check them on loading."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # The zip reader raises many types.
            return False


def read_checkpoint(path: Path, kind: str | None = None) -> Checkpoint:
    """Loads a checkpoint onto the CPU. It must be of `kind`, such as "encoder" or "policy", unless that is None."""
    import torch

    require_file(path)
    require(
        path.suffix != ".onnx", f"{path} is an ONNX file, and not a checkpoint. Give the one that it was made from."
    )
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


def write_checkpoint(path: Path, content: Mapping[str, object], spare: bool = False) -> None:
    """Writes a checkpoint atomically. With `spare`, a second copy is kept, as by `resumable`."""
    import torch

    buffer = io.BytesIO()  # On a full disk, torch's own file writer raises an error that does not say so.
    torch.save(content, buffer)
    writing = resumable if spare else atomic
    with writing(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def copy_checkpoint(source: Path, path: Path) -> None:
    with atomic(path) as partial:
        shutil.copyfile(source, partial)


@contextmanager
def resumable(path: Path) -> Iterator[Path]:
    """Like `atomic`, for a checkpoint that work resumes from. A hidden spare copy is kept for `restore_from_spare`."""
    with atomic(path) as partial:
        yield partial
    copy_checkpoint(path, _spare_path(path))


def restore_from_spare(path: Path) -> None:
    """Replaces a damaged checkpoint by its spare copy.

    A checkpoint that was deleted is not restored, and loses its spare: deleting it is how a user starts afresh.
    """
    spare = _spare_path(path)
    if not path.is_file():
        spare.unlink(missing_ok=True)
        return
    if is_intact(path):
        return
    require(
        spare.is_file() and is_intact(spare),
        f"{path} is damaged, and there is no spare. Restore it, or move it away to train from the start.",
    )
    say(f"{path} is damaged, so its spare takes its place.")
    set_aside(path)
    copy_checkpoint(spare, path)


def _spare_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.spare")
