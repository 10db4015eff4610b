"""Training and resuming, through `fit` and through the command line."""

import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perception.errors import UserError
from perception.evaluate.features import open_pose_estimator
from perception.evaluate.scene import score_scene
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import merged, read_yaml, write_yaml
from perception.formats.files import read_json
from perception.formats.images import read_image, write_image
from perception.training import callbacks
from perception.training.cli import run_command
from perception.training.config import make_fit_config
from perception.training.fit import fit

LIGHTNING = Path(sys.executable).with_name("lightning")
TINY_NETWORK = {"backbone": "test_resnet", "pretrained": False, "width": 16, "points": 64}
SMALL = [
    f"--model.network={TINY_NETWORK}",
    "--data.batch_size=4",
    "--data.photos.pseudo_label_rounds=[0.5]",
    "--trainer.max_steps=6",
    "--trainer.log_every_n_steps=1",
]
DANN_AND_MMD = ["fit", "-c", "configs/dann.yaml", "-c", "configs/mmd.yaml", *SMALL]


def dann_and_mmd(folder, **changes):
    """The training of the command DANN_AND_MMD, without its logs, and with changes to any section."""
    values = {
        "trainer": {"max_steps": 6, "default_root_dir": folder, "logger": False},
        "model": {"network": TINY_NETWORK, "methods": [{"class_path": "DANN"}, {"class_path": "MMD"}]},
        "data": {"batch_size": 4, "photos": {"pseudo_label_rounds": [0.5]}},
    }
    return make_fit_config(merged(values, changes), "the test's config")


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            raise RuntimeError("power cut")


def logged_tags(folder):
    events = next(Path(folder).rglob("events.*"))
    return EventAccumulator(str(events)).Reload().Tags()


def step_of(checkpoint):
    return read_checkpoint(Path(checkpoint), "encoder")["global_step"]


def assert_same_weights(checkpoint, other_checkpoint):
    weights = read_checkpoint(checkpoint)["state_dict"]
    torch.testing.assert_close(weights, read_checkpoint(other_checkpoint)["state_dict"], rtol=0, atol=0)


def test_the_function_and_the_command_give_the_same_weights_and_settings(project):
    from_command = run_command([*DANN_AND_MMD, "--seed_everything=5"])
    result = fit(dann_and_mmd("runs/function", seed_everything=5))
    assert_same_weights(result.last_checkpoint, from_command)
    assert read_checkpoint(result.last_checkpoint)["settings"] == read_checkpoint(from_command)["settings"]

    tags = logged_tags("runs/mmd")
    assert {"loss/dann", "loss/mmd", "loss/mask", "loss/surface", "val/mask_iou"} <= set(tags["scalars"])
    assert len(tags["images"]) == 2


def test_the_result_describes_the_folder_also_when_training_was_already_finished(project):
    config = dann_and_mmd("out")
    result = fit(config)
    assert result.last_checkpoint == Path("out/last.ckpt")
    assert result.steps == step_of(result.last_checkpoint) == 6
    assert not result.diverged
    assert result.candidates == read_json(Path("out/choice.json"))["candidates"]
    assert [(row["step"], row["source_only"]) for row in result.candidates] == [(3, True), (6, False)]
    assert [row["step"] for row in result.candidates if row["chosen"]] == [step_of(result.best_checkpoint)]

    Path("out/fit.yaml").unlink()
    result.best_checkpoint.unlink()
    assert fit(config, [Crash(7)]) == result
    assert result.best_checkpoint.is_file()
    stored_config = read_yaml(Path("out/fit.yaml"))
    assert stored_config["data"]["photos"]["surveys"] == [0.5]
    assert make_fit_config(stored_config, "fit.yaml") == config


def test_the_configs_callbacks_and_logger_are_used_and_a_callback_can_stop_training(project):
    class StopAtStepTwo(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 2

    trainer = {
        "callbacks": {"class_path": "LearningRateMonitor"},
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}},
        "log_every_n_steps": 1,
    }
    assert fit(dann_and_mmd("out", trainer=trainer), [StopAtStepTwo()]).steps == 2
    assert "lr-MuonAdamW" in next(Path("logs").rglob("metrics.csv")).read_text()


def test_a_checkpoint_of_the_release_resumes_with_its_pseudo_labels(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run.parent)  # Its paths start with the run's folder.
    folder = shutil.copytree(run / "encoder", tmp_path / "encoder")
    before = read_checkpoint(folder / "last.ckpt")
    config = make_fit_config(read_yaml(folder / "fit.yaml"), "fit.yaml")
    trainer = replace(config.trainer, max_steps=before["global_step"] + 1, default_root_dir=folder)
    after = read_checkpoint(fit(replace(config, trainer=trainer)).last_checkpoint)

    assert after["global_step"] == before["global_step"] + 1
    before["settings"]["model"]["network"] |= {"frozen": False, "keypoints": 8, "max_stride": 16}  # Added since.
    before["settings"]["data"]["augment"] |= {"lens_blur": 1.4, "contact_shadow": 0.8}
    assert after["settings"] == before["settings"]
    assert list(after["state_dict"]) == list(before["state_dict"])
    assert after["EncoderData"].keys() == before["EncoderData"].keys()
    assert before["EncoderData"]["sightings"]
    for key in ("sightings", "surveyed_at", "photos_from"):
        torch.testing.assert_close(after["EncoderData"][key], before["EncoderData"][key], rtol=0, atol=0)


