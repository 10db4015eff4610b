"""Samples what surrounds the arm and the part in a workcell's whole frames: the table, the room, clutter and lights.

The world frame of these scenes is the robot's base frame.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from perception.geometry.camera import Camera
from perception.geometry.poses import direction, random_rotation, rigid, rotation_about_z, rotation_between
from perception.scene.assets import Assets
from perception.scene.config import Range, SceneConfig
from perception.scene.description import Light, Material, MeshInstance, Scene, Shape, Sphere
from perception.scene.sampler import Sampler, sample_count, sample_log_uniform, stands_clear_of

_Z_AXIS = np.array([0, 0, 1.0])
_WALL_ROTATIONS = np.array([rotation_between(_Z_AXIS, -direction(side * np.pi / 2, 0)) for side in range(4)])
ROOM_PLANES = 2 + len(_WALL_ROTATIONS)
"""The table, the floor and the walls."""

# These are in radii of the workcell.
_ROOM_HALF_SIZE = (1.05, 2.5)
_TABLE_HEIGHT = (0.2, 1.0)
_MAX_TABLE_MARGIN = 0.8
_WALL_TILE = (0.3, 3.0)

_ENDLESS_TABLE_PROB = 0.3
_FILL_OF_BOX = {"box": 1.0, "cylinder": np.pi / 4, "ellipsoid": np.pi / 6}
"""The kinds of distractor, and the part of its bounding box that each fills."""
_PART_SIZED = (0.6, 1.5)  # Factors on the part's half sizes.
_CONFUSABLE_RATIO = 1.45  # A solid of the part's kind whose sides are all within this factor could be the part.
_ASPECT = (0.5, 2.0)  # Factors on each side of a distractor.
_FLAT_PROB = 0.15  # Such as tape or paper.
_FLAT_HALF_HEIGHT = 0.004  # Diameters.
_TUMBLED_PROB = 0.15
_IN_REGION_PROB = 0.4  # The others are anywhere in view.
_PLACEMENT_TRIES = 4

_PLAIN_TABLE = Material(np.full(3, 0.45))
_PLAIN_ROOM = Material(np.full(3, 0.65))
_PLAIN_MESH = Material(np.full(3, 0.85))
_OWN_COLOURS = Material(np.ones(3))
_PLAIN_LIGHT = Light(-direction(np.radians(30), np.radians(60)), np.full(3, 0.6), casts_shadow=False)
_PLAIN_AMBIENT = np.full(3, 0.5)
_HELD_OUT_MESH = Material(np.array([0.35, 0.55, 0.8]), specular=0.2)


class Viewpoint(NamedTuple):
    camera: Camera
    base_from_camera: np.ndarray
    """(4, 4), with the arm at its home pose."""


@dataclass(frozen=True)
class WorkcellGeometry:
    """What the surroundings must leave room for. Lengths are in metres in the base frame."""

    region: np.ndarray
    """(2, 2) the low and the high corner of the rectangle in which the part's centre lies."""
    table_height: float
    viewpoints: list[Viewpoint]
    arm_points: np.ndarray
    """(A, 3) points that outline the arm's workspace. It is empty without an arm."""
    objects: list[Sphere]
    """Around what the task has put on the table."""


class _Room(NamedTuple):
    shapes: list[Shape]
    """The table, and then the floor and the walls."""
    table: np.ndarray
    """(2, 2) the table's low and high corner."""


