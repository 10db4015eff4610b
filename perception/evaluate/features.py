"""Feature extractors: the networks in whose features the domain gap is measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from perception.console import say
from perception.encoder.features import frozen_encoder
from perception.encoder.loading import is_visuomotor
from perception.encoder.weights import cached_weights, create_timm_model
from perception.errors import UserError, require
from perception.formats.checkpoints import read_checkpoint
from perception.formats.files import require_file
from perception.formats.models import model_kind
from perception.geometry.camera import Camera
from perception.geometry.views import whole_view
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.runtime.visuomotor import OnnxVisuomotorEncoder

RESNET = "resnet18.a1_in1k"
"""The timm model that is used where Inception's weights are not available."""

_INCEPTION_INPUT_SIZE = 299  # Pixels.
_DINOV2 = "facebook/dinov2-small"
_DINOV2_INPUT_SIZE = 224  # Pixels.
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Extractor:
    """A network that maps images of one size to feature vectors."""

    name: str
    size: int
    """The width of its input, in pixels."""
    embed: Callable[[np.ndarray], np.ndarray]
    """Maps images (B, height, size, 3) uint8 RGB to features (B, D)."""
    height: int | None = None
    """Of its input, if that is not square."""

    def resize(self, image: np.ndarray) -> np.ndarray:
        """Resizing affects FID and its relatives, so it is always Pillow's anti-aliased bicubic filter."""
        return np.asarray(
            Image.fromarray(image).resize((self.size, self.height or self.size), Image.Resampling.BICUBIC)
        )


def load_extractor(features: str) -> Extractor:
    """`features` is `inception`, a .pth of its weights, `dinov2`, an encoder's .onnx or .ckpt, or a timm model."""
    if features == "inception":
        return _downloaded_inception()
    if features == "dinov2":
        return _dinov2()
    path = Path(features)
    if path.suffix in (".pth", ".pt"):
        return _inception_from_file(path)
    if path.suffix in (".onnx", ".ckpt"):
        return _encoder(path)
    return _timm_model(features)


def open_pose_estimator(path: Path) -> PoseEstimator:
    """Opens an encoder from its ONNX file, or from a training checkpoint."""
    if path.suffix != ".ckpt":
        return load_pose_estimator(path)
    from perception.encoder.inference import torch_pose_estimator
    from perception.encoder.pose import PoseEncoder

    checkpoint = read_checkpoint(path, "encoder")
    require(
        not is_visuomotor(checkpoint),
        f"{path} holds a visuomotor encoder, and this needs the 6D poses of a pose encoder. "
        "Give one that was trained with --observation pose.",
    )
    encoder = PoseEncoder.rebuild(checkpoint)
    return torch_pose_estimator(encoder)


def _torch_extractor(name: str, size: int, model: nn.Module, forward: Callable[[Tensor], Tensor]) -> Extractor:
    """`forward` runs `model` on images (B, 3, size, size) uint8, and returns features (B, D)."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.eval().to(device)

    @torch.no_grad()
    def embed(images: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(images).to(device).permute(0, 3, 1, 2)
        return forward(batch).cpu().numpy()

    return Extractor(name, size, embed)


def _normalise(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Scales images (B, 3, H, W) uint8 to between 0 and 1, and standardizes each channel."""
    scaled = images / 255
    channel_mean = scaled.new_tensor(mean)[:, None, None]
    channel_std = scaled.new_tensor(std)[:, None, None]
    return (scaled - channel_mean) / channel_std


def _timm_model(name: str) -> Extractor:
    model = create_timm_model(name, True, num_classes=0)
    preprocessing = cast(dict, model.pretrained_cfg)

    def forward(images: Tensor) -> Tensor:
        return model(_normalise(images, preprocessing["mean"], preprocessing["std"]))

    return _torch_extractor(name, preprocessing["input_size"][-1], model, forward)


def _downloaded_inception() -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    try:
        model = FeatureExtractorInceptionV3("inception", ["2048"], None, verbose=True)
    except Exception:
        say("Inception's weights could not be downloaded, so this uses ResNet-18 features and is not FID.")
        return _timm_model(RESNET)
    return _inception_extractor(model)


def _inception_from_file(weights: Path) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    require_file(weights)
    try:
        # This load refuses a file that holds code, which torch-fidelity's own load would run.
        torch.load(weights, weights_only=True)
        model = FeatureExtractorInceptionV3("inception", ["2048"], str(weights), verbose=True)
    except Exception as error:
        raise UserError(f"{weights} is not torch-fidelity's Inception weights. Give that .pth file.") from error
    return _inception_extractor(model)


def _inception_extractor(model: nn.Module) -> Extractor:
    def forward(images: Tensor) -> Tensor:
        (pooled_features,) = model(images)
        return pooled_features

    return _torch_extractor("inception", _INCEPTION_INPUT_SIZE, model, forward)


def _dinov2() -> Extractor:
    try:
        from transformers import AutoModel

        model = AutoModel.from_pretrained(_DINOV2, local_files_only=bool(cached_weights(_DINOV2)))
    except ImportError as error:
        raise UserError("--features dinov2 needs an extra. Install it with `pip install transformers`.") from error
    except Exception as error:  # The hub client's errors vary with its version and the transport.
        raise UserError(f"{_DINOV2} could not be downloaded. Connect to huggingface.co once.") from error

    def forward(images: Tensor) -> Tensor:
        return model(_normalise(images, _IMAGENET_MEAN, _IMAGENET_STD)).pooler_output

    return _torch_extractor("dinov2", _DINOV2_INPUT_SIZE, model, forward)


def _encoder(path: Path) -> Extractor:
    if path.suffix == ".onnx":
        return _exported_visuomotor_encoder(path) if model_kind(path) == "visuomotor_encoder" else _pose_encoder(path)
    checkpoint = read_checkpoint(path, "encoder")
    if not is_visuomotor(checkpoint):
        return _pose_encoder(path)
    encoder = frozen_encoder(checkpoint).to("cuda" if torch.cuda.is_available() else "cpu")
    _require_rgb(path, encoder.inputs)
    width, height = encoder.image_size
    return Extractor(str(path), width, lambda images: encoder(images).cpu().numpy(), height)


def _exported_visuomotor_encoder(path: Path) -> Extractor:
    encoder = OnnxVisuomotorEncoder(path)
    _require_rgb(path, encoder.spec.inputs)
    return Extractor(str(path), encoder.spec.width, lambda images: encoder.encode(images).features, encoder.spec.height)


def _require_rgb(path: Path, inputs: str) -> None:
    require(inputs == "rgb", f"{path} needs depth, and the gap is measured on colour. Give other --features.")


def _pose_encoder(path: Path) -> Extractor:
    estimator = open_pose_estimator(path)
    size = estimator.input_spec.size
    # The images go in unwarped, so any intrinsics will do.
    camera = Camera.centred(size, size, size)
    view = whole_view(camera, 1)

    def embed(images: np.ndarray) -> np.ndarray:
        return np.stack([estimator.run_network(image, camera, [view])[0].features for image in images])

    return Extractor(str(path), size, embed)
