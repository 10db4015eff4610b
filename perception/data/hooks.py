"""The interface through which adaptation methods contribute to batches, without this package knowing of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypedDict, TypeVar

import numpy as np

from perception.data.frames import LabelledFrame
from perception.data.photos import AnyPhoto, Photo
from perception.data.warps import WarpedFrame, Warper
from perception.formats.bop import Frame
from perception.formats.dataset import Dataset


class Background(NamedTuple):
    rgb: np.ndarray
    """(S, S, 3) uint8."""
    weight: float
    """The weight of the mask loss on it. It is below 1 if the patch may show the part."""
    unlabelled_parts: frozenset[int] = frozenset()
    """The indices of the parts that it may show, and of which it must teach nothing."""


class Occluder(NamedTuple):
    rgb: np.ndarray
    """(S, S, 3) uint8."""
    alpha: np.ndarray
    """(S, S) float32, which is 1 where it hides the image."""
    unlabelled_parts: frozenset[int] = frozenset()
    """As in `Background`."""


class BatchHook:
    """Changes what goes into a batch. A subclass overrides what it needs, and the rest does nothing.

    Of several hooks, the first that returns something other than None decides. Hooks may run in loader processes, so
    they must be picklable, must not change, and must draw only from the `rng` that they are given.
    """

    def negative_image(self, warper: Warper, rng: np.random.Generator) -> Background | None:
        """Returns an image without the part, to take the next render's place."""
        return None

    def labelled_photo(self, warper: Warper, progress: float, rng: np.random.Generator) -> WarpedFrame | None:
        """Returns a labelled view of a photo, to take the next render's place. `progress` runs from 0 to 1."""
        return None

    def accepts_render(self, dataset: Dataset, index: int, rng: np.random.Generator) -> bool:
        """Whether to train on that frame. If any hook says no, another is drawn."""
        return True

    def edit_render(self, frame: Frame, rng: np.random.Generator) -> Frame:
        """Changes a render's appearance. Its labels must stay true."""
        return frame

    def background(self, size: int, is_rendered: bool, rng: np.random.Generator) -> Background | None:
        """Returns what replaces everything but the part in a labelled image."""
        return None

    def occluder(self, visible: np.ndarray, range_width: float, rng: np.random.Generator) -> Occluder | None:
        """Returns what to paste in front of the part, whose visible pixels are (S, S) float32.

        `range_width` is the fraction of each augmentation's range that the curriculum allows so far.
        """
        return None

    def unlabelled_image(self, warper: Warper, photo: Photo, rng: np.random.Generator) -> np.ndarray | None:
        """Returns a real image (S, S, 3) for feature alignment, to take the place of a random patch of `photo`."""
        return None


class FrameHook:
    """The same for a visuomotor encoder's batches of whole frames."""

    def labelled_photo(self, rng: np.random.Generator) -> LabelledFrame | None:
        """Returns a labelled real image, to take the next render's place."""
        return None

    def edit_render(self, frame: LabelledFrame, rng: np.random.Generator) -> LabelledFrame:
        """Changes a render's appearance. Its labels must stay true."""
        return frame


Hook = TypeVar("Hook", BatchHook, FrameHook)


@dataclass(frozen=True)
class Phase(Generic[Hook, AnyPhoto]):
    """A stretch of training in which batches are put together in one way. To Lightning it is an epoch."""

    steps: range
    hooks: Sequence[Hook] = ()
    photos: Sequence[AnyPhoto] = ()
    """The photos that unlabelled images are cut from."""
    needs_unlabelled: bool = False
    """Whether unlabelled real images follow the labelled ones."""
    needs_pairs: bool = False
    """Whether some scenes come twice, in two appearances."""


class ScheduleState(TypedDict):
    """What a checkpoint holds of a `Schedule`, under the keys of format version 1."""

    surveyed_at: int
    """The step of the latest pseudo-labelling round, or -1 before the first."""
    photos_from: int | None
    """The step from which real images have reached training, or None if none has."""
    sightings: list[tuple[Any, ...]]
    """The fields of each pseudo-label."""


class Schedule(Protocol):
    """Divides training into phases. The data module asks it for each, and keeps its state in checkpoints."""

    def start_phase(self, step: int) -> Phase[Any, Any]: ...

    def state_dict(self) -> ScheduleState: ...

    def load_state_dict(self, state: ScheduleState) -> None: ...
