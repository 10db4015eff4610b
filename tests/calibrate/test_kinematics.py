"""Physics-guided adaptation, on episodes of the built-in arm from a camera that is not where the workcell says."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback

from perception.adapt.frame_pseudo_labels import FramePseudoLabel
from perception.calibrate.kinematics import method
from perception.calibrate.kinematics.arm_shape import ArmShape
from perception.calibrate.kinematics.camera_fit import CameraFit, ToolKeypoints, fit_to_edges, fit_to_keypoints
from perception.calibrate.kinematics.clips import read_clips
from perception.calibrate.kinematics.labels import still_part
from perception.calibrate.kinematics.summary import camera_error, reason_to_distrust
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import UserError
from perception.formats.calibrations import read_calibration
from perception.formats.checkpoints import read_checkpoint
from perception.formats.images import write_image
from perception.formats.lerobot.dataset import LeRobotDataset
from perception.formats.lerobot.joints import ArmChoice
from perception.formats.lerobot.writer import LeRobotWriter, RecordedEpisode, lerobot_units
from perception.geometry.poses import invert, rigid, rotation_from_vector
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.scene.config import PixelRanges, SceneConfig
from perception.training import callbacks
from perception.training.cli import run_command

CONFIG = Path(__file__).parents[2] / "configs/kinematics.yaml"
DELAY = 0.1
FPS = 5
SIZE = (64, 48)


@pytest.fixture(scope="module")
def moved(workcell):
    error = rigid(rotation_from_vector(np.array([0.03, -0.04, 0.02])), np.array([0.02, 0.02, -0.03]))
    return replace(workcell, mount_from_camera=workcell.mount_from_camera @ error)


@pytest.fixture(scope="module")
def episodes(moved, tmp_path_factory):
    """Twelve of a second, in each of which the arm moves steadily from one pose to another."""
    rng = np.random.default_rng(0)
    arm = moved.arm
    pixels = PixelRanges(appearance="plain", camera_shift=0, camera_turn_deg=0, focal_error=0)
    renderer = BatchRenderer(moved, SceneConfig(pixels=pixels), FPS, rng, size=(256, 192))
    base_from_part = np.tile(moved.place_part(rng), (FPS, 1, 1))
    renderer.reset(np.arange(FPS), base_from_part, rng)
    folder = tmp_path_factory.mktemp("kinematics") / "episodes"
    writer = LeRobotWriter(
        folder, lerobot_units(arm.joint_names, arm.limits, [False] * 4), FPS, "", {"simulated": True}
    )
    times = np.arange(FPS)[:, None] / FPS
    near_part = arm.solve(np.append(moved.region.mean(axis=0), 0.1), downwards=False).joints
    for _ in range(12):
        start = near_part + rng.uniform(-0.25, 0.25, 4)
        speed = rng.uniform(-0.3, 0.3, 4)
        frames = renderer.render(np.arange(FPS), start + speed * (times - DELAY).clip(0), base_from_part).rgb
        writer.add(RecordedEpisode(start + speed * times, start + speed * times, [list(frames)], None))
    return folder


@pytest.fixture(scope="module")
def clips(episodes, moved):
    return read_clips(LeRobotDataset(episodes), moved.arm.joint_names, ArmChoice(), moved.camera, SIZE, 80)


@pytest.fixture
def keypoints(clips, moved, rng):
    """As a poor encoder's: biased, noisy, and now and then on something else."""
    camera = moved.camera.resized(*SIZE)
    truth = CameraFit(invert(moved.mount_from_camera), DELAY, np.zeros(4))
    pixels = camera.project(truth.tool_points(moved.arm, clips)) + rng.normal(0.4, 0.2, (len(clips) * FPS, 2))
    pixels += 0.05 * (pixels - pixels.mean(axis=0))
    pixels[::7] = rng.uniform(0, 48, pixels[::7].shape)
    return ToolKeypoints(pixels, np.ones(len(pixels), bool), camera)


