"""Turns what Replicator drew into a labelled frame of the scene's own camera, and checks it against the mesh.

Replicator draws through a larger, centred pinhole camera, and its images are resampled to the scene's intrinsics here.
RTX's own lens models are not used, because where they put a pixel's centre is not documented.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from perception.formats.bop import Frame, Instance, in_view
from perception.formats.depth import valid_depth
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.render.replicator.process import Capture
from perception.scene.description import Capacity, Scene, Shape

MIN_CAPTURE_SIDE = 600
"""Pixels. Below this, DLSS gives wrong edges, and has been seen to hang."""
_MIN_SUPERSAMPLING = 1.5
_ANTI_ALIASING_SIGMA = 0.3  # In pixels of the frame. It makes the blur about one of them wide.
_NO_MESH_SLOT = -1

_DEPTH_TOLERANCE = 0.03  # Diameters.
_ALLOWED_WRONG_PIXELS = 3
_ALLOWED_WRONG_FRACTION = 0.1  # Of the part's pixels, in addition.


class BadFrame(Exception):
    """Replicator answered, but not with a true picture of the scene."""


class CoveringCamera(NamedTuple):
    """A centred pinhole camera with square pixels, which sees all that a scene's camera does."""

    camera: Camera
    pixel_map: np.ndarray
    """(H, W, 2) float32, for cv2.remap: where each pixel of the scene's camera lies in this camera's image."""


def capture_size(width: int, height: int) -> tuple[int, int]:
    """The width and height at which Replicator draws a frame of the given size."""
    scale = max(_MIN_SUPERSAMPLING, MIN_CAPTURE_SIDE / min(width, height))
    return round(width * scale), round(height * scale)


@lru_cache(maxsize=16)
def covering_camera(camera: Camera) -> CoveringCamera:
    """The camera that Replicator draws through in place of `camera`, with a pixel of margin."""
    rays = camera.rays(pixel_centres((camera.height, camera.width)))
    one_pixel = 1 / np.array([camera.fx, camera.fy])
    half_extent = np.abs(rays[..., :2]).max(axis=(0, 1)) + one_pixel  # On the plane z = 1.
    width, height = capture_size(camera.width, camera.height)
    focal_length = float((np.array([width, height]) / 2 / half_extent).min())
    covering = Camera.centred(width, height, focal_length)
    return CoveringCamera(covering, covering.project(rays).astype(np.float32))


def checked_frame(capture: Capture, scene: Scene, parts: Sequence[Part], capacity: Capacity) -> Frame:
    """Resamples and labels a capture of `scene`. Amodal masks come from the mesh, since Replicator has none.

    Raises:
        BadFrame: If the image is black, or a mask or the depth disagrees with the projected mesh.
    """
    if capture.rgb.max() <= 1 and not _may_be_inside_clutter(scene):
        raise BadFrame("it is black")

    camera = scene.camera
    covering, pixel_map = covering_camera(camera)
    blurred = cv2.GaussianBlur(capture.rgb, (0, 0), _ANTI_ALIASING_SIGMA * covering.fx / camera.fx)
    rgb = cv2.remap(blurred, pixel_map, None, cv2.INTER_LINEAR)
    depth = valid_depth(cv2.remap(capture.depth, pixel_map, None, cv2.INTER_NEAREST))
    slot_image = cv2.remap(capture.labels, pixel_map, None, cv2.INTER_NEAREST).astype(int) - 1

    mesh_slots = capacity.assign_slots(scene)
    if not np.isin(slot_image, [_NO_MESH_SLOT, *mesh_slots]).all():
        raise BadFrame("its mask shows a part that is not there")

    camera_from_world = invert(scene.world_from_camera)
    instances = []
    for slot, placed in zip(mesh_slots, scene.placed, strict=True):
        if placed.mesh >= len(parts):  # The robot's links get no labels.
            continue
        part = parts[placed.mesh]
        camera_from_part = camera_from_world @ placed.world_from_mesh
        mesh_depth = _project_mesh(part, camera_from_part, camera)
        visible = slot_image == slot
        _check_against_mesh(visible, depth, mesh_depth, part.diameter)
        amodal = (mesh_depth > 0) | visible
        instances.append(Instance(part.object_id, camera_from_part, amodal, visible))
    return Frame(rgb, depth, camera, in_view(instances))


def _may_be_inside_clutter(scene: Scene) -> bool:
    """Whether the camera is within the bounding box of a solid, where a black image may be right."""
    for shape in scene.shapes:
        camera_position = transform(invert(shape.world_from_shape), scene.world_from_camera[:3, 3])
        if (np.abs(camera_position) < _half_extents(shape)).all():
            return True
    return False


def _half_extents(shape: Shape) -> np.ndarray:
    """(3,) half of each side of the shape's bounding box, in its own frame."""
    radius, _, half_length = shape.half_size
    if shape.kind == "plane":
        return np.zeros(3)
    if shape.kind == "cylinder":
        return np.array([radius, radius, half_length])
    if shape.kind == "capsule":
        return np.array([radius, radius, half_length + radius])
    return shape.half_size


def _project_mesh(part: Part, camera_from_part: np.ndarray, camera: Camera) -> np.ndarray:
    """(H, W) depth of the part alone, in metres, and 0 where it is not."""
    if not any(camera.distortion):
        return draw_depth(part, camera_from_part, camera)
    # Distortion bends the edges of large triangles, so they are drawn without it and resampled.
    covering, pixel_map = covering_camera(camera)
    return cv2.remap(draw_depth(part, camera_from_part, covering), pixel_map, None, cv2.INTER_NEAREST)


def _check_against_mesh(visible: np.ndarray, depth: np.ndarray, mesh_depth: np.ndarray, diameter: float) -> None:
    """Raises `BadFrame` if too many pixels are wrong. The outline is ignored, since half a pixel decides it."""
    silhouette = (mesh_depth > 0).astype(np.uint8)
    kernel = np.ones((3, 3), np.uint8)
    inside = cv2.erode(silhouette, kernel) > 0
    outside = cv2.dilate(silhouette, kernel) == 0
    tolerance = _DEPTH_TOLERANCE * diameter
    allowed_errors = _ALLOWED_WRONG_PIXELS + _ALLOWED_WRONG_FRACTION * inside.sum()

    occluded = (depth > 0) & (depth < mesh_depth - tolerance)
    missing = inside & ~occluded & ~visible
    spurious = outside & visible
    if missing.sum() + spurious.sum() > allowed_errors:
        raise BadFrame("its mask disagrees with the projected mesh" if visible.any() else "its mask is empty")

    wrong_depth = inside & visible & (np.abs(depth - mesh_depth) > tolerance)
    if wrong_depth.sum() > allowed_errors:
        raise BadFrame("its depth disagrees with the projected mesh")
