"""Training through `sim2real policy`, on the encoder and the dataset of the finished demo."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed import TCPStore

from perception.errors import UserError
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.sweep import Trials
from perception.formats.checkpoints import read_checkpoint, write_checkpoint
from perception.formats.configs import load_values, read_yaml, write_yaml
from perception.formats.files import sha256
from perception.policy.checkpoint import PolicyCheckpoint
from perception.policy.config import make_policy_config
from perception.policy.train import train_policy
from perception.robot.sim.dynamics import PARAMETERS

SMALL = ["ppo.num_envs=16", "perception_noise_frames=3", "iterations=2"]
DEMO_ITERATIONS = 100


@pytest.fixture(autouse=True)
def work_beside_the_run(run, monkeypatch):
    """The paths in the demo's policy.yaml are relative to the folder above the run."""
    monkeypatch.chdir(run.parent)


@pytest.fixture
def policy_command(run, tmp_path):
    """Makes the arguments that train into a temporary folder, with the demo's config and KEY=VALUE overrides."""

    def arguments(*overrides):
        options = [f"--set={override}" for override in overrides]
        return ["policy", "-c", run / "policy/policy.yaml", "--out", tmp_path / "policy", *options]

    return arguments


@pytest.fixture
def train(policy_command, sim2real, tmp_path):
    """Runs that command, and returns the checkpoint's path."""

    def call(*overrides):
        sim2real(*policy_command(*overrides))
        return tmp_path / "policy/policy.ckpt"

    return call


@pytest.fixture
def demo_policy(run, tmp_path):
    """A copy of the demo's trained policy, in the folder that `train` uses."""
    return shutil.copytree(run / "policy", tmp_path / "policy")


def test_a_training_resumes_where_it_stopped(demo_policy, train):
    success_before = read_checkpoint(demo_policy / "policy.ckpt")["success"]
    success_after = read_checkpoint(train(f"iterations={DEMO_ITERATIONS + 3}"))["success"]
    assert len(success_after) == DEMO_ITERATIONS + 3
    assert success_after[:DEMO_ITERATIONS] == success_before
    assert np.mean(success_after[DEMO_ITERATIONS:]) > 30


def test_resuming_with_other_settings_names_every_change(demo_policy, policy_command, mistake):
    checkpoint = read_checkpoint(demo_policy / "policy.ckpt")
    write_checkpoint(demo_policy / "policy.ckpt", checkpoint | {"encoder_sha256": "0" * 64})
    message = mistake(*policy_command("task.clearance=0.05", "ppo.arms=8", "workcell.home.pan=0.1"))
    assert "task.clearance was 0.02, now 0.05" in message
    assert "ppo.num_envs was 256, now 8" in message
    assert "workcell.home was" in message
    assert "the encoder is another" in message


def test_a_given_workcell_is_used_unless_the_checkpoint_holds_one(run, workcell, tmp_path):
    values = load_values(run / "policy/policy.yaml", SMALL, {"out": tmp_path}, section="policy")
    config = make_policy_config(values, "test")
    moved_workcell = replace(workcell, home=workcell.home + 0.01)
    train_policy(config, moved_workcell)
    result = train_policy(replace(config, iterations=3), workcell)

    checkpoint = read_checkpoint(result.checkpoint)
    assert checkpoint["cell"]["home"] == moved_workcell.home.tolist()
    assert len(result.success_percent) == 3
    assert result.success_percent == checkpoint["success"]
    assert result.earlier_success == {"teacher_imitation": [], "teacher": [], "imitation": []}


def test_the_files_follow_the_stored_schema_and_spelling(run, train):
    path = train(*SMALL)
    checkpoint = torch.load(path, weights_only=True)
    assert set(checkpoint) == PolicyCheckpoint.__required_keys__
    assert checkpoint["config"] == read_yaml(path.with_name("policy.yaml"))
    assert checkpoint["config"]["ppo"]["arms"] == 16
    assert set(read_yaml(run / "policy/policy.yaml")) <= set(checkpoint["config"])


def test_every_stage_logs_its_rewards_losses_learning_rate_and_action_noise(train):
    path = train(*SMALL, "distil={teacher: script, iterations: 2}")
    events = EventAccumulator(str(path.with_name("tensorboard"))).Reload()
    common_tags = {"success_percent", "final_distance_m", "Optimizer/learning_rate", "Model/mean_policy_std"}
    common_tags |= {f"Reward/{name}" for name in ("approach", "near", "arrived", "calm", "total")}
    ppo_tags = common_tags | {"Loss/value", "Loss/surrogate", "Loss/entropy", "Model/kl"}
    imitation_tags = {f"imitation/{tag}" for tag in common_tags | {"Loss/behavior"}}
    assert set(events.Tags()["scalars"]) == ppo_tags | imitation_tags

    learning_rates = events.Scalars("imitation/Optimizer/learning_rate")
    assert [event.step for event in learning_rates] == [1, 2]
    assert [event.value for event in learning_rates] == pytest.approx([2e-3, 2e-3 * 0.55**1.5])
    assert events.Scalars("Model/mean_policy_std")[0].value == pytest.approx(0.15)


