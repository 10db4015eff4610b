"""The public API of what runs on the robot. It needs only numpy, OpenCV and onnxruntime.

- pose/ detects the part, and estimates, refines and tracks its pose.
- control/ turns poses or frames, and joint states, into joint targets, and keeps those within safe limits.
- visuomotor.py runs a visuomotor encoder by itself.
- drivers/ connects to arms and cameras.
"""

from perception.formats.cameras import read_camera
from perception.geometry.camera import Camera
from perception.runtime.control.controller import Controller
from perception.runtime.control.limits import Limits, SafetyStop
from perception.runtime.control.pixel_controller import PixelController
from perception.runtime.control.pixel_runner import PixelPolicyRunner
from perception.runtime.control.policy_runner import PolicyRunner
from perception.runtime.drivers.base import Driver, JointState
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.multiview import CameraView, JointEstimate, estimate_joint_pose
from perception.runtime.pose.onnx_encoder import load_pose_estimator
from perception.runtime.pose.tracker import Track, Tracker
from perception.runtime.visuomotor import OnnxVisuomotorEncoder

# Aliases: the names of the first release, which keep working. Three more belong to their classes: the methods
# `PoseEstimator.locate` and `locate_all`, and the argument `Tracker(locator=...)`.
Locator = PoseEstimator
Pilot = PolicyRunner
Readings = JointState
load_locator = load_pose_estimator

__all__ = [
    "Camera",
    "CameraFrame",
    "CameraView",
    "Controller",
    "Driver",
    "Estimate",
    "JointEstimate",
    "JointState",
    "Limits",
    "Locator",
    "OnnxVisuomotorEncoder",
    "Pilot",
    "PixelController",
    "PixelPolicyRunner",
    "PolicyRunner",
    "PoseEstimator",
    "Readings",
    "SafetyStop",
    "Track",
    "Tracker",
    "estimate_joint_pose",
    "load_locator",
    "load_pose_estimator",
    "read_camera",
]
