"""The objective of the search: how far the training images that some settings give are from the photos."""

from dataclasses import replace

import numpy as np
import torch

from perception.calibrate.space import Settings
from perception.data.augment import AugmentConfig, CameraArtefacts, recolour, to_float
from perception.encoder.pose import IMAGENET_MEAN, IMAGENET_STD
from perception.encoder.weights import create_timm_model
from perception.evaluate.features import RESNET
from perception.formats.configs import build
from perception.metrics.distances import mmd
from perception.render.backends import Backend, Warp
from perception.render.config import RenderConfig
from perception.scene.assets import Assets
from perception.scene.config import SceneConfig
from perception.scene.textures import make_textures

_IMAGE_STREAM = 7  # The random stream of the textures and the camera artefacts.
_MAX_TEXTURES = 48  # Each trial generates its own.
_FEATURE_LAYERS = (0, 1, 2)
_MIN_FEATURE_DEVIATION = 1e-4


class AppearanceDistance:
    """Renders images with given settings, and compares them with photos in the features of a pretrained ResNet.

    Args:
        config: The render settings that are not searched.
        assets: The parts to draw.
        part_crops: Whether the photos are crops around the part. Otherwise they are random patches, which are mostly
            background, as the wide detection views are. The renders are framed to match.
        backend: What draws them. It is started anew for each call of `render`.
    """

    def __init__(self, config: RenderConfig, assets: Assets, part_crops: bool, backend: Backend | None = None) -> None:
        self._backend = backend or Warp()
        self._config = config
        self._assets = assets
        self._crop_prob = 1.0 if part_crops else 0.0
        self._network = create_timm_model(RESNET, True, features_only=True, out_indices=_FEATURE_LAYERS).eval()

    def render(self, settings: Settings, count: int, seed: int) -> np.ndarray:
        """(count, S, S, 3) uint8: rendered and augmented images, as training would see them with these settings."""
        scene = build(SceneConfig, settings["scene"], "calibration")
        scene = replace(scene, view=replace(scene.view, crop_prob=self._crop_prob))
        augment = build(AugmentConfig, settings["augment"], "calibration")
        rng = np.random.default_rng([seed, _IMAGE_STREAM])

        materials = replace(scene.materials, texture_count=min(_MAX_TEXTURES, scene.materials.texture_count))
        assets = replace(self._assets, textures=make_textures(materials, rng), camera=None)
        config = replace(self._config, scene=scene, seed=seed, appearances=1)
        with self._backend.open(config, assets, worker_index=0) as frames:
            renders = [frame.rgb for frame in frames(range(count))]

        with_artefacts = torch.from_numpy(CameraArtefacts(augment)(renders, rng))
        recoloured = recolour(to_float(with_artefacts), augment, torch.Generator().manual_seed(seed))
        return (recoloured.permute(0, 2, 3, 1) * 255).round().byte().numpy()

    @torch.no_grad()
    def features(self, images: np.ndarray) -> torch.Tensor:
        """(N, S, S, 3) uint8 to (N, D) channel statistics of early layers: colour, contrast, sharpness and grain."""
        normalized = (to_float(torch.from_numpy(images)) - IMAGENET_MEAN) / IMAGENET_STD
        feature_maps = self._network(normalized)
        return torch.cat([feature_map.mean(dim=(2, 3)).sqrt() for feature_map in feature_maps], dim=1)

    def distance(self, images: np.ndarray, photo_features: torch.Tensor) -> float:
        """The squared MMD, with each feature divided by its standard deviation over both sets."""
        image_features = self.features(images)
        deviation = torch.cat([image_features, photo_features]).std(dim=0).clamp(min=_MIN_FEATURE_DEVIATION)
        return float(mmd(image_features / deviation, photo_features / deviation))
