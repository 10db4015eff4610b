"""`sim2real ros`: estimates poses in a camera's images, and publishes them with each image's own header."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import camera_from_values
from perception.formats.ros_messages import camera_info, camera_namespace, is_rectified
from perception.geometry.camera import Camera
from perception.geometry.poses import quaternion_xyzw
from perception.runtime.frames import CameraFrame
from perception.runtime.pose.estimate import Estimate
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.tracker import Tracker
from perception.runtime.ros.camera import RosCamera
from perception.runtime.ros.node import RosNode, message_class

_POLLING_PERIOD = 0.002  # Seconds.
_STATUS_PERIOD = 10.0  # Seconds.
_QUEUE_LENGTH = 10


@dataclass(frozen=True)
class PoseTopics:
    image: str
    camera_info: str | None = None
    """By default it is beside `image`."""
    depth: str | None = None
    output: str = "/sim2real"
    """The namespace of the topics that are published."""
    child_frame: str = "part"


def run_pose_node(
    estimator: PoseEstimator, topics: PoseTopics, camera: Camera | None, min_confidence: float, tracks: bool
) -> None:
    """Runs until it is interrupted. Images that arrive while it is busy are passed over.

    Args:
        estimator: The encoder.
        topics: What to subscribe to, and where to publish.
        camera: The intrinsics, in place of those of the camera_info topic.
        min_confidence: Estimates below this are not published.
        tracks: Whether to follow one part with the `Tracker`, and not to estimate each image's poses afresh.
    """
    needs_depth = estimator.input_spec.inputs != "rgb"
    require(topics.depth or not needs_depth, "The encoder reads depth. Give its topic with --depth.")
    with closing(RosNode("sim2real_pose")) as node:
        source = RosCamera(node, topics.image, topics.depth)
        intrinsics = _Intrinsics(node, topics, camera)
        publisher = _PosePublisher(node, topics)
        find_poses = _PoseFinder(estimator, min_confidence, tracks)
        say(f"Reading {topics.image}, and publishing in {topics.output}. Ctrl-C ends it.")

        done = None
        counts: Counter[bool] = Counter()
        status_time = time.monotonic() + _STATUS_PERIOD
        while True:
            newest = source.newest()
            if newest is None or newest is done or intrinsics.camera is None:
                time.sleep(_POLLING_PERIOD)
            else:
                estimates = find_poses(newest.frame, intrinsics.camera)
                publisher.publish(newest.header, estimates)
                counts[bool(estimates)] += 1
                done = newest
            if time.monotonic() > status_time:
                say(f"The part was found in {counts[True]} of {counts.total()} images, in {_STATUS_PERIOD:g} s.")
                counts.clear()
                status_time = time.monotonic() + _STATUS_PERIOD


class _Intrinsics:
    """The camera that was given, or else that of the last CameraInfo."""

    def __init__(self, node: RosNode, topics: PoseTopics, camera: Camera | None) -> None:
        self.camera = camera
        self._topic = topics.camera_info or f"{camera_namespace(node.resolve(topics.image))}/camera_info"
        self._is_rectified = is_rectified(topics.image)
        if camera is None:
            node.subscribe(self._topic, ["sensor_msgs/msg/CameraInfo"], self._update)

    def _update(self, message: Any) -> None:
        self.camera = camera_from_values(camera_info(message, self._is_rectified), Path(self._topic))


class _PoseFinder:
    def __init__(self, estimator: PoseEstimator, min_confidence: float, tracks: bool) -> None:
        self._estimator = estimator
        self._min_confidence = min_confidence
        self._tracks = tracks
        self._trackers: dict[Camera, Tracker] = {}

    def __call__(self, frame: CameraFrame, camera: Camera) -> list[Estimate]:
        """The poses in a frame, the most confident first."""
        if not self._tracks:
            camera = frame.scaled_intrinsics(camera)
            return self._estimator.estimate_reported(
                frame.rgb, camera, self._min_confidence, None, frame.depth
            ).estimates
        if camera not in self._trackers:
            self._trackers = {camera: Tracker(self._estimator, camera, self._min_confidence)}
        estimate = self._trackers[camera].update(frame).estimate
        return [] if estimate is None else [estimate]


class _PosePublisher:
    def __init__(self, node: RosNode, topics: PoseTopics) -> None:
        def advertise(type_name: str, topic: str) -> Any:
            return node.node.create_publisher(message_class(type_name), node.resolve(topic), _QUEUE_LENGTH)

        namespace = topics.output.rstrip("/")
        self._child_frame = topics.child_frame
        self._best = advertise("geometry_msgs/msg/PoseStamped", f"{namespace}/pose")
        self._all = advertise("geometry_msgs/msg/PoseArray", f"{namespace}/poses")
        self._transforms = advertise("geometry_msgs/msg/TransformStamped", f"{namespace}/transforms")
        self._tf = None
        if find_spec("tf2_msgs"):
            self._tf = advertise("tf2_msgs/msg/TFMessage", "/tf")
        else:
            say("The ROS package tf2_msgs is missing, so nothing is published on /tf.")

    def publish(self, header: Any, estimates: Sequence[Estimate]) -> None:
        poses = [_pose_message(estimate.camera_from_part) for estimate in estimates]
        self._all.publish(self._all.msg_type(header=header, poses=poses))
        if not poses:
            return
        self._best.publish(self._best.msg_type(header=header, pose=poses[0]))

        transforms = []
        for index, pose in enumerate(poses):
            child_frame = f"{self._child_frame}_{index}" if index else self._child_frame
            stamped = self._transforms.msg_type(header=header, child_frame_id=child_frame)
            stamped.transform.rotation = pose.orientation
            for axis in "xyz":
                setattr(stamped.transform.translation, axis, getattr(pose.position, axis))
            self._transforms.publish(stamped)
            transforms.append(stamped)
        if self._tf:
            self._tf.publish(self._tf.msg_type(transforms=transforms))


def _pose_message(camera_from_part: np.ndarray) -> Any:
    """A geometry_msgs Pose. ROS's optical frames have OpenCV's axes, so nothing is converted."""
    pose = message_class("geometry_msgs/msg/Pose")()
    for axis, value in zip("xyz", camera_from_part[:3, 3], strict=True):
        setattr(pose.position, axis, float(value))
    for axis, value in zip("xyzw", quaternion_xyzw(camera_from_part[:3, :3]), strict=True):
        setattr(pose.orientation, axis, float(value))
    return pose
