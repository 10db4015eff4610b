"""The embedded renderer: batched ray casting with MuJoCo Warp, on the CPU or CUDA, with no display.

One MuJoCo model has a geom for everything that a scene may hold. Each scene of a batch is one of MuJoCo Warp's
"worlds", and is drawn by writing its poses, materials, camera and lights into that world's arrays.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import cv2
import mujoco
import mujoco_warp
import numpy as np
import warp
from scipy.spatial.transform import Rotation

from perception.console import silenced_native_output
from perception.formats.bop import Frame, Instance, in_view
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, rigid, rotation_from_vector
from perception.render.warp_masks import AmodalMaskRenderer, PartInstance
from perception.render.warp_metal import MetalShader
from perception.render.warp_model import build_model, mesh_name
from perception.render.warp_occlusion import ambient_occlusion
from perception.scene.assets import Assets
from perception.scene.description import SOLIDS, Capacity, Material, Scene

warp.config.log_level = warp.LOG_WARNING

# The arrays of MuJoCo's model, and then of its data, that differ from scene to scene.
_MODEL_FIELDS = (
    "geom_size",
    "mat_rgba",
    "mat_texid",
    "mat_texrepeat",
    "mat_specular",
    "mat_shininess",
    "cam_intrinsic",
    "cam_sensorsize",
    "light_active",
    "light_castshadow",
    "light_diffuse",
    "light_specular",
    "light_ambient",
)
_DATA_FIELDS = ("geom_xpos", "geom_xquat", "cam_xpos", "cam_xmat", "light_xdir")

_PIXELS_PER_CUDA_BATCH = 4_000_000
_PIXELS_PER_CPU_BATCH = 150_000
_UNUSED_GEOM_POSE = rigid(translation=np.array([0, 0, -1e4]))  # Beyond the far plane.
_UNUSED_GEOM_SIZE = 1e-3  # Metres.
_FLIP_Y_AND_Z = (1, -1, -1)  # Between OpenCV's camera axes and MuJoCo's, which look down -z with y up.
_RGB_TEXTURE_ROLE = int(mujoco.mjtTextureRole.mjTEXROLE_RGB)
_NO_TEXTURE = -1
_GAMMA = 2.2

_SAMPLE_RADIUS_PIXELS = 0.45
_FIRST_SAMPLE_ANGLE = 0.4  # Radians. Off the axes, so that each sample crosses a level edge at its own height.
_LIGHT_RADIUS = 0.1  # Radians.
_OCCLUSION_RADIUS = 0.3  # Diameters of the part.
_OCCLUSION_GAIN = 2.5  # The image shows only some of what hides the sky.
_MIN_OCCLUDED_LIGHT = 0.1

_WorldArrays = dict[str, np.ndarray]
"""By MuJoCo's field name, writable views of the values of one world."""


@cache
def cuda_devices() -> int:
    """The number of CUDA devices that Warp can use."""
    # Without a driver, Warp's native code prints a warning as it starts, which reads as a fault.
    with silenced_native_output():
        return warp.get_cuda_device_count()


