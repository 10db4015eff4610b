"""The Replicator worker, for Isaac Sim's own interpreter. `render.py --isaac-python PATH` starts one for each GPU."""

import runpy
from pathlib import Path

WORKER_SCRIPT = Path(__file__).resolve().parents[1] / "perception/render/replicator/worker.py"

if __name__ == "__main__":
    # It is run by its path, because the package is not installed in that interpreter.
    runpy.run_path(str(WORKER_SCRIPT), run_name="__main__")
