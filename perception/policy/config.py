"""The config of a policy's training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from perception.errors import require
from perception.formats.configs import build, check_bounds, merged
from perception.formats.migrations import current_keys
from perception.robot.config import WorkcellConfig
from perception.robot.sim.dynamics import RandomizationConfig
from perception.robot.tasks import Task
from perception.robot.tasks.reach import Reach

if TYPE_CHECKING:
    from perception.robot.model.workcell import Workcell

Memory = Literal["none", "history", "recurrent"]
Observation = Literal["pose", "pixels"]

_MIN_PIXEL_CAMERA_HZ = 10
_PIXEL_DEFAULTS = {
    "encoder": "runs/dann/best.ckpt",
    "iterations": 60,
    "ppo": {"num_envs": 128},
    "memory": "history",
    "distil": {"teacher": "script"},
    "randomization": {"mode": "fixed"},
}


@dataclass(frozen=True)
class PPOConfig:
    num_envs: int = 256
    """Environments stepped together, in each process."""
    num_steps_per_env: int = 16
    """Control steps that each environment takes in one iteration."""
    hidden: tuple[int, ...] = (128, 128)
    """Layer widths of the actor and the critic."""
    learning_rate: float = 1e-3
    """The initial rate. PPO adapts it to keep each update's KL divergence near a target."""
    gamma: float = 0.9
    """The discount factor."""
    entropy: float = 0.002
    """The weight of the entropy bonus."""
    critic_warm_up: int | None = None
    """Iterations for which a pretrained actor is frozen while its critic learns. By default 20, or half if fewer."""

    def __post_init__(self) -> None:
        check_bounds(self, 4, inf, "num_envs", "num_steps_per_env")
        check_bounds(self, 0, 1, "learning_rate", "gamma", "entropy")
        check_bounds(self, 0, inf, "critic_warm_up")


@dataclass(frozen=True)
class DistilConfig:
    """Imitation by DAgger, before PPO."""

    teacher: Literal["none", "script", "privileged"] = "none"
    """Whom the actor imitates: the task's scripted expert, or a policy trained on privileged observations."""
    iterations: int = 150
    """Of each DAgger stage."""
    teacher_iterations: int = 200
    """Of the privileged teacher's own PPO, after it has imitated the scripted expert."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "iterations", "teacher_iterations")


@dataclass(frozen=True)
class InLoopConfig:
    """A last stage on rendered frames, in which the encoder's features join the actor's input."""

    encoder: Literal["none", "frozen", "fine_tuned"] = "none"
    """Whether the encoder's own weights learn too. `none` leaves the stage out."""
    iterations: int = 10
    episodes: int = 8
    """In each iteration."""
    checkpoint: Path | None = None
    """The encoder's checkpoint, to fine-tune. By default, the best.ckpt from which its ONNX file was made."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "iterations", "episodes")


@dataclass(frozen=True)
class PixelConfig:
    """The stages of a pixel policy's training that render frames and run the encoder on them."""

    noise_episodes: int = 48
    """Episodes of the scripted expert on which the encoder's errors are measured."""
    imitation_iterations: int = 20
    """Of DAgger on rendered frames. It follows DAgger on the perception noise model."""
    ppo_iterations: int = 0
    """Of PPO on rendered frames. It follows PPO on the perception noise model, and needs a GPU to gain much."""
    num_envs: int = 16
    """Environments that are rendered together, in each process."""
    num_steps_per_env: int = 40
    """Control steps that each of them takes in one iteration."""
    features: Literal["geometric", "all"] = "geometric"
    """Whether the actor reads only the encoder's points, widths and presence, or its whole feature vector too."""
    start_presence: float = 0.5
    """The arm holds still until the encoder gives the part more than this probability of being in a frame."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "imitation_iterations", "ppo_iterations")
        check_bounds(self, 1, inf, "noise_episodes")
        check_bounds(self, 0.1, 0.99, "start_presence")
        check_bounds(self, 4, inf, "num_envs", "num_steps_per_env")


@dataclass(frozen=True)
class PolicyConfig:
    encoder: Path = Path("runs/dann/encoder.onnx")
    """The pose encoder's ONNX file. With pixels, the visuomotor encoder's best.ckpt, or the ONNX file beside it."""
    dataset: Path = Path("datasets/synthetic")
    """The encoder's dataset, for the part's mesh and the appearance of its scenes."""
    camera: Path | None = None
    """A camera file for the workcell. Without it, a built-in 480x360 camera."""
    out: Path = Path("runs/reach")
    seed: int = 0
    iterations: int = 200
    """Of the policy's PPO."""
    perception_noise_frames: int = 40
    """Rendered frames on which the encoder's errors are measured."""
    task: Task = field(default_factory=Reach)
    ppo: PPOConfig = field(default_factory=PPOConfig)
    workcell: WorkcellConfig = field(default_factory=WorkcellConfig)
    randomization: RandomizationConfig = field(default_factory=RandomizationConfig)
    memory: Memory = "none"
    """The last few motions and actions as inputs, or a GRU. Either lets the policy adapt to the dynamics it meets."""
    distil: DistilConfig = field(default_factory=DistilConfig)
    in_loop: InLoopConfig = field(default_factory=InLoopConfig)
    start_from: Path | None = None
    """Another policy's checkpoint, whose actor this one continues from: on newly identified dynamics, say."""
    physics: Literal["auto", "batch", "warp"] = "auto"
    """`auto` is mujoco.batch, unless there is CUDA and MuJoCo Warp measures faster on it."""
    observation: Observation = "pose"
    """What the policy reads: the part's estimated pose, or camera frames through a visuomotor encoder."""
    pixels: PixelConfig = field(default_factory=PixelConfig)
    videos: int = 2
    """Episodes of each stage that are written to videos/, evenly spaced."""
    sensor_dropout: float = 0.2
    """The probability that each of `workcell.sensors`, and each of several cameras, fails in a training episode."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "seed", "videos")
        check_bounds(self, 0, 1, "sensor_dropout")
        require(
            self.observation == "pixels" or not self.workcell.sensors.depth,
            "workcell.sensors.depth is for a pixel policy. A pose policy's tracker uses depth wherever there is any.",
        )
        check_bounds(self, 1, inf, "iterations", "perception_noise_frames")
        require(
            self.workcell.control_hz in (None, self.task.control_hz),
            f"task.control_hz is {self.task.control_hz:g} and workcell.control_hz is {self.workcell.control_hz}. "
            "Give one.",
        )
        if self.observation == "pixels":
            require(
                self.in_loop.encoder == "none",
                "in_loop.encoder is for a pose policy. With pixels, set pixels.imitation_iterations instead.",
            )
            require(
                self.memory != "recurrent",
                "memory is recurrent, but a pixel policy has its own memory of the part. Use history or none.",
            )

    def for_workcell(self, workcell: "Workcell") -> "PolicyConfig":
        """With the defaults that depend on the arm's servos."""
        return replace(self, randomization=self.randomization.centred_on(workcell.arm.servos["delay"]))

    @property
    def imitates(self) -> bool:
        """Whether the actor imitates a teacher before its PPO."""
        return self.distil.teacher != "none" and self.start_from is None

    @property
    def rendered_frames(self) -> int:
        """About how many frames of each camera a pixel policy's training renders and encodes."""
        pixels = self.pixels
        iterations = pixels.ppo_iterations + (pixels.imitation_iterations if self.imitates else 0)
        steps = pixels.noise_episodes * self.task.steps + iterations * pixels.num_envs * pixels.num_steps_per_env
        return steps // self.task.steps_per_frame


