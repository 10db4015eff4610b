"""What every scene of a render job shares: the parts and their stable poses, the robot and the textures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from perception.formats.meshes import diameter_of, model_info, read_mesh
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import rigid, rotation_between
from perception.scene.robot import Robot
from perception.scene.symmetries import declare_symmetries, find_symmetries

_Z_AXIS = np.array([0, 0, 1.0])
_MAX_SHEET_THICKNESS = 1e-3  # Diameters. A thinner part is treated as a flat sheet.
_UPRIGHT_COSINE = np.cos(np.radians(8))  # An axis that leans less than this from the vertical counts as upright.
_MAX_RIM_COSINE = 0.3  # Between a disc's axis and the normal of a facet of its rim.
_MIN_DISC_ASPECT = 1.8  # A disc's width over its thickness.
_MIN_RIM_FACETS = 9  # A plate with fewer sides can stand on each.
_FAR_ORIGIN = 3  # Diameters from the part's centre, beyond which the mesh's origin is worth a warning.


@dataclass(frozen=True, eq=False)
class Body:
    """A part's mesh, with what is needed to place it on the ground."""

    mesh: Mesh
    hull_vertices: np.ndarray
    """(H, 3) a subset of the convex hull's vertices in the part's frame, enough to find its lowest point."""
    resting_rotations: np.ndarray
    """(R, 3, 3) the `world_from_part` rotations of the part's stable poses on a level surface."""
    resting_probs: np.ndarray
    """(R,) the probability with which each stable pose is sampled."""
    file: Path | None = None
    """Where a piece of clutter came from."""


@dataclass(frozen=True, eq=False)
class Assets:
    """The meshes and textures that scenes refer to by index."""

    bodies: list[Body]
    textures: np.ndarray
    """(N, S, S, 3) uint8 RGB."""
    robot: Robot | None = None
    camera: Camera | None = None
    """If it is given, scenes are whole frames of this camera, and not small views around a part."""
    objects: Sequence[Mesh] = ()
    """What a task adds to a workcell, such as a tray."""
    clutter: Sequence[Body] = ()
    """The user's own distractors."""

    @property
    def mesh(self) -> Mesh:
        """The first part's mesh."""
        return self.bodies[0].mesh

    @property
    def part_meshes(self) -> list[Mesh]:
        return [body.mesh for body in self.bodies]

    @property
    def meshes(self) -> list[Mesh]:
        """The parts, which get labels, and then the robot's links, the clutter and the objects."""
        return [*self.part_meshes, *self.links, *self.clutter_meshes, *self.objects]

    @property
    def clutter_meshes(self) -> list[Mesh]:
        return [body.mesh for body in self.clutter]

    @property
    def clutter_indices(self) -> range:
        """Of the clutter among `meshes`."""
        first = len(self.bodies) + len(self.links)
        return range(first, first + len(self.clutter))

    @property
    def links(self) -> list[Mesh]:
        return [] if self.robot is None else self.robot.links

    @property
    def object_indices(self) -> range:
        """Of the objects among `meshes`."""
        return range(len(self.meshes) - len(self.objects), len(self.meshes))

    def describe(self) -> str:
        """One line about each part, from which a user can check its units, colours, symmetries and up axis."""
        lines = [_describe_body(body) for body in self.bodies]
        if self.clutter:
            sizes_mm = [1000 * mesh.part.diameter for mesh in self.clutter_meshes]
            lines.append(f"Clutter meshes: {len(sizes_mm)}, from {min(sizes_mm):.0f} to {max(sizes_mm):.0f} mm across.")
        return "\n".join(lines)


def make_assets(mesh: Mesh, textures: np.ndarray, others: Sequence[Mesh] = ()) -> Assets:
    """Assets for the part `mesh` and any `others`, with no robot and no camera."""
    bodies = [make_body(part_mesh) for part_mesh in (mesh, *others)]
    return Assets(bodies, textures)


def make_body(mesh: Mesh) -> Body:
    """Computes a part's stable poses."""
    import trimesh

    part = mesh.part
    directions = trimesh.creation.icosphere(2).vertices
    extreme_indices = [(part.vertices @ direction).argmax() for direction in directions]
    hull_vertices = part.vertices[np.unique(extreme_indices)]

    points = (hull_vertices - hull_vertices.mean(axis=0)) / part.diameter
    thinnest_axis = np.linalg.svd(points).Vh[2]
    if np.ptp(points @ thinnest_axis) > _MAX_SHEET_THICKNESS:
        poses, probabilities = trimesh.poses.compute_stable_poses(trimesh.convex.convex_hull(points))
    else:
        # A sheet has no volume to topple, and lies on either side.
        poses = [rigid(rotation_between(side * thinnest_axis, _Z_AXIS)) for side in (1, -1)]
        probabilities = [0.5, 0.5]

    # People stand a part on faces that a dropped part seldom lands on, so the rare poses are made more likely.
    rotations = np.array(poses)[:, :3, :3]
    is_kept = ~_stands_on_rim(rotations[:, 2], points)
    weights = np.sqrt(probabilities)[is_kept]
    return Body(mesh, hull_vertices, rotations[is_kept], weights / weights.sum())


