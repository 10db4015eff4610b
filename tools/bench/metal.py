"""Trains on the renders that `run --instances 8` makes of one metal part, and scores it on real photos of piles."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from commands import sim2real
from path_tracing import PathTraced

from perception.formats.bop import find_scene, read_scene_images, read_targets
from perception.formats.configs import load_config
from perception.metrics.matching import count_correct_by_add
from perception.metrics.pose import scored_targets
from perception.render.config import RenderConfig
from perception.render.job import render_dataset
from perception.runtime import load_pose_estimator

_SCENE = ["scene.part.instances=[1, 8]", "scene.bin={prob: 0.7, min_elevation_deg: 50}"]


def print_add_s(encoder: Path, test: Path) -> None:
    """`evaluate` gives ADD for a part that has no symmetry. This is ADD-S for any part."""
    estimator = load_pose_estimator(encoder)
    as_symmetric = replace(estimator.part, discrete_symmetries=np.eye(4)[None])
    scene = find_scene(test)
    targets = read_targets(scene)
    target_count = 0
    reported_count = 0
    right_count = 0
    for image in read_scene_images(scene):
        truths = [target.camera_from_part for target in scored_targets(targets[image.image_id], estimator.part)]
        poses = [estimate.camera_from_part for estimate in estimator.estimate_poses(*image.read())]
        target_count += len(truths)
        reported_count += len(poses)
        right_count += count_correct_by_add(poses, truths, as_symmetric)
    print(f"By ADD-S, {right_count} poses are right, of {reported_count} reported and {target_count} targets.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the metal folder, as docs/benchmarks.md describes")
    parser.add_argument("--object", type=int, default=7)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="of the render config")
    parser.add_argument("--mitsuba", action="store_true", help="path-trace the renders")
    parser.add_argument("--out", type=Path, default=Path("runs/metal"))
    options = parser.parse_args()
    data = options.data
    out = options.out

    overrides = [*_SCENE, *options.set]
    if options.mitsuba:
        overrides.append("scene.view.aspect=[1, 1]")
    config = load_config(RenderConfig, None, overrides, {"mesh": data / f"models/obj_{options.object:06d}.ply"})
    render_dataset(config, options.frames, out / "synthetic", backend=PathTraced() if options.mitsuba else None)
    sim2real(
        "fit",
        f"--data.synthetic={out / 'synthetic'}",
        f"--data.real={data / 'unlabelled'}",
        f"--data.camera={data / 'camera.json'}",
        f"--trainer.max_steps={options.steps}",
        f"--trainer.default_root_dir={out}",
    )
    sim2real("export", out / "best.ckpt")
    sim2real("evaluate", out / "encoder.onnx", data / "test", "--overlay", out / "overlays")
    print_add_s(out / "encoder.onnx", data / "test")


if __name__ == "__main__":
    main()
