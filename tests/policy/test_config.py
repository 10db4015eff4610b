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