@pytest.mark.e2e
def test_a_policy_goes_on_under_new_dynamics_and_its_bounds_resume(run, train, tmp_path):
    new_dynamics = [
        f"start_from={run / 'policy/policy.ckpt'}",
        "workcell.actuators.all.damping=1.2",
        "randomization={mode: adaptive, trials: 1, widen_at: 0.6}",
        "perception_noise_frames=4",
    ]
    first = read_checkpoint(train(*new_dynamics, "iterations=7"))
    assert np.mean(first["success"][-3:]) > 20

    history = read_checkpoint(train(*new_dynamics, "iterations=8"))["bounds"]["history"]
    assert torch.equal(history[:7], first["bounds"]["history"])
    # An iteration moves a bound by at most a twelfth of its widest range, so a bound that was reset would jump.
    largest_moves = torch.tensor([np.ptp(parameter.widest) / 12 + 1e-9 for parameter in PARAMETERS.values()])[:, None]
    assert ((history[7] - history[6]).abs() <= largest_moves).all()
    assert ((history[7] - history[0]).abs() > largest_moves).any()
    assert (tmp_path / "policy/randomization.png").is_file()


def test_an_actor_with_other_inputs_cannot_be_started_from(run, policy_command, mistake):
    command = policy_command(*SMALL, f"start_from={run / 'policy/policy.ckpt'}", "memory=history")
    assert "other joints, inputs or layers" in mistake(*command)


def test_a_training_that_began_with_the_narrower_delays_keeps_them(train):
    randomized = [*SMALL, "randomization.mode=fixed"]
    train(*randomized, "randomization.ranges.action_delay=[0, 0.04]", "iterations=1")
    checkpoint = read_checkpoint(train(*randomized, "randomization.ranges.action_delay=[0, 0.08]", "iterations=2"))
    assert len(checkpoint["success"]) == 2
    assert checkpoint["config"]["randomization"]["ranges"]["action_delay"] == [0, 0.04]


def test_relative_actions_stay_with_a_training_that_resumes_or_starts_from_another(train, tmp_path):
    with_memory = [*SMALL, "memory=history"]
    train(*with_memory, "task.actions=relative", "iterations=1")
    path = train(*with_memory)
    assert read_checkpoint(path)["config"]["task"]["actions"] == "relative"

    earlier = path.parent.rename(tmp_path / "earlier") / path.name
    assert read_checkpoint(train(*with_memory, f"start_from={earlier}"))["config"]["task"]["actions"] == "relative"


def test_a_training_on_identified_servos_centres_its_delay_on_theirs_and_resumes(train):
    identified = [*SMALL, "workcell.actuators.all.delay=0.08", "randomization.ranges.action_delay=[0.015, 0.14]"]
    train(*identified, "iterations=1")
    checkpoint = read_checkpoint(train(*identified))
    assert len(checkpoint["success"]) == 2
    assert checkpoint["config"]["randomization"]["ranges"]["action_delay"] == [-0.0625, 0.0625]


@pytest.mark.e2e
def test_a_recurrent_student_of_a_privileged_teacher_exports_its_state(train, sim2real):
    distillation = "distil={teacher: privileged, iterations: 25, teacher_iterations: 2}"
    path = train(
        *SMALL, distillation, "ppo={num_envs: 64, hidden: [128, 128]}", "memory=recurrent", "workcell.imu=true"
    )
    sim2real("export", path)
    policy = StoredPolicy(path.with_suffix(".onnx"))
    input_names = [graph_input.name for graph_input in policy.session.get_inputs()]
    assert input_names[-2:] == ["imu", "state"]
    assert Trials(policy, 16, np.random.default_rng(0)).score(policy.ranges)["median_distance_m"] < 0.1

    controller = policy.controller(None)
    home = dict(zip(policy.workcell.arm.joint_names, policy.workcell.home, strict=True))
    with pytest.raises(UserError, match="reads an IMU"):
        controller.act(home)
    assert controller.act(home, [0.0] * 6) == pytest.approx(home)


