"""Episodes on frames: their timing, with a source that reports when it was asked, and then with the real renderer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from perception.encoder.pose import NetworkConfig
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import UserError
from perception.formats.visuomotor_spec import VisuomotorSpec, regressed_labels
from perception.geometry.poses import invert, transform
from perception.render.rasterizer import Label
from perception.robot.config import Mount, WorkcellConfig
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.pixel_episodes import CameraEpisodes, PixelEpisodes
from perception.robot.envs.workcell_state import part_centres, workcell_info
from perception.robot.sim.dynamics import NOMINAL, RandomizationConfig
from perception.robot.sim.randomizer import Randomizer
from perception.robot.tasks.reach import Reach
from perception.scene.config import MaterialRanges, PixelRanges, SceneConfig

TASK = Reach(seconds=0.5, camera_hz=10)  # Ten steps, with a frame at every other one.
SCENE = SceneConfig(materials=MaterialRanges(texture_count=4), pixels=PixelRanges(width=64))


class Clock:
    """Its capture is the environment's index, and the number of the step at which it was taken."""

    step = 0

    def reset(self, environment, env_ids, rng):
        pass

    def capture(self, environment, env_ids, rng):
        return [{"env": env_ids.copy(), "step": np.full(len(env_ids), self.step)}]


def randomizer(**ranges):
    bounds = {name: (value, value) for name, value in ranges.items()}
    return Randomizer(RandomizationConfig(mode="fixed", ranges=replace(NOMINAL, **bounds)), [])


def held_steps(workcell, rng, steps, num_envs=2, **ranges):
    """(steps + 1, N) the step at which the frame that each environment holds was taken."""
    clock = Clock()
    episodes = CameraEpisodes(Environment(workcell, TASK, num_envs, rng), clock, randomizer(**ranges), rng)
    held = [episodes.latest[0]["step"]]
    for _ in range(steps):
        clock.step += 1
        episodes.step(episodes.environment.joints)
        held.append(episodes.latest[0]["step"])
        assert np.allclose(episodes.frame_ages[:, 0], (clock.step - held[-1]) / TASK.control_hz)
        assert np.array_equal(episodes.has_new_frame[:, 0], held[-1] != held[-2])
    return np.array(held)


def test_frames_are_late_but_an_episodes_first_is_not(workcell, rng):
    held = held_steps(workcell, rng, 15, camera_delay=0.15)
    assert held[:, 0].tolist() == [0, 0, 0, 0, 0, 2, 2, 4, 4, 6, 10, 10, 10, 10, 10, 12]


def test_dropped_and_overtaken_frames_never_replace_a_newer_one(workcell, rng):
    dropped = held_steps(workcell, rng, 9, num_envs=100, dropped_frames=0.3)
    assert np.mean(dropped[2::2] != np.arange(2, 10, 2)[:, None]) == pytest.approx(0.3, abs=0.07)
    jittered = held_steps(workcell, rng, 25, num_envs=50, camera_delay=0.2, camera_jitter=0.2)
    assert (np.diff(jittered, axis=0) >= 0).all()


def test_the_control_shows_each_environment_anothers_frames(workcell, rng):
    episodes = CameraEpisodes(Environment(workcell, TASK, 3, rng), Clock(), randomizer(), rng, shuffled=True)
    assert episodes.latest[0]["env"].tolist() == [1, 2, 0]
    with pytest.raises(UserError, match="at least 2 environments"):
        CameraEpisodes(Environment(workcell, TASK, 1, rng), Clock(), randomizer(), rng, shuffled=True)


def test_each_frame_is_encoded_once_and_an_episode_keeps_its_appearance(workcell, rng):
    renderer = BatchRenderer(workcell, SCENE, 3, rng)
    info = workcell_info(workcell, renderer.cameras)
    spec = VisuomotorSpec(*renderer.size, "rgbd", info.keypoint_names, regressed_labels(info), info)
    encoder = VisuomotorEncoder(NetworkConfig("test_resnet", pretrained=False, width=16), spec).eval()
    batch_sizes = []
    encoder.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(inputs[0])))
    episodes = PixelEpisodes(Environment(workcell, TASK, 3, rng), renderer, randomizer(), rng, encoder=encoder)

    frames = [episodes.inputs["images"]]
    for _ in range(TASK.steps):
        episodes.step(episodes.environment.joints + 0.05)
        frames.append(episodes.inputs["images"])
    assert batch_sizes == [3] * 6
    assert len(episodes.outcomes) == 3
    changed = (np.array(frames) != frames[0]).any(axis=-1).mean(axis=(1, 2, 3))
    assert changed[1] == 0
    assert 0 < changed[8] < 0.3
    assert changed[10] > 0.8

    with torch.no_grad():
        expected = encoder.encode(torch.from_numpy(episodes.frames[0]), torch.from_numpy(episodes.depths[0]))
    assert torch.allclose(episodes.encodings[0].features, expected.features, atol=1e-5)


def test_photos_stay_with_their_poses_and_only_the_arm_is_drawn_over_them(workcell, rng):
    photos = [rng.integers(0, 256, (60, 80, 3), np.uint8) for _ in range(3)]
    poses = np.array([workcell.place_part(rng) for _ in photos])
    renderer = BatchRenderer(workcell, SCENE, 2, rng, size=(80, 60), backgrounds=photos, draws_part=False)
    environment = Environment(workcell, TASK, 2, rng)
    episodes = PixelEpisodes(environment, renderer, randomizer(), rng, part_poses=poses)
    for expected in ([0, 1], [2, 0]):
        assert np.allclose(environment.base_from_part, poses[expected])
        labels = renderer.render(np.arange(2), environment.joints, environment.base_from_part).labels
        is_changed = (episodes.frames[0] != np.array(photos)[expected]).any(axis=-1)
        assert set(np.unique(labels)) == {Label.BACKGROUND, Label.ARM}
        assert is_changed[labels == Label.ARM].all()
        assert is_changed[labels != Label.ARM].mean() < 0.04  # The arm's antialiased edge.
        for _ in range(TASK.steps):
            episodes.step(environment.joints)


def test_the_dynamics_hand_eye_error_moves_the_camera(workcell, rng):
    renderer = BatchRenderer(workcell, SCENE, 2, rng)
    episodes = PixelEpisodes(Environment(workcell, TASK, 2, rng), renderer, randomizer(hand_eye_shift=0.02), rng)
    positions = renderer.base_from_cameras(np.arange(2), episodes.environment.joints, 0)[:, :3, 3]
    assert np.linalg.norm(positions - workcell.mount_from_camera[:3, 3], axis=1) == pytest.approx(0.02)


def test_episodes_start_in_view_of_a_camera_that_misses_corners_of_the_region(mesh, rng, capsys):
    config = WorkcellConfig(region=((0.25, 0.45), (-0.23, 0.23)), mount=Mount(position=(0.7, 0, 0.3)))
    workcell = lay_out_workcell(config, Reach(), mesh)
    assert "does not see all of the region" in "".join(capsys.readouterr())
    centres = part_centres(workcell, np.array([workcell.place_part(rng) for _ in range(300)]))
    centres[:, 2] = mesh.part.diameter / 4
    columns = workcell.camera.project(transform(invert(workcell.mount_from_camera), centres))[:, 0]
    assert 0 <= columns.min() < 20
    assert 460 < columns.max() <= 480
