import numpy as np
import pytest
from scipy.special import expit

from perception.formats.checkpoints import read_checkpoint
from perception.runtime.pose.confidence import UNCALIBRATED_WEIGHTS
from perception.training.confidence_calibration import fit_logistic


def test_the_fit_finds_the_weights_that_made_the_outcomes(rng):
    true_weights = np.array([3.0, 1.0, 4.0, 0.5])
    evidence = np.column_stack([np.ones(20_000), rng.uniform(-1.5, 0, (20_000, 3))])
    is_right = rng.random(20_000) < expit(evidence @ true_weights)
    assert fit_logistic(evidence, is_right) == pytest.approx(true_weights, abs=0.2)


def test_without_examples_the_weights_stay_and_misleading_ones_make_none_negative(rng):
    assert fit_logistic(np.zeros((0, 4)), np.zeros(0)) == pytest.approx(UNCALIBRATED_WEIGHTS)
    evidence = np.column_stack([np.ones(500), rng.uniform(-2, 0, (500, 3))])
    assert min(fit_logistic(evidence, evidence[:, 1] < -1)[1:]) == 0


def test_only_a_new_encoder_is_calibrated(project, run, sim2real, tiny_network):
    common = ["fit", "--trainer.max_steps=2", "--data.batch_size=2", "--data.photos.pseudo_label_rounds=[]"]
    sim2real(*common, tiny_network, "--trainer.default_root_dir=new")
    sim2real(*common, f"--model.start_from={run / 'encoder/best.ckpt'}", "--trainer.default_root_dir=tuned")

    (weights,) = read_checkpoint(project / "new/best.ckpt")["encoder"]["estimator"]["confidence_weights"]
    assert len(weights) == len(UNCALIBRATED_WEIGHTS)
    assert read_checkpoint(project / "tuned/best.ckpt")["encoder"]["estimator"] == {"version": 2, "distance_scales": []}
