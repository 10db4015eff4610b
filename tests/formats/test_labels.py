"""Masks and poses, as shards and BOP scenes store them."""

import json

import numpy as np
import pytest
import trimesh

from perception.errors import UserError
from perception.formats.bop import Frame, Instance, info_records, read_targets
from perception.formats.shards import FrameLocation, decode_mask, encode_mask, encode_shard, read_poses
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import rigid
from perception.geometry.raster import draw_depth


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


def test_what_the_image_cuts_off_counts_as_hidden_but_not_as_occluded(tmp_path):
    box = trimesh.creation.box((0.2, 0.2, 0.001))
    plate = Part(np.array(box.vertices), np.array(box.faces), diameter=0.283)
    camera = Camera.centred(40, 40, 100.0)
    pose = rigid(translation=np.array([-0.25, 0, 1.0]))  # Of its 20 x 20 pixels, five columns are in the image.
    depth = draw_depth(plate, pose, camera)
    frame = Frame(np.zeros((40, 40, 3), np.uint8), depth, camera, [Instance(1, pose, depth > 0, depth > 0)])

    (info,) = info_records(frame, [plate])

    assert info == {
        "bbox_obj": [-15, 10, 20, 20],
        "bbox_visib": [0, 10, 5, 20],
        "px_count_all": 400,
        "px_count_valid": 100,
        "px_count_visib": 100,
        "visib_fract": 0.25,
    }
    shard = tmp_path / "shard.tar"
    shard.write_bytes(encode_shard(0, [frame], [plate], depth_step=0.001))
    (target,) = read_poses(FrameLocation(shard, 0, shard.stat().st_size))
    assert target.visible_fraction == 1
