"""All that lies between the policy's inputs and its joint targets. Training and export use these same modules."""

from collections.abc import Sequence
from typing import Any

import torch
from rsl_rl.models import MLPModel, RNNModel
from tensordict import TensorDict
from torch import Tensor, nn

from perception.policy.config import Memory
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.runtime.control.held_pose import MAX_AGE

_FINE_SCALE = 0.04  # Metres. A second, saturating copy of the error keeps the last centimetres distinct.
_HISTORY = {"none": 0, "history": 4, "recurrent": 1}  # Steps.
_RECURRENT_WIDTH = 128


class Interface(nn.Module):
    """Turns the robot's readings into the actor's observation, and its action into joint targets."""

    twists: Tensor
    twists_squared: Tensor
    base_from_end: Tensor
    limits: Tensor
    units: Tensor
    longest_steps: Tensor
    centre: Tensor
    spokes: Tensor
    goal_offset: Tensor

    def __init__(self, workcell: Workcell, task: Task, memory: Memory) -> None:
        super().__init__()
        arm, self.task, self.memory, self.reads_imu = workcell.arm, task, memory, workcell.config.imu
        constants = {
            "twists": arm.chain.twists,
            "twists_squared": arm.chain.twists @ arm.chain.twists,
            "base_from_end": arm.chain.base_from_end,
            "limits": arm.limits,
            "units": arm.units,
            "longest_steps": task.longest_steps(arm),
            "centre": workcell.part.centre,
            "spokes": workcell.spokes,
            "goal_offset": task.goal_offset(workcell.part),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))
        self._slides, self.joints = arm.chain.slides.tolist(), len(arm.limits)
        self.past_size = (1 + self.joints * (1 + 2 * _HISTORY[memory])) * (memory != "none")
        """Of `past`: the last joints, 1 if there were any, and then each earlier step's motion and action."""

    def tool_pose(self, joint_positions: Tensor) -> Tensor:
        """`base_from_tool` (B, 4, 4), by forward kinematics."""
        pose = self.base_from_end.expand(joint_positions.shape[0], 4, 4)
        for joint in reversed(range(len(self._slides))):
            angle, twist = joint_positions[:, joint, None, None], self.twists[joint]
            turned = angle.sin() * twist + (1 - angle.cos()) * self.twists_squared[joint]
            pose = pose + (angle * twist if self._slides[joint] else turned) @ pose
        return pose

    def _motion(self, joint_positions: Tensor, past: Tensor) -> Tensor:
        return (joint_positions - past[:, : self.joints]) / self.longest_steps * past[:, self.joints, None]

    def observe(self, inputs: dict[str, Tensor], past: Tensor) -> Tensor:
        part, confidence, joints = inputs["base_from_part"], inputs["confidence"][:, None], inputs["joint_positions"]
        goal = (part[:, :3, :3] * self.centre).sum(dim=-1) + part[:, :3, 3] + self.goal_offset
        tool = self.tool_pose(joints)
        error = (goal - tool[:, :3, 3]).clamp(-1, 1) * (confidence > 0)
        fine, age = (error / _FINE_SCALE).tanh(), inputs["age"][:, None] / MAX_AGE
        seen = [joints / self.units, tool[:, :3, 3], error, fine, confidence, age]
        seen += self.task.features(tool, error, (part[:, :3, :3] @ self.spokes.T).mT)
        seen += [inputs["imu"]] if self.reads_imu else []
        seen += [self._motion(joints, past), past[:, self.joints + 1 :]] if self.past_size else []
        return torch.cat(seen, dim=1)

    def respond(self, action: Tensor, inputs: dict[str, Tensor], past: Tensor) -> tuple[Tensor, Tensor]:
        """The targets, and the next `past`. A bounded step within the limits, and none while the part is unseen."""
        joints, action = inputs["joint_positions"], action.clamp(-1, 1) * (inputs["confidence"][:, None] > 0)
        targets = torch.minimum(
            torch.maximum(joints + action * self.longest_steps, self.limits[:, 0]), self.limits[:, 1]
        )
        if self.past_size:
            older = [past[:, self.joints + 1 : -2 * self.joints]] * (_HISTORY[self.memory] > 1)
            past = torch.cat(
                [joints, torch.ones_like(joints[:, :1]), self._motion(joints, past), action, *older], dim=1
            )
        return targets, past

    def example(self) -> Tensor:
        """An observation (1, any)."""
        inputs = {"base_from_part": torch.eye(4)[None], "confidence": torch.zeros(1), "age": torch.zeros(1)}
        inputs |= {"joint_positions": torch.zeros(1, self.joints), "imu": torch.zeros(1, 6)}
        return self.observe(inputs, torch.zeros(1, self.past_size))


