"""Samples domain-randomized scenes. A scene depends only on the config, the assets and the random generator.

The order of the random draws is part of the dataset format, because a dataset can be resumed and extended. For the
same reason, a feature that is switched off draws no random number.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import direction, orbit, random_rotation, rigid, rotation_about_z, rotation_between
from perception.scene.assets import Assets
from perception.scene.clutter_meshes import clear_of_camera, place_clutter, sample_clutter_target
from perception.scene.config import Range, SceneConfig
from perception.scene.description import SOLIDS, Capacity, Light, Material, MeshInstance, Scene, Shape, Sphere
from perception.scene.framing import sample_framing
from perception.scene.layout import Layout, LayoutSampler
from perception.scene.metal import with_metal
from perception.scene.robot import pose_robot
from perception.scene.textures import random_colour

_Z_AXIS = np.array([0, 0, 1.0])
_PLANE_HALF_SIZE = 60  # Diameters, which is past the edge of any view.
_BACKDROP_DISTANCE = (2, 6)  # Diameters behind the part.
_MAX_GROUND_SHIFT = 3  # Diameters by which the ground moves, so that its texture is not aligned with the part.
_BIN_WALLS = 4
_VIEW_TRIES = 8
_FILLED_RADIUS = 0.7  # Of a bounding sphere, the part that a typical part fills.
_HEADING_TOLERANCE = 1e-12  # A camera straight above the part has no heading.
_TUMBLED_DISTRACTOR_PROB = 0.4  # The other distractors stand upright.
_CLUTTER_TEXTURE_REPEAT = (0.2, 1.2)


class _View(NamedTuple):
    camera: Camera
    world_from_camera: np.ndarray
    occluders: list[Shape]


def _sample_radians(degrees: Range, rng: np.random.Generator) -> float:
    return float(np.radians(rng.uniform(*degrees)))


def sample_log_uniform(bounds: Range, rng: np.random.Generator) -> float:
    low, high = bounds
    return float(low * (high / low) ** rng.random())


def sample_count(bounds: tuple[int, int], rng: np.random.Generator) -> int:
    return int(rng.integers(*bounds, endpoint=True))


def sample_dome(rng: np.random.Generator) -> tuple[float, float]:
    """A value for `Scene.dome`."""
    choice = rng.random()
    rotation = rng.uniform(0, 2 * np.pi)
    return choice, rotation


class Sampler:
    """Samples the scenes of one render job."""

    def __init__(self, config: SceneConfig, assets: Assets) -> None:
        self.config = config
        self.assets = assets
        self._layouts = LayoutSampler(config, assets)

    @property
    def capacity(self) -> Capacity:
        """Upper bounds on what this sampler's scenes hold."""
        config = self.config
        camera = self.assets.camera
        width = camera.width if camera else config.view.size
        height = camera.height if camera else config.view.size

        # Clutter cycles through the kinds of solid, so each kind needs only its part of the total.
        max_clutter = config.clutter.distractors[1] + config.clutter.occluders[1]
        solids_per_kind = math.ceil(max_clutter / len(SOLIDS))
        if config.bin.prob > 0:
            solids_per_kind += _BIN_WALLS

        mesh_slots = []
        for mesh_index in range(len(self.assets.meshes)):
            is_part = mesh_index < len(self.assets.bodies)
            max_instances = config.part.instances[1] if is_part else 1
            mesh_slots += [mesh_index] * max_instances
        return Capacity(width, height, solids_per_kind, config.lights.count[1], tuple(mesh_slots))

    def capacity_for_views(self, count: int) -> Capacity:
        """`capacity`, for the scenes of `sample_views`."""
        occluders_per_kind = math.ceil(self.config.clutter.occluders[1] / len(SOLIDS))
        return replace(self.capacity, solids=self.capacity.solids + (count - 1) * occluders_per_kind)

    def sample(self, rng: np.random.Generator, pile_seed: Sequence[int] = (0,)) -> Scene:
        """Samples a whole scene: a crop or a detection view of one part, or a full frame if the assets have a camera.

        Scenes with the same `pile_seed` show the same pile, if they show one.
        """
        return self.sample_views(1, rng, pile_seed)[0]

    def sample_views(self, count: int, rng: np.random.Generator, pile_seed: Sequence[int] = (0,)) -> list[Scene]:
        """Samples scenes that differ only in the camera. All look from the side that the backdrop faces."""
        layout = self._layouts.sample(list(pile_seed), rng)
        spheres = layout.spheres(self.assets)
        clutter_poses = layout.clutter if layout.bin else place_clutter(self.assets, self.config.clutter, spheres, rng)
        is_hard_negative = bool(clutter_poses) and rng.random() < self.config.clutter.target_prob
        target = sample_clutter_target(self.assets, clutter_poses, rng) if is_hard_negative else spheres[0]
        camera, world_from_camera = self._sample_camera(target, layout.bin is not None, rng)
        scene = self.sample_around(layout, camera, world_from_camera, rng)

        parts_are_absent = rng.random() < self.config.part.absent_prob
        parts = [] if parts_are_absent or is_hard_negative else scene.placed
        dome = sample_dome(rng)
        links = self._sample_robot(layout, world_from_camera[:3, 3], rng)
        clutter_poses = clear_of_camera(self.assets, clutter_poses, world_from_camera[:3, 3])
        clutter = self._with_materials(clutter_poses, rng) if clutter_poses else []
        scene = self._with_shading(replace(scene, placed=parts + links + clutter, dome=dome), rng)
        return self._with_more_views(scene, count, target, layout.bin is not None, rng)

    def _with_more_views(
        self, scene: Scene, count: int, target: Sphere, is_in_bin: bool, rng: np.random.Generator
    ) -> list[Scene]:
        """Each view brings its own occluders. Of several, the one is taken that shares the fewest with other views."""
        views = [_View(scene.camera, scene.world_from_camera, [])]
        first_position = scene.world_from_camera[:3, 3]
        solids = [shape for shape in scene.shapes if shape.kind != "plane"]
        occluders = [shape for shape in solids if count > 1 and _count_blocking([shape], target, [first_position])]
        while len(views) < count:
            positions = [view.world_from_camera[:3, 3] for view in views]
            is_occluded = rng.random() < self.config.clutter.occlusion_prob
            tries: list[tuple[int, _View]] = []
            while len(tries) < _VIEW_TRIES and (not tries or tries[-1][0]):
                view = self._sample_view(target, first_position, is_in_bin, is_occluded, rng)
                conflicts = _count_blocking(occluders, target, [view.world_from_camera[:3, 3]])
                tries.append((conflicts + _count_blocking(view.occluders, target, positions), view))
            _, view = min(tries, key=lambda entry: entry[0])
            views.append(view)
            occluders += view.occluders
        shapes = scene.shapes + [occluder for view in views for occluder in view.occluders]
        return [replace(scene, camera=camera, world_from_camera=pose, shapes=shapes) for camera, pose, _ in views]

    def _sample_view(
        self, target: Sphere, first_position: np.ndarray, is_in_bin: bool, is_occluded: bool, rng: np.random.Generator
    ) -> _View:
        """One from the side of the first camera, since the backdrop stands opposite."""
        while True:
            camera, world_from_camera = self._sample_camera(target, is_in_bin, rng)
            position = world_from_camera[:3, 3]
            if (first_position - target.centre)[:2] @ (position - target.centre)[:2] >= -_HEADING_TOLERANCE:
                break
        kinds = _sample_kinds(sample_count(self.config.clutter.occluders, rng) if is_occluded else 0, rng)
        return _View(camera, world_from_camera, [self._sample_occluder(kind, target, position, rng) for kind in kinds])

    def sample_around(
        self, layout: Layout, camera: Camera, world_from_camera: np.ndarray, rng: np.random.Generator, wall: bool = True
    ) -> Scene:
        """Samples the background, clutter, materials and lights for given parts and a given camera.

        Without `wall`, there is no backdrop behind the parts.
        """
        camera_position = world_from_camera[:3, 3]
        target, *other_parts = layout.spheres(self.assets)
        obstacles = [layout.bin] if layout.bin else other_parts

        ground, backdrop = self._sample_background(target, obstacles, camera_position, rng)
        shapes = [ground, backdrop] if wall else [ground]
        shapes += self._sample_clutter(target, obstacles, camera_position, rng)
        if layout.walls:
            material = self._sample_object_material(rng)
            shapes += [Shape("box", side.world_from_box, side.half_size, material) for side in layout.walls]

        placed = self._with_materials(layout.parts, rng)
        ambient = self.sample_ambient(rng)
        lights = self.sample_lights(rng)
        return Scene(camera, world_from_camera, placed, shapes, lights, ambient)

    def resample_appearance(self, scene: Scene, rng: np.random.Generator) -> Scene:
        """Keeps a scene's geometry and camera, and samples new materials and lights."""
        ranges = self.config.materials
        shapes = []
        for shape in scene.shapes:
            texture_prob = ranges.background_texture_prob if shape.kind == "plane" else ranges.texture_prob
            material = self.sample_material(texture_prob, shape.material.repeat, rng)
            shapes.append(replace(shape, material=material))

        poses = [(placed.mesh, placed.world_from_mesh) for placed in scene.placed]
        placed = self._with_materials(poses, rng)
        ambient = self.sample_ambient(rng)
        lights = self.sample_lights(rng)
        dome = sample_dome(rng)
        resampled = replace(scene, placed=placed, shapes=shapes, lights=lights, ambient=ambient, dome=dome)
        return self._with_shading(resampled, rng)

    def _with_shading(self, scene: Scene, rng: np.random.Generator) -> Scene:
        """Adds what only a pose encoder's training frames have: metal, exposure and ambient occlusion."""
        ranges = self.config.shading
        scene = replace(with_metal(scene, self.assets, self.config.part.metal_prob, rng), samples=ranges.samples)
        if ranges.ambient_occlusion[1] > 0:
            scene = replace(scene, ambient_occlusion=rng.uniform(*ranges.ambient_occlusion))
        brightness = scene.ambient.mean() + sum(light.colour.mean() for light in scene.lights)
        exposure = self.config.exposure
        if exposure is None or brightness == 0:
            return scene
        gain = np.clip(brightness, *exposure) / brightness
        lights = [replace(light, colour=gain * light.colour) for light in scene.lights]
        return replace(scene, lights=lights, ambient=gain * scene.ambient)

    def _sample_camera(self, target: Sphere, is_in_bin: bool, rng: np.random.Generator) -> tuple[Camera, np.ndarray]:
        """The intrinsics and `world_from_camera` of a camera that has the target in view."""
        ranges = self.config.view
        camera = self.assets.camera
        if camera is None:
            span_range, max_shift = sample_framing(ranges, rng)
            distance = sample_log_uniform(ranges.distance, rng)
            camera = self._sample_intrinsics(span_range, distance, rng)
        else:
            max_shift = ranges.detection_shift
            distance = sample_log_uniform(ranges.distance, rng)

        azimuth = _sample_radians(ranges.azimuth_deg, rng)
        lowest, highest = ranges.elevation_deg
        if is_in_bin and self.config.bin.min_elevation_deg < highest:
            lowest = max(lowest, self.config.bin.min_elevation_deg)
        elevation = _sample_radians((lowest, highest), rng)
        is_overhead = elevation > np.radians(ranges.overhead_deg)
        roll = _sample_radians((-180, 180) if is_overhead else ranges.roll_deg, rng)
        world_from_centred_camera = orbit(target.centre, distance * 2 * target.radius, azimuth, elevation, roll)

        # The camera is then rotated, so that the target appears off centre.
        image_size = np.array([camera.width, camera.height])
        target_pixel = (image_size - 1) / 2 + rng.uniform(-1, 1, 2) * max_shift * image_size
        centred_camera_from_camera = rigid(rotation_between(camera.rays(target_pixel), _Z_AXIS))
        return camera, world_from_centred_camera @ centred_camera_from_camera

    def _sample_intrinsics(self, span_range: Range, distance: float, rng: np.random.Generator) -> Camera:
        """A square camera in which a part at `distance` diameters has a span in `span_range`."""
        ranges = self.config.view
        fx = sample_log_uniform(span_range, rng) * ranges.size * distance
        cx, cy = (ranges.size - 1) / 2 + rng.uniform(-1, 1, 2) * ranges.principal_shift * ranges.size
        fy = fx * rng.uniform(*ranges.aspect)
        return Camera(ranges.size, ranges.size, fx, fy, float(cx), float(cy))

    def _sample_robot(
        self, layout: Layout, camera_position: np.ndarray, rng: np.random.Generator
    ) -> list[MeshInstance]:
        """The robot's links, or none if this scene has no robot."""
        robot = self.assets.robot
        ranges = self.config.robot
        if robot is None or rng.random() >= ranges.prob:
            return []
        link_poses = pose_robot(robot, ranges, layout.spheres(self.assets), camera_position, rng)
        first_link_mesh = len(self.assets.bodies)
        return self._with_materials(list(enumerate(link_poses, first_link_mesh)), rng)

    def sample_objects(self, rng: np.random.Generator) -> list[MeshInstance]:
        """The assets' objects with their materials, at the origin."""
        return [
            MeshInstance(index, np.eye(4), *self.sample_mesh_appearance(index, rng))
            for index in self.assets.object_indices
        ]

    def _with_materials(self, poses: Sequence[tuple[int, np.ndarray]], rng: np.random.Generator) -> list[MeshInstance]:
        """Samples materials for pairs of a mesh's index and its `world_from_mesh`.

        Instances of one mesh share a material, as real ones do.
        """
        # Mesh 0's material is sampled even when it is absent, which keeps the order of the draws.
        mesh_indices = sorted({0} | {mesh_index for mesh_index, _ in poses})
        appearances = {mesh_index: self.sample_mesh_appearance(mesh_index, rng) for mesh_index in mesh_indices}
        placed = []
        for mesh_index, world_from_mesh in poses:
            material, keeps_own_colours = appearances[mesh_index]
            placed.append(MeshInstance(mesh_index, world_from_mesh, material, keeps_own_colours))
        return placed

    def sample_mesh_appearance(self, mesh_index: int, rng: np.random.Generator) -> tuple[Material, bool]:
        """A mesh's material, and whether it keeps its own colours, which the material then only tints."""
        keeps_own_colours = False
        if self.assets.meshes[mesh_index].colours is not None:
            keeps_own_colours = rng.random() >= self.config.part.repaint_prob
        material = self._sample_object_material(rng)
        if keeps_own_colours:
            tint = rng.uniform(*self.config.part.tint, 3)
            material = replace(material, colour=tint, texture=None)
        return material, keeps_own_colours

    def _sample_object_material(self, rng: np.random.Generator) -> Material:
        """For parts, links and bins, which are textured half as often as clutter."""
        return self.sample_material(self.config.materials.texture_prob / 2, 1.0, rng)

    def sample_material(self, texture_prob: float, repeat: float, rng: np.random.Generator) -> Material:
        ranges = self.config.materials
        specular = rng.uniform(*ranges.specular)
        shininess = rng.uniform(*ranges.shininess)
        if rng.random() < texture_prob:
            texture = int(rng.integers(len(self.assets.textures)))
            return Material(np.ones(3), texture, repeat, specular, shininess)
        return Material(random_colour(ranges, rng), None, repeat, specular, shininess)

    def _sample_background(
        self, target: Sphere, obstacles: list[Sphere], camera_position: np.ndarray, rng: np.random.Generator
    ) -> tuple[Shape, Shape]:
        """The ground, and a vertical backdrop behind all the parts, for views that would see the horizon."""
        diameter = 2 * target.radius
        target_to_camera = camera_position - target.centre
        towards_camera = direction(np.arctan2(target_to_camera[1], target_to_camera[0]), 0)

        obstacle_extents = [(target.centre - sphere.centre) @ towards_camera + sphere.radius for sphere in obstacles]
        min_distance = max(obstacle_extents, default=0) / diameter
        distance = max(rng.uniform(*_BACKDROP_DISTANCE), min_distance)
        backdrop_position = target.centre - towards_camera * distance * diameter
        world_from_backdrop = rigid(rotation_between(_Z_AXIS, towards_camera), backdrop_position)

        ground_rotation = rotation_about_z(rng.uniform(0, 2 * np.pi))
        ground_shift = rng.uniform(-_MAX_GROUND_SHIFT, _MAX_GROUND_SHIFT, 2) * diameter
        world_from_ground = rigid(ground_rotation, np.append(ground_shift, 0))

        ground = self._sample_plane(world_from_ground, diameter, rng)
        backdrop = self._sample_plane(world_from_backdrop, diameter, rng)
        return ground, backdrop

    def _sample_plane(self, world_from_plane: np.ndarray, diameter: float, rng: np.random.Generator) -> Shape:
        ranges = self.config.materials
        repeat = 2 * _PLANE_HALF_SIZE / sample_log_uniform(ranges.background_tile, rng)
        material = self.sample_material(ranges.background_texture_prob, repeat, rng)
        return Shape("plane", world_from_plane, np.full(3, _PLANE_HALF_SIZE * diameter), material)

    def _sample_clutter(
        self, target: Sphere, obstacles: list[Sphere], camera_position: np.ndarray, rng: np.random.Generator
    ) -> list[Shape]:
        """Distractors, without those that would stand in one of the `obstacles`, and then occluders."""
        ranges = self.config.clutter
        distractor_count = sample_count(ranges.distractors, rng)
        occluder_count = 0
        if rng.random() < ranges.occlusion_prob:
            occluder_count = sample_count(ranges.occluders, rng)
        kinds = _sample_kinds(distractor_count + occluder_count, rng)

        shapes = []
        for kind in kinds[:distractor_count]:
            distractor = self._sample_distractor(kind, target, rng)
            if all(stands_clear_of(distractor, obstacle) for obstacle in obstacles):
                shapes.append(distractor)
        for kind in kinds[distractor_count:]:
            shapes.append(self._sample_occluder(kind, target, camera_position, rng))
        return shapes

    def _sample_distractor(self, kind: str, target: Sphere, rng: np.random.Generator) -> Shape:
        """A solid on the ground, near the target and clear of it."""
        ranges = self.config.clutter
        diameter = 2 * target.radius
        half_size = _sample_half_size(kind, ranges.size, diameter, rng)
        heading = direction(rng.uniform(0, 2 * np.pi), 0)

        min_distance = target.radius + half_size.max()
        max_distance = max(min_distance, ranges.spread * diameter)
        distance = rng.uniform(min_distance, max_distance)
        position = np.append(target.centre[:2] + heading[:2] * distance, half_size[2])

        is_tumbled = rng.random() < _TUMBLED_DISTRACTOR_PROB
        rotation = random_rotation(rng) if is_tumbled else rotation_about_z(rng.uniform(0, np.pi))
        return Shape(kind, rigid(rotation, position), half_size, self.sample_clutter_material(rng))

    def _sample_occluder(
        self, kind: str, target: Sphere, camera_position: np.ndarray, rng: np.random.Generator
    ) -> Shape:
        """A solid that floats just in front of the target, a little off the ray from the target to the camera."""
        ranges = self.config.clutter
        diameter = 2 * target.radius
        half_size = _sample_half_size(kind, ranges.occluder_size, diameter, rng)
        heading = direction(rng.uniform(0, 2 * np.pi), 0)

        # These two offsets are in a frame whose z axis is that ray.
        across_ray = heading * rng.uniform(*ranges.occluder_offset) * diameter
        along_ray = _Z_AXIS * (target.radius + half_size.max())
        world_from_ray = rotation_between(_Z_AXIS, camera_position - target.centre)
        position = target.centre + world_from_ray @ (across_ray + along_ray)

        rotation = random_rotation(rng)
        return Shape(kind, rigid(rotation, position), half_size, self.sample_clutter_material(rng))

    def sample_clutter_material(self, rng: np.random.Generator) -> Material:
        repeat = rng.uniform(*_CLUTTER_TEXTURE_REPEAT)
        return self.sample_material(self.config.materials.texture_prob, repeat, rng)

    def sample_ambient(self, rng: np.random.Generator) -> np.ndarray:
        """(3,) RGB intensity."""
        ranges = self.config.lights
        intensity = rng.uniform(*ranges.ambient)
        tint = rng.uniform(*ranges.tint, 3)
        return intensity * tint

    def sample_lights(self, rng: np.random.Generator) -> list[Light]:
        """Directional lights, the strongest first. Only that one may cast shadows."""
        ranges = self.config.lights
        count = sample_count(ranges.count, rng)
        fractions = np.sort(rng.dirichlet(np.ones(count)))[::-1]
        intensities = fractions * rng.uniform(*ranges.intensity)
        has_shadows = rng.random() < ranges.shadow_prob

        lights = []
        for index, intensity in enumerate(intensities):
            azimuth = rng.uniform(0, 2 * np.pi)
            elevation = _sample_radians(ranges.elevation_deg, rng)
            colour = intensity * rng.uniform(*ranges.tint, 3)
            casts_shadow = has_shadows and index == 0
            lights.append(Light(-direction(azimuth, elevation), colour, casts_shadow))
        return lights


