"""The interface between a render job and the source of its frames."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import NamedTuple, Protocol

from perception.formats.bop import Frame
from perception.formats.dataset import BackendInputs
from perception.render.config import RenderConfig
from perception.render.registry import BackendOptions
from perception.scene.assets import Assets

FrameSource = Callable[[range], Iterator[Frame]]
"""Takes frame numbers, and yields the labelled frame for each, in order."""


class GpuUse(Enum):
    """Whether each of a back end's workers on a Ray cluster is given a GPU."""

    NEVER = auto()
    IF_AVAILABLE = auto()
    REQUIRED = auto()


class Backend(Protocol):
    """Produces labelled frames by number.

    A job pickles its back end and opens it once in each worker process, which may be on another machine. So the object
    holds only plain values, and `open` creates whatever is heavy or tied to a device.

    A back end that draws sampled scenes implements `frame_generator.Renderer`, and its `open` yields
    `FrameGenerator(config, assets, renderer).frames`. `backends/warp.py` is a short example.
    """

    title: str
    """Completes the message "Drawing with ..."."""
    inputs: BackendInputs
    """Its name under the key `backend`, and a checksum of anything else that decides its frames.

    The manifest stores these, and a job refuses to resume if they have changed.
    """
    gpu_use: GpuUse

    def worker_count(self, requested: int | None) -> int:
        """How many worker processes to start on this machine. `requested` is the value of --workers, if given."""

    def seconds_per_frame(self, config: RenderConfig, assets: Assets) -> float | None:
        """The expected time for a frame of a long job with all workers, or None if it is not known."""

    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> AbstractContextManager[FrameSource]:
        """Starts the renderer in this process. `worker_index` counts from 0 on each machine, and selects the GPU."""


class Availability(NamedTuple):
    usable: bool
    reason: str
    """Why the back end can or cannot run here, as a clause without a full stop."""


class BackendFactory(Protocol):
    """What the registry needs of a back end. The back end's own class can offer both, as static or class methods."""

    def availability(self, options: BackendOptions) -> Availability:
        """Tells `--backend auto` whether the back end can run on this machine, without starting it."""

    def create(self, config: RenderConfig, options: BackendOptions) -> Backend:
        """Raises a UserError if something that the back end needs is missing."""
