"""What decides a policy's training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, Literal

from perception.errors import require
from perception.formats.configs import build, check_bounds, merged
from perception.robot.config import CellConfig
from perception.robot.dynamics import RandomizationConfig
from perception.robot.tasks import Task
from perception.robot.tasks.reach import Reach

Memory = Literal["none", "history", "recurrent"]


@dataclass(frozen=True)
class PPOConfig:
    arms: int = 256
    """Environments stepped together."""
    steps_per_iteration: int = 16
    hidden: tuple[int, ...] = (128, 128)
    """Layer widths of the actor and the critic."""
    learning_rate: float = 1e-3
    """The first rate. PPO adapts it to hold each update's KL divergence."""
    discount: float = 0.9
    entropy: float = 0.002

    def __post_init__(self) -> None:
        check_bounds(self, 4, inf, "arms", "steps_per_iteration")
        check_bounds(self, 0, 1, "learning_rate", "discount", "entropy")


@dataclass(frozen=True)
class DistilConfig:
    teacher: Literal["none", "script", "privileged"] = "none"
    """Whom the actor imitates before PPO: the task's script, or a policy that is trained on the truth."""
    iterations: int = 150
    teacher_iterations: int = 200
    """Of the privileged teacher's own PPO, after it has imitated the script."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "iterations", "teacher_iterations")


@dataclass(frozen=True)
class InLoopConfig:
    """A last stage on rendered frames, in which the encoder's features join the actor's input."""

    encoder: Literal["none", "frozen", "fine_tuned"] = "none"
    iterations: int = 10
    episodes: int = 8
    """In each iteration."""
    checkpoint: Path | None = None
    """The encoder's, to fine-tune. By default, the best.ckpt from which its ONNX file was made."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "iterations", "episodes")


@dataclass(frozen=True)
class PolicyConfig:
    encoder: Path = Path("runs/dann/encoder.onnx")
    dataset: Path = Path("datasets/synthetic")
    """The encoder's dataset, for the part's mesh and the look of its scenes."""
    camera: Path | None = None
    """A camera file for the cell. Without it, a built-in 480x360 camera."""
    out: Path = Path("runs/reach")
    seed: int = 0
    iterations: int = 200
    sight_frames: int = 40
    """Rendered frames on which the encoder's errors are measured."""
    task: Task = field(default_factory=Reach)
    ppo: PPOConfig = field(default_factory=PPOConfig)
    cell: CellConfig = field(default_factory=CellConfig)
    randomization: RandomizationConfig = field(default_factory=RandomizationConfig)
    memory: Memory = "none"
    """The last few motions and actions as inputs, or a GRU. Either lets the policy adapt to the dynamics it meets."""
    distil: DistilConfig = field(default_factory=DistilConfig)
    in_loop: InLoopConfig = field(default_factory=InLoopConfig)
    start_from: Path | None = None
    """Another policy's checkpoint, whose actor this one continues from: on newly identified dynamics, say."""
    physics: Literal["auto", "batch", "warp"] = "auto"
    """`auto` is MuJoCo Warp where there is CUDA, and mujoco.batch elsewhere."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "seed")
        check_bounds(self, 1, inf, "iterations", "sight_frames")
        require(
            self.cell.control_hz in (None, self.task.control_hz),
            f"task.control_hz is {self.task.control_hz:g} and cell.control_hz is {self.cell.control_hz}. Give one.",
        )


def _section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return values[key] if isinstance(values.get(key), Mapping) else {}


def make_policy_config(values: Mapping[str, Any], source: str, prefix: str = "") -> PolicyConfig:
    """With the defaults that suit the task and the cell. A user's own robot gets randomization and memory."""
    kind, cell = Task.variant(_section(values, "task")), _section(values, "cell")
    defaults: dict[str, Any] = {"out": f"runs/{kind.name}"}
    if cell.get("robot"):
        defaults |= {"randomization": {"mode": "adaptive"}, "memory": "history", "iterations": 400}
    if cell.get("control_hz"):
        defaults["task"] = {"control_hz": cell["control_hz"]}
    return build(PolicyConfig, merged(merged(defaults, kind.training()), values), source, prefix)
