"""A particle filter over a part's pose.

Each particle is a history of resting and moving, and carries a Kalman filter for the pose and its velocity under that
history (Chen and Liu's mixture Kalman filter, 2000). So a resting part's sightings are averaged, a moving one is
followed without lag, and a hidden one is carried on by those particles that have not stopped.
"""

import cv2
import numpy as np

from perception.geometry.part import Part
from perception.geometry.poses import rigid, rotation_from_vector, transform

# The state is the centre in diameters, a small turn in radians, and the rates of both.
_COUNT = 48
_SWITCHES_PER_SECOND = 1.5
_CREEP = 0.01  # Of a resting part, over a second.
_SHOVE = 3.0  # By which a moving part's rates change over a second.
_FIRST_RATE = 1.0
_SIDEWAYS, _LENGTHWAYS, _TURN = 0.008, 0.012, 0.03  # A sure sighting's errors: diameters, of its distance, radians.
_GATE = 45.0  # Squared deviations, in six dimensions.
_POSE, _RATE = slice(0, 6), slice(6, 12)


class ParticleFilter:
    """In a world frame in which the part rests, such as the arm's base."""

    def __init__(
        self, part: Part, world_from_part: np.ndarray, eye: np.ndarray, confidence: float, rng: np.random.Generator
    ) -> None:
        """Starts from a sighting, taken from the point `eye` (3,)."""
        self._part, self._rng, self._rotation = part, rng, world_from_part[:3, :3]
        seen, noise = self._measured(world_from_part, eye, confidence)
        self._moving = np.arange(_COUNT) % 4 == 0
        self._means = np.tile(np.append(seen, np.zeros(6)), (_COUNT, 1))
        self._covariances = np.zeros((_COUNT, 12, 12))
        self._covariances[:, _POSE, _POSE] = noise
        self._covariances[self._moving, _RATE, _RATE] = _FIRST_RATE**2 * np.eye(6)
        self._weights = np.full(_COUNT, 1 / _COUNT)

    @property
    def pose(self) -> np.ndarray:
        """`world_from_part` (4, 4), the particles' mean."""
        mean = self._weights @ self._means
        rotation = rotation_from_vector(mean[3:6]) @ self._rotation
        return rigid(rotation, mean[:3] * self._part.diameter - rotation @ self._part.centre)

    def likely_centre(self) -> np.ndarray:
        """(3,) of one particle, drawn by weight: a place to look for a hidden part."""
        return self._rng.choice(self._means[:, :3], p=self._weights) * self._part.diameter

    def predict(self, seconds: float) -> None:
        """Each particle is split, into one that goes on as it was and one that starts or stops."""
        picks = np.searchsorted(np.cumsum(self._weights)[:-1], (np.arange(_COUNT) + self._rng.random()) / _COUNT)
        switch = (1 - np.exp(-2 * _SWITCHES_PER_SECOND * seconds)) / 2
        self._weights = np.repeat([1 - switch, switch], _COUNT) / _COUNT
        self._moving = np.concatenate([self._moving[picks], ~self._moving[picks]])
        motion, noise = np.zeros((2, 2, 2)), np.zeros((2, 2, 2))
        motion[0, 0, 0], noise[0, 0, 0] = 1, _CREEP**2 * seconds
        motion[1] = np.array([[1, seconds], [0, 1]])
        noise[1] = _SHOVE**2 * np.array([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]])
        motion, noise = (np.kron(it, np.eye(6))[self._moving.astype(int)] for it in (motion, noise))
        picks = np.tile(picks, 2)
        self._means = (motion @ self._means[picks, :, None])[..., 0]
        self._covariances = motion @ self._covariances[picks] @ motion.mT + noise

    def correct(self, world_from_part: np.ndarray, eye: np.ndarray, confidence: float) -> bool:
        """Takes in a sighting. False, with nothing changed, if no particle can explain it."""
        twins = world_from_part @ self._part.symmetries
        nearest = twins[np.einsum("nij,ij->n", twins[:, :3, :3], self.pose[:3, :3]).argmax()]
        seen, noise = self._measured(nearest, eye, confidence)
        surprises, spreads = (seen - self._means[:, _POSE])[..., None], self._covariances[:, _POSE, _POSE] + noise
        precisions = np.linalg.inv(spreads)
        distances = (surprises.mT @ precisions @ surprises)[:, 0, 0]
        if distances.min() > _GATE:
            return False
        evidence = np.log(self._weights + 1e-300) - (distances + np.linalg.slogdet(spreads)[1]) / 2
        self._weights = np.exp(evidence - np.logaddexp.reduce(evidence))
        gains = self._covariances[..., _POSE] @ precisions
        self._means += (gains @ surprises)[..., 0]
        self._covariances -= gains @ self._covariances[:, _POSE]
        self._covariances = (self._covariances + self._covariances.mT) / 2
        turn = self._weights @ self._means[:, 3:6]  # Moved into the reference, so that the turns stay small.
        self._rotation = rotation_from_vector(turn) @ self._rotation
        self._means[:, 3:6] -= turn
        return True

    def _measured(self, pose: np.ndarray, eye: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """A sighting as the state's first half (6,), and its covariance (6, 6)."""
        centre = transform(pose, self._part.centre)
        sight = _LENGTHWAYS * (centre - eye) / self._part.diameter
        noise = np.diag(np.repeat([_SIDEWAYS**2, _TURN**2], 3))
        noise[:3, :3] += np.outer(sight, sight)
        turn = cv2.Rodrigues(pose[:3, :3] @ self._rotation.T)[0][:, 0]
        return np.append(centre / self._part.diameter, turn), noise / max(confidence, 0.1) ** 3
