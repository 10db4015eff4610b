"""Writes a torch module as one ONNX file, which appears only once onnxruntime agrees with the module."""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from perception.errors import require
from perception.formats.files import atomic
from perception.formats.models import open_model

Inputs = dict[str, np.ndarray]
Mismatch = Callable[[str, np.ndarray, np.ndarray], float]
TOLERANCE = 2e-3


def largest_error(_: str, expected: np.ndarray, got: np.ndarray) -> float:
    """Absolute for small values, relative for large ones."""
    return float((np.abs(got - expected) / (1 + np.abs(expected))).max())


def check_file(
    path: Path, module: nn.Module, cases: Sequence[Inputs], outputs: Sequence[str], mismatch: Mismatch = largest_error
) -> float:
    """The largest mismatch between the file and the module. Raises if it is over the tolerance."""
    session, worst = open_model(path)[0], 0.0
    for inputs in cases:
        with torch.no_grad():
            expected = module(**{name: torch.from_numpy(value) for name, value in inputs.items()})
        expected = expected if isinstance(expected, tuple) else (expected,)
        for name, wanted, got in zip(outputs, expected, session.run(list(outputs), inputs), strict=True):
            error = mismatch(name, wanted.numpy(), got) if wanted.shape == got.shape else np.inf
            require(
                error <= TOLERANCE,
                f"The ONNX graph differs from the checkpoint by {error:.2g} in its output {name}, so nothing was "
                "written. Check that training did not diverge, and use the versions in constraints.txt.",
            )
            worst = max(worst, error)
    return worst


def write_graph(
    path: Path,
    module: nn.Module,
    cases: Sequence[Inputs],
    free_axes: dict[str, dict[int, str]],
    outputs: Sequence[str],
    metadata: dict[str, str],
    mismatch: Mismatch = largest_error,
) -> float:
    """Traces with the first case and checks all, which should differ in shape. Returns the largest mismatch."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            module.eval(),
            kwargs={name: torch.from_numpy(value) for name, value in cases[0].items()},
            input_names=list(cases[0]),
            output_names=list(outputs),
            dynamic_shapes={name: free_axes.get(name) for name in cases[0]},
            opset_version=18,
            external_data=False,
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported.
    onnx.helper.set_model_props(model, metadata)
    with atomic(path, keep_earlier=True) as partial:
        partial.write_bytes(model.SerializeToString())
        return check_file(partial, module, cases, outputs, mismatch)
