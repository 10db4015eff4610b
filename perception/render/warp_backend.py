"""The embedded back end: batched ray casting with MuJoCo Warp, on CPU or CUDA, with no display."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import mujoco
import mujoco_warp
import numpy as np
import warp
from scipy.spatial.transform import Rotation

from perception.formats.bop import Frame, Instance
from perception.geometry.poses import invert, rigid
from perception.render.warp_model import PART_GROUP, build_model
from perception.scene.assets import Assets
from perception.scene.description import SOLIDS, Scene

warp.config.log_level = warp.LOG_WARNING

_MODEL_FIELDS = (
    "geom_size", "mat_rgba", "mat_texid", "mat_texrepeat", "mat_specular", "mat_shininess", "cam_intrinsic",
    "cam_sensorsize", "light_active", "light_castshadow", "light_diffuse", "light_specular", "light_ambient",
)  # fmt: skip
_DATA_FIELDS = ("geom_xpos", "geom_xquat", "cam_xpos", "cam_xmat", "light_xdir")
_PARKED = rigid(translation=np.array([0, 0, -1e4]))  # Beyond the far plane.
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


class WarpRenderer:
    """Draws scenes of one image size, with at most `solids` shapes of each kind and `lights` lights."""

    def __init__(
        self, assets: Assets, width: int, height: int, solids: int, lights: int, gpu: int = 0, batch: int | None = None
    ) -> None:
        self._part = assets.mesh.part
        self._own_texture = len(assets.textures)
        self._shape = (height, width)
        self._device = warp.get_device(f"cuda:{gpu % cuda_devices()}" if cuda_devices() else "cpu")
        pixels_per_launch = 4_000_000 if self._device.is_cuda else 75_000
        self.batch = batch or max(1, pixels_per_launch // (width * height))
        self._slots = ["plane", "plane", *SOLIDS * solids]
        host = build_model(assets, self._slots, lights)
        # MuJoCo moves a mesh to its own inertial frame.
        own_frame = rigid(Rotation.from_quat(host.mesh_quat[0], scalar_first=True).as_matrix(), host.mesh_pos[0])
        self._part_from_geom = rigid(translation=self._part.centre) @ own_frame
        with warp.ScopedDevice(self._device):
            self._model = mujoco_warp.put_model(host, batch_sizes=dict.fromkeys(_MODEL_FIELDS, self.batch))
            self._data = mujoco_warp.make_data(host, nworld=self.batch)
            common = {
                "nworld": self.batch,
                "cam_res": (width, height),
                "use_precomputed_rays": False,
                "enable_backface_culling": False,  # Users' meshes have holes and flipped faces.
                "render_seg": True,
            }
            self._everything = mujoco_warp.create_render_context(
                host, render_rgb=True, render_depth=True, use_shadows=True, **common
            )
            self._part_alone = mujoco_warp.create_render_context(
                host,
                render_rgb=False,
                render_depth=False,
                use_textures=False,
                enabled_geom_groups=[PART_GROUP],
                **common,
            )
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
        with warp.ScopedDevice(self._device):
            for name, target in self._targets.items():
                target.assign(self._values[name])
            for context in (self._everything, self._part_alone):
                mujoco_warp.refit_bvh(self._model, self._data, context)
                mujoco_warp.render(self._model, self._data, context)
        shape = (self.batch, *self._shape)
        rgb = self._everything.rgb_data.numpy().view(np.uint8).reshape(*shape, 4)[..., 2::-1]
        depth = self._everything.depth_data.numpy().reshape(shape)
        visible = self._everything.seg_data.numpy()[..., 0].reshape(shape) == 0
        whole = self._part_alone.seg_data.numpy()[..., 0].reshape(shape) == 0
        frames = []
        for world, scene in enumerate(scenes):
            instances = []
            if scene.world_from_part is not None:
                pose = invert(scene.world_from_camera) @ scene.world_from_part
                instances.append(Instance(self._part.object_id, pose, whole[world] | visible[world], visible[world]))
            frames.append(Frame(rgb[world].copy(), depth[world].copy(), scene.camera, instances))
        return frames

    def _place_geoms(self, scene: Scene, values: dict[str, np.ndarray]) -> None:
        poses = np.tile(_PARKED, (1 + len(self._slots), 1, 1))
        if scene.world_from_part is not None:
            poses[0] = scene.world_from_part @ self._part_from_geom
        materials = {0: scene.part_material}
        free: list[str | None] = list(self._slots)
        values["geom_size"][1:] = 1e-3
        for shape in scene.shapes:
            geom = free.index(shape.kind) + 1
            free[geom - 1] = None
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
        if scene.keeps_own_colours:
            values["mat_texid"][0, _COLOUR_ROLE] = self._own_texture

    @staticmethod
    def _place_camera(scene: Scene, values: dict[str, np.ndarray]) -> None:
        camera = scene.camera
        values["cam_xpos"][0] = scene.world_from_camera[:3, 3]
        values["cam_xmat"][0] = scene.world_from_camera[:3, :3] * (1, -1, -1)  # MuJoCo looks down -z, with y up.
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
