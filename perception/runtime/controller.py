"""Frames and joint readings in, joint targets out, from the two ONNX files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.formats.files import sha256
from perception.formats.models import open_model
from perception.geometry.camera import Camera
from perception.runtime.belief import Belief
from perception.runtime.estimate import Estimate
from perception.runtime.onnx_encoder import load_locator


class Controller:
    """`base_from_camera` (4, 4) is the hand-eye calibration, so a camera that moves needs no retraining."""

    def __init__(self, encoder: str | Path, policy: str | Path, camera: Camera, base_from_camera: np.ndarray) -> None:
        self.locator = load_locator(encoder)
        self._policy, metadata = open_model(Path(policy), "policy")
        require(
            metadata["encoder_sha256"] == sha256(Path(encoder)),
            f"{policy} was trained with another encoder than {encoder}. Use the two files of one run.",
        )
        self.joint_names: list[str] = metadata["joint_names"]
        self.control_hz: float = metadata["control_hz"]
        self._camera, self._base_from_camera = camera, base_from_camera
        self._belief = Belief(1)

    def reset(self) -> None:
        """Forgets the part, before a new attempt."""
        self._belief.forget()

    def see(self, frame: np.ndarray) -> Estimate | None:
        """Takes in a frame, (H, W, 3) uint8 RGB, whenever one arrives."""
        estimate = self.locator.locate(frame, self._camera)
        self.believe(estimate)
        return estimate

    def believe(self, estimate: Estimate | None) -> None:
        if estimate is not None:
            base_from_part = self._base_from_camera @ estimate.camera_from_part
            self._belief.offer(np.array([0]), base_from_part[None], np.array([estimate.confidence]))

    def act(self, joints: Mapping[str, float]) -> dict[str, float]:
        """Joint targets from joint positions, in radians by name. Call it at `control_hz`.

        While the part has not been seen, the targets are the present positions.
        """
        missing = [name for name in self.joint_names if name not in joints]
        require(
            not missing, f"There is no reading for {', '.join(missing)}. Give all of {', '.join(self.joint_names)}."
        )
        positions = np.array([[joints[name] for name in self.joint_names]])
        (targets,) = self._policy.run(["joint_targets"], self._belief.policy_inputs(positions))
        self._belief.wait(1 / self.control_hz)
        return dict(zip(self.joint_names, targets[0].tolist(), strict=True))
