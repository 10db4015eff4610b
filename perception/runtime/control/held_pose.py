"""The pose that a policy acts on between camera frames, in training and on the robot alike."""

import numpy as np

MAX_AGE = 5.0
"""Seconds after which a pose observation is forgotten."""

_HALF_LIFE = 3.0  # Seconds in which the confidence that is needed to replace the held pose halves.
_REPLACEMENT_RATIO = 0.9  # A slightly less confident observation still wins, so that a part that moves is followed.


class HeldPose:
    """Holds the best recent pose observation for each of `count` robots.

    The newest is not always the best, because the arm often occludes the part as it closes in.
    """

    def __init__(self, count: int, feature_count: int = 0) -> None:
        self.base_from_part = np.tile(np.eye(4), (count, 1, 1))
        """(count, 4, 4)"""
        self.confidence = np.zeros(count)
        """(count,) It is 0 where no pose is held."""
        self.age = np.zeros(count)
        """(count,) seconds since the observation."""
        self.features = np.zeros((count, feature_count))
        """(count, feature_count) the encoder's features for the observation, for a policy that reads them."""

    def forget(self, env_ids: np.ndarray | slice = slice(None)) -> None:
        """Drops the poses of the robots that the indices or the boolean mask select. The default is all."""
        self.base_from_part[env_ids] = np.eye(4)
        self.confidence[env_ids] = 0
        self.age[env_ids] = 0
        self.features[env_ids] = 0

    def wait(self, seconds: float) -> None:
        """Ages the held poses, and drops those that pass `MAX_AGE`."""
        self.age += seconds
        self.forget(self.age > MAX_AGE)

    def update(
        self,
        env_ids: np.ndarray,
        base_from_part: np.ndarray,
        confidence: np.ndarray,
        features: np.ndarray | None = None,
    ) -> None:
        """Replaces each held pose by a new observation, if that is confident enough.

        Args:
            env_ids: (n,) the robots that have an observation.
            base_from_part: (n, 4, 4) the observed poses.
            confidence: (n,) each estimate's inlier score, which occlusion lowers. It is 0 where none was detected.
            features: (n, feature_count)
        """
        decay = 0.5 ** (self.age[env_ids] / _HALF_LIFE)
        accepted = confidence > _REPLACEMENT_RATIO * self.confidence[env_ids] * decay
        updated_ids = env_ids[accepted]
        self.base_from_part[updated_ids] = base_from_part[accepted]
        self.confidence[updated_ids] = confidence[accepted]
        self.age[updated_ids] = 0
        if features is not None:
            self.features[updated_ids] = features[accepted]

    def policy_inputs(self, joint_positions: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the inputs of policy.onnx by name, as float32 copies, for joint positions (count, J) in radians."""
        inputs = {
            "base_from_part": self.base_from_part,
            "confidence": self.confidence,
            "age": self.age,
            "joint_positions": joint_positions,
        }
        if self.features.size:
            inputs["features"] = self.features
        return {name: np.array(value, np.float32) for name, value in inputs.items()}