def _sample_kinds(count: int, rng: np.random.Generator) -> list[str]:
    first_kind = rng.integers(len(SOLIDS))
    return [SOLIDS[(first_kind + index) % len(SOLIDS)] for index in range(count)]


def _count_blocking(shapes: Sequence[Shape], target: Sphere, camera_positions: Sequence[np.ndarray]) -> int:
    """The pairs of a solid and a camera in which the solid probably hides some of the target."""
    count = 0
    for position in camera_positions:
        towards_camera = (position - target.centre) / np.linalg.norm(position - target.centre)
        for shape in shapes:
            offset = shape.world_from_shape[:3, 3] - target.centre
            along = offset @ towards_camera
            across = np.linalg.norm(offset - along * towards_camera)
            count += bool(along > 0 and across < _FILLED_RADIUS * target.radius + shape.half_size.max())
    return count


def _sample_half_size(kind: str, size_range: Range, diameter: float, rng: np.random.Generator) -> np.ndarray:
    """`Shape.half_size` (3,) in metres, from a range in diameters."""
    half_size = rng.uniform(*size_range, 3) * diameter
    if kind == "capsule":
        half_size[0] /= 2  # Its caps add the radius to its length.
    return half_size


def stands_clear_of(shape: Shape, obstacle: Sphere) -> bool:
    """Whether the two are apart, as seen from above."""
    offset = shape.world_from_shape[:3, 3] - obstacle.centre
    gap = np.linalg.norm(offset[:2]) - obstacle.radius
    return bool(gap > shape.half_size.max())
