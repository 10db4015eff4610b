"""A damaged ONNX file, or another file in its place, ends in one message."""

import numpy as np
import onnx
import pytest

from perception.errors import UserError
from perception.evaluate.stored_policy import StoredPolicy
from perception.formats.models import open_model, serialize_model
from perception.runtime import load_pose_estimator


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


def test_any_flipped_bit_is_noticed(run, tmp_path):
    metadata = open_model(run / "policy.onnx").metadata
    content = serialize_model(onnx.load(run / "policy.onnx"), metadata)
    path = tmp_path / "policy.onnx"
    path.write_bytes(content)
    assert open_model(path).metadata == metadata
    for position in [*np.random.default_rng(0).integers(len(content) - 100, size=30), len(content) - 5]:
        path.write_bytes(flipped(content, position))
        with pytest.raises(UserError, match="changed since it was exported"):
            open_model(path)


@pytest.mark.parametrize(("name", "load"), [("encoder.onnx", load_pose_estimator), ("policy.onnx", StoredPolicy)])
def test_a_released_file_with_a_damaged_mesh_is_named(name, load, run, tmp_path):
    content = (run / name).read_bytes()
    middle = content.index(open_model(run / name).metadata["mesh"].encode()) + 1000
    (tmp_path / name).write_bytes(content[:middle] + b"AAAAAAAA" + content[middle + 8 :])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        load(tmp_path / name)


def test_a_checkpoint_and_an_onnx_file_are_told_apart(run, mistake):
    assert "is a checkpoint" in mistake("predict", run / "encoder/best.ckpt", run / "stand_in/unlabelled")
    assert "is an ONNX file" in mistake(
        "translate", run / "policy.onnx", run / "stand_in/unlabelled", run.parent / "out"
    )
