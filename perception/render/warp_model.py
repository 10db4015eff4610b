"""The MuJoCo model that the Warp renderer draws: the meshes, and geoms and lights for each scene to fill in."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from perception.geometry.part import Mesh
from perception.render.surfaces import corner_normals
from perception.scene.assets import Assets

_ATLAS_TARGET_TEXELS = 256  # Along each side. A mesh with many faces gets more, and one with few gets fewer.
_MIN_TILE_TEXELS = 2
_MAX_TILE_TEXELS = 32
_TILE_CORNERS = np.array([[0, 0], [1, 0], [0, 1]])  # Where a face's three corners lie in its tile, as (u, v).


def mesh_name(index: int) -> str:
    """The name in the model of one of the assets' meshes, and of that mesh's own texture."""
    return f"mesh{index}"


def build_model(
    assets: Assets, mesh_indices: Sequence[int], shape_kinds: Sequence[str], light_count: int
) -> mujoco.MjModel:
    """Compiles a model with one camera, in which geom i has material i and the assets' textures keep their numbers.

    Args:
        assets: The meshes and textures. Each mesh is centred on its part's `centre`.
        mesh_indices: The first geoms, each as an index into the assets' meshes.
        shape_kinds: The remaining geoms, each as a `Shape.kind`.
        light_count: The number of directional lights.
    """
    spec = mujoco.MjSpec()
    spec.visual.headlight.active = 0
    # The compiled kernel has the clipping planes as constants, so fixed ones let all parts share it.
    spec.stat.extent = 1.0
    spec.visual.map.znear = 1e-4
    spec.visual.map.zfar = 1e3

    for index, image in enumerate(assets.textures):
        _add_texture(spec, f"shared{index}", image)
    for index, mesh in enumerate(assets.meshes):
        _add_mesh(spec, mesh_name(index), mesh)
    for geom_index, mesh_index in enumerate(mesh_indices):
        geom = _add_geom(spec, geom_index, "mesh")
        geom.meshname = mesh_name(mesh_index)
    for geom_index, kind in enumerate(shape_kinds, start=len(mesh_indices)):
        _add_geom(spec, geom_index, kind)
    for _ in range(light_count):
        spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    spec.worldbody.add_camera()
    return spec.compile()


def _add_geom(spec: mujoco.MjSpec, index: int, kind: str) -> mujoco.MjsGeom:
    """Adds a geom that has a material of its own and no collisions."""
    material_name = f"material{index}"
    spec.add_material(name=material_name)
    geom = spec.worldbody.add_geom(material=material_name, contype=0, conaffinity=0, size=[1, 1, 1])
    geom.type = getattr(mujoco.mjtGeom, f"mjGEOM_{kind.upper()}")
    return geom


def _add_texture(spec: mujoco.MjSpec, name: str, image: np.ndarray) -> None:
    height, width = image.shape[:2]
    texture = spec.add_texture(name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=width, height=height, nchannel=3)
    texture.data = np.ascontiguousarray(image).tobytes()


def _add_mesh(spec: mujoco.MjSpec, name: str, mesh: Mesh) -> None:
    """Adds the mesh and, if it has colours, a texture of the same name."""
    part = mesh.part
    corner_indices = np.arange(part.faces.size)  # Each corner of each face has its own normal and coordinates.
    mesh_spec = spec.add_mesh(name=name, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
    mesh_spec.uservert = (part.vertices - part.centre).ravel()
    mesh_spec.userface = part.faces.ravel()
    mesh_spec.usernormal = corner_normals(part.vertices, part.faces).ravel()
    mesh_spec.userfacenormal = corner_indices
    if mesh.colours is None:
        return

    if mesh.texture is None or mesh.uv is None:
        texture, corner_uv = _bake_vertex_colours(mesh.colours[part.faces])
    else:
        texture = mesh.texture
        corner_uv = mesh.uv[part.faces]
    _add_texture(spec, name, texture)
    mesh_spec.usertexcoord = corner_uv.ravel()
    mesh_spec.userfacetexcoord = corner_indices


def _bake_vertex_colours(corner_colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns the colours (F, 3, 3) of each face's corners into a texture atlas, since MuJoCo has no vertex colours.

    Each face gets a square tile that blends its corners linearly: 2 x 2 texels for a scan, more for a few large faces.

    Returns:
        The atlas, (S, S, 3) uint8, and the coordinates of each face's corners in it, (F, 3, 2) from 0 to 1.
    """
    face_count = len(corner_colours)
    tiles_per_side = math.ceil(math.sqrt(face_count))
    tile_texels = int(np.clip(_ATLAS_TARGET_TEXELS // tiles_per_side, _MIN_TILE_TEXELS, _MAX_TILE_TEXELS))
    atlas_texels = tiles_per_side * tile_texels

    colours = corner_colours.astype(float)[:, :, None, None]  # To broadcast over a tile's rows and columns.
    origin_colour = colours[:, 0]
    change_along_u = colours[:, 1] - origin_colour
    change_along_v = colours[:, 2] - origin_colour
    ramp = np.linspace(0, 1, tile_texels)
    blended = origin_colour + ramp[:, None] * change_along_u + ramp[:, None, None] * change_along_v

    tiles = np.zeros((tiles_per_side * tiles_per_side, tile_texels, tile_texels, 3), np.uint8)
    tiles[:face_count] = blended.round().clip(0, 255)
    tile_grid = tiles.reshape(tiles_per_side, tiles_per_side, tile_texels, tile_texels, 3)
    atlas = tile_grid.swapaxes(1, 2).reshape(atlas_texels, atlas_texels, 3)

    rows, columns = np.divmod(np.arange(face_count), tiles_per_side)
    tile_origins = tile_texels * np.stack([columns, rows], axis=1)
    corner_texels = tile_origins[:, None] + 0.5 + (tile_texels - 1) * _TILE_CORNERS  # At the centres of texels.
    return atlas, corner_texels / atlas_texels
