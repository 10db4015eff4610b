"""When real images reach training, and which methods are active."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from perception.adapt.method import Method
from perception.data.config import PhotoConfig
from perception.data.hooks import Phase, ScheduleState
from perception.data.phased import PhasedData


def is_round_due(step: int, round_steps: Sequence[int], last_round_step: int) -> bool:
    """`last_round_step` is -1 before the first pseudo-labelling round."""
    if step in round_steps and step > last_round_step:
        return True
    # A resumed training may have another length, and so have jumped over its first round.
    return last_round_step < 0 and any(round_step < step for round_step in round_steps)


class AdaptationSchedule(ABC):
    """Divides training into phases at the pseudo-labelling rounds. The first may be a source-only warm-up.

    A subclass adds the methods that the `data` keys control to those of `model.methods`. They have no weights, and are
    held here so that they take no place among the module's `methods`, whose positions name weights in checkpoints.

    Attributes:
        pseudo_labels: From the latest round. Each has a `to_stored`.
    """

    def __init__(self, data: PhasedData, photo_config: PhotoConfig, methods: Sequence[Method], max_steps: int) -> None:
        self._data = data
        self._photo_config = photo_config
        self._methods = methods
        self._max_steps = max_steps
        self._first_real_step: int | None = None
        self._last_round_step = -1
        self.pseudo_labels: list[Any] = []

    @abstractmethod
    def _label_photos(self, step: int) -> list[Any]:
        """Runs a pseudo-labelling round with the teacher."""

    @abstractmethod
    def _label_from_stored(self, fields: tuple[Any, ...]) -> Any:
        """The inverse of a pseudo-label's `to_stored`."""

    @abstractmethod
    def _hooks(self, methods: Sequence[Method], photos: Sequence[Any]) -> list[Any]:
        """Returns what each method contributes to the batches of a phase, or None for one that contributes nothing."""

    @property
    def active_methods(self) -> list[Method]:
        uses_real_images = self._first_real_step is not None
        return [method for method in self._methods if uses_real_images or not method.uses_photos]

    def had_round_at(self, step: int) -> bool:
        """Whether the latest pseudo-labelling round was at that step."""
        return self._last_round_step == step

    def is_last_round(self, step: int) -> bool:
        """Whether no pseudo-labelling round follows that step."""
        return all(round_step <= step for round_step in self._round_steps())

    def _round_steps(self) -> list[int]:
        rounds = self._photo_config.pseudo_label_rounds if self._data.config.real else []
        return [round(fraction * self._max_steps) for fraction in rounds]

    def is_source_only_at(self, step: int) -> bool:
        """Whether the weights at the start of that step have been trained on renders alone."""
        return self._first_real_step is None or step <= self._first_real_step

    def start_phase(self, step: int) -> Phase[Any, Any]:
        """Runs a pseudo-labelling round if one is due, and returns the phase that lasts until the next."""
        round_steps = self._round_steps()
        if is_round_due(step, round_steps, self._last_round_step):
            self.pseudo_labels = self._label_photos(step)
            self._last_round_step = step

        awaits_first_round = bool(round_steps) and self._last_round_step < 0
        is_warm_up = self._photo_config.source_only_warm_up and awaits_first_round
        has_real_images = bool(self._data.config.real or self._data.config.labelled)
        if self._first_real_step is None and has_real_images and not is_warm_up:
            self._first_real_step = step

        photos = [] if is_warm_up else self._data.photos
        hooks = self._hooks([method for method in self._methods if not (is_warm_up and method.uses_photos)], photos)
        end = min([later for later in round_steps if later > step], default=self._max_steps)
        return Phase(
            steps=range(step, end),
            hooks=[hook for hook in hooks if hook is not None],
            photos=photos,
            needs_unlabelled=any(method.aligns for method in self.active_methods),
            needs_pairs=any(method.uses_pairs for method in self.active_methods),
        )

    def state_dict(self) -> ScheduleState:
        return ScheduleState(
            surveyed_at=self._last_round_step,
            photos_from=self._first_real_step,
            sightings=[label.to_stored() for label in self.pseudo_labels],
        )

    def load_state_dict(self, state: ScheduleState) -> None:
        self._first_real_step = state["photos_from"]
        self._last_round_step = state["surveyed_at"]
        self.pseudo_labels = [self._label_from_stored(fields) for fields in state["sightings"]]
