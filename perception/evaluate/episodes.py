"""Scores policy.onnx in simulation, with rendered frames and encoder.onnx in the loop."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.overlay import overlay
from perception.evaluate.stored_policy import StoredPolicy, summarize
from perception.formats.images import write_image
from perception.formats.recordings import write_video
from perception.geometry.drawing import contact_sheet, draw_caption
from perception.geometry.support import lay_on
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.sensors import Sensors
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.sim.dynamics import NOMINAL
from perception.runtime.control.controller import Controller, PoseObservation

Look = Callable[[int, dict[str, float]], PoseObservation]
"""From a frame's number in its episode, and the joints' readings."""
_FILMED_EPISODES, _STEPS_PER_PICTURE = 3, 2
_ONLY = np.array([0])


class Player:
    """One simulated robot, with the policy's own randomization, driven through the runtime's `Controller`."""

    def __init__(self, policy: StoredPolicy, controller: Controller, rng: np.random.Generator) -> None:
        self.world, self._controller, self._rng = Environment(policy.workcell, policy.task, 1, rng), controller, rng
        self._sensors, self._randomizer = Sensors(self.world, rng), policy.randomizer()

    def play(self, base_from_part: np.ndarray, look: Look, watch: Callable[[int], None] | None = None) -> Outcome:
        world, sensors, controller, task = self.world, self._sensors, self._controller, self.world.task
        names, underway = world.workcell.arm.joint_names, []
        world.reset(_ONLY, base_from_part[None], self._randomizer.draw(1, len(names), self._rng)[0])
        sensors.reset(_ONLY)
        controller.reset()
        controller.calibration = sensors.calibration[0]
        for step in range(task.steps):
            joints = dict(zip(names, sensors.joints()[0].tolist(), strict=True))
            if step % task.steps_per_frame == 0:
                sighting, (delay,) = look(step // task.steps_per_frame, joints), sensors.frame_delays(_ONLY)
                underway += [(step + delay, sighting)] * bool(delay >= 0)
            for sighting in (sighting for arrival, sighting in underway if arrival == step):
                controller.update_held_pose(sighting)
            if watch:
                watch(step)
            targets = controller.act(
                joints, sensors.imu(np.array([step > 0]))[0].tolist() if world.workcell.config.imu else None
            )
            world.step(np.array([[targets[name] for name in names]]))
        return Outcome(bool(task.succeeded(world)[0]), float(task.miss(world)[0]))


class _Take:
    """The frames of one episode, and what was found in them."""

    def __init__(
        self, stage: WorkcellRenderer, world: Environment, controller: Controller, pose: np.ndarray, seed: list[int]
    ) -> None:
        self._stage, self._world, self._controller, self._rng = stage, world, controller, np.random.default_rng(seed)
        self._scene = stage.sample_scene(pose, self._rng)
        self._video_rng = self._rng.spawn(1)[0]  # So that asking for pictures changes no score.
        self.frames: list[np.ndarray] = []
        self.sightings: list[PoseObservation] = []
        self.video: list[np.ndarray] = []

    def _film(self, rng: np.random.Generator) -> np.ndarray:
        return self._stage.render(self._scene, self._world.base_from_part[0], self._world.joints[0], rng).rgb

    def observe(self, _: int, joints: dict[str, float]) -> PoseObservation:
        self.frames.append(self._film(self._rng))
        self.sightings.append(self._controller.observe(self.frames[-1], joints))
        return self.sightings[-1]

    def look_again(self, number: int, _: dict[str, float]) -> PoseObservation:
        return self.sightings[number]

    def watch(self, step: int) -> None:
        if step % _STEPS_PER_PICTURE == 0:
            self.video.append(self._film(self._video_rng))

    def strip(self, outcome: Outcome) -> np.ndarray:
        workcell, last = self._stage.workcell, self._film(self._video_rng)
        draw_caption(last, f"{'succeeds' if outcome.succeeded else 'fails'}, {outcome.miss * 100:.1f} cm from the goal")
        seen = zip(self.frames[:3], self.sightings, strict=False)
        pictures = [*(overlay(rgb, workcell.camera, workcell.part, sighting.estimate) for rgb, sighting in seen), last]
        return contact_sheet(pictures, len(pictures), workcell.camera.width, workcell.camera.height)


def tool_paths(policy: StoredPolicy, poses: Sequence[np.ndarray], seed: int) -> list[np.ndarray]:
    """For each `base_from_part`, the tool's places (T, 3) in the base frame, from when the part is first seen."""
    controller, rng = policy.controller(None), np.random.default_rng([seed, 12])
    stage, player = WorkcellRenderer(policy.workcell, None, rng), Player(policy, controller, rng)
    paths: list[list[np.ndarray]] = []

    def note(_: int) -> None:
        if controller.base_from_part is not None:
            paths[-1].append(player.world.base_from_tool[0, :3, 3].copy())

    for index, seen in track(enumerate(poses), "Running twins", len(poses)):
        pose = lay_on(np.array([0, 0, 1, -policy.workcell.table]), policy.workcell.part, seen)
        paths.append([])
        player.play(pose, _Take(stage, player.world, controller, pose, [seed, 13, index]).observe, note)
    return [np.reshape(path, (-1, 3)) for path in paths]


def score_policy(
    path: Path,
    encoder: Path | None,
    episodes: int,
    seed: int = 0,
    overlays: Path | None = None,
    pictures: int = 20,
    video: Path | None = None,
) -> dict[str, Any]:
    """Runs each episode twice: on its own frames, and as a control on the frames of another episode."""
    require(episodes >= 2, f"--episodes is {episodes}. The control needs at least 2.")
    policy, rng = StoredPolicy(path), np.random.default_rng([seed, 4])
    controller, task = policy.controller(encoder), policy.task
    stage, player = WorkcellRenderer(policy.workcell, None, rng), Player(policy, controller, rng)
    poses = [policy.workcell.place_part(rng) for _ in range(episodes)]
    own, swapped, film = [], [], []
    for index, pose in track(enumerate(poses), "Running episodes", episodes):
        take = _Take(stage, player.world, controller, pose, [seed, 5, index])
        own.append(player.play(pose, take.observe, take.watch if video and index < _FILMED_EPISODES else None))
        film += take.video
        if overlays and index < pictures:
            write_image(overlays / f"{index:06d}.jpg", take.strip(own[-1]))
        swapped.append(player.play(poses[(index + 1) % episodes], take.look_again))
    if video and film:
        write_video(video, film, task.control_hz / _STEPS_PER_PICTURE)
    return {
        "task": task.name,
        "aim": task.aim,
        "camera": "simulated stand-in",
        "randomized": policy.ranges != NOMINAL,
        "episodes": episodes,
        "tolerance_m": getattr(task, "tolerance", None),
        "camera_hz": task.camera_hz,
        **summarize(own),
        "with_other_episodes_frames": summarize(swapped),
    }
