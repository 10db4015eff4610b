"""Sources of the part's pose for a simulated robot, and the one that replays an encoder's measured errors.

Rendering and running the encoder are too slow for PPO on a CPU, so training mostly uses the perception noise model.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.spatial.transform import Rotation

from perception.formats.model_metadata import StoredPerceptionNoise
from perception.robot.envs.environment import Environment

_NEAR_DISTANCE = 1.5  # Between the tool and the part, in part diameters.
_RAISED_HEIGHT = 0.01  # Metres between the table and the part.


class Situation(IntEnum):
    """The phases of a grasp, in each of which pose estimates have different errors. Files store these numbers."""

    FAR = 0
    """The hand is far from the part."""
    NEAR = 1
    """The hand is near the part, and may occlude it."""
    RAISED = 2
    """The part is in the air, so that its pose cannot be projected onto the table."""


def current_situations(environment: Environment) -> np.ndarray:
    """The `Situation` (N,) of each environment, as integers."""
    distances = np.linalg.norm(environment.part_centres - environment.base_from_tool[:, :3, 3], axis=1)
    situations = np.full(environment.num_envs, Situation.FAR.value)
    situations[distances < _NEAR_DISTANCE * environment.workcell.part.diameter] = Situation.NEAR
    situations[environment.part_clearance > _RAISED_HEIGHT] = Situation.RAISED
    return situations


class PoseObservations(NamedTuple):
    """One observation of the part's pose in each of n environments."""

    base_from_part: np.ndarray
    """(n, 4, 4), by the robot's own hand-eye calibration, which may be wrong."""
    confidence: np.ndarray
    """(n,), which is 0 where the part was not detected."""
    features: np.ndarray | None = None
    """(n, F) from the encoder, for a policy that reads them."""

    def select(self, mask: np.ndarray) -> "PoseObservations":
        """The observations at which `mask` (n,) is true."""
        features = None if self.features is None else self.features[mask]
        return PoseObservations(self.base_from_part[mask], self.confidence[mask], features)


class PoseSource(Protocol):
    """What takes the place of the camera and the pose estimator in simulation."""

    @property
    def feature_count(self) -> int:
        """F, the length of an observation's features. It is 0 if there are none."""

    def observe(
        self, environment: Environment, env_ids: np.ndarray, base_from_camera: np.ndarray, rng: np.random.Generator, /
    ) -> PoseObservations:
        """Observes the part in the environments `env_ids` (n,).

        `base_from_camera` (n, 4, 4) is where each robot takes its camera to be, from its calibration and its readings.
        """


@dataclass(frozen=True)
class PerceptionNoiseModel:
    """A `PoseSource` that adds one of M measured errors to the true pose. With its defaults, perception is perfect."""

    errors: np.ndarray = field(default_factory=lambda: np.zeros((1, 3)))
    """(M, 3) of the part's centre, in metres in the base frame."""
    confidences: np.ndarray = field(default_factory=lambda: np.ones(1))
    """(M,), which are 0 where the part was not detected."""
    rotation_errors: np.ndarray | None = None
    """(M, 3) rotation vectors, in the part's frame. Without them, rotations are exact."""
    situations: np.ndarray | None = None
    """(M,) the `Situation` in which each error was measured. Without them, any error may occur at any time."""

    @property
    def feature_count(self) -> int:
        return 0

    @classmethod
    def from_stored(cls, values: StoredPerceptionNoise) -> Self:
        """The values may be lists or tensors."""
        arrays = {key: np.asarray(value) for key, value in values.items()}
        if not arrays:
            return cls()
        return cls(arrays["errors"], arrays["confidences"], arrays.get("turns"), arrays.get("situations"))

    def to_stored(self) -> StoredPerceptionNoise:
        stored: StoredPerceptionNoise = {"errors": self.errors.tolist(), "confidences": self.confidences.tolist()}
        if self.rotation_errors is not None:
            stored["turns"] = self.rotation_errors.tolist()
        if self.situations is not None:
            stored["situations"] = self.situations.tolist()
        return stored

    def observe(
        self, environment: Environment, env_ids: np.ndarray, base_from_camera: np.ndarray, rng: np.random.Generator
    ) -> PoseObservations:
        workcell = environment.workcell
        samples = self._sample_indices(environment, env_ids, rng)
        # Each error gets a random sign, so that the policy cannot learn a bias that real photos will not have.
        signs = rng.choice([-1, 1], (len(samples), 1))

        noisy_poses = environment.base_from_part[env_ids]
        if self.rotation_errors is not None:
            rotation_errors = Rotation.from_rotvec(self.rotation_errors[samples] * signs).as_matrix()
            noisy_poses[:, :3, :3] = noisy_poses[:, :3, :3] @ rotation_errors
        noisy_centres = environment.part_centres[env_ids] + self.errors[samples] * signs
        noisy_poses[:, :3, 3] = noisy_centres - noisy_poses[:, :3, :3] @ workcell.part.centre

        # The pose is measured from where the camera really is, and is then placed by where the robot takes it to be.
        true_base_from_camera = workcell.base_from_mount(environment.joints[env_ids]) @ workcell.mount_from_camera
        camera_from_part = np.linalg.solve(true_base_from_camera, noisy_poses)
        return PoseObservations(base_from_camera @ camera_from_part, self.confidences[samples])

    def _sample_indices(self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Chooses a measurement (n,) for each environment, from those in the same situation if there are any."""
        samples = rng.integers(len(self.errors), size=len(env_ids))
        if self.situations is None:
            return samples
        env_situations = current_situations(environment)[env_ids]
        for situation in np.unique(self.situations):
            candidates = np.flatnonzero(self.situations == situation)
            in_situation = env_situations == situation
            samples[in_situation] = rng.choice(candidates, np.count_nonzero(in_situation))
        return samples
