"""The demo's defaults. They fix the amount of training, so that its result does not depend on the machine's speed."""

from pathlib import Path

from perception.formats.configs import merged, read_yaml
from perception.formats.migrations import current_keys
from perception.pipeline import pixel_counts
from perception.pipeline.config import Overrides
from perception.pipeline.folder import CONFIG_FILE

_DEFAULTS: Overrides = {
    "minutes": 13.0,
    # Small crops, of the poses and from the elevations in which the demo's camera sees a part, are learnt in few steps.
    "render": {
        "scene": {
            "view": {"size": 64, "elevation_deg": [30.0, 65.0]},
            "part": {"upright": 0.3, "resting": 0.7, "any": 0.0},
        }
    },
    # So few photos do not show every resting pose, so the renders of the others are all kept.
    "fit": {"data": {"batch_size": 16, "photos": {"pseudo_label_rounds": [0.4, 0.7], "unseen_view_prob": 1.0}}},
}
_ENCODER_COUNTS: Overrides = {"counts": {"frames": 3000, "steps": 800, "photos": 24}}
_REACH_COUNTS: Overrides = {"counts": {"policy_iterations": 120, "episodes": 50}}


def demo_defaults(out: Path, is_timed: bool, is_built_in_reach: bool, reads_pixels: bool = False) -> Overrides:
    """The keys of a run's config that `demo` sets, unless the user does.

    Args:
        out: The demo's folder. One that is begun keeps the defaults that it began with, whichever release that was.
        is_timed: Whether --minutes was given. Every count is then planned from it, as in `run`.
        is_built_in_reach: Whether the policy is for reach with the built-in arm. Another's counts are planned.
        reads_pixels: Whether the demo is of the visuomotor encoder.
    """
    defaults = pixel_counts.DEMO_DEFAULTS if reads_pixels else _DEFAULTS
    if (out / CONFIG_FILE).is_file():
        return _same_keys(current_keys(read_yaml(out / CONFIG_FILE)), defaults)
    if is_timed:
        return defaults
    defaults = merged(defaults, pixel_counts.DEMO_ENCODER_COUNTS if reads_pixels else _ENCODER_COUNTS)
    if is_built_in_reach:
        defaults = merged(defaults, pixel_counts.DEMO_REACH_COUNTS if reads_pixels else _REACH_COUNTS)
    return defaults


def _same_keys(stored: Overrides, defaults: Overrides) -> Overrides:
    """The stored values of those nested keys that `defaults` has."""
    kept = {}
    for key, default in defaults.items():
        if key not in stored:
            continue
        is_section = isinstance(default, dict) and isinstance(stored[key], dict)
        kept[key] = _same_keys(stored[key], default) if is_section else stored[key]
    return kept
