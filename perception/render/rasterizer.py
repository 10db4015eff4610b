"""Draws batches of small whole frames with Warp kernels, on the CPU or CUDA.

Learning from pixels is limited by the frame rate, and on a CPU rasterizing is many times faster than the ray casting
of `warp_renderer`. It draws the same `Scene`, without capsules and lens distortion.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import warp

from perception.errors import require
from perception.render import raster_kernels as kernels
from perception.render.raster_library import NO_TEXTURE, MeshEntry, build_library, unit_shapes
from perception.render.warp_renderer import cuda_devices
from perception.scene.assets import Assets
from perception.scene.description import Material, Scene, Sphere

_SHADOW_MAP_SIDE = 192  # Texels.
_SHADOW_DEPTH_RANGE = 4  # Radii of the shadowed sphere, to each side of its centre along the light.
# The buffers of a launch should fit in a CPU's cache, and should fill a GPU.
_SAMPLES_PER_CPU_LAUNCH = 400_000
_SAMPLES_PER_CUDA_LAUNCH = 50_000_000


class Label(IntEnum):
    """The values of `Images.labels`."""

    BACKGROUND = 0
    PART = 1
    ARM = 2


@dataclass
class PackedScenes:
    """N scenes without their cameras, as arrays. Between frames, only the poses of their meshes need to be written."""

    instances: np.ndarray
    """(N, slots) of the type `raster_kernels.Instance`. A scene's `placed` come first, and then its `shapes`."""
    lights: np.ndarray
    """(N, lights) of the type `raster_kernels.Light`."""
    ambient: np.ndarray
    """(N, 3)"""
    has_shadows: np.ndarray
    """(N,) bool"""

    def select(self, indices: np.ndarray) -> "PackedScenes":
        """A copy of the scenes at `indices` (n,)."""
        return PackedScenes(
            self.instances[indices], self.lights[indices], self.ambient[indices], self.has_shadows[indices]
        )

    def assign(self, indices: np.ndarray, scenes: "PackedScenes") -> None:
        self.instances[indices] = scenes.instances
        self.lights[indices] = scenes.lights
        self.ambient[indices] = scenes.ambient
        self.has_shadows[indices] = scenes.has_shadows


class Cameras(NamedTuple):
    """One pinhole camera for each of N scenes."""

    matrices: np.ndarray
    """(N, 3, 3) the intrinsic matrices."""
    world_from_camera: np.ndarray
    """(N, 4, 4)"""
    width: int
    height: int

    def enlarged(self, factor: int) -> "Cameras":
        """The same views, with `factor` times the pixels along each side."""
        offset = (factor - 1) / 2
        scaling = np.array([[factor, 0, offset], [0, factor, offset], [0, 0, 1]])
        return Cameras(scaling @ self.matrices, self.world_from_camera, self.width * factor, self.height * factor)


class Images(NamedTuple):
    rgba: np.ndarray
    """(N, H, W, 4) uint8. Alpha is the part of the pixel that the scene covers, and RGB is premultiplied by it."""
    depth: np.ndarray
    """(N, H, W) float32 metres along z, and 0 where there is nothing."""
    labels: np.ndarray
    """(N, H, W) uint8, the `Label` of what is visible."""


