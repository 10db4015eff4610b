"""Self-training: the teacher's poses in the photos, redrawn from the mesh as dense labels."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from perception.data.photos import Photo, PseudoLabel
from perception.formats.bop import Frame, Instance
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import View, crop_view, cut_view
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.maps import InputSpec, warp_map

_WIDE_ZOOM = 0.42


def _decoys(rivals: Sequence[Estimate], centre: np.ndarray, part: Part, camera: Camera) -> np.ndarray:
    """As in `PseudoLabel`, without the rivals that are just the part at `centre` (3,) again."""
    decoys = []
    for rival in rivals:
        place = transform(rival.camera_from_part, part.centre)
        if np.linalg.norm(place * centre[2] / place[2] - centre) > 0.7 * part.diameter:
            decoys.append([*camera.project(place), camera.fx * part.diameter / place[2], rival.confidence])
    return np.reshape(decoys, (-1, 4))


def _guesses_in_a_window(estimator: PoseEstimator, photo: Photo, rng: np.random.Generator) -> list[Estimate]:
    """Half the photo's sides are searched more finely, and what the part outshines in the whole comes forward."""
    height, width = photo.camera.height // 2, photo.camera.width // 2
    if min(height, width) < estimator.input_spec.size:
        return []
    top, left = rng.integers((height + 1, width + 1)).tolist()
    return estimator.detect(photo.rgb[top:, left:][:height, :width], photo.camera.window(left, top, width, height))


def survey(
    estimator: PoseEstimator, photos: Sequence[Photo], earlier: Sequence[PseudoLabel], rng: np.random.Generator
) -> list[PseudoLabel]:
    """The part in each photo where it is found. The confidence is how well the posed mesh explains the network.

    The decoys of the `earlier` survey are kept, or what was learnt from them would fade.
    """
    sightings, known = [], {sighting.photo: [sighting.decoys] for sighting in earlier}
    for index, photo in enumerate(photos):
        guesses = estimator.detect(photo.rgb, photo.camera)
        estimate = estimator.finalize(photo.rgb, photo.camera, guesses)
        if estimate is not None:
            centre = transform(estimate.camera_from_part, estimator.part.centre)
            (maps,) = estimator.run_network(photo.rgb, photo.camera, [estimator.crop_view(centre)])
            rivals = guesses[1:] + _guesses_in_a_window(estimator, photo, rng)
            decoys = np.concatenate([*known.get(index, []), _decoys(rivals, centre, estimator.part, photo.camera)])
            sightings.append(PseudoLabel(index, estimate.camera_from_part, estimate.confidence, maps.mask, decoys))
    return sightings


def redraw(photo: Photo, sighting: PseudoLabel, part: Part, input_spec: InputSpec) -> tuple[Frame, Frame]:
    """A close and a wide view of the part, with dense labels drawn from the sighting's pose.

    Both are twice the training size, which leaves room to turn and shift them.
    """
    centre = transform(sighting.camera_from_part, part.centre)
    seen_in = crop_view(centre, part.diameter, input_spec.size, input_spec.span)

    def frame(zoom: float) -> Frame:
        side = 2 * input_spec.size
        view: View = replace(seen_in, lens=Camera.centred(side, side, seen_in.lens.fx * zoom))
        view_from_part = invert(rigid(view.camera_from_view)) @ sighting.camera_from_part
        depth = draw_depth(part, view_from_part, view.lens).astype(np.float32)
        seen = warp_map(sighting.mask, seen_in, view, cv2.BORDER_REPLICATE)
        instance = Instance(part.object_id, view_from_part, depth > 0, (depth > 0) & (seen > 0.3))
        return Frame(cut_view(photo.rgb, photo.camera, view), depth, view.lens, [instance])

    return frame(1.0), frame(_WIDE_ZOOM)
