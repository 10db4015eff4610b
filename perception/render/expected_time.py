"""Says how long a render job will take, before it starts."""

from collections.abc import Sequence

from perception.console import say
from perception.render.backends.base import Backend
from perception.render.config import RenderConfig
from perception.scene.assets import Assets

_LONG_JOB_PIXELS = 5000 * 96**2  # About a minute on two cores.


def is_long_job(frames: int, config: RenderConfig, assets: Assets) -> bool:
    camera = assets.camera
    pixels = camera.width * camera.height if camera else config.scene.view.size**2
    return frames * pixels >= _LONG_JOB_PIXELS


def say_expected_times(frames: int, backends: Sequence[Backend], config: RenderConfig, assets: Assets) -> None:
    """The first of the `backends` is the one that will draw."""
    for index, backend in enumerate(backends):
        seconds = backend.seconds_per_frame(config, assets)
        if seconds is None:
            continue
        verb = "would take" if index else "will take"
        basis = ", going by NVIDIA's published rates" if backend.inputs["backend"] == "replicator" else ""
        say(f"{frames:,} frames {verb} about {_duration(frames * seconds)} with {backend.title}{basis}.")


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} minute(s)" if minutes < 120 else f"{minutes / 60:.1f} hours"
