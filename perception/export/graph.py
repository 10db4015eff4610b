"""Writes a torch module as one ONNX file, which appears only once onnxruntime agrees with the module."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from perception.errors import require
from perception.formats.files import atomic
from perception.formats.model_metadata import ModelMetadata
from perception.formats.models import open_model, serialize_model

Inputs = dict[str, np.ndarray]
"""One run's inputs, by name. The names are those of the module's `forward` arguments."""
DynamicAxes = Mapping[str, dict[int, str]]
"""By input: the name of each axis whose length may vary."""
MismatchMeasure = Callable[[str, np.ndarray, np.ndarray], float]
"""From an output's name, torch's value and onnxruntime's, to how much they differ."""

MAX_MISMATCH = 2e-3
_OPSET_VERSION = 18


def largest_error(_name: str, expected: np.ndarray, actual: np.ndarray) -> float:
    """The default measure of mismatch. It is absolute for small values, and relative for large ones."""
    return float((np.abs(actual - expected) / (1 + np.abs(expected))).max(initial=0))


def write_graph(
    path: Path,
    module: nn.Module,
    examples: Sequence[Inputs],
    dynamic_axes: DynamicAxes,
    output_names: Sequence[str],
    metadata: ModelMetadata,
    measure_mismatch: MismatchMeasure = largest_error,
) -> float:
    """Exports `module`, and returns the largest mismatch between it and the file. Raises if that is too large.

    The first of the `examples` is traced, and all are checked. They should differ in shape along the dynamic axes.
    """
    model = _trace(module.eval(), examples[0], dynamic_axes, output_names)
    with atomic(path, keep_earlier=True) as partial:
        partial.write_bytes(serialize_model(model, metadata))
        return _check_parity(partial, module, examples, output_names, measure_mismatch)


def to_tensors(inputs: Inputs) -> dict[str, Tensor]:
    return {name: torch.from_numpy(value) for name, value in inputs.items()}


def _trace(
    module: nn.Module, example: Inputs, dynamic_axes: DynamicAxes, output_names: Sequence[str]
) -> onnx.ModelProto:
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            kwargs=to_tensors(example),
            input_names=list(example),
            output_names=list(output_names),
            dynamic_shapes={name: dynamic_axes.get(name) for name in example},
            opset_version=_OPSET_VERSION,
            external_data=False,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported.
    return model


def _check_parity(
    path: Path,
    module: nn.Module,
    examples: Sequence[Inputs],
    output_names: Sequence[str],
    measure_mismatch: MismatchMeasure,
) -> float:
    session, _ = open_model(path)
    largest_mismatch = 0.0
    for inputs in examples:
        with torch.no_grad():
            torch_outputs = module(**to_tensors(inputs))
        if not isinstance(torch_outputs, tuple):
            torch_outputs = (torch_outputs,)
        onnx_outputs = session.run(list(output_names), inputs)

        for name, expected, actual in zip(output_names, torch_outputs, onnx_outputs, strict=True):
            mismatch = measure_mismatch(name, expected.numpy(), actual) if expected.shape == actual.shape else np.inf
            require(
                mismatch <= MAX_MISMATCH,
                f"The ONNX graph differs from the checkpoint by {mismatch:.2g} in its output {name}, so nothing was "
                "written. Check that training did not diverge, and use the versions in constraints.txt.",
            )
            largest_mismatch = max(largest_mismatch, mismatch)
    return largest_mismatch