def make_actor(
    observations: TensorDict, groups: list[str], actions: int, hidden: Sequence[int], recurrent: bool
) -> Any:
    distribution = {"class_name": "GaussianDistribution", "init_std": 0.6}
    options: dict[str, Any] = {"hidden_dims": list(hidden), "obs_normalization": True, "distribution_cfg": distribution}
    if recurrent:
        options |= {"rnn_type": "gru", "rnn_hidden_dim": _RECURRENT_WIDTH}
    return (RNNModel if recurrent else MLPModel)(observations, {"actor": groups}, "actor", actions, **options)


class Correction(nn.Module):
    """What the encoder's features add to an action. It starts at nothing."""

    def __init__(self, observed: int, features: int, actions: int) -> None:
        super().__init__()
        self.feature_count, self.norm = features, nn.LayerNorm(features)
        self.hidden, self.out = nn.Linear(observed + features, 64), nn.Linear(64, actions, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, observation: Tensor, features: Tensor) -> Tensor:
        return self.out(self.hidden(torch.cat([observation, self.norm(features)], dim=1)).tanh())


class Policy(nn.Module):
    """The whole policy, as policy.onnx holds it. Its `state` is the interface's past, and then the GRU's."""

    def __init__(
        self, interface: Interface, hidden: Sequence[int], weights: dict[str, Tensor], features: int = 0
    ) -> None:
        super().__init__()
        self.interface, example = interface, interface.example()
        self._recurrent = interface.memory == "recurrent"
        self.actor = make_actor(
            TensorDict({"actor": example}, [1]), ["actor"], interface.joints, hidden, self._recurrent
        )
        self.actor.load_state_dict(weights)
        self.correction = Correction(example.shape[1], features, interface.joints) if features else None
        self.state_size = interface.past_size + _RECURRENT_WIDTH * self._recurrent

    def think(self, inputs: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The normalized observation, the action before any correction, and the GRU's next state if there is one."""
        size = self.interface.past_size
        observation = self.actor.obs_normalizer(self.interface.observe(inputs, state[:, :size]))
        recalled = (
            [torch.gru_cell(observation, state[:, size:], *self.actor.rnn.rnn.all_weights[0])]
            if self._recurrent
            else []
        )
        return observation, self.actor.mlp(recalled[0] if recalled else observation), recalled

    def forward(
        self,
        base_from_part: Tensor,
        confidence: Tensor,
        age: Tensor,
        joint_positions: Tensor,
        imu: Tensor | None = None,
        features: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        inputs = {"base_from_part": base_from_part, "confidence": confidence, "age": age}
        inputs |= {"joint_positions": joint_positions} | ({} if imu is None else {"imu": imu})
        state = joint_positions[:, :0] if state is None else state
        observation, action, recalled = self.think(inputs, state)
        if self.correction is not None:
            action = action + self.correction(observation, features)
        targets, past = self.interface.respond(action, inputs, state[:, : self.interface.past_size])
        return (targets, torch.cat([past, *recalled], dim=1)) if self.state_size else (targets,)