class Rasterizer:
    """Draws RGB, depth and labels. The first light may cast shadows, and planes cast none.

    Args:
        assets: The meshes and textures that scenes refer to.
        shadowed: The part of the world in which shadows are drawn. A smaller one gets sharper shadows.
        gpu: The CUDA device, modulo the number of them. Without any, the CPU is used.
    """

    def __init__(self, assets: Assets, shadowed: Sphere, gpu: int = 0) -> None:
        self._device = warp.get_device(f"cuda:{gpu % cuda_devices()}" if cuda_devices() else "cpu")
        self._shadowed = shadowed
        self._labels = [Label.PART] * len(assets.bodies) + [Label.ARM] * len(assets.links)
        self._labels += [Label.BACKGROUND] * len(assets.objects)
        for mesh in assets.meshes:
            face_count = len(mesh.part.faces)
            require(face_count < 2**kernels.FACE_BITS, f"A mesh has {face_count:,} triangles. Simplify it.")

        shapes = unit_shapes()
        with warp.ScopedDevice(self._device):
            self._library, entries = build_library([*assets.meshes, *shapes.values()], assets.textures)
        self._meshes = entries[: len(assets.meshes)]
        self._shapes = dict(zip(shapes, entries[len(assets.meshes) :], strict=True))
        self._mesh_centres = np.array([mesh.centre for mesh in self._meshes])
        self._buffers: dict[tuple[int, int], tuple[warp.array, warp.array]] = {}

    def allocate(self, count: int, slots: int, lights: int) -> PackedScenes:
        """Empty scenes, with room for `slots` meshes and shapes each."""
        max_slots = 2**kernels.INSTANCE_BITS - 1
        require(slots <= max_slots, f"A scene has {slots} links and shapes. Use fewer distractors, for {max_slots}.")
        return PackedScenes(
            instances=kernels.zeros((count, slots), kernels.Instance),
            lights=kernels.zeros((count, lights), kernels.Light),
            ambient=np.zeros((count, 3)),
            has_shadows=np.zeros(count, bool),
        )

    def pack(self, scenes: Sequence[Scene], slots: int, lights: int) -> PackedScenes:
        packed = self.allocate(len(scenes), slots, lights)
        for index, scene in enumerate(scenes):
            rows = self._instance_rows(scene)
            packed.instances[index, : len(rows)] = rows
            packed.lights[index, : len(scene.lights)] = [(-light.direction, light.colour) for light in scene.lights]
            packed.ambient[index] = scene.ambient
            packed.has_shadows[index] = any(light.casts_shadow for light in scene.lights[:1])
        return packed

    def move_meshes(self, scenes: PackedScenes, world_from_mesh: np.ndarray) -> None:
        """Sets the poses (N, meshes, 4, 4) in scenes whose `placed` were all the assets' meshes, in order."""
        rotations = world_from_mesh[..., :3, :3]
        placed = scenes.instances[:, : len(self._meshes)]
        placed["rotation"] = rotations
        placed["position"] = world_from_mesh[..., :3, 3] + (rotations @ self._mesh_centres[..., None])[..., 0]

    def draw(self, scenes: PackedScenes, cameras: Cameras, supersample: int = 1) -> Images:
        """A pixel's colour is the mean of `supersample` squared samples. Its label is that of the middle one."""
        count, slots = scenes.instances.shape
        shape = (count, cameras.height, cameras.width)
        with warp.ScopedDevice(self._device):
            instances = warp.array(scenes.instances, kernels.Instance)
            lights = warp.array(scenes.lights, kernels.Light)
            views = warp.array(self._views(scenes, cameras), kernels.View)
            projections = warp.array(_camera_projections(cameras.enlarged(supersample)), warp.mat44)
            shadow_projections = warp.array(self._shadow_projections(scenes), warp.mat44)
            outputs = [warp.empty(shape, warp.vec4ub), warp.zeros(shape, float), warp.zeros(shape, warp.uint8)]

            height = cameras.height * supersample
            width = cameras.width * supersample
            max_samples = _SAMPLES_PER_CUDA_LAUNCH if self._device.is_cuda else _SAMPLES_PER_CPU_LAUNCH
            per_launch = max(1, max_samples // (height * width + _SHADOW_MAP_SIDE**2))
            for first in range(0, count, per_launch):
                images = min(per_launch, count - first)
                buffers, shadow_maps = self._cleared_buffers(images, height, width)
                corners = self._library.corners
                camera_pass = [corners, instances, projections, kernels.ALL_FACES, first, buffers]
                shadow_pass = [corners, instances, shadow_projections, kernels.SHADOW_CASTERS, first, shadow_maps]
                shading = [self._library, instances, views, lights, shadow_projections, shadow_maps, buffers]
                warp.launch(kernels.rasterize, (images, slots), camera_pass)
                warp.launch(kernels.rasterize, (images, slots), shadow_pass)
                warp.launch(kernels.shade, (images, cameras.height), [*shading, supersample, first], outputs)
        return Images(*(output.numpy() for output in outputs))

    def _cleared_buffers(self, images: int, height: int, width: int) -> tuple[warp.array, warp.array]:
        """The visibility buffers and the shadow maps of one launch. They are kept, since allocating them is slow."""
        key = (height, width)
        if key not in self._buffers or len(self._buffers[key][0]) < images:
            self._buffers[key] = (
                warp.empty((images, height, width), warp.int64),
                warp.empty((images, _SHADOW_MAP_SIDE, _SHADOW_MAP_SIDE), warp.int64),
            )
        for buffer in self._buffers[key]:
            buffer.zero_()
        return self._buffers[key]

    def _instance_rows(self, scene: Scene) -> list[tuple]:
        rows = []
        for placed in scene.placed:
            mesh = self._meshes[placed.mesh]
            rotation = placed.world_from_mesh[:3, :3]
            position = placed.world_from_mesh[:3, 3] + rotation @ mesh.centre
            label = self._labels[placed.mesh]
            geometry = (rotation, position, np.ones(3), mesh.first_face, mesh.face_count, label, True)
            rows.append(geometry + _material_fields(placed.material, mesh, placed.keeps_own_colours))
        for shape in scene.shapes:
            mesh = self._shapes[shape.kind]
            pose = shape.world_from_shape
            scale = shape.half_size[[0, 0, 2]] if shape.kind == "cylinder" else shape.half_size
            label = Label.BACKGROUND
            casts_shadow = shape.kind != "plane"
            geometry = (pose[:3, :3], pose[:3, 3], scale, mesh.first_face, mesh.face_count, label, casts_shadow)
            rows.append(geometry + _material_fields(shape.material, mesh, keeps_own_colours=False))
        return rows

    @property
    def _shadow_texel(self) -> float:
        return 2 * self._shadowed.radius / _SHADOW_MAP_SIDE

    def _views(self, scenes: PackedScenes, cameras: Cameras) -> np.ndarray:
        views = kernels.zeros(len(scenes.ambient), kernels.View)
        views["position"] = cameras.world_from_camera[:, :3, 3]
        views["ray_from_pixel"] = cameras.world_from_camera[:, :3, :3] @ np.linalg.inv(cameras.matrices)
        views["ambient"] = scenes.ambient
        views["shadow_texel"] = self._shadow_texel * scenes.has_shadows
        return views

    def _shadow_projections(self, scenes: PackedScenes) -> np.ndarray:
        """(N, 4, 4) orthographic, along the first light. It is all zeros, which draws nothing, without shadows."""
        towards = scenes.lights["towards"][:, 0]
        azimuth = np.arctan2(towards[:, 1], towards[:, 0])
        across = np.stack([-np.sin(azimuth), np.cos(azimuth), np.zeros_like(azimuth)], axis=1)
        projections = np.zeros((len(towards), 4, 4))
        projections[:, 0, :3] = across / self._shadow_texel
        projections[:, 1, :3] = np.cross(towards, across) / self._shadow_texel
        projections[:, 3, :3] = towards
        at_centre = (_SHADOW_MAP_SIDE / 2, _SHADOW_MAP_SIDE / 2, 1, _SHADOW_DEPTH_RANGE * self._shadowed.radius)
        projections[:, :, 3] = at_centre - projections[:, :, :3] @ self._shadowed.centre
        return projections * scenes.has_shadows[:, None, None]


def cameras_of(scenes: Sequence[Scene]) -> Cameras:
    """The scenes' own cameras, which must have one size."""
    first = scenes[0].camera
    matrices = np.array([scene.camera.matrix for scene in scenes])
    return Cameras(matrices, np.array([scene.world_from_camera for scene in scenes]), first.width, first.height)


def _material_fields(material: Material, mesh: MeshEntry, keeps_own_colours: bool) -> tuple:
    """The fields of `raster_kernels.Instance` from `colour` on."""
    texture = NO_TEXTURE if material.texture is None else material.texture
    if keeps_own_colours:
        texture = mesh.own_texture
    return material.colour, keeps_own_colours, texture, material.repeat, material.specular, material.shininess


def _camera_projections(cameras: Cameras) -> np.ndarray:
    """(N, 4, 4) from the world to the homogeneous pixel coordinates. The closeness is the inverse depth."""
    projections = np.linalg.inv(cameras.world_from_camera)
    projections[:, :3] = cameras.matrices @ projections[:, :3]
    return projections
