"""The work cell: where the part may lie, and the fixed camera that watches it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from perception.formats.bop import Frame
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import orbit
from perception.render.stand_in import photograph, stand_in_config, wood_textures
from perception.render.warp_backend import WarpRenderer
from perception.robot.arm import Arm
from perception.scene.assets import make_assets
from perception.scene.config import ClutterRanges, SceneConfig
from perception.scene.description import Capacity, Scene
from perception.scene.layout import Layout, lying_pose
from perception.scene.sampler import Sampler
from perception.scene.textures import make_textures

DEFAULT_CAMERA = Camera(480, 360, 452.0, 451.0, 243.5, 176.0)
_MIDDLE = np.array([0.36, 0.0])
_LARGEST_HALF_SIZE = np.array([0.11, 0.17])
_PART_SHARE_OF_WIDTH = 0.16
_LONGEST_SIDE = 640
_CLUTTER = ClutterRanges(distractors=(2, 6), size=(0.06, 0.3), spread=3.0, occluded_share=0.0, occluders=(0, 0))


@dataclass(frozen=True)
class Cell:
    camera: Camera
    base_from_camera: np.ndarray
    region: np.ndarray
    """(2, 2) the low and high corners, x and y in the base frame, between which the part's centre lies."""

    @classmethod
    def around(cls, part: Part, camera: Camera) -> Self:
        """The camera faces the arm from above, near enough to see the part well, and the region fits its view."""
        camera = camera.scaled(min(1.0, _LONGEST_SIDE / max(camera.width, camera.height)))
        camera = replace(camera, distortion=(0.0,) * 5)
        distance = camera.fx * part.diameter / (_PART_SHARE_OF_WIDTH * camera.width)
        distance = min(distance, max(1.0, 3 * part.diameter))
        in_view = 0.26 * distance * min(camera.width / camera.fx, camera.height / camera.fy)
        half_size = np.minimum(_LARGEST_HALF_SIZE, in_view)
        pose = orbit(np.append(_MIDDLE, part.diameter / 4), distance, np.radians(15), np.radians(48))
        return cls(camera, pose, np.array([_MIDDLE - half_size, _MIDDLE + half_size]))


class Stage:
    """Lays out episodes and films them: with the training look, or with the held-out look of the stand-in camera."""

    def __init__(self, mesh: Mesh, cell: Cell, arm: Arm, look: SceneConfig | None, rng: np.random.Generator) -> None:
        self.cell, self._arm, self._stand_in = cell, arm, look is None
        config = look or stand_in_config()
        textures = (
            wood_textures(rng) if look is None else make_textures(replace(look.materials, texture_folder=None), rng)
        )
        lying = replace(config.part, upright=0.5, resting=0.5, any=0.0, tilt_deg=(0.0, 0.0))
        self._sampler = Sampler(replace(config, part=lying, clutter=_CLUTTER), make_assets(mesh, textures))
        solids = self._sampler.capacity.solids + len(arm.shapes(arm.home))
        capacity = Capacity(cell.camera.width, cell.camera.height, solids, config.lights.count[1])
        self._renderer = WarpRenderer(self._sampler.assets, capacity, batch=1)

    def place_part(self, rng: np.random.Generator) -> np.ndarray:
        """A random `base_from_part`."""
        return lying_pose(
            self._sampler.assets.bodies[0], self._sampler.config.part, rng.uniform(*self.cell.region), rng
        )

    def dress(self, base_from_part: np.ndarray, rng: np.random.Generator) -> Scene:
        """The table, clutter and lights of one episode."""
        layout = Layout([(0, base_from_part)])
        return self._sampler.around(layout, self.cell.camera, self.cell.base_from_camera, rng, wall=False)

    def film(self, scene: Scene, joints: np.ndarray, rng: np.random.Generator) -> Frame:
        (frame,) = self._renderer.draw([replace(scene, shapes=[*scene.shapes, *self._arm.shapes(joints)])])
        return replace(frame, rgb=photograph(frame.rgb, rng)) if self._stand_in else frame

    def snapshot(self, rng: np.random.Generator) -> Frame:
        """A new scene, with the arm somewhere near home."""
        joints = np.clip(self._arm.home + rng.uniform(-0.4, 0.4, len(self._arm.home)), *self._arm.limits.T)
        return self.film(self.dress(self.place_part(rng), rng), joints, rng)
