import json
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch
from torch.distributed import TCPStore

from perception.errors import UserError
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.sweep import Trials
from perception.formats.checkpoints import read_checkpoint, write_checkpoint
from perception.formats.configs import read_yaml, write_yaml
from perception.formats.files import sha256
from perception.policy.actor import Interface, Policy
from perception.policy.config import make_policy_config
from perception.policy.distributed import DistributedContext
from perception.policy.runner import Runner
from perception.policy.setup import make_environment
from perception.robot.envs.perception_noise import PerceptionNoiseModel
from perception.robot.sim.dynamics import PARAMETERS
from perception.robot.tasks.lift import Lift
from perception.robot.tasks.reach import Reach

SMALL = ["--set=ppo.arms=16", "--set=perception_noise_frames=3", "--set=iterations=2"]


@pytest.fixture
def train(run, sim2real, tmp_path):
    def call(*options, out="policy"):
        sim2real("policy", "-c", run / "policy/policy.yaml", "--out", tmp_path / out, *options)
        return tmp_path / out / "policy.ckpt"

    return call


def test_the_graphs_kinematics_equal_the_chains(lift_workcell, rng):
    joints = rng.uniform(*lift_workcell.arm.limits.T, (10, 6))
    poses = Interface(lift_workcell, Lift(), "none").tool_pose(torch.tensor(joints).float())
    assert poses.numpy() == pytest.approx(lift_workcell.arm.chain.pose(joints), abs=1e-5)


def test_targets_are_bounded_in_step_and_range(workcell):
    interface = Interface(workcell, Reach(max_joint_speed=2, control_hz=20), "none")
    inputs = {"confidence": torch.ones(1), "joint_positions": torch.tensor([[0.0, 0, 1, 1.88]])}
    targets, _ = interface.respond(torch.tensor([[9.0, -9, 0.5, 1]]), inputs, torch.zeros(1, 0))
    assert targets[0].tolist() == pytest.approx([0.1, -0.1, 1.05, 1.9])


@pytest.mark.parametrize("memory", ["history", "recurrent"])
def test_the_exported_module_acts_as_the_trained_actor_across_episodes(memory, workcell, rng):
    values = {"memory": memory, "iterations": 1, "ppo": {"arms": 8}, "task": {"seconds": 0.5}, "physics": "batch"}
    config = make_policy_config(values, "test")
    env = make_environment(config, workcell, PerceptionNoiseModel(), 8, rng)
    schooling = Runner(config, env, DistributedContext())
    list(schooling.run())
    actor, interface = schooling.pupil.actor, Interface(workcell, config.task, memory)
    policy = Policy(interface, config.ppo.hidden, actor.state_dict())
    env.restart(staggered=False)
    actor.reset()
    state = torch.zeros(8, policy.state_size)
    with torch.no_grad():
        for _ in range(14):
            inputs = {name: torch.from_numpy(value) for name, value in env.episodes.inputs.items()}
            action, (targets, state) = actor(env.get_observations()), policy(**inputs, state=state)
            assert targets.numpy() == pytest.approx(
                interface.respond(action, inputs, state[:, :37])[0].numpy(), abs=1e-5
            )
            over = env.step(action)[2]
            actor.reset(over)
            state[over] = 0


def test_imitation_teaches_a_lift(lift_workcell, rng):
    values = {"task": {"name": "lift"}, "iterations": 1, "distil": {"iterations": 110}, "ppo": {"arms": 64}}
    config = make_policy_config(values | {"randomization": {"mode": "none"}, "physics": "batch"}, "test")
    torch.manual_seed(0)
    schooling = Runner(
        config, make_environment(config, lift_workcell, PerceptionNoiseModel(), 64, rng), DistributedContext()
    )
    list(schooling.run())
    assert np.mean(schooling.success["imitation"][-15:]) > 30


def test_ppo_learns_and_resumes(run, train, mistake, tmp_path):
    before = read_checkpoint(run / "policy/policy.ckpt", "policy")["success"]
    assert np.mean(before[:3]) < 5 < 30 < np.mean(before[-10:])
    out = shutil.copytree(run / "policy", tmp_path / "policy")
    after = read_checkpoint(train("--set=iterations=66"))["success"]
    assert after[:60] == before
    assert len(after) == 66
    assert np.mean(after[-3:]) > 30
    assert "task.clearance was" in mistake("policy", "-c", out / "policy.yaml", "--set=task.clearance=0.05")


def test_a_policy_goes_on_under_new_dynamics_and_its_bounds_resume(run, train, mistake, tmp_path):
    new = [f"--set=start_from={run / 'policy/policy.ckpt'}", "--set=cell.actuators.all.damping=1.2"]
    new += ["--set=randomization={mode: adaptive, trials: 1, widen_at: 0.6}", "--set=perception_noise_frames=4"]
    first = read_checkpoint(train(*new, "--set=iterations=7"))
    assert np.mean(first["success"][-3:]) > 20
    second = read_checkpoint(train(*new, "--set=iterations=8"))
    history = second["bounds"]["history"]
    assert torch.equal(history[:7], first["bounds"]["history"])
    steps = torch.tensor([np.ptp(parameter.widest) / 12 + 1e-9 for parameter in PARAMETERS.values()])[:, None]
    assert ((history[7] - history[6]).abs() <= steps).all()
    assert ((history[7] - history[0]).abs() > steps).any()
    assert (tmp_path / "policy/randomization.png").is_file()
    other = ["-c", run / "policy/policy.yaml", "--out", tmp_path / "other", *new, "--set=memory=history"]
    assert "other joints, inputs or layers" in mistake("policy", *other)


