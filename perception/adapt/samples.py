"""Makes training images and their targets from renders and photos."""

from dataclasses import dataclass

import cv2
import numpy as np

from perception.adapt.patches import Patches, occluder
from perception.encoder.augment import AugmentConfig
from perception.encoder.targets import blank_targets, dense_targets, to_cells
from perception.formats.bop import Frame
from perception.geometry.part import Part

Sample = dict[str, np.ndarray]
Framed = tuple[Frame, np.ndarray]
"""A frame, and the (2, 3) `image_from_frame` that cuts a training image from it."""


def plain_sample(frame: Frame, part: Part) -> Sample:
    """A frame as it is, for validation."""
    visible = frame.instances[0].visible if frame.instances else np.zeros(frame.depth.shape)
    targets = dense_targets(frame, part, np.eye(2, 3), visible.astype(np.float32))
    return {"image": frame.rgb, "mask_weight": np.ones_like(targets["mask"]), **targets}


def empty_sample(image: np.ndarray) -> Sample:
    """A piece (S, S, 3) of a photo that does not show the part."""
    targets = blank_targets(to_cells(np.zeros(image.shape[:2], np.float32)))
    return {"image": image, "mask_weight": np.ones_like(targets["mask"]), "rendered": np.array(False), **targets}


def _middle(frame: Frame) -> np.ndarray:
    return (np.array([frame.camera.width, frame.camera.height]) - 1) / 2


def _blend(front: np.ndarray, back: np.ndarray, cover: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(front, back, cover, 1 - cover)


@dataclass(frozen=True)
class SampleMaker:
    part: Part
    size: int
    augment: AugmentConfig
    patches: Patches | None
    background_share: float
    occluder_share: float

    def frame_render(self, frame: Frame, rng: np.random.Generator) -> Framed:
        return frame, self._similarity(_middle(frame), self.augment.zoom, self.augment.shift, rng)

    def frame_photo(self, views: list[tuple[Frame, Frame]], rng: np.random.Generator) -> Framed:
        """From pairs of a close and a wide view."""
        close, wide = views[rng.integers(len(views))]
        frame, zoom, shift = (close, 1.2, 0.12) if rng.random() < 0.7 else (wide, 1.7, 0.35)
        return frame, self._similarity(_middle(frame), zoom, shift, rng)

    def decoy_view(self, rgb: np.ndarray, decoy: np.ndarray, span: float, rng: np.random.Generator) -> np.ndarray:
        """(S, S, 3) of a decoy (x, y, diameter, ...), framed as a close view frames the part."""
        return self.cut(rgb, self._similarity(decoy[:2], 1.4, 0.15, rng, span * self.size / decoy[2]))

    def _similarity(
        self, middle: np.ndarray, zoom: float, shift: float, rng: np.random.Generator, scale: float = 1.0
    ) -> np.ndarray:
        """A random turn, zoom and shift about the pixel `middle`, which goes to the middle of the training image."""
        turn, power, *sideways = rng.uniform(-1, 1, 4)
        warp = cv2.getRotationMatrix2D(middle.tolist(), turn * self.augment.roll_deg, scale * zoom**power)
        warp[:, 2] += (self.size - 1) / 2 - middle + np.array(sideways) * shift * self.size
        return warp

    def cut(self, image: np.ndarray, warp: np.ndarray, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
        return cv2.warpAffine(image, warp, (self.size, self.size), borderMode=border)

    def compose(self, frame: Frame, warp: np.ndarray, rendered: bool, rng: np.random.Generator) -> Sample:
        # Black corners on every render would give it away. A few teach what lies past the edge of a frame.
        image = self.cut(frame.rgb, warp, cv2.BORDER_CONSTANT if rng.random() < 0.15 else cv2.BORDER_REPLICATE)
        visible = np.zeros((self.size, self.size), np.float32)
        if frame.instances:
            visible = self.cut(frame.instances[0].visible.astype(np.float32), warp)
        weight = np.ones_like(to_cells(visible))
        behind = image
        if self.patches and rng.random() < self.background_share * (1 if rendered else 0.5):
            behind, sureness = self.patches.draw(self.size, rng)
            near_part = cv2.dilate(to_cells(visible), np.ones((3, 3), np.uint8)) > 0
            weight[~near_part] = sureness
        elif not rendered:  # The survey may have missed the part there, or something may cover it.
            doubtful = frame.instances[0].mask & ~frame.instances[0].visible
            weight -= to_cells(self.cut(doubtful.astype(np.float32), warp))
        image = _blend(cv2.convertScaleAbs(image, alpha=self.augment.part_gain ** rng.uniform(-1, 1)), behind, visible)
        if self.patches and rng.random() < self.occluder_share:
            cover = occluder(visible, rng)
            image, visible = _blend(self.patches.draw(self.size, rng)[0], image, cover), visible * (1 - cover)
        targets = dense_targets(frame, self.part, warp, visible)
        return {"image": image, "mask_weight": weight, "rendered": np.array(rendered), **targets}
