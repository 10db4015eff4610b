"""The USD stages and environment maps that the Replicator back end writes."""

from dataclasses import replace

import numpy as np
import pytest
from pxr import Usd, UsdGeom, UsdUtils, UsdValidation

from perception.errors import UserError
from perception.formats.images import write_radiance
from perception.geometry.part import Mesh
from perception.render.config import ReplicatorConfig
from perception.render.frame_generator import sample_scene
from perception.render.replicator.domes import make_domes
from perception.render.replicator.layout import StageLayout, plan_mosaic
from perception.render.replicator.shared_scenes import part_scene_bounds
from perception.render.replicator.usd_base import copy_path, geometry_path
from perception.render.replicator.usd_scene import SceneWriter
from perception.render.replicator.user_files import UserFiles
from perception.scene.assets import make_assets
from perception.scene.sampler import Sampler


@pytest.fixture
def write_scenes(tiny_config, tmp_path):
    """Writes the scenes of the given frame numbers as text files, with one writer, and returns their paths."""

    def write(mesh, numbers):
        assets = make_assets(mesh, np.zeros((2, 4, 4, 3), np.uint8))
        sampler = Sampler(tiny_config.scene, assets)
        domes = np.ones((3, 2, 4, 3), np.float32)
        settings = ReplicatorConfig(tiles=1, views=1)
        bounds = part_scene_bounds(replace(tiny_config, replicator=settings), assets)
        writer = SceneWriter(
            tmp_path, assets, domes, StageLayout(bounds, plan_mosaic(48, 48, 1)), UserFiles(), settings
        )
        paths = []
        for index, number in enumerate(numbers):
            scene = sample_scene(number, tiny_config, sampler)
            paths.append(writer.write([scene], f"{index}.usda"))
        return paths

    return write


def with_vertex_colours(mesh):
    return mesh


def with_texture(mesh):
    return replace(mesh, texture=np.zeros((4, 4, 3), np.uint8), uv=mesh.part.vertices[:, :2] + (0.1, 0.2))


def without_colours(mesh):
    return Mesh(mesh.part)


@pytest.mark.parametrize("make_variant", [with_vertex_colours, with_texture, without_colours])
def test_stages_pass_usds_validators_and_can_be_moved(make_variant, write_scenes, mesh, tmp_path):
    (path,) = write_scenes(make_variant(mesh), [0])
    stage = Usd.Stage.Open(str(path))
    assert UsdGeom.GetStageUpAxis(stage) == "Z"
    assert UsdGeom.GetStageMetersPerUnit(stage) == 1

    # One validator needs shader definitions that usd-core does not ship. tools/bench/usd_agreement.py runs it.
    validators = [
        validator
        for validator in UsdValidation.ValidationRegistry().GetOrLoadAllValidators()
        if "ShaderSdrCompliance" not in validator.GetMetadata().name
    ]
    assert len(validators) > 10
    errors = UsdValidation.ValidationContext(validators).Validate(stage)
    assert [error.GetMessage() for error in errors] == []

    _, _, unresolved_paths = UsdUtils.ComputeAllDependencies(str(path))
    assert not unresolved_paths
    assert str(tmp_path) not in path.read_text()


def test_a_scene_does_not_depend_on_the_one_before(write_scenes, mesh):
    first, second, first_again = write_scenes(mesh, [0, 1, 0])
    assert first.read_text() == first_again.read_text()
    assert first.read_text() != second.read_text()


def test_texture_coordinates_start_at_the_bottom(write_scenes, mesh):
    textured = with_texture(mesh)
    (path,) = write_scenes(textured, [0])
    stage = Usd.Stage.Open(str(path))
    written_uv = stage.GetAttributeAtPath(f"{geometry_path(copy_path(0), 0, True)}.primvars:st").Get()
    u, v = textured.uv[mesh.part.faces.ravel()].T
    assert np.allclose(written_uv, np.column_stack([u, 1 - v]))


def test_procedural_domes_have_a_high_dynamic_range_and_give_the_same_light(rng):
    domes = make_domes(None, rng)
    row_areas = np.cos(np.linspace(-1, 1, domes.shape[1]) * np.pi / 2)
    mean_radiance = np.average(domes.mean(axis=(2, 3)), axis=1, weights=row_areas)
    assert mean_radiance == pytest.approx(1, abs=0.02)
    assert domes.max() > 10


def test_domes_are_read_from_a_folder_and_normalized(rng, tmp_path):
    with pytest.raises(UserError, match=r"holds no \.hdr file"):
        make_domes(tmp_path, rng)

    write_radiance(tmp_path / "red.HDR", np.full((8, 16, 3), (40, 10, 10), np.float32))
    assert make_domes(tmp_path, rng)[0, 5, 5] == pytest.approx([2, 0.5, 0.5], rel=0.02)

    (tmp_path / "cut.hdr").write_bytes((tmp_path / "red.HDR").read_bytes()[:40])
    with pytest.raises(UserError, match=r"cut\.hdr is damaged"):
        make_domes(tmp_path, rng)
