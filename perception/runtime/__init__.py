"""What runs on the robot. It needs only numpy, OpenCV and onnxruntime."""

from perception.formats.cameras import read_camera
from perception.geometry.camera import Camera
from perception.runtime.control.controller import Controller
from perception.runtime.control.policy_runner import PolicyRunner
from perception.runtime.control.safety import Limits, SafetyStop
from perception.runtime.drivers.base import Driver, JointState
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.runtime.pose.tracker import Track, Tracker

# The names that these were first released under.
Locator = PoseEstimator
Pilot = PolicyRunner
Readings = JointState
load_locator = load_pose_estimator

__all__ = [
    "Camera",
    "CameraFrame",
    "Controller",
    "Driver",
    "Estimate",
    "JointState",
    "Limits",
    "Locator",
    "Pilot",
    "PolicyRunner",
    "PoseEstimator",
    "Readings",
    "SafetyStop",
    "Track",
    "Tracker",
    "load_locator",
    "load_pose_estimator",
    "read_camera",
]
