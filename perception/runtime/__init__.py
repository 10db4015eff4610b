"""What runs on the robot. It needs only numpy, OpenCV and onnxruntime."""

from perception.formats.cameras import read_camera
from perception.geometry.camera import Camera
from perception.runtime.controller import Controller
from perception.runtime.driver import Driver, Readings
from perception.runtime.estimate import Estimate
from perception.runtime.frames import CameraFrame
from perception.runtime.locator import Locator
from perception.runtime.onnx_encoder import load_locator
from perception.runtime.pilot import Pilot
from perception.runtime.safety import Limits, SafetyStop
from perception.runtime.tracker import Track, Tracker

__all__ = [
    "Camera",
    "CameraFrame",
    "Controller",
    "Driver",
    "Estimate",
    "Limits",
    "Locator",
    "Pilot",
    "Readings",
    "SafetyStop",
    "Track",
    "Tracker",
    "load_locator",
    "read_camera",
]
