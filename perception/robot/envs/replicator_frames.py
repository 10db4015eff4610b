"""A workcell's frames, drawn by Replicator. The episodes, the scenes and the labels are those of the rasterizer."""

from dataclasses import replace

import numpy as np

from perception.formats.bop import Frame
from perception.geometry.poses import rigid
from perception.render.backends.replicator import Replicator
from perception.render.config import RenderConfig
from perception.render.random_streams import SHARED_LIGHT_STREAM
from perception.render.rasterizer import Label
from perception.render.replicator.layout import SceneBounds
from perception.render.replicator.renderer import fill_gaps
from perception.render.replicator.shared_scenes import NEAR_PLANE, with_lights_of
from perception.robot.envs.batch_renderer import CameraImages
from perception.robot.envs.workcell_frames import FrameBatch, WorkcellFrames
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.scene.description import Capacity, Scene
from perception.scene.sampler import sample_dome
from perception.scene.workcell import ROOM_PLANES

_STEPS_PER_BATCH = 8
_FAR_PLANE = 20  # Radii of the workcell, which is twice as far as its room reaches.


class ReplicatorWorkcellFrames(WorkcellFrames):
    """Use `replicator` as a context manager around the calls of `frames`."""

    def __init__(
        self, backend: Replicator, workcell: Workcell, task: Task | None, config: RenderConfig, worker_index: int
    ) -> None:
        super().__init__(workcell, task, config, worker_index, batch=_STEPS_PER_BATCH * config.replicator.tiles)
        assets = self._renderer.assets
        solids = config.scene.pixels.distractors[1]
        bounds = SceneBounds(
            Capacity(*self._renderer.size, solids, config.scene.lights.count[1], tuple(range(len(assets.meshes)))),
            shape_slots={"plane": ROOM_PLANES, "box": solids, "cylinder": solids, "ellipsoid": solids},
            views=1,
            near=NEAR_PLANE * workcell.part.diameter,
            far=_FAR_PLANE * self._renderer.radius,
        )
        self.replicator = backend.renderer(config, assets, worker_index, bounds)
        # The last is for the index -1, where there is no mesh.
        other_labels = [Label.BACKGROUND] * (len(assets.objects) + 1)
        self._label_of_mesh = np.array([Label.PART, *[Label.ARM] * len(assets.links), *other_labels], np.uint8)

    def _draw(self, batch: FrameBatch) -> list[Frame]:
        scenes = self._with_shared_lights(self._posed_scenes(batch), batch.numbers)
        drawn = {slot: result for slot, result in enumerate(self.replicator.draw_scenes(scenes)) if result}
        frames: dict[int, Frame] = {}
        for camera_index in {batch.camera_indices[slot] for slot in drawn}:
            slots = [slot for slot in drawn if batch.camera_indices[slot] == camera_index]
            images = CameraImages(
                rgb=np.stack([drawn[slot].frame.rgb for slot in slots]),
                depth=np.stack([drawn[slot].frame.depth for slot in slots]),
                labels=np.stack([self._label_of_mesh[drawn[slot].meshes] for slot in slots]),
            )
            frames.update(zip(slots, self._labelled_frames(batch, np.array(slots), images), strict=True))
        return fill_gaps(frames, len(scenes))

    def _posed_scenes(self, batch: FrameBatch) -> list[Scene]:
        renderer = self._renderer
        poses = batch.poses
        base_from_meshes = renderer.mesh_poses(poses.joints, poses.base_from_part, poses.base_from_objects)
        centre = self._workcell.part.centre
        scenes = []
        for slot, scene in enumerate(batch.scenes):
            scale = poses.part_scales[slot]
            base_from_meshes[slot, 0] = base_from_meshes[slot, 0] @ rigid(scale * np.eye(3), (1 - scale) * centre)
            placed = [replace(mesh, world_from_mesh=base_from_meshes[slot, mesh.mesh]) for mesh in scene.placed]
            if not batch.has_part[slot]:
                placed = placed[1:]
            env_ids = np.array([slot])
            (camera,) = renderer.true_cameras(env_ids, batch.camera_indices[slot])
            (base_from_camera,) = renderer.base_from_cameras(env_ids, poses.joints[env_ids], batch.camera_indices[slot])
            scenes.append(replace(scene, camera=camera, world_from_camera=base_from_camera, placed=placed))
        return scenes

    def _with_shared_lights(self, scenes: list[Scene], numbers: np.ndarray) -> list[Scene]:
        """Gives `replicator.tiles` frames in a row the same lights, apart from a scene's two appearances."""
        config = self._config
        lit_scenes: dict[tuple[int, int], Scene] = {}
        shared = []
        for scene, number in zip(scenes, numbers.tolist(), strict=True):
            scene_number, appearance = divmod(number, config.appearances)
            step = (scene_number // config.replicator.tiles, appearance)
            if step not in lit_scenes:
                rng = np.random.default_rng([config.seed, SHARED_LIGHT_STREAM, *step])
                lit_scenes[step] = replace(self._renderer.sample_scene(np.eye(4), rng, rng), dome=sample_dome(rng))
            shared.append(with_lights_of(scene, lit_scenes[step]))
        return shared
