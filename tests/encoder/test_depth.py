import numpy as np
import pytest
import torch

from perception.data.samples import depth_sample
from perception.encoder.depth import depth_planes, relief
from perception.encoder.inference import cut_relief
from perception.formats.bop import Frame
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.views import crop_view
from perception.runtime.pose.maps import network_inputs
from perception.scene.framing import cut_frame


def relief_of_a_disc(distance):
    """The relief (3, 48, 48) of a disc 4 mm high on a wall, zoomed to one size. Column 5 has no readings."""
    on_disc = np.linalg.norm(pixel_centres((48, 48)) - 24, axis=-1) < 8
    depth = distance - 0.004 * torch.from_numpy(on_disc).float()
    depth[:, 5] = 0
    planes = depth_planes(depth[None]).permute(0, 3, 1, 2)
    return relief(planes, torch.tensor([500 * distance]))[0]


def test_relief_is_the_same_from_any_distance_and_blank_in_holes():
    near = relief_of_a_disc(1.0)
    assert torch.allclose(near, relief_of_a_disc(6.0), atol=0.003)

    on_the_disc = near[:, 24, 24]
    in_the_hole = near[:, 9, 5]
    beside_the_hole = near[:, 46, 6]
    assert on_the_disc[1] > 0.53
    assert in_the_hole.tolist() == [0.5, 0.5, 0]
    assert beside_the_hole.tolist() == pytest.approx([0.5, 0.5, 1], abs=1e-3)


def test_the_graph_sees_depth_as_training_does_in_an_off_axis_crop():
    camera = Camera(400, 300, 300.0, 300.0, 210.0, 140.0, (-0.1, 0, 0, 0, 0))
    ripples = np.sin(pixel_centres((300, 400)) / 9).sum(axis=-1)
    depth = (1 + 0.02 * ripples).astype(np.float32)
    frame = Frame(np.zeros((300, 400, 3), np.uint8), depth, camera, [])
    view = crop_view(np.array([0.35, 0.1, 1]), 0.3, 48, 0.9)

    inputs = network_inputs(frame.rgb, camera, [view], depth, "depth")
    in_graph = cut_relief(**{name: torch.from_numpy(value) for name, value in inputs.items()})

    crop = cut_frame(frame, view)
    sample = depth_sample(crop, crop.depth, np.eye(2, 3), 48)
    in_training = relief(torch.tensor(sample["depth"][None]), torch.tensor(sample["focal"][None]))
    assert (in_graph - in_training).abs().mean() < 0.1 * in_training[:, :2].std()
