"""Trains on the mustard bottle's unlabelled RGB-D photos, and scores poses with depth, without it, and in a video."""

import argparse
from pathlib import Path

import numpy as np
from commands import sim2real

from perception.formats.bop import read_scene_images, read_targets
from perception.formats.depth import DepthReader
from perception.metrics.pose_errors import add_error
from perception.runtime import CameraFrame, PoseEstimator, Tracker, load_pose_estimator

_VIDEO_HZ = 30


def add_errors(estimator: PoseEstimator, scene: Path, uses_depth: bool, tracks: bool) -> np.ndarray:
    """Each frame's ADD in diameters, which is inf where the part was not found."""
    labels = read_targets(scene)
    depths = DepthReader(ignores_depth=not uses_depth)
    tracker = None
    errors = []
    for index, image in enumerate(read_scene_images(scene)):
        rgb, camera = image.read()
        depth = image.read_depth(depths, rgb)
        if tracks:
            tracker = tracker or Tracker(estimator, camera)
            estimate = tracker.update(CameraFrame(rgb, "rgb", index / _VIDEO_HZ, depth=depth)).estimate
        else:
            estimate = estimator.estimate_pose(rgb, camera, depth=depth)
        (label,) = labels[image.image_id]
        errors.append(
            add_error(estimate.camera_from_part, label.camera_from_part, estimator.part) if estimate else np.inf
        )
    return np.array(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the mustard folder, as docs/benchmarks.md describes")
    parser.add_argument("--frames", type=int, default=4000)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--out", type=Path, default=Path("runs/mustard"))
    options = parser.parse_args()
    data = options.data
    inputs = ["--mesh", data / "models/obj_000005.ply", "--real", data / "unlabelled", "--camera", data / "camera.json"]
    counts = f"counts={{frames: {options.frames}, steps: {options.steps}, photos: 100}}"
    sim2real("run", *inputs, "--task", "none", "--set", counts, "--out", options.out)

    estimator = load_pose_estimator(options.out / "encoder.onnx")
    print(f"The stored factor on distances is {estimator.distance_scale:.3f}.")
    print("| Input | Photos: ADD recall | Median ADD, mm | Tracked video: ADD recall | Median ADD, mm |")
    print("|---|---|---|---|---|")
    rows = (("RGB, uncorrected", False, False), ("RGB", True, False), ("RGB and depth", True, True))
    for name, corrects_scale, uses_depth in rows:
        estimator.corrects_scale = corrects_scale
        cells = [name]
        for scene, tracks in (("000001", False), ("000002", True)):
            errors = add_errors(estimator, data / "test" / scene, uses_depth, tracks)
            cells.append(f"{100 * np.mean(errors < 0.1):.1f}")
            cells.append(f"{1000 * np.median(errors) * estimator.part.diameter:.1f}")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
