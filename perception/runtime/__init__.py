"""What runs on the robot. It needs only numpy, OpenCV and onnxruntime."""

from perception.formats.cameras import read_camera
from perception.geometry.camera import Camera
from perception.runtime.controller import Controller
from perception.runtime.estimate import Estimate
from perception.runtime.locator import Locator
from perception.runtime.onnx_encoder import load_locator

__all__ = ["Camera", "Controller", "Estimate", "Locator", "load_locator", "read_camera"]
