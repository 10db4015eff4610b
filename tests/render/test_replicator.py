"""The Replicator back end, with its real worker running on the fake Isaac Sim."""

import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from perception.errors import UserError
from perception.formats.dataset import Dataset
from perception.geometry.camera import Camera
from perception.geometry.poses import orbit, rigid
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou
from perception.render.config import ReplicatorConfig
from perception.render.frame_generator import load_assets
from perception.render.replicator import process
from perception.render.replicator.discovery import Isaac
from perception.render.replicator.renderer import ReplicatorRenderer
from perception.scene.description import Material, MeshInstance, Scene, Shape

WHITE = Material(np.ones(3))
CHECK_COUNT = 10


@pytest.fixture(scope="module")
def open_renderer(tiny_config):
    config = replace(tiny_config, replicator=ReplicatorConfig(tiles=1, views=1))
    assets = load_assets(config)
    uniform_domes = np.ones((1, 2, 4, 3), np.float32)

    def open_with(fake_isaac, timeout=120):
        isaac = Isaac(fake_isaac.python, gpus=(0,), timeout=timeout)
        return ReplicatorRenderer(isaac, config, assets, uniform_domes)

    return open_with


@pytest.fixture(scope="module")
def scenes(mesh):
    """Three scenes. Each has another texture on the ground, and the part far from where it was before."""
    camera = Camera.centred(48, 48, 90.0)
    world_from_camera = orbit(mesh.part.centre, 0.5, 0, 0.8)
    result = []
    for texture, y in enumerate([-0.07, 0.07, -0.04]):
        part = MeshInstance(0, rigid(translation=np.array([0, y, 0])), WHITE, keeps_own_colours=True)
        ground = Shape("plane", np.eye(4), np.full(3, 5.0), replace(WHITE, texture=texture))
        result.append(Scene(camera, world_from_camera, [part], [ground], lights=[], ambient=np.ones(3)))
    return result


def assert_frames_show(scenes, frames):
    for scene, frame in zip(scenes, frames, strict=True):
        (instance,) = frame.instances
        assert np.allclose(scene.world_from_camera @ instance.camera_from_part, scene.placed[0].world_from_mesh)
        assert iou(instance.visible, instance.mask) > 0.9
        assert frame.rgb.any()


