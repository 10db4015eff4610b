"""Packs meshes and textures into the flat arrays that the rasterizer's kernels read."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import trimesh
import warp

from perception.geometry.part import Mesh, Part
from perception.render.raster_kernels import Face, Library, zeros
from perception.render.surfaces import corner_normals, projected_uv

NO_TEXTURE = -1

_OWN_TEXTURE_SIDE = 512  # Texels. A mesh's own texture is resized to this, since mipmaps need a power of two.


class MeshEntry(NamedTuple):
    """Where a mesh is in the library."""

    first_face: int
    face_count: int
    centre: np.ndarray
    """(3,) the point of the mesh's own frame that is the origin in the library, which holds float32."""
    own_texture: int


def unit_shapes() -> dict[str, Mesh]:
    """A mesh for each `Shape.kind` that the rasterizer draws, with half sizes of 1."""
    square = trimesh.Trimesh([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], [(0, 1, 2), (0, 2, 3)])
    surfaces = {
        "plane": square,
        "box": trimesh.creation.box((2, 2, 2)),
        "cylinder": trimesh.creation.cylinder(radius=1, height=2, sections=16),
        "ellipsoid": trimesh.creation.uv_sphere(radius=1, count=(9, 6)),
    }
    return {
        kind: Mesh(Part(np.array(surface.vertices), np.array(surface.faces), diameter=surface.scale))
        for kind, surface in surfaces.items()
    }


def build_library(meshes: Sequence[Mesh], textures: np.ndarray) -> tuple[Library, list[MeshEntry]]:
    """Call it with a Warp device in scope. The `textures` (N, S, S, 3) keep their indices. S is a power of two."""
    images = list(textures)
    entries = []
    corners = []
    faces = []
    first_face = 0
    for mesh in meshes:
        part = mesh.part
        own_texture = NO_TEXTURE
        if mesh.texture is not None and mesh.uv is not None:
            own_texture = len(images)
            size = (_OWN_TEXTURE_SIDE, _OWN_TEXTURE_SIDE)
            images.append(cv2.resize(mesh.texture, size, interpolation=cv2.INTER_AREA))
        entries.append(MeshEntry(first_face, len(part.faces), part.centre, own_texture))
        corners.append((part.vertices - part.centre)[part.faces].mT)
        faces.append(_face_attributes(mesh))
        first_face += len(part.faces)

    texels, mipmaps = _pack_mipmaps(images)
    library = Library()
    library.corners = warp.array(np.concatenate(corners), warp.mat33)
    library.faces = warp.array(np.concatenate(faces), Face)
    library.texels = warp.array(texels, warp.vec4ub)
    library.mipmaps = warp.array(mipmaps, warp.vec2i)
    return library, entries


def _face_attributes(mesh: Mesh) -> np.ndarray:
    """(F,) of the type `Face`."""
    part = mesh.part
    faces = zeros(len(part.faces), Face)
    faces["normals"] = corner_normals(part.vertices, part.faces).mT
    faces["projected_uv"][:, :2] = projected_uv(part.vertices, part.faces).mT
    faces["colours"] = 1
    if mesh.texture is not None and mesh.uv is not None:
        faces["own_uv"][:, :2] = mesh.uv[part.faces].mT
    elif mesh.colours is not None:
        faces["colours"] = mesh.colours[part.faces].mT / 255
    return faces


def _pack_mipmaps(images: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Library.texels` (T, 4) and `Library.mipmaps` (images, levels, 2)."""
    max_levels = max(len(image) for image in images).bit_length()
    mipmaps = np.zeros((len(images), max_levels, 2), np.int32)
    texels = []
    first_texel = 0
    for index, image in enumerate(images):
        rgba = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
        for level in range(len(image).bit_length()):
            side = len(image) >> level
            rgba = cv2.resize(rgba, (side, side), interpolation=cv2.INTER_AREA)
            mipmaps[index, level] = (first_texel, side)
            texels.append(rgba.reshape(-1, 4))
            first_texel += side * side
    return np.concatenate(texels), mipmaps
