import numpy as np
import pytest
import torch

from perception.encoder.lifting import lift_keypoints
from perception.formats.workcell_labels import WorkcellCamera, WorkcellInfo
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, orbit, transform

CAMERA = Camera(128, 96, 110, 112, 62, 49, (-0.2, 0.05, 0.002, -0.001, 0))


@pytest.mark.parametrize(
    ("link", "elevation_deg", "uses_height"), [(None, 45, True), (None, 5, False), ("wrist", 45, False)]
)
def test_a_keypoint_is_lifted_to_the_point_that_it_shows(link, elevation_deg, uses_height, rng):
    mount_from_camera = orbit(np.array([0.3, 0, 0.1]), 0.6, 0.4, np.radians(elevation_deg))
    region = np.array([[0.2, -0.1], [0.4, 0.1]])
    workcell = WorkcellInfo([WorkcellCamera(CAMERA, link, mount_from_camera)], ["part"], [], 0.1, region)
    points = rng.uniform([0.2, -0.1, 0.1], [0.4, 0.1, 0.2], (20, 1, 3))
    in_camera = transform(invert(mount_from_camera), points)

    # The estimate that it should not rely on is spoilt.
    heights = points[..., 2] + (0 if uses_height else 1)
    depths = in_camera[..., 2] + (1 if uses_height else 0)
    tensors = [torch.from_numpy(array) for array in (CAMERA.project(in_camera), heights, depths)]
    np.testing.assert_allclose(lift_keypoints(*tensors, workcell, 0), points, atol=1e-6)
