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
from perception.geometry.camera import Camera, pixel_centres, valid_depth
from perception.geometry.part import Part
from perception.geometry.poses import invert
from perception.geometry.raster import draw_depth
from perception.render.replicator.process import Capture
from perception.scene.description import Capacity, Scene

_ANTI_ALIASING_SIGMA = 0.3  # In pixels of the frame. It makes the blur about one of them wide.
_NO_MESH = -1
_NEIGHBOURS = np.ones((3, 3), np.uint8)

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


class DrawnScene(NamedTuple):
    frame: Frame
    meshes: np.ndarray
    """(H, W) the index of the visible mesh among the assets', or -1."""


@lru_cache(maxsize=256)
def covering_camera(camera: Camera, tile_size: tuple[int, int]) -> CoveringCamera:
    """The camera that Replicator draws a tile through in place of `camera`, with a pixel of margin."""
    rays = camera.rays(pixel_centres((camera.height, camera.width)))
    one_pixel = 1 / np.array([camera.fx, camera.fy])
    half_extent = np.abs(rays[..., :2]).max(axis=(0, 1)) + one_pixel  # On the plane z = 1.
    width, height = tile_size
    focal_length = float((np.array([width, height]) / 2 / half_extent).min())
    covering = Camera.centred(width, height, focal_length)
    return CoveringCamera(covering, covering.project(rays).astype(np.float32))


def checked_frame(capture: Capture, scene: Scene, parts: Sequence[Part], capacity: Capacity) -> DrawnScene:
    """Resamples and labels the tile of `scene`. Amodal masks come from the mesh, since Replicator has none.

    Raises:
        BadFrame: If the image is black, or a mask or the depth disagrees with the projected mesh.
    """
    part_labels = [1 + slot for slot, mesh in enumerate(capacity.mesh_slots) if mesh < len(parts)]
    may_be_inside_clutter = valid_depth(capture.depth).all() and not np.isin(capture.labels, part_labels).any()
    if capture.rgb.max() <= 1 and not may_be_inside_clutter:
        raise BadFrame("it is black")

    camera = scene.camera
    tile_height, tile_width = capture.depth.shape
    covering, pixel_map = covering_camera(camera, (tile_width, tile_height))
    blurred = cv2.GaussianBlur(capture.rgb, (0, 0), _ANTI_ALIASING_SIGMA * covering.fx / camera.fx)
    rgb = cv2.remap(blurred, pixel_map, None, cv2.INTER_LINEAR)
    depth = valid_depth(cv2.remap(capture.depth, pixel_map, None, cv2.INTER_NEAREST))
    slot_image = cv2.remap(capture.labels, pixel_map, None, cv2.INTER_NEAREST).astype(int) - 1

    mesh_slots = capacity.assign_slots(scene)
    if not np.isin(slot_image, [_NO_MESH, *mesh_slots]).all():
        raise BadFrame("its mask shows a part that is not there")

    camera_from_world = invert(scene.world_from_camera)
    instances = []
    is_labelled = np.zeros(depth.shape, bool)
    for slot, placed in zip(mesh_slots, scene.placed, strict=True):
        if placed.mesh >= len(parts):  # The robot's links and the clutter are no instances.
            continue
        part = parts[placed.mesh]
        camera_from_part = camera_from_world @ placed.world_from_mesh
        mesh_depth = _project_mesh(part, camera_from_part, camera, (tile_width, tile_height))
        drawn = slot_image == slot
        _check_against_mesh(drawn, depth, mesh_depth, part.diameter)
        visible = _exact_mask(drawn, depth, mesh_depth, part.diameter) & ~is_labelled
        is_labelled |= visible
        depth[drawn] = 0
        depth[visible] = mesh_depth[visible]
        slot_image[drawn] = _NO_MESH
        slot_image[visible] = slot
        instances.append(Instance(part.object_id, camera_from_part, mesh_depth > 0, visible))
    meshes = np.array([*capacity.mesh_slots, _NO_MESH])[slot_image]
    return DrawnScene(Frame(rgb, depth, camera, in_view(instances)), meshes)


def _project_mesh(part: Part, camera_from_part: np.ndarray, camera: Camera, tile_size: tuple[int, int]) -> np.ndarray:
    """(H, W) depth of the part alone, in metres, and 0 where it is not."""
    if not any(camera.distortion):
        return draw_depth(part, camera_from_part, camera)
    # Distortion bends the edges of large triangles, so they are drawn without it and resampled.
    covering, pixel_map = covering_camera(camera, tile_size)
    return cv2.remap(draw_depth(part, camera_from_part, covering), pixel_map, None, cv2.INTER_NEAREST)


def _exact_mask(drawn: np.ndarray, depth: np.ndarray, mesh_depth: np.ndarray, diameter: float) -> np.ndarray:
    """Gives a resampled mask the mesh's own outline, as a tile's nearest pixel may be a third of a pixel away."""
    is_beside = cv2.dilate(drawn.astype(np.uint8), _NEIGHBOURS) > 0
    is_behind = (depth == 0) | (depth > mesh_depth + _DEPTH_TOLERANCE * diameter)
    return (mesh_depth > 0) & (drawn | (is_beside & is_behind))


def _check_against_mesh(visible: np.ndarray, depth: np.ndarray, mesh_depth: np.ndarray, diameter: float) -> None:
    """Raises `BadFrame` if too many pixels are wrong. The outline is ignored, since half a pixel decides it."""
    silhouette = (mesh_depth > 0).astype(np.uint8)
    inside = cv2.erode(silhouette, _NEIGHBOURS) > 0
    outside = cv2.dilate(silhouette, _NEIGHBOURS) == 0
    tolerance = _DEPTH_TOLERANCE * diameter
    allowed_errors = _ALLOWED_WRONG_PIXELS + _ALLOWED_WRONG_FRACTION * inside.sum()

    occluded = (depth > 0) & (depth < mesh_depth - tolerance)
    missing = inside & ~occluded & ~visible
    spurious = outside & visible
    if missing.sum() + spurious.sum() > allowed_errors:
        raise BadFrame("its mask disagrees with the projected mesh" if visible.any() else "its mask is empty")

    # A resampled pixel of a slanted surface has a depth between those of its neighbours.
    is_too_near = depth < cv2.erode(mesh_depth, _NEIGHBOURS) - tolerance
    is_too_far = depth > cv2.dilate(mesh_depth, _NEIGHBOURS) + tolerance
    wrong_depth = inside & visible & (is_too_near | is_too_far)
    if wrong_depth.sum() > allowed_errors:
        raise BadFrame("its depth disagrees with the projected mesh")
