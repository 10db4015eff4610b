import numpy as np
import pytest

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert, rigid, transform
from perception.geometry.raster import draw_depth


def _perfect_network(part, camera_from_part):
    """Answers from the true pose, which leaves the chain's own geometry as the only source of error."""

    def one(ray_from_pixel, shape):
        rays = np.dstack([pixel_centres(shape, 4), np.ones(shape)]) @ ray_from_pixel.T
        focal = 1 / np.linalg.norm(ray_from_pixel[:, 0])
        # Drawing with the inverse of the view's matrix as the "pose" puts each point on its own cell.
        cells_from_part = rigid(np.linalg.inv(ray_from_pixel)) @ camera_from_part
        depth = draw_depth(part, cells_from_part, Camera(shape[1], shape[0], 0.25, 0.25, -0.375, -0.375))
        x, y, z = transform(cells_from_part, part.centre)
        return (
            (depth > 0) * 1.0,
            np.full((*shape, 2), (x / z, y / z)),
            np.full(shape, focal * part.diameter / z),
            transform(invert(camera_from_part), rays * depth[..., None]),
            np.ones(shape),
            np.zeros(4),
        )

    def network(inputs):
        shape = len(inputs["rows"]) // 4, len(inputs["columns"]) // 4
        return [
            np.array(output)
            for output in zip(*(one(view.astype(float), shape) for view in inputs["views"]), strict=True)
        ]

    return network


@pytest.fixture
def perfect_network():
    return _perfect_network
