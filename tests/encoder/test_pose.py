import pytest
import torch

from perception.encoder.pose import NetworkConfig, PoseEncoder
from perception.runtime.pose.maps import InputSpec


def make_encoder(part, points, rng):
    config = NetworkConfig(backbone="test_resnet", pretrained=False, points=points)
    return PoseEncoder(config, [part], InputSpec(48, 0.9, 12), rng)


def fitted_scale(points, reference):
    """The least-squares scale from `reference` to `points`, about their means."""
    points = points - points.mean(dim=0)
    reference = reference - reference.mean(dim=0)
    return (points * reference).sum() / reference.square().sum()


def test_decoding_averages_near_the_likeliest_point_and_ignores_a_far_mode(mesh, rng):
    encoder = make_encoder(mesh.part, 128, rng)
    by_distance = (encoder.points - encoder.points[0]).norm(dim=1).argsort()
    nearest = by_distance[1]
    farthest = by_distance[-1]
    probabilities = torch.full((128,), 1e-12)
    probabilities[0] = 0.45
    probabilities[nearest] = 0.15
    probabilities[farthest] = 0.4
    encoder.surface_head.bias.data = probabilities.log()

    point, certainty = encoder.surface(torch.zeros(1, encoder.config.width))
    assert certainty.item() == pytest.approx(0.6)
    assert torch.allclose(point[0], 0.75 * encoder.anchors[0] + 0.25 * encoder.anchors[nearest], atol=1e-6)


def test_decoding_perfect_predictions_does_not_shrink_the_part(mesh, rng):
    part = mesh.part
    encoder = make_encoder(part, 512, rng)
    true_points = torch.tensor((part.random_points(3000, rng) - part.centre) / part.diameter).float()
    soft_labels = encoder.soft_labels(true_points)
    encoder.surface_head = torch.nn.Identity()

    decoded, _ = encoder.surface(soft_labels.log())
    assert fitted_scale(decoded, true_points) == pytest.approx(1, abs=0.002)
    decoded_without_anchors = soft_labels @ encoder.points
    assert fitted_scale(decoded_without_anchors, true_points) < 0.993
