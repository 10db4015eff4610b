"""The config of `run` and `demo`."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, Literal

from perception.errors import require
from perception.formats.bags import is_bag
from perception.formats.configs import check_bounds
from perception.render.config import RenderConfig
from perception.robot.tasks import get_task_class

Overrides = dict[str, Any]
"""Nested keys of a stage's own config, as the user gave them. `stage_configs` checks them and adds the defaults."""


@dataclass(frozen=True)
class Counts:
    """How much work each stage does. A count that is None is planned from `minutes` and the machine's speed."""

    frames: int | None = None
    """Renders in the dataset."""
    steps: int | None = None
    """Training steps of the encoder."""
    photos: int | None = None
    """The most unlabelled photos that are used."""
    policy_iterations: int | None = None
    """Of PPO. With pixels, fewer than `policy.iterations` shorten the other stages of training in proportion."""
    episodes: int | None = None
    """Rendered episodes on which the policy is scored."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "steps", "photos", "policy_iterations")
        check_bounds(self, 2, inf, "frames", "episodes")


@dataclass(frozen=True)
class RunConfig:
    real: Path | None = None
    """Unlabelled photos. Without them, the held-out simulated camera takes some."""
    camera: Path | None = None
    """The photos' intrinsics."""
    minutes: float = 30.0
    task: str = "reach"
    """A built-in task's name, your own as module:Class, or none."""
    counts: Counts = field(default_factory=Counts)
    render: RenderConfig = field(default_factory=RenderConfig)
    fit: Overrides = field(default_factory=dict)
    """Keys of a `fit` config. The run sets the paths and the steps; `data.real: null` trains source-only."""
    policy: Overrides = field(default_factory=dict)
    """Keys of a `policy` config, likewise."""
    observation: Literal["pose", "pixels"] = "pose"
    """What the policy reads: the part's pose from a pose encoder, or whole frames through a visuomotor encoder."""
    preset: Literal["small", "base", "large"] = "small"
    """The size of model and data. The command line turns it into defaults for `render`, `fit` and `policy`."""

    def __post_init__(self) -> None:
        if self.has_policy:
            get_task_class(self.task)
        require(self.render.camera is None, "render.camera is set, but a run takes the photos' camera. Leave it out.")
        require(
            self.policy.get("observation", self.observation) == self.observation,
            "policy.observation differs from observation. Leave it out, and give --observation.",
        )
        if self.reads_pixels:
            require(
                self.inputs == "rgb" or self.real,
                f"fit.data.inputs is {self.inputs}, but a demo's photos have no depth. Give --real to `sim2real run`.",
            )
            require(not self.render.more_meshes, "--observation pixels draws one part. Give one --mesh.")
            require(
                self.render.scene.part.instances[1] == 1, "--observation pixels draws one copy. Leave out --instances."
            )
            require(not self.render.clutter_meshes, "--observation pixels has its own clutter. Leave out --clutter.")
            require(not self.render.robot, "render.robot is set, but pixels show the workcell's arm. Give --robot.")
        else:
            require(
                self.inputs == "rgb" or (not self.has_policy and self.real),
                f"fit.data.inputs is {self.inputs}, but the simulated workcell has no depth. "
                "Give --real and --task none.",
            )
        check_bounds(self, 0.1, inf, "minutes")
        devices = self._fit_value("trainer.devices", default=1)
        require(
            not isinstance(devices, int) or devices <= 1,
            f"fit.trainer.devices is {devices}, but a run is one process. For several devices, use `render` and `fit`.",
        )
        if self.real and not self.camera and is_bag(self.real):
            object.__setattr__(self, "camera", self.real)
        require(self.real is None or self.camera, "camera is not set. Give the photos' camera file with --camera.")

    @property
    def has_policy(self) -> bool:
        return self.task != "none"

    @property
    def reads_pixels(self) -> bool:
        return self.observation == "pixels"

    @property
    def source_only(self) -> bool:
        return self._fit_value("data.real", default="") is None

    @property
    def inputs(self) -> str:
        """What the encoder sees: rgb, depth or rgbd."""
        return self._fit_value("data.inputs", default="rgb")

    @property
    def pretrained(self) -> bool:
        """Whether the encoder starts from downloaded weights."""
        return self._fit_value("model.network.pretrained", default=True)

    @property
    def decoder_width(self) -> int | None:
        """None if it is left at the network's default."""
        return self._fit_value("model.network.width", default=None)

    def _fit_value(self, dotted_key: str, default: object) -> Any:
        """One of the `fit` overrides. Building the whole config would import the classes that it names."""
        value = self.fit
        for key in dotted_key.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value
