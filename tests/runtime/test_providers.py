"""The choice of onnxruntime's execution provider."""

import pytest

from perception.errors import UserError
from perception.formats.models import best_providers

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


def test_the_fastest_provider_comes_first():
    assert best_providers(["AzureExecutionProvider", CPU, CUDA, TENSORRT]) == [TENSORRT, CUDA, CPU]


def test_the_environment_can_rule_out_the_faster_providers(monkeypatch):
    monkeypatch.setenv("SIM2REAL_PROVIDER", "CUDA")
    assert best_providers([TENSORRT, CUDA, CPU]) == [CUDA, CPU]
    with pytest.raises(UserError, match="has only cpu"):
        best_providers([CPU])
