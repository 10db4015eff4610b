import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perception.encoder.loading import rebuild_encoder
from perception.formats.checkpoints import read_checkpoint
from perception.formats.depth import read_depth
from perception.formats.image_folders import read_labels
from perception.formats.images import read_image
from perception.training.callbacks import last_checkpoint
from perception.training.cli import run_command

NETWORK = "--model.network={backbone: test_resnet, pretrained: false, width: 16, keypoints: 4}"


def fit(out, synthetic, real, steps, *more, callbacks=()):
    arguments = [
        "fit",
        NETWORK,
        "--data.batch_size=8",
        "--data.real_batch_size=4",
        *more,
        f"--data.synthetic={synthetic}",
        f"--data.real={real or 'null'}",
        f"--trainer.max_steps={steps}",
        f"--trainer.default_root_dir={out}",
    ]
    run_command(arguments, callbacks)
    return rebuild_encoder(read_checkpoint(out / "best.ckpt", "encoder"))


def images_in(folder):
    return torch.from_numpy(np.stack([read_image(path) for path in sorted(folder.glob("*.png"))]))


@torch.no_grad()
def encode(encoder, folder):
    depths = [read_depth(path, 1.0) for path in sorted(folder.glob("depth/*.png"))]
    return encoder.encode(images_in(folder), torch.from_numpy(np.stack(depths)) if depths else None)


def test_masks_train_a_keypoint_that_transfers_to_the_photos(make_folder, disc_photos, tmp_path):
    photos, centres = disc_photos
    encoder = fit(tmp_path, make_folder(masks=True), photos, 120)
    errors = np.linalg.norm(encode(encoder, photos).keypoints[:, 0].numpy() - centres, axis=1)
    assert errors.max() < 1.5
    candidates = json.loads((tmp_path / "choice.json").read_text())["candidates"]
    assert candidates[0]["score"] < 0.4 < 0.7 < candidates[-1]["score"]


def test_depth_alone_trains(make_folder, disc_photos, tmp_path):
    photos, centres = disc_photos
    encoder = fit(tmp_path, make_folder(masks=True, depth=True), photos, 80, "--data.inputs=depth")
    errors = np.linalg.norm(encode(encoder, photos).keypoints[:, 0].numpy() - centres, axis=1)
    assert np.median(errors) < 2


def test_features_learned_without_labels_say_where_the_disc_is(make_folder, tmp_path):
    encoder = fit(tmp_path, make_folder(), None, 150)
    labelled = make_folder(labels=True)
    truth = read_labels(labelled / "labels.csv").values
    keypoints = encode(encoder, labelled).features[:, :12].numpy()
    inputs = np.column_stack([keypoints, np.ones(len(keypoints))])
    weights = np.linalg.lstsq(inputs[:80], truth[:80])[0]
    assert np.abs(inputs[80:] @ weights - truth[80:]).mean() < 0.25 * truth.std(axis=0).mean()
    assert encoder.state_names == []


@pytest.mark.parametrize("kinds", [{"labels": True}, {"labels": True, "masks": True}, {}])
def test_every_method_trains_on_a_folder_and_is_logged(kinds, make_folder, disc_photos, tmp_path):
    configs = [f"--config=configs/{name}.yaml" for name in ("dann", "mmd", "coral", "contrastive", "pgd")]
    cyclegan = "--model.methods+={class_path: perception.adapt.CycleGAN, init_args: {steps: 2}}"
    rounds = "--data.photos={pseudo_label_rounds: [0.3], trusted_confidence: 0}"
    folder = make_folder(count=12, **kinds)
    fit(tmp_path, folder, disc_photos[0], 3, *configs, cyclegan, rounds, "--trainer.log_every_n_steps=1")

    log = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    for name in ("dann", "mmd", "coral", "contrastive"):
        assert log.Scalars(f"loss/{name}")[-1].value != 0
    assert 0 < log.Scalars("dann/discriminator_accuracy")[-1].value <= 1
    assert "label_free_score" in log.Tags()["scalars"]
    assert {"real images", "labelled images"} <= set(log.Tags()["images"])
    assert (tmp_path / "translator.ckpt").is_file()


def test_a_resumed_training_ends_with_the_same_weights(make_folder, disc_photos, tmp_path):
    from lightning import Callback

    class StopAtStep6(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 6

    folder = make_folder(labels=True, masks=True, count=20)
    more = ["--config=configs/dann.yaml", "--data.photos={pseudo_label_rounds: [0.3], trusted_confidence: 0}"]
    fit(tmp_path / "whole", folder, disc_photos[0], 10, *more)
    fit(tmp_path / "parts", folder, disc_photos[0], 10, *more, callbacks=[StopAtStep6()])
    assert read_checkpoint(last_checkpoint(tmp_path / "parts"))["global_step"] == 6
    fit(tmp_path / "parts", folder, disc_photos[0], 10, *more)
    whole = read_checkpoint(last_checkpoint(tmp_path / "whole"))["state_dict"]
    parts = read_checkpoint(last_checkpoint(tmp_path / "parts"))["state_dict"]
    torch.testing.assert_close(parts, whole)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_a_frozen_backbone_stays_as_it_was(backbone, make_folder, tmp_path):
    folder = make_folder(labels=True, depth=True, count=12)
    more = [f"--model.network.backbone={backbone}", "--model.network.frozen=true", "--data.inputs=rgbd"]
    early = fit(tmp_path, folder, None, 2, *more)
    late = fit(tmp_path, folder, None, 4, *more)
    torch.testing.assert_close(late.pyramid.backbone.state_dict(), early.pyramid.backbone.state_dict(), rtol=0, atol=0)
    assert not torch.equal(late.dense_head.weight, early.dense_head.weight)


def test_the_test_command_scores_a_labelled_folder(make_folder, tmp_path, sim2real):
    folder = make_folder(labels=True, count=12)
    encoder = fit(tmp_path, folder, None, 2)
    error = np.abs(encode(encoder, folder).state.numpy() - read_labels(folder / "labels.csv").values)[:, 0].mean()
    printed = sim2real("test", "-c", tmp_path / "fit.yaml", f"--data.test={folder}")
    assert "test/x_error" in printed
    assert f"{error:.3f}"[:-1] in printed


def test_an_encoder_of_another_kind_or_other_labels_is_refused(make_folder, released, tmp_path, mistake):
    fit(tmp_path / "masks", make_folder(masks=True, count=4), None, 1)
    arguments = ["fit", f"--data.synthetic={make_folder(labels=True, count=4)}", "--data.real=null"]
    arguments.append(f"--trainer.default_root_dir={tmp_path / 'new'}")
    assert "other labels" in mistake(*arguments, f"--model.start_from={tmp_path / 'masks/best.ckpt'}")
    assert "holds a pose encoder" in mistake(*arguments, f"--model.start_from={released / 'run/encoder/best.ckpt'}")
