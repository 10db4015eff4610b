"""What an encoder stores about the steps that follow its network."""

from dataclasses import dataclass
from typing import Self

from perception.errors import require
from perception.formats.model_metadata import StoredEstimatorSettings

CURRENT_VERSION = 2


@dataclass(frozen=True)
class EstimatorSettings:
    version: int = 1
    """Of those steps. An encoder keeps the version that it was trained with, since its policy reads the confidence.

    Given depth, version 1 fits the pose to the depth alone, and version 2 to both images.
    """
    distance_scales: tuple[float, ...] = ()
    """For each part, the factor from the distance that colour gives to the one that depth measured. Or empty."""

    def to_stored(self) -> StoredEstimatorSettings:
        return {"version": self.version, "distance_scales": list(self.distance_scales)}

    @classmethod
    def from_stored(cls, stored: StoredEstimatorSettings) -> Self:
        require(stored["version"] <= CURRENT_VERSION, "The encoder is from a later release. Upgrade this package.")
        return cls(stored["version"], tuple(stored["distance_scales"]))
