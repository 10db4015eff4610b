"""The encoder network's inputs and outputs, which are the same whether it runs in onnxruntime or in torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import cv2
import numpy as np

from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.views import View, pinhole_around, source_pixels

STRIDE = 4
"""The number of image pixels along the side of one feature-map pixel."""


@dataclass(frozen=True)
class InputSpec:
    """Describes the crops that an encoder was trained on. The field names are stored in models and checkpoints."""

    size: int
    """A crop's side, in pixels."""
    span: float
    """The part's diameter over that side, in a typical crop."""
    smallest: float
    """The smallest apparent diameter of the part in training, in pixels."""
    inputs: str = "rgb"
    """The modality: rgb, depth or rgbd."""
    crowded: bool = False
    """Whether a crop could show several parts."""


@dataclass(frozen=True)
class Maps:
    """The network's outputs for one view, as feature maps of (h, w) pixels. The fields name the ONNX outputs."""

    mask: np.ndarray
    """(h, w) the probability that the part is visible here."""
    centre: np.ndarray
    """(h, w, 2) each pixel's vote for the position of the part's centre, in the view's image pixels."""
    size: np.ndarray
    """(h, w) each pixel's vote for the part's apparent diameter, in the view's image pixels."""
    surface: np.ndarray
    """(h, w, 3) object coordinates: the model point seen in each pixel, in metres in the mesh's frame.

    It is at the pixel's centre or, if there are `instance_masks`, at the centroid of the visible one in the pixel.
    """
    certainty: np.ndarray
    """(h, w) the probability that `surface` is close to the truth."""
    features: np.ndarray
    """(C,) a feature vector that summarizes the part's appearance."""
    part: np.ndarray | None = None
    """(h, w) the index of the part that is seen, among the encoder's. None if the encoder has only one."""
    instance_masks: np.ndarray | None = None
    """(2, H, W) at the view's own resolution: the probabilities of the visible and the amodal mask of the instance in
    the middle of a crop. None if the encoder does not predict them."""


def output_names(parts: int, has_instance_masks: bool = False) -> list[str]:
    """Lists the network's outputs in order, for an encoder of that many parts."""
    names = [field.name for field in fields(Maps)]
    if parts <= 1:
        names.remove("part")
    if not has_instance_masks:
        names.remove("instance_masks")
    return names


Network = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]
"""Takes the result of `network_inputs`, and returns one batched array for each of `output_names`."""


def network_inputs(
    frame: np.ndarray, camera: Camera, views: Sequence[View], depth: np.ndarray | None = None, inputs: str = "rgb"
) -> dict[str, np.ndarray]:
    """Returns the graph's inputs by name. The graph itself cuts the views, which have one size, out of the frame.

    `frame` is (H, W, 3) uint8 RGB, `depth` is (H, W) metres, and `inputs` is the encoder's modality.
    """
    if len(camera.distortion) > len(NO_DISTORTION):  # The graph has OpenCV's plain model only.
        pinhole = pinhole_around(views, camera)
        maps = source_pixels(camera, np.eye(3), pinhole)
        frame = frame if inputs == "depth" else cv2.remap(frame, *maps, cv2.INTER_LINEAR)
        depth = None if depth is None else cv2.remap(depth, *maps, cv2.INTER_NEAREST)
        camera = pinhole
    arrays = {}
    if inputs != "depth":
        arrays["frame"] = np.ascontiguousarray(frame)
    arrays["camera"] = np.array([camera.fx, camera.fy, camera.cx, camera.cy, *camera.distortion], np.float32)
    arrays["views"] = np.array([view.ray_from_pixel for view in views], np.float32)
    arrays["rows"] = np.arange(views[0].intrinsics.height, dtype=np.float32)
    arrays["columns"] = np.arange(views[0].intrinsics.width, dtype=np.float32)
    if inputs != "rgb" and depth is not None:
        arrays["depth"] = np.ascontiguousarray(depth, np.float32)
    return arrays


def to_feature_map(pixels: np.ndarray) -> np.ndarray:
    """Averages an (H, W, ...) float32 image down to the feature map's (h, w, ...)."""
    return cv2.resize(pixels, None, fx=1 / STRIDE, fy=1 / STRIDE, interpolation=cv2.INTER_AREA)


def mask_centroids(mask: np.ndarray) -> np.ndarray:
    """Returns x and y (h, w, 2), in image pixels, of a mask's (H, W) centroid within each feature-map pixel.

    A thin part seldom covers a pixel's centre. Where the mask is empty, the result is that centre.
    """
    weights = mask.astype(np.float32) + 1e-4
    height, width = mask.shape
    sums_x = to_feature_map(weights * np.arange(width, dtype=np.float32))
    sums_y = to_feature_map(weights * np.arange(height, dtype=np.float32)[:, None])
    return np.dstack([sums_x, sums_y]) / to_feature_map(weights)[..., None]


def map_intrinsics(feature_map: np.ndarray, view: View) -> Camera:
    """The intrinsics of a map (h, w) that covers a view at any stride."""
    return view.intrinsics.scaled(feature_map.shape[1] / view.intrinsics.width)


def warp_map(feature_map: np.ndarray, source: View, target: View, border: int = cv2.BORDER_CONSTANT) -> np.ndarray:
    """Resamples a feature map (h, w) of the view `source` at the image pixels (H, W) of the view `target`."""
    source_from_target = source.camera_from_view.T @ target.camera_from_view
    map_x, map_y = source_pixels(map_intrinsics(feature_map, source), source_from_target, target.intrinsics)
    return cv2.remap(feature_map.astype(np.float32), map_x, map_y, cv2.INTER_LINEAR, None, border)