def test_a_training_that_began_with_the_narrower_delays_keeps_them(train):
    fixed = *SMALL, "--set=randomization.mode=fixed"
    train(*fixed, "--set=randomization.ranges.action_delay=[0, 0.04]", "--set=iterations=1")
    stored = read_checkpoint(train(*fixed, "--set=randomization.ranges.action_delay=[0, 0.08]", "--set=iterations=2"))
    assert (len(stored["success"]), stored["config"]["randomization"]["ranges"]["action_delay"]) == (2, [0, 0.04])


def test_a_recurrent_student_of_a_privileged_teacher_exports_its_state(train, sim2real, tmp_path):
    lessons = "--set=distil={teacher: privileged, iterations: 25, teacher_iterations: 2}"
    checkpoint = train(*SMALL, lessons, "--set=ppo.arms=64", "--set=memory=recurrent", "--set=cell.imu=true")
    sim2real("export", checkpoint)
    policy = StoredPolicy(tmp_path / "policy/policy.onnx")
    assert [it.name for it in policy.session.get_inputs()][-2:] == ["imu", "state"]
    assert Trials(policy, 16, np.random.default_rng(0)).score(policy.ranges)["median_distance_m"] < 0.1
    controller, joints = (
        policy.controller(None),
        dict(zip(policy.workcell.arm.joint_names, policy.workcell.home, strict=True)),
    )
    with pytest.raises(UserError, match="reads an IMU"):
        controller.act(joints)
    assert controller.act(joints, [0.0] * 6) == pytest.approx(joints)


@pytest.mark.parametrize("encoder", ["frozen", "fine_tuned"])
def test_the_encoder_joins_the_loop(encoder, run, train, sim2real, tmp_path):
    loop = [f"--set=in_loop={{encoder: {encoder}, iterations: 1, episodes: 2}}", "--set=task.seconds=1"]
    checkpoint = train(*SMALL, *loop)
    assert read_checkpoint(checkpoint)["in_loop"]["correction"]["out.weight"].any()
    sim2real("export", checkpoint)
    model = checkpoint.with_suffix(".onnx")
    metadata = StoredPolicy(model).metadata
    assert "features" in metadata["inputs"]
    assert (metadata["encoder_sha256"] == sha256(run / "encoder.onnx")) == (encoder == "frozen")
    assert "of 2 episodes" in sim2real("evaluate", model, "reach", "--episodes", 2, "--no-sweep")


def test_two_processes_train_one_policy_on_loopback(run, listening, tmp_path):
    """With the store and the variables that torchrun gives its workers. Its own store listens on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = TCPStore(
        *listener.getsockname(), is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    command = [
        sys.executable,
        "-m",
        "perception",
        "policy",
        "-c",
        run / "policy/policy.yaml",
        "--out",
        tmp_path,
        *SMALL,
    ]
    team = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
    }
    team["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    jobs, addresses = [subprocess.Popen(command, env=team | {"RANK": it, "LOCAL_RANK": it}) for it in "01"], set()
    while all(job.poll() is None for job in jobs):
        addresses |= listening(os.getpid())
        time.sleep(0.2)
    assert [job.wait(120) for job in jobs] == [0, 0]
    assert addresses == {"127.0.0.1"}
    stored = read_checkpoint(tmp_path / "policy.ckpt")
    assert stored["ppo"]["actor_state_dict"]["obs_normalizer.count"] == 2 * 2 * 16 * 16


def test_files_without_a_cell_resume_export_and_score(run, true_rig, train, sim2real, tmp_path):
    """As the first release wrote them."""
    stored = read_checkpoint(run / "policy/policy.ckpt")
    keys = ("encoder", "dataset", "camera", "out", "seed", "iterations", "perception_noise_frames", "task", "ppo")
    config = {key: read_yaml(run / "policy/policy.yaml")[key] for key in keys}
    del config["task"]["name"]
    write_yaml(tmp_path / "old.yaml", config | {"out": str(tmp_path / "policy")})
    newer = ("cell", "bounds", "teacher", "earlier_success", "robot_sha256")
    old = {key: value for key, value in stored.items() if key not in newer} | {"config": config}
    old["sight"] = {key: torch.tensor(value) for key, value in old["sight"].items()}
    write_checkpoint(tmp_path / "policy/policy.ckpt", old)
    sim2real("export", tmp_path / "policy/policy.ckpt")
    model = onnx.load(tmp_path / "policy/policy.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    newer = ("cell", "ranges", "sight", "usual_features", "table_height", "camera_link", "home", "sliding_joints")
    onnx.helper.set_model_props(model, {key: value for key, value in metadata.items() if key not in newer})
    onnx.save(model, tmp_path / "old.onnx")
    sim2real("evaluate", tmp_path / "old.onnx", "reach", "--episodes", 4, "--no-sweep", "--json", tmp_path / "j")
    assert json.loads((tmp_path / "j").read_text())["median_distance_m"] < 0.05
    files = tmp_path / "old.onnx", "--encoder", run / "encoder.onnx", "--rig", true_rig
    assert "Attempt 1 " in sim2real("deploy", *files, "--driver", "sim", "--seconds", 0.3, "--move")
    sim2real("policy", "-c", tmp_path / "old.yaml", "--set=iterations=61")
    assert len(read_checkpoint(tmp_path / "policy/policy.ckpt")["success"]) == 61
