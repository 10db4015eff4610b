"""Trains on renders that a CycleGAN has translated to the real domain, where it left the part in place."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from perception.adapt.context import Step
from perception.adapt.method import Method
from perception.adapt.translator import Translator, train_translator
from perception.data.augment import to_float
from perception.errors import require
from perception.formats.migrations import current_keys

_TRANSLATOR_BATCH_SIZE = 4  # Images of each domain.
_MIN_EDGE_CORRELATION = 0.5  # Below it, the generator has painted over the part.
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)
_ECC_BLUR_SIZE = 3  # Pixels.
_INPAINT_RADIUS = 3  # Pixels.
_DROPPED_BRIGHTNESS = 0.3  # In the logged images.


def _accepting_both_spellings(constructor: Callable[..., None]) -> Callable[..., None]:
    """Lets a constructor take its keyword arguments by their stored names too, which stay out of its signature."""

    @functools.wraps(constructor)
    def construct(self: "CycleGAN", *arguments: Any, **keywords: Any) -> None:
        constructor(self, *arguments, **current_keys(keywords, "CycleGAN"))

    return construct


class CycleGAN(Method):
    """Translates renders so that they look like the photos.

    Args:
        prob: The probability that a render is translated.
        start: The fraction of training at which the translator is trained. The teacher so far holds it to the labels.
        steps: The length of the translator's own training.
        consistency: The weight of the teacher's mask and surface losses on the translated images.
        max_movement: Pixels. A translation that moves the part further is dropped, and the render is used.
        translator: Its file. One that exists is used as it is. By default, translator.ckpt in the trainer's folder.
    """

    aligns = False

    @_accepting_both_spellings
    def __init__(
        self,
        prob: float = 0.5,
        start: float = 0.15,
        steps: int = 500,
        consistency: float = 0.1,
        max_movement: float = 1.0,
        translator: Path | None = None,
    ) -> None:
        require(0 <= prob <= 1 and 0 <= start < 1, "CycleGAN's prob and start must lie between 0 and 1.")
        require(min(steps, max_movement) > 0, "CycleGAN's steps and max_movement must be above 0.")
        require(consistency >= 0, f"CycleGAN's consistency is {consistency}. It must be at least 0.")
        super().__init__(weight=prob, warm_up=0)
        self.start = start
        self.steps = steps
        self.consistency = consistency
        self.max_movement = max_movement
        self._translator_path = translator
        # Holding only the translator's method keeps its weights out of the encoder's checkpoint and optimizer.
        self._translate: Callable[[Tensor, torch.Generator], Tensor] | None = None

    @property
    def prob(self) -> float:
        return self.weight

    @prob.setter
    def prob(self, value: float) -> None:
        self.weight = value

    share = prob

    @property
    def most_movement(self) -> float:
        """Another name for `max_movement`, as `share` is for `prob`."""
        return self.max_movement

    @most_movement.setter
    def most_movement(self, value: float) -> None:
        self.max_movement = value

    def restyle(self, images: Tensor, step: Step) -> Tensor:
        if step.progress < self.start:
            return images
        if self._translate is None:
            self._translate = self._shared_translator(step, images.device).to_real

        is_rendered = step.batch["rendered"]
        is_drawn = torch.rand(len(is_rendered), generator=step.generator, device=images.device) < self.prob
        chosen = (is_drawn & is_rendered).nonzero()[:, 0]
        if not len(chosen):
            return images
        originals = images[chosen]
        translated = self._translate(originals, step.generator)
        if "object_mask" in step.batch:
            # A generator rings a small object with a halo, to keep it visible for the cycle. Photos have no such cue.
            masks = step.batch["object_mask"][chosen]
            backgrounds = self._translate(without_objects(originals, masks), step.generator)
            translated = torch.lerp(backgrounds, translated, masks[:, None])
            step.logger.log_images("cyclegan: before, after", [originals, translated])
            return images.index_put((chosen,), translated)

        movements = _part_movements(originals, translated, step.batch["mask"][chosen])
        is_kept = movements <= self.max_movement

        step.logger.log_scalar("cyclegan/dropped_share", 1 - is_kept.float().mean())
        step.logger.log_scalar("cyclegan/median_movement_px", movements.clamp(max=images.shape[2]).median())
        if step.logger.wants_images:
            brightness = torch.where(is_kept, 1, _DROPPED_BRIGHTNESS)[:, None, None, None]
            step.logger.log_images("cyclegan: before, after (dark if dropped)", [originals, translated * brightness])
        return images.index_put((chosen[is_kept],), translated[is_kept])

    def _shared_translator(self, step: Step, device: torch.device) -> Translator:
        """The first process trains the translator, and the others then read its file."""
        strategy = step.run.strategy
        if strategy.is_global_zero:
            translator = self._train_or_read_translator(step, device)
            strategy.barrier()
        else:
            strategy.barrier()
            translator = self._train_or_read_translator(step, device)
        strategy.barrier()
        return translator

    def _train_or_read_translator(self, step: Step, device: torch.device) -> Translator:
        batches = step.run.batches(_TRANSLATOR_BATCH_SIZE, _TRANSLATOR_BATCH_SIZE)

        def batch_on_device(number: int) -> dict[str, Tensor]:
            return {name: torch.as_tensor(array, device=device) for name, array in batches(number).items()}

        return train_translator(
            path=self._translator_path or step.run.folder / "translator.ckpt",
            steps=self.steps,
            batches=batch_on_device,
            teacher=copy.deepcopy(step.teacher).eval(),
            consistency=self.consistency,
            dtype=step.run.dtype,
            seed=step.run.seed,
        )


def without_objects(images: Tensor, masks: Tensor) -> Tensor:
    """Inpaints the pixels of masks (B, H, W) in images (B, 3, H, W) from 0 to 1."""
    pixels = (255 * images).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    inpainted = []
    for image, mask in zip(pixels, masks.cpu().numpy(), strict=True):
        with_edge = cv2.dilate((mask > 0).astype(np.uint8), np.ones((3, 3), np.uint8))
        inpainted.append(cv2.inpaint(image, with_edge, _INPAINT_RADIUS, cv2.INPAINT_TELEA))
    return to_float(torch.from_numpy(np.stack(inpainted)).to(images.device))


def part_movement(before: np.ndarray, after: np.ndarray, mask: np.ndarray) -> float:
    """Returns the mean distance in pixels by which the part moved between two images, or inf if it is gone.

    It fits an affine warp to the edges around the part, which detects shifts, rotations and changes of size.

    Args:
        before: (S, S, 3) float32, as is `after`.
        mask: (S, S) bool, the part's pixels in `before`.
    """
    if not mask.any():
        return 0.0
    near_part = cv2.dilate(mask.astype(np.uint8), np.ones((5, 5), np.uint8))
    identity = np.eye(2, 3, dtype=np.float32)
    try:
        correlation, warp = cv2.findTransformECC(
            _edges(after), _edges(before), identity, cv2.MOTION_AFFINE, _ECC_CRITERIA, near_part, _ECC_BLUR_SIZE
        )
    except cv2.error:  # It fails to converge on images that have nothing in common.
        return np.inf
    pixels = np.argwhere(mask)[:, ::-1]
    displacements = pixels @ warp[:, :2].T + warp[:, 2] - pixels
    mean_distance = float(np.linalg.norm(displacements, axis=1).mean())
    return mean_distance if correlation >= _MIN_EDGE_CORRELATION else np.inf


def _part_movements(before: Tensor, after: Tensor, masks: Tensor) -> Tensor:
    """Returns (B,) pixels, for images (B, 3, S, S) and the part's masks (B, h, w) on the feature map."""
    images_before = before.permute(0, 2, 3, 1).cpu().numpy()
    images_after = after.permute(0, 2, 3, 1).cpu().numpy()
    movements = []
    for image_before, image_after, mask in zip(images_before, images_after, masks.cpu().numpy(), strict=True):
        full_size_mask = cv2.resize(mask, image_before.shape[1::-1]) > 0.5
        movements.append(part_movement(image_before, image_after, full_size_mask))
    return before.new_tensor(movements)


def _edges(image: np.ndarray) -> np.ndarray:
    blurred = cv2.GaussianBlur(image, (0, 0), 0.8)
    gradient = cv2.magnitude(cv2.Sobel(blurred, cv2.CV_32F, 1, 0), cv2.Sobel(blurred, cv2.CV_32F, 0, 1))
    return np.sqrt(gradient.max(axis=2))  # The root makes a change of contrast matter little.
