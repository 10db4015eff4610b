"""The visuomotor encoder: a whole frame to a feature vector, and to estimates of the labelled state.

Each keypoint has a heatmap and an offset field on the stride-4 feature map. A spatial softmax gives its position, and
pools a descriptor there. The features are the keypoints, the labels regressed from them, and the descriptors.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.backbone import FeaturePyramid
from perception.encoder.checkpoint import VisuomotorBlueprint, encoder_weights
from perception.encoder.depth import depth_planes, relief
from perception.encoder.lifting import lift_keypoints
from perception.encoder.pose import Activations, NetworkConfig, pixel_centres_of
from perception.errors import UserError
from perception.formats.configs import to_stored
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.runtime.pose.maps import STRIDE

THUMBNAIL_STRIDE = 8
"""The factor by which the image is reduced that a self-supervised encoder must reconstruct."""
_DESCRIPTOR_CHANNELS = 16
_HIDDEN_CHANNELS = 128
_WINDOW_RADIUS = 2.5 * STRIDE  # Pixels around a heatmap's peak, within which the votes are averaged.
_OUTSIDE_WINDOW = -1e4  # A logit.
_ABSENT_LOGIT = 3.0  # Competes with a heatmap's pixels, and wins where the keypoint is not in the image.
_INITIAL_MASK_LOGIT = -3.0
_INITIAL_WEIGHT_SCALE = 0.1


class Encoding(NamedTuple):
    features: Tensor
    """(N, D)"""
    state: Tensor
    """(N, S) in the labels' units, as `state_names` names them."""
    keypoints: Tensor
    """(N, K, 2) x and y of the labelled keypoints, in pixels of the spec's image size."""
    presence: Tensor
    """(N, K) the probability that each is in the image, and near that position."""
    points: Tensor
    """(N, K, 3) metres in the camera's mount frame, by its nominal calibration. Zeros without a workcell."""


class Prediction(NamedTuple):
    """What the heads give for B images. Of the A keypoints, the first K have labels. P is h * w."""

    mask_logits: Tensor
    """(B, K, h, w) of the object that carries each labelled keypoint."""
    log_heatmaps: Tensor
    """(B, A, P + 1) log probabilities. The last is that of the keypoint being absent."""
    votes: Tensor
    """(B, A, P, 2) where each feature-map pixel puts each keypoint, in image pixels."""
    keypoints: Tensor
    """(B, A, 2) image pixels."""
    presence: Tensor
    """(B, A)"""
    labels: Tensor
    """(B, L) standardized."""
    features: Tensor
    """(B, D)"""


