"""Trains a visuomotor encoder for the table photos with `sim2real run`, and scores its ONNX file on the test photos."""

import argparse
import time
from pathlib import Path

from perception.cli import main as sim2real
from perception.evaluate.state_scores import describe_states, score_states


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the table photos' folder, as the benchmarks page describes")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--out", type=Path, default=Path("runs/table"))
    options = parser.parse_args()

    started = time.monotonic()
    sim2real(
        [
            "run",
            "--observation=pixels",
            "--task=none",
            f"--minutes={options.minutes}",
            f"--mesh={options.table / 'models/obj_000001.ply'}",
            f"--real={options.table / 'unlabelled'}",
            f"--camera={options.table / 'camera.json'}",
            f"--workcell={options.table / 'workcell.yaml'}",
            f"--out={options.out}",
        ]
    )
    print(f"The run took {(time.monotonic() - started) / 60:.1f} minutes.")
    scores = score_states(options.out / "encoder.onnx", options.table / "test/000001", options.out / "test_overlays")
    print("\n".join(describe_states(scores)))


if __name__ == "__main__":
    main()