def test_missing_data_is_explained(project, mistake):
    shutil.rmtree("datasets")
    message = mistake("fit", "-c", "configs/dann.yaml")
    assert "sim2real render" in message
    assert "datasets/real holds no photos" in message


def test_source_only_needs_no_photo(project, sim2real):
    shutil.rmtree("datasets/real")
    sim2real("fit", "-c", "configs/source_only.yaml", *SMALL, "--model.bfloat16=false")
    assert step_of("runs/source_only/last.ckpt") == 6


def test_resuming_before_at_and_after_a_round_gives_the_same_weights(project, monkeypatch):
    unbroken = fit(dann_and_mmd("unbroken"))
    monkeypatch.setattr(callbacks, "SECONDS_BETWEEN_SAVES", -1)
    config = dann_and_mmd("broken")
    for step in (2, 3, 4):
        with pytest.raises(RuntimeError, match="power cut"):
            fit(config, [Crash(step)])
        assert step_of("broken/last.ckpt") == step
    assert_same_weights(fit(config).last_checkpoint, unbroken.last_checkpoint)


@pytest.mark.e2e
def test_every_method_combines_and_resumes_to_the_same_weights(project, monkeypatch):
    names = ["bare", "patches", "self_training", "curriculum", "coral", "contrastive", "pgd", "cyclegan"]
    command = ["fit", *(f"--config=configs/{name}.yaml" for name in names), *SMALL, "--model.methods.steps=2"]
    unbroken = run_command(command)
    tags = logged_tags("runs/cyclegan")
    assert {"loss/coral", "loss/contrastive", "cyclegan/median_movement_px"} <= set(tags["scalars"])
    assert any(tag.startswith("cyclegan: before, after") for tag in tags["images"])

    monkeypatch.setattr(callbacks, "SECONDS_BETWEEN_SAVES", -1)
    command.append("--trainer.default_root_dir=runs/broken")
    with pytest.raises(RuntimeError, match="power cut"):
        run_command(command, [Crash(5)])
    assert_same_weights(run_command(command), unbroken)


def test_no_real_pixel_reaches_the_source_only_warm_up(project):
    first = fit(dann_and_mmd("first"))
    for path in Path("datasets/real").iterdir():
        write_image(path, 255 - read_image(path))
    second = fit(dann_and_mmd("second"))

    candidate = "candidates/step-000000003.ckpt"
    assert read_checkpoint(Path("first", candidate))["source_only"]
    assert_same_weights(Path("first", candidate), Path("second", candidate))
    first_weights = read_checkpoint(first.last_checkpoint)["state_dict"]
    second_weights = read_checkpoint(second.last_checkpoint)["state_dict"]
    assert not torch.equal(first_weights["encoder.vote_head.weight"], second_weights["encoder.vote_head.weight"])


def test_a_finished_training_is_kept_extended_and_guarded(project, capsys):
    config = dann_and_mmd("out")
    fit(config)
    fit(config)
    assert "already at step 6" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"model\.learning_rate was .*data\.photos\.max_photos was 300, now 9"):
        fit(dann_and_mmd("out", model={"learning_rate": 0.5}, data={"photos": {"most": 9}}))
    assert step_of(fit(dann_and_mmd("out", trainer={"max_steps": 8})).last_checkpoint) == 8


def test_a_named_checkpoint_replaces_no_other_and_keeps_its_model(project, capsys):
    first = fit(dann_and_mmd("first"))
    config = dann_and_mmd("second", trainer={"max_steps": 8}, data={"batch_size": 6}, ckpt_path="first/last.ckpt")
    with pytest.raises(UserError, match=r"model\.methods was"):
        fit(replace(config, model=replace(config.model, methods=None)))
    with pytest.raises(UserError, match="holds weights alone"):
        fit(replace(config, ckpt_path=str(first.best_checkpoint)))

    Path("datasets/real/0.png").unlink()
    assert fit(config).steps == 8
    assert "photos have changed" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"would replace second/last\.ckpt"):
        fit(config)