class VisuomotorEncoder(nn.Module):
    """One network serves all of a workcell's cameras."""

    label_mean: Tensor
    label_scale: Tensor
    """(L,) this and `label_mean` standardize the labels."""

    def __init__(self, config: NetworkConfig, spec: VisuomotorSpec) -> None:
        super().__init__()
        self.config = config
        self.spec = spec
        self.num_labelled_keypoints = len(spec.keypoint_names)
        # A workcell's state is all about its labelled keypoints. Other labels may be about anything in the image.
        num_learned_keypoints = 0 if spec.workcell else config.keypoints
        self.num_keypoints = self.num_labelled_keypoints + num_learned_keypoints
        num_labels = len(spec.label_names)
        summary_dim = self.num_keypoints * (3 + _DESCRIPTOR_CHANNELS)
        self.feature_dim = summary_dim + num_labels
        # Methods align what the heads read, which can be trained even if the backbone is frozen.
        self.deep_channels = config.width

        self.pyramid = FeaturePyramid(config, 6 if spec.inputs == "rgbd" else 3, spec.height, spec.width)
        self.dense_head = nn.Linear(config.width, self.num_labelled_keypoints + 3 * self.num_keypoints)
        with torch.no_grad():
            self.dense_head.weight[: self.num_labelled_keypoints] *= _INITIAL_WEIGHT_SCALE
            self.dense_head.weight[-2 * self.num_keypoints :] *= _INITIAL_WEIGHT_SCALE
            self.dense_head.bias.zero_()
            self.dense_head.bias[: self.num_labelled_keypoints] = _INITIAL_MASK_LOGIT
        self.descriptor_head = nn.Linear(config.width, _DESCRIPTOR_CHANNELS)
        self.label_head = _perceptron(summary_dim, num_labels) if num_labels else None
        self.reconstruction_head = None
        if spec.is_self_supervised:
            thumbnail_pixels = (spec.height // THUMBNAIL_STRIDE) * (spec.width // THUMBNAIL_STRIDE)
            self.reconstruction_head = _perceptron(self.feature_dim, 3 * thumbnail_pixels)
        self.register_buffer("label_mean", torch.zeros(num_labels))
        self.register_buffer("label_scale", torch.ones(num_labels))

    @property
    def state_names(self) -> list[str]:
        return self.spec.state_names

    def forward(self, inputs: Tensor) -> Activations:
        """`inputs` is (B, C, H, W) from `network_input`, at the spec's size."""
        feature_map = self.pyramid(inputs)
        return Activations(feature_map, feature_map.permute(0, 2, 3, 1))

    def network_input(self, images: Tensor, planes: Tensor | None) -> Tensor:
        """Joins colour (B, 3, H, W) from 0 to 1 and `depth_planes` (B, 2, H, W), as far as the encoder sees them."""
        if self.spec.inputs == "rgb":
            return images
        if planes is None:
            raise UserError(
                f"The encoder was trained on {self.spec.inputs}, so it needs a depth image with each frame."
            )
        channels = relief(planes, planes.new_full((1,), self.spec.focal))
        return torch.cat([images, channels], dim=1) if self.spec.inputs == "rgbd" else channels

    def predict(self, feature_map: Tensor, true_keypoints: Tensor | None = None) -> Prediction:
        """Runs the heads on a feature map (B, h, w, width).

        Args:
            true_keypoints: (B, K, 2) pixels, or NaN. In training they take the place of the heatmaps' peaks, so that
                the labels are learned from the right place even before the heatmaps find it.
        """
        num_labelled = self.num_labelled_keypoints
        dense = self.dense_head(feature_map).permute(0, 3, 1, 2)
        mask_logits = dense[:, :num_labelled]
        logits = dense[:, num_labelled : num_labelled + self.num_keypoints].flatten(2)
        offsets = dense[:, num_labelled + self.num_keypoints :].flatten(2).unflatten(1, (self.num_keypoints, 2))
        centres = pixel_centres_of(feature_map).flatten(0, 1)
        votes = centres + STRIDE * offsets.transpose(2, 3)

        log_heatmaps = functional.pad(logits, (0, 1), value=_ABSENT_LOGIT).log_softmax(dim=2)
        window = self._windows(logits, centres, true_keypoints)
        attention = torch.where(window, logits, _OUTSIDE_WINDOW).softmax(dim=2)
        keypoints = (attention[..., None] * votes).sum(dim=2)
        presence = (log_heatmaps[..., :-1].exp() * window).sum(dim=2)
        descriptors = self.descriptor_head(attention @ feature_map.flatten(1, 2))

        image_size = keypoints.new_tensor([self.spec.width, self.spec.height])
        normalized_keypoints = (2 * keypoints + 1) / image_size - 1
        geometry = torch.cat([normalized_keypoints, presence[..., None]], dim=2).flatten(1)
        if self.spec.workcell:  # The keypoints have labels of their own, which a regression must not bend.
            geometry = geometry.detach()
        summary = torch.cat([geometry, descriptors.flatten(1)], dim=1)
        labels = summary[:, :0] if self.label_head is None else self.label_head(summary)
        features = summary if self.label_head is None else torch.cat([summary, labels], dim=1)
        return Prediction(mask_logits, log_heatmaps, votes, keypoints, presence, labels, features)

    def _windows(self, logits: Tensor, centres: Tensor, true_keypoints: Tensor | None) -> Tensor:
        """Returns (B, A, P) bool: the pixels near the peak for a labelled keypoint, and all for a learned one.

        Without the window, a second object that looks alike would pull the keypoint to a place between the two.
        """
        num_labelled = self.num_labelled_keypoints
        peaks = centres[logits.argmax(dim=2)]
        if true_keypoints is not None:
            known = functional.pad(true_keypoints, (0, 0, 0, self.num_keypoints - num_labelled), value=torch.nan)
            peaks = torch.where(known.isnan(), peaks, known)
        is_near = (centres - peaks[:, :, None]).square().sum(dim=3) < _WINDOW_RADIUS**2
        is_learned = torch.arange(self.num_keypoints, device=logits.device) >= num_labelled
        return is_near | is_learned[:, None]

    def encode(self, images: Tensor, depth: Tensor | None = None, camera_index: int = 0) -> Encoding:
        """Encodes frames of any size.

        Args:
            images: (N, H, W, 3) uint8 RGB.
            depth: (N, H, W) metres, and 0 where there is no reading. Only for an encoder that sees depth.
            camera_index: Which of the workcell's cameras took them. For one on a link, positions are in its frame.
        """
        colour = self._resized(images.permute(0, 3, 1, 2).float()) / 255
        planes = None
        if depth is not None and self.spec.inputs != "rgb":
            planes = self._resized(depth_planes(depth).permute(0, 3, 1, 2))
        prediction = self.predict(self(self.network_input(colour, planes)).decoder.float())
        return self.decode(prediction, camera_index)

    def decode(self, prediction: Prediction, camera_index: int = 0) -> Encoding:
        """Puts a prediction in the labels' units."""
        keypoints = prediction.keypoints[:, : self.num_labelled_keypoints]
        presence = prediction.presence[:, : self.num_labelled_keypoints]
        labels = prediction.labels * self.label_scale + self.label_mean
        workcell = self.spec.workcell
        if workcell is None:
            return Encoding(prediction.features, labels, keypoints, presence, functional.pad(0 * keypoints, (0, 1)))

        values = {name: labels[:, index] for index, name in enumerate(self.spec.label_names)}
        heights = torch.stack([values[f"{name}_z"] for name in workcell.keypoint_names], dim=1)
        depths = torch.stack([values[f"{name}_depth"] for name in workcell.keypoint_names], dim=1)
        points = lift_keypoints(keypoints, heights, depths, workcell, camera_index)
        for index, name in enumerate(workcell.keypoint_names):
            for axis_index, axis in enumerate("xyz"):
                values[f"{name}_{axis}"] = points[:, index, axis_index]
        state = torch.stack([values[name] for name in workcell.state_names], dim=1)
        return Encoding(prediction.features, state, keypoints, presence, points)

    def _resized(self, images: Tensor) -> Tensor:
        size = (self.spec.height, self.spec.width)
        if not torch.compiler.is_exporting() and tuple(images.shape[2:]) == size:
            return images
        return functional.interpolate(images, size, mode="bilinear", antialias=True)

    def blueprint(self) -> VisuomotorBlueprint:
        """Returns what a checkpoint stores under "encoder", for `rebuild`."""
        return {"network": to_stored(self.config), "visuomotor": self.spec.to_stored()}

    @classmethod
    def rebuild(cls, checkpoint: Mapping[str, Any]) -> Self:
        """Returns a checkpoint's encoder, in eval mode."""
        blueprint: VisuomotorBlueprint = checkpoint["encoder"]
        config = replace(NetworkConfig(**blueprint["network"]), pretrained=False)
        encoder = cls(config, VisuomotorSpec.from_stored(blueprint["visuomotor"]))
        encoder.load_state_dict(encoder_weights(checkpoint))
        return encoder.eval()


def _perceptron(in_features: int, out_features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_features, _HIDDEN_CHANNELS), nn.SiLU(), nn.Linear(_HIDDEN_CHANNELS, out_features))
