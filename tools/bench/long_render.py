"""Runs `python generators/render.py --n 250000` in an empty folder, and watches its time and memory."""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from perception.formats.dataset import is_dataset, read_manifest


class Sample(NamedTuple):
    progress: float
    """The fraction of the frames that is done."""
    megabytes: list[float]


def frames_done(dataset: Path) -> int:
    if not is_dataset(dataset):
        return 0
    return sum(shard["frames"] for shard in read_manifest(dataset).shards.values())


def megabytes_of_each_process(pid: int) -> list[float]:
    parent = psutil.Process(pid)
    return [process.memory_info().rss / 1e6 for process in (parent, *parent.children(recursive=True))]


def peak_before(progress: float, samples: list[Sample]) -> float:
    """Each worker holds a shard as it grows, so memory is compared by its peak over a few shards."""
    return max(sum(sample.megabytes) for sample in samples if progress - 0.03 <= sample.progress < progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, with 6 GB free")
    parser.add_argument("--n", type=int, default=250_000)
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    out = options.folder / "datasets/synthetic"
    script = Path(__file__).resolve().parents[2] / "generators/render.py"
    started = time.monotonic()
    samples = []
    with subprocess.Popen([sys.executable, script, "--n", str(options.n)], cwd=options.folder) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                samples.append(Sample(frames_done(out) / options.n, megabytes_of_each_process(job.pid)))
            time.sleep(2)
    if job.returncode:
        sys.exit(job.returncode)
    early = peak_before(0.1, samples)
    late = peak_before(1.0, samples)
    size = sum(path.stat().st_size for path in out.glob("*.tar")) / 1e9
    print(f"{options.n:,} frames, {size:.1f} GB, in {(time.monotonic() - started) / 60:.1f} minutes.")
    print(f"The largest process peaked at {max(max(sample.megabytes) for sample in samples):.0f} MB.")
    print(f"All together held {early:.0f} MB after a tenth of the frames, and {late:.0f} MB at the end.")


if __name__ == "__main__":
    main()
