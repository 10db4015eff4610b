"""The coordinates in which servo settings are fitted."""

from collections.abc import Sequence

import numpy as np

from perception.robot.model.servo_file import ServoSettings
from perception.robot.sysid.plant import TIMESTEP, Recording

# The hard bounds of a setting, as multiples of the low and the high end of its plausible range.
_DEFAULT_LOWER_BOUND = 0
_LOWER_BOUNDS = {"kp": 0.1, "torque_limit": 0.05, "armature": 0.05, "delay": 1}
_DEFAULT_UPPER_BOUND = 10
_UPPER_BOUNDS = {"load_friction": 2.4, "stiction": 4, "delay": 4}


class SearchSpace:
    """Maps a point (J, K) to K settings for each of J joints.

    A coordinate is arcsinh(value / scale), where the scale is the low end of the setting's plausible range. So it is
    logarithmic for large values, and yet a setting can reach zero.
    """

    def __init__(self, recording: Recording) -> None:
        ranges = _plausible_ranges(recording)
        self.keys = list(ranges)
        self.delay_index = self.keys.index("delay")
        self._stated_kd = recording.plant.stated_settings["kd"]

        lows = np.column_stack([low for low, _ in ranges.values()])
        highs = np.column_stack([high for _, high in ranges.values()])
        self._scales = lows
        self.plausible = np.arcsinh([np.ones_like(lows), highs / lows])
        """(2, J, K) the low and high ends of the plausible ranges, in which the search begins."""

        lower_factors = np.array([_LOWER_BOUNDS.get(key, _DEFAULT_LOWER_BOUND) for key in self.keys])
        upper_factors = np.array([_UPPER_BOUNDS.get(key, _DEFAULT_UPPER_BOUND) for key in self.keys])
        self.bounds = np.arcsinh([lower_factors * np.ones_like(lows), upper_factors * highs / lows])
        """(2, J, K) the low and high ends, which no fit passes."""

    def settings(self, points: np.ndarray) -> ServoSettings:
        """Returns each setting (..., J) at the points (..., J, K).

        `kd` is not fitted, and stays as stated. Nor is `free_damping`, unless some log has the torque off.
        """
        values = np.sinh(points) * self._scales
        fitted = {key: values[..., index] for index, key in enumerate(self.keys)}
        defaults = {"kd": np.broadcast_to(self._stated_kd, fitted["kp"].shape), "free_damping": fitted["damping"]}
        return defaults | fitted

    def with_extra_delays(self, point: np.ndarray, timesteps: Sequence[float]) -> np.ndarray:
        """Returns C copies (C, J, K) of a point (J, K), each with so many more timesteps of delay."""
        points = np.tile(point, (len(timesteps), 1, 1))
        delays = np.sinh(point[:, self.delay_index])  # In timesteps, which is the delay's scale.
        points[..., self.delay_index] = np.arcsinh(np.add.outer(timesteps, delays))
        return points


def _plausible_ranges(recording: Recording) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the low and high ends (J,) for each fitted setting. Most are in proportion to the stated torque limit."""
    plant = recording.plant
    torque = plant.stated_settings["torque_limit"]
    units = plant.units
    ones = np.ones(len(plant.joints))
    ranges = {
        "kp": (0.1 * torque / units, np.maximum(50 * torque / units, 1.5 * plant.stated_settings["kp"])),
        "torque_limit": (torque / 6, torque * 2),
        "damping": (0.01 * torque / units, 0.6 * torque / units),
        "armature": (2e-4 * torque / units, 0.04 * torque / units),
        "friction": (0.002 * torque, 0.15 * torque),
        "load_friction": (0.01 * ones, 0.4 * ones),
        "stiction": (0.1 * ones, 1.5 * ones),
        "delay": (TIMESTEP * ones, 0.1 * ones),
    }
    if not recording.enabled.all():
        ranges["free_damping"] = (0.001 * torque / units, 0.1 * torque / units)
    return ranges