def make_policy_config(values: Mapping[str, Any], source: str, prefix: str = "") -> PolicyConfig:
    """Builds a config from a user's values, over the defaults that suit the task and the workcell.

    Args:
        values: Nested keys, as in a YAML file, in the current or the stored spelling.
        source: Where the values came from, for messages.
        prefix: What comes before each key in messages, such as "policy.".
    """
    values = current_keys(values, "policy")
    task_class = Task.variant(_section(values, "task"))
    workcell_values = _section(values, "workcell")

    defaults: dict[str, Any] = {"out": f"runs/{task_class.name}"}
    if workcell_values.get("robot"):
        # The model of a user's own robot is only roughly right, so the policy must cope with other dynamics.
        defaults |= {"randomization": {"mode": "adaptive"}, "memory": "history", "iterations": 400}
    if workcell_values.get("control_hz"):
        defaults["task"] = {"control_hz": workcell_values["control_hz"]}
    defaults = merged(defaults, current_keys(task_class.training_defaults(), "policy"))
    if values.get("observation") == "pixels":
        defaults = merged(defaults, _PIXEL_DEFAULTS)
    config = build(PolicyConfig, merged(defaults, values), source, prefix)
    if config.memory != "none" and "actions" not in _section(values, "task"):
        # Integrating needs a `state` input, which the ONNX file of a policy without memory does not have.
        config = replace(config, task=replace(config.task, actions="integrated"))
    if config.observation == "pixels" and "camera_hz" not in _section(values, "task"):
        # Frames come at whole control steps, so this is the lowest such rate that is fast enough.
        control_hz = config.task.control_hz
        camera_hz = control_hz / (control_hz // _MIN_PIXEL_CAMERA_HZ)
        config = replace(config, task=replace(config.task, camera_hz=camera_hz))
    return config


def _section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The nested keys under `key`. Anything else there counts as empty, and `build` reports it."""
    section = values.get(key)
    return section if isinstance(section, Mapping) else {}
