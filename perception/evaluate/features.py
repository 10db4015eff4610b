"""Networks that turn images into the vectors which the gap is measured on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from perception.console import say
from perception.encoder.weights import create_timm_model
from perception.errors import UserError
from perception.formats.checkpoints import read_checkpoint
from perception.formats.files import require_file
from perception.geometry.camera import Camera
from perception.geometry.views import whole_view
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator

RESNET = "resnet18.a1_in1k"
_DINOV2 = "facebook/dinov2-small"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Extractor:
    name: str
    size: int
    embed: Callable[[np.ndarray], np.ndarray]
    """(B, size, size, 3) uint8 to (B, D)."""

    def shrink(self, image: np.ndarray) -> np.ndarray:
        """Resizing is part of the metric: always Pillow's anti-aliased bicubic filter, to a square."""
        return np.asarray(Image.fromarray(image).resize((self.size, self.size), Image.Resampling.BICUBIC))


def _torch_extractor(name: str, size: int, model: Any, run: Callable[[Tensor], Tensor]) -> Extractor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.eval().to(device)

    @torch.no_grad()
    def embed(images: np.ndarray) -> np.ndarray:
        return run(torch.from_numpy(images).to(device).permute(0, 3, 1, 2)).cpu().numpy()

    return Extractor(name, size, embed)


def _normalise(images: Tensor, mean: Sequence[float], deviation: Sequence[float]) -> Tensor:
    scaled = images / 255
    return (scaled - scaled.new_tensor(mean)[:, None, None]) / scaled.new_tensor(deviation)[:, None, None]


def _timm(name: str) -> Extractor:
    model: Any = create_timm_model(name, True, num_classes=0)
    card = model.pretrained_cfg
    return _torch_extractor(
        name, card["input_size"][-1], model, lambda x: model(_normalise(x, card["mean"], card["std"]))
    )


def _inception(weights: Path | None) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    if weights is not None:
        require_file(weights)
    try:
        if weights is not None:
            torch.load(weights, weights_only=True)  # torch-fidelity would run any code in the file.
        model = FeatureExtractorInceptionV3("inception", ["2048"], weights and str(weights), verbose=True)
    except Exception as error:
        if weights is not None:
            raise UserError(f"{weights} is not torch-fidelity's Inception weights. Give that .pth file.") from error
        say("Inception's weights could not be downloaded, so this uses ResNet-18 features and is not FID.")
        return _timm(RESNET)
    return _torch_extractor("inception", 299, model, lambda images: model(images)[0])


def _dinov2() -> Extractor:
    try:
        from transformers import AutoModel

        model = AutoModel.from_pretrained(_DINOV2)
    except ImportError as error:
        raise UserError("--features dinov2 needs an extra. Install it with `pip install transformers`.") from error
    except OSError as error:
        raise UserError(f"{_DINOV2} could not be downloaded. Connect to huggingface.co once.") from error
    return _torch_extractor("dinov2", 224, model, lambda images: model(_normalise(images, *_IMAGENET)).pooler_output)


def open_pose_estimator(path: Path) -> PoseEstimator:
    """From encoder.onnx, or from a checkpoint."""
    if path.suffix != ".ckpt":
        return load_pose_estimator(path)
    from perception.encoder.inference import torch_pose_estimator
    from perception.encoder.pose import PoseEncoder

    return torch_pose_estimator(PoseEncoder.rebuild(read_checkpoint(path, "encoder")))


def _encoder(path: Path) -> Extractor:
    estimator = open_pose_estimator(path)
    camera = Camera.centred(estimator.input_spec.size, estimator.input_spec.size, estimator.input_spec.size)

    def embed(images: np.ndarray) -> np.ndarray:
        return np.stack([estimator.run_network(image, camera, [whole_view(camera, 1)])[0].features for image in images])

    return Extractor(str(path), estimator.input_spec.size, embed)


def load_extractor(features: str) -> Extractor:
    """`inception`, a .pth of its weights, `dinov2`, a timm model's name, or an encoder's .onnx or .ckpt."""
    suffix = Path(features).suffix
    if features == "inception" or suffix in (".pth", ".pt"):
        return _inception(None if features == "inception" else Path(features))
    if suffix in (".onnx", ".ckpt"):
        return _encoder(Path(features))
    return _dinov2() if features == "dinov2" else _timm(features)
