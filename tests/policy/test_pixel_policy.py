"""Policies from pixels, on a tiny dataset and an encoder that has learned next to nothing."""

import shutil

import numpy as np
import pytest
import torch

from perception.cli import main
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import UserError
from perception.formats.checkpoints import read_checkpoint, write_checkpoint
from perception.formats.configs import build, write_yaml
from perception.formats.files import read_json, write_json
from perception.formats.meshes import write_models
from perception.policy import loop
from perception.policy.config import PolicyConfig
from perception.policy.pixel_actor import PixelInterface, PixelPolicy
from perception.policy.pixel_envs import PixelEnvironments
from perception.robot.envs.layout import stored_workcell
from perception.robot.sim.dynamics import RandomizationConfig
from perception.robot.sim.randomizer import Randomizer
from perception.runtime.control.onnx_policy import open_policy
from perception.scene.config import SceneConfig
from perception.training.cli import run_command

SMALL = [
    "--set=task.seconds=0.4",
    "--set=iterations=2",
    "--set=videos=0",
    "--set=pixels.start_presence=0.1",  # The encoder is never sure.
    "--set=ppo={num_envs: 8, num_steps_per_env: 8, hidden: [32]}",
    "--set=distil.iterations=2",
    "--set=pixels={noise_episodes: 4, imitation_iterations: 2, ppo_iterations: 1, num_envs: 4, num_steps_per_env: 8}",
]
WRIST_CAMERA = {"position": [0.05, 0, 0], "looks_at": [0, 0, 0.2], "up": [1, 0, 0]}


def make_encoder(folder, render_flags, fit_flags=()):
    """Renders and fits in `folder`, and returns the arguments of `policy` that name the results."""
    scene = "--set=scene={pixels: {width: 48}, materials: {texture_count: 4}}"
    main(["render", "--observation=pixels", "--n=40", "--workers=1", f"--out={folder / 'data'}", scene, *render_flags])
    run_command(
        [
            "fit",
            f"--data.synthetic={folder / 'data'}",
            "--data.real=null",
            "--data.batch_size=4",
            "--model.network={backbone: test_resnet, pretrained: false, width: 16}",
            "--trainer.max_steps=2",
            f"--trainer.default_root_dir={folder / 'encoder'}",
            *fit_flags,
        ]
    )
    # Untrained heatmaps are flat, so that no keypoint would count as seen and the arm would never move.
    path = folder / "encoder/best.ckpt"
    checkpoint = read_checkpoint(path)
    heatmaps = slice(2, 4)
    checkpoint["state_dict"]["encoder.dense_head.bias"][heatmaps] += 10
    checkpoint["state_dict"]["encoder.dense_head.weight"][heatmaps] *= 30
    write_checkpoint(path, checkpoint)
    return ["policy", "--observation=pixels", f"--encoder={path}", f"--dataset={folder / 'data'}", *SMALL]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("reach"), ["--task=reach"])


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    main([*command, f"--out={folder}"])
    return folder


def assert_the_file_acts_as_in_training(folder):
    """Steps the training environment, and gives policy.onnx only its raw frames and readings."""
    checkpoint = read_checkpoint(folder / "policy.ckpt")
    config = build(PolicyConfig, checkpoint["config"] | {"sensor_dropout": 0.0}, "test")
    workcell = stored_workcell(checkpoint, "test")
    encoder = VisuomotorEncoder.rebuild(checkpoint["pixels"]["encoder"])
    interface = PixelInterface(workcell, config, encoder.feature_dim)
    actor = PixelPolicy(encoder, interface, config.ppo.hidden, checkpoint["ppo"]["actor_state_dict"]).actor
    appearance = build(SceneConfig, checkpoint["pixels"]["appearance"]["scene"], "test")
    randomizer = Randomizer(RandomizationConfig("fixed"), [])
    env = PixelEnvironments(config, workcell, encoder, appearance).rendered(randomizer, np.random.default_rng(0))

    policy = open_policy(folder / "policy.onnx")
    episodes = env.episodes
    state = policy.initial_state(env.num_envs)
    for _ in range(config.task.steps - 1):
        joints = episodes.inputs["joints"]
        step = policy.act_on_frames(episodes.frames, joints, state, depths=episodes.depths, **episodes.sensor_readings)
        with torch.no_grad():
            env.step(actor(env.get_observations()))
        assert step.joint_targets == pytest.approx(episodes.environment.last_targets, abs=2e-3)
        state = step.next_state
    assert step.has_seen_part.all()
    assert np.abs(step.joint_targets - joints).max() > 0.01
    return policy


@pytest.mark.e2e
def test_fine_tuning_fits_the_experts_actions(trained, sim2real, mistake, tmp_path):
    episodes = tmp_path / "episodes"
    sim2real("export", trained / "policy.ckpt", "--out", tmp_path / "policy.onnx")
    sim2real("record", tmp_path / "policy.onnx", "--expert", "--episodes=2", "--out", episodes)
    command = ["finetune", trained, episodes, "--updates=300", "--out", tmp_path / "tuned"]
    assert "Every episode failed" in mistake(*command)  # They are too short.

    info = episodes / "meta/sim2real.json"
    write_json(info, read_json(info) | {"unjudged_episodes": [0, 1]})
    sim2real(*command, "--json", tmp_path / "figures.json")
    before, after = read_json(tmp_path / "figures.json")["action_errors"]
    assert after < 0.8 * before
    assert_the_file_acts_as_in_training(tmp_path / "tuned")


