"""The Replicator back end, against the stand-in for Isaac Sim."""

import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.configs import to_stored, write_yaml
from perception.formats.dataset import Dataset
from perception.geometry.camera import Camera
from perception.geometry.poses import orbit, rigid
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou
from perception.render.backends import choose_backend
from perception.render.frame_generator import load_assets
from perception.render.replicator import frames, process, renderer
from perception.render.replicator.discovery import find_isaac, rtx_cards
from perception.render.replicator.renderer import ReplicatorRenderer
from perception.scene.description import Material, Placed, Scene, Shape


@pytest.fixture(scope="module")
def assets(tiny_config):
    return load_assets(tiny_config)


@pytest.fixture
def open_renderer(stand_in, tiny_config, assets):
    def opened(timeout=120):
        return ReplicatorRenderer(find_isaac(stand_in.python, timeout), tiny_config, assets, np.ones((1, 2, 4, 3), "f"))

    return opened


@pytest.fixture
def scenes(mesh):
    """Three, with the part far from where it was before."""
    camera, eye = Camera.centred(48, 48, 90.0), orbit(mesh.part.centre, 0.5, 0, 0.8)
    poses = [rigid(translation=np.array([0, side, 0])) for side in (-0.07, 0.07, -0.04)]
    grounds = [Shape("plane", np.eye(4), np.full(3, 5.0), Material(np.ones(3), texture)) for texture in range(3)]
    return [
        Scene(camera, eye, [Placed(0, pose, Material(np.ones(3)), True)], [ground], [], np.ones(3))
        for pose, ground in zip(poses, grounds, strict=True)
    ]


def assert_true_to(scenes, drawn):
    for scene, frame in zip(scenes, drawn, strict=True):
        (instance,) = frame.instances
        assert np.allclose(scene.world_from_camera @ instance.camera_from_part, scene.placed[0].world_from_mesh)
        assert iou(instance.visible, instance.mask) > 0.9
        assert frame.rgb.any()


def has_ended(start_event):
    state = Path(f"/proc/{start_event.rpartition('=')[2]}/stat")
    for _ in range(500):
        try:
            if ") Z " in state.read_text():
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def test_two_cards_write_the_dataset_that_warp_does(stand_in, sim2real, tiny_config, dataset, tmp_path):
    """Worker processes draw at the full size."""
    stand_in.cards("NVIDIA RTX A6000", "NVIDIA H100 80GB HBM3", "NVIDIA L40S")
    write_yaml(tmp_path / "c.yaml", to_stored(replace(tiny_config, shard_size=3)))
    command = ["render", "--n", 6, "-c", tmp_path / "c.yaml", "--isaac-python", stand_in.python, "--workers", 5]
    assert "Picked --backend replicator" in sim2real(*command, "--out", tmp_path / "rtx")
    assert sorted(event.split()[1] for event in stand_in.events("start")) == ["gpu=0", "gpu=2"]
    assert len(stand_in.events("close")) == 2
    assert not stand_in.leftovers()
    for ours, warps in zip(Dataset(tmp_path / "rtx"), dataset, strict=False):
        assert ours.camera == warps.camera
        for one, other in zip(ours.instances, warps.instances, strict=True):
            assert np.array_equal(one.camera_from_part, other.camera_from_part)
            assert (one.visible ^ other.visible).sum() <= 2 + 0.03 * other.visible.sum()
            assert (one.mask ^ other.mask).sum() <= 2 + 0.03 * other.mask.sum()
        assert np.mean(np.abs(ours.depth - warps.depth) < 0.01 * warps.depth) > 0.95


@pytest.mark.parametrize("release", ["5", "6"])
def test_any_lens_is_cut_from_a_centred_one(release, open_renderer, stand_in, scenes, mesh, monkeypatch):
    monkeypatch.setenv("STAND_IN_RELEASE", release)
    camera = Camera(48, 48, 110.0, 95.0, 30.3, 19.9, (-0.3, 0.1, 0.01, 0, 0))
    scene = replace(scenes[2], camera=camera, shapes=[])
    with open_renderer() as drawing:
        frame, empty = drawing.draw([scene, replace(scenes[0], placed=[])])
    truth = draw_depth(mesh.part, frame.instances[0].camera_from_part, camera)
    assert iou(frame.instances[0].visible, truth > 0) > 0.93
    assert np.array_equal(frame.depth > 0, frame.instances[0].visible)
    assert not empty.instances
    assert drawing.faults == 0


