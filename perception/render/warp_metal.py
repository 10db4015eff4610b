"""Shades metal for the Warp renderer, whose own materials reflect nothing but their lights.

Bare metal has no diffuse colour: each pixel shows what lies along its mirror ray. That is the ground below the horizon,
and above it the lights and a room, which one of the textures stands for. Things do not reflect or shadow each other.
"""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import warp

from perception.geometry.camera import pixel_centres
from perception.geometry.poses import invert
from perception.render.surfaces import corner_normals
from perception.render.warp_masks import PartInstance, centred_mesh
from perception.scene.assets import Assets
from perception.scene.description import Material, Scene

_SUBPIXEL_OFFSETS = np.array([(0, 0), (-0.3, -0.2), (0.2, -0.3), (0.3, 0.2), (-0.2, 0.3)])  # Highlights are thin.
_ROOM_SHAPE = (16, 64)  # Texels of elevation and azimuth.
_ROOM_SATURATION = 0.25
_ROOM_CONTRAST = 0.9  # The standard deviation of its log radiance.
_LOBE_SHARPNESS = (6.0, 150.0)  # Of a light's reflection, at a shininess of 0 and of 1.
_ROOM_BLUR = (4.0, 0.5)  # Texels, likewise.
_HORIZON_WIDTH = 0.2  # Of the mirror ray's z.
_GAMMA = 2.2


@warp.kernel(enable_backward=False)
def _normal_kernel(
    mesh_id: warp.uint64,
    normals_by_corner: warp.array2d[warp.vec3],
    origin: warp.vec3,
    directions: warp.array[warp.vec3],
    normals: warp.array[warp.vec3],
) -> None:
    """Interpolates the normal where a ray meets the mesh. A ray that misses keeps its zeros."""
    ray = warp.tid()
    hit = warp.mesh_query_ray(mesh_id, origin, directions[ray], 1e6)
    if hit.result:
        first = hit.u * normals_by_corner[hit.face, 0]
        second = hit.v * normals_by_corner[hit.face, 1]
        third = (1.0 - hit.u - hit.v) * normals_by_corner[hit.face, 2]
        normals[ray] = warp.normalize(first + second + third)


