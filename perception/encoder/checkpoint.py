"""How a checkpoint stores an encoder, in plain values and tensors."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from perception.formats.model_metadata import StoredConfig, StoredEstimatorSettings, StoredInputSpec
from perception.formats.visuomotor_spec import StoredVisuomotorSpec
from perception.geometry.part import Part

_WEIGHTS_PREFIX = "encoder."

StoredPart = dict[str, Tensor | float | int]
"""The fields of `geometry.part.Part`, with tensors for its arrays."""


class EncoderBlueprint(TypedDict):
    """All that is needed, beside the weights, to rebuild a pose encoder."""

    network: StoredConfig
    """The fields of `pose.NetworkConfig`."""
    optics: StoredInputSpec
    part: StoredPart
    more_parts: list[StoredPart]
    estimator: StoredEstimatorSettings
    column_width: NotRequired[int]
    """Of a progressive network's second column."""


class VisuomotorBlueprint(TypedDict):
    """The same for a visuomotor encoder."""

    network: StoredConfig
    visuomotor: StoredVisuomotorSpec


class StoredEncoder(TypedDict):
    """The keys of a checkpoint that hold its encoder."""

    encoder: EncoderBlueprint
    state_dict: dict[str, Tensor]
    """The encoder's weights are those whose names start with "encoder."."""


def encoder_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the encoder's own `state_dict`, without the teacher's and the methods' weights."""
    return {
        name.removeprefix(_WEIGHTS_PREFIX): tensor
        for name, tensor in checkpoint["state_dict"].items()
        if name.startswith(_WEIGHTS_PREFIX)
    }


def part_to_stored(part: Part) -> StoredPart:
    stored: dict[str, Any] = {}
    for name, value in part.arrays().items():
        stored[name] = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
    return stored


def part_from_stored(stored: StoredPart) -> Part:
    fields: dict[str, Any] = {}
    for name, value in stored.items():
        fields[name] = value.numpy() if isinstance(value, Tensor) else value
    return Part(**fields)
