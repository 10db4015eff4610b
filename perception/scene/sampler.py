"""Draws random scenes. A scene depends only on the config, the assets and the generator.

A feature that is off draws no random number, so that stored datasets go on with the scenes that they would have had.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import (
    direction,
    orbit,
    random_rotation,
    rigid,
    rotation_about_z,
    rotation_between,
)
from perception.scene.assets import Assets
from perception.scene.config import Range, SceneConfig
from perception.scene.description import SOLIDS, Capacity, Light, Material, Placed, Scene, Shape, Sphere
from perception.scene.framing import framing
from perception.scene.layout import Arranger, Layout
from perception.scene.robot import pose_robot
from perception.scene.textures import random_colour

_UP = np.array([0, 0, 1.0])
_PLANE_HALF_SIZE = 60  # Diameters: past the edge of any view.
_BIN_WALLS = 4


def _angle(degrees: Range, rng: np.random.Generator) -> float:
    return float(np.radians(rng.uniform(*degrees)))


def _log_uniform(bounds: Range, rng: np.random.Generator) -> float:
    return float(bounds[0] * (bounds[1] / bounds[0]) ** rng.random())


def _count(bounds: tuple[int, int], rng: np.random.Generator) -> int:
    return int(rng.integers(*bounds, endpoint=True))


def _dome(rng: np.random.Generator) -> tuple[float, float]:
    return rng.random(), rng.uniform(0, 2 * np.pi)


class Sampler:
    def __init__(self, config: SceneConfig, assets: Assets) -> None:
        self.config, self.assets = config, assets
        self._arranger = Arranger(config, assets)

    @property
    def capacity(self) -> Capacity:
        config, assets, clutter = self.config, self.assets, self.config.clutter
        size = (assets.camera.width, assets.camera.height) if assets.camera else (config.view.size,) * 2
        solids = -(-(clutter.distractors[1] + clutter.occluders[1]) // len(SOLIDS))  # The kinds take turns.
        copies = [config.part.instances[1] if mesh < len(assets.bodies) else 1 for mesh in range(len(assets.meshes))]
        seats = tuple(mesh for mesh, count in enumerate(copies) for _ in range(count))
        return Capacity(*size, solids + _BIN_WALLS * (config.bin.prob > 0), config.lights.count[1], seats)

    def training_view(self, rng: np.random.Generator, pile_seed: Sequence[int] = (0,)) -> Scene:
        """A small view around one part, close or wide; or a whole frame, if the assets have a camera."""
        layout = self._arranger.arrange(list(pile_seed), rng)
        scene = self.around(layout, *self._camera(layout.spheres(self.assets)[0], rng), rng)
        placed = [] if rng.random() < self.config.part.absent_prob else scene.placed
        dome = _dome(rng)
        return replace(scene, placed=placed + self._robot(layout, scene.world_from_camera[:3, 3], rng), dome=dome)

    def around(
        self, layout: Layout, camera: Camera, world_from_camera: np.ndarray, rng: np.random.Generator, wall: bool = True
    ) -> Scene:
        """Random clutter, looks and lights for given parts and a given camera."""
        (framed, *others), eye = layout.spheres(self.assets), world_from_camera[:3, 3]
        others = [layout.bin] if layout.bin else others
        shapes = [*self._background(framed, others, eye, rng)[: 1 + wall], *self._clutter(framed, others, eye, rng)]
        if layout.walls:
            material = self._material(self.config.materials.texture_prob / 2, 1.0, rng)
            shapes += [Shape("box", pose, half_size, material) for pose, half_size in layout.walls]
        return Scene(camera, world_from_camera, self._dressed(layout.parts, rng), shapes, **self._lighting(rng))

    def restyle(self, scene: Scene, rng: np.random.Generator) -> Scene:
        """The same geometry in another look."""
        ranges, shapes = self.config.materials, []
        for shape in scene.shapes:
            textured = ranges.background_texture_prob if shape.kind == "plane" else ranges.texture_prob
            shapes.append(replace(shape, material=self._material(textured, shape.material.repeat, rng)))
        placed = self._dressed([(it.mesh, it.world_from_mesh) for it in scene.placed], rng)
        return replace(scene, placed=placed, shapes=shapes, **self._lighting(rng), dome=_dome(rng))

    def _dressed(self, poses: Sequence[tuple[int, np.ndarray]], rng: np.random.Generator) -> list[Placed]:
        """Copies of one mesh share a look, as real ones do. The first mesh's is drawn even when it is absent."""
        looks = {mesh: self._look(mesh, rng) for mesh in sorted({0, *(mesh for mesh, _ in poses)})}
        return [Placed(mesh, pose, *looks[mesh]) for mesh, pose in poses]

    def _look(self, mesh: int, rng: np.random.Generator) -> tuple[Material, bool]:
        keeps_colours = self.assets.meshes[mesh].colours is not None and rng.random() >= self.config.part.repaint_prob
        material = self._material(self.config.materials.texture_prob / 2, 1.0, rng)
        if keeps_colours:
            material = replace(material, colour=rng.uniform(*self.config.part.tint, 3), texture=None)
        return material, keeps_colours

    def _robot(self, layout: Layout, eye: np.ndarray, rng: np.random.Generator) -> list[Placed]:
        robot, ranges = self.assets.robot, self.config.robot
        if robot is None or rng.random() >= ranges.prob:
            return []
        poses = pose_robot(robot, ranges, layout.spheres(self.assets), eye, rng)
        return self._dressed(list(enumerate(poses, len(self.assets.bodies))), rng)

    def _lighting(self, rng: np.random.Generator) -> dict[str, Any]:
        ambient = rng.uniform(*self.config.lights.ambient) * rng.uniform(*self.config.lights.tint, 3)
        return {"lights": self._lights(rng), "ambient": ambient}

    def _camera(self, framed: Sphere, rng: np.random.Generator) -> tuple[Camera, np.ndarray]:
        view, camera, (centre, radius) = self.config.view, self.assets.camera, framed
        span, shift = (view.detection_span, view.detection_shift) if camera else framing(view, rng)
        distance = _log_uniform(view.distance, rng)
        if camera is None:
            focal = _log_uniform(span, rng) * view.size * distance
            cx, cy = (view.size - 1) / 2 + rng.uniform(-1, 1, 2) * view.principal_shift * view.size
            camera = Camera(view.size, view.size, focal, focal * rng.uniform(*view.aspect), float(cx), float(cy))
        angles = (_angle(bounds, rng) for bounds in (view.azimuth_deg, view.elevation_deg, view.roll_deg))
        facing, size = orbit(centre, distance * 2 * radius, *angles), np.array([camera.width, camera.height])
        towards_part = camera.rays((size - 1) / 2 + rng.uniform(-1, 1, 2) * shift * size)
        return camera, facing @ rigid(rotation_between(towards_part, _UP))

    def _material(self, texture_prob: float, repeat: float, rng: np.random.Generator) -> Material:
        ranges = self.config.materials
        gloss = rng.uniform(*ranges.specular), rng.uniform(*ranges.shininess)
        if rng.random() < texture_prob:
            return Material(np.ones(3), int(rng.integers(len(self.assets.textures))), repeat, *gloss)
        return Material(random_colour(ranges, rng), None, repeat, *gloss)

    def _background(
        self, framed: Sphere, others: list[Sphere], eye: np.ndarray, rng: np.random.Generator
    ) -> list[Shape]:
        """The ground, and a wall behind the parts for views that see the horizon."""
        ranges, centre, diameter = self.config.materials, framed[0], 2 * framed[1]
        towards_eye = direction(np.arctan2(eye[1] - centre[1], eye[0] - centre[0]), 0)
        room = max([(centre - middle) @ towards_eye + radius for middle, radius in others], default=0)
        behind = max(rng.uniform(2, 6), room / diameter)
        wall = rigid(rotation_between(_UP, towards_eye), centre - towards_eye * behind * diameter)
        ground = rigid(rotation_about_z(rng.uniform(0, 2 * np.pi)), np.append(rng.uniform(-3, 3, 2) * diameter, 0))
        planes = []
        for pose in (ground, wall):
            repeat = 2 * _PLANE_HALF_SIZE / _log_uniform(ranges.background_tile, rng)
            material = self._material(ranges.background_texture_prob, repeat, rng)
            planes.append(Shape("plane", pose, np.full(3, _PLANE_HALF_SIZE * diameter), material))
        return planes

    def _clutter(self, framed: Sphere, others: list[Sphere], eye: np.ndarray, rng: np.random.Generator) -> list[Shape]:
        ranges, centre, diameter = self.config.clutter, framed[0], 2 * framed[1]
        distractors = _count(ranges.distractors, rng)
        occluders = _count(ranges.occluders, rng) if rng.random() < ranges.occlusion_prob else 0
        first_kind = rng.integers(len(SOLIDS))
        sight = rotation_between(_UP, eye - centre)
        shapes = []
        for index in range(distractors + occluders):
            kind = SOLIDS[(first_kind + index) % len(SOLIDS)]
            half_size = rng.uniform(*(ranges.size if index < distractors else ranges.occluder_size), 3) * diameter
            if kind == "capsule":
                half_size[0] /= 2
            clearance = diameter / 2 + half_size.max()
            outwards = direction(rng.uniform(0, 2 * np.pi), 0)
            if index < distractors:
                reach = rng.uniform(clearance, max(clearance, ranges.spread * diameter))
                position = np.append(centre[:2] + outwards[:2] * reach, half_size[2])
                rotation = random_rotation(rng) if rng.random() < 0.4 else rotation_about_z(rng.uniform(0, np.pi))
            else:
                position = centre + sight @ (
                    outwards * rng.uniform(*ranges.occluder_offset) * diameter + _UP * clearance
                )
                rotation = random_rotation(rng)
            material = self._material(self.config.materials.texture_prob, rng.uniform(0.2, 1.2), rng)
            gaps = (np.linalg.norm((position - middle)[:2]) - radius for middle, radius in others)
            if index >= distractors or min(gaps, default=np.inf) > half_size.max():
                shapes.append(Shape(kind, rigid(rotation, position), half_size, material))
        return shapes

    def _lights(self, rng: np.random.Generator) -> list[Light]:
        ranges = self.config.lights
        strengths = np.sort(rng.dirichlet(np.ones(_count(ranges.count, rng))))[::-1] * rng.uniform(*ranges.intensity)
        shadows = rng.random() < ranges.shadow_prob
        return [
            Light(
                -direction(rng.uniform(0, 2 * np.pi), _angle(ranges.elevation_deg, rng)),
                strength * rng.uniform(*ranges.tint, 3),
                shadows and index == 0,
            )
            for index, strength in enumerate(strengths)
        ]
