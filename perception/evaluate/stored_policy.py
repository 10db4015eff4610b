"""policy.onnx, with the cell and the task that it describes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest

from perception.formats.configs import build
from perception.formats.models import open_model, own_encoder
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.layout import stored_workcell
from perception.robot.sim.dynamics import NOMINAL, RandomizationConfig, Ranges
from perception.robot.sim.randomizer import Randomizer
from perception.robot.tasks import Task
from perception.runtime.control.controller import Controller


class StoredPolicy:
    def __init__(self, path: Path) -> None:
        self.path, source = path, str(path)
        self.session, self.metadata = open_model(path, "policy")
        self.task = build(Task, self.metadata["task_config"], source)
        self.workcell = stored_workcell(self.metadata, self.task, source)
        self.ranges = build(Ranges, self.metadata["ranges"], source) if self.metadata["ranges"] else NOMINAL

    def randomizer(self, ranges: Ranges | None = None) -> Randomizer:
        return Randomizer(RandomizationConfig("fixed", ranges or self.ranges), [])

    def controller(self, encoder: Path | None) -> Controller:
        encoder = encoder or own_encoder(self.path, self.metadata)
        return Controller(encoder, self.path, self.workcell.camera, self.workcell.mount_from_camera)


def success_rate(succeeded: Sequence[bool]) -> dict[str, Any]:
    test = binomtest(sum(succeeded), len(succeeded))
    return {
        "success_percent": float(100 * test.statistic),
        "interval_95": [float(100 * bound) for bound in test.proportion_ci(method="wilson")],
    }


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    median = float(np.median([outcome.miss for outcome in outcomes]))
    return success_rate([outcome.succeeded for outcome in outcomes]) | {"median_distance_m": median}
