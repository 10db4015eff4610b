"""Sizes of model and data that suit a machine. `--help` imports this module, so at import it needs nothing heavy."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    backbone: str
    decoder_width: int
    crop_size: int
    """Pixels of a pose encoder's images."""
    frame_width: int
    """Pixels of a visuomotor encoder's."""
    batch_size: int
    max_frames: int
    """A run renders fewer if its minutes do not allow so many."""
    num_envs: int
    """Of a pose policy's PPO. A pixel policy has half as many."""
    rendered_envs: int
    """Of a pixel policy's stages that render."""
    min_gpu_gigabytes: float = 0
    min_minutes: float = 0
    """This and the last are what a run needs in order to choose the preset by itself."""


SMALL = "small"
"""Its sizes are the defaults of each stage's own config."""
PRESETS = {
    SMALL: Preset("resnet18.a1_in1k", 64, 96, 128, 24, 100_000, 256, 16),
    "base": Preset("resnet50.a1_in1k", 96, 128, 192, 32, 150_000, 1024, 64, min_gpu_gigabytes=7, min_minutes=30),
    "large": Preset("resnet50.a1_in1k", 128, 192, 256, 64, 250_000, 4096, 128, min_gpu_gigabytes=20, min_minutes=120),
}
SEVERAL_PARTS_DECODER_WIDTH = 128
"""With any preset. The parts share the decoder, and with `small`'s own width each is learnt far more slowly."""


def choose_preset(minutes: float, gpu_gigabytes: float) -> str:
    """The largest that a GPU with that much memory can train in the time. A machine with no GPU has 0."""
    suitable = [
        name
        for name, preset in PRESETS.items()
        if gpu_gigabytes >= preset.min_gpu_gigabytes and minutes >= preset.min_minutes
    ]
    return suitable[-1]


def gpu_gigabytes() -> float:
    """The memory of the CUDA device that training would use, or 0."""
    import torch

    return torch.cuda.get_device_properties(0).total_memory / 2**30 if torch.cuda.is_available() else 0.0


def render_values(name: str | None) -> dict[str, Any]:
    """The keys of a render config that a preset sets."""
    if name in (None, SMALL):
        return {}
    preset = PRESETS[str(name)]
    return {"scene": {"view": {"size": preset.crop_size}, "pixels": {"width": preset.frame_width}}}


def run_values(name: str, reads_pixels: bool) -> dict[str, Any]:
    """The keys of a run's config that a preset sets. The user's own keys go over them."""
    if name == SMALL:
        return {"preset": name}
    preset = PRESETS[name]
    policy: dict[str, Any] = {"ppo": {"num_envs": preset.num_envs}}
    if reads_pixels:
        policy = {"ppo": {"num_envs": preset.num_envs // 2}, "pixels": {"num_envs": preset.rendered_envs}}
    network = {"backbone": preset.backbone, "width": preset.decoder_width}
    fit = {"model": {"network": network}, "data": {"batch_size": preset.batch_size}}
    return {"preset": name, "render": render_values(name), "fit": fit, "policy": policy}
