"""A part's rotational symmetries, detected from its mesh or declared by the user."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from perception.errors import UserError, require
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import nearest_rotation, rigid, rotation_from_vector

if TYPE_CHECKING:
    from trimesh import Trimesh

_SURFACE_SAMPLES = 60_000
_QUICK_TEST_POINTS = 40  # Most wrong rotations already fail on this many samples.
_FULL_TEST_POINTS = 6000
_NEIGHBOURS = 4  # The samples with which a rotated one is compared.
_TOLERANCE = 0.012  # Diameters, which is about one pixel of a crop.
_WIDTH_TOLERANCE = 0.04  # Of the part's second extent. A hexagon is 0.067 of that from its circle.
_COLOUR_TOLERANCE = 50  # Levels of 255, in any channel.
_MAX_RECOLOURED_FRACTION = 0.02
_CONTINUOUS_TEST_ANGLES = (0.11, 0.47, 1.3, 2.9)  # Radians. No discrete symmetry is likely to include them all.

_MAX_VERTEX_IMAGES = 500  # Of each of the two reference vertices.
_MAX_CANDIDATE_ROTATIONS = 2000
_MAX_SYMMETRIES = 240
_MAX_POLYHEDRAL_SYMMETRIES = 60  # An icosahedron's. A part with more has them all about one axis, or across it.
_SAME_ANGLE = np.radians(5.2)  # Rotations that are estimated from a mesh are noisier than declared ones.
_SAME_ROTATION = 0.03  # The largest difference between the entries of two matrices that count as one rotation.


class _SampledSurface:
    """Dense samples of a mesh's surface, against which rotations are tested.

    Points are in diameters, relative to the surface's centroid, which every symmetry leaves in place.
    """

    def __init__(self, mesh: Mesh) -> None:
        import trimesh
        from scipy.spatial import KDTree

        part = mesh.part
        surface = trimesh.Trimesh(part.vertices, part.faces, process=False)
        # The seed is fixed, so that the symmetries depend on the mesh alone.
        points, face_indices = trimesh.sample.sample_surface(surface, _SURFACE_SAMPLES, seed=0)

        self.centroid = np.array(surface.centroid)
        self.vertices = (part.vertices - self.centroid) / part.diameter
        self.principal_axes = _principal_axes(self.vertices[part.faces], surface.area_faces)
        # Against a long bar's length, any cross-section would pass for round.
        width = np.median(np.ptp(self.vertices @ self.principal_axes.T, axis=0))
        self.tolerance = min(_TOLERANCE, _WIDTH_TOLERANCE * float(width))
        self._points = (points - self.centroid) / part.diameter
        self._normals = np.array(surface.face_normals)[face_indices]
        self._colours = _colours_at(mesh, surface, points, face_indices)
        self._tree = KDTree(self._points)

    def is_unchanged_by(self, rotation: np.ndarray) -> bool:
        """Whether a rotation (3, 3) about the centroid maps both the shape and the colours onto themselves."""
        for count in (_QUICK_TEST_POINTS, _FULL_TEST_POINTS):
            rotated = self._points[:count] @ rotation.T
            distances, neighbours = self._tree.query(rotated, _NEIGHBOURS, distance_upper_bound=4 * _TOLERANCE)
            if np.isinf(distances).any():
                return False
            # The strict test is along the normals, since the samples are themselves about a tolerance apart.
            offsets = rotated[:, None] - self._points[neighbours]
            plane_distances = np.abs((offsets * self._normals[neighbours]).sum(axis=-1)).min(axis=1)
            if plane_distances.max() > self.tolerance or distances[:, 0].max() > 2.5 * _TOLERANCE:
                return False

        colour_differences = np.abs(self._colours[neighbours] - self._colours[:_FULL_TEST_POINTS, None])
        colour_errors = colour_differences.max(axis=-1).min(axis=1)
        return bool(np.mean(colour_errors > _COLOUR_TOLERANCE) < _MAX_RECOLOURED_FRACTION)


def _principal_axes(triangles: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """The principal axes of a surface, as the rows of (3, 3), from its `triangles` (F, 3, 3) and their `areas` (F,).

    The second moments are exact. Those of random samples would tilt the axes of a squat part.
    """
    corner_sums = triangles.sum(axis=1)
    moments = np.einsum("f,fci,fcj->ij", areas, triangles, triangles)
    moments += np.einsum("f,fi,fj->ij", areas, corner_sums, corner_sums)
    return np.linalg.eigh(moments).eigenvectors.T


def _colours_at(mesh: Mesh, surface: "Trimesh", points: np.ndarray, face_indices: np.ndarray) -> np.ndarray:
    """The colours (N, 3), from 0 to 255, of `points` (N, 3) that lie on the given faces. Black if the mesh has none."""
    import trimesh

    if mesh.colours is None:
        return np.zeros((len(points), 3))
    vertex_indices = mesh.part.faces[face_indices]
    weights = trimesh.triangles.points_to_barycentric(surface.triangles[face_indices], points)[..., None]
    if mesh.texture is None or mesh.uv is None:
        return (weights * mesh.colours[vertex_indices]).sum(axis=1)

    uv = (weights * mesh.uv[vertex_indices]).sum(axis=1)
    uv = np.mod(np.nan_to_num(uv), 1)
    texture_size = np.array(mesh.texture.shape[1::-1])
    columns, rows = (uv * (texture_size - 1)).round().astype(int).T
    return mesh.texture[rows, columns].astype(float)


def find_symmetries(mesh: Mesh) -> Part:
    """Returns the mesh's part, with the rotations that leave both its shape and its colours unchanged."""
    surface = _SampledSurface(mesh)
    round_axes = [
        index
        for index, axis in enumerate(surface.principal_axes)
        if all(surface.is_unchanged_by(rotation_from_vector(axis * angle)) for angle in _CONTINUOUS_TEST_ANGLES)
    ]
    if len(round_axes) > 1:
        return _with_symmetries(mesh.part, surface.centroid, [], list(np.eye(3)))
    if round_axes:
        # The only other symmetry that a solid of revolution can have is a flip from end to end.
        flip = rotation_from_vector(surface.principal_axes[round_axes[0] - 1] * np.pi)
        flips = [flip] if surface.is_unchanged_by(flip) else []
        return _with_symmetries(mesh.part, surface.centroid, flips, [surface.principal_axes[round_axes[0]]])

    rotations = _discrete_symmetries(surface)
    if len(rotations) < _MAX_POLYHEDRAL_SYMMETRIES or _is_group([np.eye(3), *rotations]):
        return _with_symmetries(mesh.part, surface.centroid, rotations, [])
    # A gear's teeth are too fine to tell apart. Each rotation keeps or reverses its axis.
    axes = surface.principal_axes
    alignments = np.einsum("ai,nij,aj->an", axes, np.array(rotations), axes)
    index = int(np.abs(alignments).min(axis=1).argmax())
    flips = [rotation for rotation, alignment in zip(rotations, alignments[index], strict=True) if alignment < 0]
    return _with_symmetries(mesh.part, surface.centroid, flips[:1], [axes[index]])


