"""Self-training: the teacher's poses in the photos, redrawn from the mesh as dense labels."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from perception.adapt.photos import Photo, Sighting
from perception.formats.bop import Frame, Instance
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth
from perception.geometry.views import View, cut_view, look_view
from perception.runtime.estimate import Estimate
from perception.runtime.locator import Locator
from perception.runtime.maps import Optics, carry_cells

_WIDE_ZOOM = 0.42


def _decoys(rivals: Sequence[Estimate], centre: np.ndarray, part: Part, camera: Camera) -> np.ndarray:
    """As in `Sighting`, without the rivals that are just the part at `centre` (3,) again."""
    decoys = []
    for rival in rivals:
        place = transform(rival.camera_from_part, part.centre)
        if np.linalg.norm(place * centre[2] / place[2] - centre) > 0.7 * part.diameter:
            decoys.append([*camera.project(place), camera.fx * part.diameter / place[2], rival.confidence])
    return np.reshape(decoys, (-1, 4))


def _guesses_in_a_window(locator: Locator, photo: Photo, rng: np.random.Generator) -> list[Estimate]:
    """Half the photo's sides are searched more finely, and what the part outshines in the whole comes forward."""
    height, width = photo.camera.height // 2, photo.camera.width // 2
    if min(height, width) < locator.optics.size:
        return []
    top, left = rng.integers((height + 1, width + 1)).tolist()
    return locator.guesses(photo.rgb[top:, left:][:height, :width], photo.camera.window(left, top, width, height))


def survey(
    locator: Locator, photos: Sequence[Photo], earlier: Sequence[Sighting], rng: np.random.Generator
) -> list[Sighting]:
    """The part in each photo where it is found. The confidence is how well the posed mesh explains the network.

    The decoys of the `earlier` survey are kept, or what was learnt from them would fade.
    """
    sightings, known = [], {sighting.photo: [sighting.decoys] for sighting in earlier}
    for index, photo in enumerate(photos):
        guesses = locator.guesses(photo.rgb, photo.camera)
        estimate = locator.settle(photo.rgb, photo.camera, guesses)
        if estimate is not None:
            centre = transform(estimate.camera_from_part, locator.part.centre)
            (maps,) = locator.see(photo.rgb, photo.camera, [locator.close_view(centre)])
            rivals = guesses[1:] + _guesses_in_a_window(locator, photo, rng)
            decoys = np.concatenate([*known.get(index, []), _decoys(rivals, centre, locator.part, photo.camera)])
            sightings.append(Sighting(index, estimate.camera_from_part, estimate.confidence, maps.mask, decoys))
    return sightings


def redraw(photo: Photo, sighting: Sighting, part: Part, optics: Optics) -> tuple[Frame, Frame]:
    """A close and a wide view of the part, with dense labels drawn from the sighting's pose.

    Both are twice the training size, which leaves room to turn and shift them.
    """
    centre = transform(sighting.camera_from_part, part.centre)
    seen_in = look_view(centre, part.diameter, optics.size, optics.span)

    def frame(zoom: float) -> Frame:
        side = 2 * optics.size
        view: View = replace(seen_in, lens=Camera.centred(side, side, seen_in.lens.fx * zoom))
        view_from_part = invert(rigid(view.camera_from_view)) @ sighting.camera_from_part
        depth = draw_depth(part, view_from_part, view.lens).astype(np.float32)
        seen = carry_cells(sighting.mask, seen_in, view, cv2.BORDER_REPLICATE)
        instance = Instance(part.object_id, view_from_part, depth > 0, (depth > 0) & (seen > 0.3))
        return Frame(cut_view(photo.rgb, photo.camera, view), depth, view.lens, [instance])

    return frame(1.0), frame(_WIDE_ZOOM)
