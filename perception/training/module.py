"""The Lightning module that every kind of encoder shares: the methods, the teacher and the optimizer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from perception.adapt.context import RunContext, Step, StepLogger
from perception.adapt.method import Method
from perception.adapt.schedule import AdaptationSchedule
from perception.console import say
from perception.data.augment import recolour, to_float
from perception.data.phased import PhasedData
from perception.encoder.checkpoint import EncoderBlueprint, VisuomotorBlueprint
from perception.encoder.pose import Activations, PoseEncoder
from perception.encoder.task_losses import task_losses
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.formats.checkpoints import checkpoint_header
from perception.machine import cpu_has_bfloat16
from perception.training.config import ModelConfig
from perception.training.optimizer import MuonAdamW, learning_rate_factor
from perception.training.teacher import update_teacher

_IMAGE_LOGS_PER_TRAINING = 10
_TRANSFORMER_RATE_FACTOR = 0.02  # At the rate that suits a ResNet, a pretrained transformer forgets what it knew.

Encoder = TypeVar("Encoder", PoseEncoder, VisuomotorEncoder)
Data = TypeVar("Data", bound=PhasedData)


class EncoderModule(LightningModule, ABC, Generic[Encoder, Data]):
    """Trains an encoder on labelled images, and adapts it to the photos. A subclass supplies the network and its task.

    Attributes:
        encoder: The network that is trained. It exists once `setup` has run, as do the next two.
        teacher: A running average of the encoder, which is much steadier while the learning rate is high.
        schedule: Says which methods are active, and tells the data module how to put batches together.
        checkpoint: The checkpoint that is resumed or scored, if any. The encoder is rebuilt from it.
        settings: The config values that decide this training's result. Its checkpoints hold them.
        task_loss: The supervised loss of the latest step, without the methods' losses.
    """

    encoder: Encoder
    teacher: Encoder
    schedule: AdaptationSchedule

    def __init__(self, config: ModelConfig, methods: Sequence[Method], data: Data) -> None:
        super().__init__()
        self.config = config
        self.methods = nn.ModuleList(methods)
        self.data = data
        self.checkpoint: dict[str, Any] | None = None
        self.settings: dict[str, Any] = {}
        self.task_loss = torch.zeros(())

    @abstractmethod
    def build_encoder(self) -> Encoder:
        """Returns the encoder of `checkpoint`, or else that of `model.start_from`, or else a new one."""

    @abstractmethod
    def build_schedule(self, methods: Sequence[Method]) -> AdaptationSchedule:
        """Returns the schedule of the listed methods, and of those that the `data` keys control."""

    @abstractmethod
    def network_input(self, images: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Returns the encoder's input (B, C, S, S), from a batch and its colour images (B, 3, S, S) from 0 to 1."""

    @abstractmethod
    def log_predictions(self, inputs: Tensor, features: Tensor, step: Step) -> None:
        """Logs images of the step's inputs, and of what the decoder's features say about them."""

    @abstractmethod
    def label_free_scores(self, encoder: Encoder) -> list[float]:
        """Returns a score from 0 to 1 for each of the data's scoring photos, by which checkpoints are chosen."""

    def candidate_blueprint(self, encoder: Encoder) -> EncoderBlueprint | VisuomotorBlueprint:
        """Returns what a candidate for best.ckpt stores under "encoder"."""
        return encoder.blueprint()

    def final_blueprint(self, candidate: dict[str, Any]) -> EncoderBlueprint | VisuomotorBlueprint:
        """Returns what the candidate that is chosen in the end stores under "encoder"."""
        return candidate["encoder"]

    def build_method(self, method: Method) -> None:
        """Lets a method make its layers."""
        method.build(self.encoder.deep_channels)

    def class_weights(self, features: Tensor, step: Step) -> Tensor | None:
        """Returns `Step.class_weights`, from the decoder's features of all the step's images."""
        return None

    @abstractmethod
    def has_transformer(self) -> bool:
        """Whether the encoder's backbone is one."""

    def backbone_rate(self) -> float:
        """Returns the backbone's peak learning rate."""
        return self.config.learning_rate * (_TRANSFORMER_RATE_FACTOR if self.has_transformer() else 1.0)

    def supervised_losses(self, features: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the task's weighted losses by name, from the decoder's features of the labelled images."""
        return task_losses(self.encoder, features, batch)

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type in which the convolutions run."""
        uses_bfloat16 = self.config.bfloat16
        if uses_bfloat16 is None:
            is_cuda = self.device.type == "cuda"
            uses_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False) if is_cuda else cpu_has_bfloat16()
        return torch.bfloat16 if uses_bfloat16 else torch.float32

    def setup(self, stage: str) -> None:
        if hasattr(self, "encoder"):
            return
        methods = [method for method in self.methods if isinstance(method, Method)]
        encoder = self.build_encoder()
        for method in methods:
            method.extend(encoder)
        self.encoder = encoder.train().to(memory_format=torch.channels_last)
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)
        for method in methods:
            self.build_method(method)
        if stage != "fit":
            return
        spec = self.encoder.spec if isinstance(self.encoder, VisuomotorEncoder) else None
        for method in methods:
            method.check_data(self.data.config, spec)
        if any(method.uses_pairs for method in methods) and self.data.appearances == 1:
            say(
                "The dataset has one appearance of each scene, so pairs differ only by augmentation. "
                "See `appearances: 2`."
            )
        self.schedule = self.build_schedule(methods)
        self.data.schedule = self.schedule

    def autocast(self) -> torch.autocast:
        """The context in which convolutions run in `compute_dtype`."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    def forward(self, inputs: Tensor) -> Activations:
        with self.autocast():
            activations = self.encoder(inputs)
        return Activations(activations.deep.float(), activations.decoder.float())

    def training_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        step = self._step_context(batch)
        methods = self.schedule.active_methods
        inputs = self._augmented_inputs(step, methods)
        # Labelled and real images go through together, so that they share batch statistics.
        activations = self(inputs)
        losses = self.supervised_losses(activations.decoder[: step.labelled], batch)
        self.task_loss = torch.stack(list(losses.values())).detach().sum()
        if any(method.aligns for method in methods):
            step = replace(step, class_weights=self.class_weights(activations.decoder, step))
        for method in methods:
            if method.aligns:
                name = type(method).__name__.lower()
                losses[name] = losses.get(name, 0) + method.loss(activations.deep, step)

        total = torch.stack(list(losses.values())).sum()
        if self.trainer.world_size > 1:  # DDP waits for a gradient of every weight, even of a disabled method.
            total = total + sum(0 * weight.sum() for weight in self.methods.parameters())
        self.log_dict({f"loss/{name}": value for name, value in (losses | {"total": total}).items()})
        if step.logger.wants_images:
            self.log_predictions(inputs, activations.decoder, step)
        return total

    def on_after_backward(self) -> None:
        for method in self.schedule.active_methods:
            method.after_backward()

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        update_teacher(self.teacher, self.encoder, self.global_step)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = MuonAdamW(self._parameter_groups(), self.config.weight_decay)
        max_steps = self.trainer.max_steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: learning_rate_factor((step + 0.5) / max_steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(checkpoint_header("encoder"), encoder=self.encoder.blueprint(), settings=self.settings)

    def _step_context(self, batch: dict[str, Tensor]) -> Step:
        run = RunContext(
            folder=Path(self.trainer.default_root_dir),
            seed=self.data.config.seed,
            dtype=self.compute_dtype,
            strategy=self.trainer.strategy,
            batches=self.data.batches,
        )
        return Step(
            batch=batch,
            progress=self.global_step / self.trainer.max_steps,
            generator=torch.Generator(self.device).manual_seed(int(batch["seed"])),
            encoder=self.encoder,
            teacher=self.teacher,
            task_losses=self._task_losses,
            logger=self._step_logger(),
            run=run,
            number=self.global_step,
        )

    def _step_logger(self) -> StepLogger:
        steps_between_images = max(1, self.trainer.max_steps // _IMAGE_LOGS_PER_TRAINING)
        if isinstance(self.logger, TensorBoardLogger) and self.global_step % steps_between_images == 0:
            return StepLogger(self.log, self.logger.experiment, self.global_step)
        return StepLogger(self.log)

    def _task_losses(self, inputs: Tensor, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.supervised_losses(self(inputs).decoder, targets)

    def _augmented_inputs(self, step: Step, methods: Sequence[Method]) -> Tensor:
        images = to_float(step.batch["image"])
        for method in methods:
            images = method.restyle(images, step)
        augment = self.data.config.augment.narrowed(float(step.batch["range_width"]))
        images = recolour(images, augment, step.generator)
        inputs = self.network_input(images, step.batch)
        for method in methods:
            inputs = method.perturb(inputs, step)
        return inputs

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """Groups the weights by learning rate and update rule. Checkpoints rely on the order of the groups."""
        input_channels = 6 if self.data.config.inputs == "rgbd" else 3
        groups: dict[tuple[bool, bool], dict[str, Any]] = {}
        for name, weight in self.named_parameters():
            if not weight.requires_grad:
                continue
            is_backbone = name.startswith(("encoder.backbone", "encoder.pyramid.backbone"))
            is_hidden_convolution = weight.ndim == 4 and weight.shape[1] > input_channels
            uses_muon = self.config.muon and is_hidden_convolution
            rate = self.backbone_rate() if is_backbone else self.config.head_learning_rate
            group = groups.setdefault((is_backbone, uses_muon), {"params": [], "lr": rate, "muon": uses_muon})
            group["params"].append(weight)
        return list(groups.values())


def as_encoder_module(module: LightningModule) -> EncoderModule[Any, Any]:
    """Narrows the type of the module that Lightning gives to a callback."""
    assert isinstance(module, EncoderModule)
    return module
