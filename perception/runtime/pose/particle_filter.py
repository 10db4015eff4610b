"""A mixture Kalman filter (Chen and Liu, 2000), or Rao-Blackwellized particle filter, over a part's pose.

The part switches between two motion models, at rest and at constant velocity. Each particle is one history of those
modes, and carries a Kalman filter for the pose and its velocity under that history. So the observations of a resting
part are averaged, a moving one is followed without lag, and an occluded one is extrapolated by those particles that
have not stopped.

The state has 12 dimensions: the position of the part's centre in diameters, a small rotation vector in radians that is
applied to a reference rotation, and the rates of both.
"""

from typing import NamedTuple

import cv2
import numpy as np

from perception.geometry.part import Part
from perception.geometry.poses import rigid, rotation_from_vector, transform
from perception.geometry.symmetry import nearest_symmetric_pose

_POSITION = slice(0, 3)
_ROTATION = slice(3, 6)
_POSE = slice(0, 6)
_VELOCITY = slice(6, 12)

_PARTICLE_COUNT = 48
_MODE_SWITCHES_PER_SECOND = 1.5

# Process noise, as standard deviations in the state's units.
_RESTING_DRIFT = 0.01  # Of a resting part's pose, over one second.
_VELOCITY_DRIFT = 3.0  # Of a moving part's velocity, over one second.
_INITIAL_VELOCITY_STD = 1.0

# Measurement noise, as the standard deviations of an observation with a confidence of 1.
_POSITION_STD = 0.008  # Diameters, in every direction.
_RELATIVE_DISTANCE_STD = 0.012  # Of the distance from the camera, along the line of sight.
_ROTATION_STD = 0.03  # Radians.
_CONFIDENCE_FLOOR = 0.1

_GATE = 45.0  # The largest squared Mahalanobis distance, in six dimensions, of an observation that is accepted.


class _Measurement(NamedTuple):
    mean: np.ndarray
    """(6,) the pose, as in the state."""
    covariance: np.ndarray
    """(6, 6)"""


