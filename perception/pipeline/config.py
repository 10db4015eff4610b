"""What decides a run."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from perception.errors import require
from perception.formats.bags import is_bag
from perception.formats.configs import check_bounds
from perception.render.config import RenderConfig
from perception.robot.tasks import TASKS


@dataclass(frozen=True)
class Counts:
    """How much work each stage does. What is None is set from `minutes` by a speed probe."""

    frames: int | None = None
    steps: int | None = None
    photos: int | None = None
    """Most photos used."""
    policy_iterations: int | None = None
    episodes: int | None = None

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "steps", "photos", "policy_iterations")
        check_bounds(self, 2, inf, "frames", "episodes")


@dataclass(frozen=True)
class RunConfig:
    real: Path | None = None
    """Unlabelled photos. Without them, a simulated stand-in camera takes some."""
    camera: Path | None = None
    minutes: float = 30.0
    task: str = "reach"
    """A task's name, or none."""
    counts: Counts = field(default_factory=Counts)
    render: RenderConfig = field(default_factory=RenderConfig)
    fit: dict[str, Any] = field(default_factory=dict)
    """Keys of a `fit` config. The run sets the paths and the steps; `data.real: null` trains without photos."""
    policy: dict[str, Any] = field(default_factory=dict)
    """Keys of a `policy` config, likewise."""

    @property
    def source_only(self) -> bool:
        return self.fit.get("data", {}).get("real", "") is None

    @property
    def inputs(self) -> str:
        return self.fit.get("data", {}).get("inputs", "rgb")

    def __post_init__(self) -> None:
        require(self.task in (*TASKS, "none"), f"task is {self.task}. Choose among {', '.join(TASKS)} and none.")
        require(self.render.camera is None, "render.camera is set, but a run draws only small views. Leave it out.")
        require(
            self.inputs == "rgb" or (self.task == "none" and self.real),
            f"fit.data.inputs is {self.inputs}, but the simulated cell has no depth. Give --real and --task none.",
        )
        check_bounds(self, 0.1, inf, "minutes")
        devices = self.fit.get("trainer", {}).get("devices", 1)
        require(
            not isinstance(devices, int) or devices <= 1,
            f"fit.trainer.devices is {devices}, but a run is one process. For several devices, use `render` and `fit`.",
        )
        if self.real and not self.camera and is_bag(self.real):
            object.__setattr__(self, "camera", self.real)
        require(self.real is None or self.camera, "camera is not set. Give the photos' camera file with --camera.")
