"""Tiny real artefacts, made once: the real renderer, trainer, physics and onnxruntime are behind all of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import trimesh

from perception.cli import main
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.calibrations import Calibration, write_calibration
from perception.formats.dataset import Dataset
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import rigid
from perception.render.config import RenderConfig
from perception.render.job import render_dataset
from perception.robot.config import CellConfig
from perception.robot.planning import plan_cell
from perception.robot.stage import Stage
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach
from perception.runtime import load_locator
from perception.scene.assets import built_in_mesh
from perception.scene.config import MaterialRanges, SceneConfig, ViewRanges


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes every test of the finished demo, so that it is made only once."""
    for item in items:
        if "run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("run"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def mesh():
    return built_in_mesh()


@pytest.fixture(scope="session")
def cube():
    box = trimesh.creation.box([0.03] * 3)
    return Mesh(Part(np.array(box.vertices), np.array(box.faces), 0.03 * 3**0.5))


@pytest.fixture(scope="session")
def cell(mesh):
    return plan_cell(CellConfig(), Reach(), mesh)


@pytest.fixture(scope="session")
def lift_cell(cube):
    return plan_cell(CellConfig(), Lift(), cube)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "real").is_dir():
        pytest.skip(f"the public real data is not in {folder}")
    return folder


@pytest.fixture(scope="session")
def tiny_config():
    scene = SceneConfig(view=ViewRanges(size=48), materials=MaterialRanges(texture_count=6))
    return RenderConfig(shard_size=16, scene=scene)


@pytest.fixture(scope="session")
def dataset(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    render_dataset(tiny_config, 40, folder, workers=1)
    return Dataset(folder)


@pytest.fixture(scope="session")
def demo_arguments():
    """Just enough training to find the part."""
    return [
        "demo",
        "--set=counts={frames: 1000, steps: 300, photos: 8, policy_iterations: 60, episodes: 6}",
        "--set=render.scene={view: {size: 64, elevation_deg: [30, 65]}, materials: {texture_count: 24}}",
        "--set=fit.data={batch_size: 16, photos: {surveys: [0.7], trusted_confidence: 0.2}}",
        "--set=policy.sight_frames=10",
    ]


@pytest.fixture(scope="session")
def run(demo_arguments, tmp_path_factory):
    """A finished demo. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("run")
    main([*demo_arguments, "--out", str(folder)])
    return folder


@pytest.fixture(scope="session")
def clear_scene(run):
    """The stage, a scene and the part's pose in it: of a few, the one that the demo's weak encoder sees best."""
    cell, rng, locator = (
        StoredPolicy(run / "policy.onnx").cell,
        np.random.default_rng(1),
        load_locator(run / "encoder.onnx"),
    )
    stage, options = Stage(cell, None, rng), []
    for _ in range(8):
        scene = stage.dress(pose := cell.place_part(rng, cell.region.mean(axis=0)), rng)
        scene = replace(scene, shapes=scene.shapes[:1])
        found = locator.locate(stage.film(scene, pose, cell.home, rng).rgb, cell.camera)
        options.append((found.confidence if found else 0, scene, pose))
    return stage, *max(options, key=lambda it: it[0])[1:]


@pytest.fixture(scope="session")
def filmed(run, clear_scene):
    """Its frames with the part and without it, and the true `base_from_part`."""
    (stage, scene, pose), away = clear_scene, rigid(translation=np.array([9.0, 0, 0]))
    return *(stage.film(scene, it, stage.cell.home, np.random.default_rng(0)).rgb for it in (pose, away @ pose)), pose


@pytest.fixture(scope="session")
def true_rig(run, cell, tmp_path_factory):
    """A rig's folder whose calibration is right for the demo's cell."""
    folder = tmp_path_factory.mktemp("rig")
    write_calibration(
        folder / "calibration.json", Calibration(cell.camera, cell.mount_from_camera, tool=cell.arm.chain)
    )
    return folder


@pytest.fixture
def sim2real(capsys):
    """Runs a command that should work, and returns what it printed."""

    def call(*arguments):
        main([str(argument) for argument in arguments])
        return "".join(capsys.readouterr())

    return call


@pytest.fixture
def mistake(sim2real, capsys):
    """Runs a command that should be refused, and returns the message."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            sim2real(*arguments)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return call


@pytest.fixture
def listening():
    """The addresses on which a process and its descendants take connections."""

    def addresses(pid):
        family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
        return {it.laddr.ip for it in psutil.net_connections() if it.pid in family and it.status == "LISTEN"}

    return addresses
