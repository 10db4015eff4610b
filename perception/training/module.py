"""The Lightning module."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn

from perception.adapt.method import Method, Step
from perception.adapt.pictures import log_pictures, wants_pictures
from perception.console import say
from perception.data.augment import recolour, to_float
from perception.data.datamodule import EncoderData
from perception.encoder.depth import relief
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import Activations, NetworkConfig, PoseEncoder
from perception.encoder.targets import supervised_losses
from perception.errors import require
from perception.formats.bop import SceneImage, Target
from perception.formats.checkpoints import read_checkpoint, stamp
from perception.formats.files import fingerprint
from perception.machine import cpu_has_bfloat16
from perception.metrics.pose import PoseErrors, countable, match_targets, summarise
from perception.training.optimizer import MuonAdamW, rate_factor

_TEACHER_MEMORY = 0.08  # The share of the steps so far that the teacher averages over.


class EncoderModule(LightningModule):
    """Trains the encoder on labelled images, and aligns its features to the photos.

    Args:
        network: The encoder's architecture.
        methods: Adaptation methods, whose losses add.
        start_from: A checkpoint of the same part, whose network and weights a new training starts with.
        learning_rate: Peak rate of the backbone.
        head_learning_rate: Peak rate of the decoder, the heads and the methods.
        weight_decay: Decoupled, as in AdamW.
        muon: Train the convolutions with Muon. false uses AdamW for everything.
        bfloat16: Run the convolutions in bfloat16. By default, where the hardware has it.
    """

    def __init__(
        self,
        network: NetworkConfig = NetworkConfig(),  # noqa: B008 - LightningCLI reads the defaults from it.
        methods: list[Method] | None = None,
        start_from: Path | None = None,
        learning_rate: float = 3e-3,
        head_learning_rate: float = 1e-2,
        weight_decay: float = 0.05,
        muon: bool = True,
        bfloat16: bool | None = None,
    ) -> None:
        super().__init__()
        require(min(learning_rate, head_learning_rate) > 0, "model's learning rates must be above 0.")
        self.network, self.methods = network, nn.ModuleList(methods)
        self.learning_rate, self.head_learning_rate, self.weight_decay = learning_rate, head_learning_rate, weight_decay
        self.start_from, self.muon, self._bfloat16 = start_from, muon, bfloat16
        self.checkpoint: dict[str, Any] | None = None
        """The checkpoint to start from, if any."""
        self.settings: dict[str, Any] = {}
        """What decided this training, kept in its checkpoints."""

    @property
    def data(self) -> EncoderData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def fast_dtype(self) -> torch.dtype:
        native = torch.cuda.is_bf16_supported(False) if self.device.type == "cuda" else cpu_has_bfloat16()
        return torch.bfloat16 if (native if self._bfloat16 is None else self._bfloat16) else torch.float32

    @property
    def active_methods(self) -> list[Method]:
        photos_in_use = self.data.photos_from is not None
        return [it for it in self.methods if isinstance(it, Method) and (photos_in_use or not it.uses_photos)]

    def _first_encoder(self) -> PoseEncoder:
        if self.checkpoint is not None:
            return PoseEncoder.rebuild(self.checkpoint)
        parts, input_spec = self.data.dataset.parts, self.data.input_spec
        if self.start_from is None:
            return PoseEncoder(self.network, parts, input_spec, np.random.default_rng(self.data.seed))
        encoder = PoseEncoder.rebuild(read_checkpoint(self.start_from, "encoder"))
        stored, wanted = (fingerprint(*(part.vertices for part in side)) for side in (encoder.parts, parts))
        require(
            encoder.input_spec == input_spec and stored == wanted,
            f"{self.start_from} is for another mesh, other inputs or other views than {self.data.synthetic}. "
            "Give model.start_from an encoder of the same part.",
        )
        return encoder

    def setup(self, stage: str) -> None:
        if hasattr(self, "encoder"):
            return
        self.encoder = self._first_encoder().train().to(memory_format=torch.channels_last)
        inputs = self.encoder.input_spec.inputs
        require(inputs == self.data.inputs, f"The checkpoint was trained on {inputs}. Set data.inputs to that.")
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(False)
        """A running average of the encoder: much steadier than it, while the learning rate is high."""
        for method in self.methods:
            assert isinstance(method, Method)
            method.build(self.encoder.deep_channels)
            require(
                stage != "fit" or self.data.real or not method.uses_photos,
                f"{type(method).__name__} adapts to photos, but data.real is null. Give a folder.",
            )
            require(
                inputs == "rgb" or type(method).restyle is Method.restyle,
                f"{type(method).__name__} translates colour alone. Leave it out, or set data.inputs to rgb.",
            )
            if stage == "fit" and method.uses_pairs and self.data.dataset.appearances == 1:
                say("The dataset has one look of each scene, so pairs differ only by augmentation. See `looks: 2`.")

    def forward(self, images: Tensor) -> Activations:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.fast_dtype == torch.bfloat16):
            deep, cells = self.encoder(images)
        return Activations(deep.float(), cells.float())

    def _with_depth(self, images: Tensor, batch: dict[str, Tensor]) -> Tensor:
        if "depth" not in batch:
            return images
        channels = [images] * (self.data.inputs == "rgbd") + [relief(batch["depth"], batch["focal"])]
        return torch.cat(channels, dim=1).contiguous(memory_format=torch.channels_last)

    def training_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(int(batch["seed"]))
        step = Step(self, batch, self.global_step / self.trainer.max_steps, generator)
        images, methods = to_float(batch["image"]), self.active_methods
        for method in methods:
            images = method.restyle(images, step)
        images = recolour(images, self.data.augment.narrowed(float(batch["width"])), generator)
        images = self._with_depth(images, batch)
        for method in methods:
            images = method.perturb(images, step)
        # Labelled and real images go through together, so that they share batch statistics.
        deep, cells = self(images)
        losses = supervised_losses(self.encoder, cells[: step.labelled], batch)
        self.task_loss = float(sum(loss.detach() for loss in losses.values()))
        for method in methods:
            if method.aligns:
                name = type(method).__name__.lower()
                losses[name] = losses.get(name, 0) + method.loss(deep, step)
        total = torch.stack(list(losses.values())).sum()
        if self.trainer.world_size > 1:  # DDP waits for a gradient of every weight, even of a method that rests.
            total = total + sum(0 * weight.sum() for weight in self.methods.parameters())
        self.log_dict({f"loss/{name}": value for name, value in (losses | {"total": total}).items()})
        if wants_pictures(self):
            log_pictures(self, images, cells, batch)
        return total

    @torch.no_grad()
    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        with torch.enable_grad():
            super().optimizer_step(*arguments, **options)
        pull = 1 / max(1, _TEACHER_MEMORY * (self.global_step - 1))
        pairs = ((*model.parameters(), *model.buffers()) for model in (self.teacher, self.encoder))
        for average, value in zip(*pairs, strict=True):
            average.lerp_(value, pull) if value.is_floating_point() else average.copy_(value)

    def validation_step(self, batch: dict[str, Tensor], _: int) -> None:
        cells = self(self._with_depth(to_float(batch["image"]), batch)).decoder
        said, true = self.encoder.votes(cells).mask_logit > 0, batch["mask"] > 0.5
        points = self.encoder.surface(cells[batch["on_part"]])[0]
        close = (points - batch["surface"][batch["on_part"]]).norm(dim=-1) < 0.05
        scores = {
            "val/loss": torch.stack(list(supervised_losses(self.encoder, cells, batch).values())).sum(),
            "val/mask_iou": (said & true).sum() / (said | true).sum().clamp(min=1),
            "val/surface_within_5_percent": close.sum() / max(len(close), 1),
        }
        self.log_dict(scores, batch_size=len(cells), sync_dist=True)

    def on_test_start(self) -> None:
        self._estimator = torch_pose_estimator(self.encoder)
        require(
            not self._estimator.reports_all, "`test` scores one part in a frame. Use `export`, and then `evaluate`."
        )
        self._errors: list[PoseErrors | None] = []

    def test_step(self, batch: tuple[SceneImage, list[Target]], _: int) -> None:
        image, targets = batch
        part = self.encoder.part
        truths = [target.camera_from_part for target in countable(targets, part)]
        rgb, camera = image.read()
        estimate = self._estimator.estimate_pose(rgb, camera, depth=image.read_depth(self.data.inputs, rgb))
        self._errors += match_targets(estimate.camera_from_part if estimate else None, truths, part, camera)

    def on_test_epoch_end(self) -> None:
        require(self._errors, f"{self.data.test} has no visible object {self.encoder.part.object_id}. Give its scene.")
        self.log_dict({f"test/{key}": float(v) for key, v in summarise(self._errors).items() if v is not None})

    def configure_optimizers(self) -> Any:
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for name, weight in self.named_parameters():
            if not weight.requires_grad:
                continue
            muon = (
                self.muon and weight.ndim == 4 and weight.shape[1] > (6 if self.data.inputs == "rgbd" else 3)
            )  # Not the first convolution.
            groups.setdefault((name.startswith("encoder.backbone"), muon), []).append(weight)
        optimizer = MuonAdamW(
            (
                {"params": weights, "lr": self.learning_rate if backbone else self.head_learning_rate, "muon": muon}
                for (backbone, muon), weights in groups.items()
            ),
            self.weight_decay,
        )
        steps = self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor((step + 0.5) / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(stamp("encoder"), encoder=self.encoder.blueprint(), settings=self.settings)