def _log_uniform(bounds: Range, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    low, high = np.log(bounds)
    return np.exp(rng.uniform(low, high, shape))


class WorkcellSampler:
    """Samples scenes whose `placed` are all the assets' meshes, at the origin: the caller poses them for each frame."""

    def __init__(self, config: SceneConfig, assets: Assets, geometry: WorkcellGeometry) -> None:
        self._ranges = config.pixels
        self._materials = config.materials
        self._assets = assets
        self._geometry = geometry
        self._sampler = Sampler(config, assets)
        self.slots = len(assets.meshes) + ROOM_PLANES + self._ranges.distractors[1]
        """The most meshes and shapes that a scene holds."""
        self.lights = config.lights.count[1]

        part = assets.mesh.part
        self._diameter = part.diameter
        self._part_half_size = np.sort(np.ptp(part.vertices, axis=0) / 2).clip(min=part.diameter / 100)
        self._part_kind = self._nearest_kind()

        self._centre = np.append(geometry.region.mean(axis=0), geometry.table_height)
        camera_positions = [viewpoint.base_from_camera[:3, 3] for viewpoint in geometry.viewpoints]
        self._camera_positions = np.array(camera_positions)
        corners = np.column_stack([geometry.region, np.full(2, geometry.table_height)])
        points = np.vstack([corners, self._camera_positions, geometry.arm_points])
        self.radius = np.linalg.norm(points - self._centre, axis=1).max() + part.diameter

    def sample(
        self, part_centre: np.ndarray, geometry_rng: np.random.Generator, appearance_rng: np.random.Generator
    ) -> Scene:
        """A scene whose clutter is clear of a part at `part_centre` (3,). Its shapes depend only on `geometry_rng`."""
        if self._ranges.appearance == "plain":
            return self._plain_scene()
        if self._ranges.room_seed is None:
            room = self._sample_room(geometry_rng, appearance_rng)
        else:
            room_rng = np.random.default_rng(self._ranges.room_seed)
            room = self._sample_room(room_rng, room_rng)
        shapes = room.shapes + self._sample_clutter(part_centre, room.table, geometry_rng, appearance_rng)
        placed = [self._sample_part(appearance_rng), *self._sample_links(appearance_rng)]
        placed += self._sampler.sample_objects(appearance_rng)
        lights = self._sampler.sample_lights(appearance_rng)
        return self._scene(placed, shapes, lights, self._sampler.sample_ambient(appearance_rng))

    def _scene(
        self, placed: list[MeshInstance], shapes: list[Shape], lights: list[Light], ambient: np.ndarray
    ) -> Scene:
        camera, base_from_camera = self._geometry.viewpoints[0]
        return Scene(camera, base_from_camera, placed, shapes, lights, ambient)

    def _plain_scene(self) -> Scene:
        half_size = _ROOM_HALF_SIZE[1] * self.radius
        table = Shape("plane", rigid(translation=self._centre), np.full(3, 2 * half_size), _PLAIN_TABLE)
        walls = self._walls(half_size, yaw=0.0, material=_PLAIN_ROOM)
        placed = [self._unvaried_mesh(index, _PLAIN_MESH) for index in range(len(self._assets.meshes))]
        return self._scene(placed, [table, *walls], [_PLAIN_LIGHT], _PLAIN_AMBIENT)

    def _unvaried_mesh(self, index: int, if_colourless: Material) -> MeshInstance:
        has_colours = self._assets.meshes[index].colours is not None
        return MeshInstance(index, np.eye(4), _OWN_COLOURS if has_colours else if_colourless, has_colours)

    def _sample_part(self, rng: np.random.Generator) -> MeshInstance:
        if self._ranges.appearance == "held_out" and self._assets.mesh.colours is None:
            return self._unvaried_mesh(0, _HELD_OUT_MESH)  # A real part has one colour, though its mesh has none.
        material, keeps_own_colours = self._sampler.sample_mesh_appearance(0, rng)
        return MeshInstance(0, np.eye(4), material, keeps_own_colours)

    def _sample_links(self, rng: np.random.Generator) -> list[MeshInstance]:
        """The links share a tint or a paint, but half of the repainted arms have a paint for each link."""
        ranges = self._ranges
        is_repainted = rng.random() < ranges.arm_repaint_prob
        has_many_paints = is_repainted and rng.random() < 0.5
        material = self._sampler.sample_material(0.0, 1.0, rng)
        if not is_repainted:
            material = replace(material, colour=rng.uniform(*ranges.arm_tint, 3))
        links = []
        for index in range(1, 1 + len(self._assets.links)):
            if has_many_paints:
                material = self._sampler.sample_material(self._materials.texture_prob / 2, 1.0, rng)
            links.append(MeshInstance(index, np.eye(4), material, keeps_own_colours=not is_repainted))
        return links

    def _sample_room(self, geometry_rng: np.random.Generator, appearance_rng: np.random.Generator) -> _Room:
        """A table that holds the region, and a floor and four walls around all the cameras and the arm."""
        half_size = geometry_rng.uniform(*_ROOM_HALF_SIZE) * self.radius
        if geometry_rng.random() < _ENDLESS_TABLE_PROB:
            margins = np.full((2, 2), 2 * half_size)
        else:
            margins = self._diameter + self.radius * _MAX_TABLE_MARGIN * geometry_rng.random((2, 2)) ** 2
        corners = self._geometry.region + margins * [[-1], [1]]

        # The table's texture is stretched if its sides differ, which adds variety.
        table_half_size = np.append(np.ptp(corners, axis=0) / 2, 1.0)
        table_pose = rigid(translation=np.append(corners.mean(axis=0), self._geometry.table_height))
        table_tile = sample_log_uniform(self._ranges.table_tile, appearance_rng) * self._diameter
        table_material = self._sample_background(table_half_size[:2].mean(), table_tile, appearance_rng)
        table = Shape("plane", table_pose, table_half_size, table_material)

        floor_position = self._centre - _Z_AXIS * geometry_rng.uniform(*_TABLE_HEIGHT) * self.radius
        floor_pose = rigid(rotation_about_z(geometry_rng.uniform(0, 2 * np.pi)), floor_position)
        wall_tile = sample_log_uniform(_WALL_TILE, appearance_rng) * self.radius
        floor_material = self._sample_background(2 * half_size, wall_tile, appearance_rng)
        floor = Shape("plane", floor_pose, np.full(3, 2 * half_size), floor_material)

        wall_material = self._sample_background(2 * half_size, wall_tile, appearance_rng)
        walls = self._walls(half_size, geometry_rng.uniform(0, 2 * np.pi), wall_material)
        return _Room([table, floor, *walls], corners)

    def _sample_background(self, half_size: float, tile: float, rng: np.random.Generator) -> Material:
        return self._sampler.sample_material(self._materials.background_texture_prob, 2 * half_size / tile, rng)

    def _walls(self, distance: float, yaw: float, material: Material) -> list[Shape]:
        half_size = np.full(3, 2 * distance)
        return [
            Shape("plane", rigid(rotation, self._centre - distance * rotation[:, 2]), half_size, material)
            for rotation in rotation_about_z(yaw) @ _WALL_ROTATIONS
        ]

    def _sample_clutter(
        self,
        part_centre: np.ndarray,
        table: np.ndarray,
        geometry_rng: np.random.Generator,
        appearance_rng: np.random.Generator,
    ) -> list[Shape]:
        """Solids on the `table` (2, 2). Those that find no free place in a few tries are left out."""
        count = sample_count(self._ranges.distractors, geometry_rng)
        may_occlude = geometry_rng.random() < self._ranges.occlusion_prob
        kinds = geometry_rng.choice(list(_FILL_OF_BOX), count)
        half_sizes = self._sample_half_sizes(count, geometry_rng)

        positions = np.empty((count, _PLACEMENT_TRIES, 3))
        positions[..., :2] = self._sample_places(count * _PLACEMENT_TRIES, geometry_rng).reshape(
            -1, _PLACEMENT_TRIES, 2
        )
        positions[..., 2] = self._geometry.table_height + half_sizes[:, 2:]
        is_on_table = ((positions[..., :2] >= table[0]) & (positions[..., :2] <= table[1])).all(axis=-1)
        is_free = is_on_table & self._leaves_part_clear(positions, half_sizes, part_centre, may_occlude)
        is_kept = is_free.any(axis=1) & ~self._could_be_the_part(kinds, half_sizes)

        shapes = []
        for index in np.flatnonzero(is_kept):
            if geometry_rng.random() < _TUMBLED_PROB:
                rotation = random_rotation(geometry_rng)
            else:
                rotation = rotation_about_z(geometry_rng.uniform(0, np.pi))
            pose = rigid(rotation, positions[index, is_free[index].argmax()])
            material = self._sampler.sample_clutter_material(appearance_rng)
            shapes.append(Shape(str(kinds[index]), pose, half_sizes[index], material))
        return [shape for shape in shapes if all(stands_clear_of(shape, sphere) for sphere in self._geometry.objects)]

    def _sample_half_sizes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, 3) metres."""
        sizes = _log_uniform(self._ranges.distractor_size, (count, 1), rng) * self._diameter
        half_sizes = sizes * _log_uniform(_ASPECT, (count, 3), rng)
        half_sizes[rng.random(count) < _FLAT_PROB, 2] = _FLAT_HALF_HEIGHT * self._diameter
        part_sized = rng.permuted(self._part_half_size * rng.uniform(*_PART_SIZED, (count, 3)), axis=1)
        return np.where(rng.random((count, 1)) < self._ranges.part_sized_prob, part_sized, half_sizes)

    def _sample_places(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, 2) points of the table's plane: in and around the region, or under random pixels of a camera."""
        region = self._geometry.region
        in_region = rng.uniform(region[0] - self._diameter, region[1] + self._diameter, (count, 2))
        camera, base_from_camera = self._geometry.viewpoints[rng.integers(len(self._geometry.viewpoints))]
        pixels = rng.random((count, 2)) * (camera.width, camera.height)
        rays = camera.rays(pixels) @ base_from_camera[:3, :3].T
        height = base_from_camera[2, 3] - self._geometry.table_height
        in_view = base_from_camera[:2, 3] + rays[:, :2] * height / np.maximum(-rays[:, 2:], 1e-6)
        return np.where(rng.random((count, 1)) < _IN_REGION_PROB, in_region, in_view)

    def _leaves_part_clear(
        self, positions: np.ndarray, half_sizes: np.ndarray, part_centre: np.ndarray, may_occlude: bool
    ) -> np.ndarray:
        """Whether (N, T) solids at `positions` (N, T, 3) are clear of the part, and of each camera's view of it.

        With `may_occlude` they may cover the part up to about its middle.
        """
        offsets = positions - part_centre
        footprints = np.linalg.norm(half_sizes[:, :2], axis=1, keepdims=True)
        stands_clear = np.linalg.norm(offsets[..., :2], axis=-1) > footprints + self._diameter / 2

        to_cameras = self._camera_positions - part_centre
        fractions = (offsets @ to_cameras.T / np.square(to_cameras).sum(axis=1)).clip(0, 1)
        from_sight_lines = np.linalg.norm(offsets[..., None, :] - fractions[..., None] * to_cameras, axis=-1)
        if may_occlude:
            min_distances = half_sizes.max(axis=1, keepdims=True)
        else:
            min_distances = np.linalg.norm(half_sizes, axis=1, keepdims=True) + self._diameter / 2
        return stands_clear & (from_sight_lines.min(axis=-1) > min_distances)

    def _could_be_the_part(self, kinds: np.ndarray, half_sizes: np.ndarray) -> np.ndarray:
        """(N,) bool. A part without colours is known only by its shape, so no distractor may have that shape."""
        if self._assets.mesh.colours is not None:
            return np.zeros(len(kinds), bool)
        drawn_sizes = np.where((kinds == "cylinder")[:, None], half_sizes[:, [0, 0, 2]], half_sizes)
        log_ratios = np.log(np.sort(drawn_sizes, axis=1) / self._part_half_size)
        return (kinds == self._part_kind) & (np.abs(log_ratios).max(axis=1) < np.log(_CONFUSABLE_RATIO))

    def _nearest_kind(self) -> str:
        """The solid that fills its bounding box most nearly as the part's convex hull does."""
        from scipy.spatial import ConvexHull

        hull = ConvexHull(self._assets.bodies[0].hull_vertices, qhull_options="QJ")  # The option allows a flat part.
        fill = hull.volume / np.prod(2 * self._part_half_size)
        return min(_FILL_OF_BOX, key=lambda kind: abs(_FILL_OF_BOX[kind] - fill))
