"""Runs the product's commands for a benchmark, each in a process of its own."""

import subprocess
import sys


def sim2real(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "perception", *map(str, arguments)], check=True)
