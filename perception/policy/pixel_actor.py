"""A pixel policy's modules, from camera frames to joint targets. Training and export use these same modules.

In shapes, B is the batch, C the number of cameras, K of keypoints, J of joints, and D the encoder's feature size.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from perception.encoder.visuomotor import Encoding, VisuomotorEncoder
from perception.formats.workcell_labels import WIDTH_DIRECTIONS
from perception.policy.actor import make_actor
from perception.policy.config import PolicyConfig
from perception.policy.interface import FINE_ERROR_SCALE, IMU_SIZE, ArmInterface, register_constants
from perception.policy.part_filter import FilterState, PartFilter, outline_matrix
from perception.robot.envs.pixel_episodes import image_input
from perception.robot.model.workcell import Workcell

_OFFSET_SCALE = 0.015  # Metres at which the difference between two estimates begins to saturate.


def depth_input(camera_index: int) -> str:
    """The name of a camera's depth among a policy's inputs."""
    return image_input(camera_index).replace("images", "depth")


def encoder_inputs(encodings: Sequence[Encoding], state_names: list[str]) -> dict[str, Tensor]:
    """Stacks what a `PixelInterface` reads of each camera's encoding."""
    first_width = state_names.index("part_width_0")
    widths = [encoding.state[:, first_width : first_width + WIDTH_DIRECTIONS] for encoding in encodings]
    return {
        "points": torch.stack([encoding.points for encoding in encodings], dim=1),
        "presence": torch.stack([encoding.presence for encoding in encodings], dim=1),
        "widths": torch.stack(widths, dim=1),
        "features": torch.stack([encoding.features for encoding in encodings], dim=1),
    }


