"""Masks and poses, as shards and BOP scenes store them."""

import json

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.bop import read_targets
from perception.formats.shards import decode_mask, encode_mask


def test_a_mask_is_encoded_column_by_column_as_in_coco():
    mask = np.array([[1, 0, 1], [1, 0, 0]], bool)
    assert encode_mask(mask) == {"counts": [0, 2, 2, 1, 1], "size": [2, 3]}


@pytest.mark.parametrize("filled_fraction", [0, 0.1, 0.5, 1])
def test_a_mask_round_trips(filled_fraction, rng):
    mask = rng.random((7, 5)) < filled_fraction
    assert np.array_equal(decode_mask(encode_mask(mask)), mask)


@pytest.mark.parametrize("value", [None, float("nan"), float("inf")])
@pytest.mark.parametrize("key", ["cam_R_m2c", "cam_t_m2c"])
def test_a_pose_that_is_not_finite_is_refused(key, value, tmp_path):
    record = {"obj_id": 1, "cam_R_m2c": np.eye(3).ravel().tolist(), "cam_t_m2c": [0, 0, 500]}
    record[key][0] = value
    (tmp_path / "scene_gt.json").write_text(json.dumps({"0": [record]}))

    with pytest.raises(UserError, match=r"scene_gt\.json has a wrong value.*not finite"):
        read_targets(tmp_path)
