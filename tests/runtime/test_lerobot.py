"""LeRobot's own code, talking to six emulated STS3215 servos on a pseudo-terminal. It skips without the extra."""

import json
import os
import threading
from contextlib import suppress

import numpy as np
import pytest

from perception.errors import UserError
from perception.runtime.drivers.lerobot import LeRobotDriver

pytest.importorskip("lerobot")
NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
READ, WRITE, SYNC_READ, SYNC_WRITE = 2, 3, 0x82, 0x83
MODEL, LOW, HIGH, TORQUE, GOAL, POSITION, LOAD, TEMPERATURE = 3, 9, 11, 40, 42, 56, 60, 63


class Servos:
    def __init__(self):
        self.memory, self.writes = np.zeros((7, 256), np.uint8), []
        for address, value in {MODEL: 777, LOW: 1000, HIGH: 3000, POSITION: 2512, LOAD: 1024 + 250}.items():
            self.memory[:, address : address + 2] = value % 256, value // 256
        self.memory[:, TEMPERATURE] = 41
        self.line, self.other_end = os.openpty()
        threading.Thread(target=self.serve, daemon=True).start()

    def word(self, servo, address):
        return int.from_bytes(self.memory[servo, address : address + 2], "little")

    def answer(self, servo, address=0, length=0):
        body = [servo, length + 2, 0, *self.memory[servo, address : address + length].tolist()]
        os.write(self.line, bytes([255, 255, *body, ~sum(body) & 255]))

    def store(self, servo, address, values):
        self.memory[servo, address : address + len(values)] = values
        self.writes.append((servo, address, values))

    def serve(self):
        with suppress(OSError, ValueError), os.fdopen(self.line, "rb", closefd=False) as stream:
            while True:
                _, _, servo, length = stream.read(4)
                order, *values, _ = stream.read(length)
                if order == SYNC_READ:
                    for each in values[2:]:
                        self.answer(each, *values[:2])
                elif order == SYNC_WRITE:
                    for each, *given in np.reshape(values[2:], (-1, values[1] + 1)).tolist():
                        self.store(each, values[0], given)
                else:
                    if order == WRITE:
                        self.store(servo, values[0], values[1:])
                    self.answer(servo, *values * (order == READ))


@pytest.fixture
def connect(tmp_path):
    servos, ranges = Servos(), {"drive_mode": 0, "homing_offset": 0, "range_min": 1000, "range_max": 3000}
    (tmp_path / "arm.json").write_text(json.dumps({name: {"id": at} | ranges for at, name in enumerate(NAMES, 1)}))
    yield servos, lambda name="arm": LeRobotDriver(os.ttyname(servos.other_end), name, str(tmp_path))
    os.close(servos.other_end)


def test_counts_become_the_models_radians_and_reading_writes_nothing(connect):
    servos, driver = connect[0], connect[1]()
    readings = driver.read()
    driver.close()
    jaw = np.radians(-10) + 1512 / 4096 * 2 * np.pi
    assert readings.positions == pytest.approx(dict.fromkeys(NAMES, np.pi / 4) | {"gripper": jaw})
    assert (readings.loads["elbow_flex"], readings.temperatures["gripper"]) == (-0.25, 41)
    assert servos.writes == []


def test_the_torque_comes_on_where_the_arm_is_and_stays_on(connect):
    servos, driver = connect[0], connect[1]()
    driver.write({"elbow_flex": -np.pi / 8, "gripper": np.radians(-10 + 45)})
    driver.read()
    driver.close()
    assert [it[1] for it in servos.writes[:6]] == [GOAL] * 6
    assert [servos.word(it, GOAL) for it in (1, 3, 6)] == pytest.approx([2512, 2000 - 256, 1000 + 512], abs=1)
    assert servos.memory[1:, TORQUE].all()
    servos.writes.clear()
    (again := connect[1]()).write({"elbow_flex": 0})
    again.read()
    assert [it[:2] for it in servos.writes] == [(3, GOAL)]


def test_a_missing_or_other_calibration_is_refused(connect):
    with pytest.raises(UserError, match=r"other\.json does not exist.*lerobot-calibrate"):
        connect[1]("other")
    connect[0].memory[2, LOW] += 1
    with pytest.raises(UserError, match="another calibration"):
        connect[1]()
