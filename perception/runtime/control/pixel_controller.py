"""Runs a pixel policy's ONNX file: frames and joint positions go in, and joint targets come out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from perception.errors import require
from perception.formats.workcell_labels import StoredWorkcellCamera, WorkcellCamera
from perception.runtime.control.controller import joint_batch, policy_joints
from perception.runtime.control.onnx_policy import OpenPolicy, open_policy, store_last_targets
from perception.runtime.control.sensor_inputs import batches_of_one


class PixelController:
    """Runs the policy on the last image of each of its cameras. It makes no safety checks.

    Args:
        policy: The path of a pixel policy.onnx, or that file already open. The encoder is inside it.
    """

    def __init__(self, policy: str | Path | OpenPolicy) -> None:
        self.policy = open_policy(policy)
        require(
            self.policy.reads_pixels,
            f"{self.policy.path} reads poses, not pixels. Run it with PolicyRunner or Controller, and its encoder.",
        )
        metadata = self.policy.metadata
        self.joints = policy_joints(metadata)
        self.joint_names = metadata["joint_names"]
        self.control_hz = metadata["control_hz"]
        self.cameras = [
            WorkcellCamera.from_stored(cast(StoredWorkcellCamera, camera)) for camera in self.policy.cameras
        ]
        """As the policy was trained with them."""
        self.reset()

    def reset(self) -> None:
        """Forgets the images and the policy's memory, before a new attempt."""
        self._images: dict[int, np.ndarray] = {}
        self._depths: dict[int, np.ndarray] = {}
        self._state = self.policy.initial_state(1)
        self.part_centre: np.ndarray | None = None
        """(3,) where the policy takes the part to be, in metres in the base frame. None until it has seen the part."""
        self.unseen_seconds = np.inf
        """How long the policy has acted since a camera last showed the part."""

    @property
    def sees_part(self) -> bool:
        """Whether the images of the last `act` showed the part."""
        return self.unseen_seconds == 0

    def pause(self) -> None:
        """Lets a control period pass without acting. The memory is kept: it may be all that knows where the part is."""

    def set_last_targets(self, targets: np.ndarray) -> None:
        """As `Controller.set_last_targets`."""
        store_last_targets(self.policy.metadata, self._state, targets)

    def see(self, rgb: np.ndarray, camera_index: int = 0, depth: np.ndarray | None = None) -> None:
        """Keeps a camera's whole image (H, W, 3) uint8 RGB, and its `depth` (H, W) in metres."""
        self.check_input(camera_index, depth)
        self._images[camera_index] = rgb
        if depth is not None:
            self._depths[camera_index] = depth

    def check_input(self, camera_index: int, depth: np.ndarray | None) -> None:
        """Refuses a camera that the policy does not have, and a frame without the depth that it reads."""
        path = self.policy.path
        require(
            camera_index in range(len(self.cameras)),
            f"camera_index is {camera_index}, and {path} has {len(self.cameras)} camera(s). Count them from 0.",
        )
        require(
            depth is not None or not self.policy.cameras[camera_index]["depth_input"],
            f"{path} reads depth, and the frame has none. Give it as CameraFrame(pixels, order, depth=metres).",
        )

    def act(
        self,
        joints: Mapping[str, float],
        imu: Sequence[float] | None = None,
        loads: Mapping[str, float] | None = None,
        ranges: Sequence[float] | None = None,
    ) -> dict[str, float]:
        """As `Controller.act`. Until every camera has given an image, the targets are the present positions."""
        positions = joint_batch(joints, self.joint_names)
        camera_indices = range(len(self.cameras))
        if len(self._images) < len(self.cameras):
            return dict(zip(self.joint_names, positions[0].tolist(), strict=True))

        images = [self._images[index][None] for index in camera_indices]
        depths = [self._depths[index][None] if index in self._depths else None for index in camera_indices]
        readings = batches_of_one(self.joint_names, imu, loads, ranges)
        step = self.policy.act_on_frames(images, positions, self._state, depths=depths, **readings)
        if np.isfinite(step.next_state).all():  # Otherwise one bad step would spoil every later one.
            self._state = step.next_state
            self.part_centre = step.part_centre[0].astype(float) if step.has_seen_part[0] else None
            self.unseen_seconds = float(step.unseen_seconds[0]) if step.has_seen_part[0] else np.inf
        return dict(zip(self.joint_names, step.joint_targets[0].tolist(), strict=True))
