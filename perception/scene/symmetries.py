"""A part's symmetries, found from its mesh or declared."""

import re
from dataclasses import replace

import numpy as np

from perception.errors import require
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import nearest_rotation, rigid, rotation_from_vector

_SAMPLES, _PROBES = 60_000, 6000
_TOLERANCE = 0.012  # Diameters: about one pixel of a close view.
_COLOUR_TOLERANCE, _COLOUR_MISFITS = 50, 0.02
_MAX_SYMMETRIES = 240
_SAME_TURN = 0.03  # Between the entries of two rotation matrices.


class _Surface:
    """Dense samples of a mesh, in diameters from its centroid, which every symmetry leaves in place."""

    def __init__(self, mesh: Mesh) -> None:
        import trimesh
        from scipy.spatial import KDTree

        part = mesh.part
        whole = trimesh.Trimesh(part.vertices, part.faces, process=False)
        self.centroid = np.array(whole.centroid)
        points, faces = trimesh.sample.sample_surface(whole, _SAMPLES, seed=0)  # Fixed: the answer is the mesh's alone.
        self.vertices = (part.vertices - self.centroid) / part.diameter
        self.points = (points - self.centroid) / part.diameter
        self._normals, self._tree = np.array(whole.face_normals)[faces], KDTree(self.points)
        self._colours = np.zeros((_SAMPLES, 3))
        if mesh.colours is not None:
            weights = trimesh.triangles.points_to_barycentric(whole.triangles[faces], points)[..., None]
            self._colours = (weights * mesh.colours[part.faces[faces]]).sum(axis=1)
            if mesh.texture is not None and mesh.uv is not None:
                uv = np.mod(np.nan_to_num((weights * mesh.uv[part.faces[faces]]).sum(axis=1)), 1)
                column, row = (uv * (np.array(mesh.texture.shape[1::-1]) - 1)).round().astype(int).T
                self._colours = mesh.texture[row, column].astype(float)
        # Exact second moments: those of the samples would tilt the axes of a squat part.
        corners = self.vertices[part.faces]
        moments = np.einsum("f,fci,fcj->ij", whole.area_faces, corners, corners)
        moments += np.einsum("f,fi,fj->ij", whole.area_faces, corners.sum(axis=1), corners.sum(axis=1))
        self.axes = np.linalg.eigh(moments)[1].T

    def unchanged_by(self, rotation: np.ndarray) -> bool:
        for count in (40, _PROBES):
            moved = self.points[:count] @ rotation.T
            distances, near = self._tree.query(moved, 4, distance_upper_bound=4 * _TOLERANCE)
            if np.isinf(distances).any():
                return False
            # Measured along the normals, since the samples are themselves about a tolerance apart.
            off = np.abs(((moved[:, None] - self.points[near]) * self._normals[near]).sum(axis=-1)).min(axis=1)
            if off.max() > _TOLERANCE or distances[:, 0].max() > 2.5 * _TOLERANCE:
                return False
        recoloured = np.abs(self._colours[near] - self._colours[:_PROBES, None]).max(axis=-1).min(axis=1)
        return bool(np.mean(recoloured > _COLOUR_TOLERANCE) < _COLOUR_MISFITS)


def _distinct(points: np.ndarray) -> np.ndarray:
    return points[np.unique(np.round(points / _TOLERANCE), axis=0, return_index=True)[1]]


def _turns(surface: _Surface) -> list[np.ndarray]:
    """Every rotation that fits. One is fixed by where it takes two outer vertices, which have few possible images."""
    vertices = surface.vertices
    radii = np.linalg.norm(vertices, axis=1)
    first = radii.argmax()
    second = np.linalg.norm(np.cross(vertices, vertices[first]), axis=1).argmax()

    def frame(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.array([a, b, np.cross(a, b)])

    firsts, seconds = (_distinct(vertices[np.abs(radii - radii[at]) < _TOLERANCE]) for at in (first, second))
    span = np.linalg.norm(vertices[first] - vertices[second])
    misfits = np.abs(np.linalg.norm(firsts[:500, None] - seconds[:500], axis=-1) - span)
    found = [np.eye(3)]
    for place in np.argsort(misfits, axis=None)[: min(2000, np.count_nonzero(misfits < _TOLERANCE))]:
        a, b = np.unravel_index(place, misfits.shape)
        rotation = nearest_rotation(frame(firsts[a], seconds[b]).T @ frame(vertices[first], vertices[second]))
        if np.abs(np.array(found) - rotation).max(axis=(1, 2)).min() > 3 * _SAME_TURN and surface.unchanged_by(
            rotation
        ):
            found.append(rotation)
    return found[1:_MAX_SYMMETRIES]


def _with(part: Part, centroid: np.ndarray, rotations: list[np.ndarray], axes: list[np.ndarray]) -> Part:
    return replace(
        part,
        discrete_symmetries=np.array([rigid(turn, centroid - turn @ centroid) for turn in rotations]).reshape(-1, 4, 4),
        symmetry_axes=np.array([[axis, centroid] for axis in axes]).reshape(-1, 2, 3),
    )


def find_symmetries(mesh: Mesh) -> Part:
    """The part with the rotations that leave both its shape and its colours as they are."""
    surface = _Surface(mesh)
    for index, axis in enumerate(surface.axes):
        if all(surface.unchanged_by(rotation_from_vector(axis * angle)) for angle in (0.11, 0.47, 1.3, 2.9)):
            flip = rotation_from_vector(surface.axes[index - 1] * np.pi)
            return _with(mesh.part, surface.centroid, [flip] * surface.unchanged_by(flip), [axis])
    return _with(mesh.part, surface.centroid, _turns(surface), [])


def declare_symmetries(part: Part, text: str) -> Part:
    """`none`, or axes through the surface's centroid with their counts, such as `z:6` or `z:round,x:2`."""
    import trimesh

    generators, axes = [], []
    for item in [] if text == "none" else text.replace(" ", "").lower().split(","):
        match = re.fullmatch(r"([xyz]):(round|[2-9]|[1-9]\d)", item)
        require(match, f"symmetry is {text!r}. Give auto, none, or axes with counts, such as z:6 or z:round,x:2.")
        assert match
        axis = np.eye(3)["xyz".index(match[1])]
        if match[2] == "round":
            axes.append(axis)
        else:
            generators.append(rotation_from_vector(axis * 2 * np.pi / int(match[2])))
    impossible = f"symmetry is {text!r}, and no solid but a ball has those together. Check the axes and counts."
    keeps_axis = all(np.isclose(abs(axis @ turn @ axis), 1) for axis in axes for turn in generators)
    require(len(axes) <= 1 and keeps_axis, impossible)
    group = [np.eye(3)]
    for member in group:  # Grows as it is walked, until every product is in it.
        for product in (member @ generator for generator in generators):
            if np.abs(np.array(group) - product).max(axis=(1, 2)).min() > _SAME_TURN:
                group.append(product)
        require(len(group) <= _MAX_SYMMETRIES, impossible)
    return _with(part, np.array(trimesh.Trimesh(part.vertices, part.faces, process=False).centroid), group[1:], axes)