def _stands_on_rim(up_directions: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns (R,) bool: the stable poses in which a disc stands on a facet of its rim. A real one rolls and falls.

    Both the poses' `up_directions` (R, 3) and the hull's `points` (H, 3) are in the part's frame.
    """
    heights = np.ptp(points @ up_directions.T, axis=0)
    lowest = heights.argmin()
    is_on_edge = np.abs(up_directions @ up_directions[lowest]) < _MAX_RIM_COSINE
    is_on_edge &= heights > _MIN_DISC_ASPECT * heights[lowest]
    return is_on_edge & (is_on_edge.sum() >= _MIN_RIM_FACETS)


def built_in_mesh() -> Mesh:
    """The demo's part: a 13 cm valve block with no symmetry."""
    import trimesh
    from trimesh.creation import box, cylinder

    def pose(centre: tuple[float, float, float], axis: tuple[float, float, float] = (0, 0, 1)) -> np.ndarray:
        return rigid(rotation_between(_Z_AXIS, np.array(axis, float)), np.array(centre))

    plate = box((0.10, 0.06, 0.012), pose((0, 0, 0.006)))
    housing = box((0.05, 0.044, 0.04), pose((-0.018, 0, 0.032)))
    pipe = cylinder(0.013, 0.05, transform=pose((0.03, -0.006, 0.03), axis=(1, 0, 0)))
    stem = cylinder(0.008, 0.024, transform=pose((-0.022, 0.004, 0.063)))
    handle = box((0.014, 0.055, 0.008), pose((-0.022, 0.018, 0.078)))
    port = cylinder(0.010, 0.014, transform=pose((-0.02, -0.028, 0.034), axis=(0, 1, 0)))
    coloured_pieces = [
        (plate, (70, 90, 130)),
        (housing, (225, 115, 30)),
        (pipe, (190, 190, 195)),
        (stem, (190, 190, 195)),
        (handle, (190, 35, 35)),
        (port, (35, 35, 40)),
    ]

    valve = trimesh.util.concatenate([piece for piece, _ in coloured_pieces])
    colours = [np.tile(np.array(colour, np.uint8), (len(piece.vertices), 1)) for piece, colour in coloured_pieces]
    vertices = np.array(valve.vertices)
    part = Part(vertices, np.array(valve.faces), diameter_of(vertices))
    return Mesh(part, np.concatenate(colours))


def load_mesh(
    path: Path | None, units: str | None = None, object_id: int | None = None, symmetry: str = "auto"
) -> Mesh:
    """Reads the user's mesh, or makes the built-in one if there is no path, and gives the part its symmetries.

    With `symmetry="auto"` they are those of a BOP models_info.json beside the mesh, or else are detected.
    Any other value is a declaration, as `declare_symmetries` takes it.
    """
    mesh = built_in_mesh() if path is None else read_mesh(path, units)
    part = mesh.part
    if symmetry != "auto":
        part = declare_symmetries(part, symmetry)
    elif path is not None and not model_info(path):
        part = find_symmetries(mesh)
    if object_id is not None:
        part = replace(part, object_id=object_id)
    return replace(mesh, part=part)


def with_unique_ids(meshes: Sequence[Mesh]) -> list[Mesh]:
    """Makes the object ids unique. A mesh whose id an earlier one has gets the next id above all the others."""
    object_ids = [mesh.part.object_id for mesh in meshes]
    renumbered = []
    for index, mesh in enumerate(meshes):
        if object_ids[index] in object_ids[:index]:
            object_ids[index] = max(object_ids) + 1
        part = replace(mesh.part, object_id=object_ids[index])
        renumbered.append(replace(mesh, part=part))
    return renumbered


def _describe_body(body: Body) -> str:
    part = body.mesh.part
    size_mm = " x ".join(f"{side * 1000:.0f}" for side in np.ptp(part.vertices, axis=0))
    facts = [f"{size_mm} mm", f"{len(part.faces):,} triangles", _describe_appearance(body.mesh)]
    if part.is_ball:
        facts.append("alike in any rotation")
    elif len(part.symmetry_axes) > 0:
        facts.append("round about one axis")
    if len(part.discrete_symmetries) > 0:
        facts.append(f"alike in {len(part.discrete_symmetries) + 1} positions")
    summary = f"Part {part.object_id}: {', '.join(facts)}."
    return " ".join([summary, *_frame_remarks(body)])


def _describe_appearance(mesh: Mesh) -> str:
    if mesh.texture is not None:
        return "textured"
    if mesh.colours is not None:
        return "coloured"
    return "no colours"


def _frame_remarks(body: Body) -> list[str]:
    """Sentences about an up axis or an origin that the user may not expect."""
    mesh = body.mesh
    remarks = []
    if mesh.up != "z":
        remarks.append(f"Its {mesh.up} axis is up.")

    stable_up_directions = body.resting_rotations[:, 2]  # (R, 3), in the part's frame.
    stands_as_given = (stable_up_directions @ mesh.upright[2]).max() >= _UPRIGHT_COSINE
    stands_with_y_up = stable_up_directions[:, 1].max() >= _UPRIGHT_COSINE
    if stands_with_y_up and not stands_as_given:
        remarks.append(f"It would topple with {mesh.up} up, and not with y up: if that is how it stands, give --up y.")

    origin_distance = np.linalg.norm(mesh.part.centre)
    if origin_distance > _FAR_ORIGIN * mesh.part.diameter:
        remarks.append(f"Its origin is {origin_distance:.2f} m away, and poses are of that origin.")
    return remarks
