"""Checkpoints. They hold only plain values and tensors, so loading one runs no code."""

from pathlib import Path
from typing import Any

from perception.errors import UserError, require
from perception.formats.files import atomic, check_version, require_file

FORMAT_VERSION = 1


def stamp(kind: str) -> dict[str, Any]:
    return {"kind": kind, "format_version": FORMAT_VERSION}


def read_checkpoint(path: Path, kind: str | None = None) -> dict[str, Any]:
    """`kind` is "encoder" or "policy", or None for either."""
    import torch

    require_file(path)
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The zip reader and the unpickler raise many types.
        raise UserError(f"{path} is damaged, or not a checkpoint. Give one that `fit` or `policy` wrote.") from error
    require(
        isinstance(stored, dict) and "kind" in stored,
        f"{path} was not made by this package. Give a checkpoint that `fit` or `policy` wrote.",
    )
    check_version(path, stored.get("format_version"), FORMAT_VERSION)
    require(kind in (None, stored["kind"]), f"{path} holds the {stored['kind']}. Give the {kind}'s checkpoint.")
    return stored


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    import torch

    with atomic(path) as partial:
        torch.save(content, partial)
