import json

import pytest
from pydantic import TypeAdapter

from perception.errors import UserError
from perception.formats.configs import merged
from perception.formats.files import read_json, write_json
from perception.report.schema import RunMetrics, read_metrics


@pytest.fixture
def stored(released):
    return read_json(released / "run/metrics.json")


@pytest.fixture
def write_and_read(tmp_path):
    def call(content):
        write_json(tmp_path / "metrics.json", content)
        return read_metrics(tmp_path / "metrics.json")

    return call


def test_the_schema_has_every_key_that_the_release_stored(stored):
    # Validation drops the keys that the schema lacks.
    assert TypeAdapter(RunMetrics).validate_python(stored) == stored


def test_reading_keeps_unknown_keys_and_the_order(stored, write_and_read):
    content = merged(stored, {"note": "mine", "photos": {"reviewed": True}})
    assert json.dumps(write_and_read(content)) == json.dumps(content)


def test_a_run_that_has_only_begun_is_read(write_and_read):
    content = {"format_version": 1, "seconds": {"preparation": 2.5}}
    assert write_and_read(content) == content


def test_a_first_release_file_is_upgraded(stored, write_and_read):
    del stored["policy"]["aim"]
    del stored["policy"]["randomized"]
    del stored["policy_training"]["earlier_success"]
    del stored["photos"]["poses"]
    del stored["photos"]["gap"]["encoder.onnx"]["reality_gap_index"]
    del stored["stand_in_scene"]["lies_on_object"]

    metrics = write_and_read(stored)

    assert metrics["policy"]["aim"] == "ends within 3 cm"
    assert metrics["policy"]["randomized"] is False
    assert metrics["policy_training"]["earlier_success"] == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "has a wrong value"),
        ({"seconds": {}}, "format_version is None"),
        ({"format_version": 2, "seconds": {}}, "has format version 2"),
        ({"format_version": 1}, "lacks the key 'seconds'"),
        ({"format_version": 1, "seconds": {}, "training": {}}, "lacks the key 'training.frames'"),
        ({"format_version": 1, "seconds": {"render": "5"}}, "has a wrong value for seconds.render"),
        ({"format_version": 1, "seconds": {}, "policy": "done"}, "has a wrong value"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(content, message, write_and_read):
    with pytest.raises(UserError, match=rf"metrics\.json.*{message}"):
        write_and_read(content)
