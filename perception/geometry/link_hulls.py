"""The shapes of an arm's moving links, which say how high each is above the table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from perception.geometry.chain import Chain

_DECIMALS = 5


@dataclass(frozen=True, eq=False)
class LinkHulls:
    """Link L is all that joint L of the chain is the last to move. The last link includes the gripper."""

    chain: Chain
    """From the base to the tool."""
    names: list[str]
    points: list[np.ndarray]
    """For each link, its outermost points (C, 3) in metres in the base frame, with every joint at zero."""

    @classmethod
    def from_chain(cls, chain: Chain) -> Self:
        """For an arm whose shapes are unknown: each link is only the point at which the next one begins."""
        ends = [*chain.anchors[1:], chain.base_from_end[:3, 3]]
        names = [f"link {number}" for number in range(1, len(ends) + 1)]
        return cls(chain, names, [end[None] for end in ends])

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> Self:
        points = [np.array(link_points, float) for link_points in values["points"]]
        return cls(Chain.from_stored(values["chain"]), values["names"], points)

    def to_stored(self) -> dict[str, Any]:
        points = [link_points.round(_DECIMALS).tolist() for link_points in self.points]
        return {"chain": self.chain.to_stored(), "names": self.names, "points": points}

    def heights(self, joints: np.ndarray) -> np.ndarray:
        """The z (N, L) of each link's lowest point in the base frame, at the joint positions (N, J or more)."""
        _, *motions = self.chain.cumulative_motions(joints)
        heights = [
            (motion[:, 2, :3] @ points.T).min(axis=1) + motion[:, 2, 3]
            for motion, points in zip(motions, self.points, strict=True)
        ]
        return np.stack(heights, axis=1)

    def clearances(self, joints: np.ndarray, table_height: float) -> np.ndarray:
        """Those heights (N, L) above the table. They are infinite for links that no joint can raise or lower."""
        vertical_parts = np.abs(self.chain.axes[:, 2])
        keeps_height = np.isclose(vertical_parts, ~self.chain.slides, atol=1e-3)
        is_level = np.logical_and.accumulate(keeps_height)
        return np.where(is_level, np.inf, self.heights(joints) - table_height)
