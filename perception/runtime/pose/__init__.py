"""Detection, pose estimation, refinement and tracking."""
