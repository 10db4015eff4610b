"""Draws random scenes. A scene depends only on the config, the assets and the generator."""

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
    rotation_from_vector,
    transform,
)
from perception.scene.assets import Assets
from perception.scene.config import Range, SceneConfig, ViewRanges
from perception.scene.description import SOLIDS, Light, Material, Scene, Shape
from perception.scene.textures import random_colour

_UP = np.array([0, 0, 1.0])
_PLANE_HALF_SIZE = 60  # Diameters: past the edge of any view.


def _angle(degrees: Range, rng: np.random.Generator) -> float:
    return float(np.radians(rng.uniform(*degrees)))


def _log_uniform(bounds: Range, rng: np.random.Generator) -> float:
    return float(bounds[0] * (bounds[1] / bounds[0]) ** rng.random())


def _count(bounds: tuple[int, int], rng: np.random.Generator) -> int:
    return int(rng.integers(*bounds, endpoint=True))


def _dome(rng: np.random.Generator) -> tuple[float, float]:
    """Drawn last, so that stored datasets go on with the scenes that they would have had."""
    return rng.random(), rng.uniform(0, 2 * np.pi)


def framing(view: ViewRanges, rng: np.random.Generator) -> tuple[Range, float]:
    """The spans and the largest shift of a close view, or of a wide one."""
    return (view.look_span, view.look_shift) if rng.random() < view.look_share else (view.find_span, view.find_shift)


