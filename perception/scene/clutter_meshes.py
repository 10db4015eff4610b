"""The user's own clutter: meshes that lie around the part at their true size, and get no labels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.errors import require
from perception.formats.files import visible_entries
from perception.formats.mesh_files import MESH_SUFFIXES
from perception.formats.meshes import read_mesh
from perception.geometry.poses import direction, transform
from perception.scene.assets import Assets, Body, make_body
from perception.scene.config import ClutterRanges, PartRanges
from perception.scene.description import Sphere
from perception.scene.layout import lying_pose

_MAX_MESHES = 64  # The renderer holds a slot for each.
_ORIENTATIONS = PartRanges(upright=0.3, resting=0.7, any=0, tilt_deg=(0, 0))
_FRAMED_FRACTION = (0.5, 1.0)  # Of a mesh's diameter, when the camera is aimed at it.
_CLOSEST_SPACING = 0.7  # Over the distance at which two bounding spheres touch. Few things fill their sphere.


def load_clutter(paths: Sequence[Path], units: str | None, parts: Sequence[Body]) -> list[Body]:
    """Reads mesh files, and those in folders. A copy of one of the `parts` is left out, as it would have no label."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        found = sorted(entry for entry in visible_entries(path) if entry.suffix.lower() in MESH_SUFFIXES)
        require(found, f"{path} holds no mesh for clutter. Give files of {', '.join(MESH_SUFFIXES)}.")
        files += found
    require(len(files) <= _MAX_MESHES, f"There are {len(files)} clutter meshes. Give at most {_MAX_MESHES}.")

    clutter = []
    for path in files:
        mesh = read_mesh(path, units)
        if not any(np.array_equal(mesh.part.vertices, body.mesh.part.vertices) for body in parts):
            clutter.append(replace(make_body(mesh), file=path))
    return clutter


def place_clutter(
    assets: Assets,
    ranges: ClutterRanges,
    obstacles: Sequence[Sphere],
    rng: np.random.Generator,
) -> list[tuple[int, np.ndarray]]:
    """Lays some of the meshes around the first obstacle, and leaves out those that would meet another.

    Returns each one's index into `Assets.meshes`, and its `world_from_mesh` (4, 4).
    """
    if not assets.clutter:
        return []
    count = min(int(rng.integers(*ranges.meshes, endpoint=True)), len(assets.clutter))
    target = obstacles[0]
    taken = list(obstacles)
    placed = []
    for index in rng.choice(len(assets.clutter), count, replace=False).tolist():
        body = assets.clutter[index]
        radius = body.mesh.part.diameter / 2
        min_distance = _CLOSEST_SPACING * (target.radius + radius)
        distance = min_distance + ranges.spread * target.radius * rng.random() ** 2
        position = target.centre[:2] + distance * direction(rng.uniform(0, 2 * np.pi), 0)[:2]
        world_from_mesh = lying_pose(body, _ORIENTATIONS, position, rng)
        centre = transform(world_from_mesh, body.mesh.part.centre)

        is_clear = all(
            np.linalg.norm(position - other.centre[:2]) > _CLOSEST_SPACING * (radius + other.radius)
            for other in taken[1:]
        )
        if is_clear:
            taken.append(Sphere(centre, radius))
            placed.append((assets.clutter_indices[index], world_from_mesh))
    return placed


def sample_clutter_target(assets: Assets, placed: Sequence[tuple[int, np.ndarray]], rng: np.random.Generator) -> Sphere:
    """Chooses one of the placed meshes, or a piece of it, for the camera to frame as it would the part."""
    mesh_index, world_from_mesh = placed[int(rng.integers(len(placed)))]
    part = assets.meshes[mesh_index].part
    fraction = rng.uniform(*_FRAMED_FRACTION)
    (surface_point,) = part.random_points(1, rng)
    centre = surface_point + fraction**2 * (part.centre - surface_point)
    return Sphere(transform(world_from_mesh, centre), fraction * part.diameter / 2)


def clear_of_camera(
    assets: Assets, placed: Sequence[tuple[int, np.ndarray]], camera_position: np.ndarray
) -> list[tuple[int, np.ndarray]]:
    """The placed meshes whose bounding spheres do not hold the camera."""
    kept = []
    for mesh_index, world_from_mesh in placed:
        part = assets.meshes[mesh_index].part
        if np.linalg.norm(camera_position - transform(world_from_mesh, part.centre)) > part.diameter / 2:
            kept.append((mesh_index, world_from_mesh))
    return kept
