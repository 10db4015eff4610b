"""Frames and joint readings in, joint targets out, from the two ONNX files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.files import sha256
from perception.formats.models import open_model
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.runtime.belief import Belief
from perception.runtime.estimate import Estimate
from perception.runtime.locator import Locator
from perception.runtime.onnx_encoder import load_locator


class Sighting(NamedTuple):
    estimate: Estimate | None
    base_from_camera: np.ndarray
    """When the frame was taken."""
    features: np.ndarray | None = None


def take_sighting(
    locator: Locator,
    frame: np.ndarray,
    camera: Camera,
    base_from_camera: np.ndarray,
    table_height: float | None,
    with_features: bool,
) -> Sighting:
    plane = None if table_height is None else (base_from_camera[2] - (0, 0, 0, table_height)).tolist()
    estimate = locator.locate(frame, camera, plane=plane)
    if estimate is None or not with_features:
        return Sighting(estimate, base_from_camera)
    return Sighting(estimate, base_from_camera, locator.see(frame, camera, [estimate.view])[0].features)


class Controller:
    """`base_from_camera` (4, 4) is the hand-eye calibration, so a camera that moves needs no retraining.

    For a policy whose camera rides on a link, it is the camera's pose in that link's frame.
    """

    def __init__(self, encoder: str | Path, policy: str | Path, camera: Camera, base_from_camera: np.ndarray) -> None:
        self.locator = load_locator(encoder)
        self._policy, metadata = open_model(Path(policy), "policy")
        require(
            metadata["encoder_sha256"] == sha256(Path(encoder)),
            f"{policy} was trained with another encoder than {encoder}. Use the two files of one run.",
        )
        self.joint_names: list[str] = metadata["joint_names"]
        self.control_hz: float = metadata["control_hz"]
        self.table_height: float | None = metadata.get("table_height")
        """Along the base's z axis. A part that is seen near the table is set on it. None leaves poses as seen."""
        self.camera, self.calibration = camera, base_from_camera
        self._carrier = Chain.from_plain(metadata["camera_link"]) if metadata.get("camera_link") else None
        self._widths = {given.name: given.shape[-1] for given in self._policy.get_inputs()}
        self._belief = Belief(1, self._widths.get("features", 0))
        self.reset()

    def reset(self) -> None:
        """Forgets the part and the policy's memory, before a new attempt."""
        self._belief.forget()
        self._state = {"state": np.zeros((1, self._widths["state"]), np.float32)} if "state" in self._widths else {}

    def see(self, frame: np.ndarray, joints: Mapping[str, float] | None = None) -> Estimate | None:
        """Takes in a frame, (H, W, 3) uint8 RGB, whenever one arrives.

        A camera on a link needs the `joints` at the moment of the frame.
        """
        sighting = self.look(frame, joints)
        self.believe(sighting)
        return sighting.estimate

    def look(self, frame: np.ndarray, joints: Mapping[str, float] | None = None) -> Sighting:
        pose = self.calibration
        if self._carrier is not None:
            require(joints, "The camera rides on the arm. Give the joints of each frame: see(frame, joints).")
            pose = self._carrier.pose(self._ordered(joints or {}))[0] @ pose
        return take_sighting(self.locator, frame, self.camera, pose, self.table_height, "features" in self._widths)

    def believe(self, sighting: Sighting) -> None:
        estimate, base_from_camera, features = sighting
        if estimate is not None:
            seen = (base_from_camera @ estimate.camera_from_part)[None], np.array([estimate.confidence])
            self._belief.offer(np.array([0]), *seen, None if features is None else features[None])

    def act(self, joints: Mapping[str, float], imu: Sequence[float] | None = None) -> dict[str, float]:
        """Joint targets from joint positions, in radians (metres for slides) by name. Call it at `control_hz`.

        While the part has not been seen, the targets are the present positions. `imu` is for a policy that was
        trained with one: the acceleration (m/s^2) and the spin (rad/s), in the tool's frame.
        """
        inputs = self._belief.policy_inputs(self._ordered(joints)) | self._state
        if "imu" in self._widths:
            require(
                imu is not None and len(imu) == 6, "The policy reads an IMU. Give its six values: act(joints, imu)."
            )
            inputs["imu"] = np.array([imu], np.float32)
        targets, *state = self._policy.run(None, inputs)
        self._state = dict(zip(self._state, state, strict=True))
        self._belief.wait(1 / self.control_hz)
        return dict(zip(self.joint_names, targets[0].tolist(), strict=True))

    def _ordered(self, joints: Mapping[str, float]) -> np.ndarray:
        missing = [name for name in self.joint_names if name not in joints]
        require(
            not missing, f"There is no reading for {', '.join(missing)}. Give all of {', '.join(self.joint_names)}."
        )
        return np.array([[joints[name] for name in self.joint_names]])
