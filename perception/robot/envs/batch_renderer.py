"""Draws the cameras of many copies of a workcell in batches, each copy with its own appearance and camera error.

In array shapes, n is the number of environments in a call, J that of the driven joints, and C that of the cameras.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.formats.workcell_labels import WorkcellCamera
from perception.geometry.camera import Camera
from perception.geometry.views import SIZE_MULTIPLE
from perception.render.lens import Lens
from perception.render.rasterizer import Cameras, Label, PackedScenes, Rasterizer
from perception.render.workcell_appearance import (
    held_out_enlargement,
    held_out_images,
    resolved_config,
    workcell_textures,
)
from perception.robot.envs.workcell_state import WorkcellPoses, part_centres
from perception.robot.model.workcell import Workcell
from perception.robot.sim.world import random_directions
from perception.scene.assets import Assets
from perception.scene.config import SceneConfig
from perception.scene.description import Scene, Sphere
from perception.scene.robot import make_robot
from perception.scene.simplify import simplified
from perception.scene.workcell import Viewpoint, WorkcellGeometry, WorkcellSampler

_MESH_TOLERANCE = 0.6  # Pixels by which simplifying may move the surface of a mesh.
_SHADOW_MARGIN = 4  # Diameters around the region in which shadows are drawn.


class CameraImages(NamedTuple):
    """What one camera sees in n environments."""

    rgb: np.ndarray
    """(n, H, W, 3) uint8"""
    depth: np.ndarray
    """(n, H, W) float32 metres along z, and 0 where there is none."""
    labels: np.ndarray
    """(n, H, W) uint8, the `rasterizer.Label` of what is visible."""


def frame_size(camera: Camera, width: int) -> tuple[int, int]:
    """`width`, and the height nearest to the camera's aspect ratio that is a multiple of 16."""
    height = round(width * camera.height / camera.width / SIZE_MULTIPLE) * SIZE_MULTIPLE
    return width, max(height, SIZE_MULTIPLE)


def cameras_at(workcell: Workcell, size: tuple[int, int]) -> list[WorkcellCamera]:
    """The workcell's cameras, with intrinsics for images of a width and a height."""
    return [replace(mounted, camera=mounted.camera.resized(*size)) for mounted in workcell.cameras]


