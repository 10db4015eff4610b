"""The embedded back end: batched ray casting with MuJoCo Warp, on CPU or CUDA, with no display."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import mujoco
import mujoco_warp
import numpy as np
import warp
from scipy.spatial.transform import Rotation

from perception.formats.bop import Frame, Instance, in_view
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, rigid
from perception.render.warp_masks import Subject, WholeMasks
from perception.render.warp_model import build_model
from perception.scene.assets import Assets
from perception.scene.description import SOLIDS, Capacity, Scene

warp.config.log_level = warp.LOG_WARNING

_MODEL_FIELDS = (
    "geom_size", "mat_rgba", "mat_texid", "mat_texrepeat", "mat_specular", "mat_shininess", "cam_intrinsic",
    "cam_sensorsize", "light_active", "light_castshadow", "light_diffuse", "light_specular", "light_ambient",
)  # fmt: skip
_DATA_FIELDS = ("geom_xpos", "geom_xquat", "cam_xpos", "cam_xmat", "light_xdir")
_PARKED = rigid(translation=np.array([0, 0, -1e4]))  # Beyond the far plane.
_OPENCV_AXES = (1, -1, -1)  # MuJoCo looks down -z, with y up.
_COLOUR_ROLE = int(mujoco.mjtTextureRole.mjTEXROLE_RGB)


@cache
def cuda_devices() -> int:
    # Without a driver Warp's native code prints a warning as it starts, which reads as a fault.
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as silence:
            os.dup2(silence.fileno(), 2)
            return warp.get_cuda_device_count()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _bend_rays(context: Any, field_of_view_deg: float, camera: Camera) -> None:
    """Replaces the rays of the model's own pinhole camera, which say whose pixel each is, with those of `camera`."""
    rays, size = context.ray.numpy(), np.array([camera.width, camera.height])
    focal = camera.height / 2 / np.tan(np.radians(field_of_view_deg) / 2)
    bent = camera.rays(np.rint((size - 1) / 2 + focal * rays[:, :2] / rays[:, 2:] * (-1, 1))) * _OPENCV_AXES
    context.ray.assign((bent / np.linalg.norm(bent, axis=1, keepdims=True)).astype(np.float32))


