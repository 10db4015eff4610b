"""Users' own environments, assets, materials and hooks, and whole runs, on the fake Isaac Sim."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from pxr import Usd, UsdGeom, UsdLux

from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.formats.meshes import write_models
from perception.runtime import load_pose_estimator
from perception.runtime.control.onnx_policy import open_policy

REPOSITORY = Path(__file__).parents[2]
RED_CHANNEL, GREEN_CHANNEL, BLUE_CHANNEL = range(3)
HOOK = """
from pxr import UsdGeom

def randomize(stage, root, rng):
    floor = UsdGeom.Gprim.Get(stage, f"{root}/Environment/Content/Table/Top")
    floor.GetDisplayColorAttr().Set([(0, 0, rng.uniform(0.5, 1))])
"""


def new_stage(path, root):
    """In centimetres with y up, as older Omniverse files are."""
    stage = Usd.Stage.CreateNew(str(path))
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.y)
    UsdGeom.SetStageMetersPerUnit(stage, 0.01)
    stage.SetDefaultPrim(UsdGeom.Xform.Define(stage, root).GetPrim())
    return stage


def add_red_mesh(stage, path, vertices, faces):
    mesh = UsdGeom.Mesh.Define(stage, path)
    mesh.CreatePointsAttr(np.array(vertices, np.float32))
    mesh.CreateFaceVertexCountsAttr([3] * len(faces))
    mesh.CreateFaceVertexIndicesAttr(np.ravel(faces).tolist())
    mesh.CreateDisplayColorAttr([(1, 0, 0)])


@pytest.fixture
def environment(tmp_path):
    """The --set values for a wide red table, far from its stage's origin, under a blinding sun of its own."""
    path = tmp_path / "my room.usda"
    stage = new_stage(path, "/Room")
    UsdGeom.Xform.Define(stage, "/Room/Table").AddTranslateOp().Set((500, 80, 0))
    corners = 900 * np.array([[-1, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]])
    add_red_mesh(stage, "/Room/Table/Top", corners, [[0, 1, 2], [0, 2, 3]])
    UsdLux.DomeLight.Define(stage, "/Room/Sky").CreateIntensityAttr(-1e6)
    stage.Save()
    return {"environment": str(path), "environment_anchor": "/Room/Table", "environment_prob": 1}


@pytest.fixture
def hook(tmp_path):
    path = tmp_path / "hook.py"
    path.write_text(HOOK)
    return str(path)


@pytest.fixture
def render_command(fake_isaac, tiny_config_file, tmp_path):
    def command(replicator, *more):
        settings = ["--set=scene.clutter={distractors: [0, 0], occlusion_prob: 0}", f"--set=replicator={replicator}"]
        isaac = ["--isaac-python", fake_isaac.python]
        return ["render", "--n=16", "-c", tiny_config_file, *settings, *isaac, "--out", tmp_path / "data", *more]

    return command


def is_pure(rgb, channel):
    return (rgb[..., channel] > 40) & (np.delete(rgb, channel, axis=-1).max(axis=-1) < 10)


def fraction_of(dataset, channel):
    return np.mean([is_pure(frame.rgb, channel).mean() for frame in dataset])


def test_the_part_lies_at_the_environments_anchor(environment, render_command, sim2real, tmp_path, mesh):
    assert "failed" not in sim2real(*render_command(environment, "--set=scene.part={resting: 1, upright: 0, any: 0}"))
    dataset = Dataset(tmp_path / "data")
    assert fraction_of(dataset, RED_CHANNEL) > 0.6
    for frame in dataset:
        pixels = np.argwhere(is_pure(frame.rgb, RED_CHANNEL) & (frame.depth > 0) & (frame.depth < 3))
        points = frame.camera.rays(pixels[:, ::-1].astype(float)) * frame.depth[tuple(pixels.T)][:, None]
        normal = np.linalg.svd(points - points.mean(axis=0), full_matrices=False).Vh[2]
        for instance in frame.instances:
            vertices = mesh.part.vertices @ instance.camera_from_part[:3, :3].T + instance.camera_from_part[:3, 3]
            assert np.abs((vertices - points.mean(axis=0)) @ normal).min() < 0.05 * mesh.part.diameter