def _is_group(rotations: list[np.ndarray]) -> bool:
    """Whether the product of any two is among them."""
    members = np.array(rotations)
    return all(_angles_to_nearest(rotation @ members, members).max() < _SAME_ANGLE / 4 for rotation in rotations)


def _angles_to_nearest(rotations: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,) radians from each of the rotations (N, 3, 3) to the nearest of the others (M, 3, 3)."""
    traces = np.einsum("nij,mij->nm", rotations, others)
    return np.arccos(((traces.max(axis=1) - 1) / 2).clip(-1, 1))


def _discrete_symmetries(surface: _SampledSurface) -> list[np.ndarray]:
    """Every rotation (3, 3) but the identity that leaves the surface unchanged.

    A rotation is determined by where it takes two reference vertices. It must take each to a vertex at the same
    distance from the centroid, and keep the distance between them. For outer vertices that leaves few candidates.
    """
    vertices = surface.vertices
    radii = np.linalg.norm(vertices, axis=1)
    first = radii.argmax()
    second = np.linalg.norm(np.cross(vertices, vertices[first]), axis=1).argmax()
    reference_basis = _basis(vertices[first], vertices[second])
    reference_distance = np.linalg.norm(vertices[first] - vertices[second])

    def possible_images(index: np.intp) -> np.ndarray:
        at_same_radius = vertices[np.abs(radii - radii[index]) < _TOLERANCE]
        return _distinct_points(at_same_radius, surface.tolerance)[:_MAX_VERTEX_IMAGES]

    first_images = possible_images(first)
    second_images = possible_images(second)
    pair_distances = np.linalg.norm(first_images[:, None] - second_images, axis=-1)
    distance_errors = np.abs(pair_distances - reference_distance)
    candidate_count = min(_MAX_CANDIDATE_ROTATIONS, np.count_nonzero(distance_errors < _TOLERANCE))

    rotations = [np.eye(3)]
    for flat_index in np.argsort(distance_errors, axis=None)[:candidate_count]:
        row, column = np.unravel_index(flat_index, distance_errors.shape)
        image_basis = _basis(first_images[row], second_images[column])
        rotation = nearest_rotation(image_basis.T @ reference_basis)
        is_new = _angles_to_nearest(rotation[None], np.array(rotations))[0] > _SAME_ANGLE
        if is_new and surface.is_unchanged_by(rotation):
            rotations.append(rotation)
    return rotations[1:_MAX_SYMMETRIES]


def _basis(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Two vectors and their cross product, as the rows of (3, 3)."""
    return np.array([a, b, np.cross(a, b)])


