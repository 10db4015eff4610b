"""The encoder on raw frames: the forward pass that is exported, and that training itself locates with."""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.depth import depth_planes, relief
from perception.encoder.pose import PoseEncoder
from perception.runtime.pose.estimator import PoseEstimator


def cut_views(frame: Tensor, camera: Tensor, views: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Images (B, C, h, w) of a frame (H, W, C), from the inputs that `runtime.maps.network_inputs` makes.

    Each pixel is the mean of 2 x 2 bilinear samples, which keeps reduced views from aliasing.
    """
    fx, fy, cx, cy, k1, k2, p1, p2, k3 = camera.unbind()
    down, across = (torch.cat([it[:1] - 1, it, it[-1:] + 1]) for it in (rows, columns))
    down = down[:, None]
    x, y, z = (row[:, 0] * across + row[:, 1] * down + row[:, 2] for row in views[..., None, None].unbind(1))
    z = z.clamp(min=1e-6)
    x, y = (x / z).clamp(-50, 50), (y / z).clamp(-50, 50)
    square = x * x + y * y
    radial = 1 + square * (k1 + square * (k2 + square * k3))
    u = fx * (x * radial + 2 * p1 * x * y + p2 * (square + 2 * x * x)) + cx
    v = fy * (y * radial + 2 * p2 * x * y + p1 * (square + 2 * y * y)) + cy
    grid = torch.stack([(2 * u + 1) / frame.shape[1] - 1, (2 * v + 1) / frame.shape[0] - 1], dim=-1).clamp(-2, 2)
    # A lens is smooth, so the samples' places follow from the neighbouring pixels', for a quarter of the arithmetic.
    middle = grid[:, 1:-1, 1:-1]
    falling, rising = (grid[:, 2:, 2:] - grid[:, :-2, :-2]) / 8, (grid[:, :-2, 2:] - grid[:, 2:, :-2]) / 8
    # The views are stacked as one tall grid, so that the frame is not copied for each.
    tall = torch.cat([middle + falling, middle - falling, middle + rising, middle - rising])
    tall = tall.reshape(1, -1, columns.shape[0], 2)
    samples = functional.grid_sample(frame.permute(2, 0, 1)[None].float(), tall, align_corners=False)
    pixels = samples.reshape(frame.shape[2], 4, views.shape[0], rows.shape[0], columns.shape[0]).sum(dim=1) / 4
    return pixels.transpose(0, 1)


def cut_relief(depth: Tensor, camera: Tensor, views: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The `relief` (B, 3, h, w) of views of a depth image (H, W)."""
    logs, valid = cut_views(depth_planes(depth), camera, views, rows, columns).unbind(1)
    # A view measures depth along its own axis.
    along = (
        views[:, 2, 0, None, None] * columns + views[:, 2, 1, None, None] * rows[:, None] + views[:, 2, 2, None, None]
    )
    planes = torch.stack([logs - valid * along.clamp(min=1e-6).log(), valid], dim=1)
    return relief(planes, 1 / views[:, :, 0].square().sum(dim=1).sqrt())


class FrameEncoder(nn.Module):
    def __init__(self, encoder: PoseEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(
        self,
        *,
        frame: Tensor | None = None,
        camera: Tensor,
        views: Tensor,
        rows: Tensor,
        columns: Tensor,
        depth: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        images = [] if frame is None else [cut_views(frame, camera, views, rows, columns) / 255]
        images += [] if depth is None else [cut_relief(depth, camera, views, rows, columns)]
        return self.encoder.maps(torch.cat(images, dim=1) if len(images) > 1 else images[0])

    @torch.no_grad()
    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        tensors = {name: torch.tensor(value, device=self.encoder.points.device) for name, value in inputs.items()}
        return [output.cpu().numpy() for output in self(**tensors)]


def torch_pose_estimator(encoder: PoseEncoder) -> PoseEstimator:
    """The robot's chain, on a frozen copy of `encoder`."""
    shared = {id(part): part for part in encoder.parts}
    return PoseEstimator(
        FrameEncoder(copy.deepcopy(encoder, shared)).eval().run, encoder.part, encoder.input_spec, encoder.parts
    )
