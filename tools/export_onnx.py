"""Writes a checkpoint as ONNX. The same as `sim2real export`."""

import sys

from perception.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
