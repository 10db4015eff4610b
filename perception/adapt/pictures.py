"""Pictures for TensorBoard."""

from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.nn import functional
from torchvision.utils import make_grid

_SHOWN, _PICTURES_PER_RUN = 8, 10


def wants_pictures(module: Any) -> bool:
    every = max(1, module.trainer.max_steps // _PICTURES_PER_RUN)
    return isinstance(module.logger, TensorBoardLogger) and module.global_step % every == 0


def log_sheet(module: Any, title: str, rows: list[Tensor]) -> None:
    """Each row is (B, 3, H, W) in 0 to 1."""
    if len(rows[0]):
        grid = make_grid(torch.cat([row[:_SHOWN] for row in rows]), nrow=min(_SHOWN, len(rows[0])))
        module.logger.experiment.add_image(title, grid, module.global_step)


def _coloured(surface: Tensor, mask: Tensor, size: torch.Size) -> Tensor:
    """Surface points (B, h, w, 3), in diameters, as colours (B, 3, H, W)."""
    colours = (0.5 + 1.3 * surface).clamp(0, 1) * mask[..., None]
    return functional.interpolate(colours.permute(0, 3, 1, 2), size)


@torch.no_grad()
def log_pictures(module: Any, images: Tensor, cells: Tensor, batch: dict[str, Tensor]) -> None:
    """Rows of inputs, the surface that the network sees in them, and for labelled ones the truth."""
    labelled, size = len(batch["mask"]), images.shape[2:]
    encoder, images = module.encoder, images[:, -3:]
    said = _coloured(encoder.from_atlas(encoder.surface(cells)[0])[1], encoder.votes(cells).mask_logit.sigmoid(), size)
    truth = _coloured(encoder.from_atlas(batch["surface"])[1], batch["on_part"], size)
    log_sheet(module, "labelled: input, output, truth", [images[:labelled], said[:labelled], truth])
    log_sheet(module, "unlabelled: input, output", [images[labelled:], said[labelled:]])
