"""metrics.json: a run's results, and which of its stages are done."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perception.formats.files import check_version, expecting, read_json, sha256, write_json

FORMAT_VERSION = 1


class RunState:
    def __init__(self, path: Path, started: float) -> None:
        self._path, self._last = path, started
        self.values: dict[str, Any] = {"format_version": FORMAT_VERSION, "seconds": {}}
        if path.is_file():
            self.values = read_json(path)
            with expecting(path, "what `sim2real run` wrote"):
                check_version(path, self.values.get("format_version"), FORMAT_VERSION)
                self.values["seconds"] = dict(self.values["seconds"])

    def stage(self, name: str, work: Callable[[], Any], again: bool = False) -> bool:
        """Does `work` unless it was done before, and returns whether it did."""
        due = again or name not in self.values["seconds"]
        if due:
            result = work()
            self.values["seconds"][name] = round(self.values["seconds"].get(name, 0) + time.monotonic() - self._last, 1)
            self.note(name, result if isinstance(result, dict) else None)
        self._last = time.monotonic()
        return due

    def forget(self, *names: str) -> None:
        for name in names:
            self.values.pop(name, None)
            self.values["seconds"].pop(name, None)

    def has_changed(self, model: Path) -> bool:
        """Since the last call. Like `forget`, it reaches the file with the next `note`."""
        checksums, now = self.values.setdefault("sha256", {}), sha256(model)
        before, checksums[model.name] = checksums.get(model.name, now), now
        return before != now

    def note(self, name: str, result: dict[str, Any] | None) -> None:
        """None takes an earlier result away."""
        self.values[name] = result
        if result is None:
            del self.values[name]
        write_json(self._path, self.values)
