"""Chooses how a pose is refined: against the image's edges, against measured depth, or against both."""

from dataclasses import dataclass, replace

import numpy as np

from perception.geometry.outline import ContourCache
from perception.geometry.part import Part
from perception.geometry.poses import rigid, transform
from perception.runtime.pose.contour import ContourFit, fit_contours
from perception.runtime.pose.depth_check import depth_conflict
from perception.runtime.pose.depth_fit import combine_fits, fit_depth
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.settings import EstimatorSettings


@dataclass(frozen=True)
class Refiner:
    part: Part
    inputs: str
    """The encoder's: rgb, depth or rgbd."""
    settings: EstimatorSettings
    distance_scale: float
    """The factor on the distance of a pose that comes from colour alone."""

    def refine(
        self, frame: np.ndarray, depth: np.ndarray | None, estimate: Estimate, contour_cache: ContourCache | None
    ) -> Estimate:
        """`frame` is (H, W, 3) uint8 RGB, and `depth` is (H, W) metres."""
        initial_pose = estimate.camera_from_part
        has_colour = self.inputs != "depth"
        depth_fit = None
        if depth is not None:
            conflict = depth_conflict(depth, estimate, self.part, checks_alignment=has_colour)
            if conflict is None:
                depth_fit = fit_depth(depth, estimate.camera, self.part, initial_pose, estimate.correspondences)
            estimate = replace(estimate, used_depth=depth_fit is not None, depth_conflict=conflict)

        combines_fits = self.inputs == "rgb" and self.settings.version > 1
        if depth_fit is not None and not combines_fits:
            return replace(estimate, camera_from_part=depth_fit)
        if not has_colour:
            return estimate

        contour_fit = ContourFit(frame, self.part, estimate, contour_cache)
        colour_fit = fit_contours([contour_fit], [np.eye(4)], initial_pose)
        if depth_fit is not None:
            return replace(estimate, camera_from_part=combine_fits(self.part, colour_fit, depth_fit))
        correction = (self.distance_scale - 1) * transform(colour_fit, self.part.centre)
        return replace(estimate, camera_from_part=rigid(translation=correction) @ colour_fit)
