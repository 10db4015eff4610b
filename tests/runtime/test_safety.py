"""The safety filter, on an arm with one hinge and a gripper."""

import numpy as np
import pytest

from perception.errors import UserError
from perception.runtime import JointState, Limits, SafetyStop
from perception.runtime.control.safety import Joints, SafetyFilter

JOINTS = Joints(
    names=["lift", "jaw"],
    ranges=np.array([[-1.0, 1], [0, 1]]),
    units=np.ones(2),
    is_gripper=np.array([False, True]),
)
AT_REST = {"jaw": 0.5, "lift": 0.0}
PERIOD = 0.05  # Seconds.


@pytest.fixture
def safety():
    return SafetyFilter(JOINTS, {}, Limits())


def control_step(safety, now, desired, lift=0.0):
    """Reports the hinge at `lift`, asks for the targets `desired`, and returns those that are allowed."""
    safety.check_state(JointState(AT_REST | {"lift": lift}), now)
    return safety.limit_targets(None if desired is None else np.array(desired), PERIOD)


def test_targets_keep_to_the_speed_limit_and_then_to_the_step_limit():
    safety = SafetyFilter(JOINTS, {}, Limits(speed=2, step=0.25))
    targets = [control_step(safety, step * PERIOD, [1, 0.5])["lift"] for step in range(4)]
    assert targets == pytest.approx([0.1, 0.2, 0.25, 0.25])


def test_targets_keep_to_the_range_in_the_models_radians():
    safety = SafetyFilter(JOINTS, {"lift": 0.1}, Limits(margin=0.05))
    assert control_step(safety, 0, [3, 0.5], lift=0.8)["lift"] == pytest.approx(0.85)


def test_no_random_command_gets_past_the_limits(safety, rng):
    position = 0.0
    for step in range(300):
        desired = rng.choice([-9, -0.1, 0.1, 9, np.inf, np.nan], 2)
        target = control_step(safety, step * PERIOD, desired, position)["lift"]
        assert abs(target) <= 1
        assert abs(target - position) <= safety.limits.step + 1e-9
        position += 0.5 * (target - position)


@pytest.mark.parametrize("desired", [None, [np.nan, 0.5]])
def test_holding_neither_follows_a_sinking_arm_nor_opens_the_gripper(desired, safety):
    control_step(safety, 0, [0.1, 0.4])
    for step, position in enumerate([0.04, 0.03, 0.02, 0.01], 1):
        targets = control_step(safety, step * PERIOD, desired, lift=position)
        assert targets == pytest.approx({"lift": 0.04, "jaw": 0.4})


@pytest.mark.parametrize(
    ("state", "desired_lift", "stop_time", "held_lift", "message"),
    [
        (JointState(AT_REST, temperatures={"jaw": 70}), 0, 0.1, 0, "jaw is at 70 C"),
        (JointState(AT_REST, loads={"lift": -0.95}), 0, 1.1, 0, "lift is over 90% of its torque"),
        (JointState(AT_REST | {"lift": 45}), 0, 0.1, 0, "lift reads 45.00, outside its range"),
        (JointState(AT_REST | {"lift": 0.8}), 0, 0.1, 0, "lift moved at 8.0 rad/s"),
        (JointState(AT_REST | {"lift": np.nan}), 0, 1.1, 0, "reading is not a number"),
        (JointState(AT_REST), np.nan, 1.1, 0, "targets are not numbers"),
    ],
)
def test_each_stop_comes_on_time_and_stays_in_force(state, desired_lift, stop_time, held_lift, message, safety):
    now = 0
    control_step(safety, now, [0, 0.5])
    with pytest.raises(SafetyStop, match=message):
        for now in np.arange(1, 30) / 10:
            safety.check_state(state, now)
            safety.limit_targets(np.array([desired_lift, 0.5]), 0.1)
    assert now == pytest.approx(stop_time)
    assert safety.hold()["lift"] == held_lift
    with pytest.raises(SafetyStop, match=message):
        control_step(safety, 9, [0, 0.5])


@pytest.mark.parametrize(("hot_joint", "jaw_target"), [("lift", 0.4), ("jaw", 0.5)])
def test_only_a_gripper_that_is_itself_hot_stops_squeezing(hot_joint, jaw_target, safety):
    control_step(safety, 0, [0, 0.4])
    with pytest.raises(SafetyStop):
        safety.check_state(JointState(AT_REST, temperatures={hot_joint: 70}), 0.1)
    assert safety.hold()["jaw"] == pytest.approx(jaw_target)


def test_a_stalled_gripper_and_brief_overloads_stop_nothing(safety):
    for step in range(60):
        lift_load = 0 if step % 10 == 0 else 1  # It lets up just before the patience of one second runs out.
        assert safety.check_state(JointState(AT_REST, loads={"jaw": 1, "lift": lift_load}), step / 10) is not None


@pytest.mark.parametrize(
    ("name", "value"), [("speed", 0), ("step", -1), ("load", np.nan), ("speed", "fast"), ("unseen", 9)]
)
def test_an_unusable_limit_is_refused(name, value):
    with pytest.raises(UserError, match=f"limit {name}"):
        Limits(**{name: value})


def test_a_joint_that_does_not_follow_stops_the_run_only_if_its_targets_are_known_to_be_sent(safety):
    for step in range(60):
        control_step(safety, step * PERIOD, [1, 0.5])

    driven = SafetyFilter(JOINTS, {}, Limits())
    driven.targets_are_sent = True
    with pytest.raises(SafetyStop, match="lift does not follow its target"):
        for step in range(60):
            control_step(driven, step * PERIOD, [1, 0.5])


def test_a_reversal_keeps_to_the_speed_limit(safety):
    for step in range(3):
        assert control_step(safety, step * PERIOD, [1, 0.5])["lift"] == pytest.approx([0.15, 0.3, 0.3][step])
    assert control_step(safety, 3 * PERIOD, [-1, 0.5])["lift"] == pytest.approx(0.15)


def test_a_hold_keeps_the_lead_that_bears_a_soft_servos_load(safety):
    for step in range(20):
        control_step(safety, step * PERIOD, [0.05, 0.5])
    assert safety.hold()["lift"] == pytest.approx(0.05)


def test_an_arm_that_was_moved_in_a_pause_is_not_pulled_back(safety):
    control_step(safety, 0, [0, 0.5])
    commands = [control_step(safety, 5 + step * PERIOD, None, lift=0.8) for step in range(5)]
    assert commands[0] == {}
    assert commands[-1]["lift"] == pytest.approx(0.8)
