import numpy as np
import pytest
import trimesh
from trimesh.creation import box, cone, cylinder

from perception.errors import UserError
from perception.formats.meshes import diameter_of, read_mesh, write_models
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import random_rotation, rigid, transform
from perception.geometry.symmetry import canonical_pose
from perception.metrics.pose_errors import mssd_error
from perception.scene.assets import load_mesh, make_assets
from perception.scene.symmetries import declare_symmetries, find_symmetries

BOX_SIDES = (0.1, 0.06, 0.02)


def box_with_a_pin():
    pin = cylinder(0.003, 0.008, transform=rigid(translation=np.array([0.02, 0.01, 0.014])))
    return trimesh.util.concatenate([box(BOX_SIDES), pin])


def box_with_a_red_top():
    shape = box(BOX_SIDES)
    shape.unmerge_vertices()
    vertex_is_on_top = shape.face_normals[:, 2:].repeat(3, axis=0) > 0.5
    shape.visual.vertex_colors = np.where(vertex_is_on_top, (200, 0, 0), (0, 0, 200))
    return shape


@pytest.mark.parametrize(
    ("shape", "discrete_poses", "continuous_axes"),
    [
        pytest.param(box(BOX_SIDES), 4, 0, id="box"),
        pytest.param(box((0.05, 0.05, 0.05)), 24, 0, id="cube"),
        pytest.param(cylinder(0.03, 0.02, sections=6), 12, 0, id="nut"),
        pytest.param(cone(0.03, 0.05, sections=5), 5, 0, id="pyramid"),
        pytest.param(cylinder(0.02, 0.1), 2, 1, id="rod"),
        pytest.param(cone(0.03, 0.05), 1, 1, id="cone"),
        pytest.param(box_with_a_pin(), 1, 0, id="box with a small pin"),
        pytest.param(box_with_a_red_top(), 2, 0, id="box with a red top"),
    ],
)
def test_symmetries_are_detected_in_any_frame_and_stored_with_the_model(
    shape, discrete_poses, continuous_axes, textures, rng, tmp_path
):
    arbitrary_pose = rigid(random_rotation(rng), np.array([0.3, -0.2, 0.1]))
    shape.copy().apply_transform(arbitrary_pose).export(tmp_path / "part.ply")

    mesh = load_mesh(tmp_path / "part.ply")

    part = mesh.part
    assert len(part.discrete_symmetries) == discrete_poses - 1  # The identity is not listed.
    assert len(part.symmetry_axes) == continuous_axes
    for symmetry in part.discrete_symmetries:
        moved = transform(symmetry, part.vertices)
        distances_to_nearest_vertex = np.linalg.norm(moved[:, None] - part.vertices, axis=-1).min(axis=1)
        assert distances_to_nearest_vertex.max() < 0.03 * part.diameter

    description = make_assets(mesh, textures).describe()
    assert ("alike in" in description) == (discrete_poses > 1)
    assert ("round" in description) == (continuous_axes > 0)

    stored_part = read_mesh(write_models(tmp_path / "models", mesh)).part
    assert stored_part.symmetries == pytest.approx(part.symmetries, abs=1e-6)


def test_models_info_and_declarations_overrule_detection(tmp_path):
    box(BOX_SIDES).export(tmp_path / "box.ply")
    assert len(load_mesh(tmp_path / "box.ply", symmetry="none").part.symmetries) == 1

    listed_without_symmetries = write_models(tmp_path / "models", read_mesh(tmp_path / "box.ply"))
    assert len(load_mesh(listed_without_symmetries).part.symmetries) == 1
    assert len(load_mesh(listed_without_symmetries, symmetry="z:2").part.symmetries) == 2


@pytest.mark.parametrize(("text", "count"), [("z:6", 6), ("Z:6, x:2", 12), ("z:4,x:4", 24), ("z:round,x:2", 630)])
def test_declared_rotations_are_completed_to_their_group(text, count, mesh):
    assert len(declare_symmetries(mesh.part, text).symmetries) == count


@pytest.mark.parametrize("text", ["z", "w:2", "z:1", "", "z:5,x:7", "z:round,x:round", "z:round,x:3"])
def test_impossible_declarations_are_refused(text, mesh):
    with pytest.raises(UserError, match="symmetry is"):
        declare_symmetries(mesh.part, text)


@pytest.mark.real
def test_an_approximate_symmetry_counts_only_when_it_is_stated(shared):
    """After a rotation by 180 degrees, the scanned eggbox misses itself by up to 6% of its diameter."""
    eggbox = load_mesh(shared / "real/models/obj_000010.ply").part
    assert len(eggbox.symmetries) == 2
    assert len(find_symmetries(Mesh(eggbox)).symmetries) == 1

    declared = declare_symmetries(eggbox, "z:2")
    assert declared.symmetries[:, :3, :3] == pytest.approx(eggbox.symmetries[:, :3, :3], abs=0.02)


def plain_mesh(surface):
    vertices = np.array(surface.vertices)
    return Mesh(Part(vertices, np.array(surface.faces), diameter_of(vertices)))


@pytest.mark.parametrize(("teeth", "positions", "axes"), [(20, 40, 0), (60, 120, 0), (80, 2, 1)])
def test_a_gear_is_alike_at_every_tooth_or_round(teeth, positions, axes):
    gear = trimesh.creation.cylinder(0.03, 0.008, sections=4 * teeth)
    step = np.rint(np.arctan2(gear.vertices[:, 1], gear.vertices[:, 0]) * 4 * teeth / (2 * np.pi))
    gear.vertices[:, :2] *= np.where(step % 4 < 2, 1, 0.85)[:, None]
    part = find_symmetries(plain_mesh(gear))
    assert (len(part.discrete_symmetries) + 1, len(part.symmetry_axes)) == (positions, axes)


@pytest.mark.parametrize(
    ("bar", "positions", "axes"),
    [
        (trimesh.creation.box([0.012, 0.003, 0.4]), 4, 0),
        (trimesh.creation.cylinder(0.006, 0.4, sections=6), 12, 0),
        (trimesh.creation.cylinder(0.006, 0.4, sections=24), 2, 1),
    ],
)
def test_a_long_bar_has_the_symmetries_of_its_cross_section(bar, positions, axes):
    part = find_symmetries(plain_mesh(bar))
    assert (len(part.discrete_symmetries) + 1, len(part.symmetry_axes)) == (positions, axes)


def test_no_rotation_of_a_ball_is_an_error(rng):
    centre = np.array([0.1, 0, 0])
    part = find_symmetries(plain_mesh(trimesh.creation.icosphere(3, 0.02).apply_translation(centre)))
    first, second = (rigid(rotation, -rotation @ centre) for rotation in (random_rotation(rng), random_rotation(rng)))
    assert mssd_error(first, second, part) == pytest.approx(0, abs=1e-6)
    assert canonical_pose(part, first, np.eye(3)) == pytest.approx(canonical_pose(part, second, np.eye(3)), abs=1e-6)
    assert declare_symmetries(part, "ball").is_ball
