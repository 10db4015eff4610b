import numpy as np

from perception.formats.files import read_json, write_json
from perception.formats.outcomes import AttemptRecord, DeploymentRecord, read_outcomes


def test_the_schema_has_the_keys_of_a_released_file(released):
    record = read_json(released / "deploy/outcomes.json")
    assert record.keys() == DeploymentRecord.__annotations__.keys() - {"warnings"}  # Added since.
    assert record["attempts"][0].keys() == AttemptRecord.__annotations__.keys() - {"first_part_centre"}  # Added since.


def test_without_a_first_pose_the_last_is_used_unless_the_task_moves_the_part(released, tmp_path):
    record = read_json(released / "deploy/outcomes.json")
    attempt = record["attempts"][0]
    del attempt["first_base_from_part"]
    del record["policy_sha256"]
    path = tmp_path / "outcomes.json"
    write_json(path, record)

    reach = read_outcomes(path, grasps=False)
    lift = read_outcomes(path, grasps=True)

    assert reach.policy_sha256 is None
    assert np.array_equal(reach.attempts[0].base_from_part, attempt["base_from_part"])
    assert lift.attempts[0].base_from_part is None
