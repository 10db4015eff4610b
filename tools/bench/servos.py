"""Identifies each folder of XL330 logs, with sin_sin held out."""

import argparse
import tempfile
from pathlib import Path

from perception.robot.sysid.job import identify

_LOAD = (0.49, 0.1)  # Kilograms and metres.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with servo/, as docs/benchmarks.md describes")
    print("| Logs | Ideal servo | Fitted | With the residual network | Ratio |\n|---|---|---|---|---|")
    for folder in sorted(filter(Path.is_dir, (parser.parse_args().data / "servo").iterdir())):
        with tempfile.TemporaryDirectory() as out:
            result = identify(folder, Path(out), "sin_sin", None, _LOAD)
        ideal = result["ideal_servo_rmse"]
        fitted = result["holdout_rmse_without_residual"]
        best = result["holdout_rmse"]
        with_residual = f"{best:.3f}" if result["residual"] else "not kept"
        print(f"| {folder.name} | {ideal:.3f} | {fitted:.3f} | {with_residual} | {best / ideal:.3f} |", flush=True)


if __name__ == "__main__":
    main()
