"""An exported policy, with the workcell, the task and the randomization ranges that its metadata describes."""

from functools import cached_property
from pathlib import Path

import numpy as np

from perception.formats.configs import build
from perception.formats.models import find_policy_encoder
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import stored_workcell
from perception.robot.sim.dynamics import NOMINAL, RandomizationConfig, Ranges
from perception.robot.sim.physics import Backend, PhysicsFactory
from perception.robot.sim.randomizer import Randomizer
from perception.robot.tasks import Task
from perception.runtime.control.controller import Controller
from perception.runtime.control.onnx_policy import open_policy


class StoredPolicy:
    """Opens policy.onnx, and rebuilds the simulation that the policy was trained in."""

    def __init__(self, path: Path, physics: Backend | PhysicsFactory = "batch") -> None:
        self.path = path
        self._physics = physics
        self.opened = open_policy(path)
        self.session = self.opened.session
        self.metadata = self.opened.metadata
        self.workcell = stored_workcell(self.metadata, str(path))
        stored_ranges = self.metadata["ranges"]
        self.ranges = build(Ranges, stored_ranges, str(path)) if stored_ranges else NOMINAL

    @cached_property
    def task(self) -> Task:
        """This imports a user's own task, which the robot's computer need not have."""
        return build(Task, self.metadata["task_config"], str(self.path))

    def environment(self, num_envs: int, rng: np.random.Generator) -> Environment:
        return Environment(self.workcell, self.task, num_envs, rng, self._physics)

    def randomizer(self, ranges: Ranges | None = None) -> Randomizer:
        """Samples dynamics from fixed `ranges`, by default those that the policy was trained with."""
        return Randomizer(RandomizationConfig("fixed", ranges or self.ranges), [])

    def controller(self, encoder: Path | None, sees_renders: bool = True) -> Controller:
        """The runtime's controller for the simulated camera. Without `encoder`, it uses the policy's own."""
        encoder = encoder or find_policy_encoder(self.path, self.metadata)
        controller = Controller(encoder, self.opened, self.workcell.camera, self.workcell.mount_from_camera)
        controller.estimator.corrects_scale = not sees_renders
        return controller
