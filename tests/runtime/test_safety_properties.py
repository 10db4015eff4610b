"""What the safety filter guarantees for any sequence of readings and requests, stops and holds included."""

from collections import Counter

import numpy as np

from perception.runtime import JointState, Limits, SafetyStop
from perception.runtime.control.limits import Joints
from perception.runtime.control.safety import SafetyFilter

JOINTS = Joints(
    names=["hinge", "slide", "jaw"],
    ranges=np.array([[-3.0, 3.0], [-0.15, 0.15], [-1.0, 2.0]]),
    units=np.array([1, 0.05, 1]),
    is_gripper=np.array([False, False, True]),
)
OFFSETS = np.array([0.05, -0.002, 0])
PERIOD = 0.05  # Seconds.
ROUNDING = 1e-9


def by_name(values):
    return dict(zip(JOINTS.names, values, strict=True))


def random_reading(true_positions, fault_prob, rng):
    """Returns the driver's JointState, and the positions in it."""
    positions = true_positions + rng.normal(0, 0.002, 3) * JOINTS.units
    loads = rng.uniform(-0.5, 0.5, 3)
    temperatures = np.full(3, 40.0)
    if rng.random() < fault_prob:
        faulty = [positions, positions, loads, temperatures][rng.integers(4)]
        joint = rng.integers(3)
        error = rng.choice([np.nan, np.inf, 50, -1.5, 0.45, -0.35, 0.2])
        faulty[joint] += error * JOINTS.units[joint]
    return JointState(by_name(positions - OFFSETS), by_name(loads), by_name(temperatures)), positions


def random_request(last_request, rng):
    """Mostly the same again, so that the arm gets up to speed before it is reversed or held."""
    if rng.random() < 0.8:
        return last_request
    return [None, np.full(3, np.nan), rng.uniform(-9, 9, 3), rng.uniform(-9, 9, 3), np.zeros(3)][rng.integers(5)]


def run_sequence(seed):
    """Checks every command of one random run, and returns what happened in it."""
    rng = np.random.default_rng(seed)
    limits = Limits(speed=rng.choice([0.5, 3.0]), step=rng.choice([0.1, 0.3]))
    safety = SafetyFilter(JOINTS, by_name(OFFSETS), limits)
    fault_prob = rng.choice([0, 0.03, 0.5])
    following = rng.choice([0, 0.2, 0.9], p=[0.1, 0.45, 0.45])
    true_positions = rng.uniform(-0.9, 0.9, 3) * JOINTS.units
    low, high = JOINTS.ranges.T
    events = Counter()
    request = trusted = last_targets = None

    for step in range(80):
        state, positions = random_reading(true_positions, fault_prob, rng)
        request = random_request(request, rng)
        try:
            is_trusted = safety.check_state(state, step * PERIOD) is not None
            if is_trusted:
                assert not events["stopped"]
                assert np.isfinite([*positions, *state.temperatures.values()]).all()
                if last_targets is not None:
                    assert (
                        JOINTS.distances(positions, last_targets).max()
                        <= limits.step + limits.speed * PERIOD + ROUNDING
                    )
                trusted = positions
            events["untrusted"] += not is_trusted
            command = safety.hold() if rng.random() < 0.05 else safety.limit_targets(request, PERIOD)
        except SafetyStop:
            events["stopped"] += 1
            command = safety.hold()
        if not command:
            assert last_targets is None
            continue

        targets = np.array(list(command.values())) + OFFSETS
        previous = trusted if last_targets is None else last_targets
        assert JOINTS.distances(targets, trusted).max() <= limits.step + ROUNDING
        assert JOINTS.distances(targets, previous).max() <= limits.speed * PERIOD + ROUNDING
        assert (targets >= np.minimum(low, trusted) - ROUNDING).all()
        assert (targets <= np.maximum(high, trusted) + ROUNDING).all()
        events["at full speed"] += JOINTS.distances(targets, previous).max() > 0.99 * limits.speed * PERIOD
        last_targets = targets
        true_positions += following * (targets - true_positions)
    return events


def test_no_command_breaks_the_step_or_the_speed_limit_or_follows_an_untrusted_reading():
    runs = [run_sequence(seed) for seed in range(200)]
    for event in ("untrusted", "stopped", "at full speed"):
        assert sum(events[event] > 0 for events in runs) > 30, event
    assert sum(not events["stopped"] for events in runs) > 30
