"""Small training views, cut from whole labelled frames with the framing that rendered views have."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from perception.formats.bop import MIN_VISIBLE_FRACTION, Frame, in_view
from perception.geometry.camera import pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import rotation_between, transform
from perception.geometry.views import View, crop_view, cut_depth, cut_view, source_pixels
from perception.scene.config import Range, ViewRanges

_OPTICAL_AXIS = np.array([0, 0, 1.0])
_CANDIDATE_POINTS = 24  # Among which `_rough_point` chooses.
_PATCH_SAMPLES = 9  # Depth readings along each side of the patch around a candidate point.
_DEPTH_EDGE = 0.1  # Diameters. A larger second difference of depth counts as an edge.


def sample_framing(ranges: ViewRanges, rng: np.random.Generator) -> tuple[Range, float]:
    """Chooses between a crop and a detection view, and returns its range of spans and its largest shift."""
    if rng.random() < ranges.crop_prob:
        return ranges.crop_span, ranges.crop_shift
    return ranges.detection_span, ranges.detection_shift


def random_view(centre: np.ndarray, diameter: float, ranges: ViewRanges, rng: np.random.Generator) -> View:
    """Samples a crop or a detection view of a part whose `centre` (3,) is in the camera frame, in metres."""
    span_range, max_shift = sample_framing(ranges, rng)
    log_span = rng.uniform(*np.log(span_range))
    centred_view = crop_view(centre, diameter, ranges.size, float(np.exp(log_span)))

    # The view is rotated, and not translated, to put the part off centre.
    offset_pixels = rng.uniform(-1, 1, 2) * max_shift * ranges.size
    ray_to_part = np.append(offset_pixels, centred_view.intrinsics.fx)
    camera_from_view = centred_view.camera_from_view @ rotation_between(ray_to_part, _OPTICAL_AXIS)
    return View(camera_from_view, centred_view.intrinsics)


def cut_frame(frame: Frame, view: View) -> Frame:
    """Warps a frame's image, depth, masks and poses into a view."""
    source_x, source_y = source_pixels(frame.camera, view.camera_from_view, view.intrinsics)

    def warp(image: np.ndarray) -> np.ndarray:
        return cv2.remap(image, source_x, source_y, cv2.INTER_NEAREST)

    instances = [
        replace(
            instance,
            camera_from_part=view.view_from_camera @ instance.camera_from_part,
            mask=warp(instance.mask.astype(np.uint8)) > 0,
            visible=warp(instance.visible.astype(np.uint8)) > 0,
        )
        for instance in frame.instances
    ]
    depth = cut_depth(frame.depth, frame.camera, view)
    rgb = cut_view(frame.rgb, frame.camera, view)
    return Frame(rgb, depth, view.intrinsics, in_view(instances))


def small_view(frame: Frame, parts: Sequence[Part], ranges: ViewRanges, rng: np.random.Generator) -> Frame:
    """Cuts a random view around one of the frame's visible instances, which becomes the view's first.

    If the frame has none, as an unlabelled one does, the view is around a point where the depth suggests objects.
    """
    visible_instances = [
        instance for instance in frame.instances if instance.visible.sum() > MIN_VISIBLE_FRACTION * instance.mask.sum()
    ]
    if visible_instances:
        target = visible_instances[rng.integers(len(visible_instances))]
        part = next(part for part in parts if part.object_id == target.object_id)
        target_first = sorted(frame.instances, key=lambda instance: instance is not target)
        frame = replace(frame, instances=target_first)
        centre = transform(target.camera_from_part, part.centre)
    else:
        part = parts[int(rng.integers(len(parts)))]
        max_distance = ranges.distance[1] * part.diameter
        centre = _rough_point(frame, part.diameter, max_distance, rng)
    return cut_frame(frame, random_view(centre, part.diameter, ranges, rng))


def _rough_point(frame: Frame, diameter: float, default_depth: float, rng: np.random.Generator) -> np.ndarray:
    """Of a few random points, the one with the most depth edges around it, as (3,) in the camera frame.

    Bare floor is avoided, because aligning its features with those of rendered parts would teach that it is a part.
    A point with no depth reading is taken to be at `default_depth`.
    """
    image_size = np.array(frame.depth.shape[::-1])
    pixels = (rng.uniform(0.1, 0.9, (_CANDIDATE_POINTS, 2)) * image_size).astype(int)
    depths = frame.depth[pixels[:, 1], pixels[:, 0]]
    depths = np.where(depths > 0, depths, default_depth)

    # Each patch is as wide as the part would appear at that depth.
    unit_grid = pixel_centres((_PATCH_SAMPLES, _PATCH_SAMPLES)) / (_PATCH_SAMPLES - 1) - 0.5
    patch_widths = frame.camera.fx * diameter / depths
    offsets = unit_grid * patch_widths[:, None, None, None]
    patch_pixels = (pixels[:, None, None] + offsets).astype(int).clip(0, image_size - 1)
    patches = frame.depth[patch_pixels[..., 1], patch_pixels[..., 0]]

    second_differences = np.diff(np.where(patches > 0, patches, np.nan), 2)
    edge_counts = (np.abs(second_differences) > _DEPTH_EDGE * diameter).sum(axis=(1, 2))
    roughest = edge_counts.argmax()
    return frame.camera.rays(pixels[roughest].astype(float)) * depths[roughest]
