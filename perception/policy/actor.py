"""The policy's modules, from its inputs to its joint targets. Training and export use these same modules.

In shapes, B is the batch and J the number of joints.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rsl_rl.models import MLPModel, RNNModel
from tensordict import TensorDict
from torch import Tensor, nn

from perception.policy.config import Memory
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.runtime.control.held_pose import MAX_AGE

IMU_SIZE = 6  # Three accelerations and three angular velocities.
_FINE_ERROR_SCALE = 0.04  # Metres. A second, saturating copy of the error keeps the last centimetres distinct.
_HISTORY_STEPS = {"none": 0, "history": 4, "recurrent": 1}  # Earlier control steps in an observation, by memory.
_GRU_WIDTH = 128
_INITIAL_ACTION_STD = 0.6
_CORRECTION_WIDTH = 64  # Of the hidden layer.


class Interface(nn.Module):
    """Builds the actor's observation from the policy's inputs, and turns its action into joint targets.

    `inputs` are those of policy.onnx, by name. `history` is (B, history_size). It holds the last step's joint positions
    (J), a flag that is 1 if there was a last step, and then each earlier step's motion (J) and action (J), newest
    first. It is all zeros at the start of an episode, and has no columns in a policy without memory.
    """

    twists: Tensor
    """(joints of the chain, 4, 4) each joint's twist in the base frame, as a matrix."""
    twists_squared: Tensor
    base_from_end: Tensor
    """(4, 4) the tool's pose when every joint is at zero."""
    limits: Tensor
    """(J, 2) radians, or metres for a slide."""
    units: Tensor
    """(J,) the travel of each joint that counts as one radian."""
    longest_steps: Tensor
    """(J,) by how much an action of 1 moves each joint's target ahead of the joint."""
    centre: Tensor
    """(3,) the part's centre, metres in the mesh's frame."""
    spokes: Tensor
    """(C, 3) vectors from the part's centre to its outermost points, in the mesh's frame."""
    goal_offset: Tensor
    """(3,) from the part's centre to the tool's goal, in the base frame."""

    def __init__(self, workcell: Workcell, task: Task, memory: Memory) -> None:
        super().__init__()
        arm = workcell.arm
        self.task = task
        self.memory = memory
        self.reads_imu = workcell.config.imu
        self.num_joints = len(arm.limits)
        self._is_prismatic = arm.chain.slides.tolist()

        self.history_size = 0
        if memory != "none":
            self.history_size = self.num_joints + 1 + 2 * self.num_joints * _HISTORY_STEPS[memory]

        constants = {
            "twists": arm.chain.twists,
            "twists_squared": arm.chain.twists @ arm.chain.twists,
            "base_from_end": arm.chain.base_from_end,
            "limits": arm.limits,
            "units": arm.units,
            "longest_steps": task.action_scale(arm),
            "centre": workcell.part.centre,
            "spokes": workcell.hull_points,
            "goal_offset": task.goal_offset(workcell.part),
        }
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def tool_pose(self, joint_positions: Tensor) -> Tensor:
        """Returns `base_from_tool` (B, 4, 4), by the product-of-exponentials formula."""
        pose = self.base_from_end.expand(joint_positions.shape[0], 4, 4)
        for joint in reversed(range(len(self._is_prismatic))):
            position = joint_positions[:, joint, None, None]
            twist = self.twists[joint]
            if self._is_prismatic[joint]:
                exponential_minus_identity = position * twist
            else:
                exponential_minus_identity = position.sin() * twist + (1 - position.cos()) * self.twists_squared[joint]
            pose = pose + exponential_minus_identity @ pose
        return pose

    def observe(self, inputs: Mapping[str, Tensor], history: Tensor) -> Tensor:
        """Returns the actor's observation (B, observation size), before normalization."""
        joint_positions = inputs["joint_positions"]
        confidence = inputs["confidence"][:, None]
        part_rotation = inputs["base_from_part"][:, :3, :3]
        part_translation = inputs["base_from_part"][:, :3, 3]

        goal = (part_rotation * self.centre).sum(dim=-1) + part_translation + self.goal_offset
        base_from_tool = self.tool_pose(joint_positions)
        tool_position = base_from_tool[:, :3, 3]
        error = (goal - tool_position).clamp(-1, 1) * (confidence > 0)
        fine_error = (error / _FINE_ERROR_SCALE).tanh()
        age = inputs["age"][:, None] / MAX_AGE
        spokes_in_base = (part_rotation @ self.spokes.T).mT

        terms = [joint_positions / self.units, tool_position, error, fine_error, confidence, age]
        terms += self.task.features(base_from_tool, error, spokes_in_base)
        if self.reads_imu:
            terms.append(inputs["imu"])
        if self.history_size:
            terms.append(self._last_motion(joint_positions, history))
            terms.append(self._earlier_steps(history))
        return torch.cat(terms, dim=1)

    def joint_targets(self, action: Tensor, inputs: Mapping[str, Tensor], history: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the joint targets (B, J) for an action (B, J), and the next history.

        A target is a bounded step from the measured position, within the joint's limits. The arm holds still while
        the part is unseen.
        """
        joint_positions = inputs["joint_positions"]
        part_is_seen = inputs["confidence"][:, None] > 0
        action = action.clamp(-1, 1) * part_is_seen
        targets = joint_positions + action * self.longest_steps
        targets = torch.minimum(torch.maximum(targets, self.limits[:, 0]), self.limits[:, 1])
        if self.history_size:
            history = self._next_history(joint_positions, action, history)
        return targets, history

    def example_observation(self) -> Tensor:
        """Returns one observation (1, observation size), from which rsl_rl sizes a model."""
        inputs = {
            "base_from_part": torch.eye(4)[None],
            "confidence": torch.zeros(1),
            "age": torch.zeros(1),
            "joint_positions": torch.zeros(1, self.num_joints),
            "imu": torch.zeros(1, IMU_SIZE),
        }
        return self.observe(inputs, torch.zeros(1, self.history_size))

    def _last_motion(self, joint_positions: Tensor, history: Tensor) -> Tensor:
        """How far each joint (B, J) moved in the last step, in the units of an action. Zero at the first step."""
        last_positions = history[:, : self.num_joints]
        has_last_step = history[:, self.num_joints, None]
        return (joint_positions - last_positions) / self.longest_steps * has_last_step

    def _earlier_steps(self, history: Tensor) -> Tensor:
        return history[:, self.num_joints + 1 :]

    def _next_history(self, joint_positions: Tensor, action: Tensor, history: Tensor) -> Tensor:
        has_last_step = torch.ones_like(joint_positions[:, :1])
        columns = [joint_positions, has_last_step, self._last_motion(joint_positions, history), action]
        if _HISTORY_STEPS[self.memory] > 1:
            all_but_oldest = self._earlier_steps(history)[:, : -2 * self.num_joints]
            columns.append(all_but_oldest)
        return torch.cat(columns, dim=1)


def make_actor(
    observations: TensorDict, obs_groups: list[str], num_actions: int, hidden_dims: Sequence[int], recurrent: bool
) -> MLPModel:
    """Makes rsl_rl's Gaussian actor, which reads the `obs_groups` of `observations`. A recurrent one has a GRU."""
    options: dict[str, Any] = {
        "hidden_dims": list(hidden_dims),
        "obs_normalization": True,
        "distribution_cfg": {"class_name": "GaussianDistribution", "init_std": _INITIAL_ACTION_STD},
    }
    model_class = MLPModel
    if recurrent:
        model_class = RNNModel
        options |= {"rnn_type": "gru", "rnn_hidden_dim": _GRU_WIDTH}
    return model_class(observations, {"actor": obs_groups}, "actor", num_actions, **options)


class Correction(nn.Module):
    """A residual on the actor's action, from its observation and the encoder's features. It starts at zero."""

    def __init__(self, observation_size: int, feature_count: int, num_actions: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(feature_count)
        self.hidden = nn.Linear(observation_size + feature_count, _CORRECTION_WIDTH)
        self.out = nn.Linear(_CORRECTION_WIDTH, num_actions, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, observation: Tensor, features: Tensor) -> Tensor:
        combined = torch.cat([observation, self.norm(features)], dim=1)
        return self.out(self.hidden(combined).tanh())


class ActorOutput(NamedTuple):
    observation: Tensor
    """(B, observation size) after normalization."""
    action: Tensor
    """(B, J) the mean action, before any correction."""
    gru_state: Tensor | None
    """(B, GRU width) for the next step, if the actor is recurrent."""


class Policy(nn.Module):
    """The whole deterministic policy, as policy.onnx holds it.

    Its `state` (B, state_size) is the interface's history, followed by the GRU's hidden state if there is one.
    With a `feature_count` above zero, it also reads the encoder's features and has a correction.
    """

    def __init__(
        self, interface: Interface, hidden: Sequence[int], weights: Mapping[str, Tensor], feature_count: int = 0
    ) -> None:
        super().__init__()
        self.interface = interface
        self._recurrent = interface.memory == "recurrent"

        example = interface.example_observation()
        observations = TensorDict({"actor": example}, [1])
        self.actor = make_actor(observations, ["actor"], interface.num_joints, hidden, self._recurrent)
        self.actor.load_state_dict(weights)
        self.correction = Correction(example.shape[1], feature_count, interface.num_joints) if feature_count else None

        self.state_size = interface.history_size
        if self._recurrent:
            self.state_size += _GRU_WIDTH

    def run_actor(self, inputs: Mapping[str, Tensor], state: Tensor) -> ActorOutput:
        history_size = self.interface.history_size
        observation = self.actor.obs_normalizer(self.interface.observe(inputs, state[:, :history_size]))
        if not self._recurrent:
            return ActorOutput(observation, self.actor.mlp(observation), None)
        # rsl_rl's RNN keeps its state inside, but an ONNX graph must take it as an input.
        gru_weights = self.actor.rnn.rnn.all_weights[0]
        gru_state = torch.gru_cell(observation, state[:, history_size:], *gru_weights)
        return ActorOutput(observation, self.actor.mlp(gru_state), gru_state)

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
        """Returns the joint targets, followed by the next state if the policy has memory.

        The arguments' names are the input names of policy.onnx. `export.policy` gives their shapes and units.
        """
        inputs = {
            "base_from_part": base_from_part,
            "confidence": confidence,
            "age": age,
            "joint_positions": joint_positions,
        }
        if imu is not None:
            inputs["imu"] = imu
        if state is None:
            state = joint_positions[:, :0]

        observation, action, gru_state = self.run_actor(inputs, state)
        if self.correction is not None:
            action = action + self.correction(observation, features)
        targets, history = self.interface.joint_targets(action, inputs, state[:, : self.interface.history_size])

        if not self.state_size:
            return (targets,)
        if gru_state is None:
            return targets, history
        return targets, torch.cat([history, gru_state], dim=1)
