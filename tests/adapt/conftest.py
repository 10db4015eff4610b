import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import default_collate

from perception.adapt.context import PhaseContext, RunContext, Step, StepLogger
from perception.adapt.pseudo_labels import PseudoLabel
from perception.data.augment import AugmentConfig
from perception.data.batches import Batches
from perception.data.photos import Photo
from perception.data.samples import plain_sample
from perception.encoder.pose import PoseEncoder
from perception.encoder.targets import supervised_losses
from perception.formats.checkpoints import read_checkpoint
from perception.formats.dataset import Dataset
from perception.geometry.camera import Camera
from perception.geometry.poses import random_rotation, rigid
from perception.geometry.raster import draw_depth
from perception.runtime.pose.maps import InputSpec
from perception.scene.config import ViewRanges


@pytest.fixture(scope="session")
def renders(run):
    """The demo's dataset, of 64 x 64 frames."""
    return Dataset(run / "synthetic")


@pytest.fixture
def encoder(run):
    """The demo's encoder."""
    return PoseEncoder.rebuild(read_checkpoint(run / "encoder/best.ckpt"))


@pytest.fixture
def labelled_photo(mesh, rng):
    """A black photo with the part in white, and its exact pseudo-label."""
    camera = Camera(320, 240, 400.0, 400.0, 150.0, 125.0)
    camera_from_part = rigid(random_rotation(rng), np.array([0.1, 0.05, 0.6]))
    silhouette = draw_depth(mesh.part, camera_from_part, camera) > 0
    photo = Photo(np.dstack([silhouette] * 3) * np.uint8(255), camera)
    return photo, PseudoLabel(0, camera_from_part, confidence=1.0, mask=np.ones((24, 24), np.float32))


@pytest.fixture
def batches_with(renders):
    """Gives batches of `size` labelled images, to which a method contributes, from a training of 100 steps."""

    def make(method, size, photos=(), pseudo_labels=()):
        phase = PhaseContext(photos, pseudo_labels, renders.mesh, InputSpec(64, 0.9, 12))
        hooks = [method.batch_hook(phase)]
        return Batches(renders, range(len(renders)), ViewRanges(64), AugmentConfig(), 100, size, hooks=hooks)

    return make


@pytest.fixture
def scalars():
    """What a method has logged in `last_step`."""
    return {}


@pytest.fixture
def last_step(renders, encoder, scalars, tmp_path):
    """The last step of a training, with 12 renders that are not augmented."""

    def batches(num_labelled, num_unlabelled):
        photos = [Photo(renders[0].rgb, renders[0].camera)]
        return Batches(
            renders, range(12), ViewRanges(64), AugmentConfig(), 100, num_labelled, num_unlabelled, photos=photos
        )

    batch = default_collate([plain_sample(renders[index], renders.parts) for index in range(12)])
    return Step(
        batch=batch | {"rendered": torch.ones(12, dtype=torch.bool)},
        progress=1.0,
        generator=torch.Generator().manual_seed(0),
        encoder=encoder,
        teacher=encoder,
        task_losses=lambda images, targets: supervised_losses(encoder, encoder(images).decoder, targets),
        logger=StepLogger(scalars.__setitem__),
        run=RunContext(tmp_path, seed=0, dtype=torch.float32, strategy=SingleDeviceStrategy(), batches=batches),
    )
