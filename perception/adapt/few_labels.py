"""A few labelled real frames, for users who have some."""

from pathlib import Path

import cv2
import numpy as np

from perception.adapt.pseudo_labelling import redraw
from perception.data.photos import Photo, PseudoLabel
from perception.errors import require
from perception.formats.bop import Frame, find_scene, read_scene_images, read_targets, refuse_test_scene
from perception.formats.images import read_image
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.views import crop_view, cut_view
from perception.metrics.pose import countable
from perception.runtime.pose.maps import STRIDE, InputSpec


def load_labelled(folder: Path, part: Part, input_spec: InputSpec, most: int) -> list[tuple[Frame, Frame]]:
    """Views of up to `most` labelled parts in a BOP scene, as `redraw` makes them."""
    scene = find_scene(folder)
    refuse_test_scene(scene, "data.labelled")
    targets = read_targets(scene)
    labels = [
        (image, target)
        for image in read_scene_images(scene)
        for target in countable(targets.get(image.image_id, []), part)
    ]
    require(labels, f"{scene} has no visible object {part.object_id}. Give data.labelled a scene of this part.")
    views, cells = [], (input_spec.size // STRIDE,) * 2
    for image, target in labels[:: -(-len(labels) // most)]:
        photo, visible = Photo(*image.read()), np.ones(cells, np.float32)
        if target.visible_mask:
            view = crop_view(
                transform(target.camera_from_part, part.centre), part.diameter, input_spec.size, input_spec.span
            )
            mask = (read_image(target.visible_mask)[..., 0] > 0).astype(np.float32)
            visible = cv2.resize(cut_view(mask, photo.camera, view), cells, interpolation=cv2.INTER_AREA)
        views.append(redraw(photo, PseudoLabel(0, target.camera_from_part, 1.0, visible), part, input_spec))
    return views
