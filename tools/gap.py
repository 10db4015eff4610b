"""Measures FID, KID and MMD between two sets of images. The same as `sim2real gap`."""

import sys

from perception.cli import main

if __name__ == "__main__":
    main(["gap", *sys.argv[1:]])
