"""Opens policy.onnx of either kind, and runs the kind that reads camera frames.

In shapes, B is the batch, J the number of joints and S the size of the policy's state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from perception.errors import UserError, require
from perception.formats.model_metadata import PolicyMetadata
from perception.formats.models import open_model
from perception.formats.pixel_policy_metadata import PixelPolicyMetadata, PolicyCamera
from perception.geometry.camera import valid_depth
from perception.runtime.control.sensor_inputs import sensor_inputs

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class PolicyStep(NamedTuple):
    """A pixel policy's outputs for one control step."""

    joint_targets: np.ndarray
    """(B, J) radians, or metres for a slide."""
    next_state: np.ndarray
    """(B, S)"""

    @property
    def part_centre(self) -> np.ndarray:
        """(B, 3) the policy's estimate of the part's centre, in metres in the base frame."""
        return self.next_state[:, :3]

    @property
    def has_seen_part(self) -> np.ndarray:
        """(B,) whether the policy has seen the part in this attempt. Until it has, its targets hold the arm still."""
        return self.next_state[:, 3] > 0

    @property
    def unseen_seconds(self) -> np.ndarray:
        """(B,) for how long no camera has shown the part. It is 0 if one does in this step's frames."""
        return self.next_state[:, 4]


@dataclass(frozen=True, eq=False)
class OpenPolicy:
    """A policy's ONNX file that is ready to run. It holds no recurrent state, so controllers can share one."""

    path: Path
    session: "InferenceSession"
    metadata: PolicyMetadata

    @property
    def reads_pixels(self) -> bool:
        """Whether the policy reads camera frames and has its encoder inside. Otherwise it reads the part's pose."""
        return self.metadata.get("observation") == "pixels"

    @property
    def cameras(self) -> list[PolicyCamera]:
        """The cameras whose frames the policy reads, in the order of its inputs."""
        return cast(PixelPolicyMetadata, self.metadata)["cameras"] if self.reads_pixels else []

    @property
    def reads_depth(self) -> bool:
        return any(camera["depth_input"] for camera in self.cameras)

    @property
    def reads_imu(self) -> bool:
        return "imu" in self.metadata["inputs"]

    def initial_state(self, batch_size: int = 1) -> np.ndarray:
        """The state (B, S) at the start of an attempt. S is 0 for a policy without memory."""
        sizes = [graph_input.shape[1] for graph_input in self.session.get_inputs() if graph_input.name == "state"]
        return np.zeros((batch_size, sum(sizes)), np.float32)

    def act_on_frames(
        self,
        images: Sequence[np.ndarray],
        joints: np.ndarray,
        state: np.ndarray,
        imu: np.ndarray | None = None,
        depths: Sequence[np.ndarray | None] | None = None,
        loads: np.ndarray | None = None,
        ranges: np.ndarray | None = None,
    ) -> PolicyStep:
        """Runs a pixel policy for one control step. Between frames, give each camera's newest frame again.

        Args:
            images: For each camera, (B, H, W, 3) uint8 RGB of any size.
            joints: (B, J) radians, or metres for a slide.
            state: (B, S) `initial_state`, and after that the last step's `next_state`.
            imu: (B, 6), if `reads_imu`.
            depths: For each camera, (B, H, W) metres, if `reads_depth`. 0, inf and NaN mean no reading.
            loads: (B, J) fractions of the servos' torque limits, if the policy reads them.
            ranges: (B, R) a scanner's metres, likewise.
        """
        require(self.reads_pixels, f"{self.path} reads poses. Give a policy trained with --observation pixels.")
        cameras = self.cameras
        require(
            len(images) == len(cameras),
            f"{self.path} reads {len(cameras)} camera(s), and got frames from {len(images)}. Give one for each.",
        )
        inputs = {"joints": np.asarray(joints, np.float32), "state": np.asarray(state, np.float32)}
        for index, camera in enumerate(cameras):
            inputs[camera["image_input"]] = np.ascontiguousarray(images[index])
            if camera["depth_input"]:
                depth = depths[index] if depths is not None and len(depths) == len(cameras) else None
                if depth is None:
                    raise UserError(f"{self.path} reads depth. Give each camera's, in metres.")
                inputs[camera["depth_input"]] = valid_depth(depth)
        inputs |= sensor_inputs(self.session, {"imu": imu, "loads": loads, "ranges": ranges})
        return PolicyStep(*self.session.run(["joint_targets", "next_state"], inputs))


def store_last_targets(metadata: PolicyMetadata, state: np.ndarray, targets: np.ndarray) -> None:
    """Writes targets (J,) into the `state` (1, S) of a policy that integrates its actions. Others keep none."""
    start = metadata.get("last_targets_column")
    if start is not None:
        has_last_step = 1
        state[0, start : start + len(targets) + 1] = [*targets, has_last_step]


def open_policy(policy: str | Path | OpenPolicy) -> OpenPolicy:
    """Opens a policy's ONNX file. A policy that is open already is returned as it is."""
    if isinstance(policy, OpenPolicy):
        return policy
    path = Path(policy)
    session, metadata = open_model(path, "policy")
    return OpenPolicy(path, session, metadata)