class PixelInterface(ArmInterface):
    """Gives the actor the encoder's estimates relative to the tool, as a pose policy is given the pose.

    `inputs` are `joints` (B, J), `imu` (B, 6) if there is one, and those of `encoder_inputs`: `points` (B, C, K, 3),
    `presence` (B, C, K), `widths` (B, C, 8) and `features` (B, C, D). `history` is the `FilterState`, and then the
    motion history.
    """

    outline_from_widths: Tensor

    def __init__(self, workcell: Workcell, config: PolicyConfig, feature_dim: int) -> None:
        super().__init__(workcell, config.task, config.memory)
        self.filter = PartFilter(workcell, config.task.control_hz, config.pixels.start_presence)
        self.history_size += self.filter.size
        self._feature_dim = feature_dim if config.pixels.features == "all" else 0
        self._table_height = workcell.table_height
        self._radius = float(workcell.part.diameter) / 2
        register_constants(self, outline_from_widths=outline_matrix())

    def observe(self, inputs: Mapping[str, Tensor], history: Tensor) -> Tensor:
        base_from_tool, state = self._filter_step(inputs, history)
        return self._observation(inputs, history, base_from_tool, state)

    def joint_targets(self, action: Tensor, inputs: Mapping[str, Tensor], history: Tensor) -> tuple[Tensor, Tensor]:
        _, state = self._filter_step(inputs, history)
        return self._targets(action, history, state)

    def act(
        self, actor: Callable[[Tensor], Tensor], inputs: Mapping[str, Tensor], history: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`joint_targets` for the actor's action on `observe`, with the filter run only once."""
        base_from_tool, state = self._filter_step(inputs, history)
        action = actor(self._observation(inputs, history, base_from_tool, state))
        return self._targets(action, history, state)

    def _observation(
        self, inputs: Mapping[str, Tensor], history: Tensor, base_from_tool: Tensor, state: FilterState
    ) -> Tensor:
        joints = state.joints
        tool_position = state.tool
        is_seen = state.weight > 0
        half_height = (state.unoccluded_centre[:, 2:] - self._table_height).clamp(0.0, self._radius)

        terms = [joints / self.units, tool_position]
        for centre, widths in ((state.centre, state.widths), (state.unoccluded_centre, state.unoccluded_widths)):
            error = (centre + self.goal_offset - tool_position).clamp(-1, 1) * is_seen
            terms += [error, (error / FINE_ERROR_SCALE).tanh()]
            terms += self.task.features(base_from_tool, error, self._hull_points(widths, half_height))
            terms += self._part_goal_terms(tool_position, error)

        # Presence is left out. It weighs the frames already, and its level differs too much on real images.
        disagreements = state.centres - state.centre.repeat(1, self.filter.num_cameras)
        terms += [(disagreements / _OFFSET_SCALE).tanh(), (state.tool_offsets / _OFFSET_SCALE).tanh()]
        if self._feature_dim:
            terms.append(inputs["features"].flatten(1))
        if self.reads_imu:
            terms.append(inputs["imu"])
        terms += self._motion_terms(joints, history[:, self.filter.size :])
        return torch.cat(terms, dim=1)

    def _targets(self, action: Tensor, history: Tensor, state: FilterState) -> tuple[Tensor, Tensor]:
        action = action.clamp(-1, 1) * (state.weight > 0)
        targets, motion_history = self._step_joints(action, state.joints, history[:, self.filter.size :])
        return targets, torch.cat([*state, motion_history], dim=1)

    def estimated_goal(self, inputs: Mapping[str, Tensor], next_history: Tensor) -> tuple[Tensor, Tensor]:
        state = self._filter_state(next_history)
        return state.centre + self.goal_offset, state.weight[:, 0] > 0

    def example_observation(self) -> Tensor:
        """Returns one observation (1, observation size), from which rsl_rl sizes a model."""
        num_cameras = self.filter.num_cameras
        inputs = {
            "joints": torch.zeros(1, self.num_joints),
            "imu": torch.zeros(1, IMU_SIZE),
            "points": torch.zeros(1, num_cameras, 2, 3),
            "presence": torch.zeros(1, num_cameras, 2),
            "widths": torch.zeros(1, num_cameras, WIDTH_DIRECTIONS),
            "features": torch.zeros(1, num_cameras, self._feature_dim),
        }
        return self.observe(inputs, torch.zeros(1, self.history_size))

    def _filter_state(self, history: Tensor) -> FilterState:
        return FilterState.split(history[:, : self.filter.size], self.num_joints, self.filter.num_cameras)

    def _filter_step(self, inputs: Mapping[str, Tensor], history: Tensor) -> tuple[Tensor, FilterState]:
        """Returns `base_from_tool` (B, 4, 4), and the filter's state with this step's inputs."""
        base_from_tool = self.tool_pose(inputs["joints"])
        return base_from_tool, self.filter(inputs, base_from_tool[:, :3, 3], self._filter_state(history))

    def _hull_points(self, widths: Tensor, half_height: Tensor) -> Tensor:
        """The corners (B, 32, 3) of an upright prism with these widths (B, 8), which a task takes for the part."""
        outline = (widths @ self.outline_from_widths).unflatten(1, (-1, 2))
        top = half_height[:, None].expand(-1, outline.shape[1], 1)
        return torch.cat([torch.cat([outline, top], dim=2), torch.cat([outline, -top], dim=2)], dim=1)


class PixelPolicy(nn.Module):
    """The whole deterministic policy with its encoder, as policy.onnx holds it."""

    def __init__(
        self,
        encoder: VisuomotorEncoder,
        interface: PixelInterface,
        hidden: Sequence[int],
        weights: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.interface = interface
        observations = TensorDict({"actor": interface.example_observation()}, [1])
        self.actor = make_actor(observations, ["actor"], interface.num_joints, hidden, recurrent=False)
        self.actor.load_state_dict(weights)

    def forward(self, **inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the joint targets and the next state. `export.pixel_policy` describes the inputs of policy.onnx."""
        encodings = []
        for index in range(self.interface.filter.num_cameras):
            images = inputs[image_input(index)]
            depth = inputs.get(depth_input(index))
            encodings.append(self.encoder.encode(images, depth, index))
        inputs |= encoder_inputs(encodings, self.encoder.state_names)
        return self.interface.act(self._mean_action, inputs, inputs["state"])

    def _mean_action(self, observation: Tensor) -> Tensor:
        return self.actor.mlp(self.actor.obs_normalizer(observation))