def test_every_stage_runs(trained):
    checkpoint = read_checkpoint(trained / "policy.ckpt")
    lengths = {stage: len(success) for stage, success in checkpoint["earlier_success"].items() if success}
    assert lengths == {"imitation": 2, "rendered_imitation": 2, "rendered_policy": 1}
    assert "replay" not in checkpoint


@pytest.mark.e2e
def test_one_file_goes_from_frames_to_joint_targets(trained, sim2real):
    sim2real("export", trained / "policy.ckpt")
    policy = assert_the_file_acts_as_in_training(trained)
    assert [graph_input.name for graph_input in policy.session.get_inputs()] == ["images", "joints", "state"]
    assert policy.metadata["camera_hz"] == 10
    with pytest.raises(UserError, match="reads 1 camera"):
        policy.act_on_frames([], np.zeros((1, 4)), policy.initial_state())


def test_ppo_on_rendered_frames_goes_on_and_changes_the_actor(command, trained, sim2real, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "policy")
    before = read_checkpoint(folder / "policy.ckpt")
    sim2real(*command, f"--out={folder}", "--set=pixels.ppo_iterations=2")
    after = read_checkpoint(folder / "policy.ckpt")
    assert after["success"] == before["success"]
    assert len(after["earlier_success"]["rendered_policy"]) == 2
    weights = [checkpoint["ppo"]["actor_state_dict"]["mlp.0.weight"] for checkpoint in (before, after)]
    assert not torch.equal(*weights)


def test_an_interrupted_training_keeps_its_rendered_steps(command, monkeypatch, tmp_path):
    stored_steps = []

    def save_and_stop_once(path, checkpoint):
        write_checkpoint(path, checkpoint)
        if "replay" in checkpoint:
            stored_steps.append(len(checkpoint["replay"]["steps"]))
            if len(stored_steps) == 1:
                raise InterruptedError

    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(loop, "write_policy_checkpoint", save_and_stop_once)
    with pytest.raises((InterruptedError, SystemExit)):
        main([*command, f"--out={tmp_path}"])
    main([*command, f"--out={tmp_path}"])
    assert stored_steps == [32, 64]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=workcell.mount={position: [0.9, 0, 0.6]}", "trained for other cameras"),
        ("--set=in_loop.encoder=frozen", "is for a pose policy"),
        ("--set=memory=recurrent", "Use history or none"),
        ("--encoder=missing/encoder.onnx", "no best.ckpt beside"),
    ],
)
def test_mistakes_are_named(flag, message, command, mistake, tmp_path):
    assert message in mistake(*command, f"--out={tmp_path}", flag)


def test_a_dataset_of_crops_is_refused(command, dataset, mistake, tmp_path):
    assert "not a dataset of a workcell" in mistake(*command, f"--out={tmp_path}", f"--dataset={dataset.folder}")


@pytest.mark.e2e
def test_a_lift_from_two_depth_cameras_learns_from_a_privileged_teacher(cube, lift_workcell, sim2real, tmp_path):
    hand = lift_workcell.arm.model.body(lift_workcell.arm.model.site("tool").bodyid[0]).name
    write_yaml(tmp_path / "workcell.yaml", {"more_mounts": [WRIST_CAMERA | {"link": hand}], "imu": True})
    mesh = write_models(tmp_path / "cube", cube)
    render_flags = ["--task=lift", f"--mesh={mesh}", f"--workcell={tmp_path / 'workcell.yaml'}"]
    arguments = make_encoder(tmp_path, render_flags, ["--data.inputs=rgbd"])
    teacher = "--set=distil={teacher: privileged, teacher_iterations: 2}"
    sim2real(*arguments, teacher, "--set=pixels.features=all", f"--out={tmp_path / 'policy'}")
    sim2real("export", tmp_path / "policy/policy.ckpt")

    policy = assert_the_file_acts_as_in_training(tmp_path / "policy")
    assert policy.metadata["task"] == "lift"
    assert list(policy.metadata["inputs"]) == ["images", "depth", "images_1", "depth_1", "joints", "imu", "state"]


@pytest.mark.e2e
def test_depth_loads_and_a_scanner_join_a_colour_encoder(command, sim2real, tmp_path):
    sensors = "{depth: true, loads: true, scanner: {position: [0.5, 0.4, 0.03], beams: 5}}"
    sim2real(*command, f"--set=workcell.sensors={sensors}", "--out", tmp_path)
    sim2real("export", tmp_path / "policy.ckpt")
    policy = assert_the_file_acts_as_in_training(tmp_path)
    assert list(policy.metadata["inputs"]) == ["images", "depth", "joints", "loads", "ranges", "state"]

    frames = np.random.default_rng(0).integers(256, size=(3, 32, 48, 3), dtype=np.uint8)
    frames[1] = frames[0]
    frames[2] = 0
    depths = np.array([0.5, 0, 0.5])[:, None, None] * np.ones((32, 48))
    readings = {"loads": np.zeros((3, 4)), "ranges": np.zeros((3, 5))}
    step = policy.act_on_frames([frames], np.zeros((3, 4)), policy.initial_state(3), depths=[depths], **readings)
    assert step.has_seen_part.tolist() == [True, True, False]
    assert np.abs(step.joint_targets[0] - step.joint_targets[1]).max() > 1e-5
