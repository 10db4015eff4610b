import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perception.evaluate.features import open_pose_estimator
from perception.evaluate.scene import score_scene
from perception.formats.checkpoints import read_checkpoint
from perception.formats.images import read_image, write_image
from perception.training import callbacks
from perception.training.cli import run_command

SMALL = [
    "--data.batch_size=4",
    "--data.photos.pseudo_label_rounds=[0.5]",
    "--trainer.max_steps=6",
    "--trainer.log_every_n_steps=1",
]
BOTH = ["fit", "-c", "configs/dann.yaml", "-c", "configs/mmd.yaml", *SMALL]


@pytest.fixture
def project(dataset, sim2real, tmp_path, monkeypatch):
    """A user's folder, with configs and both default datasets."""
    monkeypatch.chdir(tmp_path)
    sim2real("init")
    shutil.copytree(dataset.folder, "datasets/synthetic")
    for index in range(3):
        write_image(Path(f"datasets/real/{index}.png"), dataset[index].rgb)
    return tmp_path


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            raise RuntimeError("power cut")


def logged(folder):
    return EventAccumulator(str(next(Path(folder).rglob("events.*")))).Reload().Tags()


def test_lightning_fit_works_as_typed_and_logs_losses_and_pictures(project):
    subprocess.run([Path(sys.executable).with_name("lightning"), "fit", "-c", "configs/dann.yaml", *SMALL], check=True)
    assert read_checkpoint(project / "runs/dann/last.ckpt", "encoder")["global_step"] == 6
    tags = logged("runs/dann")
    assert {"loss/dann", "loss/mask", "loss/surface", "val/mask_iou"} <= set(tags["scalars"])
    assert len(tags["images"]) == 2


def test_missing_data_is_explained(project, mistake):
    shutil.rmtree("datasets")
    message = mistake("fit", "-c", "configs/dann.yaml")
    assert "sim2real render" in message
    assert "datasets/real holds no photos" in message


def test_source_only_needs_no_photo(project, sim2real):
    shutil.rmtree("datasets/real")
    sim2real("fit", "-c", "configs/source_only.yaml", *SMALL, "--model.bfloat16=false")
    assert read_checkpoint(project / "runs/source_only/last.ckpt")["global_step"] == 6


@pytest.mark.parametrize("stop_at", [2, 3, 4], ids=["before a survey", "at it", "after it"])
def test_combined_methods_resume_to_the_same_weights(stop_at, project, monkeypatch):
    whole = read_checkpoint(run_command(BOTH))
    assert {"loss/dann", "loss/mmd"} <= set(logged("runs/mmd")["scalars"])
    monkeypatch.setattr(callbacks, "SECONDS_BETWEEN_SAVES", -1)
    elsewhere = [*BOTH, "--trainer.default_root_dir=runs/cut"]
    with pytest.raises(RuntimeError, match="power cut"):
        run_command(elsewhere, [Crash(stop_at)])
    assert read_checkpoint(project / "runs/cut/last.ckpt")["global_step"] == stop_at
    resumed = read_checkpoint(run_command(elsewhere))
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_every_method_combines_and_resumes_to_the_same_weights(project, monkeypatch):
    names = ["bare", "patches", "self_training", "curriculum", "coral", "contrastive", "pgd", "cyclegan"]
    command = ["fit", *(f"--config=configs/{name}.yaml" for name in names), *SMALL, "--model.methods.steps=2"]
    whole = read_checkpoint(run_command(command))
    tags = logged("runs/cyclegan")
    assert {"loss/coral", "loss/contrastive", "cyclegan/median_movement_px"} <= set(tags["scalars"])
    assert any(tag.startswith("cyclegan: before, after") for tag in tags["images"])
    monkeypatch.setattr(callbacks, "SECONDS_BETWEEN_SAVES", -1)
    elsewhere = [*command, "--trainer.default_root_dir=runs/cut"]
    with pytest.raises(RuntimeError, match="power cut"):
        run_command(elsewhere, [Crash(5)])
    torch.testing.assert_close(
        read_checkpoint(run_command(elsewhere))["state_dict"], whole["state_dict"], rtol=0, atol=0
    )


