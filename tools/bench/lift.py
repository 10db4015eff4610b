"""Runs the whole pipeline for an arm that lifts a 3 cm cube, in simulation. It resumes when stopped."""

import argparse
import json
from pathlib import Path

import numpy as np
import trimesh

from perception.cli import main as sim2real
from perception.formats.meshes import diameter_of, write_models
from perception.geometry.part import Mesh, Part

_FACE_COLOURS = [(200, 40, 40), (235, 140, 30), (40, 150, 70), (40, 80, 190), (230, 210, 50), (225, 225, 225)]
# The defaults of `run`, in place of the demo's smaller ones, with two pseudo-labelling rounds.
_FULL_SIZE_ENCODER = [
    "--set=render.scene.view={size: 96, elevation_deg: [5, 88]}",
    "--set=fit.data={batch_size: 24, photos: {pseudo_label_rounds: [0.3, 0.65]}}",
]


def cube() -> Mesh:
    box = trimesh.creation.box([0.03] * 3)
    sides = 2 * np.abs(box.face_normals).argmax(axis=1) + (box.face_normals.sum(axis=1) > 0)
    vertices = np.array(box.triangles).reshape(-1, 3)
    colours = np.array(_FACE_COLOURS, np.uint8)[sides.repeat(3)]
    return Mesh(Part(vertices, np.arange(len(vertices)).reshape(-1, 3), diameter_of(vertices)), colours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", type=Path, help="its MJCF or URDF file")
    parser.add_argument("--out", type=Path, default=Path("runs/bench_lift"))
    options, other_arguments = parser.parse_known_args()
    inputs = [f"--set=render.mesh={write_models(options.out / 'cube', cube())}", f"--robot={options.robot}"]
    counts = "--set=counts={frames: 6000, steps: 1200, photos: 24, policy_iterations: 300, episodes: 200}"
    sim2real(
        ["demo", "--task=lift", *inputs, *_FULL_SIZE_ENCODER, counts, f"--out={options.out / 'run'}", *other_arguments]
    )
    for stage, seconds in json.loads((options.out / "run/metrics.json").read_text())["seconds"].items():
        print(f"{stage}: {seconds / 60:.1f} minutes")


if __name__ == "__main__":
    main()
