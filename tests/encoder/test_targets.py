import cv2
import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from perception.encoder.pose import REFERENCE_SIZE
from perception.encoder.targets import dense_targets
from perception.geometry.camera import pixel_centres
from perception.geometry.poses import transform


def project_into_image(points, frame, image_from_frame):
    """Projects points (N, 3) of the frame's first part into the warped image."""
    frame_pixels = frame.camera.project(transform(frame.instances[0].camera_from_part, points))
    return frame_pixels @ image_from_frame[:, :2].T + image_from_frame[:, 2]


def test_targets_follow_a_rotated_zoomed_and_shifted_image(dataset):
    part = dataset.mesh.part
    surface_samples, _ = trimesh.sample.sample_surface(trimesh.Trimesh(part.vertices, part.faces), 50_000, seed=0)
    surface_tree = KDTree(surface_samples)
    image_from_frame = cv2.getRotationMatrix2D((20, 26), 25, 1.2)
    feature_map_pixels = pixel_centres((12, 12), 4)

    distances_to_surface = []
    for frame in dataset:
        if not frame.instances:
            continue
        visible = cv2.warpAffine(frame.instances[0].visible.astype(np.float32), image_from_frame, (48, 48))
        targets = dense_targets(frame, [part], image_from_frame, visible)
        on_part = targets["on_part"]

        points = targets["surface"][on_part] * part.diameter + part.centre
        reprojected = project_into_image(points, frame, image_from_frame)
        assert reprojected == pytest.approx(feature_map_pixels[on_part], abs=0.01)

        apparent_diameters = REFERENCE_SIZE * np.exp(targets["log_size"])
        voted_centres = feature_map_pixels + targets["offset"] * apparent_diameters[..., None]
        true_centre = project_into_image(part.centre[None], frame, image_from_frame)
        assert np.abs(voted_centres[on_part] - true_centre).max(initial=0) < 0.01

        distances, _ = surface_tree.query(points)
        distances_to_surface.extend(distances)
    assert len(distances_to_surface) > 500
    assert np.mean(distances_to_surface) < 0.01 * part.diameter
