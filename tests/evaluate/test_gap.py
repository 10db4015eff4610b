import json
import math
import urllib.error

import cv2
import pytest
import torch
from torch_fidelity import feature_extractor_inceptionv3 as inception

from perception.formats.images import write_image


@pytest.fixture(scope="module")
def blurred(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blurred")
    for index in range(20):
        write_image(folder / f"{index}.png", cv2.resize(cv2.blur(dataset[index].rgb, (9, 9)), (60 + index, 50)))
    return folder


@pytest.fixture
def gap(sim2real, dataset, blurred, tmp_path):
    def measure(*options):
        printed = sim2real("gap", dataset.folder, blurred, "--json", tmp_path / "gap.json", *options)
        return json.loads((tmp_path / "gap.json").read_text()), printed

    return measure


def test_without_inception_it_says_so_and_is_finite_on_twenty_images(gap, monkeypatch):
    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(inception, "load_state_dict_from_url", offline)
    result, printed = gap()
    assert (result["features"], result["n_a"], result["n_b"], result["fid"]) == ("resnet18.a1_in1k", 40, 20, None)
    assert "ResNet-18" in printed
    assert printed.count("FID") == printed.count("not FID") == 1
    assert all(math.isfinite(result[key]) for key in ("frechet", "kid", "mmd"))
    assert result["mmd_p_value"] < 0.01
    assert result["floor"]["n"] == result["matched"]["n"] == 10
    assert result["floor"]["frechet"] < result["matched"]["frechet"]


def test_inception_weights_from_a_file_give_fid(gap, monkeypatch, mistake, blurred, tmp_path):
    with monkeypatch.context() as patch:  # The real network, with untrained weights.
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save(inception.FeatureExtractorInceptionV3("", ["2048"]).state_dict(), tmp_path / "weights.pth")
    result, printed = gap("--features", tmp_path / "weights.pth", "--max-images", 4)
    assert (result["features"], result["fid"]) == ("inception", result["frechet"])
    assert "FID" in printed
    torch.save({}, tmp_path / "empty.pth")
    assert "Inception weights" in mistake("gap", blurred, blurred, "--features", tmp_path / "empty.pth")


def test_dinov2_features(gap):
    result, _ = gap("--features", "dinov2", "--max-images", 10)
    assert (result["features"], result["n_a"]) == ("dinov2", 10)
    assert result["mmd"] > result["floor"]["mmd"]


def test_an_encoders_onnx_and_checkpoint_agree(gap, run):
    exported, trained = (gap("--features", run / name)[0] for name in ("encoder.onnx", "encoder/last.ckpt"))
    assert exported["frechet"] == pytest.approx(trained["frechet"], rel=1e-3)
    assert exported["frechet"] > 0


def test_too_few_images_and_unknown_features(mistake, dataset, blurred, tmp_path):
    write_image(tmp_path / "a.png", dataset[0].rgb)
    assert "at least 4" in mistake("gap", blurred, tmp_path)
    assert "not a timm model" in mistake("gap", blurred, blurred, "--features", "nonesuch")
