"""Makes training images and their targets from renders and photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from perception.adapt.cut_paste import Patches, occluder
from perception.data.augment import AugmentConfig
from perception.encoder.depth import depth_planes
from perception.encoder.targets import blank_targets, dense_targets, to_feature_map
from perception.formats.bop import Frame
from perception.geometry.part import Part

Sample = dict[str, np.ndarray]
Framed = tuple[Frame, np.ndarray]
"""A frame, and the (2, 3) `image_from_frame` that cuts a training image from it."""


def _visible(frame: Frame) -> np.ndarray:
    """(H, W) float32, 1 on any part."""
    return sum((instance.visible for instance in frame.instances), np.zeros(frame.depth.shape, np.float32))


def depth_sample(
    frame: Frame, depth: np.ndarray, warp: np.ndarray, size: int, border: int = cv2.BORDER_REPLICATE
) -> Sample:
    """What `relief` needs, for the image that `warp` cuts. `depth` (H, W) is the frame's, as sensed."""
    planes = depth_planes(torch.from_numpy(depth)).numpy()
    return {
        "depth": cv2.warpAffine(planes, warp, (size, size), borderMode=border).transpose(2, 0, 1),
        "focal": np.array(frame.camera.fx * np.hypot(*warp[0, :2]), np.float32),
    }


def plain_sample(frame: Frame, parts: Sequence[Part]) -> Sample:
    """A frame as it is, for validation."""
    targets = dense_targets(frame, parts, np.eye(2, 3), _visible(frame))
    return {"image": frame.rgb, "mask_weight": np.ones_like(targets["mask"]), **targets}


def empty_sample(image: np.ndarray) -> Sample:
    """A piece (S, S, 3) of a photo that does not show the part."""
    targets = blank_targets(to_feature_map(np.zeros(image.shape[:2], np.float32)))
    return {"image": image, "mask_weight": np.ones_like(targets["mask"]), "rendered": np.array(False), **targets}


def random_border(rng: np.random.Generator) -> int:
    """Black corners on every render would give it away. A few teach what lies past the edge of a frame."""
    return cv2.BORDER_CONSTANT if rng.random() < 0.15 else cv2.BORDER_REPLICATE


def _middle(frame: Frame) -> np.ndarray:
    return (np.array([frame.camera.width, frame.camera.height]) - 1) / 2


def _blend(front: np.ndarray, back: np.ndarray, cover: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(front, back, cover, 1 - cover)


@dataclass(frozen=True)
class SampleMaker:
    parts: Sequence[Part]
    size: int
    augment: AugmentConfig
    patches: Patches | None
    background_prob: float
    occluder_prob: float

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
        image = self.cut(frame.rgb, warp, random_border(rng))
        visible = self.cut(_visible(frame), warp)
        weight = np.ones_like(to_feature_map(visible))
        behind = image
        if self.patches and rng.random() < self.background_prob * (1 if rendered else 0.5):
            behind, sureness = self.patches.draw(self.size, rng)
            near_part = cv2.dilate(to_feature_map(visible), np.ones((3, 3), np.uint8)) > 0
            weight[~near_part] = sureness
        elif not rendered:  # The survey may have missed the part there, or something may cover it.
            doubtful = frame.instances[0].mask & ~frame.instances[0].visible
            weight -= to_feature_map(self.cut(doubtful.astype(np.float32), warp))
        image = _blend(cv2.convertScaleAbs(image, alpha=self.augment.part_gain ** rng.uniform(-1, 1)), behind, visible)
        if self.patches and rng.random() < self.occluder_prob:
            cover = occluder(visible, rng)
            image, visible = _blend(self.patches.draw(self.size, rng)[0], image, cover), visible * (1 - cover)
        targets = dense_targets(frame, self.parts, warp, visible)
        return {"image": image, "mask_weight": weight, "rendered": np.array(rendered), **targets}
