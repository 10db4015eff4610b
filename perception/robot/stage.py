"""Films a cell."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perception.formats.bop import Frame
from perception.geometry.poses import invert, rigid
from perception.render.boards import draw_board
from perception.render.stand_in import photograph, stand_in_config, wood_textures
from perception.render.warp_backend import WarpRenderer
from perception.rig.board import Board
from perception.robot.cell import Cell
from perception.scene.assets import Assets
from perception.scene.config import BinRanges, ClutterRanges, SceneConfig
from perception.scene.description import Material, Placed, Scene
from perception.scene.layout import Layout
from perception.scene.robot import make_robot
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures

_CLUTTER = ClutterRanges(distractors=(2, 6), size=(0.06, 0.3), spread=3.0, occluded_share=0.0, occluders=(0, 0))
_ARM = Material(np.ones(3), specular=0.3)


class Stage:
    """With the training look, or with the held-out look of the stand-in camera. The clutter is only seen, not felt."""

    def __init__(self, cell: Cell, look: SceneConfig | None, rng: np.random.Generator) -> None:
        self.cell, self._stand_in = cell, look is None
        config = look or stand_in_config()
        textures = (
            wood_textures(rng) if look is None else make_textures(replace(look.materials, texture_folder=None), rng)
        )
        config = replace(config, part=replace(config.part, instances=(1, 1)), clutter=_CLUTTER, bin=BinRanges())
        robot = make_robot(cell.arm.model, cell.arm.links) if cell.arm.links else None
        self._sampler = Sampler(config, Assets([cell.body], textures, robot, cell.camera))
        self._renderer = WarpRenderer(self._sampler.assets, self._sampler.capacity, batch=1)
        self._world_from_base = rigid(translation=np.array([0, 0, -cell.table]))

    def dress(self, base_from_part: np.ndarray, rng: np.random.Generator) -> Scene:
        """The table, clutter and lights of one episode."""
        layout = Layout([(0, self._world_from_base @ base_from_part)])
        eye = self._world_from_base @ self.cell.base_from_camera(self.cell.home)
        return self._sampler.around(layout, self.cell.camera, eye, rng, wall=False)

    def film(
        self,
        scene: Scene,
        base_from_part: np.ndarray,
        joints: np.ndarray,
        rng: np.random.Generator,
        boards: Sequence[tuple[Board, np.ndarray]] = (),
    ) -> Frame:
        """Each of `boards` comes with its `base_from_board`."""
        arm, world = self.cell.arm, self._world_from_base
        links = world @ arm.link_poses(arm.qpos(joints[None])[0])
        placed = [replace(scene.placed[0], world_from_mesh=world @ base_from_part)]
        placed += [Placed(number, pose, _ARM, True) for number, pose in enumerate(links, 1)]
        eye = world @ self.cell.base_from_camera(joints)
        (frame,) = self._renderer.draw([replace(scene, placed=placed, world_from_camera=eye)])
        for board, base_from_board in boards:
            frame = replace(frame, rgb=draw_board(frame, board, invert(eye) @ world @ base_from_board))
        return replace(frame, rgb=photograph(frame.rgb, rng)) if self._stand_in else frame

    def near_home(self, rng: np.random.Generator) -> np.ndarray:
        """Joints (J,)."""
        arm, spread = self.cell.arm, 0.1 if self.cell.carrier else 0.4
        return np.clip(self.cell.home + rng.uniform(-spread, spread, len(arm.units)) * arm.units, *arm.limits.T)

    def snapshot(self, rng: np.random.Generator) -> Frame:
        """A new scene, with the arm somewhere near home."""
        joints, pose = self.near_home(rng), self.cell.place_part(rng)
        return self.film(self.dress(pose, rng), pose, joints, rng)
