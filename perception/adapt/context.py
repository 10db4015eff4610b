"""What a method is told about the training that it is part of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch.strategies import Strategy
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import make_grid

from perception.adapt.frame_pseudo_labels import FramePseudoLabel
from perception.adapt.pseudo_labels import PseudoLabel
from perception.data.batches import Batch
from perception.data.config import DataConfig
from perception.data.frame_photos import FramePhoto
from perception.data.photos import Photo
from perception.encoder.loading import Encoder
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.geometry.part import Mesh, Part
from perception.runtime.pose.maps import InputSpec

_IMAGES_PER_ROW = 8


@dataclass(frozen=True)
class PhaseContext:
    """The real data that one phase of training may use. It is empty during the source-only warm-up."""

    photos: Sequence[Photo]
    pseudo_labels: Sequence[PseudoLabel]
    """From the latest round, whatever their confidence."""
    mesh: Mesh
    """The first part's."""
    input_spec: InputSpec
    more_parts: Sequence[Part] = ()

    @property
    def parts(self) -> list[Part]:
        return [self.mesh.part, *self.more_parts]

    @property
    def has_one_instance(self) -> bool:
        """Whether a photo shows one part at most."""
        return not self.more_parts and not self.input_spec.crowded

    def trusted_labels(self, min_confidence: float) -> list[PseudoLabel]:
        return [label for label in self.pseudo_labels if label.confidence >= min_confidence]

    def labels_in(self, photo_index: int) -> list[PseudoLabel]:
        return [label for label in self.pseudo_labels if label.photo_index == photo_index]

    def unlabelled_parts(self, photo_index: int, min_confidence: float) -> frozenset[int]:
        """The indices of the parts that a photo may show without a trusted label. In a pile, any may."""
        all_parts = frozenset(range(len(self.parts)))
        if self.input_spec.crowded:
            return all_parts
        labels = self.labels_in(photo_index)
        return all_parts - {label.part_index for label in labels if label.confidence >= min_confidence}


@dataclass(frozen=True)
class LabellingRound:
    """What a method needs in order to label real data of its own when the photos are labelled."""

    step: int
    """If it is the same as in an earlier call, training was resumed, and the teacher has changed since."""
    teacher: VisuomotorEncoder
    data: DataConfig
    folder: Path
    """The trainer's folder."""


@dataclass(frozen=True)
class FramePhaseContext:
    """The same for a visuomotor encoder."""

    photos: Sequence[FramePhoto]
    pseudo_labels: Sequence[FramePseudoLabel]
    """One for each photo, or none before the first round."""
    spec: VisuomotorSpec
    round: LabellingRound | None = None
    """The latest, or None before the first."""


@dataclass(frozen=True)
class RunContext:
    """What a method needs in order to train a network of its own."""

    folder: Path
    """The trainer's folder."""
    seed: int
    dtype: torch.dtype
    """The type in which convolutions run."""
    strategy: Strategy
    """Coordinates the processes of a distributed training."""
    batches: Callable[[int, int], Callable[[int], Batch]]
    """Gives batches with that many labelled and unlabelled images, put together as the present ones are."""


@dataclass(frozen=True)
class StepLogger:
    log_scalar: Callable[[str, Tensor], None]
    image_writer: SummaryWriter | None = None
    """None at most steps, since images are logged only a few times in a training."""
    global_step: int = 0

    @property
    def wants_images(self) -> bool:
        return self.image_writer is not None

    def log_images(self, tag: str, rows: Sequence[Tensor]) -> None:
        """Logs a grid of the first images of each row. Rows are (B, 3, H, W) from 0 to 1."""
        columns = min(_IMAGES_PER_ROW, len(rows[0]))
        if self.image_writer is None or not columns:
            return
        grid = make_grid(torch.cat([row[:columns] for row in rows]), nrow=columns)
        self.image_writer.add_image(tag, grid, self.global_step)

    def log_figure(self, tag: str, figure: Figure) -> None:
        if self.image_writer is not None:
            self.image_writer.add_figure(tag, figure, self.global_step)


@dataclass(frozen=True)
class Step:
    """One training step. Its images are the labelled ones, followed by the unlabelled real ones."""

    batch: dict[str, Tensor]
    """As `data.batches.Batch`, on the device."""
    progress: float
    """Runs from 0 to 1 over the training."""
    generator: torch.Generator
    """The source of every random draw, so that a resumed training repeats them."""
    encoder: Encoder
    teacher: Encoder
    """The running average of the encoder's weights."""
    task_losses: Callable[[Tensor, dict[str, Tensor]], dict[str, Tensor]]
    """Runs the encoder on images (B, C, S, S), and returns its supervised losses against their targets."""
    logger: StepLogger
    run: RunContext
    class_weights: Tensor | None = None
    """(B, classes, h, w) how much each patch of each image belongs to each class. With None, all patches are alike."""
    number: int = 0
    """The number of steps before it."""

    @property
    def labelled(self) -> int:
        """The number of labelled images."""
        return len(self.batch["mask"])
