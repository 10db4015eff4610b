"""Turns the readings of an arm's other sensors into a policy's inputs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from perception.errors import require

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MISSING = {
    "imu": "The policy reads an IMU. Give its six values: act(joints, imu).",
    "loads": "The policy reads the servos' loads. Give one for each joint, as `loads`.",
    "ranges": "The policy reads a range scanner. Give its {size} ranges in metres, as `ranges`.",
}


def sensor_inputs(session: "InferenceSession", batches: Mapping[str, np.ndarray | None]) -> dict[str, np.ndarray]:
    """Those of the `batches` (B, size) that the policy reads, by name. It is an error if one is missing."""
    inputs = {}
    for graph_input in session.get_inputs():
        if graph_input.name in _MISSING:
            size = graph_input.shape[1]
            batch = batches[graph_input.name]
            require(np.shape(batch)[1:] == (size,), _MISSING[graph_input.name].format(size=size))  # type: ignore[arg-type]
            inputs[graph_input.name] = np.asarray(batch, np.float32)
    return inputs


def batches_of_one(
    joint_names: Sequence[str],
    imu: Sequence[float] | None,
    loads: Mapping[str, float] | None,
    ranges: Sequence[float] | None,
) -> dict[str, np.ndarray | None]:
    ordered_loads = [loads[name] for name in joint_names if name in loads] if loads else None
    readings = {"imu": imu, "loads": ordered_loads, "ranges": ranges}
    return {name: None if values is None else np.array([values], np.float32) for name, values in readings.items()}