def _motion_models(seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the transition matrices and the process noise covariances, each (2, 12, 12): at rest, then moving."""
    # For one coordinate and its rate. A moving part's acceleration is white noise.
    resting_transition = np.array([[1.0, 0], [0, 0]])
    resting_noise = np.array([[_RESTING_DRIFT**2 * seconds, 0], [0, 0]])
    moving_transition = np.array([[1, seconds], [0, 1]])
    moving_noise = _VELOCITY_DRIFT**2 * np.array([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]])
    transitions = np.kron(np.array([resting_transition, moving_transition]), np.eye(6))
    noises = np.kron(np.array([resting_noise, moving_noise]), np.eye(6))
    return transitions, noises


class ParticleFilter:
    """Filters a part's pose in a world frame in which it can be at rest, such as the arm's base frame.

    It starts from one observation, which is given as to `correct`.
    """

    def __init__(
        self,
        part: Part,
        world_from_part: np.ndarray,
        camera_position: np.ndarray,
        confidence: float,
        rng: np.random.Generator,
    ) -> None:
        self._part = part
        self._rng = rng
        self._reference_rotation = world_from_part[:3, :3]
        measurement = self._measure(world_from_part, camera_position, confidence)
        self._is_moving = np.arange(_PARTICLE_COUNT) % 4 == 0
        self._weights = np.full(_PARTICLE_COUNT, 1 / _PARTICLE_COUNT)
        self._means = np.zeros((_PARTICLE_COUNT, 12))
        self._means[:, _POSE] = measurement.mean
        self._covariances = np.zeros((_PARTICLE_COUNT, 12, 12))
        self._covariances[:, _POSE, _POSE] = measurement.covariance
        self._covariances[self._is_moving, _VELOCITY, _VELOCITY] = _INITIAL_VELOCITY_STD**2 * np.eye(6)

    @property
    def pose(self) -> np.ndarray:
        """The weighted mean of the particles, as `world_from_part` (4, 4)."""
        mean = self._weights @ self._means
        rotation = rotation_from_vector(mean[_ROTATION]) @ self._reference_rotation
        centre = mean[_POSITION] * self._part.diameter
        return rigid(rotation, centre - rotation @ self._part.centre)

    def sample_centre(self) -> np.ndarray:
        """Draws a particle by weight, and returns its centre (3,) in metres: a place to search for an occluded part."""
        return self._rng.choice(self._means[:, _POSITION], p=self._weights) * self._part.diameter

    def predict(self, seconds: float) -> None:
        """Resamples the particles, and advances them. Each splits in two: one keeps its mode, and one switches."""
        survivors = self._systematic_resample()
        switch_probability = (1 - np.exp(-2 * _MODE_SWITCHES_PER_SECOND * seconds)) / 2
        self._weights = np.repeat([1 - switch_probability, switch_probability], _PARTICLE_COUNT) / _PARTICLE_COUNT
        self._is_moving = np.concatenate([self._is_moving[survivors], ~self._is_moving[survivors]])
        parents = np.tile(survivors, 2)

        transition_by_mode, noise_by_mode = _motion_models(seconds)
        modes = self._is_moving.astype(int)
        transitions = transition_by_mode[modes]
        self._means = (transitions @ self._means[parents, :, None])[..., 0]
        self._covariances = transitions @ self._covariances[parents] @ transitions.mT + noise_by_mode[modes]

    def correct(self, world_from_part: np.ndarray, camera_position: np.ndarray, confidence: float) -> bool:
        """Updates the filter with a pose (4, 4) that was observed from `camera_position` (3,), in the world frame.

        Returns False, and changes nothing, if the observation is outside every particle's gate.
        """
        observed_pose = nearest_symmetric_pose(self._part, world_from_part, self.pose[:3, :3])
        measurement = self._measure(observed_pose, camera_position, confidence)
        innovations = (measurement.mean - self._means[:, _POSE])[..., None]
        innovation_covariances = self._covariances[:, _POSE, _POSE] + measurement.covariance
        precisions = np.linalg.inv(innovation_covariances)
        squared_mahalanobis = (innovations.mT @ precisions @ innovations)[:, 0, 0]
        if squared_mahalanobis.min() > _GATE:
            return False

        # Each particle is weighted by the likelihood of its innovation.
        _, log_determinants = np.linalg.slogdet(innovation_covariances)
        log_weights = np.log(self._weights + 1e-300) - (squared_mahalanobis + log_determinants) / 2
        self._weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))

        kalman_gains = self._covariances[..., _POSE] @ precisions
        self._means += (kalman_gains @ innovations)[..., 0]
        self._covariances -= kalman_gains @ self._covariances[:, _POSE]
        self._covariances = (self._covariances + self._covariances.mT) / 2  # Rounding would make them asymmetric.

        self._recentre_rotations()
        return True

    def _systematic_resample(self) -> np.ndarray:
        """Returns the indices of `_PARTICLE_COUNT` particles, drawn by weight."""
        quantiles = (np.arange(_PARTICLE_COUNT) + self._rng.random()) / _PARTICLE_COUNT
        return np.searchsorted(np.cumsum(self._weights)[:-1], quantiles)

    def _recentre_rotations(self) -> None:
        """Moves the mean rotation into the reference, so that the rotation vectors in the state stay small."""
        mean_rotation = self._weights @ self._means[:, _ROTATION]
        self._reference_rotation = rotation_from_vector(mean_rotation) @ self._reference_rotation
        self._means[:, _ROTATION] -= mean_rotation

    def _measure(self, world_from_part: np.ndarray, camera_position: np.ndarray, confidence: float) -> _Measurement:
        centre = transform(world_from_part, self._part.centre)
        rotation_vector, _ = cv2.Rodrigues(world_from_part[:3, :3] @ self._reference_rotation.T)
        mean = np.append(centre / self._part.diameter, rotation_vector[:, 0])

        covariance = np.diag(np.repeat([_POSITION_STD**2, _ROTATION_STD**2], 3))
        line_of_sight_std = _RELATIVE_DISTANCE_STD * (centre - camera_position) / self._part.diameter
        covariance[_POSITION, _POSITION] += np.outer(line_of_sight_std, line_of_sight_std)
        return _Measurement(mean, covariance / max(confidence, _CONFIDENCE_FLOOR) ** 3)
