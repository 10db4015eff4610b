"""The label-free score, the choice of checkpoint, and divergence."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning import Callback

from perception.data.photos import load_photos
from perception.encoder.inference import torch_pose_estimator
from perception.encoder.pose import PoseEncoder
from perception.formats.cameras import read_camera
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import write_yaml
from perception.report.text import describe_training
from perception.training.fit import fit
from perception.training.label_free_score import photo_scores
from perception.training.selection import choose


class Damage(Callback):
    """Applies `change` to the encoder at the end of one step."""

    def __init__(self, step, change):
        self.step = step
        self.change = change

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.change(module.encoder)


def read_encoder(path):
    return PoseEncoder.rebuild(read_checkpoint(path))


def test_the_latest_wins_unless_it_is_clearly_worse(rng):
    base = rng.uniform(0.2, 0.8, 15)
    noise = rng.normal(0, 0.05, 15)
    assert choose([base, base + noise - noise.mean() - 0.005]) == 1
    assert choose([base, base + 0.2, base + noise + 0.1]) == 1
    assert choose([base, base - 0.1, base + noise - 0.2]) == 0
    assert choose([np.zeros(0), np.zeros(0)]) == 1


def test_the_score_falls_with_damaged_weights_and_without_the_part(run):
    def mean_score(encoder, photos):
        return photo_scores(torch_pose_estimator(encoder), photos).mean()

    photos = load_photos(run / "stand_in/unlabelled", read_camera(run / "stand_in/camera.json"), 4)
    encoder = read_encoder(run / "encoder/best.ckpt")
    good_score = mean_score(encoder, photos)

    def tiled_corner(rgb):
        return np.tile(rgb[: len(rgb) // 6, : rgb.shape[1] // 6], (7, 7, 1))[: len(rgb), : rgb.shape[1]]

    without_part = [replace(photo, rgb=tiled_corner(photo.rgb)) for photo in photos]
    assert mean_score(encoder, without_part) < good_score / 2
    encoder.surface_head.weight.data = encoder.surface_head.weight.roll(1, 0)
    assert mean_score(encoder, photos) < good_score / 2


def test_harmful_adaptation_falls_back_to_the_source_only_weights(fine_tuning):
    config = fine_tuning(trainer={"max_steps": 4}, data={"photos": {"pseudo_label_rounds": [0.5], "max_photos": 4}})
    detect_nothing = Damage(4, lambda encoder: encoder.vote_head.bias.sub_(50))
    result = fit(config, [detect_nothing])
    best = read_checkpoint(result.best_checkpoint)
    assert best["global_step"] == 2
    assert best["source_only"]
    assert [candidate["chosen"] for candidate in result.candidates] == [True, False]
    training = {"steps": result.steps, "diverged": result.diverged, "candidates": result.candidates}
    assert re.search("fell back to the source-only .* of step 2", describe_training(training)[0])


@pytest.mark.parametrize(("factor", "step", "last_step"), [(np.nan, 22, 22), (np.nan, 30, 30), (100, 25, 26)])
def test_a_diverging_loss_stops_with_good_weights(factor, step, last_step, fine_tuning, run):
    damage = Damage(step, lambda encoder: encoder.surface_head.weight.mul_(factor))
    result = fit(fine_tuning(trainer={"max_steps": 30}, data={"real": None}), [damage])
    assert result.diverged
    assert "good weights from step 20" in result.divergence_message
    assert result.steps == result.candidates[-1]["step"] == last_step
    kept_weights = read_encoder(result.best_checkpoint).surface_head.weight
    first_weights = read_encoder(run / "encoder/best.ckpt").surface_head.weight
    assert torch.allclose(kept_weights, first_weights, atol=1e-2)


def test_divergence_ends_the_command_with_its_message(fine_tuning, mistake, tmp_path):
    config = fine_tuning(trainer={"max_steps": 10}, data={"real": None}, model={"head_learning_rate": 1e30})
    write_yaml(tmp_path / "fit.yaml", config.to_dict())
    assert "The loss diverged" in mistake("fit", "-c", tmp_path / "fit.yaml")
