from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial import KDTree

from perception.data.augment import AugmentConfig, CameraArtefacts, recolour
from perception.encoder.inference import cut_views
from perception.encoder.pose import NetworkConfig, PoseEncoder
from perception.encoder.targets import dense_targets
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import transform
from perception.geometry.views import crop_view, cut_view, whole_view
from perception.runtime.pose.maps import InputSpec, network_inputs


def cut_in_torch(frame, camera, views):
    inputs = {name: torch.from_numpy(value) for name, value in network_inputs(frame, camera, views).items()}
    return cut_views(**inputs).permute(0, 2, 3, 1).numpy()


def test_the_graph_cuts_views_as_opencv_does_through_a_distorting_lens(rng):
    frame = cv2.resize(rng.integers(256, size=(20, 30, 3), dtype=np.uint8), (150, 100))
    camera = Camera(150, 100, 120.0, 125.0, 80.0, 45.0, (-0.2, 0.05, 0.01, -0.02, 0.01))
    views = [crop_view(np.array([x, 0.1, 1]), 0.4, 32, 0.9, roll=x) for x in (-0.3, 0.2)]
    for image, view in zip(cut_in_torch(frame, camera, views), views, strict=True):
        assert np.abs(image - cut_view(frame, camera, view)).max() < 2


def test_a_halved_frame_is_the_mean_of_each_four_pixels(rng):
    frame, camera = rng.integers(256, size=(64, 96, 3), dtype=np.uint8), Camera(96, 64, 90.0, 80.0, 50.0, 30.0)
    (image,) = cut_in_torch(frame, camera, [whole_view(camera, 0.5)])
    assert image == pytest.approx(frame.reshape(32, 2, 48, 2, 3).mean(axis=(1, 3)), abs=0.02)


def test_targets_follow_a_turned_zoomed_and_shifted_image(dataset):
    part, warp = dataset.mesh.part, cv2.getRotationMatrix2D((20, 26), 25, 1.2)
    surface = KDTree(trimesh.sample.sample_surface(trimesh.Trimesh(part.vertices, part.faces), 50_000, seed=0)[0])
    cells, gaps = pixel_centres((12, 12), 4), []
    for frame in (frame for frame in dataset if frame.instances):
        visible = cv2.warpAffine(frame.instances[0].visible.astype(np.float32), warp, (48, 48))
        targets = dense_targets(frame, [part], warp, visible)
        on, pose = targets["on_part"], frame.instances[0].camera_from_part
        points = targets["surface"][on] * part.diameter + part.centre
        pixels = frame.camera.project(transform(pose, np.vstack([points, part.centre]))) @ warp[:, :2].T + warp[:, 2]
        assert pixels[:-1] == pytest.approx(cells[on], abs=0.01)
        votes = cells + targets["offset"] * 64 * np.exp(targets["log_size"])[..., None]
        assert np.abs(votes[on] - pixels[-1]).max(initial=0) < 0.01
        gaps += surface.query(points)[0].tolist()
    assert len(gaps) > 500
    assert np.mean(gaps) < 0.01 * part.diameter


def test_decoding_averages_near_the_winner_and_ignores_a_far_rival(mesh, rng):
    encoder = PoseEncoder(NetworkConfig(pretrained=False, points=128), [mesh.part], InputSpec(48, 0.9, 12), rng)
    ranked = (encoder.points - encoder.points[0]).norm(dim=1).argsort()
    chances = torch.full((128,), 1e-12)
    chances[ranked[[0, 1, -1]]] = torch.tensor([0.45, 0.15, 0.4])
    encoder.surface_head.bias.data = chances.log()
    point, certainty = encoder.surface(torch.zeros(1, 64))
    assert certainty.item() == pytest.approx(0.6)
    assert torch.allclose(point[0], 0.75 * encoder.anchors[0] + 0.25 * encoder.anchors[ranked[1]], atol=1e-6)


def test_decoding_perfect_answers_does_not_shrink_the_part(mesh, rng):
    encoder = PoseEncoder(NetworkConfig(pretrained=False), [mesh.part], InputSpec(48, 0.9, 12), rng)
    truth = torch.tensor((mesh.part.random_points(3000, rng) - mesh.part.centre) / mesh.part.diameter).float()
    encoder.surface_head = torch.nn.Identity()
    decoded, _ = encoder.surface(encoder.soft_classes(truth).log())

    def scale(points):
        return ((points - points.mean(0)) * (truth - truth.mean(0))).sum() / (truth - truth.mean(0)).square().sum()

    assert scale(decoded) == pytest.approx(1, abs=0.002)
    assert scale(encoder.soft_classes(truth) @ encoder.points) < 0.993


def test_camera_artefacts_do_not_move_the_image(rng):
    dot = np.zeros((33, 33, 3), np.uint8)
    dot[14:19, 14:19] = 255
    images = CameraArtefacts(replace(AugmentConfig(), blur_prob=1, jpeg_prob=0))([dot] * 60, rng)[..., 0]
    middles = (images[..., None] * pixel_centres((33, 33))).sum(axis=(1, 2)) / images.sum(axis=(1, 2))[:, None]
    assert np.abs(middles - 16).max() < 0.1
    assert (images != dot[..., 0]).any(axis=(1, 2)).mean() > 0.8


def test_recolouring_depends_only_on_its_generator():
    grey = torch.full((4, 3, 8, 8), 0.5)
    first, again, other = (recolour(grey, AugmentConfig(), torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
