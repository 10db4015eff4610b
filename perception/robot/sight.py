"""A cheap stand-in for the encoder during PPO: its own measured errors, replayed."""

from dataclasses import dataclass

import numpy as np

from perception.console import say, track
from perception.geometry.poses import transform
from perception.robot.cell import Stage
from perception.runtime.locator import Locator


@dataclass(frozen=True)
class SightNoise:
    errors: np.ndarray
    """(M, 3) of the part's centre in the base frame, metres."""
    confidences: np.ndarray
    """(M,), 0 where the part was missed."""

    def corrupt(self, base_from_part: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sightings (n, 4, 4) of true poses, and their confidences (n,).

        The sign is random, so that the policy cannot learn a bias which real photos will not have.
        """
        picks = rng.integers(len(self.errors), size=len(base_from_part))
        seen = base_from_part.copy()
        seen[:, :3, 3] += self.errors[picks] * rng.choice([-1, 1], (len(picks), 1))
        return seen, self.confidences[picks]


def measure_sight(locator: Locator, stage: Stage, frames: int, rng: np.random.Generator) -> SightNoise:
    errors, confidences = np.zeros((frames, 3)), np.zeros(frames)
    for index in track(range(frames), "Measuring the encoder's errors", frames):
        frame = stage.snapshot(rng)
        estimate = locator.locate(frame.rgb, frame.camera)
        if estimate is not None:
            seen, true = (transform(it.camera_from_part, locator.part.centre) for it in (estimate, frame.instances[0]))
            errors[index] = stage.cell.base_from_camera[:3, :3] @ (seen - true)
            confidences[index] = estimate.confidence
    if np.mean(confidences > 0) < 0.5:
        say(
            f"The encoder found the part in only {np.count_nonzero(confidences)} of {frames} frames of the cell, so "
            "the policy will often fail. Train the encoder for longer, with more --minutes or trainer.max_steps."
        )
    return SightNoise(errors, confidences)