def test_the_control_has_seen_no_real_pixel(project):
    def control():
        shutil.rmtree("runs", ignore_errors=True)
        last = read_checkpoint(run_command(BOTH))["state_dict"]
        return read_checkpoint(project / "runs/mmd/candidates/step-000000003.ckpt"), last["encoder.vote_head.weight"]

    first, first_end = control()
    for path in Path("datasets/real").iterdir():
        write_image(path, 255 - read_image(path))
    second, second_end = control()
    assert first["source_only"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert not torch.equal(first_end, second_end)


def test_a_few_labelled_frames_fine_tune_an_encoder(run, sim2real, mistake, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("few")  # pytest's own name for it would mark it as a test folder.
    scene = shutil.copytree(run / "stand_in/test/000000", tmp_path / "labelled")  # Simulated.
    start = ["fit", "-c", run / "encoder/fit.yaml", "--model.start_from", run / "encoder/best.ckpt", "--data.real=null"]
    brief = ["--trainer.max_steps=40", "--model.learning_rate=5e-4", "--model.head_learning_rate=2e-3"]
    sim2real(
        *start,
        *brief,
        "--data.labelled",
        scene,
        "--data.photos.labelled_prob=[0.5, 0.9]",
        "--trainer.default_root_dir",
        tmp_path / "tuned",
    )
    before, after = (
        score_scene(open_pose_estimator(folder / "best.ckpt"), scene)
        for folder in (run / "encoder", tmp_path / "tuned")
    )
    assert after["mssd_recall"] > before["mssd_recall"]  # On the frames that it was given: the labels reached it.
    assert "holds weights alone" in mistake(
        *start, "--ckpt_path", run / "encoder/best.ckpt", "--trainer.default_root_dir", tmp_path / "other"
    )


def test_loader_workers_give_the_same_weights(project):
    alone = read_checkpoint(run_command(BOTH))
    helped = read_checkpoint(run_command([*BOTH, "--data.workers=2", "--trainer.default_root_dir=runs/helped"]))
    torch.testing.assert_close(helped["state_dict"], alone["state_dict"], rtol=0, atol=0)


def test_a_finished_training_is_kept_extended_and_guarded(project, sim2real, mistake):
    command = ["fit", "-c", "configs/photos.yaml", *SMALL]
    sim2real(*command)
    assert "already at step 6" in sim2real(*command)
    assert "model.learning_rate was" in mistake(*command, "--model.learning_rate=0.5")
    sim2real(*command, "--trainer.max_steps=8")
    assert read_checkpoint(project / "runs/photos/last.ckpt")["global_step"] == 8


def test_a_named_checkpoint_replaces_no_other_and_keeps_its_model(project, sim2real, mistake):
    sim2real("fit", "-c", "configs/photos.yaml", *SMALL)
    named = [*SMALL, "--trainer.max_steps=8", "--ckpt_path=runs/photos/last.ckpt"]
    assert "model.methods was" in mistake("fit", "-c", "configs/dann.yaml", *named)
    Path("datasets/real/0.png").unlink()
    elsewhere = ["fit", *named, "--data.batch_size=6", "--trainer.default_root_dir=runs/on"]
    assert "photos have changed" in sim2real(*elsewhere)
    assert "would replace runs/on/last.ckpt" in mistake(*elsewhere)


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
    assert message in mistake(*BOTH, flag)


def test_validate_and_test_score_a_checkpoint(run, sim2real, tmp_path):
    common = ["-c", run / "encoder/fit.yaml", "--trainer.logger=false"]
    assert "val/mask_iou" in sim2real("validate", *common)
    assert "test/mspd_recall" in sim2real("test", *common, "--data.test", run / "stand_in/test")


def test_two_processes_train_on_loopback_and_resume(project, listening):
    command = [Path(sys.executable).with_name("lightning"), *BOTH, "--trainer.devices=2", "--trainer.accelerator=cpu"]
    addresses = set()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        while job.poll() is None:
            addresses |= listening(job.pid)
            time.sleep(0.2)
        assert job.stdout.read().count("The encoder is in") == 1
    assert job.returncode == 0
    assert addresses == {"127.0.0.1"}
    last = project / "runs/mmd/last.ckpt"
    assert read_checkpoint(last)["global_step"] == 6
    run_command([*BOTH, "--trainer.max_steps=7"])
    assert read_checkpoint(last)["global_step"] == 7
