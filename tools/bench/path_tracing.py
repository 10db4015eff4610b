"""A render back end that path-traces the colours with Mitsuba, and takes the labels from Warp.

It shows what interreflections and true soft shadows are worth. It needs `pip install mitsuba`, and draws no texture of
a mesh's own, only vertex colours.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import trimesh

from perception.formats.bop import Frame
from perception.geometry.poses import transform
from perception.render.backends import Warp
from perception.render.backends.base import FrameSource
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator
from perception.render.surfaces import corner_normals, projected_uv
from perception.render.warp_renderer import WarpRenderer
from perception.scene.assets import Assets
from perception.scene.description import Material, MeshInstance, Scene, Shape
from perception.scene.sampler import Sampler

_GAMMA = 2.2
_SAMPLES_PER_PIXEL = 8
_MAX_BOUNCES = 4
_ROUGHNESS = (0.4, 0.08)  # At a shininess of 0 and of 1.
_ROOM_CONTRAST = 0.9
_FLIP_X_AND_Y = np.diag([-1.0, -1, 1, 1])  # From OpenCV's camera axes to Mitsuba's.

Properties = dict[str, Any]


class PathTraced(Warp):
    def __init__(self) -> None:
        super().__init__()
        self.title = "Mitsuba"
        self.inputs = {"backend": "mitsuba"}

    @contextmanager
    def open(self, config: RenderConfig, assets: Assets, worker_index: int) -> Iterator[FrameSource]:
        labeller = WarpRenderer(assets, Sampler(config.scene, assets).capacity, gpu=worker_index)
        yield FrameGenerator(config, assets, PathTracer(assets, labeller)).frames


class PathTracer:
    def __init__(self, assets: Assets, labeller: WarpRenderer) -> None:
        import mitsuba

        mitsuba.set_variant("scalar_rgb")
        self._mitsuba: Any = mitsuba
        self._assets = assets
        self._labeller = labeller
        self._normals = [corner_normals(mesh.part.vertices, mesh.part.faces) for mesh in assets.meshes]
        self.batch = labeller.batch

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        frames = []
        for scene, frame in zip(scenes, self._labeller.draw(scenes), strict=True):
            radiance = np.array(self._mitsuba.render(self._mitsuba.load_dict(self._describe(scene), parallel=False)))
            # It is exposed like Warp's image, so that only the shading differs.
            exposure = np.median((frame.rgb / 255) ** _GAMMA) / max(np.median(radiance), 1e-6)
            rgb = 255 * (radiance * exposure).clip(0, 1) ** (1 / _GAMMA)
            frames.append(replace(frame, rgb=np.rint(rgb).astype(np.uint8)))
        return frames

    def _describe(self, scene: Scene) -> Properties:
        things: list[Any] = [self._placed_mesh(placed) for placed in scene.placed]
        things += [self._primitive(shape) for shape in scene.shapes]
        for light in scene.lights:
            irradiance = _rgb(np.pi * light.colour)
            things.append({"type": "directional", "direction": light.direction.tolist(), "irradiance": irradiance})
        return {
            "type": "scene",
            "integrator": {"type": "path", "max_depth": _MAX_BOUNCES},
            "sensor": self._sensor(scene),
            "room": self._room(scene),
            **{f"thing{index}": thing for index, thing in enumerate(things)},
        }

    def _sensor(self, scene: Scene) -> Properties:
        """Mitsuba's pixels are square, so the scene's `aspect` must be 1."""
        camera = scene.camera
        return {
            "type": "perspective",
            "fov": float(np.degrees(2 * np.arctan(camera.width / 2 / camera.fx))),
            "principal_point_offset_x": ((camera.width - 1) / 2 - camera.cx) / camera.width,
            "principal_point_offset_y": ((camera.height - 1) / 2 - camera.cy) / camera.height,
            "near_clip": 1e-4,
            "to_world": self._mitsuba.ScalarTransform4f((scene.world_from_camera @ _FLIP_X_AND_Y).tolist()),
            "film": {"type": "hdrfilm", "width": camera.width, "height": camera.height, "rfilter": {"type": "box"}},
            "sampler": {"type": "multijitter", "sample_count": _SAMPLES_PER_PIXEL},
        }

    def _room(self, scene: Scene) -> Properties:
        texture = self._assets.textures[int(scene.dome[0] * len(self._assets.textures))]
        grey = cv2.resize(texture, (32, 16), interpolation=cv2.INTER_AREA).mean(axis=2, keepdims=True)
        radiance = np.exp(_ROOM_CONTRAST * (grey - grey.mean()) / max(grey.std(), 1))
        radiance = radiance / radiance.mean() * scene.ambient
        return {"type": "envmap", "bitmap": self._mitsuba.Bitmap(radiance.astype(np.float32))}

    def _placed_mesh(self, placed: MeshInstance) -> Any:
        mesh = self._assets.meshes[placed.mesh]
        part = mesh.part
        corners = transform(placed.world_from_mesh, part.vertices)[part.faces]
        normals = self._normals[placed.mesh] @ placed.world_from_mesh[:3, :3].T
        colours = None
        if placed.keeps_own_colours and mesh.colours is not None:
            colours = (mesh.colours[part.faces] / 255 * placed.material.colour).clip(0, 1) ** _GAMMA
        return self._surface(corners, normals, projected_uv(part.vertices, part.faces), placed.material, colours)

    def _primitive(self, shape: Shape) -> Any:
        solid = _triangulate(shape)
        corners = transform(shape.world_from_shape, solid.vertices)[solid.faces]
        normals = solid.vertex_normals[solid.faces]
        if shape.kind not in ("ellipsoid", "capsule"):
            normals = solid.face_normals[:, None].repeat(3, axis=1)
        uv = projected_uv(solid.vertices, solid.faces) * shape.material.repeat
        return self._surface(corners, normals @ shape.world_from_shape[:3, :3].T, uv, shape.material)

    def _surface(
        self,
        corners: np.ndarray,
        normals: np.ndarray,
        uv: np.ndarray,
        material: Material,
        colours: np.ndarray | None = None,
    ) -> Any:
        """The arrays are (F, 3, ...), for each corner of each face."""
        mitsuba = self._mitsuba
        properties = mitsuba.Properties()
        properties["bsdf"] = mitsuba.load_dict(self._bsdf(material, has_vertex_colours=colours is not None))
        count = len(corners)
        mesh = mitsuba.Mesh("", 3 * count, count, properties, has_vertex_normals=True, has_vertex_texcoords=True)
        if colours is not None:
            mesh.add_attribute("vertex_color", 3, colours.astype(np.float32).ravel())
        parameters = mitsuba.traverse(mesh)
        parameters["vertex_positions"] = corners.astype(np.float32).ravel()
        parameters["faces"] = np.arange(3 * count, dtype=np.uint32)
        parameters["vertex_texcoords"] = uv.astype(np.float32).ravel()
        parameters.update()
        parameters["vertex_normals"] = normals.astype(np.float32).ravel()  # New positions would replace them.
        parameters.update()
        return mesh

    def _bsdf(self, material: Material, has_vertex_colours: bool) -> Properties:
        colour = _rgb(material.colour.clip(0, 1) ** (1 if material.is_metal else _GAMMA))
        if has_vertex_colours:
            colour = {"type": "mesh_attribute", "name": "vertex_color"}
        elif material.texture is not None:
            texels = (self._assets.textures[material.texture] / np.float32(255)) ** _GAMMA
            colour = {"type": "bitmap", "bitmap": self._mitsuba.Bitmap(texels), "raw": True}
        bsdf = {
            "type": "principled",
            "base_color": colour,
            "metallic": float(material.is_metal),
            "roughness": float(np.sqrt(np.interp(material.shininess, (0, 1), _ROUGHNESS))),
        }
        return {"type": "twosided", "bsdf": bsdf}


def _rgb(colour: np.ndarray) -> Properties:
    return {"type": "rgb", "value": colour.tolist()}


def _triangulate(shape: Shape) -> trimesh.Trimesh:
    x, y, z = shape.half_size
    if shape.kind == "plane":
        corners = [(-x, -y, 0), (x, -y, 0), (x, y, 0), (-x, y, 0)]
        return trimesh.Trimesh(corners, [(0, 1, 2), (0, 2, 3)])
    if shape.kind == "box":
        return trimesh.creation.box(2 * shape.half_size)
    if shape.kind == "cylinder":
        return trimesh.creation.cylinder(x, 2 * z)
    if shape.kind == "capsule":
        return trimesh.creation.capsule(2 * z, x, count=(12, 12))
    return trimesh.creation.icosphere(2).apply_scale(shape.half_size)
