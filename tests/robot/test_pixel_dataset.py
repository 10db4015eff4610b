"""Workcell datasets: their labels against geometry, their variants, and the commands that make and read them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from perception.formats.dataset import Dataset
from perception.formats.images import read_image
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, rigid, rotation_about_z, transform
from perception.geometry.raster import draw_depth
from perception.render.config import RenderConfig
from perception.robot.config import FurtherMount
from perception.robot.envs.demonstrations import demonstration_poses
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.pixel_dataset import read_dataset_workcell, render_workcell_dataset
from perception.robot.envs.workcell_frames import WorkcellFrames
from perception.robot.envs.workcell_state import WorkcellPoses, part_centres, state_labels
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach
from perception.scene.config import MaterialRanges, PartRanges, PixelRanges, SceneConfig

TINY = ["--observation=pixels", "--set=scene={pixels: {width: 64}, materials: {texture_count: 4}}"]
FAR_CELL = "region: [[2, 2.4], [-0.3, 0.3]]\nmount: {position: [3, 0, 0.8]}\ntable_height: 0.1\n"


def tiny_config(appearances=1, absent_prob=0.0, **pixels):
    scene = SceneConfig(
        part=PartRanges(absent_prob=absent_prob),
        materials=MaterialRanges(texture_count=4),
        pixels=PixelRanges(**{"width": 64, "frames_per_episode": 1} | pixels),
    )
    return RenderConfig(scene=scene, appearances=appearances, shard_size=10)


def draw(workcell, config, count, task=None):
    return list(WorkcellFrames(workcell, task, config).frames(range(count)))


def test_labels_agree_with_geometry_in_a_fixed_and_a_wrist_camera(gantry, mesh, tmp_path):
    wrist = FurtherMount("palm", (0.08, 0, 0.02), (0, 0, -0.2), (1, 0, 0), Camera.centred(320, 240, 150))
    workcell = lay_out_workcell(replace(gantry, more_mounts=(wrist,)), Reach(), mesh)
    config = tiny_config(camera_shift=0, camera_turn_deg=0, focal_error=0.05)
    render_workcell_dataset(config, 20, tmp_path / "frames", workcell, Reach(), workers=1)
    dataset = Dataset(tmp_path / "frames")
    info = dataset.workcell
    assert [camera.link for camera in info.cameras] == [None, "palm"]
    assert info.cameras[1].camera.fx == pytest.approx(30)
    assert info.state_names[:7] == ["part_x", "part_y", "part_z", "tool_x", "tool_y", "tool_z", "part_width_0"]

    frames = [dataset[index] for index in range(20)]
    assert [frame.workcell.camera_index for frame in frames] == [0, 1] * 10
    assert sum(len(frame.instances) for frame in frames[1::2]) >= 5
    assert sum(frame.workcell.arm_mask.any() for frame in frames) >= 15
    for frame in frames:
        labels = frame.workcell
        base_from_camera = workcell.base_from_cameras(labels.joints[None], labels.camera_index)[0]
        points = frame.camera.rays(labels.keypoints[:, :2]) * labels.keypoints[:, 2:]
        assert np.allclose(transform(base_from_camera, points).ravel(), labels.state[:6], atol=1e-6)
        assert np.allclose(workcell.arm.chain.pose(labels.joints[None])[0, :3, 3], labels.state[3:6])
        for instance in frame.instances:
            assert np.allclose(transform(instance.camera_from_part, mesh.part.centre[None]), points[0], atol=1e-5)
            depth = draw_depth(mesh.part, instance.camera_from_part, frame.camera)
            assert np.sum((depth > 0) & ~instance.mask) <= 0.02 * instance.mask.sum() + 1
            assert np.sum(instance.mask & (depth == 0)) <= 0.15 * instance.mask.sum() + 2
            assert not (instance.visible & labels.arm_mask).any()
            if instance.visible.any():
                assert np.median(np.abs(depth - frame.depth)[instance.visible]) < 0.003

    stored_workcell, task = read_dataset_workcell(dataset)
    assert task == Reach()
    assert stored_workcell.to_stored() == workcell.to_stored()


def test_widths_are_measured_anticlockwise_from_the_cameras_x_axis(lift_workcell):
    camera_x = lift_workcell.mount_from_camera[:2, 0]
    yaw = np.arctan2(camera_x[1], camera_x[0]) + np.radians(22.5)
    poses = WorkcellPoses(
        lift_workcell.home[None], rigid(rotation_about_z(yaw))[None], np.array([1.1]), np.zeros((1, 0, 4, 4))
    )
    widths = state_labels(lift_workcell, poses, 0)[0, -8:]
    assert widths[[1, 5]] == pytest.approx(0.033)
    assert widths[[3, 7]] == pytest.approx(0.033 * np.sqrt(2))


def test_the_noisy_expert_both_lifts_and_misses(lift_workcell, rng):
    poses = demonstration_poses(lift_workcell, Lift(), 16, PixelRanges(frames_per_episode=20), rng)
    centres = part_centres(lift_workcell, poses.base_from_part)
    tools = lift_workcell.arm.chain.pose(poses.joints)[:, :3, 3]
    is_lifted = centres[:, 2] > 0.05
    is_beside_the_part = (tools[:, 2] < 0.03) & (np.linalg.norm((tools - centres)[:, :2], axis=1) > 0.025)
    assert len(centres) == 320
    assert 0.05 < is_lifted.mean() < 0.6
    assert is_beside_the_part.mean() > 0.02


def test_a_frame_depends_only_on_its_number_and_pairs_share_their_geometry(workcell):
    config = tiny_config(appearances=2, appearance="held_out")
    task = Reach(seconds=0.5)
    frames = list(WorkcellFrames(workcell, task, config).frames(range(96, 104)))  # A block of episodes ends at 100.
    (alone,) = WorkcellFrames(workcell, task, config).frames(range(101, 102))
    assert np.array_equal(alone.rgb, frames[5].rgb)
    assert np.array_equal(alone.workcell.state, frames[5].workcell.state)

    first, second, third = frames[:3]
    assert np.array_equal(first.workcell.keypoints, second.workcell.keypoints)
    assert np.array_equal(first.instances[0].visible, second.instances[0].visible)
    assert np.abs(first.rgb.astype(int) - second.rgb).mean() > 5
    assert not np.allclose(first.workcell.state, third.workcell.state)


def test_clutter_seldom_hides_the_part_and_an_absent_part_has_no_labels(workcell, tmp_path):
    render_workcell_dataset(tiny_config(absent_prob=0.2, distractors=(20, 20)), 60, tmp_path, workcell, None, workers=1)
    frames = [Dataset(tmp_path)[index] for index in range(60)]
    absent = [frame for frame in frames if not frame.instances]
    assert 4 <= len(absent) <= 22
    assert all(np.isnan(frame.workcell.keypoints).all() and np.isnan(frame.workcell.state).all() for frame in absent)
    instances = [frame.instances[0] for frame in frames if frame.instances]
    assert np.mean([instance.visible.sum() < 0.7 * instance.mask.sum() for instance in instances]) < 0.1


def test_the_camera_moves_within_its_ranges(workcell):
    frames = draw(workcell, tiny_config(camera_shift=0.01, camera_turn_deg=0, appearance="plain"), 30)
    shifts = []
    for frame in frames:
        keypoint = frame.workcell.keypoints[0]
        nominal = transform(invert(workcell.mount_from_camera), frame.workcell.state[None, :3])[0]
        shifts.append(np.linalg.norm(frame.camera.rays(keypoint[:2]) * keypoint[2] - nominal))
    assert 0.007 < max(shifts) <= 0.01


@pytest.mark.parametrize(
    ("pixels", "has_one_colour", "has_one_room"),
    [({"appearance": "plain"}, True, True), ({"room_seed": 3}, False, True), ({}, False, False)],
)
def test_what_stays_the_same_from_frame_to_frame(workcell, pixels, has_one_colour, has_one_room):
    config = tiny_config(camera_shift=0, camera_turn_deg=0, focal_error=0, distractors=(0, 0), **pixels)
    frames = draw(workcell, config, 6)
    colours = np.array([frame.rgb for frame in frames])
    depths = np.array([frame.depth for frame in frames])
    is_background = ~np.any([frame.instances[0].mask for frame in frames], axis=0)
    assert (np.median(np.ptp(colours, axis=0)[is_background]) == 0) == has_one_colour
    assert (np.ptp(depths, axis=0)[is_background].max() < 1e-4) == has_one_room


def test_without_a_task_the_table_may_be_above_the_unused_arm(sim2real, tmp_path):
    cell = tmp_path / "cell.yaml"
    cell.write_text("region: [[-1.3, -0.5], [-0.6, 0.6]]\nmount: {position: [-1.8, 0, 1.2]}\ntable_height: 0.4\n")
    out = tmp_path / "frames"
    sim2real("render", *TINY, "--workcell", cell, "--task=none", "--n=2", "--workers=1", "--out", out)
    workcell, _ = read_dataset_workcell(Dataset(out))
    assert workcell.config.table_height == 0.4


def test_without_a_task_the_region_need_not_be_in_reach_and_the_dataset_resumes(sim2real, mistake, tmp_path):
    cell = tmp_path / "cell.yaml"
    cell.write_text(FAR_CELL)
    out = tmp_path / "frames"
    command = ["render", *TINY, "--cell", cell, "--set=shard_size=4", "--workers=1", "--out", out]
    assert "cannot reach" in mistake(*command, "--n=4")
    sim2real(*command, "--task=none", "--n=6")
    assert "4 are kept" in sim2real(*command, "--task=none", "--n=8")

    dataset = Dataset(out)
    labels = dataset[7].workcell
    assert dataset.workcell.keypoint_names == ["part"]
    assert not labels.arm_mask.any()
    assert 2 <= labels.state[0] <= 2.4
    assert labels.state[2] > 0.1

    sim2real("convert", out, "--to=coco", "--out", tmp_path / "coco")
    assert len(json.loads((tmp_path / "coco/annotations.json").read_text())["images"]) == 8
    sim2real("convert", out, "--to=bop", "--out", tmp_path / "bop")
    records = json.loads((tmp_path / "bop/train/000001/scene_workcell.json").read_text())
    assert records["3"]["state"] == labels.state.tolist()
    assert "--observation pixels. Choose another" in mistake("render", "--n=9", "--backend=warp", "--out", out)
    cell.write_text(FAR_CELL.replace("0.8]", "0.9]"))
    assert "other settings" in mistake(*command, "--task=none", "--n=9")


@pytest.mark.e2e
def test_parallel_workers_write_the_same_shards(sim2real, tmp_path):
    for workers in (1, 2):
        sim2real(
            "render", *TINY, "--set=shard_size=4", "--n=12", "--workers", workers, "--out", tmp_path / f"{workers}"
        )
    assert Dataset(tmp_path / "1").manifest.shards == Dataset(tmp_path / "2").manifest.shards


def test_a_preview_marks_the_keypoints(sim2real, tmp_path):
    out = tmp_path / "preview.png"
    sim2real("preview", *TINY, "--task=none", "--set=scene.pixels.appearance=plain", "--n=2", "--out", out)
    tile = read_image(out)[:144, :192]
    assert (tile == 0).all(axis=-1).sum() > 8  # A keypoint has a black rim, and nothing in a plain scene is black.


@pytest.mark.parametrize(
    ("arguments", "cell", "message"),
    [
        (["--task=lift"], "", "Add --observation pixels"),
        ([*TINY, "--task=stack"], "", "The task is 'stack'"),
        ([*TINY, "--backend=replicator"], "", "Isaac Sim is not in this environment"),
        ([*TINY, "--set=scene.pixels.width=100"], "", "scene.pixels.width is 100"),
        (TINY, "more_mounts: [{positon: [1, 0, 1]}]", "Did you mean more_mounts.0.position?"),
        (TINY, "more_mounts: [{}]", "more_mounts.0.position is missing"),
        (TINY, "more_mounts: [{link: paw, position: [0, 0, 0], looks_at: [1, 0, 0]}]", "more_mounts.0.link"),
    ],
)
def test_mistakes_are_named(mistake, tmp_path, arguments, cell, message):
    (tmp_path / "cell.yaml").write_text(cell)
    assert message in mistake("render", *arguments, "--cell", tmp_path / "cell.yaml", "--n=1", "--out", tmp_path / "a")
