"""Where each part would show with nothing in front of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import warp

from perception.geometry.camera import NO_DISTORTION, Camera, pixel_centres
from perception.geometry.poses import invert, transform
from perception.scene.assets import Body

_MARGIN = 0.06  # Diameters by which a mesh may pass its outline, with room to spare.


@dataclass(frozen=True)
class Subject:
    """One part in one of a batch's images."""

    world: int
    geom: int
    part: int
    camera: Camera
    camera_from_part: np.ndarray


@warp.kernel(enable_backward=False)
def _cover(
    seen: warp.array2d[warp.vec2i],
    pixels: warp.array[warp.vec3],
    places: warp.array[warp.vec2i],
    meshes: warp.array[warp.uint64],
    pose_source: warp.array[warp.vec3],
    ray_from_pixel: warp.array[warp.mat33],
    boxes: warp.array[warp.vec4],
    covered: warp.array2d[warp.bool],
) -> None:
    subject, pixel = warp.tid()
    place, box, at = places[subject], boxes[subject], pixels[pixel]
    if seen[place[0], pixel][0] == place[1]:  # These would be the dearest rays, and their answer is known.
        covered[subject, pixel] = True
    elif at[0] < box[0] or at[1] < box[1] or at[0] > box[2] or at[1] > box[3]:
        covered[subject, pixel] = False
    else:
        ray = ray_from_pixel[subject] * at
        covered[subject, pixel] = warp.mesh_query_ray_anyhit(meshes[subject], pose_source[subject], ray, 1e6)


class WholeMasks:
    """`lens` is the camera of every image, where that distorts. Make and call it with a Warp device in scope."""

    def __init__(self, bodies: Sequence[Body], shape: tuple[int, int], lens: Camera | None) -> None:
        self._bodies, self._shape, pixels = bodies, shape, pixel_centres(shape)
        if lens:
            pixels = replace(lens, distortion=NO_DISTORTION).project(lens.rays(pixels))
        self._pixels = warp.array(np.dstack([pixels, np.ones(shape)]).reshape(-1, 3), warp.vec3)
        self._meshes = [
            warp.Mesh(warp.array(part.vertices - part.centre, warp.vec3), warp.array(part.faces.ravel(), warp.int32))
            for part in (body.mesh.part for body in bodies)
        ]

    def _box(self, subject: Subject) -> np.ndarray:
        """(4,) left, top, right and bottom, in undistorted pixels, outside which no ray is cast."""
        body, matrix = self._bodies[subject.part], subject.camera.matrix
        points, margin = matrix @ transform(subject.camera_from_part, body.outline).T, _MARGIN * body.mesh.part.diameter
        nearest = points[2].min() - margin
        if nearest < margin:
            return np.array([-np.inf, -np.inf, np.inf, np.inf])
        pixels, slack = points[:2] / points[2], margin * matrix[0, 0] / nearest
        return np.concatenate([pixels.min(axis=1) - slack, pixels.max(axis=1) + slack])

    def __call__(self, segmentation: Any, subjects: Sequence[Subject]) -> np.ndarray:
        """(N, H, W) bool, from the render context's `seg_data`."""
        if not subjects:
            return np.zeros((0, *self._shape), bool)
        poses = np.array([invert(it.camera_from_part) for it in subjects])
        inputs = [
            warp.array(np.array([(it.world, it.geom) for it in subjects]), warp.vec2i),
            warp.array(np.array([self._meshes[it.part].id for it in subjects], np.uint64), warp.uint64),
            warp.array(poses[:, :3, 3] - [self._bodies[it.part].mesh.part.centre for it in subjects], warp.vec3),
            warp.array(poses[:, :3, :3] @ np.linalg.inv([it.camera.matrix for it in subjects]), warp.mat33),
            warp.array(np.array([self._box(it) for it in subjects]), warp.vec4),
        ]
        covered = warp.empty((len(subjects), len(self._pixels)), warp.bool)
        warp.launch(_cover, covered.shape, [segmentation, self._pixels, *inputs], [covered])
        return covered.numpy().reshape(-1, *self._shape).copy()
