"""What every scene of a job shares: the parts, the ways they can rest, the robot and the textures."""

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

_STANDS, _FAR = np.cos(np.radians(8)), 3  # The cosine of a lean; diameters.


@dataclass(frozen=True, eq=False)
class Body:
    """A part as a thing that lies somewhere."""

    mesh: Mesh
    outline: np.ndarray
    """(H, 3) outermost vertices, enough to stand the part on the ground."""
    resting_rotations: np.ndarray
    """(R, 3, 3) `world_from_part` rotations in which the part stays put."""
    resting_chances: np.ndarray
    """(R,), summing to 1."""


@dataclass(frozen=True, eq=False)
class Assets:
    bodies: list[Body]
    textures: np.ndarray
    """(N, S, S, 3) uint8."""
    robot: Robot | None = None
    camera: Camera | None = None
    """Where whole frames are wanted, in place of small views."""

    @property
    def mesh(self) -> Mesh:
        return self.bodies[0].mesh

    @property
    def part_meshes(self) -> list[Mesh]:
        return [body.mesh for body in self.bodies]

    @property
    def meshes(self) -> list[Mesh]:
        """The parts, which get labels, and then the robot's links."""
        return self.part_meshes + (self.robot.links if self.robot else [])


def make_assets(mesh: Mesh, textures: np.ndarray, others: Sequence[Mesh] = ()) -> Assets:
    return Assets([make_body(one) for one in (mesh, *others)], textures)


def make_body(mesh: Mesh) -> Body:
    import trimesh

    part = mesh.part
    directions = trimesh.creation.icosphere(2).vertices
    outline = part.vertices[np.unique([(part.vertices @ direction).argmax() for direction in directions])]
    points = (outline - outline.mean(axis=0)) / part.diameter
    thinnest = np.linalg.svd(points)[2][2]
    if np.ptp(points @ thinnest) > 1e-3:
        poses, chances = trimesh.poses.compute_stable_poses(trimesh.convex.convex_hull(points))
    else:  # A sheet has no volume to topple, and lies on either side.
        poses = [rigid(rotation_between(side * thinnest, np.array([0, 0, 1.0]))) for side in (1, -1)]
        chances = [0.5, 0.5]
    # People stand a part on faces that a dropped part seldom lands on, so the rare poses are raised.
    weights = np.sqrt(chances)
    return Body(mesh, outline, np.array(poses)[:, :3, :3], weights / weights.sum())


def built_in_mesh() -> Mesh:
    """A 13 cm valve block with no symmetry."""
    import trimesh

    def along(axis: tuple[float, float, float], at: tuple[float, float, float]) -> np.ndarray:
        return rigid(rotation_between(np.array([0, 0, 1.0]), np.array(axis, float)), np.array(at))

    box, cylinder, up = trimesh.creation.box, trimesh.creation.cylinder, (0, 0, 1)
    pieces = [
        (box((0.10, 0.06, 0.012), along(up, (0, 0, 0.006))), (70, 90, 130)),
        (box((0.05, 0.044, 0.04), along(up, (-0.018, 0, 0.032))), (225, 115, 30)),
        (cylinder(0.013, 0.05, transform=along((1, 0, 0), (0.03, -0.006, 0.03))), (190, 190, 195)),
        (cylinder(0.008, 0.024, transform=along(up, (-0.022, 0.004, 0.063))), (190, 190, 195)),
        (box((0.014, 0.055, 0.008), along(up, (-0.022, 0.018, 0.078))), (190, 35, 35)),
        (cylinder(0.010, 0.014, transform=along((0, 1, 0), (-0.02, -0.028, 0.034))), (35, 35, 40)),
    ]
    whole = trimesh.util.concatenate([piece for piece, _ in pieces])
    colours = np.concatenate(
        [np.tile(np.array(colour, np.uint8), (len(piece.vertices), 1)) for piece, colour in pieces]
    )
    vertices = np.array(whole.vertices)
    return Mesh(Part(vertices, np.array(whole.faces), diameter_of(vertices)), colours)


def load_mesh(
    path: Path | None, units: str | None = None, object_id: int | None = None, symmetry: str = "auto"
) -> Mesh:
    """The user's mesh, or the built-in one where there is no path."""
    mesh = built_in_mesh() if path is None else read_mesh(path, units)
    part = mesh.part
    if symmetry != "auto":
        part = declare_symmetries(part, symmetry)
    elif path is not None and not model_info(path):
        part = find_symmetries(mesh)
    return replace(mesh, part=part if object_id is None else replace(part, object_id=object_id))


def numbered_apart(meshes: Sequence[Mesh]) -> list[Mesh]:
    """A mesh whose object id an earlier one has gets the next above all."""
    ids = [mesh.part.object_id for mesh in meshes]
    for at, number in enumerate(ids):
        ids[at] = max(ids) + 1 if number in ids[:at] else number
    return [replace(mesh, part=replace(mesh.part, object_id=id_)) for mesh, id_ in zip(meshes, ids, strict=True)]


def describe(*meshes: Mesh) -> str:
    return "\n".join(map(_describe, meshes))


def _describe(mesh: Mesh) -> str:
    size = " x ".join(f"{side * 1000:.0f}" for side in np.ptp(mesh.part.vertices, axis=0))
    look = "textured" if mesh.texture is not None else "no colours" if mesh.colours is None else "coloured"
    twins = len(mesh.part.discrete_symmetries) + 1
    symmetry = ", round about one axis" * bool(len(mesh.part.symmetry_axes))
    symmetry += f", alike in {twins} positions" * (twins > 1)
    return (
        f"Part {mesh.part.object_id}: {size} mm, {len(mesh.part.faces):,} triangles, {look}{symmetry}.{_remarks(mesh)}"
    )


def _remarks(mesh: Mesh) -> str:
    away, standing = np.linalg.norm(mesh.part.centre), make_body(mesh).resting_rotations[:, 2]
    remarks = f" Its {mesh.up} axis is up." * (mesh.up != "z")
    if (standing @ mesh.upright[2]).max() < _STANDS <= standing[:, 1].max():
        remarks += f" It would topple with {mesh.up} up, and not with y up: if that is how it stands, give --up y."
    if away > _FAR * mesh.part.diameter:
        remarks += f" Its origin is {away:.2f} m away, and poses are of that origin."
    return remarks
