"""LeRobot's own code, talking to six emulated STS3215 servos on a pseudo-terminal. `make test-lerobot` runs it."""

import json
import os
import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest

from perception.errors import UserError
from perception.runtime.drivers.lerobot import LeRobotDriver

pytest.importorskip("lerobot")

JOINT_NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]  # Servos 1 to 6.

# Instructions of Feetech's protocol.
READ = 2
WRITE = 3
SYNC_READ = 0x82
SYNC_WRITE = 0x83

# Addresses of registers.
MODEL_NUMBER = 3
MIN_POSITION = 9
MAX_POSITION = 11
TORQUE_ENABLE = 40
GOAL_POSITION = 42
PRESENT_POSITION = 56
PRESENT_LOAD = 60
PRESENT_TEMPERATURE = 63

LOAD_SIGN_BIT = 1024


class Write(NamedTuple):
    servo: int
    address: int


class ServoBus:
    """Answers packets in a thread, and records every write to a register."""

    def __init__(self):
        self.memory = np.zeros((7, 256), np.uint8)  # By servo id, from 1, and by address.
        initial_words = {
            MODEL_NUMBER: 777,
            MIN_POSITION: 1000,
            MAX_POSITION: 3000,
            PRESENT_POSITION: 2512,
            PRESENT_LOAD: LOAD_SIGN_BIT + 250,
        }
        for address, value in initial_words.items():
            self.memory[:, address : address + 2] = list(value.to_bytes(2, "little"))
        self.memory[:, PRESENT_TEMPERATURE] = 41
        self.writes = []
        self._servo_end, self.driver_end = os.openpty()
        threading.Thread(target=self._serve, daemon=True).start()

    def word(self, servo, address):
        return int.from_bytes(self.memory[servo, address : address + 2], "little")

    def _serve(self):
        with suppress(OSError, ValueError), os.fdopen(self._servo_end, "rb", closefd=False) as stream:
            while True:
                _, _, servo, length = stream.read(4)
                instruction, *parameters, _checksum = stream.read(length)
                self._execute(servo, instruction, parameters)

    def _execute(self, servo, instruction, parameters):
        if instruction == SYNC_READ:
            address, length, *servos = parameters
            for asked_servo in servos:
                self._reply(asked_servo, address, length)
        elif instruction == SYNC_WRITE:
            address, length, *payload = parameters
            for target_servo, *values in np.reshape(payload, (-1, length + 1)).tolist():
                self._store(target_servo, address, values)
        elif instruction == READ:
            address, length = parameters
            self._reply(servo, address, length)
        elif instruction == WRITE:
            address, *values = parameters
            self._store(servo, address, values)
            self._reply(servo)
        else:  # A ping.
            self._reply(servo)

    def _reply(self, servo, address=0, length=0):
        no_error = 0
        body = [servo, length + 2, no_error, *self.memory[servo, address : address + length].tolist()]
        checksum = ~sum(body) & 255
        os.write(self._servo_end, bytes([255, 255, *body, checksum]))

    def _store(self, servo, address, values):
        self.memory[servo, address : address + len(values)] = values
        self.writes.append(Write(servo, address))


@pytest.fixture
def bus():
    bus = ServoBus()
    yield bus
    os.close(bus.driver_end)


@pytest.fixture
def connect(bus, tmp_path):
    """Connects a driver to the bus. The arm with the id "arm" has a calibration file that matches the servos."""
    calibration = {
        name: {"id": servo, "drive_mode": 0, "homing_offset": 0, "range_min": 1000, "range_max": 3000}
        for servo, name in enumerate(JOINT_NAMES, 1)
    }
    (tmp_path / "arm.json").write_text(json.dumps(calibration))

    def connect(arm_id="arm"):
        return LeRobotDriver(os.ttyname(bus.driver_end), arm_id, str(tmp_path))

    return connect


def test_counts_become_the_models_radians_and_reading_writes_nothing(bus, connect):
    driver = connect()
    state = driver.read()
    driver.close()

    expected = dict.fromkeys(JOINT_NAMES, np.pi / 4)  # 512 counts from the middle of the range.
    expected["gripper"] = np.radians(-10) + 1512 / 4096 * 2 * np.pi  # 1512 counts from closed.
    assert state.positions == pytest.approx(expected)
    assert state.loads["elbow_flex"] == -0.25
    assert state.temperatures["gripper"] == 41
    assert bus.writes == []


def test_the_torque_comes_on_where_the_arm_is_and_stays_on(bus, connect):
    driver = connect()
    driver.write({"elbow_flex": -np.pi / 8, "gripper": np.radians(-10 + 45)})
    driver.read()  # Its reply shows that the bus has handled the write.
    driver.close()
    assert [write.address for write in bus.writes[:6]] == [GOAL_POSITION] * 6
    goals = [bus.word(servo, GOAL_POSITION) for servo in (1, 3, 6)]
    assert goals == pytest.approx([2512, 2000 - 256, 1000 + 512], abs=1)
    assert bus.memory[1:, TORQUE_ENABLE].all()

    bus.writes.clear()
    reconnected = connect()
    reconnected.write({"elbow_flex": 0})
    reconnected.read()
    assert bus.writes == [Write(3, GOAL_POSITION)]


def test_a_missing_or_different_calibration_is_refused(bus, connect):
    with pytest.raises(UserError, match=r"other\.json does not exist.*lerobot-calibrate"):
        connect("other")
    bus.memory[2, MIN_POSITION] += 1
    with pytest.raises(UserError, match="another calibration"):
        connect()
