"""Images from somebody else's simulator, through the public commands."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pytest

from perception.formats.files import read_json
from perception.formats.images import write_image

CONFIGS = Path(__file__).parents[2] / "configs"


def draw_folder(folder, count, rng, is_camera=False):
    """Draws a red disc and a blue one on plain backgrounds, and returns the red one's x and y (count, 2) in metres.

    The "camera" is a second domain: twice the size, darker, blurred and noisy.
    """
    pixels = rng.integers((8, 8), (56, 40), size=(count, 2))
    for index, centre in enumerate(pixels.tolist()):
        image = np.full((48, 64, 3), rng.integers(60, 180, 3), np.uint8)
        cv2.circle(image, rng.integers(48, size=2).tolist(), 4, (30, 30, 230), -1)
        cv2.circle(image, centre, 4, (230, 30, 30), -1)
        if is_camera:
            blurred = cv2.blur(cv2.resize(image, (128, 96)), (3, 3))
            image = (0.8 * blurred + rng.normal(0, 4, blurred.shape)).clip(0, 255).astype(np.uint8)
        write_image(folder / f"{index:03d}.png", image)
    return pixels / 100 + (1, -2)


def write_labels(folder, positions):
    rows = [f"{index:03d}.png,{x},{y}" for index, (x, y) in enumerate(positions)]
    (folder / "labels.csv").write_text("\n".join(["file,part_x,part_y", *rows]))


@pytest.mark.e2e
def test_generated_images_with_labels_train_export_and_predict(sim2real, rng, tmp_path):
    write_labels(tmp_path / "simulated", draw_folder(tmp_path / "simulated", 300, rng))
    draw_folder(tmp_path / "unlabelled", 40, rng, is_camera=True)
    truths = draw_folder(tmp_path / "held_out", 40, rng, is_camera=True)

    sim2real(
        "fit",
        f"--config={CONFIGS / 'dann.yaml'}",
        f"--data.synthetic={tmp_path / 'simulated'}",
        f"--data.real={tmp_path / 'unlabelled'}",
        f"--trainer.default_root_dir={tmp_path / 'run'}",
        "--trainer.max_steps=100",
        "--data.batch_size=16",
        "--model.network={backbone: test_resnet, pretrained: false, width: 16}",
    )
    sim2real("export", tmp_path / "run/best.ckpt")
    sim2real("predict", tmp_path / "run/encoder.onnx", tmp_path / "held_out", "--csv", tmp_path / "predicted.csv")

    rows = list(csv.DictReader((tmp_path / "predicted.csv").read_text().splitlines()))
    assert [row["file"] for row in rows] == [f"{index:03d}.png" for index in range(40)]
    estimates = np.array([[row["part_x"], row["part_y"]] for row in rows], float)
    error = np.linalg.norm(estimates - truths, axis=1).mean()
    constant_error = np.linalg.norm(truths - truths.mean(axis=0), axis=1).mean()
    assert error < constant_error / 5

    write_labels(tmp_path / "held_out", truths)
    sim2real("evaluate", tmp_path / "run/encoder.onnx", tmp_path / "held_out", "--json", tmp_path / "scores.json")
    assert read_json(tmp_path / "scores.json")["mean_position_error_m"] == pytest.approx(error, abs=1e-5)