def test_a_hook_changes_each_scene_and_a_changed_hook_does_not_resume(
    environment, hook, render_command, sim2real, mistake, tmp_path
):
    command = render_command(environment | {"hook": hook})
    sim2real(*command)
    assert fraction_of(Dataset(tmp_path / "data"), BLUE_CHANNEL) > 0.6
    Path(hook).write_text(HOOK.replace("0.5", "0.2"))
    assert "user_files was" in mistake(*command)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def randomize(stage, root, rng):\n    1 / 0\n", "hook.py, line 2: ZeroDivisionError"),
        ("def randomise(stage, root, rng): pass\n", "defines no randomize(stage, root, rng)"),
        ("def randomize(:\n", "hook.py, line 1"),
    ],
)
def test_a_broken_hook_stops_the_job_at_once(source, message, hook, render_command, mistake):
    Path(hook).write_text(source)
    assert message in mistake(*render_command({"hook": hook}))


@pytest.mark.e2e
def test_a_hook_that_moves_the_part_is_refused(hook, render_command, mistake):
    Path(hook).write_text(
        "from pxr import Gf\n"
        "def randomize(stage, root, rng):\n"
        "    pose = stage.GetAttributeAtPath(f'{root}/Mesh0.xformOp:transform')\n"
        "    pose.Set(Gf.Matrix4d().SetTranslate((0, 0, 0.3)))\n"
    )
    assert "A hook must not move or hide the part" in mistake(*render_command({"hook": hook}))


def test_mdl_materials_and_usd_clutter_keep_their_own_look(render_command, sim2real, tmp_path):
    (tmp_path / "Paints.mdl").write_text("mdl 1.6;\n// export material Old(\nexport material Green(*) = Base();\n")
    stage = new_stage(tmp_path / "crate.usda", "/Crate")
    crate = trimesh.creation.box((12, 12, 12))
    add_red_mesh(stage, "/Crate/Box", crate.vertices + 40, crate.faces)
    stage.Save()
    materials = {"materials": [str(tmp_path / "Paints.mdl")], "material_prob": 1}
    settings = [
        "--set=scene.materials.background_texture_prob=1",
        "--set=scene.clutter={meshes: [1, 1], target_prob: 1}",
    ]
    sim2real(*render_command(materials, "--clutter", tmp_path / "crate.usda", *settings))
    dataset = Dataset(tmp_path / "data")
    assert fraction_of(dataset, GREEN_CHANNEL) > 0.3
    # The camera frames the crate where the sampler put it, so it is there only if its units and origin were right.
    assert np.median([is_pure(frame.rgb, RED_CHANNEL).mean() for frame in dataset]) > 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment_anchor": "/Room/Desk"}, "has no Xform at /Room/Desk"),
        ({"environment": "omniverse://server/room.usd"}, "Collect Asset"),
        ({"environment": __file__}, "could not be read as USD"),
        ({"materials": [__file__.replace("test_replicator_user_files", "conftest")]}, "exports no MDL material"),
    ],
)
def test_a_wrong_file_is_named_before_isaac_sim_starts(changes, message, environment, render_command, mistake):
    assert message in mistake(*render_command(environment | changes))


def test_warp_does_not_leave_out_an_environment_in_silence(environment, render_command, mistake):
    assert "Only Replicator can use" in mistake(*render_command(environment, "--backend=warp"))


def test_a_copy_of_the_script_renders_with_its_own_hook(
    fake_isaac, tiny_config_file, environment, tmp_path, monkeypatch
):
    source = (REPOSITORY / "generators/replicator_scene.py").read_text()
    source = source.replace("ENVIRONMENT: str | None = None", f"ENVIRONMENT = {environment['environment']!r}")
    source = source.replace("ENVIRONMENT_ANCHOR: str | None = None", "ENVIRONMENT_ANCHOR = '/Room/Table'")
    script = tmp_path / "my scene.py"
    script.write_text(source)
    arguments = ["--n=48", "-c", tiny_config_file, "--isaac-python", fake_isaac.python, "--out", tmp_path / "data"]
    monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
    runpy.run_path(str(script), run_name="__main__")
    dataset = Dataset(tmp_path / "data")
    assert dataset.manifest.config["replicator"]["hook"] == str(script)
    in_environment = [is_pure(frame.rgb, RED_CHANNEL).mean() > 0.2 for frame in dataset]
    assert 0 < np.mean(in_environment) < 1


