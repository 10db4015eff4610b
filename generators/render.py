"""Renders a labelled dataset. The same as `sim2real render`."""

import sys

from perception.cli import main

if __name__ == "__main__":
    main(["render", *sys.argv[1:]])