def _distinct_points(points: np.ndarray, tolerance: float) -> np.ndarray:
    """One of `points` (N, 3) from each voxel whose side is the tolerance."""
    _, first_indices = np.unique(np.round(points / tolerance), axis=0, return_index=True)
    return points[first_indices]


def _distance_to_nearest(rotation: np.ndarray, rotations: list[np.ndarray]) -> float:
    """Measured as the largest difference between two matrices' entries."""
    return float(np.abs(np.array(rotations) - rotation).max(axis=(1, 2)).min())


def declare_symmetries(part: Part, text: str) -> Part:
    """Returns the part with the symmetries that `text` declares.

    The text is `none`, `ball`, or a list of axes through the surface's centroid, each with its order or with `round`
    for a continuous symmetry. Examples are `z:6` and `z:round,x:2`.
    """
    import trimesh

    centroid = np.array(trimesh.Trimesh(part.vertices, part.faces, process=False).centroid)
    if text == "ball":
        return _with_symmetries(part, centroid, [], list(np.eye(3)))
    generators, continuous_axes = _parse_declaration(text)
    impossible = f"symmetry is {text!r}, and no solid but a ball has those together. Check the axes and counts."
    require(len(continuous_axes) <= 1, impossible)
    for axis in continuous_axes:
        keeps_axis = all(np.isclose(abs(axis @ generator @ axis), 1) for generator in generators)
        require(keeps_axis, impossible)

    # The list grows while it is walked, until it is closed under multiplication.
    group = [np.eye(3)]
    for member in group:
        for generator in generators:
            product = member @ generator
            if _distance_to_nearest(product, group) > _SAME_ROTATION:
                group.append(product)
        require(len(group) <= _MAX_SYMMETRIES, impossible)
    return _with_symmetries(part, centroid, group[1:], continuous_axes)


def _parse_declaration(text: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The rotations (3, 3) that generate the discrete symmetries, and the axes (3,) of the continuous ones."""
    if text == "none":
        return [], []
    generators = []
    continuous_axes = []
    for item in text.replace(" ", "").lower().split(","):
        match = re.fullmatch(r"([xyz]):(round|[2-9]|[1-9]\d)", item)
        if match is None:
            raise UserError(
                f"symmetry is {text!r}. Give auto, none, ball, or axes with counts, such as z:6 or z:round,x:2."
            )
        axis_name, order = match.groups()
        axis = np.eye(3)["xyz".index(axis_name)]
        if order == "round":
            continuous_axes.append(axis)
        else:
            generators.append(rotation_from_vector(axis * 2 * np.pi / int(order)))
    return generators, continuous_axes


def _with_symmetries(
    part: Part, centroid: np.ndarray, rotations: list[np.ndarray], continuous_axes: list[np.ndarray]
) -> Part:
    """Stores rotations about the `centroid` (3,) in BOP's form: as transforms, and as axes with a point on each."""
    transforms = [rigid(rotation, centroid - rotation @ centroid) for rotation in rotations]
    axes_with_points = [[axis, centroid] for axis in continuous_axes]
    return replace(
        part,
        discrete_symmetries=np.array(transforms).reshape(-1, 4, 4),
        symmetry_axes=np.array(axes_with_points).reshape(-1, 2, 3),
    )
