"""The schema of policy.ckpt. In shapes, P is the number of dynamics parameters in `dynamics.PARAMETERS`."""

from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from torch import Tensor

from perception.encoder.checkpoint import StoredEncoder, VisuomotorBlueprint
from perception.formats.checkpoints import read_checkpoint, write_checkpoint
from perception.formats.model_metadata import StoredConfig, StoredPerceptionNoise, StoredWorkcell

CHECKPOINT_NAME = "policy.ckpt"


class StoredPPO(TypedDict):
    """What rsl_rl's `PPO.save` returns."""

    actor_state_dict: dict[str, Tensor]
    critic_state_dict: dict[str, Tensor]
    optimizer_state_dict: dict[str, Any]


class StoredBounds(TypedDict):
    """The state of adaptive domain randomization."""

    history: Tensor
    """(iterations, P, 2) the lower and upper bounds after each iteration of the policy's PPO."""
    now: Tensor
    """(P, 2) the present bounds."""
    tally: Tensor
    """(2, 2P) successes and episodes at each bound, since it was last judged."""


class StoredReplay(TypedDict):
    """The state of DAgger on rendered frames."""

    steps: Tensor
    """(steps, observation size + joints) each observation, followed by the expert's action."""
    optimizer: dict[str, Any]


class RunnerState(TypedDict):
    """How far training on state has come."""

    ppo: StoredPPO
    success: list[float]
    """Percent of the episodes in each iteration of the policy's PPO."""
    earlier_success: dict[str, list[float]]
    """The same for each other stage, by the stage's name."""
    teacher: StoredPPO | None
    """The privileged teacher, if there is one."""
    bounds: StoredBounds | None
    """None stands for a policy that was never randomized."""
    critic_warm_up: dict[str, int]
    """By PPO stage: the iterations for which a pretrained actor is frozen. More `iterations` do not change them."""
    replay: NotRequired[StoredReplay]
    """Only while that stage is under way."""


class InLoopState(TypedDict):
    """How far training with the encoder in the loop has come."""

    iterations: int
    correction: dict[str, Tensor]
    """The `state_dict` of `actor.Correction`."""
    usual_features: list[float]
    """The encoder's mean feature vector."""
    encoder: NotRequired[StoredEncoder]
    """The encoder, if it was fine-tuned."""


class StoredVisuomotorEncoder(TypedDict):
    """The keys of an encoder's checkpoint that `VisuomotorEncoder.rebuild` reads."""

    encoder: VisuomotorBlueprint
    state_dict: dict[str, Tensor]


class PixelSetup(TypedDict):
    """What only a pixel policy has."""

    encoder: StoredVisuomotorEncoder
    appearance: StoredConfig
    """The render config of the encoder's dataset."""
    errors: dict[str, Tensor]
    """The fields of `encoder_noise.EncoderErrors`."""


class TrainingInputs(TypedDict):
    """What identifies the files that a training reads, wherever they are."""

    encoder_sha256: str
    robot_sha256: str | None
    """None stands for a built-in arm."""
    camera: StoredConfig
    """The workcell's camera."""


class TrainingSetup(TrainingInputs):
    """All that is fixed before the first iteration."""

    kind: Literal["policy"]
    format_version: int
    config: StoredConfig
    mesh: str
    """The part, as `models.encode_mesh` writes it."""
    cell: StoredWorkcell | None
    """None stands for the built-in arm's workcell."""
    sight: StoredPerceptionNoise
    """The perception noise model, as measured on a pose encoder. It is empty for a pixel policy."""
    pixels: NotRequired[PixelSetup]


class PolicyCheckpoint(TrainingSetup, RunnerState):
    in_loop: NotRequired[InLoopState]


def read_policy_checkpoint(path: Path) -> PolicyCheckpoint:
    return cast(PolicyCheckpoint, read_checkpoint(path, "policy"))


def write_policy_checkpoint(path: Path, checkpoint: PolicyCheckpoint) -> None:
    """Also keeps a spare copy, since training resumes from this file."""
    write_checkpoint(path, dict(checkpoint), spare=True)
