"""Small training views, cut from whole labelled frames."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from perception.formats.bop import MIN_VISIBLE_FRACTION, Frame, in_view
from perception.geometry.camera import pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import invert, rigid, rotation_between, transform
from perception.geometry.views import View, crop_view, cut_view, source_pixels
from perception.scene.config import Range, ViewRanges

_PLACES = 24


def framing(view: ViewRanges, rng: np.random.Generator) -> tuple[Range, float]:
    """The spans and the largest shift of a close view, or of a wide one."""
    return (
        (view.crop_span, view.crop_shift)
        if rng.random() < view.crop_prob
        else (view.detection_span, view.detection_shift)
    )


def random_view(centre: np.ndarray, diameter: float, ranges: ViewRanges, rng: np.random.Generator) -> View:
    """Close or wide, as a render is. `centre` (3,) is the part's, in the camera frame."""
    spans, shift = framing(ranges, rng)
    facing = crop_view(centre, diameter, ranges.size, float(np.exp(rng.uniform(*np.log(spans)))))
    towards_part = np.append(rng.uniform(-1, 1, 2) * shift * ranges.size, facing.lens.fx)
    return View(facing.camera_from_view @ rotation_between(towards_part, np.array([0, 0, 1.0])), facing.lens)


def cut_frame(frame: Frame, view: View) -> Frame:
    """The frame and its labels, as the view sees them."""
    places = source_pixels(frame.camera, view.camera_from_view, view.lens)

    def nearest(image: np.ndarray) -> np.ndarray:
        return cv2.remap(image, *places, cv2.INTER_NEAREST)

    view_from_camera = invert(rigid(view.camera_from_view))
    instances = [
        replace(
            instance,
            camera_from_part=view_from_camera @ instance.camera_from_part,
            mask=nearest(instance.mask.astype(np.uint8)) > 0,
            visible=nearest(instance.visible.astype(np.uint8)) > 0,
        )
        for instance in frame.instances
    ]
    depth = nearest(frame.depth) / view.rays(pixel_centres(places[0].shape))[..., 2]
    return Frame(cut_view(frame.rgb, frame.camera, view), depth.astype(np.float32), view.lens, in_view(instances))


def _busy_point(frame: Frame, diameter: float, far: float, rng: np.random.Generator) -> np.ndarray:
    """(3,) the roughest of a few random places. Aligning bare floor to views of parts would teach that it is one."""
    size = np.array(frame.depth.shape[::-1])
    pixels = (rng.uniform(0.1, 0.9, (_PLACES, 2)) * size).astype(int)
    depths = frame.depth[pixels[:, 1], pixels[:, 0]]
    depths = np.where(depths > 0, depths, far)
    offsets = (pixel_centres((9, 9)) / 8 - 0.5) * (frame.camera.fx * diameter / depths)[:, None, None, None]
    around = (pixels[:, None, None] + offsets).astype(int).clip(0, size - 1)
    patches = frame.depth[around[..., 1], around[..., 0]]
    bends = np.diff(np.where(patches > 0, patches, np.nan), 2)
    best = (np.abs(bends) > 0.1 * diameter).sum(axis=(1, 2)).argmax()
    return frame.camera.rays(pixels[best].astype(float)) * depths[best]


def small_view(frame: Frame, parts: Sequence[Part], ranges: ViewRanges, rng: np.random.Generator) -> Frame:
    """Around one of the frame's visible parts. Without one, around a point where the depth suggests some."""
    seen = [it for it in frame.instances if it.visible.sum() > MIN_VISIBLE_FRACTION * it.mask.sum()]
    if seen:
        framed = seen[rng.integers(len(seen))]
        part = next(part for part in parts if part.object_id == framed.object_id)
        frame = replace(frame, instances=sorted(frame.instances, key=lambda instance: instance is not framed))
        centre = transform(framed.camera_from_part, part.centre)
    else:
        part = parts[int(rng.integers(len(parts)))]
        centre = _busy_point(frame, part.diameter, ranges.distance[1] * part.diameter, rng)
    return cut_frame(frame, random_view(centre, part.diameter, ranges, rng))
