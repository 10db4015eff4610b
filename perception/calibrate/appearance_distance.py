"""How far the images that some settings give are from the photos."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from perception.data.augment import AugmentConfig, CameraArtefacts, recolour, to_float
from perception.encoder.pose import DEVIATION, MEAN
from perception.encoder.weights import create_timm_model
from perception.evaluate.features import RESNET
from perception.formats.configs import build
from perception.metrics.distances import mmd
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator
from perception.scene.assets import Assets
from perception.scene.config import SceneConfig
from perception.scene.textures import make_textures


class AppearanceDistance:
    """With `close`, the photos are views of the part, and the renders are framed alike."""

    def __init__(self, config: RenderConfig, assets: Assets, close: bool) -> None:
        self._config, self._assets, self._close = config, assets, close
        self._network = create_timm_model(RESNET, True, features_only=True, out_indices=(0, 1, 2)).eval()

    def images(self, settings: dict[str, Any], count: int, seed: int) -> np.ndarray:
        """(count, S, S, 3) uint8, as training would see them with these `scene` and `augment` settings."""
        scene = build(SceneConfig, settings["scene"], "calibration")
        augment = build(AugmentConfig, settings["augment"], "calibration")
        # Without poses the photos' patches are mostly background, as wide views are.
        scene = replace(scene, view=replace(scene.view, crop_prob=float(self._close)))
        rng = np.random.default_rng([seed, 7])
        few = replace(scene.materials, texture_count=min(48, scene.materials.texture_count))
        assets = replace(self._assets, textures=make_textures(few, rng), camera=None)
        frames = FrameGenerator(replace(self._config, scene=scene, seed=seed, appearances=1), assets).frames(
            range(count)
        )
        images = torch.from_numpy(CameraArtefacts(augment)([frame.rgb for frame in frames], rng))
        recoloured = recolour(to_float(images), augment, torch.Generator().manual_seed(seed))
        return (recoloured.permute(0, 2, 3, 1) * 255).round().byte().numpy()

    @torch.no_grad()
    def features(self, images: np.ndarray) -> torch.Tensor:
        """(N, D) channel statistics of early layers, which follow colour, contrast, sharpness and grain."""
        layers = self._network((to_float(torch.from_numpy(images)) - MEAN) / DEVIATION)
        return torch.cat([layer.mean(dim=(2, 3)).sqrt() for layer in layers], dim=1)

    def distance(self, images: np.ndarray, photo_features: torch.Tensor) -> float:
        """Squared MMD, with each feature measured in its spread over both sets."""
        features = self.features(images)
        spread = torch.cat([features, photo_features]).std(dim=0).clamp(min=1e-4)
        return float(mmd(features / spread, photo_features / spread))
