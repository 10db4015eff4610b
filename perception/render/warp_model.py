"""The MuJoCo model that the Warp back end draws: the meshes, and empty slots that each scene fills."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from perception.geometry.part import Mesh
from perception.render.surfaces import corner_normals
from perception.scene.assets import Assets


def bake_colours(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """A texture, and coordinates (F, 3, 2) for each face's corners, since MuJoCo has no vertex colours.

    Each face gets a square of texels that blends its corners linearly: 2 x 2 for a scan, more for a few large faces.
    """
    assert mesh.colours is not None
    first, second, third = mesh.colours[mesh.part.faces].astype(float).transpose(1, 0, 2)[:, :, None, None]
    side = int(np.ceil(np.sqrt(len(first))))
    texels = int(np.clip(256 // side, 2, 32))
    ramp = np.linspace(0, 1, texels)[:, None]
    cells = np.zeros((side * side, texels, texels, 3), np.uint8)
    cells[: len(first)] = (first + ramp * (second - first) + ramp[:, None] * (third - first)).round().clip(0, 255)
    texture = cells.reshape(side, side, texels, texels, 3).swapaxes(1, 2).reshape(side * texels, side * texels, 3)
    row, column = np.divmod(np.arange(len(first)), side)
    uv = texels * np.stack([column, row], axis=1)[:, None] + 0.5 + (texels - 1) * np.array([[0, 0], [1, 0], [0, 1]])
    return texture, uv / (side * texels)


def _add_texture(spec: Any, name: str, image: np.ndarray) -> None:
    height, width = image.shape[:2]
    texture = spec.add_texture(name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=width, height=height, nchannel=3)
    texture.data = np.ascontiguousarray(image).tobytes()


def _add_mesh(spec: Any, name: str, mesh: Mesh) -> None:
    part, corner_ids = mesh.part, np.arange(mesh.part.faces.size)
    shape = spec.add_mesh(name=name, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
    shape.uservert, shape.userface = (part.vertices - part.centre).ravel(), part.faces.ravel()
    shape.usernormal, shape.userfacenormal = corner_normals(part.vertices, part.faces).ravel(), corner_ids
    if mesh.colours is not None:
        image, uv = (
            bake_colours(mesh) if mesh.texture is None or mesh.uv is None else (mesh.texture, mesh.uv[part.faces])
        )
        _add_texture(spec, name, image)
        shape.usertexcoord, shape.userfacetexcoord = uv.ravel(), corner_ids


def build_model(assets: Assets, seats: Sequence[int], slots: list[str], lights: int) -> Any:
    """The geoms are the `seats`, each a mesh centred on its `centre`, and then a shape of each kind in `slots`.

    Geom i has material i. The assets' textures keep their numbers, and a mesh's own is named `mesh<i>`.
    """
    spec = mujoco.MjSpec()
    spec.visual.headlight.active = 0
    # Fixed planes keep the compiled kernel, which has them as constants, the same for every part.
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1.0, 1e-4, 1e3
    for index, image in enumerate(assets.textures):
        _add_texture(spec, f"shared{index}", image)
    for index, mesh in enumerate(assets.meshes):
        _add_mesh(spec, f"mesh{index}", mesh)
    for index, kind in enumerate(["mesh"] * len(seats) + slots):
        spec.add_material(name=f"material{index}")
        geom = spec.worldbody.add_geom(material=f"material{index}", contype=0, conaffinity=0, size=[1, 1, 1])
        geom.type = getattr(mujoco.mjtGeom, f"mjGEOM_{kind.upper()}")
        if kind == "mesh":
            geom.meshname = f"mesh{seats[index]}"
    for _ in range(lights):
        spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
    spec.worldbody.add_camera()
    return spec.compile()
