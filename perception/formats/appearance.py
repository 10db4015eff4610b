"""One look for a part, from the materials of its surfaces."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

Look = dict[str, np.ndarray]
"""A `Mesh`'s colours, texture and uv, as far as there are any."""
_UNPAINTED = 200
_ATLAS_SIDE, _GUTTER, _MAX_REPEATS = 4096, 4, 16


def _look(surface: Any) -> Look:
    visual = surface.visual
    if visual.kind in ("vertex", "face"):
        return {"colours": np.array(visual.vertex_colors[:, :3])}
    if visual.kind != "texture":
        return {}
    material = visual.material
    image = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
    if image is None or visual.uv is None:
        painted = getattr(visual, "vertex_attributes", {}).get("color")  # glTF keeps these beside a material.
        if painted is not None:
            scale = 255 / np.iinfo(painted.dtype).max if painted.dtype.kind == "u" else 255
            return {"colours": np.rint(painted[:, :3] * scale).astype(np.uint8)}
        return {"colours": np.tile(material.main_color[:3], (len(surface.vertices), 1))}
    if max(image.size) <= 2:  # trimesh's placeholder, for texture coordinates without a texture.
        return {}
    texture = np.array(image.convert("RGB"))
    uv = np.array(visual.uv) * (1, -1) + (0, 1)
    column, row = (np.mod(uv, 1 + 1e-9) * texture.shape[1::-1]).astype(int).clip(0, np.array(image.size) - 1).T
    return {"texture": texture, "uv": uv, "colours": texture[row, column]}


def _tile(look: Look, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A square of the atlas, and where (V, 2) the vertices are on it, from 0 to 1."""
    if "texture" not in look:
        colour = np.median(look["colours"], axis=0).astype(np.uint8)
        return np.tile(colour, (side, side, 1)), np.full((len(look["colours"]), 2), 0.5)
    low = np.floor(look["uv"].min(axis=0) + 1e-3)
    repeats = np.ceil(look["uv"].max(axis=0) - low - 1e-3).clip(1).astype(int)  # An atlas cannot wrap.
    across, down = np.minimum(repeats, _MAX_REPEATS)
    one = cv2.resize(look["texture"], (-(-side // across), -(-side // down)), interpolation=cv2.INTER_AREA)
    tile = cv2.resize(np.tile(one, (down, across, 1)), (side, side), interpolation=cv2.INTER_AREA)
    return tile, ((look["uv"] - low) / repeats).clip(0, 1)


def merged_appearance(surfaces: Sequence[Any]) -> Look:
    """For their vertices, one surface after another. Several textures become one atlas."""
    looks = list(map(_look, surfaces))
    if len(looks) == 1 or not any(looks):
        return looks[0]
    for look, surface in zip(looks, surfaces, strict=True):
        look.setdefault("colours", np.full((len(surface.vertices), 3), _UNPAINTED, np.uint8))
    joined, textures = (
        {"colours": np.vstack([it["colours"] for it in looks])},
        [it["texture"] for it in looks if "texture" in it],
    )
    if len(textures) == len(looks) and all(np.array_equal(it, textures[0]) for it in textures):
        return joined | {"texture": textures[0], "uv": np.vstack([it["uv"] for it in looks])}
    if not textures:
        return joined
    columns = int(np.ceil(np.sqrt(len(looks))))
    side = int(np.clip(max(max(it.shape) for it in textures), 64, max(8, _ATLAS_SIDE // columns - 2 * _GUTTER)))
    pitch, uv = side + 2 * _GUTTER, []
    atlas = np.zeros((pitch * columns, pitch * columns, 3), np.uint8)
    for at, look in enumerate(looks):
        (tile, places), (top, left) = _tile(look, side), np.array(divmod(at, columns)) * pitch
        atlas[top : top + pitch, left : left + pitch] = np.pad(tile, [(_GUTTER,) * 2] * 2 + [(0, 0)], "edge")
        uv.append((places * side + (left + _GUTTER, top + _GUTTER)) / len(atlas))
    return joined | {"texture": atlas, "uv": np.vstack(uv)}
