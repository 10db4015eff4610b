import math
import urllib.error

import cv2
import numpy as np
import pytest
import torch
from torch_fidelity import feature_extractor_inceptionv3 as inception

from perception.evaluate.gap import compare_features
from perception.evaluate.gap_conclusion import conclude
from perception.formats.files import read_json
from perception.formats.images import write_image


@pytest.fixture(scope="module")
def blurred(dataset, tmp_path_factory):
    """A second domain: 20 of the dataset's images, blurred, and each of another size."""
    folder = tmp_path_factory.mktemp("blurred")
    for index in range(20):
        image = cv2.blur(dataset[index].rgb, (9, 9))
        write_image(folder / f"{index}.png", cv2.resize(image, (60 + index, 50)))
    return folder


@pytest.fixture
def measure_gap(sim2real, dataset, blurred, tmp_path):
    """Runs `gap` on the two domains, and returns its result and what it printed."""

    def call(*options):
        printed = sim2real("gap", dataset.folder, blurred, "--json", tmp_path / "gap.json", *options)
        return read_json(tmp_path / "gap.json"), printed

    return call


def test_without_inception_it_uses_resnet_and_does_not_claim_fid(measure_gap, monkeypatch):
    def fail_to_download(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(inception, "load_state_dict_from_url", fail_to_download)

    gap, printed = measure_gap()

    assert gap["features"] == "resnet18.a1_in1k"
    assert gap["fid"] is None
    assert "ResNet-18" in printed
    assert printed.count("FID") == printed.count("not FID") == 1

    # There are far fewer images than feature dimensions, so the covariances are singular.
    assert gap["n_a"] == 40
    assert gap["n_b"] == 20
    assert all(math.isfinite(gap[key]) for key in ("frechet", "kid", "mmd"))
    assert gap["mmd_p_value"] < 0.01
    assert gap["floor"]["n"] == gap["matched"]["n"] == 10
    assert gap["floor"]["frechet"] < gap["matched"]["frechet"]
    assert gap["conclusion"].startswith("The gap is")
    assert gap["conclusion"] in printed


def test_inception_weights_from_a_file_give_fid(measure_gap, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        # This builds the real network, with untrained weights and no download.
        patch.setattr(inception, "load_state_dict_from_url", lambda *args, **kwargs: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        network = inception.FeatureExtractorInceptionV3("", ["2048"])
    torch.save(network.state_dict(), tmp_path / "weights.pth")

    gap, printed = measure_gap("--features", tmp_path / "weights.pth", "--max-images", 4)

    assert gap["features"] == "inception"
    assert gap["fid"] == gap["frechet"]
    assert "FID" in printed


@pytest.mark.e2e
def test_dinov2_features_tell_the_domains_apart(measure_gap):
    gap, _ = measure_gap("--features", "dinov2", "--max-images", 10)
    assert gap["features"] == "dinov2"
    assert gap["n_a"] == 10
    assert gap["mmd"] > gap["floor"]["mmd"]


def test_an_encoders_onnx_file_and_checkpoint_give_the_same_gap(measure_gap, run):
    from_onnx, _ = measure_gap("--features", run / "encoder.onnx")
    from_checkpoint, _ = measure_gap("--features", run / "encoder/last.ckpt")
    assert from_onnx["frechet"] == pytest.approx(from_checkpoint["frechet"], rel=1e-3)
    assert from_onnx["frechet"] > 0


def test_too_few_images_and_unusable_features_are_refused(mistake, dataset, blurred, tmp_path):
    write_image(tmp_path / "a.png", dataset[0].rgb)
    assert "at least 4" in mistake("gap", blurred, tmp_path)
    assert "not a timm model" in mistake("gap", blurred, blurred, "--features", "nonesuch")
    torch.save({}, tmp_path / "empty.pth")
    assert "Inception weights" in mistake("gap", blurred, blurred, "--features", tmp_path / "empty.pth")


@pytest.mark.parametrize(
    ("shift", "count", "verdict"),
    [(0, 200, "No gap is detected"), (0.15, 600, "The gap is small"), (2, 100, "The gap is large")],
)
def test_the_conclusion_follows_the_distance(rng, shift, count, verdict):
    a, b = rng.normal(size=(2, count, 8))
    gap = compare_features(a + shift, b, "resnet18", rng)
    conclusion = conclude(gap)
    assert conclusion.startswith(verdict)
    assert f"{gap['matched']['frechet'] / gap['floor']['frechet']:.1f} times" in conclusion
    assert "weak evidence" not in conclusion


def test_the_conclusion_owns_up_to_few_or_identical_images(rng):
    conclusion = conclude(compare_features(rng.normal(size=(6, 8)), np.ones((6, 8)), "resnet18", rng))
    assert "only 6 images" in conclusion
    assert "no noise floor" in conclusion
