"""Every instance, from a network that answers from the true poses."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from perception.errors import UserError
from perception.evaluate.predict import predict
from perception.formats.bop import write_depth
from perception.formats.cameras import write_camera
from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.poses import invert, random_rotation, rigid, transform
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou, pair_up
from perception.runtime import PoseEstimator
from perception.runtime.pose.estimate import instance_map
from perception.runtime.pose.maps import InputSpec

CAMERA = Camera(480, 360, 450.0, 450.0, 245.0, 175.0)


def front_most(parts, poses, camera):
    """The depth, and which pose shows, or -1."""
    depths = np.array([draw_depth(parts[kind], pose, camera) for kind, pose in poses])
    owner = np.where(depths > 0, depths, np.inf).argmin(axis=0)
    return np.take_along_axis(depths, owner[None], 0)[0], np.where(depths.any(axis=0), owner, -1)


def perfect_network(parts, poses, shrink=1.0):
    def one(ray_from_pixel, shape):
        in_cells = [(kind, rigid(np.linalg.inv(ray_from_pixel)) @ pose) for kind, pose in poses]
        depth, owner = front_most(parts, in_cells, Camera(shape[1], shape[0], 0.25, 0.25, -0.375, -0.375))
        points = np.dstack([pixel_centres(shape, 4), np.ones(shape)]) @ ray_from_pixel.T * depth[..., None]
        centres = np.array([transform(pose, parts[kind].centre) for kind, pose in in_cells])[owner]
        kinds = np.array([kind for kind, _ in poses])[owner]
        sizes = np.array([part.diameter for part in parts])[kinds] / np.linalg.norm(ray_from_pixel[:, 0])
        surface = np.zeros_like(points)
        for at, (kind, pose) in enumerate(poses):
            middle = parts[kind].centre
            surface[owner == at] = middle + shrink * (transform(invert(pose), points[owner == at]) - middle)
        votes = centres[..., :2] / centres[..., 2:], sizes / centres[..., 2]
        return (owner >= 0) * 1.0, *votes, surface, np.ones(shape), np.zeros(4), kinds

    def network(inputs):
        shape = len(inputs["rows"]) // 4, len(inputs["columns"]) // 4
        return list(map(np.array, zip(*(one(view.astype(float), shape) for view in inputs["views"]), strict=True)))

    return network


def test_overlapping_copies_and_other_parts_are_each_found_once(mesh, rng, tmp_path):
    small = replace(mesh.part, vertices=mesh.part.vertices * 0.7, diameter=mesh.part.diameter * 0.7, object_id=5)
    parts, places = (
        [mesh.part, small],
        [(0, 0, 0.7), (0.06, 0.01, 0.78), (-0.05, 0.04, 0.8), (0, -0.06, 0.65), (0.2, 0.1, 0.7)],
    )
    kinds = [0, 0, 0, 1, 1]
    poses = [
        (kind, rigid(random_rotation(rng), np.array(place)) @ rigid(translation=-parts[kind].centre))
        for kind, place in zip(kinds, places, strict=True)
    ]
    depth, owner = front_most(parts, poses, CAMERA)
    estimator = PoseEstimator(perfect_network(parts, poses), mesh.part, InputSpec(96, 0.9, 17, "depth", True), parts)
    found = estimator.estimate_poses(None, CAMERA, depth=depth)
    order = pair_up([it.camera_from_part for it in found], [pose for _, pose in poses], mesh.part)
    assert sorted(order) == list(range(len(found)))
    segments = instance_map(found, CAMERA)
    for at, (index, (kind, pose)) in enumerate(zip(order, poses, strict=True)):
        assert found[index].object_id == parts[kind].object_id
        assert found[index].camera_from_part == pytest.approx(pose, abs=0.01)
        assert iou(segments == index + 1, owner == at) > 0.85
    assert iou(estimator.segment(None, CAMERA, depth), owner >= 0) > 0.8
    write_depth(tmp_path / "in/7.png", depth)
    write_camera(tmp_path / "in/camera.json", CAMERA)
    list(predict(estimator, tmp_path / "in", None, tmp_path / "poses.csv", None, 0.2, masks=tmp_path / "masks"))
    rows = [line.split(",")[1:3] for line in (tmp_path / "poses.csv").read_text().splitlines()[1:]]
    assert sorted(rows) == [["7", "1"]] * 3 + [["7", "5"]] * 2
    assert set(np.unique(Image.open(tmp_path / "masks/7.png"))) - {65535} == set(range(6))
    assert estimator.estimate_pose(None, CAMERA, depth=depth).object_id == 1
    with pytest.raises(UserError, match="no depth image"):
        estimator.estimate_poses(None, CAMERA)
    with pytest.raises(UserError, match="floats, in metres"):
        estimator.estimate_poses(None, CAMERA, depth=depth.astype(np.uint16))


def test_depth_corrects_the_distance_despite_holes_and_wild_readings(mesh, rng):
    truth = rigid(random_rotation(rng), np.array([0.1, 0, 0.8]))
    estimator = PoseEstimator(
        perfect_network([mesh.part], [(0, truth)], shrink=0.95), mesh.part, InputSpec(96, 0.9, 17)
    )
    depth = draw_depth(mesh.part, truth, CAMERA) * rng.choice([1, np.nan, 0, 2], (360, 480), p=[0.7, 0.1, 0.1, 0.1])
    frame = np.zeros((360, 480, 3), np.uint8)
    alone, helped = (
        estimator.estimate_pose(frame, CAMERA, depth=given).camera_from_part[2, 3] for given in (None, depth)
    )
    assert abs(alone - 0.8) > 0.02
    assert helped == pytest.approx(0.8, abs=0.003)
