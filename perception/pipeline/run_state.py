"""A run's results so far, and which of its stages are done. Both are kept in metrics.json."""

import time
from pathlib import Path
from typing import cast

from perception.formats.files import sha256, write_json
from perception.report.schema import FORMAT_VERSION, RunMetrics, read_metrics


class RunState:
    """A stage is done once `metrics["seconds"]` has its name. A stage's result is in `metrics` under the same name."""

    def __init__(self, path: Path, started: float) -> None:
        """`started` is the `time.monotonic()` from which the first stage's time counts."""
        self._path = path
        self._stage_start = started
        self.metrics: RunMetrics = {"format_version": FORMAT_VERSION, "seconds": {}}
        if path.is_file():
            self.metrics = read_metrics(path)

    def is_done(self, stage: str) -> bool:
        return stage in self.metrics["seconds"]

    def finish(self, stage: str) -> None:
        """Marks the stage as done, charges it the time since the last one finished, and saves."""
        now = time.monotonic()
        seconds = self.metrics["seconds"]
        seconds[stage] = round(seconds.get(stage, 0) + now - self._stage_start, 1)
        self._stage_start = now
        self.save()

    def forget(self, *stages: str) -> None:
        """Drops the stages' results, so that they are done again. It reaches the file with the next save."""
        for stage in stages:
            cast(dict[str, object], self.metrics).pop(stage, None)
            self.metrics["seconds"].pop(stage, None)

    def has_changed(self, model: Path) -> bool:
        """Whether an ONNX file differs from the one of the last call. That too reaches the file with the next save."""
        checksums = self.metrics.setdefault("sha256", {})
        current = sha256(model)
        previous = checksums.get(model.name, current)
        checksums[model.name] = current
        return previous != current

    def save(self) -> None:
        write_json(self._path, self.metrics)