@pytest.mark.parametrize(
    ("fault", "steps", "message", "starts"),
    [
        ("lag", 1, "disagrees with the projected mesh", 1),
        ("black", 1, "it is black", 1),
        ("empty masks", 1, "its mask is empty", 1),
        ("noisy depth", 1, "its depth disagrees", 1),
        ("empty arrays", 5, "gave no frame in 5 steps", 2),
        ("crash", 1, "ended with status", 2),
        ("hang", 1, "gave no frame in 3 s", 2),
    ],
)
def test_a_passing_fault_costs_no_frame(fault, steps, message, starts, open_renderer, stand_in, scenes, capsys):
    stand_in.fault(fault, 2, steps)
    with open_renderer(3 if fault == "hang" else 120) as drawing:
        assert_true_to(scenes, drawing.draw(scenes))
    assert message in capsys.readouterr().err
    assert len(stand_in.events("start")) == starts
    assert all(map(has_ended, stand_in.events("start")))


def test_a_lasting_fault_stops_the_job_and_keeps_the_evidence(open_renderer, stand_in, scenes):
    stand_in.fault("black")
    with pytest.raises(UserError, match="3 times in a row: it is black"), open_renderer() as drawing:
        drawing.draw(scenes)
    assert len(stand_in.events("start")) == 2
    assert (drawing.folder / "isaac.log").is_file()
    assert (drawing.folder / "scene2.usdc").is_file()


def test_one_scene_that_cannot_be_drawn_does_not_block_a_job(open_renderer, scenes, capsys):
    unlit = replace(scenes[1], ambient=np.zeros(3))
    shell = Shape("box", unlit.world_from_camera, np.full(3, 0.05), Material(np.ones(3)))
    with open_renderer() as drawing:
        *drawn, enclosed = drawing.draw([scenes[0], unlit, replace(unlit, shapes=[shell])])
    assert_true_to([scenes[0], scenes[0]], drawn)
    assert not enclosed.rgb.any()
    assert "stored twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("guard", "without"),
    [
        ("throttling/enable_async=false", "throttling/enable_async=true"),
        ("loadUserConfig=false", "loadUserConfig=true"),
        ('"multi_gpu": False', '"multi_gpu": True'),
        ('"anti_aliasing": 0', '"anti_aliasing": 1'),
        ('responsiveDenoising": False', 'responsiveDenoising": True'),
        ("set_capture_on_play(False)", "set_capture_on_play(True)"),
        (" or self._context.get_stage_streaming_status()", ""),
        ("rt_subframes=subframes", "rt_subframes=2"),
        ("_STEPS_FOR_A_FRAME = 5", "_STEPS_FOR_A_FRAME = 1"),
    ],
)
def test_each_remedy_in_the_worker_is_needed(guard, without, open_renderer, scenes, tmp_path, monkeypatch):
    def second_capture():
        with open_renderer() as drawing:
            try:
                capture = [drawing.worker.collect(drawing.send(scene, 16)) for scene in scenes[:2]][1]
            except process.WorkerFailed:
                return None
        return [array.tobytes() for array in (capture.rgb, capture.depth, capture.labels)]

    healthy, source = second_capture(), process.WORKER.read_text()
    assert healthy
    assert guard in source
    monkeypatch.setattr(process, "WORKER", tmp_path / "careless.py")
    process.WORKER.write_text(source.replace(guard, without))
    assert second_capture() != healthy


