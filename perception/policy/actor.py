"""All that lies between the policy's inputs and its joint targets. Training and export use these same modules."""

from typing import Any

import numpy as np
import torch
from rsl_rl.models import MLPModel
from tensordict import TensorDict
from torch import Tensor, nn

from perception.geometry.part import Part
from perception.robot.arm import Arm
from perception.robot.reach import Reach
from perception.runtime.belief import MAX_AGE

_FINE_SCALE = 0.04  # Metres. A second, saturating copy of the error keeps the last centimetres distinct.


class Interface(nn.Module):
    """Turns the robot's readings into the actor's observation, and its action into joint targets."""

    links: Tensor
    crosses: Tensor
    tool: Tensor
    limits: Tensor
    centre: Tensor
    goal_offset: Tensor

    def __init__(self, arm: Arm, task: Reach, part: Part) -> None:
        super().__init__()
        links, axes, tool = arm.chain()
        constants = {
            "links": links,
            "crosses": np.cross(np.eye(3), axes[:, None]),  # (J, 3, 3): the cross product with each axis.
            "tool": tool,
            "limits": arm.limits,
            "centre": part.centre,
            "goal_offset": task.goal_offset(part),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))
        self.max_step = task.max_joint_speed / task.control_hz

    def tool_position(self, joint_positions: Tensor) -> Tensor:
        """(B, 3) in the base frame, by forward kinematics."""
        point = self.tool.expand(joint_positions.shape[0], 3)
        for joint in reversed(range(len(self.links))):
            angle, link, cross = joint_positions[:, joint, None], self.links[joint], self.crosses[joint]
            sideways = point @ cross.T
            point = point + angle.sin() * sideways + (1 - angle.cos()) * (sideways @ cross.T)
            point = point @ link[:3, :3].T + link[:3, 3]
        return point

    def observe(self, base_from_part: Tensor, confidence: Tensor, age: Tensor, joint_positions: Tensor) -> Tensor:
        goal = (base_from_part[:, :3, :3] * self.centre).sum(dim=-1) + base_from_part[:, :3, 3] + self.goal_offset
        tool = self.tool_position(joint_positions)
        error = (goal - tool).clamp(-1, 1) * (confidence[:, None] > 0)
        fine = (error / _FINE_SCALE).tanh()
        return torch.cat([joint_positions, tool, error, fine, confidence[:, None], age[:, None] / MAX_AGE], dim=1)

    def targets(self, action: Tensor, confidence: Tensor, joint_positions: Tensor) -> Tensor:
        """A bounded step within the joint limits, and no step while the part is unseen."""
        step = action.clamp(-1, 1) * self.max_step * (confidence[:, None] > 0)
        return torch.minimum(torch.maximum(joint_positions + step, self.limits[:, 0]), self.limits[:, 1])


def actor_options(hidden: tuple[int, ...]) -> dict[str, Any]:
    distribution = {"class_name": "GaussianDistribution", "init_std": 0.6}
    return {"hidden_dims": list(hidden), "obs_normalization": True, "distribution_cfg": distribution}


class Policy(nn.Module):
    """The whole policy, as policy.onnx holds it."""

    def __init__(self, interface: Interface, hidden: tuple[int, ...], weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.interface = interface
        joints = len(interface.limits)
        example = interface.observe(torch.eye(4)[None], torch.zeros(1), torch.zeros(1), torch.zeros(1, joints))
        observations = TensorDict({"actor": example}, [1])
        self.actor = MLPModel(observations, {"actor": ["actor"]}, "actor", joints, **actor_options(hidden))
        self.actor.load_state_dict(weights)

    def forward(self, base_from_part: Tensor, confidence: Tensor, age: Tensor, joint_positions: Tensor) -> Tensor:
        observation: Any = {"actor": self.interface.observe(base_from_part, confidence, age, joint_positions)}
        return self.interface.targets(self.actor(observation), confidence, joint_positions)
