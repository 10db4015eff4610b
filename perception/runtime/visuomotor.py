"""Runs a visuomotor encoder.onnx."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.models import open_model
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.formats.workcell_labels import WorkcellCamera
from perception.geometry.camera import valid_depth

MIN_PRESENCE = 0.5
"""Below this, a keypoint is reported as not seen."""


class EncodedImages(NamedTuple):
    features: np.ndarray
    """(N, D) float32."""
    state: np.ndarray
    """(N, S) in the labels' units, as `state_names` names them."""
    keypoints: np.ndarray
    """(N, K, 2) x and y in pixels of the images that were given, as `keypoint_names` names them."""
    presence: np.ndarray
    """(N, K) the probability that each keypoint is in the image, and near that position."""
    learned_keypoints: np.ndarray
    """(N, A, 2) likewise, those that had no labels. An encoder of a workcell has none."""


class OnnxVisuomotorEncoder:
    """An exported visuomotor encoder. It needs only numpy, OpenCV and onnxruntime."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._session, self.metadata = open_model(self.path, "visuomotor_encoder", accelerated=True)
        self.spec = VisuomotorSpec.from_stored(self.metadata["spec"])
        self.state_names = self.metadata["state_names"]
        self.keypoint_names = self.metadata["keypoint_names"]
        self.feature_dim = self.metadata["feature_dim"]

    @property
    def camera(self) -> WorkcellCamera | None:
        """The camera whose calibration is inside the file. None if it was trained on a plain folder."""
        workcell = self.spec.workcell
        return workcell.cameras[self.metadata["camera_index"]] if workcell else None

    def encode(self, images: np.ndarray | None, depth: np.ndarray | None = None) -> EncodedImages:
        """Encodes a batch of whole frames, of any size.

        Args:
            images: (N, H, W, 3) uint8 RGB. Not needed if the encoder sees only depth.
            depth: (N, H, W) metres along z, if it sees depth.
        """
        inputs = self.graph_inputs(images, depth)
        features, state = self._session.run(["features", "state"], inputs)

        height, width = next(iter(inputs.values())).shape[1:3]
        num_keypoints = self.metadata["num_keypoints"]
        geometry = features[:, : 3 * num_keypoints].reshape(len(features), num_keypoints, 3)
        pixels = ((geometry[..., :2] + 1) * (width, height) - 1) / 2
        labelled = len(self.keypoint_names)
        return EncodedImages(features, state, pixels[:, :labelled], geometry[:, :labelled, 2], pixels[:, labelled:])

    def graph_inputs(self, images: np.ndarray | None, depth: np.ndarray | None) -> dict[str, np.ndarray]:
        """Checks the arguments of `encode`, and returns those that the graph takes, by name."""
        inputs = {}
        if self.spec.inputs != "depth":
            batch = np.asarray(images)
            require(
                batch.dtype == np.uint8 and batch.ndim == 4 and batch.shape[3] == 3 and batch.size > 0,
                f"The images are {batch.dtype} {batch.shape}. Give (N, H, W, 3) uint8 RGB; for one, image[None].",
            )
            inputs["images"] = np.ascontiguousarray(batch)
        if self.spec.inputs != "rgb":
            if depth is None:
                raise UserError(f"{self.path} was trained on {self.spec.inputs}. Give depth, as (N, H, W) metres.")
            is_aligned = "images" not in inputs or depth.shape == inputs["images"].shape[:3]
            require(
                depth.dtype.kind == "f" and depth.ndim == 3 and is_aligned,
                f"The depth is {depth.dtype} {depth.shape}. Give (N, H, W) floats in metres, aligned to the images.",
            )
            inputs["depth"] = valid_depth(depth)
        return inputs
