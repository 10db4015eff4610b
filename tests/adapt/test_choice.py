"""The label-free score, the choice of checkpoint, and divergence."""

import json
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
from perception.report.text import describe_training
from perception.training.cli import run_command
from perception.training.divergence import Diverged
from perception.training.label_free_score import photo_scores
from perception.training.selection import choose


class Damage(Callback):
    def __init__(self, step, change):
        self.step, self.change = step, change

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.change(module.encoder)


def go_on_from(run, folder, *flags):
    start = ["fit", "-c", str(run / "encoder/fit.yaml"), f"--model.start_from={run / 'encoder/last.ckpt'}"]
    gentle = ["--model.learning_rate=1e-5", "--model.head_learning_rate=1e-5", "--data.batch_size=4"]
    return [*start, *gentle, f"--trainer.default_root_dir={folder}", *flags]


def test_the_latest_wins_unless_it_is_clearly_worse(rng):
    base = rng.uniform(0.2, 0.8, 15)
    noise = rng.normal(0, 0.05, 15)
    assert choose([base, base + noise - noise.mean() - 0.005]) == 1
    assert choose([base, base + 0.2, base + noise + 0.1]) == 1
    assert choose([base, base - 0.1, base + noise - 0.2]) == 0
    assert choose([np.zeros(0), np.zeros(0)]) == 1


def test_the_score_falls_with_damaged_weights_and_without_the_part(run):
    photos = load_photos(run / "stand_in/unlabelled", read_camera(run / "stand_in/camera.json"), 8)
    encoder = PoseEncoder.rebuild(read_checkpoint(run / "encoder/last.ckpt"))
    whole = photo_scores(torch_pose_estimator(encoder), photos).mean()
    empty = [replace(photo, rgb=np.tile(photo.rgb[:60, :80], (6, 6, 1))) for photo in photos]
    assert photo_scores(torch_pose_estimator(encoder), empty).mean() < whole / 2
    encoder.surface_head.weight.data = encoder.surface_head.weight.roll(1, 0)
    assert photo_scores(torch_pose_estimator(encoder), photos).mean() < whole / 2


def test_harm_falls_back_to_the_control(run, tmp_path):
    blind = Damage(4, lambda encoder: encoder.vote_head.bias.sub_(50))
    run_command(go_on_from(run, tmp_path, "--trainer.max_steps=4", "--data.photos.pseudo_label_rounds=[0.5]"), [blind])
    best = read_checkpoint(tmp_path / "best.ckpt")
    assert (best["global_step"], best["source_only"]) == (2, True)
    training = json.loads((tmp_path / "choice.json").read_text()) | {"steps": 4, "diverged": False}
    assert "fell back to the source-only control of step 2" in describe_training(training)[0]


@pytest.mark.parametrize(("factor", "step"), [(float("nan"), 25), (float("nan"), 40), (100, 25)])
def test_a_diverging_loss_stops_with_good_weights(factor, step, run, tmp_path):
    damage = Damage(step, lambda encoder: encoder.surface_head.weight.mul_(factor))
    with pytest.raises(Diverged, match="good weights from step 20"):
        run_command(go_on_from(run, tmp_path, "--trainer.max_steps=40", "--data.real=null"), [damage])
    kept, start = (
        PoseEncoder.rebuild(read_checkpoint(path)) for path in (tmp_path / "best.ckpt", run / "encoder/last.ckpt")
    )
    assert torch.allclose(kept.surface_head.weight, start.surface_head.weight, atol=1e-2)
