"""The names of the first release keep working."""

import numpy as np
import pytest

from perception import runtime
from perception.geometry.poses import rigid

CAMERA = runtime.Camera.centred(320, 240, 300.0)


def test_the_old_names_are_the_same_objects():
    assert runtime.Locator is runtime.PoseEstimator
    assert runtime.Locator.locate is runtime.PoseEstimator.estimate_pose
    assert runtime.Locator.locate_all is runtime.PoseEstimator.estimate_poses
    assert runtime.load_locator is runtime.load_pose_estimator
    assert runtime.Pilot is runtime.PolicyRunner
    assert runtime.Readings is runtime.JointState


@pytest.mark.parametrize("keyword", ["estimator", "locator"])
def test_a_tracker_takes_its_estimator_under_either_keyword(keyword, oracle_estimator, mesh):
    estimator = oracle_estimator(mesh.part, rigid(translation=np.array([0, 0, 0.6])))
    tracker = runtime.Tracker(**{keyword: estimator}, camera=CAMERA, min_confidence=0.3)
    frame = runtime.CameraFrame(np.zeros((240, 320), np.uint8), "grey")
    assert tracker.update(frame).state == "tracking"


def test_a_tracker_refuses_both_keywords_at_once():
    with pytest.raises(TypeError, match="both estimator and its alias locator"):
        runtime.Tracker(estimator=object(), locator=object(), camera=CAMERA)
