"""Writes detections in COCO's results format, with the two keys that BOP adds to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypedDict

from perception.formats.files import announce_replacing
from perception.formats.shards import RunLengths


class CocoResult(TypedDict):
    scene_id: int
    image_id: int
    category_id: int
    score: float
    bbox: list[int]
    """x, y, width and height in pixels."""
    segmentation: RunLengths
    time: float
    """The seconds that the whole image took."""


class CocoResults:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._separator = "\n"

    def add(self, result: CocoResult) -> None:
        self._file.write(self._separator + json.dumps(result, separators=(",", ":")))
        self._separator = ",\n"


@contextmanager
def coco_results(path: Path) -> Iterator[CocoResults]:
    """The list is closed after an error or Ctrl-C too, so stopping a live camera leaves valid JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    announce_replacing(path)
    with path.open("w") as file:
        file.write("[")
        try:
            yield CocoResults(file)
        finally:
            file.write("\n]\n")
