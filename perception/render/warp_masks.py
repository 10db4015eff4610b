"""Amodal masks for the Warp renderer: the pixels that each part would cover with nothing in front of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import warp

from perception.geometry.camera import NO_DISTORTION, Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform
from perception.scene.assets import Body

_OUTLINE_MARGIN = 0.06  # Diameters by which a mesh may reach beyond `Body.hull_vertices`, with room to spare.


@dataclass(frozen=True)
class PartInstance:
    """One part in one of a batch's images."""

    world: int
    """The image's index in the batch."""
    geom: int
    """The MuJoCo geom that draws the part."""
    part_index: int
    """An index into the assets' bodies."""
    camera: Camera
    camera_from_part: np.ndarray


@warp.kernel(enable_backward=False)
def _amodal_mask_kernel(
    segmentation: warp.array2d[warp.vec2i],
    pixels: warp.array[warp.vec3],
    worlds_and_geoms: warp.array[warp.vec2i],
    mesh_ids: warp.array[warp.uint64],
    ray_origins: warp.array[warp.vec3],
    ray_from_pixel: warp.array[warp.mat33],
    boxes: warp.array[warp.vec4],
    masks: warp.array2d[warp.bool],
) -> None:
    """Casts one pixel's ray at one instance's mesh alone. Rays are in the frame of the centred mesh."""
    instance, pixel_index = warp.tid()
    world = worlds_and_geoms[instance][0]
    geom = worlds_and_geoms[instance][1]
    box = boxes[instance]
    pixel = pixels[pixel_index]
    if segmentation[world, pixel_index][0] == geom:  # These would be the dearest rays, and their answer is known.
        masks[instance, pixel_index] = True
    elif pixel[0] < box[0] or pixel[1] < box[1] or pixel[0] > box[2] or pixel[1] > box[3]:
        masks[instance, pixel_index] = False
    else:
        ray = ray_from_pixel[instance] * pixel
        masks[instance, pixel_index] = warp.mesh_query_ray_anyhit(mesh_ids[instance], ray_origins[instance], ray, 1e6)


class AmodalMaskRenderer:
    """Casts rays at each part on its own. Create and use it with a Warp device in scope.

    Args:
        bodies: The parts.
        shape: The images' height and width.
        distorted_camera: The camera of every image, if it has lens distortion.
    """

    def __init__(self, bodies: Sequence[Body], shape: tuple[int, int], distorted_camera: Camera | None) -> None:
        self._bodies = bodies
        self._shape = shape
        pixels = pixel_centres(shape)
        if distorted_camera:
            pinhole_camera = replace(distorted_camera, distortion=NO_DISTORTION)
            pixels = pinhole_camera.project(distorted_camera.rays(pixels))
        homogeneous_pixels = np.dstack([pixels, np.ones(shape)]).reshape(-1, 3)
        self._undistorted_pixels = warp.array(homogeneous_pixels, warp.vec3)
        self._meshes = [centred_mesh(body.mesh.part) for body in bodies]

    def render(self, segmentation: warp.array, instances: Sequence[PartInstance]) -> np.ndarray:
        """Returns the instances' masks as (N, H, W) bool. `segmentation` is the render context's `seg_data`."""
        if not instances:
            return np.zeros((0, *self._shape), bool)
        worlds_and_geoms = np.array([(instance.world, instance.geom) for instance in instances])
        mesh_ids = np.array([self._meshes[instance.part_index].id for instance in instances], np.uint64)
        part_from_camera = np.array([invert(instance.camera_from_part) for instance in instances])
        part_centres = np.array([self._bodies[instance.part_index].mesh.part.centre for instance in instances])
        intrinsics = np.array([instance.camera.matrix for instance in instances])
        ray_origins = part_from_camera[:, :3, 3] - part_centres
        ray_from_pixel = part_from_camera[:, :3, :3] @ np.linalg.inv(intrinsics)
        boxes = np.array([self._bounding_box(instance) for instance in instances])

        masks = warp.empty((len(instances), len(self._undistorted_pixels)), warp.bool)
        warp.launch(
            _amodal_mask_kernel,
            dim=masks.shape,
            inputs=[
                segmentation,
                self._undistorted_pixels,
                warp.array(worlds_and_geoms, warp.vec2i),
                warp.array(mesh_ids, warp.uint64),
                warp.array(ray_origins, warp.vec3),
                warp.array(ray_from_pixel, warp.mat33),
                warp.array(boxes, warp.vec4),
            ],
            outputs=[masks],
        )
        return masks.numpy().reshape(-1, *self._shape).copy()

    def _bounding_box(self, instance: PartInstance) -> np.ndarray:
        """(4,) left, top, right and bottom, in undistorted pixels. No ray is cast outside it."""
        body = self._bodies[instance.part_index]
        intrinsics = instance.camera.matrix
        projected = intrinsics @ transform(instance.camera_from_part, body.hull_vertices).T
        margin = _OUTLINE_MARGIN * body.mesh.part.diameter
        nearest_depth = projected[2].min() - margin
        if nearest_depth < margin:  # The part may reach behind the camera.
            return np.array([-np.inf, -np.inf, np.inf, np.inf])
        pixels = projected[:2] / projected[2]
        margin_pixels = margin * intrinsics[0, 0] / nearest_depth
        return np.concatenate([pixels.min(axis=1) - margin_pixels, pixels.max(axis=1) + margin_pixels])


def centred_mesh(part: Part) -> warp.Mesh:
    """Warp's points are float32, and a mesh's own origin can be far away."""
    points = warp.array(part.vertices - part.centre, warp.vec3)
    indices = warp.array(part.faces.ravel(), warp.int32)
    return warp.Mesh(points, indices)
