"""A task of your own: push the part onto a mark on the table. See docs/guides/tasks.md.

From this folder: sim2real demo --task push_task:Push
"""

from dataclasses import dataclass

import numpy as np

from perception.tasks import Box, SceneObject, Task, TaskLayout, TaskState, ToolCommand, reward

# The scripted expert's lengths, in metres.
STAND_OFF = 0.025  # Behind the part, where the tool comes down.
PUSH_STEP = 0.02  # By which the tool aims ahead while it pushes.
HOVER = 0.02  # Above the part's top, while the tool goes round to its back.


@dataclass(frozen=True)
class Push(Task):
    """Each field is a config key, as in `--set task.tolerance=0.3`."""

    seconds: float = 6.0
    camera_hz: float = 5.0
    """The part moves, so the policy needs more frames than one that grasps."""
    start_spread: float = 0.15
    mark_position: tuple[float, float] | None = None
    """Metres in the base frame. The default is the middle of the region's right edge."""
    tolerance: float = 0.5
    """How near the mark the part's centre must end, in diameters of the part."""

    touches_part = True

    def goal(self, layout: TaskLayout) -> np.ndarray:
        x, y = self.mark_position or (layout.region[:, 0].mean(), layout.region[0, 1])
        return np.array([x, y, layout.table_height + layout.part_height / 2])

    def objects(self, layout: TaskLayout, goal: np.ndarray | None) -> list[SceneObject]:
        assert goal is not None
        side = 2 * self.tolerance * layout.part_diameter
        tape = Box(size=(side, side, 0.0005))
        return [SceneObject(name="mark", position=goal[:2], boxes=[tape], colour=(40, 160, 60), collides=False)]

    def distance(self, state: TaskState) -> np.ndarray:
        return np.linalg.norm(state.goal[:2] - state.part_position[:, :2], axis=1)

    def success(self, state: TaskState) -> np.ndarray:
        return self.distance(state) < self.tolerance * state.part_diameter

    @property
    def success_criterion(self) -> str:
        return f"leaves the part within {self.tolerance:g} diameters of the mark"

    @reward(weight=0.05)
    def near(self, state: TaskState) -> np.ndarray:
        to_part = np.linalg.norm(state.part_position - state.tool_position, axis=1)
        return np.where(self.success(state), 1, 1 - np.tanh(to_part / 0.1))

    @reward(weight=0.2)
    def progress(self, state: TaskState) -> np.ndarray:
        return 1 - np.tanh(self.distance(state) / state.part_diameter)

    @reward(weight=-0.001)
    def calm(self, state: TaskState) -> np.ndarray:
        return np.square(state.joint_velocities).sum(axis=1)

    def expert(self, state: TaskState) -> ToolCommand:
        """Goes over the part, comes down behind it, and pushes. Without this method, PPO would learn by itself."""
        distance = self.distance(state)
        forwards = (state.goal - state.part_position) * (1, 1, 0) / (distance[:, None] + 1e-9)
        to_part = (state.part_position - state.tool_position) * (1, 1, 0)
        behind = (to_part * forwards).sum(axis=1)
        to_line = to_part - behind[:, None] * forwards
        back = -(state.part_points @ forwards[:, :, None]).min(axis=(1, 2))
        top = state.part_position[:, 2] + state.part_points[..., 2].max(axis=1)
        push_height = state.table_height + 0.15 * (top - state.table_height)

        # The tool is the lower the nearer it is to the line behind the part, and pushes once it is low.
        lowness = ((top - state.tool_position[:, 2]) / (0.7 * (top - push_height))).clip(0, 1)
        gap = behind - back - STAND_OFF
        min_behind = back * (1 - lowness)  # Once it is low, it may push in a hollow of the part.
        misalignment = np.linalg.norm(to_line, axis=1) + gap.clip(min=0) + 2 * (min_behind - behind).clip(min=0)
        hovering = ((misalignment - 0.5 * back) / back).clip(0, 1)
        has_arrived = distance < 0.8 * self.tolerance * state.part_diameter
        hovering[has_arrived] = 1
        pushing = lowness * (1 - hovering)
        step = pushing * np.minimum(distance, PUSH_STEP) + (1 - pushing) * gap

        translation = to_line + step[:, None] * forwards
        translation *= (1 - hovering * lowness)[:, None]  # It rises clear of the part before it goes round.
        translation[has_arrived] = 0
        translation[:, 2] = push_height + hovering * (top + HOVER - push_height) - state.tool_position[:, 2]
        pointing_down = np.cross(state.tool_rotation[:, :, 2], (0, 0, -1))
        return ToolCommand(translation, pointing_down)
