import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.meshes import read_mesh, write_models
from perception.geometry.part import Mesh
from perception.geometry.poses import random_rotation, rigid, transform
from perception.scene.assets import describe, load_mesh
from perception.scene.symmetries import declare_symmetries, find_symmetries

create = trimesh.creation


def with_pin():
    pin = create.cylinder(0.003, 0.008, transform=rigid(translation=np.array([0.02, 0.01, 0.014])))
    return trimesh.util.concatenate([create.box((0.1, 0.06, 0.02)), pin])


def painted_box():
    box = create.box((0.1, 0.06, 0.02))
    box.unmerge_vertices()
    box.visual.vertex_colors = np.where(box.face_normals[:, 2:].repeat(3, axis=0) > 0.5, (200, 0, 0), (0, 0, 200))
    return box


@pytest.mark.parametrize(
    ("shape", "positions", "is_round"),
    [
        (create.box((0.1, 0.06, 0.02)), 4, False),
        (create.box((0.05, 0.05, 0.05)), 24, False),
        (create.cylinder(0.03, 0.02, sections=6), 12, False),
        (create.cone(0.03, 0.05, sections=5), 5, False),
        (create.cylinder(0.02, 0.1), 2, True),
        (create.cone(0.03, 0.05), 1, True),
        (with_pin(), 1, False),
        (painted_box(), 2, False),
    ],
    ids=["box", "cube", "nut", "pyramid", "rod", "cone", "box with a small pin", "box with a red top"],
)
def test_symmetries_are_found_in_any_frame_and_stored_with_the_model(shape, positions, is_round, rng, tmp_path):
    shape.copy().apply_transform(rigid(random_rotation(rng), np.array([0.3, -0.2, 0.1]))).export(tmp_path / "p.ply")
    mesh = load_mesh(tmp_path / "p.ply")
    part = mesh.part
    assert (len(part.discrete_symmetries) + 1, len(part.symmetry_axes)) == (positions, is_round)
    assert ("alike in" in describe(mesh), "round" in describe(mesh)) == (positions > 1, is_round)
    for twin in part.discrete_symmetries:
        moved = transform(twin, part.vertices)
        assert np.linalg.norm(moved[:, None] - part.vertices, axis=-1).min(axis=1).max() < 0.03 * part.diameter
    assert read_mesh(write_models(tmp_path / "models", mesh)).part.symmetries == pytest.approx(
        part.symmetries, abs=1e-6
    )


def test_models_info_and_declarations_overrule_the_mesh(tmp_path):
    create.box((0.1, 0.06, 0.02)).export(tmp_path / "box.ply")
    assert len(load_mesh(tmp_path / "box.ply", symmetry="none").part.symmetries) == 1
    listed = write_models(tmp_path / "models", read_mesh(tmp_path / "box.ply"))
    assert len(load_mesh(listed).part.symmetries) == 1
    assert len(load_mesh(listed, symmetry="z:2").part.symmetries) == 2


@pytest.mark.parametrize(("text", "count"), [("z:6", 6), ("Z:6, x:2", 12), ("z:4,x:4", 24), ("z:round,x:2", 630)])
def test_declared_turns_are_completed_to_their_group(text, count, mesh):
    assert len(declare_symmetries(mesh.part, text).symmetries) == count


@pytest.mark.parametrize("text", ["z", "w:2", "z:1", "", "z:5,x:7", "z:round,x:round", "z:round,x:3"])
def test_impossible_declarations_are_refused(text, mesh):
    with pytest.raises(UserError, match="symmetry is"):
        declare_symmetries(mesh.part, text)


@pytest.mark.real
def test_a_near_symmetry_counts_only_when_it_is_stated(shared):
    """Turned by half, the scanned eggbox misses itself by up to 6% of its diameter."""
    eggbox = load_mesh(shared / "real/models/obj_000010.ply").part
    assert len(eggbox.symmetries) == 2
    assert len(find_symmetries(Mesh(eggbox)).symmetries) == 1
    declared = declare_symmetries(eggbox, "z:2")
    assert declared.symmetries[:, :3, :3] == pytest.approx(eggbox.symmetries[:, :3, :3], abs=0.02)
