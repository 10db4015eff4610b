"""The labels of a workcell dataset, whose frames are the whole images of the workcell's cameras."""

from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np

from perception.geometry.camera import Camera

WIDTH_DIRECTIONS = 8
"""How many `part_width_*` labels there are. Their directions are evenly spread over half a turn."""
WIDTH_ANGLES = np.arange(WIDTH_DIRECTIONS) * np.pi / WIDTH_DIRECTIONS
"""Those directions, in radians about the base's z axis from the first."""


class StoredCamera(TypedDict):
    """The fields of a `Camera`."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: list[float]


class StoredWorkcellCamera(TypedDict):
    """A `WorkcellCamera` in plain values."""

    camera: StoredCamera
    link: str | None
    mount_from_camera: list[list[float]]


class StoredWorkcellInfo(TypedDict):
    """A `WorkcellInfo` in plain values."""

    cameras: list[StoredWorkcellCamera]
    keypoint_names: list[str]
    state_names: list[str]
    table_height: float
    region: list[list[float]]


@dataclass(frozen=True)
class WorkcellLabels:
    """What the simulator knows about one frame. The part's pose and masks are in `Frame.instances`."""

    camera_index: int
    """Into `WorkcellInfo.cameras`."""
    arm_mask: np.ndarray
    """(H, W) bool: the pixels in which the arm is visible."""
    keypoints: np.ndarray
    """(K, 3) x and y in pixels, and the depth along z in metres. NaN if the point is absent or behind the camera.

    A keypoint may be occluded, or lie outside the image.
    """
    state: np.ndarray
    """(S,) metres, as `WorkcellInfo.state_names` names them. NaN where it is unknown."""
    joints: np.ndarray
    """(J,) the positions of the arm's driven joints, in radians or metres."""


@dataclass(frozen=True)
class WorkcellCamera:
    """One of a workcell's cameras as it is calibrated, without the randomization of single frames."""

    camera: Camera
    """At the dataset's image size."""
    link: str | None
    """The link that carries the camera, or None if it is fixed."""
    mount_from_camera: np.ndarray
    """(4, 4) metres. The mount is that link, or the base for a fixed camera."""

    def to_stored(self) -> StoredWorkcellCamera:
        camera = self.camera
        intrinsics = StoredCamera(
            width=int(camera.width),
            height=int(camera.height),
            fx=float(camera.fx),
            fy=float(camera.fy),
            cx=float(camera.cx),
            cy=float(camera.cy),
            distortion=[float(coefficient) for coefficient in camera.distortion],
        )
        return {"camera": intrinsics, "link": self.link, "mount_from_camera": self.mount_from_camera.tolist()}

    @classmethod
    def from_stored(cls, stored: StoredWorkcellCamera) -> Self:
        fields = stored["camera"]
        camera = Camera(
            width=fields["width"],
            height=fields["height"],
            fx=fields["fx"],
            fy=fields["fy"],
            cx=fields["cx"],
            cy=fields["cy"],
            distortion=tuple(fields["distortion"]),
        )
        return cls(camera, stored["link"], np.array(stored["mount_from_camera"], float))


@dataclass(frozen=True)
class WorkcellInfo:
    """What all frames of a workcell dataset share."""

    cameras: list[WorkcellCamera]
    keypoint_names: list[str]
    """`part`, the part's centre, and with an arm `tool`, the tool point."""
    state_names: list[str]
    """See `state_names`."""
    table_height: float
    """Metres along the base frame's z."""
    region: np.ndarray
    """(2, 2) the lowest and the highest x and y at which the part lies, in metres in the base frame."""

    def to_stored(self) -> StoredWorkcellInfo:
        return {
            "cameras": [camera.to_stored() for camera in self.cameras],
            "keypoint_names": list(self.keypoint_names),
            "state_names": list(self.state_names),
            "table_height": float(self.table_height),
            "region": self.region.tolist(),
        }

    @classmethod
    def from_stored(cls, stored: StoredWorkcellInfo) -> Self:
        return cls(
            cameras=[WorkcellCamera.from_stored(camera) for camera in stored["cameras"]],
            keypoint_names=list(stored["keypoint_names"]),
            state_names=list(stored["state_names"]),
            table_height=stored["table_height"],
            region=np.array(stored["region"], float),
        )


def keypoint_names(has_arm: bool) -> list[str]:
    return ["part", "tool"] if has_arm else ["part"]


def state_names(has_arm: bool, has_gripper: bool) -> list[str]:
    """The names of the state labels, in order. All are in metres.

    `part_*` and `tool_*` are the keypoints in the base frame. `part_width_K` is the part's extent along the horizontal
    direction that is K * 22.5 degrees anticlockwise about the base's z from the nominal camera's x axis. The widths
    describe the part's orientation, and are the same in all its symmetric poses.
    """
    names = [f"{point}_{axis}" for point in keypoint_names(has_arm) for axis in "xyz"]
    if has_gripper:
        names.append("jaw_gap")
    return names + [f"part_width_{direction}" for direction in range(WIDTH_DIRECTIONS)]