class WarpRenderer:
    """Draws scenes with RGB, depth, and each part's visible and amodal masks.

    Each scene may have its own intrinsics, unless the assets' camera has lens distortion. Then all use that camera.

    Args:
        assets: The meshes and textures that scenes refer to.
        capacity: The image size, and the most that any scene will hold.
        gpu: The CUDA device, modulo the number of them. Without any, the CPU is used.
        batch: How many scenes are drawn at once. The default suits the device and the image size.
    """

    def __init__(self, assets: Assets, capacity: Capacity, gpu: int = 0, batch: int | None = None) -> None:
        self._parts = [mesh.part for mesh in assets.part_meshes]
        self._assets = assets
        self._capacity = capacity
        self._device = warp.get_device(f"cuda:{gpu % cuda_devices()}" if cuda_devices() else "cpu")
        pixels_per_batch = _PIXELS_PER_CUDA_BATCH if self._device.is_cuda else _PIXELS_PER_CPU_BATCH
        self.batch = batch or max(1, pixels_per_batch // (capacity.width * capacity.height))

        # The ground, the backdrop, and then the clutter.
        self._shape_kinds = ["plane", "plane", *SOLIDS * capacity.solids]
        host_model = build_model(assets, capacity.mesh_slots, self._shape_kinds, capacity.lights)
        self._mesh_texture_ids = [
            mujoco.mj_name2id(host_model, mujoco.mjtObj.mjOBJ_TEXTURE, mesh_name(index))
            for index in range(host_model.nmesh)
        ]
        self._mesh_from_geom = _mesh_from_geom_transforms(host_model, assets)

        distorted_camera = assets.camera if assets.camera and any(assets.camera.distortion) else None
        with warp.ScopedDevice(self._device):
            self._model = mujoco_warp.put_model(host_model, batch_sizes=dict.fromkeys(_MODEL_FIELDS, self.batch))
            self._data = mujoco_warp.make_data(host_model, nworld=self.batch)
            self._context = self._create_render_context(host_model, distorted_camera)
            self._amodal_masks = AmodalMaskRenderer(assets.bodies, (capacity.height, capacity.width), distorted_camera)

        self._device_arrays = {name: getattr(self._model, name) for name in _MODEL_FIELDS}
        self._device_arrays |= {name: getattr(self._data, name) for name in _DATA_FIELDS}
        self._host_arrays = {name: array.numpy().copy() for name, array in self._device_arrays.items()}

    def _create_render_context(
        self, host_model: mujoco.MjModel, distorted_camera: Camera | None
    ) -> mujoco_warp.RenderContext:
        context = mujoco_warp.create_render_context(
            host_model,
            nworld=self.batch,
            cam_res=(self._capacity.width, self._capacity.height),
            render_rgb=True,
            render_depth=True,
            render_seg=True,
            use_shadows=True,
            use_precomputed_rays=distorted_camera is not None,
            enable_backface_culling=False,  # Users' meshes have holes and flipped faces.
        )
        if distorted_camera:
            _distort_rays(context, host_model.cam_fovy[0], distorted_camera)
        return context

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        frames = []
        for start in range(0, len(scenes), self.batch):
            frames += self._draw_batch(scenes[start : start + self.batch])
        return frames

    def _draw_batch(self, scenes: Sequence[Scene]) -> list[Frame]:
        part_instances = []
        for world, scene in enumerate(scenes):
            arrays = self._world_arrays(world)
            self._set_geoms(scene, arrays)
            _set_camera(scene, arrays)
            _set_lights(scene, arrays)
            part_instances += self._part_instances(world, scene)
        # The worlds that a short batch leaves over are drawn too, and cost least when they are empty.
        self._host_arrays["geom_xpos"][len(scenes) :] = _UNUSED_GEOM_POSE[:3, 3]

        with warp.ScopedDevice(self._device):
            for name, device_array in self._device_arrays.items():
                device_array.assign(self._host_arrays[name])
            mujoco_warp.refit_bvh(self._model, self._data, self._context)
            mujoco_warp.render(self._model, self._data, self._context)
            amodal_masks = self._amodal_masks.render(self._context.seg_data, part_instances)
            frames = self._read_frames(scenes, part_instances, amodal_masks)
            if any(scene.samples > 1 for scene in scenes):
                frames = self._antialias(scenes, frames)
            return [self._with_ambient_occlusion(frame, scene) for frame, scene in zip(frames, scenes, strict=True)]

    def _world_arrays(self, world: int) -> _WorldArrays:
        return {name: array[world] for name, array in self._host_arrays.items()}

    def _antialias(self, scenes: Sequence[Scene], frames: Sequence[Frame]) -> list[Frame]:
        """Draws the scenes again with the camera and the lights turned a little, and averages in linear light."""
        sums = [(frame.rgb / np.float32(255)) ** _GAMMA for frame in frames]
        for sample in range(1, max(scene.samples for scene in scenes)):
            jittered = [_jittered(scene, sample) for scene in scenes]
            for world, scene in enumerate(jittered):
                _set_camera(scene, self._world_arrays(world))
                _set_lights(scene, self._world_arrays(world))
            for name in ("cam_xmat", "light_xdir"):
                self._device_arrays[name].assign(self._host_arrays[name])
            mujoco_warp.render(self._model, self._data, self._context)
            for world, rgb in enumerate(self._read_colours(jittered)):
                if sample < scenes[world].samples:
                    sums[world] += (rgb / np.float32(255)) ** _GAMMA
        return [
            replace(frame, rgb=np.rint(255 * (total / scene.samples) ** (1 / _GAMMA)).astype(np.uint8))
            for frame, scene, total in zip(frames, scenes, sums, strict=True)
        ]

    def _with_ambient_occlusion(self, frame: Frame, scene: Scene) -> Frame:
        if not scene.ambient_occlusion:
            return frame
        radius = _OCCLUSION_RADIUS * self._parts[0].diameter
        occlusion = cv2.blur(ambient_occlusion(frame.depth, scene.camera, radius), (3, 3))
        light = (1 - scene.ambient_occlusion * _OCCLUSION_GAIN * occlusion).clip(_MIN_OCCLUDED_LIGHT, 1)
        gains = cv2.cvtColor(light ** (1 / _GAMMA), cv2.COLOR_GRAY2RGB)
        return replace(frame, rgb=cv2.multiply(frame.rgb, gains, dtype=cv2.CV_8U))

    def _read_frames(
        self, scenes: Sequence[Scene], part_instances: Sequence[PartInstance], amodal_masks: np.ndarray
    ) -> list[Frame]:
        """Copies the batch that was just drawn out of the render context."""
        shape = (self.batch, self._capacity.height, self._capacity.width)
        depth = self._context.depth_data.numpy().reshape(shape)
        geom_ids = self._context.seg_data.numpy()[..., 0].reshape(shape)

        labels_by_world: list[list[Instance]] = [[] for _ in scenes]
        for instance, amodal_mask in zip(part_instances, amodal_masks, strict=True):
            object_id = self._parts[instance.part_index].object_id
            visible_mask = geom_ids[instance.world] == instance.geom
            label = Instance(object_id, instance.camera_from_part, amodal_mask, visible_mask)
            labels_by_world[instance.world].append(label)

        return [
            Frame(rgb, depth[world].copy(), scenes[world].camera, in_view(labels_by_world[world]))
            for world, rgb in enumerate(self._read_colours(scenes))
        ]

    def _read_colours(self, scenes: Sequence[Scene]) -> list[np.ndarray]:
        """The images (H, W, 3) uint8 RGB that were just drawn, with their metal shaded."""
        shape = (self.batch, self._capacity.height, self._capacity.width)
        bgra = self._context.rgb_data.numpy().view(np.uint8).reshape(*shape, 4)
        geom_ids = self._context.seg_data.numpy()[..., 0].reshape(shape)
        depth = self._context.depth_data.numpy().reshape(shape)
        images = []
        for world, scene in enumerate(scenes):
            rgb = cv2.cvtColor(bgra[world], cv2.COLOR_BGRA2RGB)
            if metals := self._metals(scene):
                parts = self._part_instances(world, scene)
                self._metal_shader.shade(rgb, geom_ids[world], depth[world], scene, metals, parts)
            images.append(rgb)
        return images

    def _metals(self, scene: Scene) -> dict[int, Material]:
        """The scene's metal materials, by geom."""
        geoms = [*self._capacity.assign_slots(scene), *self._shape_geoms(scene)]
        materials = [placed.material for placed in scene.placed] + [shape.material for shape in scene.shapes]
        return {geom: material for geom, material in zip(geoms, materials, strict=True) if material.is_metal}

    def _shape_geoms(self, scene: Scene) -> list[int]:
        """Gives each of the scene's shapes a geom of its kind."""
        free_slots: list[str | None] = list(self._shape_kinds)
        geoms = []
        for shape in scene.shapes:
            slot = free_slots.index(shape.kind)
            free_slots[slot] = None
            geoms.append(len(self._capacity.mesh_slots) + slot)
        return geoms

    @cached_property
    def _metal_shader(self) -> MetalShader:
        return MetalShader(self._assets)

    def _part_instances(self, world: int, scene: Scene) -> list[PartInstance]:
        """The scene's meshes that get labels, which leaves out the robot's links."""
        camera_from_world = invert(scene.world_from_camera)
        return [
            PartInstance(world, geom, placed.mesh, scene.camera, camera_from_world @ placed.world_from_mesh)
            for geom, placed in zip(self._capacity.assign_slots(scene), scene.placed, strict=True)
            if placed.mesh < len(self._parts)
        ]

    def _set_geoms(self, scene: Scene, arrays: _WorldArrays) -> None:
        """Gives each of the scene's meshes and shapes a geom, and moves the other geoms out of view."""
        first_shape_geom = len(self._capacity.mesh_slots)
        geom_count = first_shape_geom + len(self._shape_kinds)
        world_from_geom = np.tile(_UNUSED_GEOM_POSE, (geom_count, 1, 1))

        for geom, placed in zip(self._capacity.assign_slots(scene), scene.placed, strict=True):
            world_from_geom[geom] = placed.world_from_mesh @ self._mesh_from_geom[placed.mesh]
            material = placed.material
            if placed.keeps_own_colours:
                material = replace(material, texture=self._mesh_texture_ids[placed.mesh])
            _set_material(geom, material, arrays)

        arrays["geom_size"][first_shape_geom:] = _UNUSED_GEOM_SIZE
        for geom, shape in zip(self._shape_geoms(scene), scene.shapes, strict=True):
            world_from_geom[geom] = shape.world_from_shape
            _set_material(geom, shape.material, arrays)
            if shape.kind in ("cylinder", "capsule"):  # MuJoCo gives these a radius and a half length.
                arrays["geom_size"][geom] = shape.half_size[[0, 2, 2]]
            else:
                arrays["geom_size"][geom] = shape.half_size

        rotations = Rotation.from_matrix(world_from_geom[:, :3, :3], assume_valid=True)
        arrays["geom_xpos"][:] = world_from_geom[:, :3, 3]
        arrays["geom_xquat"][:] = rotations.as_quat(scalar_first=True)


def _jittered(scene: Scene, sample: int) -> Scene:
    """The scene for one of a pixel's samples. They lie on a circle about its centre, where the first one is."""
    angle = 2 * np.pi * sample / max(scene.samples - 1, 1) + _FIRST_SAMPLE_ANGLE
    # A single further sample could only move the image away from its labels, so it softens the shadows alone.
    radius_pixels = _SAMPLE_RADIUS_PIXELS if scene.samples > 2 else 0
    axis = np.array([np.cos(angle), np.sin(angle), 0])
    camera_turn = rigid(rotation_from_vector(axis * radius_pixels / scene.camera.fx))
    light_turn = rotation_from_vector(axis * _LIGHT_RADIUS)
    lights = [replace(light, direction=light_turn @ light.direction) for light in scene.lights]
    return replace(scene, world_from_camera=scene.world_from_camera @ camera_turn, lights=lights)


def _set_material(geom: int, material: Material, arrays: _WorldArrays) -> None:
    arrays["mat_rgba"][geom, :3] = material.colour
    arrays["mat_texid"][geom, _RGB_TEXTURE_ROLE] = _NO_TEXTURE if material.texture is None else material.texture
    arrays["mat_texrepeat"][geom] = material.repeat
    arrays["mat_specular"][geom] = material.specular
    arrays["mat_shininess"][geom] = material.shininess


def _set_camera(scene: Scene, arrays: _WorldArrays) -> None:
    camera = scene.camera
    arrays["cam_xpos"][0] = scene.world_from_camera[:3, 3]
    arrays["cam_xmat"][0] = scene.world_from_camera[:3, :3] * _FLIP_Y_AND_Z
    arrays["cam_sensorsize"][0] = (camera.width, camera.height)
    # MuJoCo's principal point is an offset from the middle, with the opposite sign to OpenCV's.
    offset_x = (camera.width - 1) / 2 - camera.cx
    offset_y = (camera.height - 1) / 2 - camera.cy
    arrays["cam_intrinsic"][0] = (camera.fx, camera.fy, offset_x, offset_y)


def _set_lights(scene: Scene, arrays: _WorldArrays) -> None:
    arrays["light_active"][:] = False
    arrays["light_ambient"][:] = 0

    # The first light carries the ambient term, so it is active even in a scene that has no lights.
    arrays["light_active"][0] = True
    arrays["light_ambient"][0] = scene.ambient
    arrays["light_diffuse"][0] = 0
    arrays["light_specular"][0] = 0

    for index, light in enumerate(scene.lights):
        arrays["light_active"][index] = True
        arrays["light_castshadow"][index] = light.casts_shadow
        arrays["light_xdir"][index] = light.direction
        arrays["light_diffuse"][index] = light.colour
        arrays["light_specular"][index] = light.colour


def _mesh_from_geom_transforms(host_model: mujoco.MjModel, assets: Assets) -> list[np.ndarray]:
    """(4, 4) for each mesh. `build_model` centres a mesh, and MuJoCo then moves it to its inertial frame."""
    rotations = Rotation.from_quat(host_model.mesh_quat, scalar_first=True).as_matrix()
    return [
        rigid(translation=mesh.part.centre) @ rigid(rotation, translation)
        for mesh, rotation, translation in zip(assets.meshes, rotations, host_model.mesh_pos, strict=True)
    ]


def _distort_rays(context: mujoco_warp.RenderContext, vertical_fov_deg: float, camera: Camera) -> None:
    """Replaces the context's rays, which are those of the model's pinhole camera, with those of `camera`."""
    # Projecting the pinhole rays says which pixel each belongs to, in whatever order MuJoCo Warp keeps them.
    pinhole_rays = context.ray.numpy()
    focal_length = camera.height / 2 / np.tan(np.radians(vertical_fov_deg) / 2)
    image_centre = (np.array([camera.width, camera.height]) - 1) / 2
    pixels = np.rint(image_centre + focal_length * pinhole_rays[:, :2] / pinhole_rays[:, 2:] * (-1, 1))

    rays = camera.rays(pixels) * _FLIP_Y_AND_Z
    unit_rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    context.ray.assign(unit_rays.astype(np.float32))
