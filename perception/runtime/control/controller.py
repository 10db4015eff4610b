"""Frames and joint readings in, joint targets out, from the two ONNX files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import require
from perception.formats.files import sha256
from perception.formats.model_metadata import PolicyMetadata
from perception.geometry.camera import Camera
from perception.geometry.chain import SLIDE_UNIT, Chain
from perception.geometry.support import unit_plane
from perception.runtime.control.held_pose import HeldPose
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy
from perception.runtime.control.safety import Joints
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import open_encoder


class PoseObservation(NamedTuple):
    estimate: Estimate | None
    base_from_camera: np.ndarray
    """When the frame was taken."""
    features: np.ndarray | None = None


def level_table(height: float | None) -> np.ndarray | None:
    """As a unit plane (4,) in the base frame."""
    return None if height is None else np.array([0, 0, 1, -height], float)


def make_observation(
    estimator: PoseEstimator,
    frame: np.ndarray,
    estimate: Estimate | None,
    base_from_camera: np.ndarray,
    table: np.ndarray | None,
    with_features: bool,
) -> PoseObservation:
    """What a policy is told of an estimate. One that is near the `table`, a plane in the base frame, is set on it."""
    if estimate is None:
        return PoseObservation(None, base_from_camera)
    estimate = estimator.rest_on_plane(estimate, None if table is None else unit_plane(table @ base_from_camera))
    features = estimator.run_network(frame, estimate.camera, [estimate.view])[0].features if with_features else None
    return PoseObservation(estimate, base_from_camera, features)


def observe_pose(
    estimator: PoseEstimator,
    frame: np.ndarray,
    camera: Camera,
    base_from_camera: np.ndarray,
    table_height: float | None,
    with_features: bool,
) -> PoseObservation:
    estimate = estimator.estimate_pose(frame, camera)
    return make_observation(estimator, frame, estimate, base_from_camera, level_table(table_height), with_features)


def policy_joints(metadata: PolicyMetadata) -> Joints:
    names = metadata["joint_names"]
    units = np.where(np.isin(names, metadata.get("sliding_joints", [])), SLIDE_UNIT, 1.0)
    grips = (np.arange(len(names)) == len(names) - 1) & bool(metadata["cell"] and metadata["cell"]["arm"]["jaws"])
    return Joints(names, np.array(metadata["joint_limits"]), units, grips)


class Controller:
    """`base_from_camera` (4, 4) is the hand-eye calibration, so a camera that moves needs no retraining.

    For a policy whose camera rides on a link, it is the camera's pose in that link's frame.
    """

    def __init__(
        self, encoder: str | Path, policy: str | Path | OpenPolicy, camera: Camera, base_from_camera: np.ndarray
    ) -> None:
        self.estimator, described = open_encoder(Path(encoder))
        policy = open_policy(policy)
        self._policy = policy.session
        self.metadata = metadata = policy.metadata
        require(
            metadata["encoder_sha256"] in (sha256(Path(encoder)), described.get("quantized_from_sha256")),
            f"{policy.path} was trained with another encoder than {encoder}. Use the two files of one run.",
        )
        self.joints = policy_joints(metadata)
        self.joint_names: list[str] = metadata["joint_names"]
        self.control_hz: float = metadata["control_hz"]
        self.table_height: float | None = metadata.get("table_height")
        """Along the base's z axis. A part that is seen near the table is set on it. None leaves poses as seen."""
        self.camera, self.calibration = camera, base_from_camera
        self._carrier = Chain.from_stored(metadata["camera_link"]) if metadata["camera_link"] else None
        self.camera_link: str | None = (
            metadata["cell"]["config"]["mount"]["link"] if metadata["cell"] and self._carrier else None
        )
        self._widths = {given.name: given.shape[-1] for given in self._policy.get_inputs()}
        self._belief = HeldPose(1, self._widths.get("features", 0))
        self.reads_features = "features" in self._widths
        self.reset()

    @property
    def base_from_part(self) -> np.ndarray | None:
        """The pose that the policy acts on."""
        return self._belief.base_from_part[0].copy() if self._belief.confidence[0] > 0 else None

    def reset(self) -> None:
        """Forgets the part and the policy's memory, before a new attempt."""
        self._belief.forget()
        self._forget_motion()

    def pause(self) -> None:
        """Lets a control period pass without acting."""
        self._belief.wait(1 / self.control_hz)
        self._forget_motion()

    def _forget_motion(self) -> None:
        self._state = {"state": np.zeros((1, self._widths["state"]), np.float32)} if "state" in self._widths else {}

    def see(self, frame: np.ndarray | CameraFrame, joints: Mapping[str, float] | None = None) -> Estimate | None:
        """Takes in a frame whenever one arrives. A bare array is (H, W, 3) uint8 RGB, at the camera's size.

        A camera on a link needs the `joints` at the moment of the frame.
        """
        sighting = self.observe(frame, joints)
        self.update_held_pose(sighting)
        return sighting.estimate

    def base_from_camera(self, joints: Mapping[str, float] | None) -> np.ndarray:
        if self._carrier is None:
            return self.calibration
        require(joints, "The camera rides on the arm. Give the joints of each frame: see(frame, joints).")
        return self._carrier.pose(self._ordered(joints or {}))[0] @ self.calibration

    def observe(self, frame: np.ndarray | CameraFrame, joints: Mapping[str, float] | None = None) -> PoseObservation:
        rgb, camera = (frame.rgb, frame.lens(self.camera)) if isinstance(frame, CameraFrame) else (frame, self.camera)
        pose = self.base_from_camera(joints)
        return observe_pose(self.estimator, rgb, camera, pose, self.table_height, self.reads_features)

    def update_held_pose(self, sighting: PoseObservation) -> None:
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
