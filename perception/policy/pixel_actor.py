"""A pixel policy's modules, from camera frames to joint targets. Training and export use these same modules.

In shapes, B is the batch, C the number of cameras, K of keypoints, J of joints, and D the encoder's feature size.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from perception.encoder.visuomotor import Encoding, VisuomotorEncoder
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.formats.workcell_labels import WIDTH_DIRECTIONS
from perception.policy.actor import make_actor
from perception.policy.config import PolicyConfig
from perception.policy.interface import FINE_ERROR_SCALE, ArmInterface, register_constants, with_validity
from perception.policy.part_filter import PART, FilterState, PartFilter, outline_matrix
from perception.robot.envs.pixel_episodes import PixelEpisodes, image_input
from perception.robot.model.workcell import Workcell

_BLACK_LEVEL = 20  # Of 255. Video's black is 16.
_OFFSET_SCALE = 0.015  # Metres at which the difference between two estimates begins to saturate.


def depth_input(camera_index: int) -> str:
    """The name of a camera's depth among a policy's inputs."""
    return image_input(camera_index).replace("images", "depth")


def encoder_inputs(
    encodings: Sequence[Encoding], spec: VisuomotorSpec, images: Sequence[Tensor], depth: Tensor | None = None
) -> dict[str, Tensor]:
    """Stacks what a `PixelInterface` reads of each camera's encoding. A black frame shows nothing.

    Args:
        images: Each camera's (B, H, W, 3) uint8, at any size.
        depth: The first camera's (B, H, W) metres, if the policy reads the part's depth.
    """
    has_picture = torch.stack([frames[:, ::4, ::4].float().amax(dim=(1, 2, 3)) > _BLACK_LEVEL for frames in images], 1)
    first_width = spec.state_names.index("part_width_0")
    widths = [encoding.state[:, first_width : first_width + WIDTH_DIRECTIONS] for encoding in encodings]
    inputs = {
        "points": torch.stack([encoding.points for encoding in encodings], dim=1),
        "presence": torch.stack([encoding.presence for encoding in encodings], dim=1) * has_picture[..., None],
        "widths": torch.stack(widths, dim=1),
        "features": torch.stack([encoding.features for encoding in encodings], dim=1) * has_picture[..., None],
    }
    if depth is not None:
        inputs["part_depth"] = _depth_at(depth, encodings[0].keypoints[:, PART], spec)
    return inputs


def _depth_at(depth: Tensor, keypoints: Tensor, spec: VisuomotorSpec) -> Tensor:
    """(B, 1) the mean reading around keypoints (B, 2), which are in the spec's pixels. It is NaN if there is none."""
    offsets = keypoints.new_tensor([[x, y] for x in (-1, 0, 1) for y in (-1, 0, 1)])
    grid = (2 * (keypoints[:, None] + offsets) + 1) / keypoints.new_tensor([spec.width, spec.height]) - 1
    samples = functional.grid_sample(depth[:, None], grid[:, None], mode="nearest", align_corners=False).flatten(1)
    counts = (samples > 0).float().sum(dim=1, keepdim=True)
    return torch.where(counts > 0, samples.sum(dim=1, keepdim=True) / counts.clamp(min=1), torch.nan)


def episode_inputs(episodes: PixelEpisodes, spec: VisuomotorSpec) -> dict[str, Tensor]:
    """The `encoder_inputs` of the episodes' latest frames."""
    reads_depth = episodes.environment.workcell.config.sensors.depth
    depth = torch.from_numpy(episodes.depths[0]) if reads_depth else None
    return encoder_inputs(episodes.encodings, spec, [torch.from_numpy(frames) for frames in episodes.frames], depth)


class PixelInterface(ArmInterface):
    """Gives the actor the encoder's estimates relative to the tool, as a pose policy is given the pose.

    `inputs` are `joints` (B, J), those of `sensor_sizes`, and those of `encoder_inputs`: `points` (B, C, K, 3),
    `presence` (B, C, K), `widths` (B, C, 8), `features` (B, C, D) and, if it `reads_depth`, `part_depth` (B, 1).
    `history` is the `FilterState`, and then the motion history.
    """

    outline_from_widths: Tensor

    def __init__(self, workcell: Workcell, config: PolicyConfig, feature_dim: int) -> None:
        super().__init__(workcell, config.task, config.memory)
        self.filter = PartFilter(workcell, config.task.control_hz, config.pixels.start_presence)
        self.history_size += self.filter.size
        self._feature_dim = feature_dim if config.pixels.features == "all" else 0
        self.reads_depth = workcell.config.sensors.depth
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
        terms += self._sensor_terms(inputs)
        if self.reads_depth:
            terms += self._depth_terms(inputs)
        terms += self._motion_terms(joints, history[:, self.filter.size :])
        return torch.cat(terms, dim=1)

    def _depth_terms(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """How far the measured surface is behind the part's centre, as the first camera's colour places that."""
        mount_from_camera = self.filter.mount_from_camera[0]
        centre_depth = (inputs["points"][:, 0, PART] - mount_from_camera[:3, 3]) @ mount_from_camera[:3, 2:3]
        offset = (inputs["part_depth"] - centre_depth) / (2 * self._radius)
        is_seen = inputs["presence"][:, :1, PART] > 0
        return with_validity(offset.tanh(), torch.where(is_seen, offset, torch.nan))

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
            **self.example_readings(),
            "part_depth": torch.zeros(1, 1),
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
        images = [inputs[image_input(index)] for index in range(self.interface.filter.num_cameras)]
        encodings = [
            self.encoder.encode(rgb, inputs.get(depth_input(index)), index) for index, rgb in enumerate(images)
        ]
        depth = inputs[depth_input(0)] if self.interface.reads_depth else None
        inputs |= encoder_inputs(encodings, self.encoder.spec, images, depth)
        return self.interface.act(self._mean_action, inputs, inputs["state"])

    def _mean_action(self, observation: Tensor) -> Tensor:
        return self.actor.mlp(self.actor.obs_normalizer(observation))
