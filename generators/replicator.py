"""The Replicator worker, for Isaac Sim's own interpreter. `render.py --isaac-python PATH` starts one for each GPU."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    # By its path, because the package is not installed there.
    runpy.run_path(
        str(Path(__file__).resolve().parents[1] / "perception/render/replicator/worker.py"), None, "__main__"
    )
