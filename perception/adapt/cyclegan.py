"""Trains on renders that a CycleGAN has made to look like the photos, where it left the part in place."""

import copy
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from perception.adapt.method import Method, Step
from perception.adapt.pictures import log_sheet, wants_pictures
from perception.adapt.translator import Translator, train_translator
from perception.errors import require

_BATCH = 4
_MIN_LIKENESS = 0.5  # Correlation of the edges, under which the part has been painted over.


def _edges(image: np.ndarray) -> np.ndarray:
    smooth = cv2.GaussianBlur(image, (0, 0), 0.8)
    slopes = cv2.magnitude(cv2.Sobel(smooth, cv2.CV_32F, 1, 0), cv2.Sobel(smooth, cv2.CV_32F, 0, 1))
    return np.sqrt(slopes.max(axis=2))  # So that a change of contrast matters little.


def movement(before: np.ndarray, after: np.ndarray, mask: np.ndarray) -> float:
    """Mean distance in pixels by which the part moved between two images (S, S, 3) float32; inf if it is lost.

    `mask` (S, S) bool is where it was. An affine fit of the edges there sees shifts, turns and changes of size.
    """
    if not mask.any():
        return 0.0
    around = cv2.dilate(mask.astype(np.uint8), np.ones((5, 5), np.uint8))
    start, until = np.eye(2, 3, dtype=np.float32), (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)
    try:
        likeness, warp = cv2.findTransformECC(_edges(after), _edges(before), start, cv2.MOTION_AFFINE, until, around, 3)
    except cv2.error:  # Its way of saying that the images have nothing in common.
        return np.inf
    pixels = np.argwhere(mask)[:, ::-1]
    moved = np.linalg.norm(pixels @ warp[:, :2].T + warp[:, 2] - pixels, axis=1).mean()
    return float(moved) if likeness >= _MIN_LIKENESS else np.inf


class CycleGAN(Method):
    """Translates renders into the photos' look.

    Args:
        prob: Of the renders that are translated.
        start: Share of the run at which the translator is trained. The encoder so far holds it to the labels.
        steps: Of the translator's own training.
        consistency: Weight of that encoder's mask and surface losses on the translated images.
        max_movement: Pixels. A translation that moves the part further is dropped, and the render used.
        translator: Its file. One that exists is used as it is. By default, translator.ckpt in the trainer's folder.
    """

    aligns = False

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
        super().__init__(prob, 0)
        self.start, self.steps, self.consistency, self.max_movement = start, steps, consistency, max_movement
        self._path = translator
        self._trained: list[Translator] = []  # In a list, to stay out of the encoder's checkpoint and optimizer.

    def _translator(self, step: Step) -> Translator:
        module, trainer = step.module, step.module.trainer
        if not self._trained:
            path, stream = self._path or Path(trainer.default_root_dir, "translator.ckpt"), module.data.stream(_BATCH)

            def batch(number: int) -> dict[str, Tensor]:
                return {name: torch.as_tensor(array, device=module.device) for name, array in stream(number).items()}

            teacher = copy.deepcopy(module.teacher).eval()
            for turn in (True, False):  # One process trains it, and the others then read it.
                if trainer.is_global_zero == turn:
                    settings = teacher, self.consistency, module.fast_dtype, module.data.seed
                    self._trained.append(train_translator(path, self.steps, batch, *settings))
                trainer.strategy.barrier()
        return self._trained[0]

    def restyle(self, images: Tensor, step: Step) -> Tensor:
        if step.progress < self.start:
            return images
        translator, rendered = self._translator(step), step.batch["rendered"]
        drawn = torch.rand(len(rendered), generator=step.generator, device=images.device) < self.weight
        chosen = (drawn & rendered).nonzero()[:, 0]
        if not len(chosen):
            return images
        before, after = images[chosen], translator(images[chosen], step.generator)
        old, new = (side.permute(0, 2, 3, 1).cpu().numpy() for side in (before, after))
        masks = (cv2.resize(mask, images.shape[2:]) > 0.5 for mask in step.batch["mask"][chosen].cpu().numpy())
        moved = images.new_tensor(list(map(movement, old, new, masks)))
        kept = moved <= self.max_movement
        step.module.log("cyclegan/dropped_share", 1 - kept.float().mean())
        step.module.log("cyclegan/median_movement_px", moved.clamp(max=images.shape[2]).median())
        if wants_pictures(step.module):
            dimmed = after * torch.where(kept, 1, 0.3)[:, None, None, None]
            log_sheet(step.module, "cyclegan: before, after (dark if dropped)", [before, dimmed])
        return images.index_put((chosen[kept],), after[kept])
