import shutil

import numpy as np
import pytest

from perception.adapt.few_labels import FewLabels, load_labelled
from perception.data.config import PhotoConfig
from perception.errors import UserError
from perception.metrics.pose import iou
from perception.runtime.pose.maps import InputSpec

INPUT_SPEC = InputSpec(64, 0.9, 12)


@pytest.fixture(scope="module")
def scene(run, tmp_path_factory):
    """The demo's simulated test scene, outside any folder that marks it as test data."""
    return shutil.copytree(run / "stand_in/test/000000", tmp_path_factory.mktemp("train") / "000000")


def test_labelled_frames_never_come_from_a_test_folder(run, mesh, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(run / "stand_in/test/000000")
    for folder in (run / "stand_in/test", link):
        with pytest.raises(UserError, match="under a test folder"):
            load_labelled(folder, mesh.part, INPUT_SPEC, 10)


def test_the_visible_masks_lie_on_the_labelled_poses(scene, mesh):
    instances = [views.close.instances[0] for views in load_labelled(scene, mesh.part, INPUT_SPEC, 10)]
    assert np.median([iou(instance.visible, instance.mask) for instance in instances]) > 0.8


def test_labelled_frames_take_a_rising_fraction_of_the_batches(scene, mesh, batches_with):
    method = FewLabels(PhotoConfig(labelled_prob=(0.05, 0.4)), scene, mesh.part, INPUT_SPEC)
    batches = batches_with(method, 800)
    # Each tolerance is about 2.5 standard deviations.
    assert 1 - batches(0)["rendered"].mean() == pytest.approx(0.05, abs=0.02)
    assert 1 - batches(99)["rendered"].mean() == pytest.approx(0.4, abs=0.045)
