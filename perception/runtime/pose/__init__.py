"""From the encoder's dense outputs to 6D poses.

In a single frame, estimator.py runs these steps:

1. detector.py clusters the votes for the part's centre, over an image pyramid.
2. solver.py gathers 2D-3D correspondences from crops around each detection, and solves PnP with RANSAC.
3. refiner.py fits the pose to the image's edges with contour.py, and to measured depth with depth_fit.py, once
   depth_check.py has found that the depth agrees with the image.

In a video, tracker.py skips the detection while it can, and smooths the poses with particle_filter.py.
With several cameras, multiview.py refines one pose against all their frames.
"""
