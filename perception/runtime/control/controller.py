"""Runs encoder.onnx and policy.onnx together: frames and joint positions go in, and joint targets come out."""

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
from perception.runtime.control.limits import Joints
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy, store_last_targets
from perception.runtime.control.sensor_inputs import batches_of_one, sensor_inputs
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import open_encoder


class PoseObservation(NamedTuple):
    """What one frame tells the policy."""

    estimate: Estimate | None
    """None if the part was not detected."""
    base_from_camera: np.ndarray
    """(4, 4) the camera's pose when the frame was taken."""
    features: np.ndarray | None = None
    """(C,) the encoder's features for the part's crop, if the policy reads them."""


def level_table(height: float | None) -> np.ndarray | None:
    """Returns the unit plane (4,) of a horizontal table at a height in the base frame, or None if it is unknown."""
    return None if height is None else np.array([0, 0, 1, -height], float)


def make_observation(
    estimator: PoseEstimator,
    frame: np.ndarray,
    estimate: Estimate | None,
    base_from_camera: np.ndarray,
    table: np.ndarray | None,
    with_features: bool,
) -> PoseObservation:
    """Prepares an estimate for the policy. One near the `table`, a plane (4,) in the base frame, is rested on it."""
    if estimate is None:
        return PoseObservation(None, base_from_camera)
    if table is not None:
        table_in_camera = unit_plane(table @ base_from_camera)
        estimate = estimator.rest_on_plane(estimate, table_in_camera)
    features = None
    if with_features:
        (maps,) = estimator.run_network(frame, estimate.camera, [estimate.view])
        features = maps.features
    return PoseObservation(estimate, base_from_camera, features)


def observe_pose(
    estimator: PoseEstimator,
    frame: np.ndarray,
    camera: Camera,
    base_from_camera: np.ndarray,
    table_height: float | None,
    with_features: bool,
) -> PoseObservation:
    """Estimates the pose in one frame, (H, W, 3) uint8 RGB, without tracking, and prepares it for the policy."""
    estimate = estimator.estimate_pose(frame, camera)
    return make_observation(estimator, frame, estimate, base_from_camera, level_table(table_height), with_features)


def policy_joints(metadata: PolicyMetadata) -> Joints:
    """Describes the joints that a policy drives, for the safety filter."""
    names = metadata["joint_names"]
    units = np.where(np.isin(names, metadata["sliding_joints"]), SLIDE_UNIT, 1.0)
    is_gripper = np.zeros(len(names), bool)
    workcell = metadata["cell"]
    if workcell and workcell["arm"]["jaws"]:
        is_gripper[-1] = True
    return Joints(names, np.array(metadata["joint_limits"]), units, is_gripper)


def joint_batch(joints: Mapping[str, float], names: Sequence[str]) -> np.ndarray:
    """Returns the positions in the order of `names`, as a batch of one, (1, J)."""
    missing = [name for name in names if name not in joints]
    require(not missing, f"There is no reading for {', '.join(missing)}. Give all of {', '.join(names)}.")
    return np.array([[joints[name] for name in names]])