@pytest.mark.e2e
def test_a_run_goes_from_a_mesh_to_onnx(
    fake_isaac, environment, hook, tiny_demo_arguments, run, mesh, sim2real, tmp_path
):
    inputs = ["--mesh", write_models(tmp_path / "models", mesh), "--real", run / "stand_in/unlabelled"]
    inputs += ["--camera", run / "stand_in/camera.json", f"--set=render.replicator={environment | {'hook': hook}}"]
    command = ["run", *tiny_demo_arguments[1:], *inputs, "--task=none", "--out", tmp_path / "run"]
    sim2real(*command, "--backend=replicator", "--isaac-python", fake_isaac.python)
    assert len(fake_isaac.events("step")) == 1 + 64 // 16
    assert fraction_of(Dataset(tmp_path / "run/synthetic"), BLUE_CHANNEL) > 0.3
    assert load_pose_estimator(tmp_path / "run/encoder.onnx").part.diameter == pytest.approx(mesh.part.diameter)
    assert "was started with it" in sim2real(*command, "--isaac-python", fake_isaac.python)


@pytest.mark.e2e
def test_a_workcell_from_replicator_trains_a_pixel_policy(
    fake_isaac, environment, tiny_network, sim2real, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sim2real("init")
    render = [
        "render",
        "--observation=pixels",
        "--n=48",
        "--set=scene={pixels: {width: 64}, materials: {texture_count: 4}}",
    ]
    settings = f"--set=replicator={environment | {'environment_prob': 0.5}}"
    assert "failed" not in sim2real(*render, settings, "--isaac-python", fake_isaac.python)
    assert len(fake_isaac.events("step")) == 1 + 48 // 16

    sim2real(*render, "--backend=warp", "--out=rasterized")
    pairs = list(zip(Dataset(Path("datasets/synthetic")), Dataset(Path("rasterized")), strict=True))
    for frame, expected in pairs:
        assert np.array_equal(frame.workcell.state, expected.workcell.state, equal_nan=True)
    arms = np.array([[frame.workcell.arm_mask for frame in pair] for pair in pairs])
    assert (arms[:, 0] ^ arms[:, 1]).sum() < 0.15 * arms[:, 1].sum()

    for index, (frame, _) in enumerate(pairs[:4]):
        write_image(Path(f"datasets/real/{index}.png"), frame.rgb[..., ::-1])
    sim2real("fit", "-c", "configs/dann.yaml", tiny_network, "--trainer.max_steps=6", "--data.batch_size=4")
    counts = ["--set=iterations=2", "--set=ppo.num_envs=8", "--set=task.seconds=0.5", "--set=videos=0"]
    counts += [
        "--set=distil.iterations=2",
        "--set=pixels={num_envs: 4, num_steps_per_env: 10, noise_episodes: 4, imitation_iterations: 1}",
    ]
    sim2real("policy", "-c", "configs/reach_pixels.yaml", *counts)
    sim2real("export", "runs/reach_pixels/policy.ckpt")
    assert "images" in open_policy(Path("runs/reach_pixels/policy.onnx")).metadata["inputs"]


@pytest.mark.e2e
def test_a_calibration_draws_its_trials_with_replicator(fake_isaac, tiny_config_file, run, sim2real, mistake, tmp_path):
    photos = ["--real", run / "stand_in/unlabelled", "--camera", run / "stand_in/camera.json"]
    command = ["calibrate", "-c", tiny_config_file, *photos, "--trials=1", "--frames=4", "--out", tmp_path / "search"]
    sim2real(*command, "--isaac-python", fake_isaac.python)
    assert len(fake_isaac.events("start")) == 3  # The trial, and then before and after.
    assert "--isaac-python" in mistake(*command)  # It keeps its back end.
