"""The `data` section of a `fit` config."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Literal

from perception.data.augment import AugmentConfig
from perception.data.depth_noise import DepthNoiseConfig
from perception.errors import require
from perception.formats.configs import check_bounds


@dataclass(frozen=True)
class PhotoConfig:
    """How the photos are mixed into the labelled images, by cut-paste augmentation and pseudo-labelling."""

    max_photos: int = 300
    """The number of photos held in memory. From a larger folder, this many are taken, evenly spread."""
    background_prob: float = 0.6
    """Probability that a patch of a photo replaces everything in an image but the part."""
    occluder_prob: float = 0.5
    """Probability that a patch of a photo is pasted in front of the part."""
    hard_negative_prob: float = 0.08
    """Probability that an image shows, in place of the part, something that the teacher mistook for it."""
    pseudo_label_prob: float = 0.25
    """Probability that an image is a photo with the labels of the latest pseudo-labelling round."""
    labelled_prob: tuple[float, float] = (0.05, 0.4)
    """Probability that an image comes from `data.labelled`, at the start and at the end of training."""
    unseen_view_prob: float = 0.2
    """Probability of keeping a render whose viewpoint is unlike any in the photos. 1 keeps all."""
    learned_texture_prob: float = 0.7
    """For a mesh with no colours: the probability that a render gets the texture learned from the photos."""
    pseudo_label_rounds: list[float] = field(default_factory=lambda: [0.12, 0.3, 0.55, 0.8])
    """The fractions of training at which the teacher labels the photos, and is scored on them."""
    source_only_warm_up: bool = True
    """Train on renders alone until the first pseudo-labelling round, and keep those weights to fall back on."""
    trusted_confidence: float = 0.4
    """The lowest confidence of a pseudo-label that is trained on."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, inf, "max_photos")
        check_bounds(self, 0, 1, "background_prob", "occluder_prob", "pseudo_label_prob", "trusted_confidence")
        check_bounds(self, 0, 1, "hard_negative_prob", "labelled_prob", "unseen_view_prob", "learned_texture_prob")
        require(
            all(0 <= fraction < 1 for fraction in self.pseudo_label_rounds),
            "pseudo_label_rounds must lie between 0 and 1.",
        )


@dataclass(frozen=True)
class DataConfig:
    """Labelled renders and unlabelled photos."""

    synthetic: Path = Path("datasets/synthetic")
    """A dataset from `sim2real render`, or a plain folder of images. Its last frames are held out for validation.

    A dataset of crops trains a pose encoder. One from `--observation pixels`, or a folder, trains a visuomotor encoder.
    """
    real: Path | None = Path("datasets/real")
    """A folder of whole, unlabelled photos from the robot's camera. null trains on renders alone."""
    camera: Path | None = None
    """The photos' camera file. Without it, `camera.json` among them, or else a 60 degree lens."""
    labelled: Path | None = None
    """A BOP scene of a few labelled real frames to train on as well. Never one under a test folder."""
    test: Path | None = None
    """A labelled BOP scene, or for a visuomotor encoder a folder with a labels.csv. Only `test` reads it."""
    batch_size: int = 24
    """Labelled images in a step."""
    real_batch_size: int = 6
    """Unlabelled images in a step, when the model has methods that align features."""
    workers: int | None = None
    """Loader processes. By default, one for each spare core beside a GPU, and none on a small CPU."""
    seed: int = 0
    """Decides the order of the data, and its augmentation."""
    curriculum: float = 0.0
    """The fraction of training over which augmentation and occlusion widen to their full ranges."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    """The augmentation of every training image."""
    photos: PhotoConfig = field(default_factory=PhotoConfig)
    """How the photos are mixed into the labelled images."""
    inputs: Literal["rgb", "depth", "rgbd"] = "rgb"
    """What the encoder sees. With depth, each photo needs a depth image."""
    depth_noise: DepthNoiseConfig = field(default_factory=DepthNoiseConfig)
    """Sensor noise that is added to the rendered depth."""
    image_width: int = 128
    """The width in pixels to which a plain folder's images are reduced."""

    def __post_init__(self) -> None:
        check_bounds(self, 2, inf, "batch_size", "real_batch_size")
        check_bounds(self, 0, inf, "workers", "seed")
        check_bounds(self, 0, 1, "curriculum")
        check_bounds(self, 32, 2048, "image_width")
