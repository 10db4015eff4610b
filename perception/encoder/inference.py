"""The encoder on raw frames: the forward pass that is exported, and with which training itself estimates poses.

A view is the image of a virtual pinhole camera that shares the real camera's centre: a crop around the part, or the
whole frame at a smaller size. The functions here take the inputs that `runtime.pose.maps.network_inputs` makes:

- `camera` (9,): fx, fy, cx, cy, k1, k2, p1, p2, k3, in OpenCV's convention.
- `views` (B, 3, 3): from a view's pixel (x, y, 1) to a direction in the camera's frame.
- `rows` (h,) and `columns` (w,): 0, 1, 2 and so on. Their lengths set the size of the views.
"""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.depth import depth_planes, relief
from perception.encoder.pose import PoseEncoder
from perception.runtime.pose.estimator import PoseEstimator

_MIN_RAY_Z = 1e-6  # Keeps rays that point behind the camera finite.
_MAX_NORMALIZED_COORDINATE = 50  # Far outside any frame. It keeps the distortion polynomial from overflowing.
_SAMPLES_PER_PIXEL = 4


def cut_views(frame: Tensor, camera: Tensor, views: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Resamples a frame (H, W, C) into undistorted views (B, C, h, w).

    Each pixel is the mean of 2 x 2 bilinear samples, which keeps reduced views from aliasing.
    """
    u, v = _project_view_pixels(camera, views, _pad_by_one(rows), _pad_by_one(columns))
    # grid_sample's coordinates run from -1 to 1 between the frame's outer edges.
    grid_x = (2 * u + 1) / frame.shape[1] - 1
    grid_y = (2 * v + 1) / frame.shape[0] - 1
    padded_grid = torch.stack([grid_x, grid_y], dim=-1).clamp(-2, 2)

    # All samples of all views are stacked as one tall grid, so that the frame is not copied for each.
    tall_grid = _subpixel_grids(padded_grid).reshape(1, -1, columns.shape[0], 2)
    samples = functional.grid_sample(frame.permute(2, 0, 1)[None].float(), tall_grid, align_corners=False)
    samples = samples.reshape(frame.shape[2], _SAMPLES_PER_PIXEL, views.shape[0], rows.shape[0], columns.shape[0])
    pixels = samples.sum(dim=1) / _SAMPLES_PER_PIXEL
    return pixels.transpose(0, 1)


def _pad_by_one(coordinates: Tensor) -> Tensor:
    return torch.cat([coordinates[:1] - 1, coordinates, coordinates[-1:] + 1])


def _project_view_pixels(camera: Tensor, views: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the frame's pixel coordinates u and v, (B, h, w) each, at which the views' pixels are seen."""
    fx, fy, cx, cy, k1, k2, p1, p2, k3 = camera.unbind()
    ray_x = _ray_component(views, 0, rows, columns)
    ray_y = _ray_component(views, 1, rows, columns)
    ray_z = _ray_component(views, 2, rows, columns).clamp(min=_MIN_RAY_Z)
    x = (ray_x / ray_z).clamp(-_MAX_NORMALIZED_COORDINATE, _MAX_NORMALIZED_COORDINATE)
    y = (ray_y / ray_z).clamp(-_MAX_NORMALIZED_COORDINATE, _MAX_NORMALIZED_COORDINATE)

    # OpenCV's radial and tangential distortion.
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    u = fx * (x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)) + cx
    v = fy * (y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)) + cy
    return u, v


def _ray_component(views: Tensor, axis: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns one coordinate (B, h, w), in the camera's frame, of the ray through each pixel of each view."""
    coefficients = views[:, axis, :, None, None]
    return coefficients[:, 0] * columns + coefficients[:, 1] * rows[:, None] + coefficients[:, 2]


def _subpixel_grids(padded_grid: Tensor) -> Tensor:
    """From the pixel centres' grid (B, h + 2, w + 2, 2), returns those (4B, h, w, 2) of the four samples in each pixel.

    Distortion is smooth, so they follow from the diagonal neighbours' centres, for a quarter of the arithmetic.
    """
    centres = padded_grid[:, 1:-1, 1:-1]
    down_right = (padded_grid[:, 2:, 2:] - padded_grid[:, :-2, :-2]) / 8
    up_right = (padded_grid[:, :-2, 2:] - padded_grid[:, 2:, :-2]) / 8
    return torch.cat([centres + down_right, centres - down_right, centres + up_right, centres - up_right])


def cut_relief(depth: Tensor, camera: Tensor, views: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Resamples a depth image (H, W), in metres, into the `relief` (B, 3, h, w) of each view."""
    log_depth, valid = cut_views(depth_planes(depth), camera, views, rows, columns).unbind(1)
    # A view measures depth along its own axis, not along the camera's.
    ray_z = _ray_component(views, 2, rows, columns).clamp(min=_MIN_RAY_Z)
    planes = torch.stack([log_depth - valid * ray_z.log(), valid], dim=1)
    focal_lengths = 1 / views[:, :, 0].square().sum(dim=1).sqrt()
    return relief(planes, focal_lengths)


class FrameEncoder(nn.Module):
    """Cuts views from a raw frame, and runs the encoder on them. This is the graph in encoder.onnx."""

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
        """Returns `PoseEncoder.maps`. The arguments' names are the input names of encoder.onnx."""
        modalities = []
        if frame is not None:
            modalities.append(cut_views(frame, camera, views, rows, columns) / 255)
        if depth is not None:
            modalities.append(cut_relief(depth, camera, views, rows, columns))
        images = torch.cat(modalities, dim=1) if len(modalities) > 1 else modalities[0]
        return self.encoder.maps(images)

    @torch.no_grad()
    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Runs on numpy arrays, as an onnxruntime session does."""
        device = self.encoder.points.device
        tensors = {name: torch.tensor(value, device=device) for name, value in inputs.items()}
        return [output.cpu().numpy() for output in self(**tensors)]


def torch_pose_estimator(encoder: PoseEncoder) -> PoseEstimator:
    """Returns the pose estimator that runs on the robot, with a frozen copy of `encoder` in place of the ONNX file."""
    parts_to_share = {
        id(part): part for part in encoder.parts
    }  # As deepcopy's memo, this keeps them from being copied.
    network = FrameEncoder(copy.deepcopy(encoder, parts_to_share)).eval()
    return PoseEstimator(network.run, encoder.part, encoder.input_spec, encoder.parts, encoder.estimator_settings)
