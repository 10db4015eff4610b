"""When real images reach training, and which methods are active."""

from collections.abc import Sequence
from dataclasses import replace

from perception.adapt.context import Encoder, PhaseContext
from perception.adapt.cut_paste import CutPaste
from perception.adapt.few_labels import FewLabels
from perception.adapt.method import Method
from perception.adapt.pseudo_labelling import PseudoLabelling
from perception.adapt.pseudo_labels import PseudoLabel
from perception.data.config import PhotoConfig
from perception.data.datamodule import EncoderData
from perception.data.hooks import Phase, ScheduleState


class AdaptationSchedule:
    """Divides training into phases at the pseudo-labelling rounds. The first may be a source-only warm-up.

    It adds the methods that the `data` keys control to those of `model.methods`. They have no weights, and are held
    here so that they take no place among the module's `methods`, whose positions name weights in checkpoints.
    """

    def __init__(self, data: EncoderData, listed_methods: Sequence[Method], teacher: Encoder, max_steps: int) -> None:
        self._data = data
        self._teacher = teacher
        self._max_steps = max_steps
        self._photo_config = _usable_photo_config(data)
        self._pseudo_labelling = PseudoLabelling(self._photo_config, data.config.seed)
        # The order decides whose image takes a place in a batch: the user's labels come before the teacher's.
        self._methods: list[Method] = [CutPaste(self._photo_config)]
        if data.config.labelled:
            few_labels = FewLabels(self._photo_config, data.config.labelled, data.dataset.mesh.part, data.input_spec)
            self._methods.append(few_labels)
        self._methods += [self._pseudo_labelling, *listed_methods]
        self._first_real_step: int | None = None

    @property
    def active_methods(self) -> list[Method]:
        uses_real_images = self._first_real_step is not None
        return [method for method in self._methods if uses_real_images or not method.uses_photos]

    def had_round_at(self, step: int) -> bool:
        """Whether the latest pseudo-labelling round was at that step."""
        return self._pseudo_labelling.last_round_step == step

    def is_source_only_at(self, step: int) -> bool:
        """Whether the weights at the start of that step have been trained on renders alone."""
        return self._first_real_step is None or step <= self._first_real_step

    def start_phase(self, step: int) -> Phase:
        """Runs a pseudo-labelling round if one is due, and returns the phase that lasts until the next."""
        round_steps = [round(fraction * self._max_steps) for fraction in self._photo_config.pseudo_label_rounds]
        if self._pseudo_labelling.is_due(step, round_steps):
            self._pseudo_labelling.run_round(step, self._teacher, self._data.photos)

        awaits_first_round = bool(round_steps) and not self._pseudo_labelling.has_run
        is_warm_up = self._photo_config.source_only_warm_up and awaits_first_round
        has_real_images = bool(self._data.config.real or self._data.config.labelled)
        if self._first_real_step is None and has_real_images and not is_warm_up:
            self._first_real_step = step

        photos = [] if is_warm_up else self._data.photos
        context = PhaseContext(photos, self._pseudo_labelling.labels, self._data.dataset.mesh, self._data.input_spec)
        hooks = [method.batch_hook(context) for method in self._methods if not (is_warm_up and method.uses_photos)]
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
            surveyed_at=self._pseudo_labelling.last_round_step,
            photos_from=self._first_real_step,
            sightings=[label.to_stored() for label in self._pseudo_labelling.labels],
        )

    def load_state_dict(self, state: ScheduleState) -> None:
        self._first_real_step = state["photos_from"]
        self._pseudo_labelling.last_round_step = state["surveyed_at"]
        self._pseudo_labelling.labels = [PseudoLabel.from_stored(*fields) for fields in state["sightings"]]


def _usable_photo_config(data: EncoderData) -> PhotoConfig:
    """Returns `data.photos`, with what this data does not allow turned off."""
    config = data.config.photos
    if not data.can_mix_photos:
        return replace(config, pseudo_label_rounds=[], background_prob=0, occluder_prob=0, hard_negative_prob=0)
    if data.config.real is None:
        return replace(config, pseudo_label_rounds=[])
    return config