@pytest.mark.e2e
@pytest.mark.parametrize("encoder_mode", ["frozen", "fine_tuned"])
def test_the_encoder_joins_the_loop(encoder_mode, run, train, sim2real):
    path = train(*SMALL, f"in_loop={{encoder: {encoder_mode}, iterations: 1, episodes: 2}}", "task.seconds=1")
    assert read_checkpoint(path)["in_loop"]["correction"]["out.weight"].any()

    sim2real("export", path)
    model_path = path.with_suffix(".onnx")
    metadata = StoredPolicy(model_path).metadata
    assert "features" in metadata["inputs"]
    if encoder_mode == "frozen":
        assert metadata["encoder_sha256"] == sha256(run / "encoder.onnx")
    else:
        assert metadata["encoder_sha256"] != sha256(run / "encoder.onnx")
        assert metadata["encoder_sha256"] == sha256(path.with_name("tuned_encoder.onnx"))
    assert "of 2 episodes" in sim2real("evaluate", model_path, "reach", "--episodes", 2, "--no-sweep")


def test_a_correction_is_kept_only_until_the_actor_changes(train):
    settings = [*SMALL, "task.seconds=0.5", "in_loop={encoder: frozen, episodes: 1}"]
    first = read_checkpoint(train(*settings, "in_loop.iterations=2"))["in_loop"]
    same_actor = read_checkpoint(train(*settings, "in_loop.iterations=1"))["in_loop"]
    torch.testing.assert_close(same_actor, first, rtol=0, atol=0)

    changed_actor = read_checkpoint(train(*settings, "in_loop.iterations=1", "iterations=3"))["in_loop"]
    assert changed_actor["iterations"] == 1


@pytest.mark.e2e
def test_two_processes_train_one_policy_on_loopback(policy_command, listening, tmp_path):
    """Uses the store and the variables that torchrun gives its workers, since its own store listens everywhere."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    variables = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [sys.executable, "-m", "perception", *policy_command(*SMALL)]
    workers = [subprocess.Popen(command, env=variables | {"RANK": rank, "LOCAL_RANK": rank}) for rank in ("0", "1")]

    addresses = set()
    while all(worker.poll() is None for worker in workers):
        addresses |= listening(os.getpid())
        time.sleep(0.2)
    assert [worker.wait(120) for worker in workers] == [0, 0]
    assert addresses == {"127.0.0.1"}

    # 2 processes, each with 2 iterations of 16 steps in 16 environments.
    actor_weights = read_checkpoint(tmp_path / "policy/policy.ckpt")["ppo"]["actor_state_dict"]
    assert actor_weights["obs_normalizer.count"] == 2 * 2 * 16 * 16


def write_training_without_a_workcell(run, out):
    """Writes the demo's policy.yaml and policy.ckpt with only the keys that the earliest files have."""
    config_keys = ("encoder", "dataset", "camera", "seed", "iterations", "sight_frames", "task", "ppo")
    full_config = read_yaml(run / "policy/policy.yaml")
    config = {key: full_config[key] for key in config_keys} | {"out": str(out)}
    del config["task"]["name"]
    write_yaml(out / "policy.yaml", config)

    checkpoint = read_checkpoint(run / "policy/policy.ckpt")
    for key in ("cell", "bounds", "teacher", "earlier_success", "robot_sha256"):
        del checkpoint[key]
    checkpoint["config"] = config
    checkpoint["sight"] = {key: torch.tensor(value) for key, value in checkpoint["sight"].items()}
    write_checkpoint(out / "policy.ckpt", checkpoint)


def remove_later_metadata(path):
    """Leaves a policy.onnx with only the keys that the earliest files have."""
    later_keys = ("cell", "ranges", "sight", "usual_features", "table_height", "camera_link", "home", "sliding_joints")
    later_keys += ("file_sha256",)
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key not in later_keys}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


@pytest.mark.e2e
def test_files_without_a_workcell_export_score_deploy_and_resume(run, true_rig, sim2real, tmp_path):
    write_training_without_a_workcell(run, tmp_path)
    sim2real("export", tmp_path / "policy.ckpt")
    model_path = tmp_path / "policy.onnx"
    remove_later_metadata(model_path)

    sim2real("evaluate", model_path, "reach", "--episodes", 4, "--no-sweep", "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["median_distance_m"] < 0.05

    files = [model_path, "--encoder", run / "encoder.onnx", "--rig", true_rig, "--out", tmp_path / "deploy"]
    assert "Attempt 1 " in sim2real("deploy", *files, "--driver", "sim", "--seconds", 0.3, "--move")

    sim2real("policy", "-c", tmp_path / "policy.yaml", f"--set=iterations={DEMO_ITERATIONS + 1}")
    assert len(read_checkpoint(tmp_path / "policy.ckpt")["success"]) == DEMO_ITERATIONS + 1
