"""One pose from several cameras."""

import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.poses import invert, orbit, random_rotation, rigid, transform
from perception.geometry.symmetry import nearest_symmetric_pose
from perception.runtime import Camera, CameraView, PoseEstimator, estimate_joint_pose
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(480, 360, 450.0, 450.0, 245.0, 175.0)
WORLD_FROM_CAMERAS = [orbit(np.zeros(3), 0.7, azimuth, 0.6) for azimuth in (0.0, 1.4, 2.9)]
OUT_OF_VIEW = rigid(translation=np.array([0, 0, 50.0]))

# Each frame is blank but for the camera's index, by which the network knows what that camera sees.
VIEWS = [
    CameraView(np.full((360, 480, 3), index, np.uint8), CAMERA, world_from_camera)
    for index, world_from_camera in enumerate(WORLD_FROM_CAMERAS)
]


@pytest.fixture
def make_estimator(oracle_network, input_spec):
    def make(part, seen_world_poses):
        """Alone, each camera puts the part 5% too near."""
        oracles = [
            oracle_network([(part, invert(world_from_camera) @ pose)], surface_scale=0.95)
            for world_from_camera, pose in zip(WORLD_FROM_CAMERAS, seen_world_poses, strict=True)
        ]
        return PoseEstimator(lambda inputs: oracles[inputs["frame"][0, 0, 0]](inputs), part, input_spec)

    return make


def centre_error(part, estimate, truth):
    truth = nearest_symmetric_pose(part, truth, estimate[:3, :3])
    return np.linalg.norm(transform(estimate, part.centre) - transform(truth, part.centre))


@pytest.mark.parametrize("symmetry", ["none", "z:4,x:2", "z:round"])
def test_the_baseline_removes_each_cameras_error_in_distance(symmetry, make_estimator, mesh, rng):
    part = declare_symmetries(mesh.part, symmetry) if symmetry != "none" else mesh.part
    truth = rigid(random_rotation(rng), np.array([0.03, -0.02, 0.01]))
    estimator = make_estimator(part, [truth @ rng.choice(part.symmetries) for _ in VIEWS])

    alone = estimate_joint_pose(estimator, VIEWS[:1])
    joint = estimate_joint_pose(estimator, VIEWS)

    assert centre_error(part, alone.world_from_part, truth) > 0.025
    assert np.abs(truth @ part.symmetries - joint.world_from_part)[:, :3, :3].max(axis=(1, 2)).min() < 0.05
    assert centre_error(part, joint.world_from_part, truth) < 0.003
    for view, estimate in zip(VIEWS, joint.estimates, strict=True):
        assert view.world_from_camera @ estimate.camera_from_part == pytest.approx(joint.world_from_part)


@pytest.mark.parametrize("mistake", [OUT_OF_VIEW, rigid(translation=np.array([0, 0.15, 0])), np.diag([-1, -1, 1, 1.0])])
def test_a_camera_that_sees_nothing_or_something_else_is_left_out(mistake, make_estimator, mesh):
    truth = np.eye(4)
    joint = estimate_joint_pose(make_estimator(mesh.part, [mistake, truth, truth]), VIEWS)
    assert [estimate is not None for estimate in joint.estimates] == [False, True, True]
    assert centre_error(mesh.part, joint.world_from_part, truth) < 0.003


def test_there_is_no_pose_if_no_camera_sees_the_part(make_estimator, mesh):
    assert estimate_joint_pose(make_estimator(mesh.part, [OUT_OF_VIEW] * 3), VIEWS) is None


def test_a_matrix_that_is_no_pose_is_refused(make_estimator, mesh):
    transposed = CameraView(VIEWS[0].frame, CAMERA, WORLD_FROM_CAMERAS[0].T)
    with pytest.raises(UserError, match="view 1 is not a pose"):
        estimate_joint_pose(make_estimator(mesh.part, [np.eye(4)] * 3), [VIEWS[0], transposed])
