"""Shared fixtures. The real renderer, trainer, physics and onnxruntime are behind all of them."""

import shutil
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
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach
from perception.scene.assets import built_in_mesh
from perception.scene.config import MaterialRanges, SceneConfig, ViewRanges

RELEASED = Path(__file__).parent / "artifacts/v1"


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
def workcell(mesh):
    return lay_out_workcell(WorkcellConfig(), Reach(), mesh)


@pytest.fixture(scope="session")
def lift_workcell(cube):
    return lay_out_workcell(WorkcellConfig(), Lift(), cube)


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
def tiny_network():
    """A `fit` argument for a network that trains in milliseconds, and downloads nothing."""
    return "--model.network={backbone: test_resnet, pretrained: false, width: 16, points: 64}"


@pytest.fixture(scope="session")
def tiny_demo_arguments():
    """A demo that goes through every stage in seconds, and learns nothing."""
    return [
        "demo",
        "--set=counts={frames: 64, steps: 12, photos: 2, policy_iterations: 12, episodes: 2}",
        "--set=render={shard_size: 16, scene: {view: {size: 48}, materials: {texture_count: 4}}}",
        "--set=fit.model.network={backbone: test_resnet, pretrained: false, width: 16, points: 64}",
        "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: [0.3]}}",
        "--set=policy={perception_noise_frames: 2, ppo: {num_envs: 8}, task: {seconds: 0.5}}",
    ]


@pytest.fixture(scope="session")
def released():
    """The files that the release of format version 1 wrote. Tests only read them."""
    return RELEASED


@pytest.fixture(scope="session")
def demo_arguments():
    """The command that made `run`, which resumes a copy of it when given that as --out."""
    return ["demo", "--config", str(RELEASED / "run/config.yaml")]


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished demo, without its pictures, logs and report. Tests must leave it as it is."""
    folder = shutil.copytree(RELEASED / "run", tmp_path_factory.mktemp("demo") / "run")
    # A run keeps these three files twice, and the repository once.
    shutil.copy(folder / "encoder/last.ckpt", folder / "encoder/.last.ckpt.spare")
    shutil.copy(folder / "policy/policy.ckpt", folder / "policy/.policy.ckpt.spare")
    (folder / "encoder/candidates").mkdir()
    shutil.copy(folder / "encoder/best.ckpt", folder / "encoder/candidates/step-000003500.ckpt")
    return folder


@pytest.fixture(scope="session")
def clear_scene(run):
    """A renderer of the demo's workcell, a scene without clutter, and the `base_from_part` in it."""
    workcell = StoredPolicy(run / "policy.onnx").workcell
    rng = np.random.default_rng(1)
    renderer = WorkcellRenderer(workcell, None, rng)
    base_from_part = workcell.place_part(rng, workcell.region.mean(axis=0))
    scene = renderer.sample_scene(base_from_part, rng)
    return renderer, replace(scene, shapes=scene.shapes[:1]), base_from_part


@pytest.fixture(scope="session")
def clear_frames(clear_scene):
    """That scene's frame with the part, its frame without it, and the true `base_from_part`."""
    renderer, scene, base_from_part = clear_scene
    out_of_view = rigid(translation=np.array([9.0, 0, 0])) @ base_from_part
    home = renderer.workcell.home
    with_part = renderer.render(scene, base_from_part, home, np.random.default_rng(0))
    without_part = renderer.render(scene, out_of_view, home, np.random.default_rng(0))
    return with_part.rgb, without_part.rgb, base_from_part


@pytest.fixture(scope="session")
def true_rig(workcell, tmp_path_factory):
    """A rig's folder whose calibration is right for the demo's workcell."""
    folder = tmp_path_factory.mktemp("rig")
    write_calibration(
        folder / "calibration.json", Calibration(workcell.camera, workcell.mount_from_camera, tool=workcell.arm.chain)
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
        sockets = [socket for socket in psutil.net_connections() if socket.pid in family]
        return {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}

    return addresses