def eventually(condition, seconds=30):
    """Whether `condition()` comes true before the time is up."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(condition())


def has_ended(start_event):
    pid = int(start_event.rpartition("pid=")[2])
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_entry_script_needs_nothing_of_the_package():
    script = Path(__file__).parents[2] / "generators/replicator.py"
    command = [sys.executable, "-X", "importtime", script, "-h"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage:" in result.stdout
    assert not re.search(r"\| +(perception|pxr|cv2|torch)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("release", ["5", "6"])
def test_any_camera_is_resampled_from_a_centred_one(release, open_renderer, fake_isaac, scenes, mesh):
    fake_isaac.set_release(release)
    camera = Camera(48, 48, 110.0, 95.0, 30.3, 19.9, (-0.3, 0.1, 0.01, 0, 0))
    part_alone = replace(scenes[2], camera=camera, shapes=[])
    ground_alone = replace(scenes[0], placed=[])
    with open_renderer(fake_isaac) as renderer:
        frame, empty_frame = renderer.draw([part_alone, ground_alone])

    (instance,) = frame.instances
    true_mask = draw_depth(mesh.part, instance.camera_from_part, camera) > 0
    assert iou(instance.visible, true_mask) > 0.93
    assert np.array_equal(frame.depth > 0, instance.visible)
    assert not empty_frame.instances
    assert renderer.fault_count == 0


def test_only_the_user_accepts_the_licence(fake_isaac, mistake, sim2real, tiny_config_file, tmp_path, monkeypatch):
    monkeypatch.delenv("OMNI_KIT_ACCEPT_EULA")
    command = ["render", "--n", 2, "-c", tiny_config_file, "--isaac-python", fake_isaac.python, "--out", tmp_path]
    assert "which only you can do" in mistake(*command)
    assert not fake_isaac.leftover_folders()
    sim2real(*command, "--backend", "warp")
    assert "was started with it" in sim2real(*command)


@pytest.mark.e2e
def test_two_cards_write_the_dataset_that_warp_does(fake_isaac, sim2real, tiny_config_file, dataset, tmp_path):
    """The job's worker processes do not inherit the fixture's small captures, so this draws at the full size."""
    fake_isaac.set_cards("NVIDIA RTX A6000", "NVIDIA H100 80GB HBM3", "NVIDIA L40S")
    fake_isaac.start_together(2)
    command = ["render", "--n", 6, "-c", tiny_config_file, "--set=shard_size=3", "--workers", 5, "--out", tmp_path]
    command.append("--set=replicator={tiles: 1, views: 1}")
    assert "Picked --backend replicator" in sim2real(*command, "--isaac-python", fake_isaac.python)
    assert sorted(event.split()[1] for event in fake_isaac.events("start")) == ["gpu=0", "gpu=2"]
    assert len(fake_isaac.events("close")) == 2
    assert not fake_isaac.leftover_folders()

    frames = list(Dataset(tmp_path))
    assert len(frames) == 6
    for frame, warp_frame in zip(frames, dataset, strict=False):
        assert frame.camera == warp_frame.camera
        for instance, expected in zip(frame.instances, warp_frame.instances, strict=True):
            assert np.array_equal(instance.camera_from_part, expected.camera_from_part)
            assert (instance.visible ^ expected.visible).sum() <= 2 + 0.03 * expected.visible.sum()
            assert (instance.mask ^ expected.mask).sum() <= 2 + 0.03 * expected.mask.sum()
        assert np.mean(np.abs(frame.depth - warp_frame.depth) < 0.01 * warp_frame.depth) > 0.95


@pytest.mark.parametrize(
    ("fault", "steps", "message", "starts"),
    [
        ("lag", 1, "disagrees with the projected mesh", 1),
        ("black", 1, "it is black", 1),
        ("empty masks", 1, "its mask is empty", 1),
        ("noisy depth", 1, "its depth disagrees", 1),
        pytest.param("empty arrays", 5, "gave no frame in 5 steps", 2, marks=pytest.mark.e2e),
        pytest.param("crash", 1, "ended with status", 2, marks=pytest.mark.e2e),
        pytest.param("hang", 1, "gave no frame in 3 s", 2, marks=pytest.mark.e2e),
    ],
)
def test_a_passing_fault_costs_no_frame(fault, steps, message, starts, open_renderer, fake_isaac, scenes, capsys):
    fake_isaac.inject_fault(fault, first_step=2, steps=steps)
    with open_renderer(fake_isaac, timeout=3 if fault == "hang" else 120) as renderer:
        assert_frames_show(scenes, renderer.draw(scenes))
    assert message in capsys.readouterr().err
    assert len(fake_isaac.events("start")) == starts
    assert eventually(lambda: all(has_ended(event) for event in fake_isaac.events("start")), seconds=5)


@pytest.mark.e2e
def test_a_lasting_fault_stops_the_job_and_keeps_the_evidence(open_renderer, fake_isaac, scenes):
    fake_isaac.inject_fault("black")
    with pytest.raises(UserError, match="3 times in a row: it is black"), open_renderer(fake_isaac) as renderer:
        renderer.draw(scenes)
    assert len(fake_isaac.events("start")) == 2
    assert (renderer.folder / "isaac.log").is_file()
    assert (renderer.folder / "scene2.usdc").is_file()


@pytest.mark.e2e
def test_one_scene_that_cannot_be_drawn_does_not_block_a_job(open_renderer, fake_isaac, scenes, capsys):
    """An unlit scene is black, and so is rejected. Inside a box, black is right."""
    unlit = replace(scenes[1], ambient=np.zeros(3))
    box_around_camera = Shape("box", unlit.world_from_camera, np.full(3, 0.05), WHITE)
    enclosed = replace(unlit, shapes=[box_around_camera])
    with open_renderer(fake_isaac) as renderer:
        good_frame, substitute_frame, enclosed_frame = renderer.draw([scenes[0], unlit, enclosed])
    assert_frames_show([scenes[0], scenes[0]], [good_frame, substitute_frame])
    assert not enclosed_frame.rgb.any()
    assert "stored twice" in capsys.readouterr().err


@pytest.mark.e2e
def test_a_worker_pauses_when_idle_and_is_replaced_when_old(open_renderer, fake_isaac, scenes, monkeypatch):
    monkeypatch.setattr("perception.render.replicator.renderer._STEPS_PER_WORKER", 2)
    with open_renderer(fake_isaac) as renderer:
        renderer.draw([scenes[0]])
        assert eventually(lambda: fake_isaac.events("pause"))
        for scene in scenes[1:]:
            assert_frames_show([scene], renderer.draw([scene]))
    assert renderer.fault_count == 0
    assert len(fake_isaac.events("start")) == 2
    assert len(fake_isaac.events("close")) == 2


def second_capture(renderer, scenes):
    """The bytes of the second capture of a new worker, or None if the worker fails."""
    with renderer:
        try:
            renderer.worker.collect(renderer.submit([scenes[0]], subframes=16))
            capture = renderer.worker.collect(renderer.submit([scenes[1]], subframes=16))
        except process.WorkerFailed:
            return None
    return capture.rgb.tobytes() + capture.depth.tobytes() + capture.labels.tobytes()


@pytest.fixture(scope="module")
def healthy_capture(install_fake_isaac, open_renderer, scenes):
    with install_fake_isaac() as fake_isaac:
        capture = second_capture(open_renderer(fake_isaac), scenes)
        assert capture is not None
        assert second_capture(open_renderer(fake_isaac), scenes) == capture  # Or any other capture would differ too.
    return capture


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("remedy", "without_remedy"),
    [
        ("throttling/enable_async=false", "throttling/enable_async=true"),
        ("loadUserConfig=false", "loadUserConfig=true"),
        ('"multi_gpu": False', '"multi_gpu": True'),
        ('"anti_aliasing": 0', '"anti_aliasing": 1'),
        ('responsiveDenoising": False', 'responsiveDenoising": True'),
        ("set_capture_on_play(False)", "set_capture_on_play(True)"),
        (" or self._context.get_stage_streaming_status()", ""),
        ("rt_subframes=subframes", "rt_subframes=2"),
        ("_MAX_STEPS_PER_FRAME = 5", "_MAX_STEPS_PER_FRAME = 1"),
    ],
)
def test_each_remedy_in_the_worker_is_needed(
    remedy, without_remedy, healthy_capture, open_renderer, fake_isaac, scenes, tmp_path, monkeypatch
):
    source = process.WORKER_SCRIPT.read_text()
    assert remedy in source
    mutated_script = tmp_path / "worker.py"
    mutated_script.write_text(source.replace(remedy, without_remedy))
    monkeypatch.setattr(process, "WORKER_SCRIPT", mutated_script)
    assert second_capture(open_renderer(fake_isaac), scenes) != healthy_capture


def check_replicator_command(fake_isaac):
    small_scenes = "scene={view: {size: 48}, materials: {texture_count: 2}, clutter: {distractors: [0, 0]}}"
    settings = ["--set", small_scenes, "--set=replicator={tiles: 4, views: 2}"]
    return ["check-replicator", "--n", 80, *settings, "--isaac-python", fake_isaac.python]


@pytest.mark.e2e
def test_check_replicator_passes_a_healthy_installation(fake_isaac, sim2real):
    printed = sim2real(*check_replicator_command(fake_isaac))
    assert len(re.findall("^pass", printed, re.MULTILINE)) == CHECK_COUNT
    assert "8 subframes clear them" in printed


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("fault", "failing_check", "advice"),
    [
        ("shift", "Pixel origin", "drawn pixels from the mesh"),
        ("tile order", "Tiles", "replicator.tiles=1"),
        ("ghosts", "Ghosts", "replicator.subframes=64"),
        ("no textures", "Colours", "lacks its texture"),
        ("dim", "Light", "replicator.light_gain="),
        ("leak", "Long run", "MB, then"),
        ("empty masks", "Arrays", "not tried"),
    ],
)
def test_check_replicator_names_what_is_wrong(fault, failing_check, advice, fake_isaac, sim2real, capsys):
    fake_isaac.inject_fault(fault)
    with pytest.raises(SystemExit) as stop:
        sim2real(*check_replicator_command(fake_isaac))
    assert stop.value.code == 1
    printed = capsys.readouterr().out
    assert failing_check in re.findall(r"^FAIL  (.+?)  ", printed, re.MULTILINE)
    assert advice in printed
