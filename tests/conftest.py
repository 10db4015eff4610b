"""Shared fixtures. The real renderer, trainer, physics and onnxruntime are behind all of them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import pytest
import trimesh

from perception.cli import main
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.calibrations import Calibration, write_calibration
from perception.formats.configs import to_stored
from perception.formats.dataset import Dataset
from perception.formats.models import encode_mesh, open_model
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import rigid
from perception.render.config import RenderConfig
from perception.render.job import render_dataset
from perception.robot.config import FurtherMount, WorkcellConfig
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


@pytest.fixture(scope="session")
def scripted_pixel_policy(run, mesh, tmp_path_factory):
    """Writes a pixel policy.onnx for the built-in arm, whose behaviour is known, and which needs no training.

    It reads the top left pixel of its last camera. Red above 0 counts as seeing the part. The part's centre is then
    `centres[green]`, and the joint targets are `targets[green]`. Both tables are repeated to 256 rows.
    """

    def write(workcell, targets, centres=((0.3, 0, 0.04),), seconds=0.5):
        names = ["images", "images_1"][: len(workcell.cameras)]
        image_inputs = ", ".join(f"uint8[B, H{name}, W{name}, 3] {name}" for name in names)
        model = onnx.parser.parse_model(f"""
            <ir_version: 9, opset_import: ["": 18]>
            policy ({image_inputs}, float[B, 4] joints, float[B, 5] state)
                => (float[B, 4] joint_targets, float[B, 5] next_state)
            <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] weight = {{3}},
             int64[1] age = {{4}}, float nothing = {{0}}, float all = {{1}}, float period = {{0.05}}>
            {{
                row = Gather <axis = 1> ({names[-1]}, zero)
                pixel = Gather <axis = 1> (row, zero)
                colour = Cast <to = 1> (pixel)
                red = Gather <axis = 1> (colour, first)
                green = Gather <axis = 1> (colour, one)
                index = Cast <to = 7> (green)
                joint_targets = Gather (targets, index)
                centre = Gather (centres, index)
                sees = Min (red, all)
                had_seen = Gather <axis = 1> (state, weight)
                has_seen = Max (had_seen, sees)
                last_age = Gather <axis = 1> (state, age)
                older = Add (last_age, period)
                is_seen = Greater (sees, nothing)
                unseen = Where (is_seen, nothing, older)
                next_state = Concat <axis = 1> (centre, has_seen, unseen)
            }}""")
        for name, table in (("targets", targets), ("centres", centres)):
            rows = np.resize(np.array(table, np.float32), (256, len(table[0])))
            model.graph.initializer.append(onnx.numpy_helper.from_array(rows, name))

        cameras = [
            replace(mounted, camera=mounted.camera.resized(64, 48)).to_stored()
            | {"image_input": name, "depth_input": None}
            for mounted, name in zip(workcell.cameras, names, strict=True)
        ]
        metadata = open_model(run / "policy.onnx").metadata | {
            "observation": "pixels",
            "cameras": cameras,
            "appearance": to_stored(RenderConfig(scene=SceneConfig(materials=MaterialRanges(texture_count=2)))),
            "cell": workcell.to_stored(),
            "home": workcell.home.tolist(),
            "mesh": encode_mesh(mesh),
            "task_config": to_stored(Reach(seconds=seconds, camera_hz=10.0)),
            "inputs": dict.fromkeys([*names, "joints", "state"], ""),
        }
        onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
        path = tmp_path_factory.mktemp("pixel_policy") / "policy.onnx"
        onnx.save(model, path)
        return path

    return write


@pytest.fixture(scope="session")
def two_camera_workcell(workcell):
    """With small images, which are quick to render."""
    config = replace(workcell.config, more_mounts=(FurtherMount(position=(0.4, 0.6, 0.5)),))
    return replace(workcell, config=config, camera=workcell.camera.resized(96, 72))