class BatchRenderer:
    """Renders the arm, the part, the task's objects and their surroundings. Clutter is rendered, but has no collisions.

    Args:
        workcell: What to draw.
        scene_config: The appearance, normally that of the encoder's dataset. None is the held-out simulated camera.
        num_envs: The number of environments. Each must be `reset` before it is rendered.
        rng: For the textures, and the held-out camera's noise.
        size: The images' width and height. The default is that of a dataset with this `scene_config`.
        backgrounds: (H, W, 3) uint8 RGB images of camera 0, in place of all but the arm and the part.
        background_prob: The probability that an episode has one of them.
        draws_part: False leaves the part out, for backgrounds that show it.
        draws_arm: False leaves the arm out.
        gpu: The CUDA device, if there are any.
    """

    def __init__(
        self,
        workcell: Workcell,
        scene_config: SceneConfig | None,
        num_envs: int,
        rng: np.random.Generator,
        *,
        size: tuple[int, int] | None = None,
        backgrounds: Sequence[np.ndarray] = (),
        background_prob: float = 1.0,
        draws_part: bool = True,
        draws_arm: bool = True,
        gpu: int = 0,
    ) -> None:
        config = resolved_config(scene_config)
        self.workcell = workcell
        self.size = size or frame_size(workcell.camera, config.pixels.width)
        self.cameras = cameras_at(workcell, self.size)
        """As they are calibrated, without the episodes' errors."""
        self._ranges = config.pixels
        self._rng = rng
        self._draws_part = draws_part
        self._backgrounds = np.array([cv2.resize(rgb, self.size, interpolation=cv2.INTER_AREA) for rgb in backgrounds])
        self._background_prob = background_prob
        self._lenses = [Lens(mounted.camera) for mounted in self.cameras]

        arm = workcell.arm
        self._link_bodies = list(arm.links) if draws_arm else []
        self._arm_data = mujoco.MjData(arm.model)
        geometry = self._geometry()
        self.assets = self._assets(config, geometry, rng)
        self._sampler = WorkcellSampler(config, self.assets, geometry)
        self.radius = self._sampler.radius
        """Metres from the region's centre, within which the cameras and the arm lie."""
        self._rasterizer = Rasterizer(self.assets, _shadowed_sphere(workcell), gpu)

        self._scenes = self._rasterizer.allocate(num_envs, self._sampler.slots, self._sampler.lights)
        self._camera_errors = np.tile(np.eye(4), (num_envs, len(self.cameras), 1, 1))
        self._focal_scales = np.ones((num_envs, len(self.cameras)))
        self._background_ids = np.full(num_envs, -1)

    def reset(
        self,
        env_ids: np.ndarray,
        base_from_part: np.ndarray,
        rng: np.random.Generator,
        background_ids: np.ndarray | None = None,
        min_camera_errors: np.ndarray | None = None,
    ) -> None:
        """Samples the appearance and the cameras' errors of new episodes.

        Args:
            env_ids: (n,)
            base_from_part: (n, 4, 4) where the part starts. Clutter is kept clear of it.
            rng: For all that is sampled.
            background_ids: (n,) each episode's background, modulo their number. By default they are random.
            min_camera_errors: (n, 2) metres and radians by which each camera is at least moved and turned.
        """
        count = len(env_ids)
        scenes = [self.sample_scene(pose, rng, rng) for pose in base_from_part]
        self.set_scenes(env_ids, scenes)
        self.sample_camera_errors(env_ids, rng, min_camera_errors)
        if len(self._backgrounds) == 0:
            return
        if background_ids is None:
            background_ids = rng.integers(len(self._backgrounds), size=count)
        has_background = rng.random(count) < self._background_prob
        self._background_ids[env_ids] = np.where(has_background, background_ids % len(self._backgrounds), -1)

    def sample_scene(
        self, base_from_part: np.ndarray, geometry_rng: np.random.Generator, appearance_rng: np.random.Generator
    ) -> Scene:
        """The surroundings of a part at `base_from_part` (4, 4), for `set_scenes`."""
        (centre,) = part_centres(self.workcell, base_from_part[None])
        return self._sampler.sample(centre, geometry_rng, appearance_rng)

    def set_scenes(self, env_ids: np.ndarray, scenes: Sequence[Scene], shows_part: np.ndarray | None = None) -> None:
        """`shows_part` (n,) bool leaves the part out of some of them."""
        packed = self._rasterizer.pack(scenes, self._sampler.slots, self._sampler.lights)
        packed.instances["face_count"][:, 0] *= self._draws_part if shows_part is None else shows_part
        self._scenes.assign(env_ids, packed)

    def sample_camera_errors(
        self, env_ids: np.ndarray, rng: np.random.Generator, at_least: np.ndarray | None = None
    ) -> None:
        """Moves, turns and zooms each camera a little. `at_least` is `reset`'s `min_camera_errors`."""
        ranges = self._ranges
        shape = (len(env_ids), len(self.cameras))
        magnitudes = rng.random((*shape, 2)) * (ranges.camera_shift, np.radians(ranges.camera_turn_deg))
        if at_least is not None:
            magnitudes = np.maximum(magnitudes, at_least[:, None])
        shifts, turns = random_directions((2, *shape), rng)
        rotations = Rotation.from_rotvec((turns * magnitudes[..., 1:]).reshape(-1, 3)).as_matrix()
        self._camera_errors[env_ids, :, :3, :3] = rotations.reshape(*shape, 3, 3)
        self._camera_errors[env_ids, :, :3, 3] = shifts * magnitudes[..., :1]
        self._focal_scales[env_ids] = 1 + ranges.focal_error * rng.uniform(-1, 1, shape)

    def true_cameras(self, env_ids: np.ndarray, camera_index: int) -> list[Camera]:
        """The intrinsics with which each environment is drawn."""
        camera = self.cameras[camera_index].camera
        scales = self._focal_scales[env_ids, camera_index].tolist()
        return [replace(camera, fx=camera.fx * scale, fy=camera.fy * scale) for scale in scales]

    def base_from_cameras(self, env_ids: np.ndarray, joints: np.ndarray, camera_index: int) -> np.ndarray:
        """The poses (n, 4, 4) from which each environment is drawn, at the `joints` (n, J)."""
        return self.workcell.base_from_cameras(joints, camera_index) @ self._camera_errors[env_ids, camera_index]

    def render(
        self,
        env_ids: np.ndarray,
        joints: np.ndarray,
        base_from_part: np.ndarray,
        camera_index: int = 0,
        part_scales: np.ndarray | None = None,
        noise_rngs: Sequence[np.random.Generator] | None = None,
        base_from_objects: np.ndarray | None = None,
    ) -> CameraImages:
        """Draws one camera.

        Args:
            env_ids: (n,)
            joints: (n, J)
            base_from_part: (n, 4, 4)
            camera_index: Into `cameras`.
            part_scales: (n,) the part's randomized size.
            noise_rngs: For the held-out camera's noise, one for each image. The default is the renderer's own.
            base_from_objects: (n, K, 4, 4). By default the objects are where the task put them.
        """
        scenes = self._posed_scenes(env_ids, joints, base_from_part, part_scales, base_from_objects)
        cameras = self._cameras(env_ids, joints, camera_index)
        lens = self._lenses[camera_index]
        background_ids = self._background_ids[env_ids]
        has_background = (background_ids >= 0) & (camera_index == 0)
        scenes.instances["face_count"][has_background, 1 + len(self._link_bodies) :] = 0

        if self._ranges.appearance == "held_out":
            factor = held_out_enlargement(self.size[0])
            supersample = math.ceil(self._ranges.supersample / factor)
            large = lens.enlarged(factor).draw(self._rasterizer, scenes, cameras.enlarged(factor), supersample)
            images = held_out_images(large, self.cameras[camera_index].camera, noise_rngs or [self._rng] * len(env_ids))
        else:
            images = lens.draw(self._rasterizer, scenes, cameras, self._ranges.supersample)
        rgb = cv2.cvtColor(images.rgba.reshape(-1, self.size[0], 4), cv2.COLOR_RGBA2RGB).reshape(*images.depth.shape, 3)
        for index in np.flatnonzero(has_background):
            transparency = cv2.cvtColor(255 - images.rgba[index, ..., 3], cv2.COLOR_GRAY2RGB)
            behind = cv2.multiply(self._backgrounds[background_ids[index]], transparency, scale=1 / 255)
            rgb[index] = cv2.add(rgb[index], behind)
        return CameraImages(rgb, images.depth, images.labels)

    def render_poses(
        self,
        env_ids: np.ndarray,
        poses: WorkcellPoses,
        camera_index: int = 0,
        noise_rngs: Sequence[np.random.Generator] | None = None,
    ) -> CameraImages:
        """`render`, of all that moves in a simulation."""
        joints, base_from_part, part_scales, base_from_objects = poses
        return self.render(env_ids, joints, base_from_part, camera_index, part_scales, noise_rngs, base_from_objects)

    def amodal_masks(
        self,
        env_ids: np.ndarray,
        joints: np.ndarray,
        base_from_part: np.ndarray,
        camera_index: int = 0,
        part_scales: np.ndarray | None = None,
    ) -> np.ndarray:
        """(n, H, W) bool: the pixels that the part would cover with nothing in front of it. See `render`."""
        scenes = self._posed_scenes(env_ids, joints, base_from_part, part_scales)
        part_alone = replace(scenes, instances=scenes.instances[:, :1].copy(), has_shadows=np.zeros(len(joints), bool))
        cameras = self._cameras(env_ids, joints, camera_index)
        return self._lenses[camera_index].draw(self._rasterizer, part_alone, cameras, 1).labels == Label.PART

    def mesh_poses(self, joints: np.ndarray, base_from_part: np.ndarray, base_from_objects: np.ndarray) -> np.ndarray:
        """`base_from_mesh` (n, meshes, 4, 4) of each of `assets.meshes`. See `render`."""
        return np.concatenate([base_from_part[:, None], self._link_poses(joints), base_from_objects], axis=1)

    def _posed_scenes(
        self,
        env_ids: np.ndarray,
        joints: np.ndarray,
        base_from_part: np.ndarray,
        part_scales: np.ndarray | None,
        base_from_objects: np.ndarray | None = None,
    ) -> PackedScenes:
        if base_from_objects is None:
            base_from_objects = np.tile(self.workcell.base_from_objects, (len(env_ids), 1, 1, 1))
        scenes = self._scenes.select(env_ids)
        self._rasterizer.move_meshes(scenes, self.mesh_poses(joints, base_from_part, base_from_objects))
        if part_scales is not None:
            scenes.instances["scale"][:, 0] = part_scales[:, None]
        return scenes

    def _link_poses(self, joints: np.ndarray) -> np.ndarray:
        """`base_from_link` (n, links, 4, 4) of the links that are drawn."""
        poses = np.tile(np.eye(4), (len(joints), len(self._link_bodies), 1, 1))
        if not self._link_bodies:
            return poses
        arm = self.workcell.arm
        data = self._arm_data
        bodies = np.array(self._link_bodies)
        for index, qpos in enumerate(arm.qpos(joints)):
            data.qpos = qpos
            mujoco.mj_kinematics(arm.model, data)
            poses[index, :, :3, :3] = data.xmat[bodies].reshape(-1, 3, 3)
            poses[index, :, :3, 3] = data.xpos[bodies]
        return poses

    def _cameras(self, env_ids: np.ndarray, joints: np.ndarray, camera_index: int) -> Cameras:
        matrices = np.tile(self.cameras[camera_index].camera.matrix, (len(env_ids), 1, 1))
        matrices[:, :2, :2] *= self._focal_scales[env_ids, camera_index, None, None]
        return Cameras(matrices, self.base_from_cameras(env_ids, joints, camera_index), *self.size)

    def _geometry(self) -> WorkcellGeometry:
        workcell = self.workcell
        home = workcell.home[None]
        viewpoints = [
            Viewpoint(mounted.camera, workcell.base_from_cameras(home, index)[0])
            for index, mounted in enumerate(self.cameras)
        ]
        link_origins = self._link_poses(home)[0, :, :3, 3]
        objects = [added.sphere for added in workcell.objects]
        return WorkcellGeometry(workcell.region, workcell.table_height, viewpoints, link_origins, objects)

    def _assets(self, config: SceneConfig, geometry: WorkcellGeometry, rng: np.random.Generator) -> Assets:
        """The meshes are simplified as far as the images' resolution hides it."""
        workcell = self.workcell
        middle = np.append(geometry.region.mean(axis=0), geometry.table_height)
        body = workcell.body
        body = replace(body, mesh=simplified(body.mesh, self._tolerance(geometry, middle) / 2))
        links = {}
        for body_id, origin in zip(self._link_bodies, geometry.arm_points, strict=True):
            tolerance = self._tolerance(geometry, origin)
            links[body_id] = simplified(workcell.arm.links[body_id], tolerance)
        robot = make_robot(workcell.arm.model, links) if links else None
        objects = [simplified(added.mesh, self._tolerance(geometry, added.sphere.centre)) for added in workcell.objects]
        return Assets([body], workcell_textures(config, rng), robot, objects=objects)

    def _tolerance(self, geometry: WorkcellGeometry, point: np.ndarray) -> float:
        """The metres that `_MESH_TOLERANCE` is at a point (3,), in the camera that resolves it best."""
        return _MESH_TOLERANCE * min(
            float(np.linalg.norm(base_from_camera[:3, 3] - point)) / camera.fx
            for camera, base_from_camera in geometry.viewpoints
        )


def _shadowed_sphere(workcell: Workcell) -> Sphere:
    centre = np.append(workcell.region.mean(axis=0), workcell.table_height)
    half_diagonal = float(np.linalg.norm(np.ptp(workcell.region, axis=0))) / 2
    return Sphere(centre, half_diagonal + _SHADOW_MARGIN * workcell.part.diameter)
