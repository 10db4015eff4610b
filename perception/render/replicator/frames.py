"""Turns what Replicator drew into a labelled frame of the scene's own camera, and checks it against the mesh."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from perception.formats.bop import Frame, Instance, in_view
from perception.formats.depth import valid_depth
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, transform
from perception.geometry.raster import draw_depth
from perception.render.replicator.process import Capture
from perception.scene.description import Capacity, Scene

SMALLEST_SIDE = 600
"""Below this, DLSS gives wrong edges, and has been seen to hang."""
_MIN_ZOOM = 1.5
_DEPTH_TOLERANCE = 0.03  # Diameters.
_WRONG_SHARE, _WRONG_PIXELS = 0.1, 3


class BadFrame(Exception):
    """Replicator answered, but not with a true picture of the scene."""


def drawn_size(width: int, height: int) -> tuple[int, int]:
    zoom = max(_MIN_ZOOM, SMALLEST_SIDE / min(width, height))
    return round(width * zoom), round(height * zoom)


@lru_cache(maxsize=16)
def covering_lens(camera: Camera) -> tuple[Camera, np.ndarray]:
    """A centred camera with square pixels that sees all that `camera` does, and each pixel's place (H, W, 2) in it.

    RTX's own lens models are not used: where they put a pixel's centre is not documented.
    """
    rays, size = camera.rays(pixel_centres((camera.height, camera.width))), drawn_size(camera.width, camera.height)
    reach = np.abs(rays[..., :2]).max(axis=(0, 1)) + 1 / np.array([camera.fx, camera.fy])
    lens = Camera.centred(*size, float((np.array(size) / 2 / reach).min()))
    return lens, lens.project(rays).astype(np.float32)


def _is_enclosed(scene: Scene) -> bool:
    """Whether the camera may be inside a piece of clutter, where no light reaches."""
    for shape in scene.shapes:
        (x, y, z), eye = shape.half_size, transform(invert(shape.world_from_shape), scene.world_from_camera[:3, 3])
        bounds = {"plane": (0, 0, 0), "cylinder": (x, x, z), "capsule": (x, x, z + x)}.get(shape.kind, (x, y, z))
        if (np.abs(eye) < bounds).all():
            return True
    return False


def _check_labels(visible: np.ndarray, depth: np.ndarray, mesh_depth: np.ndarray, diameter: float) -> None:
    """The outline is spared, since there half a pixel decides."""
    mask, square, tolerance = (mesh_depth > 0).astype(np.uint8), np.ones((3, 3), np.uint8), _DEPTH_TOLERANCE * diameter
    inside, outside = cv2.erode(mask, square) > 0, cv2.dilate(mask, square) == 0
    covered = (depth > 0) & (depth < mesh_depth - tolerance)
    allowed = _WRONG_PIXELS + _WRONG_SHARE * inside.sum()
    if (inside & ~covered & ~visible).sum() + (outside & visible).sum() > allowed:
        raise BadFrame("its mask disagrees with the projected mesh" if visible.any() else "its mask is empty")
    if (inside & visible & (np.abs(depth - mesh_depth) > tolerance)).sum() > allowed:
        raise BadFrame("its depth disagrees with the projected mesh")


def _mesh_depth(part: Part, pose: np.ndarray, camera: Camera) -> np.ndarray:
    if not any(camera.distortion):
        return draw_depth(part, pose, camera)
    lens, places = covering_lens(camera)  # The lens bends the edges of large triangles.
    return cv2.remap(draw_depth(part, pose, lens), places, None, cv2.INTER_NEAREST)


def checked_frame(capture: Capture, scene: Scene, parts: Sequence[Part], capacity: Capacity) -> Frame:
    """Raises `BadFrame`. The whole mask is drawn from the mesh, since Replicator labels only what is in sight."""
    camera = scene.camera
    lens, places = covering_lens(camera)
    if capture.rgb.max() <= 1 and not _is_enclosed(scene):
        raise BadFrame("it is black")
    smooth = cv2.GaussianBlur(capture.rgb, (0, 0), 0.3 * lens.fx / camera.fx)  # As wide as a pixel of the result.
    rgb = cv2.remap(smooth, places, None, cv2.INTER_LINEAR)
    depth = valid_depth(cv2.remap(capture.depth, places, None, cv2.INTER_NEAREST))
    seats = cv2.remap(capture.labels, places, None, cv2.INTER_NEAREST).astype(int) - 1
    taken, instances = capacity.seat(scene), []
    if not np.isin(seats, [-1, *taken]).all():
        raise BadFrame("its mask shows a part that is not there")
    for seat, placed in zip(taken, scene.placed, strict=True):
        if placed.mesh < len(parts):
            part, pose = parts[placed.mesh], invert(scene.world_from_camera) @ placed.world_from_mesh
            mesh_depth, visible = _mesh_depth(part, pose, camera), seats == seat
            _check_labels(visible, depth, mesh_depth, part.diameter)
            instances.append(Instance(part.object_id, pose, (mesh_depth > 0) | visible, visible))
    return Frame(rgb, depth, camera, in_view(instances))
