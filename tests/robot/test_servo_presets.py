"""Measured servos in place of a robot file's, and the warning about implausible gains."""

import mujoco
import numpy as np
import pytest

from perception.robot.config import WorkcellConfig
from perception.robot.model.servo_presets import choose_servos
from perception.robot.sim.dynamics import RandomizationConfig, Ranges

JOINTS = ["shoulder", "elbow"]


def servos_of(gains, mesh="motor", **config):
    """The settings that are chosen for an arm of two hinges, whose file has these gains and a mesh of this name."""
    actuators = "".join(
        f'<position joint="{joint}" kp="{gain}" kv="2.7" forcerange="-3 3"/>'
        for joint, gain in zip(JOINTS, gains, strict=False)
    )
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <asset><mesh name="{mesh}" vertex="0 0 0  .1 0 0  0 .1 0  0 0 .1"/></asset>
          <worldbody>
            <body><joint name="shoulder"/><geom type="mesh" mesh="{mesh}"/>
              <body pos="0.1 0 0"><joint name="elbow"/><geom size="0.02"/></body>
            </body>
          </worldbody>
          <actuator>{actuators}</actuator>
        </mujoco>""")
    return choose_servos(model, JOINTS, WorkcellConfig(**config), "arm.xml")


@pytest.mark.parametrize("gains", [(998, 998), ()])
def test_an_arm_of_sts3215s_gets_measured_servos_unless_its_file_has_real_gains(gains, capsys):
    servos = servos_of(gains, mesh="STS3215_03a")
    assert servos["kp"].tolist() == [8.9, 8.9]
    assert servos["kd"].tolist() == [0, 0]
    assert "sts3215_12v" in "".join(capsys.readouterr())


def test_identified_gains_are_kept_joint_by_joint():
    assert servos_of((14, 998), mesh="sts3215")["kp"].tolist() == [14, 8.9]


def test_a_named_servo_replaces_any_file_and_the_users_own_keys_replace_it():
    servos = servos_of((14, 14), servo="sts3215_12v", actuators={"all": {"damping": 1.0}, "elbow": {"kp": 30}})
    assert servos["kp"].tolist() == [18.2, 30]
    assert servos["damping"].tolist() == [1, 1]
    assert servos["torque_limit"].tolist() == [6.4, 6.4]


@pytest.mark.parametrize(("gain", "is_plausible"), [(998, False), (0.5, False), (18, True), (300, True)])
@pytest.mark.parametrize("arm", [{"mesh": "motor"}, {"mesh": "sts3215", "servo": "file"}])
def test_gains_that_stay_are_warned_of_if_they_are_implausible(gain, is_plausible, arm, capsys):
    assert servos_of((gain, gain), **arm)["kp"].tolist() == [gain, gain]
    assert ("implausible" not in "".join(capsys.readouterr())) == is_plausible


@pytest.mark.parametrize(
    ("servo_delay", "given", "expected"),
    [
        (0.0, Ranges().action_delay, (0.015, 0.14)),
        (0.08, Ranges().action_delay, (-0.0625, 0.0625)),
        (0.02, Ranges().action_delay, (-0.02, 0.0625)),
        (0.08, (0.0, 0.01), (0.0, 0.01)),
    ],
)
def test_the_default_delay_is_centred_on_an_identified_one(servo_delay, given, expected):
    config = RandomizationConfig("fixed", Ranges(action_delay=given))
    assert config.centred_on(np.full(6, servo_delay)).ranges.action_delay == expected
