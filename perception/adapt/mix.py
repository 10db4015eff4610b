"""What the photos give to training between two surveys."""

from collections.abc import Sequence

import numpy as np

from perception.adapt.cut_paste import Patches, random_patch
from perception.adapt.learned_texture import LearntLook
from perception.adapt.pseudo_labelling import redraw
from perception.adapt.viewpoint_sampling import Aim
from perception.data.config import PhotoConfig
from perception.data.photos import ENOUGH_PHOTOS, Photo, PseudoLabel
from perception.data.samples import Framed, SampleMaker
from perception.formats.bop import Frame
from perception.geometry.part import Mesh
from perception.runtime.pose.maps import InputSpec

_PHOTOS_FOR_A_LOOK = 4


class Mix:
    """With no photos and no labelled views, it leaves training to the renders."""

    def __init__(
        self,
        config: PhotoConfig,
        mesh: Mesh,
        input_spec: InputSpec,
        photos: Sequence[Photo],
        sightings: Sequence[PseudoLabel],
        labelled: list[tuple[Frame, Frame]],
    ) -> None:
        self.config, self._photos, self._labelled, self._input_spec = config, photos, labelled, input_spec
        part = mesh.part
        trusted = [sighting for sighting in sightings if sighting.confidence >= config.trusted_confidence]
        self._sighted = [redraw(photos[sighting.photo], sighting, part, input_spec) for sighting in trusted]
        self.patches = Patches(photos, trusted, part) if photos else None
        self._look = None
        shown = [close for close, _ in self._sighted if close.instances[0].visible.any()]
        if mesh.colours is None and config.learned_texture_prob and len(shown) >= _PHOTOS_FOR_A_LOOK:
            self._look = LearntLook(part, shown)
        self.aim = None
        if len(trusted) >= ENOUGH_PHOTOS and config.unseen_view_prob < 1:
            # Doubtful sightings count too: they are the viewpoints that most need training.
            self.aim = Aim(part, [sighting.camera_from_part for sighting in sightings], config.unseen_view_prob)

    def painted(self, render: Frame, rng: np.random.Generator) -> Frame:
        return (
            self._look.paint(render, rng) if self._look and rng.random() < self.config.learned_texture_prob else render
        )

    def labelled_photo(self, maker: SampleMaker, progress: float, rng: np.random.Generator) -> Framed | None:
        """A photo with the user's labels or the teacher's, or None where the next image should be a render."""
        if self._labelled and rng.random() < np.interp(progress, [0, 1], self.config.labelled_prob):
            return maker.frame_photo(self._labelled, rng)
        if rng.random() < self.config.pseudo_label_prob * min(1, len(self._sighted) / ENOUGH_PHOTOS):
            return maker.frame_photo(self._sighted, rng)
        return None

    def decoy(self, maker: SampleMaker, rng: np.random.Generator) -> np.ndarray | None:
        """An image (S, S, 3) without the part, or None where the next image should have it.

        Without these, nearly every close view has the part in its middle, and the network sees it in whatever is there.
        """
        share = self.config.hard_negative_prob * self.patches.decoy_supply if self.patches else 0
        if self.patches and share and rng.random() < share:
            return maker.decoy_view(*self.patches.decoy(rng), self._input_spec.span, rng)
        return None

    def any_photo(self, rng: np.random.Generator) -> Photo:
        return self._photos[int(rng.integers(len(self._photos)))]

    def unlabelled(self, maker: SampleMaker, rng: np.random.Generator) -> np.ndarray:
        """A real image (S, S, 3) for alignment: of the part where it has been found, as renders are."""
        rgb = self.any_photo(rng).rgb
        if min(rgb.shape[:2]) > maker.size and rng.random() < min(0.9, len(self._sighted) / ENOUGH_PHOTOS):
            frame, warp = maker.frame_photo(self._sighted, rng)
            return maker.cut(frame.rgb, warp)
        return random_patch(rgb, maker.size, rng)
