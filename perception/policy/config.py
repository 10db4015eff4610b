"""What decides a policy's training."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from perception.formats.configs import check_bounds
from perception.robot.reach import Reach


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
    task: Reach = field(default_factory=Reach)
    ppo: PPOConfig = field(default_factory=PPOConfig)

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "seed")
        check_bounds(self, 1, inf, "iterations", "sight_frames")
