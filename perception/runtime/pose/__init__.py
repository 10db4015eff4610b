"""From the encoder's dense outputs to 6D poses.

In a single frame, estimator.py runs these steps:

1. detector.py clusters the votes for the part's centre, over an image pyramid.
2. solver.py gathers 2D-3D correspondences from crops around each detection, and solves PnP with RANSAC.
3. contour.py refines the pose against the image's edges, or depth_fit.py against measured depth.

In a video, tracker.py skips the detection while it can, and smooths the poses with particle_filter.py.
"""
