"""A simulated arm behind ROS topics: `arm_node.py SITE_PACKAGES POLICY TYPE ARGUMENTS`.

It starts `sim2real ARGUMENTS`, obeys commands of the TYPE until that ends, and writes arm.json.
"""

import json
import sys
from pathlib import Path

from loopback import image_message, start_node, start_sim2real

site_packages, policy, command_type, *arguments = sys.argv[1:]
node = start_node("arm")
sys.path.append(site_packages)  # For MuJoCo, which `sim2real` itself does not get.

import rclpy  # noqa: E402
from sensor_msgs.msg import Image, JointState  # noqa: E402
from std_msgs.msg import Float64MultiArray  # noqa: E402
from trajectory_msgs.msg import JointTrajectory  # noqa: E402

from perception.deploy.simulated import SimulatedDriver  # noqa: E402

PERIOD = 0.01  # Seconds.

arm = SimulatedDriver(Path(policy), seed=1, error=0)
arm.arrange("part")
names = sorted(arm.workcell.arm.joint_names)  # As ros2_control may have them, and not as the policy does.
image = image_message(arm.frame().pixels, "bgr8")  # A reach does not move the part.
record = {"commands": 0, "misses": []}


def obey(targets):
    record["commands"] += 1
    arm.write(dict(targets))


def step():
    arm.wait(arm.now() + PERIOD)
    record["misses"].append(arm.verdict()["miss_m"])
    positions = arm.read().positions
    states.publish(JointState(name=names, position=[positions[name] for name in names]))


CONTROLLERS = {
    "trajectory": (JointTrajectory, lambda message: zip(message.joint_names, message.points[0].positions, strict=True)),
    "state": (JointState, lambda message: zip(message.name, message.position, strict=True)),
    "array": (Float64MultiArray, lambda message: zip(names, message.data, strict=True)),
}
message_type, unpack = CONTROLLERS[command_type]
node.create_subscription(message_type, "/controller", lambda message: obey(unpack(message)), 10)
states = node.create_publisher(JointState, "/joint_states", 10)
images = node.create_publisher(Image, "/camera/color/image_raw", 1)
node.create_timer(PERIOD, step)
node.create_timer(0.3, lambda: images.publish(image))

process = start_sim2real(arguments)
while process.poll() is None:
    rclpy.spin_once(node, timeout_sec=PERIOD)
Path("arm.json").write_text(json.dumps(record | {"status": process.returncode}))
