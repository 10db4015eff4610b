"""From the encoder's dense outputs to 6D poses.

In a single frame, estimator.py runs these steps:

1. detector.py clusters the votes for the part's centre, over an image pyramid.
2. solver.py gathers 2D-3D correspondences from crops around each detection, and solves PnP with RANSAC.
3. contour.py refines the pose against the image's edges, and depth_fit.py against measured depth, once
   depth_check.py has found that it agrees with the image.

In a video, tracker.py skips the detection while it can, and smooths the poses with particle_filter.py.
With several cameras, multiview.py refines one pose against all their frames.
"""
