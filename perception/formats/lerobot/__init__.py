"""LeRobot datasets, without LeRobot. Versions 2.0, 2.1 and 3.0 are read, and 3.0 is written.

`dataset` reads the tables and `frames` the images. `joints` turns one arm's columns into joint logs in radians.
"""
