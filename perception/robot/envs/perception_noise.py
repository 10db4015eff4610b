"""How a simulated robot sees the part: through the encoder itself, or through its measured errors, replayed."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy.spatial.transform import Rotation

from perception.formats.model_metadata import StoredPerceptionNoise
from perception.robot.envs.environment import Environment

FAR, NEAR, RAISED = 0, 1, 2
_NEAR = 1.5  # Diameters between the tool and the part.
_RAISED = 0.01  # Metres.


class PoseObservations(NamedTuple):
    base_from_part: np.ndarray
    """(n, 4, 4), by the calibration that the robot believes."""
    confidence: np.ndarray
    """(n,), 0 where the part was missed."""
    features: np.ndarray | None = None


class PoseSource(Protocol):
    @property
    def feature_count(self) -> int: ...

    def observe(
        self, environment: Environment, which: np.ndarray, believed: np.ndarray, rng: np.random.Generator
    ) -> PoseObservations:
        """In the cells `which` (n,), whose robots believe that their `base_from_camera` is (n, 4, 4)."""


def situations(environment: Environment) -> np.ndarray:
    """(N,). The hand hides a part that it is near, and one in the air cannot be set on the table."""
    near = np.linalg.norm(environment.centres - environment.base_from_tool[:, :3, 3], axis=1)
    return np.where(environment.clearance > _RAISED, RAISED, near < _NEAR * environment.workcell.part.diameter)


@dataclass(frozen=True)
class PerceptionNoiseModel:
    """By default, sight is perfect."""

    errors: np.ndarray = field(default_factory=lambda: np.zeros((1, 3)))
    """(M, 3) of the part's centre in the base frame, metres."""
    confidences: np.ndarray = field(default_factory=lambda: np.ones(1))
    """(M,), 0 where the part was missed."""
    turns: np.ndarray | None = None
    """(M, 3) errors of rotation, as vectors in the part's frame."""
    situations: np.ndarray | None = None
    """(M,) in which each was measured."""
    feature_count: int = 0

    @classmethod
    def from_stored(cls, values: StoredPerceptionNoise) -> Self:
        """From lists, or from tensors."""
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in values.items()}
        return cls(**arrays)

    def to_stored(self) -> StoredPerceptionNoise:
        stored: Any = {name: value.tolist() for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return stored

    def _picks(self, environment: Environment, which: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        picks = rng.integers(len(self.errors), size=len(which))
        if self.situations is not None:
            now = situations(environment)[which]
            for situation in np.unique(self.situations):
                picks[now == situation] = rng.choice(
                    np.flatnonzero(self.situations == situation), sum(now == situation)
                )
        return picks

    def observe(
        self, environment: Environment, which: np.ndarray, believed: np.ndarray, rng: np.random.Generator
    ) -> PoseObservations:
        """The sign of each error is random, so that the policy cannot learn a bias which real photos will not have."""
        workcell, picks, seen = (
            environment.workcell,
            self._picks(environment, which, rng),
            environment.base_from_part[which],
        )
        signs = rng.choice([-1, 1], (len(picks), 1))
        if self.turns is not None:
            seen[:, :3, :3] = seen[:, :3, :3] @ Rotation.from_rotvec(self.turns[picks] * signs).as_matrix()
        seen[:, :3, 3] = (
            environment.centres[which] + self.errors[picks] * signs - seen[:, :3, :3] @ workcell.part.centre
        )
        true = workcell.base_from_mount(environment.joints[which]) @ workcell.mount_from_camera
        return PoseObservations(believed @ np.linalg.solve(true, seen), self.confidences[picks])
