"""An arm's silhouette in an image, from its joint positions."""

from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.outline import sample_along_normals, silhouette
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth
from perception.robot.model.arm import Arm
from perception.scene.simplify import simplified

_CLEAR_OUTSIDE = np.array([2.0, 4.0])  # Pixels beyond a link's contour at which no other link may be.


class ArmContour(NamedTuple):
    """Points on the boundary of the whole arm's silhouette."""

    links: np.ndarray
    """(N,) each point's index among the arm's links."""
    points: np.ndarray
    """(N, 3) metres in that link's frame."""
    normals: np.ndarray
    """(N, 2) outward, in the image."""

    def in_frame(self, frame_from_links: np.ndarray) -> np.ndarray:
        """The points (N, 3), given the poses (L, 4, 4) of the links."""
        poses = frame_from_links[self.links]
        return np.einsum("nab,nb->na", poses[:, :3, :3], self.points) + poses[:, :3, 3]


class ArmShape:
    """`tolerance` is the metres by which the meshes may be simplified."""

    def __init__(self, arm: Arm, tolerance: float) -> None:
        self.arm = arm
        self._links: list[Part] = [simplified(mesh, tolerance).part for mesh in arm.links.values()]

    def camera_from_links(self, joints: np.ndarray, camera_from_base: np.ndarray) -> np.ndarray:
        """(L, 4, 4) at the joint positions (J,)."""
        return camera_from_base @ self.arm.link_poses(self.arm.qpos(joints[None])[0])

    def mask(self, camera_from_links: np.ndarray, camera: Camera) -> np.ndarray:
        """(H, W) float32, which is 1 where the arm would be with nothing in front of it."""
        depths = [draw_depth(link, pose, camera) for link, pose in zip(self._links, camera_from_links, strict=True)]
        return np.any(depths, axis=0).astype(np.float32)

    def contour(self, camera_from_links: np.ndarray, camera: Camera, mask: np.ndarray) -> ArmContour:
        """`mask` is the arm's at these poses."""
        contours = [ArmContour(np.zeros(0, int), np.zeros((0, 3)), np.zeros((0, 2)))]
        for index, (link, pose) in enumerate(zip(self._links, camera_from_links, strict=True)):
            points, normals = silhouette(link, pose, camera)
            if len(points):
                pixels = camera.project(transform(pose, points))
                is_outer = ~sample_along_normals(mask, pixels, normals, _CLEAR_OUTSIDE).any(axis=1)
                contours.append(ArmContour(np.full(is_outer.sum(), index), points[is_outer], normals[is_outer]))
        return ArmContour(*(np.concatenate(arrays) for arrays in zip(*contours, strict=True)))
