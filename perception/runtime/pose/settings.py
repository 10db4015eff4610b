"""What an encoder stores about the steps that follow its network."""

from dataclasses import dataclass
from typing import Self

from perception.errors import require
from perception.formats.model_metadata import StoredEstimatorSettings

CURRENT_VERSION = 3
LAST_VERSION_WITHOUT_INSTANCE_MASKS = 2


@dataclass(frozen=True)
class EstimatorSettings:
    version: int = 1
    """Of those steps. An encoder keeps the version that it was trained with, since its policy reads the confidence.

    Given depth, version 1 fits the pose to the depth alone, and later ones to both images. From version 3, the network
    predicts instance masks, which place the correspondences and guide the contour fit.
    """
    distance_scales: tuple[float, ...] = ()
    """For each part, the factor from the distance that colour gives to the one that depth measured. Or empty."""
    confidence_weights: tuple[tuple[float, ...], ...] = ()
    """For each part, the logistic regression from `confidence.pose_evidence` to the confidence. Or empty."""

    @property
    def has_instance_masks(self) -> bool:
        return self.version > LAST_VERSION_WITHOUT_INSTANCE_MASKS

    def to_stored(self) -> StoredEstimatorSettings:
        stored: StoredEstimatorSettings = {"version": self.version, "distance_scales": list(self.distance_scales)}
        if self.confidence_weights:
            stored["confidence_weights"] = [list(weights) for weights in self.confidence_weights]
        return stored

    @classmethod
    def from_stored(cls, stored: StoredEstimatorSettings) -> Self:
        require(stored["version"] <= CURRENT_VERSION, "The encoder is from a later release. Upgrade this package.")
        confidence_weights = tuple(map(tuple, stored.get("confidence_weights", [])))
        return cls(stored["version"], tuple(stored["distance_scales"]), confidence_weights)
