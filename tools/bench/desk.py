"""Runs the whole pipeline on objects of the LM-O desk scene, and scores each on the held-back photos.

Without --steps the time decides how much is trained, so nothing else should run meanwhile. It resumes when stopped.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from commands import sim2real

from perception.evaluate.scene import score_single_instance
from perception.formats.bop import find_scene, read_scene_images, read_targets
from perception.formats.depth import DepthReader
from perception.formats.meshes import read_mesh, write_models
from perception.geometry.part import Mesh
from perception.geometry.raster import draw_depth
from perception.runtime import load_pose_estimator
from perception.runtime.pose.estimator import MIN_CONFIDENCE

_CROPS_PER_PHOTO = 2


def false_positive_percent(encoder: Path, test: Path, rng: np.random.Generator) -> float:
    """Of crops half as wide and high as the photos, which the labelled part does not touch."""
    estimator = load_pose_estimator(encoder)
    part = estimator.part
    scene = find_scene(test)
    targets = read_targets(scene)
    detected = []
    for image in read_scene_images(scene):
        poses = [target.camera_from_part for target in targets[image.image_id] if target.object_id == part.object_id]
        if not poses:  # The part may be there all the same, unlabelled.
            continue
        rgb, camera = image.read()
        part_mask = np.any([draw_depth(part, pose, camera) > 0 for pose in poses], axis=0)
        height = camera.height // 2
        width = camera.width // 2
        corners = rng.integers((height + 1, width + 1), size=(50, 2)).tolist()
        free = [(top, left) for top, left in corners if not part_mask[top : top + height, left : left + width].any()]
        for top, left in free[:_CROPS_PER_PHOTO]:
            crop = rgb[top : top + height, left : left + width]
            detected.append(estimator.estimate_pose(crop, camera.window(left, top, width, height)) is not None)
    return 100 * float(np.mean(detected))


def replay(run: Path, desk: Path) -> None:
    policy = run / "reach"
    inputs = ["--encoder", run / "encoder.onnx", "--dataset", run / "synthetic"]
    sim2real("policy", *inputs, "--camera", desk / "camera.json", "--out", policy)
    sim2real("export", policy / "policy.ckpt")
    sim2real("evaluate", policy / "policy.onnx", desk / "test", "--json", run / "replay.json")


def train_together(data: Path, objects: list[int], steps: int, run: Path) -> None:
    """Trains one encoder for all the objects, and scores each one's most confident pose."""
    desk = data / "desk"
    meshes = [data / f"models/obj_{number:06d}.ply" for number in sorted(objects)]
    inputs = ["--mesh", *meshes, "--real", desk / "unlabelled", "--camera", desk / "camera.json"]
    sim2real("run", *inputs, fixed_counts(steps, renders_per_step=10), "--task", "none", "--out", run)
    print("| Object | ADD(-S) | MSSD | MSPD |\n|---|---|---|---|")
    scene = find_scene(desk / "test")
    for number in objects:
        estimator = load_pose_estimator(run / "encoder.onnx", number)
        scores = score_single_instance(estimator, estimator.part, scene, None, MIN_CONFIDENCE, None, DepthReader())
        print(f"| {number} | {scores['add_recall']:.1f} | {scores['mssd_recall']:.1f} | {scores['mspd_recall']:.1f} |")


def fixed_counts(steps: int, renders_per_step: int = 5) -> str:
    return f"--set=counts={{frames: {renders_per_step * steps}, steps: {steps}, photos: 100}}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with models/ and desk/, as docs/benchmarks.md describes")
    parser.add_argument("--objects", type=int, nargs="+", default=[8, 6, 1, 9, 10])
    parser.add_argument("--minutes", type=float, default=45)
    parser.add_argument("--steps", type=int, help="a fixed count in place of the minutes")
    parser.add_argument("--together", action="store_true", help="one encoder for all the objects; needs --steps")
    parser.add_argument("--task", choices=["reach", "none"], default="none")
    parser.add_argument("--variant", choices=["default", "source_only", "colourless"], default="default")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--replay", action="store_true", help="then train a reach policy, and test it on the photos")
    parser.add_argument("--out", type=Path, default=Path("runs/desk"))
    options = parser.parse_args()
    if options.together:
        if not options.steps:
            parser.error("--together needs --steps")
        train_together(options.data, options.objects, options.steps, options.out / "together")
        return
    desk = options.data / "desk"
    out = options.out / options.variant
    rows = {}
    for number in options.objects:
        run = out / f"{number:06d}"
        mesh = options.data / f"models/obj_{number:06d}.ply"
        if options.variant == "colourless":
            mesh = write_models(out / f"mesh_{number:06d}", Mesh(read_mesh(mesh).part))
        inputs = ["--mesh", mesh, "--real", desk / "unlabelled", "--camera", desk / "camera.json"]
        inputs += ["--preset", options.preset]
        if options.variant == "source_only":
            inputs.append("--set=fit.data.real=null")
        if options.steps:
            inputs.append(fixed_counts(options.steps))
        sim2real("run", *inputs, "--minutes", options.minutes, "--task", options.task, "--out", run)
        sim2real("evaluate", run / "encoder.onnx", desk / "test", "--json", run / "test.json")
        if options.replay:
            replay(run, desk)
        scores = json.loads((run / "test.json").read_text())
        metrics = json.loads((run / "metrics.json").read_text())
        rows[str(number)] = [
            sum(metrics["seconds"].values()) / 60,
            *(scores[f"{key}_recall"] for key in ("add", "mssd", "mspd")),
            false_positive_percent(run / "encoder.onnx", desk / "test", np.random.default_rng(0)),
        ]
    rows["Mean"] = np.mean(list(rows.values()), axis=0).tolist()
    print("| Object | Minutes | ADD(-S) | MSSD | MSPD | False positives, % |\n|---|---|---|---|---|---|")
    for name, figures in rows.items():
        print(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
