"""The pose that a policy acts on between camera frames."""

import numpy as np

_HALF_LIFE = 3.0  # Seconds in which a held sighting's standing halves.
_SLACK = 0.9  # A new sighting may be a little less confident, so that a part that moves is followed.
MAX_AGE = 5.0


class HeldPose:
    """The best recent sighting for each of `count` robots. The arm often hides the part as it closes in."""

    def __init__(self, count: int, feature_count: int = 0) -> None:
        self.features = np.zeros((count, feature_count))
        """The encoder's, of the held sighting, for a policy that reads them."""
        self.base_from_part = np.tile(np.eye(4), (count, 1, 1))
        self.confidence = np.zeros(count)
        """0 until the part has been seen."""
        self.age = np.zeros(count)
        """Seconds since the held sighting."""

    def forget(self, which: np.ndarray | slice = slice(None)) -> None:
        self.base_from_part[which], self.confidence[which], self.age[which] = np.eye(4), 0, 0
        self.features[which] = 0

    def wait(self, seconds: float) -> None:
        self.age += seconds
        self.forget(self.age > MAX_AGE)

    def offer(
        self, which: np.ndarray, base_from_part: np.ndarray, confidence: np.ndarray, features: np.ndarray | None = None
    ) -> None:
        """Sightings (n, 4, 4) and (n,) for the robots `which` (n,). A confidence of 0 is a miss."""
        better = confidence > _SLACK * self.confidence[which] * 0.5 ** (self.age[which] / _HALF_LIFE)
        taken = which[better]
        self.base_from_part[taken], self.confidence[taken] = base_from_part[better], confidence[better]
        self.age[taken] = 0
        if features is not None:
            self.features[taken] = features[better]

    def policy_inputs(self, joint_positions: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs of policy.onnx, given joints (count, J) in radians."""
        inputs = {
            "base_from_part": self.base_from_part,
            "confidence": self.confidence,
            "age": self.age,
            "joint_positions": joint_positions,
        } | ({"features": self.features} if self.features.size else {})
        return {name: np.array(value, np.float32) for name, value in inputs.items()}
