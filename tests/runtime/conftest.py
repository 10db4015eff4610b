"""An oracle in place of the encoder. It answers from true poses, so only the runtime itself can cause errors."""

from dataclasses import replace

import numpy as np
import pytest

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth
from perception.runtime import PoseEstimator
from perception.runtime.pose.maps import STRIDE, InputSpec, Maps, output_names, to_feature_map


class OracleNetwork:
    """A `Network` for a scene of `instances`, each a part and its `camera_from_part`. Tests may change the scene.

    `surface_scale` shrinks the predicted model points about the part's centre, so that PnP puts the part too near.
    Any instance masks are those of the first instance, which nothing may hide.
    """

    def __init__(self, instances, surface_scale=1.0, has_instance_masks=False):
        self.has_instance_masks = has_instance_masks
        self.instances = list(instances)
        self.parts = list(dict.fromkeys(part for part, _ in self.instances))
        self.surface_scale = surface_scale
        self.view_widths = []
        """Of every view that it has been run on."""

    def __call__(self, inputs):
        shape = (len(inputs["rows"]) // STRIDE, len(inputs["columns"]) // STRIDE)
        self.view_widths += [len(inputs["columns"])] * len(inputs["views"])
        predict = self._maps_with_instance_masks if self.has_instance_masks else self._maps
        per_view = [predict(ray_from_pixel.astype(float), shape) for ray_from_pixel in inputs["views"]]
        names = output_names(len(self.parts), self.has_instance_masks)
        return [np.array([getattr(maps, name) for maps in per_view]) for name in names]

    def render(self, camera, view_from_camera=None):
        """Returns the depth (H, W), and the index (H, W) of the visible instance, which is -1 on the background."""
        if view_from_camera is None:
            view_from_camera = np.eye(4)
        depths = np.array([draw_depth(part, view_from_camera @ pose, camera) for part, pose in self.instances])
        nearest = np.where(depths > 0, depths, np.inf).argmin(axis=0)
        depth = np.take_along_axis(depths, nearest[None], axis=0)[0]
        return depth, np.where(depth > 0, nearest, -1)

    def _maps_with_instance_masks(self, ray_from_pixel, shape):
        """Their object coordinates are the means over the visible mask, and so are seen at its centroids."""
        part, pose = self.instances[0]
        identity_camera = Camera(shape[1] * STRIDE, shape[0] * STRIDE, fx=1, fy=1, cx=0, cy=0)
        depth, instance = self.render(identity_camera, rigid(np.linalg.inv(ray_from_pixel)))
        visible = (instance == 0).astype(np.float32)
        rays = np.dstack([pixel_centres(depth.shape), np.ones(depth.shape)]) @ ray_from_pixel.T
        points = transform(invert(pose), rays * depth[..., None]) - part.centre
        means = to_feature_map(points * visible[..., None]) / (to_feature_map(visible)[..., None] + 1e-9)
        surface = part.centre + self.surface_scale * means
        return replace(self._maps(ray_from_pixel, shape), surface=surface, instance_masks=np.array([visible, visible]))

    def _maps(self, ray_from_pixel, shape):
        # This "pose" takes a point to the view's homogeneous pixel coordinates. A camera that only undoes the stride
        # then draws it on the feature map.
        pixel_from_camera = rigid(np.linalg.inv(ray_from_pixel))
        identity_camera = Camera(shape[1] * STRIDE, shape[0] * STRIDE, fx=1, fy=1, cx=0, cy=0)
        depth, visible = self.render(identity_camera.scaled(1 / STRIDE), pixel_from_camera)
        rays = np.dstack([pixel_centres(shape, STRIDE), np.ones(shape)]) @ ray_from_pixel.T
        camera_points = rays * depth[..., None]
        focal = 1 / np.linalg.norm(ray_from_pixel[:, 0])

        surface = np.zeros_like(camera_points)
        centres = []
        sizes = []
        part_indices = []
        for index, (part, pose) in enumerate(self.instances):
            model_points = transform(invert(pose), camera_points[visible == index])
            surface[visible == index] = part.centre + self.surface_scale * (model_points - part.centre)
            x, y, z = transform(pixel_from_camera @ pose, part.centre)
            centres.append((x / z, y / z))
            sizes.append(focal * part.diameter / z)
            part_indices.append(self.parts.index(part))
        return Maps(
            mask=(visible >= 0).astype(float),
            centre=np.array(centres)[visible],
            size=np.array(sizes)[visible],
            surface=surface,
            certainty=np.ones(shape),
            features=np.zeros(4),
            part=np.array(part_indices)[visible],
        )


@pytest.fixture(scope="session")
def oracle_network():
    return OracleNetwork


@pytest.fixture(scope="session")
def input_spec():
    return InputSpec(size=96, span=0.9, smallest=17)


@pytest.fixture(scope="session")
def oracle_estimator(input_spec):
    """Makes a `PoseEstimator` whose network sees one part at one pose."""

    def make(part, camera_from_part, surface_scale=1.0):
        return PoseEstimator(OracleNetwork([(part, camera_from_part)], surface_scale), part, input_spec)

    return make
