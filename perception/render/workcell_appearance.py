"""What `scene.pixels.appearance` means for a workcell's frames: their ranges, textures and camera response."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from perception.formats.bop import Frame
from perception.geometry.camera import Camera
from perception.render.held_out_camera import held_out_config, photograph, stereo_depth, wood_textures
from perception.render.rasterizer import Images
from perception.scene.config import PixelRanges, SceneConfig
from perception.scene.textures import SIZE, make_textures

_HELD_OUT_MIN_WIDTH = 256  # Pixels at which the held-out camera blurs and compresses, before its frame is reduced.
_HELD_OUT_TEXTURE_SEED = 0  # Its planks are the same in every run, as a real table is.


def resolved_config(config: SceneConfig | None) -> SceneConfig:
    """The held-out camera, for which None stands too, has its own lights, materials and clutter."""
    pixels = config.pixels if config else PixelRanges(appearance="held_out")
    if config and pixels.appearance != "held_out":
        return config
    pixels = replace(
        pixels, distractors=(2, 6), occlusion_prob=0.0, table_tile=(3.0, 5.0), arm_repaint_prob=0.0, arm_tint=(1.0, 1.0)
    )
    return replace(held_out_config(), pixels=pixels)


def workcell_textures(config: SceneConfig, rng: np.random.Generator) -> np.ndarray:
    """(N, SIZE, SIZE, 3) uint8 RGB."""
    if config.pixels.appearance == "held_out":
        return wood_textures(np.random.default_rng(_HELD_OUT_TEXTURE_SEED))
    if config.pixels.appearance == "plain":
        return np.zeros((1, SIZE, SIZE, 3), np.uint8)
    textures = make_textures(config.materials, rng).astype(np.float32)
    means = textures.mean(axis=(1, 2), keepdims=True)
    contrasts = rng.uniform(*config.pixels.texture_contrast, (len(textures), 1, 1, 1)).astype(np.float32)
    return (means + contrasts * (textures - means)).clip(0, 255).astype(np.uint8)


def held_out_enlargement(width: int) -> int:
    """The factor by which the held-out camera's frames are larger than the images that they are reduced to."""
    return math.ceil(_HELD_OUT_MIN_WIDTH / width)


def held_out_images(large: Images, camera: Camera, rngs: Sequence[np.random.Generator]) -> Images:
    """Applies the held-out camera's response to enlarged images, and reduces them to the size of `camera`."""
    factor = held_out_enlargement(camera.width)
    large_camera = camera.scaled(factor)
    # An even factor has no middle pixel. Alternating between two keeps the masks from shifting.
    rows, columns = np.indices((camera.height, camera.width))
    middle = (factor - (rows + columns) % 2) // 2
    rows = rows * factor + middle
    columns = columns * factor + middle

    colours = []
    depths = []
    for rgba, depth, rng in zip(large.rgba, large.depth, rngs, strict=True):
        rgb = photograph(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rng)
        depths.append(stereo_depth(Frame(rgb, depth, large_camera, []), rng)[rows, columns])
        photographed = cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA)
        photographed[..., 3] = rgba[..., 3]
        premultiplied = cv2.cvtColor(photographed, cv2.COLOR_RGBA2mRGBA)
        colours.append(cv2.resize(premultiplied, (camera.width, camera.height), interpolation=cv2.INTER_AREA))
    return Images(np.array(colours), np.array(depths), large.labels[:, rows, columns])