def test_edges_take_the_camera_from_the_keypoints_pose_to_the_true_one(clips, keypoints, workcell, moved):
    rough = fit_to_keypoints(workcell.arm, clips, keypoints, workcell.mount_from_camera)
    assert reason_to_distrust(rough.tool_points(workcell.arm, clips), keypoints) is None
    fit = fit_to_edges(ArmShape(workcell.arm, 0.001), clips, workcell.camera.resized(256, 192), rough)
    metres, degrees = camera_error(fit, moved)
    assert metres < 0.01
    assert degrees < 1
    assert camera_error(rough, moved)[0] > 0.02
    assert fit.delay == pytest.approx(DELAY, abs=0.02)


def test_a_fit_is_refused_without_enough_evidence(clips, keypoints, workcell, rng):
    def reason(keypoints, clips=clips):
        fit = fit_to_keypoints(workcell.arm, clips, keypoints, workcell.mount_from_camera)
        return reason_to_distrust(fit.tool_points(workcell.arm, clips), keypoints)

    assert "in only 0 frames" in reason(keypoints._replace(is_present=~keypoints.is_present))
    assert "the joints agree" in reason(keypoints._replace(pixels=rng.uniform(0, 48, keypoints.pixels.shape)))
    one_motion = np.tile(keypoints.pixels[15:20], (len(clips), 1))
    assert "one line" in reason(keypoints._replace(pixels=one_motion), [clips[3]] * len(clips))


def teacher_label(part, tool=(0, 0), confidence=1.0):
    masks = np.zeros((2, SIZE[1] // 4, SIZE[0] // 4), np.float32)
    return FramePseudoLabel(np.array([part, tool], float), np.ones(2), np.ones(2), masks, np.zeros(0), confidence)


def test_a_still_part_is_labelled_in_the_frame_that_lost_it():
    def label(*xs):
        return still_part([teacher_label((x, 5), confidence=float(x > 0)) for x in xs], 0.4, (48, 64))

    assert label(10, 10.4, 40, 0, 10.2).keypoint == pytest.approx([10.2, 5])
    assert label(10, 10, 10, 15, 20) is None
    assert label(10, 0, 0, 0, 10) is None


class Crash(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            raise RuntimeError("power cut")


@pytest.mark.e2e
def test_fit_takes_over_the_camera_and_resumes(episodes, keypoints, moved, sim2real, monkeypatch, tmp_path):
    scene = "--set=scene={pixels: {width: 64}, materials: {texture_count: 4}}"
    sim2real(
        "render", "--observation=pixels", "--task=reach", "--n=20", "--workers=1", scene, "--out", tmp_path / "data"
    )
    command = [
        "fit",
        f"--config={CONFIG}",
        f"--data.synthetic={tmp_path / 'data'}",
        "--data.batch_size=4",
        "--data.photos.pseudo_label_rounds=[0.4]",
        "--model.network={backbone: test_resnet, pretrained: false, width: 16}",
        "--trainer.max_steps=5",
    ]
    write_image(tmp_path / "photos/0.png", np.zeros((48, 64, 3), np.uint8))
    with pytest.raises(UserError, match="no LeRobot dataset"):
        run_command([*command, f"--data.real={tmp_path / 'photos'}", f"--trainer.default_root_dir={tmp_path / 'no'}"])

    # Two steps teach an encoder nothing, so its estimates are replaced.
    labels = [teacher_label((30, 30), tool) for tool in keypoints.pixels]
    monkeypatch.setattr(method, "label_frames", lambda *_: labels)
    command.append(f"--data.real={episodes}")
    whole = run_command([*command, f"--trainer.default_root_dir={tmp_path / 'whole'}"])
    fitted = read_calibration(tmp_path / "whole/calibration.json").mount_from_camera
    assert fitted == pytest.approx(moved.mount_from_camera, abs=0.015)
    spec = VisuomotorEncoder.rebuild(read_checkpoint(tmp_path / "whole/best.ckpt")).spec
    assert spec.workcell.cameras[0].mount_from_camera == pytest.approx(fitted)

    monkeypatch.setattr(callbacks, "SECONDS_BETWEEN_SAVES", -1)
    command.append(f"--trainer.default_root_dir={tmp_path / 'broken'}")
    with pytest.raises(RuntimeError, match="power cut"):
        run_command(command, [Crash()])
    monkeypatch.setattr(method, "label_frames", lambda *_: pytest.fail("It labelled the frames again."))
    resumed, unbroken = (VisuomotorEncoder.rebuild(read_checkpoint(path)) for path in (run_command(command), whole))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
