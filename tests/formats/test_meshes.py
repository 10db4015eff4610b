"""A mesh's units, and its round trips through BOP's models folder and a model's metadata."""

import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.meshes import read_mesh, write_models
from perception.formats.models import decode_mesh, encode_mesh
from perception.geometry.part import Mesh
from perception.geometry.poses import rigid, rotation_about_z

TEXTURED_TETRAHEDRON_OBJ = """\
mtllib a.mtl
usemtl skin
v 0 0 0
v .1 0 0
v 0 .1 0
v 0 0 .1
vt 0 0
f 1/1 3/1 2/1
f 1/1 2/1 4/1
f 1/1 4/1 3/1
f 2/1 3/1 4/1
"""


def write_cube(path, side):
    trimesh.creation.box([side] * 3).export(path)
    return path


@pytest.mark.parametrize("suffix", ["obj", "ply", "stl", "glb", "off"])
def test_every_format_is_read_without_made_up_colours(suffix, tmp_path):
    mesh = read_mesh(write_cube(tmp_path / f"cube.{suffix}", 0.1))
    assert mesh.part.diameter == pytest.approx(0.1 * 3**0.5)
    assert mesh.colours is None


@pytest.mark.parametrize(("side", "units"), [(100, None), (10, "cm"), (0.1 / 0.0254, "in")])
def test_units_are_inferred_or_given(side, units, tmp_path):
    mesh = read_mesh(write_cube(tmp_path / "cube.stl", side), units)
    assert np.ptp(mesh.part.vertices) == pytest.approx(0.1)


@pytest.mark.parametrize(("side", "units"), [(4, None), (100, "m")])
def test_unclear_or_absurd_units_are_refused(side, units, tmp_path):
    with pytest.raises(UserError, match="--units"):
        read_mesh(write_cube(tmp_path / "cube.stl", side), units)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.obj", "v 0 0 0\nv 1 0 0\n"),
        ("a.ply", "junk"),
        ("a.step", "ISO"),
        ("a.usda", "junk"),
        ("a.fbx", "Kaydara"),
    ],
)
def test_a_file_that_is_not_a_mesh_is_refused_by_name(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=name):
        read_mesh(tmp_path / name)


def test_a_bop_model_is_in_millimetres_and_keeps_its_id_colours_and_symmetries(mesh, tmp_path):
    half_turn = rigid(rotation_about_z(np.pi), np.array([0.01, 0, 0]))
    direction_and_point = [[0, 0, 1], [0.02, 0, 0]]
    part = replace(
        mesh.part,
        object_id=7,
        discrete_symmetries=np.array([half_turn]),
        symmetry_axes=np.array([direction_and_point]),
    )

    restored = read_mesh(write_models(tmp_path, replace(mesh, part=part)))

    models_info = json.loads((tmp_path / "models_info.json").read_text())
    assert models_info["7"]["size_x"] == pytest.approx(105)
    assert restored.part.object_id == 7
    assert restored.part.vertices == pytest.approx(part.vertices, abs=1e-7)
    assert restored.part.symmetries == pytest.approx(part.symmetries)
    assert np.array_equal(restored.colours, mesh.colours)


def test_a_texture_survives_a_dataset_and_a_models_metadata(mesh, rng, tmp_path):
    texture = rng.integers(256, size=(8, 16, 3), dtype=np.uint8)
    uv = rng.random((len(mesh.part.vertices), 2))
    textured = Mesh(mesh.part, mesh.colours, texture, uv)

    from_dataset = read_mesh(write_models(tmp_path, textured))
    from_metadata = decode_mesh(encode_mesh(textured))

    for restored in (from_dataset, from_metadata):
        assert np.array_equal(restored.texture, texture)
        assert restored.uv[restored.part.faces] == pytest.approx(uv[mesh.part.faces], abs=1e-6)


def test_a_missing_texture_is_named(tmp_path):
    (tmp_path / "a.mtl").write_text("newmtl skin\nKd 1 1 1\nmap_Kd lost.png\n")
    (tmp_path / "a.obj").write_text(TEXTURED_TETRAHEDRON_OBJ)
    with pytest.raises(UserError, match=r"lost\.png"):
        read_mesh(tmp_path / "a.obj")


@pytest.mark.real
def test_linemods_eggbox_has_its_id_diameter_and_symmetry(shared):
    eggbox = read_mesh(shared / "real/models/obj_000010.ply").part
    assert eggbox.object_id == 10
    assert eggbox.diameter == pytest.approx(0.164628, rel=1e-4)
    assert len(eggbox.symmetries) == 2


@pytest.mark.real
def test_a_scanned_banana_is_yellow(shared):
    banana = read_mesh(shared / "meshes/banana/textured_simple_reoriented.obj")
    red, green, blue = np.median(banana.colours, axis=0)
    assert min(red, green) > 2 * blue
