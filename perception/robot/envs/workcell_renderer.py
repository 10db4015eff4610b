"""Films a cell."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perception.formats.bop import Frame
from perception.geometry.poses import invert, rigid
from perception.render.boards import draw_board
from perception.render.held_out_camera import held_out_config, photograph, wood_textures
from perception.render.warp_backend import WarpRenderer
from perception.rig.board import Board
from perception.robot.model.workcell import Workcell
from perception.scene.assets import Assets
from perception.scene.config import BinRanges, ClutterRanges, SceneConfig
from perception.scene.description import Material, Placed, Scene
from perception.scene.layout import Layout
from perception.scene.robot import make_robot
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures

_CLUTTER = ClutterRanges(distractors=(2, 6), size=(0.06, 0.3), spread=3.0, occlusion_prob=0.0, occluders=(0, 0))
_ARM = Material(np.ones(3), specular=0.3)


class WorkcellRenderer:
    """With the training look, or with the held-out look of the stand-in camera. The clutter is only seen, not felt."""

    def __init__(self, workcell: Workcell, look: SceneConfig | None, rng: np.random.Generator) -> None:
        self.workcell, self._stand_in = workcell, look is None
        config = look or held_out_config()
        textures = (
            wood_textures(rng) if look is None else make_textures(replace(look.materials, texture_folder=None), rng)
        )
        config = replace(config, part=replace(config.part, instances=(1, 1)), clutter=_CLUTTER, bin=BinRanges())
        robot = make_robot(workcell.arm.model, workcell.arm.links) if workcell.arm.links else None
        self._sampler = Sampler(config, Assets([workcell.body], textures, robot, workcell.camera))
        self._renderer = WarpRenderer(self._sampler.assets, self._sampler.capacity, batch=1)
        self._world_from_base = rigid(translation=np.array([0, 0, -workcell.table]))

    def sample_scene(self, base_from_part: np.ndarray, rng: np.random.Generator) -> Scene:
        """The table, clutter and lights of one episode."""
        layout = Layout([(0, self._world_from_base @ base_from_part)])
        eye = self._world_from_base @ self.workcell.base_from_camera(self.workcell.home)
        return self._sampler.around(layout, self.workcell.camera, eye, rng, wall=False)

    def render(
        self,
        scene: Scene,
        base_from_part: np.ndarray,
        joints: np.ndarray,
        rng: np.random.Generator,
        boards: Sequence[tuple[Board, np.ndarray]] = (),
    ) -> Frame:
        """Each of `boards` comes with its `base_from_board`."""
        arm, world = self.workcell.arm, self._world_from_base
        links = world @ arm.link_poses(arm.qpos(joints[None])[0])
        placed = [replace(scene.placed[0], world_from_mesh=world @ base_from_part)]
        placed += [Placed(number, pose, _ARM, True) for number, pose in enumerate(links, 1)]
        eye = world @ self.workcell.base_from_camera(joints)
        (frame,) = self._renderer.draw([replace(scene, placed=placed, world_from_camera=eye)])
        for board, base_from_board in boards:
            frame = replace(frame, rgb=draw_board(frame, board, invert(eye) @ world @ base_from_board))
        return replace(frame, rgb=photograph(frame.rgb, rng)) if self._stand_in else frame

    def near_home(self, rng: np.random.Generator) -> np.ndarray:
        """Joints (J,)."""
        arm, spread = self.workcell.arm, 0.1 if self.workcell.carrier else 0.4
        return np.clip(self.workcell.home + rng.uniform(-spread, spread, len(arm.units)) * arm.units, *arm.limits.T)

    def snapshot(self, rng: np.random.Generator) -> Frame:
        """A new scene, with the arm somewhere near home."""
        joints, pose = self.near_home(rng), self.workcell.place_part(rng)
        return self.render(self.sample_scene(pose, rng), pose, joints, rng)
