"""A pose policy's modules, from its inputs to its joint targets. Training and export use these same modules.

In shapes, B is the batch and J the number of joints.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rsl_rl.models import MLPModel, RNNModel
from tensordict import TensorDict
from torch import Tensor, nn

from perception.policy.config import Memory
from perception.policy.interface import FINE_ERROR_SCALE, ArmInterface, register_constants
from perception.robot.model.workcell import Workcell
from perception.robot.tasks import Task
from perception.runtime.control.held_pose import MAX_AGE

_GRU_WIDTH = 128
_INITIAL_ACTION_STD = 0.6
_CORRECTION_WIDTH = 64  # Of the hidden layer.


class Interface(ArmInterface):
    """A pose policy's interface. `inputs` are those of policy.onnx, by name, and `history` is the motion history."""

    centre: Tensor
    """(3,) the part's centre, metres in the mesh's frame."""
    spokes: Tensor
    """(C, 3) vectors from the part's centre to its outermost points, in the mesh's frame."""

    def __init__(self, workcell: Workcell, task: Task, memory: Memory) -> None:
        super().__init__(workcell, task, memory)
        register_constants(self, centre=workcell.part.centre, spokes=workcell.hull_points)

    def observe(self, inputs: Mapping[str, Tensor], history: Tensor) -> Tensor:
        joint_positions = inputs["joint_positions"]
        confidence = inputs["confidence"][:, None]
        part_rotation = inputs["base_from_part"][:, :3, :3]

        goal, is_seen = self.estimated_goal(inputs, history)
        base_from_tool = self.tool_pose(joint_positions)
        tool_position = base_from_tool[:, :3, 3]
        error = (goal - tool_position).clamp(-1, 1) * is_seen[:, None]
        fine_error = (error / FINE_ERROR_SCALE).tanh()
        age = inputs["age"][:, None] / MAX_AGE
        spokes_in_base = (part_rotation @ self.spokes.T).mT

        terms = [joint_positions / self.units, tool_position, error, fine_error, confidence, age]
        terms += self.task.features(base_from_tool, error, spokes_in_base)
        terms += self._part_goal_terms(tool_position, error)
        terms += self._sensor_terms(inputs)
        terms += self._motion_terms(joint_positions, history)
        return torch.cat(terms, dim=1)

    def joint_targets(self, action: Tensor, inputs: Mapping[str, Tensor], history: Tensor) -> tuple[Tensor, Tensor]:
        part_is_seen = inputs["confidence"][:, None] > 0
        return self._step_joints(action.clamp(-1, 1) * part_is_seen, inputs["joint_positions"], history)

    def estimated_goal(self, inputs: Mapping[str, Tensor], next_history: Tensor) -> tuple[Tensor, Tensor]:
        part_rotation = inputs["base_from_part"][:, :3, :3]
        part_translation = inputs["base_from_part"][:, :3, 3]
        goal = (part_rotation * self.centre).sum(dim=-1) + part_translation + self.goal_offset
        return goal, inputs["confidence"] > 0

    def example_observation(self) -> Tensor:
        """Returns one observation (1, observation size), from which rsl_rl sizes a model."""
        inputs = {
            "base_from_part": torch.eye(4)[None],
            "confidence": torch.zeros(1),
            "age": torch.zeros(1),
            "joint_positions": torch.zeros(1, self.num_joints),
            **self.example_readings(),
        }
        return self.observe(inputs, torch.zeros(1, self.history_size))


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
        loads: Tensor | None = None,
        ranges: Tensor | None = None,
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
        readings = {"imu": imu, "loads": loads, "ranges": ranges}
        inputs |= {name: values for name, values in readings.items() if values is not None}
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
