"""Writes a feature extractor as TorchScript, which loads with torch alone.

It is the one format that releases older than the writer's can load. A `torch.export` archive needs the same release.
"""

import io
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from perception.encoder.features import FrozenEncoder
from perception.errors import require
from perception.export.graph import MAX_MISMATCH, Inputs, largest_error, to_tensors
from perception.formats.files import atomic


class _TensorArguments(nn.Module):
    """Gives a network the fixed signature that tracing needs. The argument that it does not see is ignored."""

    def __init__(self, encoder: FrozenEncoder) -> None:
        super().__init__()
        self.network = encoder.network

    def forward(self, images: Tensor, depth: Tensor) -> Tensor:
        inputs = self.network.inputs
        return self.network(images if inputs != "depth" else None, depth if inputs != "rgb" else None)


class ScriptedEncoder(nn.Module):
    """`FrozenEncoder`'s checks, in the subset of Python that TorchScript compiles, around the traced network."""

    def __init__(self, traced: nn.Module, feature_dim: int, inputs: str) -> None:
        super().__init__()
        self.traced = traced
        self.feature_dim = feature_dim
        self.inputs = inputs

    def forward(self, images: Tensor | None = None, depth: Tensor | None = None) -> Tensor:
        rgb = torch.empty(0)
        if self.inputs != "depth":
            if images is None:
                raise ValueError("This encoder needs images. Give (N, H, W, 3) uint8 RGB.")
            if images.dtype != torch.uint8:
                raise ValueError("Give raw uint8 images from 0 to 255: the encoder normalizes them itself.")
            if images.dim() != 4 or images.size(3) not in [3, 4]:
                raise ValueError("Give images as (N, H, W, 3) RGB, with the channels last.")
            rgb = images[:, :, :, :3]

        metres = torch.empty(0)
        if self.inputs != "rgb":
            if depth is None:
                raise ValueError("This encoder was trained on depth. Give depth=, as (N, H, W) metres.")
            metres = depth.squeeze(3) if depth.dim() == 4 else depth
            if metres.dim() != 3 or not metres.is_floating_point():
                raise ValueError("Give depth as (N, H, W) floats, in metres.")
            metres = metres.float().nan_to_num(0.0, 0.0, 0.0).clamp(min=0.0)

        # The traced network takes its device from an argument, so the unused one must be there too.
        if self.inputs == "rgb":
            metres = metres.to(rgb.device)
        else:
            rgb = rgb.to(metres.device)
        return self.traced(rgb, metres).float().detach()


def write_torchscript(path: Path, encoder: FrozenEncoder, examples: Sequence[Inputs]) -> float:
    """Writes the file, and returns its largest mismatch with `encoder`. Raises if that is too large.

    The first of the `examples` is traced, and all are checked. They should differ in batch and image size.
    """
    example = to_tensors(examples[0])
    arguments = (example.get("images", torch.empty(0)), example.get("depth", torch.empty(0)))
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(_TensorArguments(encoder).eval(), arguments, check_trace=False)
        _follow_input_device(traced)
        torch.jit.save(torch.jit.script(ScriptedEncoder(traced, encoder.feature_dim, encoder.inputs).eval()), buffer)
        content = _without_stack_traces(buffer)
        reloaded = torch.jit.load(io.BytesIO(content))
        mismatch = max(_mismatch(encoder, reloaded, inputs) for inputs in examples)
    require(
        mismatch <= MAX_MISMATCH,
        f"The TorchScript module differs from the checkpoint by {mismatch:.2g}, so {path} was not written. "
        "Check that training did not diverge, and use the versions in constraints.txt.",
    )
    with atomic(path, keep_earlier=True) as partial:
        partial.write_bytes(content)
    return mismatch


def _without_stack_traces(archive: io.BytesIO) -> bytes:
    """Leaves out the debugging records, which hold the paths of the machine that exported."""
    stripped = io.BytesIO()
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(stripped, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return stripped.getvalue()


def _mismatch(encoder: nn.Module, reloaded: nn.Module, inputs: Inputs) -> float:
    expected = encoder(**to_tensors(inputs)).numpy()
    actual = reloaded(**to_tensors(inputs)).numpy()
    error = largest_error("features", expected, actual) if expected.shape == actual.shape else torch.inf
    return error if error >= 0 else torch.inf  # NaN would slip through max().


def _follow_input_device(traced: Any) -> None:
    """Tracing records "cpu" wherever a tensor is made. This puts the input's device there, so that a GPU works."""
    for module in traced.modules():
        for method_name in module._c._method_names():
            graph = module._c._get_method(method_name).graph
            constants = [node.output() for node in graph.findAllNodes("prim::Constant")]
            devices = [value for value in constants if value.type().kind() == "DeviceObjType"]
            tensors = [value for value in graph.inputs() if value.type().kind() == "TensorType"]
            if devices and tensors:
                input_device = graph.prependNode(graph.create("prim::device", tensors[:1])).output()
                input_device.setType(devices[0].type())
                for device in devices:
                    device.replaceAllUsesWith(input_device)
