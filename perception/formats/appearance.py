"""Merges the materials of a mesh's surfaces into one set of vertex colours and at most one texture."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

if TYPE_CHECKING:
    from trimesh import Trimesh

_UNPAINTED_GREY = 200  # For a surface without a material, among others that have one.
_PLACEHOLDER_SIDE = 2  # Pixels. trimesh makes up such an image for texture coordinates that have no texture.
_UV_TOLERANCE = 1e-3  # Texture coordinates that pass an edge by less than this do not count as a repeat.
_MAX_REPEATS = 16  # Of a texture, along each side of its tile.

# The sizes in a texture atlas, in pixels.
_ATLAS_SIDE = 4096  # Tiles shrink so that the atlas fits this.
_PREFERRED_MIN_TILE_SIDE = 64
_MIN_TILE_SIDE = 8
_GUTTER = 4  # Around each tile, so that filtering does not mix it with its neighbours.


class Appearance(NamedTuple):
    """The fields of a `Mesh` that say how it is coloured."""

    colours: np.ndarray | None = None
    """(V, 3) uint8 RGB."""
    texture: np.ndarray | None = None
    """(H, W, 3) uint8 RGB."""
    uv: np.ndarray | None = None
    """(V, 2) texture coordinates, with (0, 0) at the texture's top left corner and (1, 1) at its bottom right."""


def flip_v(uv: np.ndarray) -> np.ndarray:
    """Converts (V, 2) texture coordinates between mesh files, where v points up, and images, where it points down."""
    return uv * (1, -1) + (0, 1)


def merged_appearance(surfaces: Sequence["Trimesh"]) -> Appearance:
    """The appearance of the surfaces' vertices, one surface after another. Several textures become one atlas."""
    appearances = [_surface_appearance(surface) for surface in surfaces]
    if len(appearances) == 1 or all(appearance.colours is None for appearance in appearances):
        return appearances[0]

    surface_colours = []
    for surface, appearance in zip(surfaces, appearances, strict=True):
        if appearance.colours is None:
            surface_colours.append(np.full((len(surface.vertices), 3), _UNPAINTED_GREY, np.uint8))
        else:
            surface_colours.append(appearance.colours)
    colours = np.vstack(surface_colours)

    textures = [appearance.texture for appearance in appearances if appearance.texture is not None]
    if not textures:
        return Appearance(colours)
    if len(textures) == len(surfaces) and all(np.array_equal(texture, textures[0]) for texture in textures):
        uv = np.vstack([appearance.uv for appearance in appearances if appearance.uv is not None])
        return Appearance(colours, textures[0], uv)

    largest_side = max(max(texture.shape) for texture in textures)
    atlas, uv = _build_atlas(appearances, surface_colours, largest_side)
    return Appearance(colours, atlas, uv)


def _surface_appearance(surface: "Trimesh") -> Appearance:
    visual = surface.visual
    if visual.kind in ("vertex", "face"):
        return Appearance(np.array(visual.vertex_colors[:, :3]))
    if visual.kind != "texture":
        return Appearance()

    image = getattr(visual.material, "baseColorTexture", None) or getattr(visual.material, "image", None)
    if image is None or visual.uv is None:
        return Appearance(np.tile(visual.material.main_color[:3], (len(surface.vertices), 1)))
    if max(image.size) <= _PLACEHOLDER_SIDE:
        return Appearance()
    texture = np.array(image.convert("RGB"))
    uv = flip_v(np.array(visual.uv))
    return Appearance(_sample_texture(texture, uv), texture, uv)


def _sample_texture(texture: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """The (V, 3) colours of the texels at (V, 2) texture coordinates."""
    height, width = texture.shape[:2]
    wrapped = np.mod(uv, 1 + 1e-9)  # A coordinate of exactly 1 is the far edge, and must not wrap to 0.
    texels = (wrapped * (width, height)).astype(int).clip(0, (width - 1, height - 1))
    return texture[texels[:, 1], texels[:, 0]]


def _build_atlas(
    appearances: Sequence[Appearance], surface_colours: Sequence[np.ndarray], largest_side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Lays out one square tile for each surface in a grid. Returns the atlas, and all vertices' (V, 2) uv on it."""
    columns = math.ceil(math.sqrt(len(appearances)))
    max_tile_side = max(_MIN_TILE_SIDE, _ATLAS_SIDE // columns - 2 * _GUTTER)
    tile_side = min(max(largest_side, _PREFERRED_MIN_TILE_SIDE), max_tile_side)
    pitch = tile_side + 2 * _GUTTER
    atlas_side = pitch * columns
    padding = [(_GUTTER, _GUTTER), (_GUTTER, _GUTTER), (0, 0)]

    atlas = np.zeros((atlas_side, atlas_side, 3), np.uint8)
    atlas_uv = []
    for index, (appearance, colours) in enumerate(zip(appearances, surface_colours, strict=True)):
        if appearance.texture is None or appearance.uv is None:
            tile, tile_uv = _plain_tile(colours, tile_side)
        else:
            tile, tile_uv = _textured_tile(appearance.texture, appearance.uv, tile_side)
        row, column = divmod(index, columns)
        top = row * pitch
        left = column * pitch
        atlas[top : top + pitch, left : left + pitch] = np.pad(tile, padding, "edge")
        atlas_uv.append((tile_uv * tile_side + (left + _GUTTER, top + _GUTTER)) / atlas_side)
    return atlas, np.vstack(atlas_uv)


def _plain_tile(colours: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A tile of a surface's median colour, and (V, 2) uv that puts every vertex at its centre."""
    colour = np.median(colours, axis=0).astype(np.uint8)
    return np.tile(colour, (side, side, 1)), np.full((len(colours), 2), 0.5)


def _textured_tile(texture: np.ndarray, uv: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A tile of a texture, and the vertices' (V, 2) uv on it, from 0 to 1.

    A tile in an atlas cannot wrap around, so the texture is repeated as often as the coordinates need.
    """
    origin = np.floor(uv.min(axis=0) + _UV_TOLERANCE)
    repeats = np.ceil(uv.max(axis=0) - origin - _UV_TOLERANCE).clip(1).astype(int)
    across, down = np.minimum(repeats, _MAX_REPEATS)
    repeat_size = (math.ceil(side / across), math.ceil(side / down))
    one_repeat = cv2.resize(texture, repeat_size, interpolation=cv2.INTER_AREA)
    tile = cv2.resize(np.tile(one_repeat, (down, across, 1)), (side, side), interpolation=cv2.INTER_AREA)
    return tile, ((uv - origin) / repeats).clip(0, 1)
