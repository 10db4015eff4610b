"""Runs `python generators/render.py --n 250000` in an empty folder, and watches its time and memory."""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from perception.formats.dataset import is_dataset, read_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, with 6 GB free")
    parser.add_argument("--n", type=int, default=250_000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    out, script = options.folder / "datasets/synthetic", Path(__file__).resolve().parents[2] / "generators/render.py"
    started, samples = time.monotonic(), []
    with subprocess.Popen([sys.executable, script, "--n", str(options.n)], cwd=options.folder) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
                done = sum(it["frames"] for it in read_manifest(out).shards.values()) if is_dataset(out) else 0
                samples.append((done / options.n, [it.memory_info().rss / 1e6 for it in family]))
            time.sleep(2)
    if job.returncode:
        sys.exit(job.returncode)
    # Each worker holds a shard as it grows, so memory is compared by its peaks over a few shards.
    early, late = (max(sum(sizes) for share, sizes in samples if end - 0.03 <= share < end) for end in (0.1, 1))
    size = sum(path.stat().st_size for path in out.glob("*.tar")) / 1e9
    print(f"{options.n:,} frames, {size:.1f} GB, in {(time.monotonic() - started) / 60:.1f} minutes.")
    print(f"The largest process peaked at {max(max(sizes) for _, sizes in samples):.0f} MB.")
    print(f"All together held {early:.0f} MB after a tenth of the frames, and {late:.0f} MB at the end.")


if __name__ == "__main__":
    main()
