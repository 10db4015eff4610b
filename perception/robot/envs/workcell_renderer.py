"""Renders what a workcell's camera sees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perception.formats.bop import Frame
from perception.geometry.poses import invert, rigid
from perception.render.boards import draw_board
from perception.render.held_out_camera import held_out_config, photograph, wood_textures
from perception.render.warp_renderer import WarpRenderer
from perception.rig.board import AnyBoard
from perception.robot.model.workcell import Workcell
from perception.scene.assets import Assets
from perception.scene.config import BinRanges, ClutterRanges, SceneConfig
from perception.scene.description import Material, MeshInstance, Scene
from perception.scene.layout import Layout
from perception.scene.robot import make_robot
from perception.scene.sampler import Sampler, stands_clear_of
from perception.scene.textures import make_textures

_CLUTTER = ClutterRanges(distractors=(2, 6), size=(0.06, 0.3), spread=3.0, occlusion_prob=0.0, occluders=(0, 0))
_ARM_MATERIAL = Material(np.ones(3), specular=0.3)

_JOINT_SPREAD = 0.4  # Radians each way, of a random pose near home.
_WRIST_CAMERA_JOINT_SPREAD = 0.1  # Less, so that a camera on the arm keeps the region in view.


class WorkcellRenderer:
    """Renders the arm, the part, the task's objects and the table. Clutter is rendered too, but has no collisions.

    Scenes have the appearance of `scene_config`, which is normally that of the encoder's training data. If it is None,
    they come from the held-out simulated camera, whose appearance no training render has.
    """

    def __init__(self, workcell: Workcell, scene_config: SceneConfig | None, rng: np.random.Generator) -> None:
        self.workcell = workcell
        self._is_held_out = scene_config is None
        if scene_config is None:
            scene_config = held_out_config()
            textures = wood_textures(rng)
        else:
            textures = make_textures(replace(scene_config.materials, texture_folder=None), rng)
        single_part = replace(scene_config.part, instances=(1, 1))
        scene_config = replace(scene_config, part=single_part, clutter=_CLUTTER, bin=BinRanges())

        arm = workcell.arm
        robot = make_robot(arm.model, arm.links) if arm.links else None
        objects = [added.mesh for added in workcell.objects]
        self._sampler = Sampler(scene_config, Assets([workcell.body], textures, robot, workcell.camera, objects))
        self._renderer = WarpRenderer(self._sampler.assets, self._sampler.capacity, batch=1)
        # A scene's ground is at z = 0.
        self._world_from_base = rigid(translation=np.array([0, 0, -workcell.table_height]))

    def sample_scene(self, base_from_part: np.ndarray, rng: np.random.Generator) -> Scene:
        """Samples the table, clutter and lights of one episode, around a part at `base_from_part` (4, 4)."""
        layout = Layout([(0, self._world_from_base @ base_from_part)])
        world_from_camera = self._world_from_base @ self.workcell.base_from_camera(self.workcell.home)
        scene = self._sampler.sample_around(layout, self.workcell.camera, world_from_camera, rng, wall=False)
        ground, *clutter = scene.shapes
        for added in self.workcell.objects:
            clutter = [shape for shape in clutter if stands_clear_of(shape, added.sphere)]
        return replace(scene, placed=scene.placed + self._sampler.sample_objects(rng), shapes=[ground, *clutter])

    def render(
        self,
        scene: Scene,
        base_from_part: np.ndarray,
        joints: np.ndarray,
        rng: np.random.Generator,
        boards: Sequence[tuple[AnyBoard, np.ndarray]] = (),
        base_from_objects: np.ndarray | None = None,
    ) -> Frame:
        """Renders one frame.

        Args:
            scene: From `sample_scene`.
            base_from_part: (4, 4) where the part is at this moment.
            joints: (J,) the arm's joint positions.
            rng: For the held-out camera's noise.
            boards: Calibration boards to draw, each with its `base_from_board` (4, 4).
            base_from_objects: (K, 4, 4). By default the objects are where the task put them.
        """
        arm = self.workcell.arm
        world_from_base = self._world_from_base
        world_from_camera = world_from_base @ self.workcell.base_from_camera(joints)
        world_from_links = world_from_base @ arm.link_poses(arm.qpos(joints[None])[0])

        # Mesh 0 is the part, and the links and then the objects follow it.
        placed = [replace(scene.placed[0], world_from_mesh=world_from_base @ base_from_part)]
        for mesh_index, world_from_link in enumerate(world_from_links, start=1):
            placed.append(MeshInstance(mesh_index, world_from_link, _ARM_MATERIAL, keeps_own_colours=True))
        if base_from_objects is None:
            base_from_objects = self.workcell.base_from_objects
        for instance, base_from_object in zip(scene.placed[1:], base_from_objects, strict=True):
            placed.append(replace(instance, world_from_mesh=world_from_base @ base_from_object))
        (frame,) = self._renderer.draw([replace(scene, placed=placed, world_from_camera=world_from_camera)])

        for board, base_from_board in boards:
            camera_from_board = invert(world_from_camera) @ world_from_base @ base_from_board
            frame = replace(frame, rgb=draw_board(frame, board, camera_from_board))
        if self._is_held_out:
            frame = replace(frame, rgb=photograph(frame.rgb, rng))
        return frame

    def sample_joints_near_home(self, rng: np.random.Generator) -> np.ndarray:
        """Random joint positions (J,) around the home pose."""
        arm = self.workcell.arm
        spread = _JOINT_SPREAD if self.workcell.camera_chain is None else _WRIST_CAMERA_JOINT_SPREAD
        offsets = rng.uniform(-spread, spread, len(arm.units)) * arm.units
        return arm.clip_to_limits(self.workcell.home + offsets)

    def snapshot(self, rng: np.random.Generator) -> Frame:
        """Renders a new random scene, with the arm somewhere near its home pose."""
        joints = self.sample_joints_near_home(rng)
        base_from_part = self.workcell.place_part(rng)
        scene = self.sample_scene(base_from_part, rng)
        return self.render(scene, base_from_part, joints, rng)
