"""Starts `sim2real ARGUMENTS`, shows it each frame of frames.npz until it answers, and writes answers.json."""

import json
import signal
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from loopback import image_message, start_node, start_sim2real

node = start_node("camera")

import rclpy  # noqa: E402
from geometry_msgs.msg import PoseArray, PoseStamped, TransformStamped  # noqa: E402
from rclpy.qos import qos_profile_sensor_data  # noqa: E402
from sensor_msgs.msg import CameraInfo, CompressedImage, Image  # noqa: E402


def numbers(position, rotation):
    return [position.x, position.y, position.z, rotation.x, rotation.y, rotation.z, rotation.w]


def store(topic, message, value):
    answer = answers.setdefault(message.header.stamp.sec, {})
    answer[topic] = value
    answer["header"] = [message.header.stamp.nanosec, message.header.frame_id]


def store_transform(message):
    store(message.child_frame_id, message, numbers(message.transform.translation, message.transform.rotation))


def store_pose(message):
    store("pose", message, numbers(message.pose.position, message.pose.orientation))


def is_complete(answer):
    return answer.get("count") == 0 or {"count", "pose", "part"} <= answer.keys()


answers = {}
node.create_subscription(PoseArray, "/sim2real/poses", lambda message: store("count", message, len(message.poses)), 10)
node.create_subscription(PoseStamped, "/sim2real/pose", store_pose, 10)
node.create_subscription(TransformStamped, "/sim2real/transforms", store_transform, 10)
raw = node.create_publisher(Image, "/camera/color/image_raw", 1)
compressed = node.create_publisher(CompressedImage, "/camera/color/image_raw/compressed", 1)
depth = node.create_publisher(Image, "/camera/depth", 1)
info = node.create_publisher(CameraInfo, "/camera/color/camera_info", qos_profile_sensor_data)

frames = np.load("frames.npz")
process = start_sim2real(sys.argv[1:])
for index, bgr in enumerate(frames["bgr"]):
    height, width, _ = bgr.shape
    messages = {
        info: CameraInfo(width=width, height=height, k=frames["matrix"].ravel(), distortion_model="plumb_bob"),
        raw: image_message(bgr, "bgr8"),
        compressed: CompressedImage(format="bgr8; png compressed bgr8", data=cv2.imencode(".png", bgr)[1].tobytes()),
        depth: image_message(np.zeros((height // 2, width // 2), np.uint16), "16UC1"),
    }
    while process.poll() is None and not is_complete(answers.get(index, {})):
        for publisher, message in messages.items():
            message.header.stamp.sec = index
            message.header.stamp.nanosec = 123456789
            message.header.frame_id = "camera_optical"
            publisher.publish(message)
        next_time = time.monotonic() + 1
        while time.monotonic() < next_time and not is_complete(answers.get(index, {})):
            rclpy.spin_once(node, timeout_sec=0.05)

process.send_signal(signal.SIGINT)
Path("answers.json").write_text(json.dumps({"status": process.wait(), "frames": list(answers.values())}))