@pytest.mark.e2e
def test_lightning_fit_trains_in_one_process_and_ckpt_path_resumes_it(project):
    arguments = ["fit", "-c", "configs/photos.yaml", *SMALL]
    subprocess.run([LIGHTNING, *arguments], check=True)
    assert step_of("runs/photos/last.ckpt") == 6

    resuming = ["--ckpt_path=runs/photos/last.ckpt", "--trainer.max_steps=7"]
    assert step_of(run_command([*arguments, *resuming, "--trainer.default_root_dir=with_config"])) == 7
    assert step_of(run_command(["fit", *SMALL, *resuming, "--trainer.default_root_dir=without_config"])) == 7


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.lerning_rate=1", "lerning_rate"),
        ("--model.network.backbone=nonesuch", "not a timm model"),
        ("--data.photos.background_prob=2", "between 0 and 1"),
        ("--data.real=null", "data.real is null"),
        ("--ckpt_path=lost.ckpt", "lost.ckpt does not exist"),
    ],
)
def test_mistakes_get_a_message(flag, message, project, mistake):
    assert message in mistake(*DANN_AND_MMD, flag)


def test_validate_and_test_score_a_checkpoint(run, fine_tuning, sim2real, tmp_path):
    write_yaml(tmp_path / "fit.yaml", fine_tuning(trainer={"default_root_dir": str(run / "encoder")}).to_dict())
    assert "val/mask_iou" in sim2real("validate", "-c", tmp_path / "fit.yaml")
    assert "test/mspd_recall" in sim2real("test", "-c", tmp_path / "fit.yaml", "--data.test", run / "stand_in/test")


@pytest.mark.e2e
def test_a_few_labelled_frames_fine_tune_an_encoder(run, fine_tuning, tmp_path_factory):
    # pytest's own name for a folder would mark it as test data. These frames are simulated.
    scene = shutil.copytree(run / "stand_in/test/000000", tmp_path_factory.mktemp("few") / "labelled")
    config = fine_tuning(
        trainer={"max_steps": 80},
        model={"learning_rate": 5e-4, "head_learning_rate": 2e-3},
        data={"real": None, "labelled": str(scene), "batch_size": 16, "photos": {"labelled_prob": [0.5, 0.9]}},
    )
    result = fit(config)
    before = score_scene(open_pose_estimator(run / "encoder/best.ckpt"), scene)
    after = score_scene(open_pose_estimator(result.best_checkpoint), scene)
    assert after["mssd_recall"] > before["mssd_recall"]  # On the frames that it was given: the labels reached it.


@pytest.mark.e2e
def test_loader_workers_give_the_same_weights(project):
    without_workers = fit(dann_and_mmd("without"))
    with_workers = fit(dann_and_mmd("with", data={"workers": 2}))
    assert_same_weights(with_workers.last_checkpoint, without_workers.last_checkpoint)


@pytest.mark.e2e
def test_lightning_fit_trains_in_two_processes_on_loopback_and_resumes_in_one(project, listening):
    arguments = [*DANN_AND_MMD, "-c", "configs/cyclegan.yaml", "--model.methods.steps=2"]
    command = [LIGHTNING, *arguments, "--trainer.devices=2", "--trainer.accelerator=cpu"]
    addresses = set()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        while job.poll() is None:
            addresses |= listening(job.pid)
            time.sleep(0.2)
        assert job.stdout.read().count("The encoder is in") == 1
    assert job.returncode == 0
    assert addresses == {"127.0.0.1"}
    assert step_of("runs/cyclegan/last.ckpt") == 6
    assert step_of(run_command([*arguments, "--trainer.max_steps=7"])) == 7


@pytest.mark.parametrize(("trusted_confidence", "warns"), [(0.4, False), (1.0, True)])
def test_it_warns_if_training_ends_without_pseudo_labels(trusted_confidence, warns, fine_tuning, capsys):
    photos = {"pseudo_label_rounds": [0, 0.5], "trusted_confidence": trusted_confidence, "max_photos": 2}
    fit(fine_tuning(trainer={"max_steps": 2}, data={"photos": photos}))
    assert capsys.readouterr().err.count("ends without pseudo-labels") == warns


@pytest.mark.e2e
def test_maml_and_then_a_progressive_network_train_and_export(project, run, sim2real):
    shutil.copytree(run / "stand_in/test/000000", "datasets/labelled")
    short = ["--data.batch_size=4", "--trainer.max_steps=3"]
    with pytest.raises(UserError, match="freezes a trained encoder"):
        run_command(["fit", "-c", "configs/progressive.yaml", "--model.start_from=null", *short])
    meta = run_command(["fit", "-c", "configs/maml.yaml", f"--model.start_from={run / 'encoder/best.ckpt'}", *short])
    progressive = run_command(["fit", "-c", "configs/progressive.yaml", f"--model.start_from={meta}", *short])

    weights = read_checkpoint(progressive)["state_dict"]
    frozen = {name: value for name, value in read_checkpoint(meta)["state_dict"].items() if name.startswith("encoder.")}
    torch.testing.assert_close({name: weights[name] for name in frozen}, frozen, rtol=0, atol=0)
    assert weights["encoder.column.output.weight"].any()
    sim2real("export", "runs/progressive/best.ckpt")
    assert Path("runs/progressive/encoder.onnx").is_file()