class WarpRenderer:
    """Scenes may each have their own camera, unless the assets' camera has a distorting lens."""

    def __init__(self, assets: Assets, capacity: Capacity, gpu: int = 0, batch: int | None = None) -> None:
        self._parts, self._capacity = [mesh.part for mesh in assets.part_meshes], capacity
        width, height = capacity.width, capacity.height
        self._device = warp.get_device(f"cuda:{gpu % cuda_devices()}" if cuda_devices() else "cpu")
        pixels_per_launch = 4_000_000 if self._device.is_cuda else 150_000
        self.batch = batch or max(1, pixels_per_launch // (width * height))
        self._shape = (self.batch, height, width)
        self._slots = ["plane", "plane", *SOLIDS * capacity.solids]
        host = build_model(assets, capacity.seats, self._slots, capacity.lights)
        self._own_textures = [
            mujoco.mj_name2id(host, mujoco.mjtObj.mjOBJ_TEXTURE, f"mesh{mesh}") for mesh in range(host.nmesh)
        ]
        # MuJoCo moves a mesh to its own inertial frame.
        turns = Rotation.from_quat(host.mesh_quat, scalar_first=True).as_matrix()
        self._mesh_from_geom = [
            rigid(translation=mesh.part.centre) @ rigid(turn, shift)
            for mesh, turn, shift in zip(assets.meshes, turns, host.mesh_pos, strict=True)
        ]
        lens = assets.camera if assets.camera and any(assets.camera.distortion) else None
        with warp.ScopedDevice(self._device):
            self._model = mujoco_warp.put_model(host, batch_sizes=dict.fromkeys(_MODEL_FIELDS, self.batch))
            self._data = mujoco_warp.make_data(host, nworld=self.batch)
            self._context = mujoco_warp.create_render_context(
                host,
                nworld=self.batch,
                cam_res=(width, height),
                render_rgb=True,
                render_depth=True,
                render_seg=True,
                use_shadows=True,
                use_precomputed_rays=lens is not None,
                enable_backface_culling=False,  # Users' meshes have holes and flipped faces.
            )
            if lens:
                _bend_rays(self._context, host.cam_fovy[0], lens)
            self._whole_masks = WholeMasks(assets.bodies, (height, width), lens)
        self._targets = {name: getattr(self._model, name) for name in _MODEL_FIELDS}
        self._targets |= {name: getattr(self._data, name) for name in _DATA_FIELDS}
        self._values = {name: target.numpy().copy() for name, target in self._targets.items()}

    def draw(self, scenes: Sequence[Scene]) -> list[Frame]:
        batches = (scenes[start : start + self.batch] for start in range(0, len(scenes), self.batch))
        return [frame for batch in batches for frame in self._draw_batch(batch)]

    def _draw_batch(self, scenes: Sequence[Scene]) -> list[Frame]:
        for world, scene in enumerate(scenes):
            values = {name: array[world] for name, array in self._values.items()}
            self._place_geoms(scene, values)
            self._place_camera(scene, values)
            self._place_lights(scene, values)
        self._values["geom_xpos"][len(scenes) :] = _PARKED[:3, 3]
        context, subjects = (
            self._context,
            [it for world, scene in enumerate(scenes) for it in self._subjects(world, scene)],
        )
        with warp.ScopedDevice(self._device):
            for name, target in self._targets.items():
                target.assign(self._values[name])
            mujoco_warp.refit_bvh(self._model, self._data, context)
            mujoco_warp.render(self._model, self._data, context)
            wholes = self._whole_masks(context.seg_data, subjects)
        rgb = context.rgb_data.numpy().view(np.uint8).reshape(*self._shape, 4)
        depth, geoms = (
            context.depth_data.numpy().reshape(self._shape),
            context.seg_data.numpy()[..., 0].reshape(self._shape),
        )
        instances: list[list[Instance]] = [[] for _ in scenes]
        for it, whole in zip(subjects, wholes, strict=True):
            object_id = self._parts[it.part].object_id
            instances[it.world].append(Instance(object_id, it.camera_from_part, whole, geoms[it.world] == it.geom))
        return [
            Frame(
                cv2.cvtColor(rgb[world], cv2.COLOR_BGRA2RGB),
                depth[world].copy(),
                scene.camera,
                in_view(instances[world]),
            )
            for world, scene in enumerate(scenes)
        ]

    def _subjects(self, world: int, scene: Scene) -> list[Subject]:
        camera_from_world = invert(scene.world_from_camera)
        return [
            Subject(world, geom, placed.mesh, scene.camera, camera_from_world @ placed.world_from_mesh)
            for geom, placed in zip(self._capacity.seat(scene), scene.placed, strict=True)
            if placed.mesh < len(self._parts)
        ]

    def _place_geoms(self, scene: Scene, values: dict[str, np.ndarray]) -> None:
        first_shape, seats = len(self._capacity.seats), self._capacity.seat(scene)
        poses, materials = np.tile(_PARKED, (first_shape + len(self._slots), 1, 1)), {}
        for geom, placed in zip(seats, scene.placed, strict=True):
            poses[geom], materials[geom] = placed.world_from_mesh @ self._mesh_from_geom[placed.mesh], placed.material
            if placed.keeps_own_colours:
                materials[geom] = replace(placed.material, texture=self._own_textures[placed.mesh])
        free: list[str | None] = list(self._slots)
        values["geom_size"][first_shape:] = 1e-3
        for shape in scene.shapes:
            slot = free.index(shape.kind)
            geom, free[slot] = first_shape + slot, None
            poses[geom], materials[geom] = shape.world_from_shape, shape.material
            round_sided = shape.kind in ("cylinder", "capsule")  # MuJoCo gives these a radius and a half length.
            values["geom_size"][geom] = shape.half_size[[0, 2, 2]] if round_sided else shape.half_size
        values["geom_xpos"][:] = poses[:, :3, 3]
        values["geom_xquat"][:] = Rotation.from_matrix(poses[:, :3, :3], assume_valid=True).as_quat(scalar_first=True)
        for geom, material in materials.items():
            values["mat_rgba"][geom, :3] = material.colour
            values["mat_texid"][geom, _COLOUR_ROLE] = -1 if material.texture is None else material.texture
            values["mat_texrepeat"][geom] = material.repeat
            values["mat_specular"][geom], values["mat_shininess"][geom] = material.specular, material.shininess

    @staticmethod
    def _place_camera(scene: Scene, values: dict[str, np.ndarray]) -> None:
        camera = scene.camera
        values["cam_xpos"][0] = scene.world_from_camera[:3, 3]
        values["cam_xmat"][0] = scene.world_from_camera[:3, :3] * _OPENCV_AXES
        values["cam_sensorsize"][0] = camera.width, camera.height
        # MuJoCo's principal point is an offset from the middle, with the opposite sign to OpenCV's.
        offset = (camera.width - 1) / 2 - camera.cx, (camera.height - 1) / 2 - camera.cy
        values["cam_intrinsic"][0] = camera.fx, camera.fy, *offset

    @staticmethod
    def _place_lights(scene: Scene, values: dict[str, np.ndarray]) -> None:
        values["light_active"][:] = False
        values["light_active"][0] = True  # It carries the ambient light, even in a scene with no lamp.
        values["light_diffuse"][0] = values["light_specular"][0] = 0
        values["light_ambient"][:] = 0
        values["light_ambient"][0] = scene.ambient
        for index, light in enumerate(scene.lights):
            values["light_active"][index], values["light_castshadow"][index] = True, light.casts_shadow
            values["light_xdir"][index] = light.direction
            values["light_diffuse"][index] = values["light_specular"][index] = light.colour
