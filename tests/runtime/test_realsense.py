"""The RealSense driver, through the real librealsense, which plays a recording in the camera's place."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from perception.errors import UserError
from perception.evaluate.sources import read_source
from perception.formats.depth import DepthReader
from perception.runtime.drivers.realsense import RealSenseCamera, RealSenseStream

rs = pytest.importorskip("pyrealsense2", exc_type=ImportError)

WIDTH = 640
HEIGHT = 480
COLOUR = (200, 100, 50)


def add_stream(sensor, uid, kind, pixel_format, bytes_per_pixel, focal):
    intrinsics = rs.intrinsics()
    intrinsics.width = WIDTH
    intrinsics.height = HEIGHT
    intrinsics.fx = intrinsics.fy = focal
    intrinsics.ppx = 320
    intrinsics.ppy = 240
    stream = rs.video_stream()
    stream.type = kind
    stream.uid = uid
    stream.width = WIDTH
    stream.height = HEIGHT
    stream.fps = 30
    stream.bpp = bytes_per_pixel
    stream.fmt = pixel_format
    stream.intrinsics = intrinsics
    return sensor.add_video_stream(stream, True).as_video_stream_profile()


def send(sensor, profile, pixels, number):
    frame = rs.software_video_frame()
    frame.bpp = pixels.nbytes // (WIDTH * HEIGHT)
    frame.stride = frame.bpp * WIDTH
    frame.pixels = pixels
    frame.timestamp = number * 1000 / 30
    frame.domain = rs.timestamp_domain.hardware_clock
    frame.frame_number = number
    frame.profile = profile
    frame.depth_units = 0.0005
    sensor.on_video_frame(frame)


def record(path):
    """Its depth camera has half the focal length, and sees a square of 40 pixels at 0.5 m, in half millimetres."""
    software = rs.software_device()
    depth_sensor = software.add_sensor("Depth")
    colour_sensor = software.add_sensor("Color")
    depth_sensor.add_read_only_option(rs.option.depth_units, 0.0005)
    depth_profile = add_stream(depth_sensor, 0, rs.stream.depth, rs.format.z16, 2, 300)
    colour_profile = add_stream(colour_sensor, 1, rs.stream.color, rs.format.rgb8, 3, 600)
    same_pose = rs.extrinsics()
    same_pose.rotation = np.eye(3).ravel().tolist()
    same_pose.translation = [0, 0, 0]
    depth_profile.register_extrinsics_to(colour_profile, same_pose)

    depth = np.zeros((HEIGHT, WIDTH), np.uint16)
    depth[220:260, 300:340] = 1000
    rgb = np.full((HEIGHT, WIDTH, 3), COLOUR, np.uint8)
    recorder = rs.recorder(str(path), software)
    streams = [(depth_sensor, depth_profile, depth), (colour_sensor, colour_profile, rgb)]
    for sensor, profile, _ in streams:
        sensor.open(profile)
        sensor.start(lambda frame: None)
    for number in range(1, 16):
        time.sleep(1 / 30)
        for stream in streams:
            send(*stream, number)
    for sensor, _, _ in streams:
        sensor.stop()
        sensor.close()
    recorder.pause()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("realsense") / "recording.db3"
    record(path)
    return path


@pytest.fixture
def device(recording, monkeypatch):
    config = rs.config()
    config.enable_device_from_file(str(recording))
    monkeypatch.setattr(rs, "config", lambda: config)


def test_predict_gets_the_factory_intrinsics_and_aligned_depth_in_metres(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(read_source(Path("realsense"), None, DepthReader())) as frames:
        frame = next(frames)
    assert (frame.camera.fx, frame.camera.cx) == (600, 320)
    assert tuple(frame.rgb[0, 0]) == COLOUR
    assert frame.depth[240, 320] == pytest.approx(0.5)
    assert np.count_nonzero(frame.depth[240]) == pytest.approx(80, abs=3)


def test_deploy_gets_the_newest_frame_with_its_depth(device):
    with closing(RealSenseCamera("realsense", (WIDTH, HEIGHT))) as camera:
        assert camera.frame().depth[240, 320] == pytest.approx(0.5)


def test_a_size_that_the_camera_lacks_is_refused(device):
    with pytest.raises(UserError, match="gives no 123x45 colour"):
        RealSenseStream("realsense", (123, 45))