def test_a_worker_rests_when_idle_and_is_replaced_when_old(open_renderer, stand_in, scenes, monkeypatch):
    monkeypatch.setattr(renderer, "_FRAMES_FOR_A_WORKER", 2)
    with open_renderer() as drawing:
        drawing.draw(scenes[:1])
        for _ in range(3000):
            time.sleep(0 if stand_in.events("rest") else 0.01)
        assert stand_in.events("rest")
        assert_true_to(scenes[1:], drawing.draw(scenes[1:2]) + drawing.draw(scenes[2:]))
    assert (drawing.faults, len(stand_in.events("start")), len(stand_in.events("close"))) == (0, 2, 2)


def test_only_the_user_accepts_the_licence(stand_in, mistake, sim2real, tiny_config, tmp_path, monkeypatch):
    monkeypatch.delenv("OMNI_KIT_ACCEPT_EULA")
    write_yaml(tmp_path / "c.yaml", to_stored(tiny_config))
    command = [
        "render",
        "--n",
        2,
        "-c",
        tmp_path / "c.yaml",
        "--isaac-python",
        stand_in.python,
        "--out",
        tmp_path / "d",
    ]
    assert "which only you can do" in mistake(*command)
    assert not stand_in.leftovers()
    sim2real(*command, "--backend", "warp")
    assert "was started with it" in sim2real(*command)


def test_auto_says_what_it_picked_and_why(stand_in, tiny_config, monkeypatch, capsys):
    def picked():
        return choose_backend("auto", find_isaac(), tiny_config).inputs["backend"], capsys.readouterr().err

    monkeypatch.delenv("ISAACSIM_PATH", raising=False)
    assert re.match("warp .*Isaac Sim is not in this environment", " ".join(picked()))
    monkeypatch.setenv("ISAACSIM_PATH", str(stand_in.python.parent))
    assert re.match(r"replicator .*python\.sh has Isaac Sim", " ".join(picked()))
    stand_in.cards("NVIDIA A100-SXM4-40GB", "NVIDIA H200")
    assert re.match("warp .*no RTX card", " ".join(picked()))


@pytest.mark.parametrize(("visible", "cards"), [("1", (1,)), ("GPU-0a", (0,)), ("", ()), ("1,0", (0, 1))])
def test_hidden_cards_are_left_alone(visible, cards, stand_in, monkeypatch):
    stand_in.cards("NVIDIA A10G", "NVIDIA RTX PRO 6000 Blackwell")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert rtx_cards() == cards


def test_frames_are_drawn_large_enough_for_dlss():
    assert frames.drawn_size(96, 96) == (600, 600)
    assert frames.drawn_size(640, 480) == (960, 720)


def test_the_entry_script_needs_nothing_of_the_package():
    script = Path(__file__).parents[2] / "generators/replicator.py"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", script, "-h"], capture_output=True, text=True, check=True
    )
    assert "usage:" in result.stdout
    assert not re.search(r"\| +(perception|pxr|cv2|torch)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("fault", "failing", "advice"),
    [
        ("none", set(), "8 subframes clear them"),
        ("shift", {"Pixel origin"}, "drawn pixels from the mesh"),
        ("ghosts", {"Ghosts"}, "replicator.subframes=64"),
        ("no textures", {"Colours"}, "lacks its texture"),
        ("dim", {"Light"}, "replicator.light_gain="),
        ("leak", {"Long run"}, "MB, then"),
        ("empty masks", {"Arrays"}, "not tried"),
    ],
)
def test_the_first_run_checks_name_what_is_wrong(fault, failing, advice, stand_in, sim2real, capsys):
    stand_in.fault(fault)
    small = "scene={view: {size: 48}, materials: {texture_count: 2}, clutter: {distractors: [0, 0]}}"
    try:
        printed = sim2real("check-replicator", "--n", 10, "--set", small, "--isaac-python", stand_in.python)
        assert not failing
        assert len(re.findall("^pass", printed, re.MULTILINE)) == 9
    except SystemExit as stop:
        assert stop.code == 1
        printed = capsys.readouterr().out
        assert failing
        assert failing <= set(re.findall(r"^FAIL  (.+?)  ", printed, re.MULTILINE))
    assert advice in printed
