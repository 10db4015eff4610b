import pytest

from perception.policy.config import make_policy_config


def test_either_spelling_merges_with_the_defaults_of_a_task():
    """The lift task has its own defaults under `workcell`, and for `ppo.gamma`."""
    lift = {"task": {"name": "lift"}}
    current = make_policy_config(lift | {"workcell": {"imu": True}, "ppo": {"gamma": 0.8}}, "test")
    stored = make_policy_config(lift | {"cell": {"imu": True}, "ppo": {"discount": 0.8}}, "test")
    assert stored == current
    assert stored.workcell.imu
    assert stored.workcell.uses_table
    assert stored.ppo.gamma == 0.8


@pytest.mark.parametrize(("control_hz", "camera_hz"), [(10, 10), (15, 15), (20, 10), (35, 35 / 3)])
def test_a_pixel_policy_gets_at_least_ten_frames_a_second_unless_told_otherwise(control_hz, camera_hz):
    values = {"observation": "pixels", "workcell": {"control_hz": control_hz}}
    task = make_policy_config(values, "test").task
    assert task.control_hz / task.steps_per_frame == pytest.approx(camera_hz)
    assert make_policy_config(values | {"task": {"camera_hz": 5}}, "test").task.camera_hz == 5