class Controller:
    """Estimates the part's pose afresh in each frame, and runs the policy on it. It makes no safety checks.

    Args:
        encoder: The path of encoder.onnx.
        policy: The path of policy.onnx, or that file already open.
        camera: The calibrated intrinsics.
        base_from_camera: The hand-eye calibration (4, 4), so a camera that was moved needs no retraining. If the
            policy's camera is mounted on a link, it is the camera's pose in that link's frame.
    """

    def __init__(
        self, encoder: str | Path, policy: str | Path | OpenPolicy, camera: Camera, base_from_camera: np.ndarray
    ) -> None:
        policy = open_policy(policy)
        require(
            not policy.reads_pixels,
            f"{policy.path} reads pixels, and has its encoder inside. Run it with PixelPolicyRunner.",
        )
        self.estimator, encoder_metadata = open_encoder(Path(encoder))
        metadata = policy.metadata
        encoder_checksums = (sha256(Path(encoder)), encoder_metadata.get("quantized_from_sha256"))
        require(
            metadata["encoder_sha256"] in encoder_checksums,
            f"{policy.path} was trained with another encoder than {encoder}. Use the two files of one run.",
        )
        self._session = policy.session
        self.metadata = metadata
        """The policy's metadata."""
        self.joints = policy_joints(metadata)
        self.joint_names = metadata["joint_names"]
        self.control_hz = metadata["control_hz"]
        self.table_height = metadata["table_height"]
        """Metres along the base's z axis. A pose near the table is made to rest on it. None leaves poses unchanged."""
        self.camera = camera
        self.calibration = base_from_camera

        self.camera_link: str | None = None
        """The name of the link that carries the camera, or None for a fixed camera."""
        self._camera_chain: Chain | None = None
        if metadata["camera_link"]:
            self._camera_chain = Chain.from_stored(metadata["camera_link"])
            if metadata["cell"]:
                self.camera_link = metadata["cell"]["config"]["mount"]["link"]

        self._input_widths = {graph_input.name: graph_input.shape[-1] for graph_input in self._session.get_inputs()}
        self.reads_features = "features" in self._input_widths
        self._held_pose = HeldPose(1, self._input_widths.get("features", 0))
        self._policy_state: np.ndarray | None = None
        """(1, S) the history or recurrent state that the policy hands to its next step, if it has one."""
        self.reset()

    @property
    def base_from_part(self) -> np.ndarray | None:
        """The held pose (4, 4) that the policy acts on, or None if there is none."""
        if self._held_pose.confidence[0] > 0:
            return self._held_pose.base_from_part[0].copy()
        return None

    def reset(self) -> None:
        """Forgets the part and the policy's memory, before a new attempt."""
        self._held_pose.forget()
        self._reset_policy_state()

    def pause(self) -> None:
        """Lets a control period pass without acting. The held pose ages, and the policy's memory is cleared."""
        self._held_pose.wait(1 / self.control_hz)
        self._reset_policy_state()

    def set_last_targets(self, targets: np.ndarray) -> None:
        """Gives a policy that integrates its actions the targets (J,) that the arm really got, in place of its own."""
        if self._policy_state is not None:
            store_last_targets(self.metadata, self._policy_state, targets)

    def _reset_policy_state(self) -> None:
        if "state" in self._input_widths:
            self._policy_state = np.zeros((1, self._input_widths["state"]), np.float32)

    def see(self, frame: np.ndarray | CameraFrame, joints: Mapping[str, float] | None = None) -> Estimate | None:
        """Updates the held pose from a frame, and returns that frame's estimate. Call it whenever a frame arrives.

        A bare array is (H, W, 3) uint8 RGB, at the camera's size. A camera on a link needs the `joints` at the moment
        of the frame.
        """
        observation = self.observe(frame, joints)
        self.update_held_pose(observation)
        return observation.estimate

    def base_from_camera(self, joints: Mapping[str, float] | None) -> np.ndarray:
        """Returns the camera's pose (4, 4). Only a camera on a link needs the joint positions."""
        if self._camera_chain is None:
            return self.calibration
        require(joints, "The camera rides on the arm. Give the joints of each frame: see(frame, joints).")
        (base_from_link,) = self._camera_chain.pose(joint_batch(joints or {}, self.joint_names))
        return base_from_link @ self.calibration

    def observe(self, frame: np.ndarray | CameraFrame, joints: Mapping[str, float] | None = None) -> PoseObservation:
        """The first half of `see`: estimates the pose, and leaves the held pose as it is."""
        if isinstance(frame, CameraFrame):
            rgb = frame.rgb
            camera = frame.scaled_intrinsics(self.camera)
        else:
            rgb = frame
            camera = self.camera
        base_from_camera = self.base_from_camera(joints)
        return observe_pose(self.estimator, rgb, camera, base_from_camera, self.table_height, self.reads_features)

    def update_held_pose(self, observation: PoseObservation) -> None:
        """The second half of `see`: the observation replaces the held pose, if it is confident enough."""
        estimate, base_from_camera, features = observation
        if estimate is None:
            return
        base_from_part = base_from_camera @ estimate.camera_from_part
        self._held_pose.update(
            env_ids=np.array([0]),
            base_from_part=base_from_part[None],
            confidence=np.array([estimate.inlier_score]),
            features=None if features is None else features[None],
        )

    def act(
        self,
        joints: Mapping[str, float],
        imu: Sequence[float] | None = None,
        loads: Mapping[str, float] | None = None,
        ranges: Sequence[float] | None = None,
    ) -> dict[str, float]:
        """Returns joint targets for joint positions, by name, in radians (metres for slides). Call it at `control_hz`.

        While no pose is held, the targets are the present positions. The other readings are as in `JointState`, and are
        for a policy that was trained with those sensors.
        """
        inputs = self._held_pose.policy_inputs(joint_batch(joints, self.joint_names))
        if self._policy_state is not None:
            inputs["state"] = self._policy_state
        inputs |= sensor_inputs(self._session, batches_of_one(self.joint_names, imu, loads, ranges))
        targets, *other_outputs = self._session.run(None, inputs)
        if self._policy_state is not None:
            (self._policy_state,) = other_outputs
        self._held_pose.wait(1 / self.control_hz)
        return dict(zip(self.joint_names, targets[0].tolist(), strict=True))
