"""Trains on rendered piles of one metal part, and scores it on real photos of piles."""

import argparse
from pathlib import Path

from commands import sim2real

_CONFIG = Path(__file__).parents[2] / "configs/metal_piles.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the metal folder, as docs/benchmarks.md describes")
    parser.add_argument("--object", type=int, default=7)
    parser.add_argument("--frames", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--metal-prob", type=float, default=0.7)
    parser.add_argument("--source-only", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/metal"))
    options = parser.parse_args()
    data = options.data
    out = options.out

    mesh = data / f"models/obj_{options.object:06d}.ply"
    metal = f"--set=scene.part.metal_prob={options.metal_prob}"
    sim2real("render", "-c", _CONFIG, metal, "--mesh", mesh, "--n", options.frames, "--out", out / "synthetic")
    sim2real(
        "fit",
        f"--data.synthetic={out / 'synthetic'}",
        f"--data.real={'null' if options.source_only else data / 'unlabelled'}",
        f"--data.camera={data / 'camera.json'}",
        f"--trainer.max_steps={options.steps}",
        f"--trainer.default_root_dir={out}",
    )
    sim2real("export", out / "best.ckpt")
    sim2real("evaluate", out / "encoder.onnx", data / "test", "--overlay", out / "overlays")


if __name__ == "__main__":
    main()
