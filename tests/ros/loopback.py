"""What the scripts that run inside the namespace share."""

import fcntl
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS = 0x8914
INTERFACE_IS_UP = 1


def start_node(name):
    """Brings loopback up, and starts ROS only if no other interface could carry its multicast."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_IS_UP))
    assert [interface for _, interface in socket.if_nameindex()] == ["lo"]
    import rclpy

    rclpy.init()
    return rclpy.create_node(name)


def start_sim2real(arguments):
    return subprocess.Popen([sys.executable, "-m", "perception", *arguments], stdin=subprocess.DEVNULL)


def image_message(pixels, encoding):
    from sensor_msgs.msg import Image

    height, width = pixels.shape[:2]
    message = Image(height=height, width=width, encoding=encoding, step=pixels[0].nbytes)
    message.data.frombytes(pixels.tobytes())
    return message
