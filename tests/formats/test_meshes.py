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


def box_file(path, side):
    trimesh.creation.box([side] * 3).export(path)
    return path


@pytest.mark.parametrize("suffix", ["obj", "ply", "stl", "glb", "off"])
def test_every_format_reads_and_has_no_made_up_colours(suffix, tmp_path):
    mesh = read_mesh(box_file(tmp_path / f"box.{suffix}", 0.1))
    assert mesh.part.diameter == pytest.approx(0.1 * 3**0.5)
    assert mesh.colours is None


@pytest.mark.parametrize(("side", "units"), [(100, None), (10, "cm"), (0.1 / 0.0254, "in")])
def test_units_are_inferred_or_given(side, units, tmp_path):
    assert np.ptp(read_mesh(box_file(tmp_path / "box.stl", side), units).part.vertices) == pytest.approx(0.1)


@pytest.mark.parametrize(("side", "units"), [(4, None), (100, "m")])
def test_unclear_or_absurd_units_are_refused(side, units, tmp_path):
    with pytest.raises(UserError, match="--units"):
        read_mesh(box_file(tmp_path / "box.stl", side), units)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.obj", "v 0 0 0\nv 1 0 0\n"), ("a.ply", "junk"), ("a.step", "ISO"), ("a.usda", "junk"), ("a.fbx", "Kaydara")],
)
def test_what_is_not_a_mesh_is_refused_by_name(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=name):
        read_mesh(tmp_path / name)


def test_models_round_trip_in_millimetres_with_id_colours_and_symmetries(mesh, tmp_path):
    flip, axis = rigid(rotation_about_z(np.pi), np.array([0.01, 0, 0])), [[0, 0, 1], [0.02, 0, 0]]
    part = replace(mesh.part, object_id=7, discrete_symmetries=flip[None], symmetry_axes=np.array([axis]))
    again = read_mesh(write_models(tmp_path, replace(mesh, part=part)))
    assert json.loads((tmp_path / "models_info.json").read_text())["7"]["size_x"] == pytest.approx(105)
    assert again.part.object_id == 7
    assert again.part.vertices == pytest.approx(part.vertices, abs=1e-7)
    assert again.part.symmetries == pytest.approx(part.symmetries)
    assert np.array_equal(again.colours, mesh.colours)


def test_a_texture_survives_the_dataset_and_the_model_file(mesh, rng, tmp_path):
    texture = rng.integers(256, size=(8, 16, 3), dtype=np.uint8)
    textured = Mesh(mesh.part, mesh.colours, texture, rng.random((len(mesh.part.vertices), 2)))
    for again in (read_mesh(write_models(tmp_path, textured)), decode_mesh(encode_mesh(textured))):
        assert np.array_equal(again.texture, texture)
        assert again.uv[again.part.faces] == pytest.approx(textured.uv[mesh.part.faces], abs=1e-6)


def test_a_missing_texture_is_not_silent(tmp_path):
    (tmp_path / "a.mtl").write_text("newmtl skin\nKd 1 1 1\nmap_Kd lost.png\n")
    (tmp_path / "a.obj").write_text(
        "mtllib a.mtl\nusemtl skin\nv 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nvt 0 0\n"
        "f 1/1 3/1 2/1\nf 1/1 2/1 4/1\nf 1/1 4/1 3/1\nf 2/1 3/1 4/1\n"
    )
    with pytest.raises(UserError, match=r"lost\.png"):
        read_mesh(tmp_path / "a.obj")


@pytest.mark.real
def test_public_meshes(shared):
    eggbox = read_mesh(shared / "real/models/obj_000010.ply").part
    assert (eggbox.object_id, len(eggbox.symmetries)) == (10, 2)
    assert eggbox.diameter == pytest.approx(0.164628, rel=1e-4)
    red, green, blue = np.median(read_mesh(shared / "meshes/banana/textured_simple_reoriented.obj").colours, axis=0)
    assert min(red, green) > 2 * blue
