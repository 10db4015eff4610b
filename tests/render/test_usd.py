from dataclasses import replace

import numpy as np
import pytest
from pxr import Usd, UsdGeom, UsdUtils, UsdValidation

from perception.errors import UserError
from perception.formats.images import write_radiance
from perception.geometry.part import Mesh
from perception.render.frame_generator import scene_number
from perception.render.replicator.domes import make_domes
from perception.render.replicator.frames import covering_lens
from perception.render.replicator.usd_base import look_path
from perception.render.replicator.usd_scene import SceneWriter
from perception.scene.assets import make_assets
from perception.scene.sampler import Sampler


@pytest.fixture
def written(tiny_config, tmp_path):
    def write(mesh, numbers):
        assets = make_assets(mesh, np.zeros((2, 4, 4, 3), np.uint8))
        sampler = Sampler(tiny_config.scene, assets)
        writer = SceneWriter(tmp_path, assets, np.ones((3, 2, 4, 3), "f"), sampler.capacity, 1000)
        scenes = [scene_number(number, tiny_config, sampler) for number in numbers]
        return [writer.write(it, covering_lens(it.camera)[0], f"{at}.usda") for at, it in enumerate(scenes)]

    return write


def textured(mesh):
    return replace(mesh, texture=np.zeros((4, 4, 3), np.uint8), uv=mesh.part.vertices[:, :2] + (0.1, 0.2))


@pytest.mark.parametrize("dress", [lambda mesh: mesh, textured, lambda mesh: Mesh(mesh.part)])
def test_stages_pass_usds_validators_and_can_be_moved(dress, written, mesh, tmp_path):
    (path,) = written(dress(mesh), [0])
    stage, registry = Usd.Stage.Open(str(path)), UsdValidation.ValidationRegistry()
    # This one needs shader definitions that usd-core does not ship. tools/bench/usd_agreement.py runs it.
    validators = [it for it in registry.GetOrLoadAllValidators() if "ShaderSdrCompliance" not in it.GetMetadata().name]
    assert len(validators) > 10
    assert not [error.GetMessage() for error in UsdValidation.ValidationContext(validators).Validate(stage)]
    assert (UsdGeom.GetStageUpAxis(stage), UsdGeom.GetStageMetersPerUnit(stage)) == ("Z", 1)
    assert not UsdUtils.ComputeAllDependencies(str(path))[2]
    assert str(tmp_path) not in path.read_text()


def test_a_scene_does_not_depend_on_the_one_before(written, mesh):
    first, other, again = (path.read_text() for path in written(mesh, [0, 1, 0]))
    assert first == again != other


def test_texture_coordinates_start_at_the_bottom(written, mesh):
    stage = Usd.Stage.Open(str(written(textured(mesh), [0])[0]))
    u, v = textured(mesh).uv[mesh.part.faces.ravel()].T
    assert np.allclose(stage.GetAttributeAtPath(f"{look_path(0, True)}.primvars:st").Get(), np.column_stack([u, 1 - v]))


def test_domes_have_a_high_range_and_shed_the_same_light(rng, tmp_path):
    domes = make_domes(None, rng)
    area = np.cos(np.linspace(-1, 1, domes.shape[1]) * np.pi / 2)
    assert np.average(domes.mean(axis=(2, 3)), axis=1, weights=area) == pytest.approx(1, abs=0.02)
    assert domes.max() > 10
    with pytest.raises(UserError, match=r"holds no \.hdr file"):
        make_domes(tmp_path, rng)
    write_radiance(tmp_path / "red.HDR", np.full((8, 16, 3), (40, 10, 10), np.float32))
    assert make_domes(tmp_path, rng)[0, 5, 5] == pytest.approx([2, 0.5, 0.5], rel=0.02)
    (tmp_path / "cut.hdr").write_bytes((tmp_path / "red.HDR").read_bytes()[:40])
    with pytest.raises(UserError, match=r"cut\.hdr is damaged"):
        make_domes(tmp_path, rng)
