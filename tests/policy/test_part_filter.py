"""The pixel policy's memory of the part, and its perception noise model, on estimates whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from perception.formats.workcell_labels import WIDTH_ANGLES
from perception.policy.config import make_policy_config
from perception.policy.encoder_noise import EncoderErrors, EncoderNoiseModel
from perception.policy.part_filter import FilterState, PartFilter, outline_matrix
from perception.policy.pixel_actor import PixelInterface
from perception.robot.config import Mount
from perception.robot.envs.environment import Environment
from perception.robot.tasks.lift import Lift

PART = np.array([0.3, 0.0, 0.015])
FAR_TOOL = np.array([0.3, 0.0, 0.2])
DIRECTIONS = np.stack([np.cos(WIDTH_ANGLES), np.sin(WIDTH_ANGLES)])


def as_batch(values):
    return torch.tensor(np.array(values), dtype=torch.float32)[None]


def estimates(workcell, part, tool=FAR_TOOL, presence=1.0):
    return {
        "joints": as_batch(workcell.home),
        "points": as_batch([[part, tool]]),
        "presence": as_batch([[presence, 1.0]]),
        "widths": as_batch([[0.03] * 8]),
    }


def run_filter(workcell, steps):
    """`steps` holds the inputs and the true tool position of each step. Returns the last state."""
    part_filter = PartFilter(workcell, control_hz=20, start_presence=0.5)
    state = FilterState.split(torch.zeros(1, part_filter.size), len(workcell.home), 1)
    for inputs, tool in steps:
        state = part_filter(inputs, as_batch(tool), state)
    return state


def test_the_estimate_outlasts_frames_without_the_part(lift_workcell):
    seen = (estimates(lift_workcell, PART), FAR_TOOL)
    hidden = [(estimates(lift_workcell, PART + 0.01 * step, presence=0.02), FAR_TOOL) for step in range(1, 41)]
    state = run_filter(lift_workcell, [seen, *hidden])
    assert state.centre[0].numpy() == pytest.approx(PART)
    assert state.unseen_seconds.item() == pytest.approx(2.0)


def test_a_weak_frame_counts_only_once_the_part_has_been_found(lift_workcell):
    confident = (estimates(lift_workcell, PART), FAR_TOOL)
    weak = (estimates(lift_workcell, PART + 0.01, presence=0.4), FAR_TOOL)
    assert run_filter(lift_workcell, [weak, confident]).centre[0].numpy() == pytest.approx(PART)
    assert (run_filter(lift_workcell, [confident, weak]).centre[0].numpy() > PART + 0.001).all()


def test_a_repeated_frame_counts_once(lift_workcell):
    first = (estimates(lift_workcell, PART), FAR_TOOL)
    second = (estimates(lift_workcell, np.add(PART, (0.03, 0, 0))), FAR_TOOL)
    state = run_filter(lift_workcell, [first, second, second, second])
    assert state.centre[0, 0].item() == pytest.approx(0.32)  # Weights of a half and one.


def test_only_the_recent_mean_follows_estimates_made_under_the_tool(lift_workcell):
    clear = [(estimates(lift_workcell, PART), tool) for tool in (FAR_TOOL, PART)]
    covered = [(estimates(lift_workcell, np.add(PART, (0.01, 1e-5 * step, 0))), PART) for step in range(10)]
    state = run_filter(lift_workcell, clear + covered)
    assert state.centre[0, 0].item() == pytest.approx(0.31, abs=1e-4)
    assert state.unoccluded_centre[0, 0].item() == pytest.approx(0.30, abs=5e-4)


def test_the_tool_offset_shows_a_calibration_error_and_not_an_error_in_distance(lift_workcell):
    ray = FAR_TOOL - lift_workcell.mount_from_camera[:3, 3]
    shift = 0.004 * np.cross(ray, (0, 0, 1)) / np.linalg.norm(np.cross(ray, (0, 0, 1)))
    seen_tool = FAR_TOOL + shift + 0.2 * (ray + shift)
    state = run_filter(lift_workcell, [(estimates(lift_workcell, PART, seen_tool), FAR_TOOL)])
    assert state.tool_offsets[0].numpy() == pytest.approx(shift, abs=2e-4)


def test_the_arm_holds_still_until_the_part_is_seen(lift_workcell):
    config = make_policy_config({"observation": "pixels", "task": {"name": "lift"}}, "test")
    interface = PixelInterface(lift_workcell, config, feature_dim=0)
    action = torch.full((1, interface.num_joints), -0.5)
    history = torch.zeros(1, interface.history_size)
    targets, history = interface.joint_targets(action, estimates(lift_workcell, PART + 0.1, presence=0.4), history)
    assert targets[0].numpy() == pytest.approx(lift_workcell.home, abs=1e-6)
    targets, _ = interface.joint_targets(action, estimates(lift_workcell, PART), history)
    assert (targets[0].numpy() < lift_workcell.home - 1e-3).all()


def test_the_outline_has_the_widths_that_it_is_made_from():
    rectangle = np.array([[0.02, 0.03], [0.03, 0.01], [-0.02, -0.03], [-0.03, -0.01]])
    widths = np.ptp(rectangle @ DIRECTIONS, axis=0)
    outline = (widths @ outline_matrix()).reshape(-1, 2)
    assert np.ptp(outline @ DIRECTIONS, axis=0) == pytest.approx(widths)


def constant_errors(point_error):
    """One measured episode of one frame."""
    return EncoderErrors(
        situations=np.zeros((1, 1, 4)),
        point_errors=np.broadcast_to(point_error, (1, 1, 1, 2, 3)),
        presence=np.ones((1, 1, 1, 2)),
        features=np.zeros((1, 1, 1, 0)),
        mean_width=np.zeros((1, 1)),
        width_gain=np.ones((1, 1)),
        width_residuals=np.zeros((1, 1, 1, 8)),
        depth_offsets=np.zeros((1, 1, 1)),
    )


@pytest.mark.parametrize("is_on_arm", [False, True])
def test_perfect_estimates_give_the_true_part_in_the_base_frame(is_on_arm, lift_workcell, rng):
    workcell = lift_workcell
    if is_on_arm:
        hand = workcell.arm.model.body(workcell.arm.model.site("tool").bodyid[0]).name
        mount = Mount(link=hand, position=(0.0, 0.0, 0.0), looks_at=(0.0, 0.0, 1.0))
        workcell = replace(workcell, config=replace(workcell.config, mount=mount), mount_from_camera=np.eye(4))
    env_ids = np.arange(6)
    environment = Environment(workcell, Lift(), len(env_ids), rng)
    environment.reset(env_ids, np.array([workcell.place_part(rng) for _ in env_ids]))
    (capture,) = EncoderNoiseModel(constant_errors(0.0), len(env_ids)).capture(environment, env_ids, rng)

    inputs = {name: torch.from_numpy(value)[:, None] for name, value in capture.items()}
    inputs["joints"] = torch.tensor(environment.joints).float()
    part_filter = PartFilter(workcell, control_hz=20, start_presence=0.5)
    state = FilterState.split(torch.zeros(len(env_ids), part_filter.size), len(workcell.home), 1)
    state = part_filter(inputs, torch.tensor(environment.base_from_tool[:, :3, 3]).float(), state)
    assert state.centre.numpy() == pytest.approx(environment.part_centres, abs=1e-5)
    true_widths = np.ptp(environment.part_hull_points[..., :2] @ DIRECTIONS, axis=1)
    # Interpolation rounds off a cube's sharp minima, so single widths can be 3 mm out. They vary by 12 mm.
    assert np.abs(state.widths.numpy() - true_widths).mean() < 0.001


def test_a_replayed_error_lasts_for_an_episode_and_has_either_sign(lift_workcell, rng):
    env_ids = np.arange(16)
    environment = Environment(lift_workcell, Lift(), len(env_ids), rng)
    model = EncoderNoiseModel(constant_errors((0.01, 0, 0)), len(env_ids))
    model.reset(environment, env_ids, rng)
    first, second = (model.capture(environment, env_ids, rng)[0]["points"][:, 0] for _ in range(2))
    errors = (first - environment.part_centres)[:, 0]
    assert np.array_equal(first, second)
    assert errors.min() < -0.005
    assert errors.max() > 0.005
    assert np.abs(errors).max() < 0.015