class MetalShader:
    """Create and use it with a Warp device in scope."""

    def __init__(self, assets: Assets) -> None:
        self._textures = assets.textures
        self._parts = [mesh.part for mesh in assets.part_meshes]
        self._meshes = [centred_mesh(part) for part in self._parts]
        self._corner_normals = [
            warp.array(corner_normals(part.vertices, part.faces), warp.vec3) for part in self._parts
        ]

    def shade(
        self,
        rgb: np.ndarray,
        geom_ids: np.ndarray,
        depth: np.ndarray,
        scene: Scene,
        metals: Mapping[int, Material],
        parts: Sequence[PartInstance],
    ) -> None:
        """Repaints the metal in an image (H, W, 3) uint8.

        Args:
            geom_ids: (H, W) what each pixel shows.
            depth: (H, W) metres. It gives the normals of everything but the `parts`, whose own meshes give finer ones.
            metals: The material of each geom that is metal.
        """
        is_metal = np.isin(geom_ids, list(metals))
        surroundings = rgb if is_metal.all() else rgb[~is_metal]
        ground = (surroundings.reshape(-1, 3).mean(axis=0) / 255) ** _GAMMA
        room = self._room(scene)
        parts_by_geom = {instance.geom: instance for instance in parts}
        rays_from_depth = None
        for geom, material in metals.items():
            rows, columns = np.nonzero(geom_ids == geom)
            if not len(rows):
                continue
            if geom in parts_by_geom:
                pixels = np.stack([columns, rows], axis=1)[:, None] + _SUBPIXEL_OFFSETS
                mirror_rays, is_hit = self._mirror_rays(parts_by_geom[geom], scene, pixels)
            else:
                if rays_from_depth is None:
                    rays_from_depth = _mirror_rays_from_depth(depth, scene)
                mirror_rays = rays_from_depth[rows, columns, None]
                is_hit = np.ones((len(rows), 1), bool)
            radiance = _radiance(mirror_rays, scene, material.shininess, room, ground) * material.colour
            hit_count = np.maximum(is_hit.sum(axis=1, keepdims=True), 1)
            mean_radiance = (radiance * is_hit[..., None]).sum(axis=1) / hit_count
            rgb[rows, columns] = np.rint(255 * mean_radiance.clip(0, 1) ** (1 / _GAMMA))

    def _room(self, scene: Scene) -> np.ndarray:
        """The radiance (elevation, azimuth, 3) of the upper hemisphere."""
        texture = self._textures[int(scene.dome[0] * len(self._textures))]
        colours = cv2.resize(texture, _ROOM_SHAPE[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)
        grey = colours.mean(axis=2, keepdims=True)
        colours = grey + _ROOM_SATURATION * (colours - grey)
        radiance = np.exp(_ROOM_CONTRAST * (colours - grey.mean()) / max(colours.std(), 1))
        return (radiance / radiance.mean() * scene.ambient**_GAMMA).astype(np.float32)

    def _mirror_rays(self, instance: PartInstance, scene: Scene, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the unit mirror rays (..., 3) in the world frame for pixels (..., 2), and which of those hit."""
        part_from_camera = invert(instance.camera_from_part)
        rays = instance.camera.rays(pixels).reshape(-1, 3) @ part_from_camera[:3, :3].T
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
        origin = part_from_camera[:3, 3] - self._parts[instance.part_index].centre
        device_normals = warp.zeros(len(rays), warp.vec3)
        warp.launch(
            _normal_kernel,
            dim=len(rays),
            inputs=[
                self._meshes[instance.part_index].id,
                self._corner_normals[instance.part_index],
                warp.vec3(*origin),
                warp.array(rays, warp.vec3),
            ],
            outputs=[device_normals],
        )
        normals = device_normals.numpy()
        mirror_rays = rays - 2 * (rays * normals).sum(axis=1, keepdims=True) * normals
        world_from_part = scene.world_from_camera @ instance.camera_from_part
        shape = pixels.shape[:-1]
        return (mirror_rays @ world_from_part[:3, :3].T).reshape(*shape, 3), normals.any(axis=1).reshape(shape)


def _mirror_rays_from_depth(depth: np.ndarray, scene: Scene) -> np.ndarray:
    """Returns the unit mirror rays (H, W, 3) in the world frame. At an outline they graze it, as on a rounded edge."""
    rays = scene.camera.rays(pixel_centres(depth.shape))
    down, right = np.gradient(rays * depth[..., None], axis=(0, 1))
    normals = np.cross(down, right)
    normals /= np.linalg.norm(normals, axis=2, keepdims=True) + 1e-20
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    mirror_rays = rays - 2 * (rays * normals).sum(axis=2, keepdims=True) * normals
    return mirror_rays @ scene.world_from_camera[:3, :3].T


def _radiance(rays: np.ndarray, scene: Scene, shininess: float, room: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """The linear RGB (..., 3) that arrives along unit rays (..., 3), blurred as a surface of that shininess sees it."""
    blurred_room = cv2.GaussianBlur(room, (0, 0), np.interp(shininess, (0, 1), _ROOM_BLUR))
    heights = rays[..., 2]
    turns = (np.arctan2(rays[..., 1], rays[..., 0]) + scene.dome[1]) / (2 * np.pi)
    rows = np.rint(heights.clip(0, 1) * (_ROOM_SHAPE[0] - 1)).astype(int)
    columns = np.floor(turns * _ROOM_SHAPE[1]).astype(int) % _ROOM_SHAPE[1]
    above_horizon = (0.5 + heights / _HORIZON_WIDTH).clip(0, 1)[..., None]
    radiance = above_horizon * blurred_room[rows, columns] + (1 - above_horizon) * ground

    # A sharper lobe is brighter, so that it reflects about the same energy.
    broadest, sharpest = _LOBE_SHARPNESS
    sharpness = broadest * (sharpest / broadest) ** shininess
    for light in scene.lights:
        lobe = sharpness / broadest * np.exp(sharpness * (rays @ -light.direction - 1))
        radiance += lobe[..., None] * light.colour
    return radiance