class Sampler:
    def __init__(self, config: SceneConfig, assets: Assets) -> None:
        self.config, self.assets = config, assets
        self._part = assets.mesh.part

    @property
    def most_solids(self) -> int:
        """The most shapes of one kind that a scene can hold, since the kinds take turns."""
        clutter = self.config.clutter
        return -(-(clutter.distractors[1] + clutter.occluders[1]) // len(SOLIDS))

    def training_view(self, rng: np.random.Generator) -> Scene:
        """A small view around the part, close or wide."""
        world_from_part = self.part_pose(np.zeros(2), rng)
        camera, world_from_camera = self._camera(transform(world_from_part, self._part.centre), rng)
        scene = self.around(world_from_part, camera, world_from_camera, rng)
        absent = rng.random() < self.config.part.absent_share
        return replace(scene, world_from_part=None if absent else world_from_part, dome=_dome(rng))

    def part_pose(self, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`world_from_part` of the part touching the ground, its centre above `position` (2,)."""
        ranges, assets = self.config.part, self.assets
        pick = rng.uniform(0, ranges.upright + ranges.resting + ranges.any)
        if pick < ranges.upright:
            rotation = np.eye(3)
        elif pick < ranges.upright + ranges.resting:
            rotation = rng.choice(assets.resting_rotations, p=assets.resting_chances)
        else:
            rotation = random_rotation(rng)
        tilt = rotation_from_vector(direction(rng.uniform(0, 2 * np.pi), 0) * _angle(ranges.tilt_deg, rng))
        rotation = tilt @ rotation_about_z(rng.uniform(0, 2 * np.pi)) @ rotation
        sideways = position - (rotation @ self._part.centre)[:2]
        return rigid(rotation, np.append(sideways, -(assets.outline @ rotation[2]).min()))

    def around(
        self,
        world_from_part: np.ndarray,
        camera: Camera,
        world_from_camera: np.ndarray,
        rng: np.random.Generator,
        wall: bool = True,
    ) -> Scene:
        """Random clutter, looks and lights for a given part and camera."""
        centre, eye = transform(world_from_part, self._part.centre), world_from_camera[:3, 3]
        shapes = [*self._background(centre, eye, rng)[: 1 + wall], *self._clutter(centre, eye, rng)]
        return Scene(camera, world_from_camera, world_from_part, shapes=shapes, **self._part_look_and_lights(rng))

    def restyle(self, scene: Scene, rng: np.random.Generator) -> Scene:
        """The same geometry in another look."""
        ranges, shapes = self.config.materials, []
        for shape in scene.shapes:
            textured = ranges.background_textured_share if shape.kind == "plane" else ranges.textured_share
            shapes.append(replace(shape, material=self._material(textured, shape.material.repeat, rng)))
        return replace(scene, shapes=shapes, **self._part_look_and_lights(rng), dome=_dome(rng))

    def _part_look_and_lights(self, rng: np.random.Generator) -> dict[str, Any]:
        keeps_colours = self.assets.mesh.colours is not None and rng.random() >= self.config.part.repaint_share
        material = self._material(self.config.materials.textured_share / 2, 1.0, rng)
        if keeps_colours:
            material = replace(material, colour=rng.uniform(*self.config.part.tint, 3), texture=None)
        lights = self.config.lights
        ambient = rng.uniform(*lights.ambient) * rng.uniform(*lights.tint, 3)
        return {
            "part_material": material,
            "keeps_own_colours": keeps_colours,
            "lights": self._lights(rng),
            "ambient": ambient,
        }

    def _camera(self, centre: np.ndarray, rng: np.random.Generator) -> tuple[Camera, np.ndarray]:
        view = self.config.view
        span, shift = framing(view, rng)
        distance = _log_uniform(view.distance, rng)
        focal = _log_uniform(span, rng) * view.size * distance
        middle = (view.size - 1) / 2
        cx, cy = middle + rng.uniform(-1, 1, 2) * view.principal_shift * view.size
        camera = Camera(view.size, view.size, focal, focal * rng.uniform(*view.aspect), float(cx), float(cy))
        angles = (_angle(bounds, rng) for bounds in (view.azimuth_deg, view.elevation_deg, view.roll_deg))
        facing = orbit(centre, distance * self._part.diameter, *angles)
        towards_part = camera.rays(middle + rng.uniform(-1, 1, 2) * shift * view.size)
        return camera, facing @ rigid(rotation_between(towards_part, _UP))

    def _material(self, textured_share: float, repeat: float, rng: np.random.Generator) -> Material:
        ranges = self.config.materials
        gloss = rng.uniform(*ranges.specular), rng.uniform(*ranges.shininess)
        if rng.random() < textured_share:
            return Material(np.ones(3), int(rng.integers(len(self.assets.textures))), repeat, *gloss)
        return Material(random_colour(ranges, rng), None, repeat, *gloss)

    def _background(self, centre: np.ndarray, eye: np.ndarray, rng: np.random.Generator) -> list[Shape]:
        """The ground, and a wall behind the part for views that see the horizon."""
        ranges, diameter = self.config.materials, self._part.diameter
        towards_eye = direction(np.arctan2(eye[1] - centre[1], eye[0] - centre[0]), 0)
        wall = rigid(rotation_between(_UP, towards_eye), centre - towards_eye * rng.uniform(2, 6) * diameter)
        ground = rigid(rotation_about_z(rng.uniform(0, 2 * np.pi)), np.append(rng.uniform(-3, 3, 2) * diameter, 0))
        planes = []
        for pose in (ground, wall):
            repeat = 2 * _PLANE_HALF_SIZE / _log_uniform(ranges.background_tile, rng)
            material = self._material(ranges.background_textured_share, repeat, rng)
            planes.append(Shape("plane", pose, np.full(3, _PLANE_HALF_SIZE * diameter), material))
        return planes

    def _clutter(self, centre: np.ndarray, eye: np.ndarray, rng: np.random.Generator) -> list[Shape]:
        ranges, diameter = self.config.clutter, self._part.diameter
        distractors = _count(ranges.distractors, rng)
        occluders = _count(ranges.occluders, rng) if rng.random() < ranges.occluded_share else 0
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
            material = self._material(self.config.materials.textured_share, rng.uniform(0.2, 1.2), rng)
            shapes.append(Shape(kind, rigid(rotation, position), half_size, material))
        return shapes

    def _lights(self, rng: np.random.Generator) -> list[Light]:
        ranges = self.config.lights
        strengths = np.sort(rng.dirichlet(np.ones(_count(ranges.count, rng))))[::-1] * rng.uniform(*ranges.intensity)
        shadows = rng.random() < ranges.shadow_share
        return [
            Light(
                -direction(rng.uniform(0, 2 * np.pi), _angle(ranges.elevation_deg, rng)),
                strength * rng.uniform(*ranges.tint, 3),
                shadows and index == 0,
            )
            for index, strength in enumerate(strengths)
        ]
