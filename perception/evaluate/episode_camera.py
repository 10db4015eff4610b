"""The simulated camera of one episode: it renders frames for the encoder, and pictures for people."""

import numpy as np

from perception.evaluate.overlay import overlay
from perception.evaluate.rollout import RolloutRunner
from perception.geometry.drawing import contact_sheet, draw_caption
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.runtime.control.controller import PoseObservation

STEPS_PER_VIDEO_FRAME = 2
_FRAMES_IN_SUMMARY = 3


class EpisodeCamera:
    """Renders one episode in a scene of its own, and keeps the frames and their pose observations."""

    def __init__(
        self, renderer: WorkcellRenderer, runner: RolloutRunner, base_from_part: np.ndarray, seed: list[int]
    ) -> None:
        self._renderer = renderer
        self._runner = runner
        self._rng = np.random.default_rng(seed)
        self._scene = renderer.sample_scene(base_from_part, self._rng)
        # Pictures for people have their own generator, so that asking for them changes no score.
        self._picture_rng = self._rng.spawn(1)[0]
        self._frames: list[np.ndarray] = []
        self._observations: list[PoseObservation] = []
        self.video_frames: list[np.ndarray] = []

    def observe(self, _frame_index: int, joints: dict[str, float]) -> PoseObservation:
        """Renders the present state, and runs the encoder on it."""
        rgb = self._render(self._rng)
        observation = self._runner.controller.observe(rgb, joints)
        self._frames.append(rgb)
        self._observations.append(observation)
        return observation

    def replay(self, frame_index: int, _joints: dict[str, float]) -> PoseObservation:
        """Returns what `observe` returned for that frame, whatever the present state is."""
        return self._observations[frame_index]

    def record_video(self, step: int) -> None:
        if step % STEPS_PER_VIDEO_FRAME == 0:
            self.video_frames.append(self._render(self._picture_rng))

    def summary_picture(self, outcome: Outcome) -> np.ndarray:
        """One row of images: the first frames with their estimates, and then the present state with its outcome."""
        workcell = self._renderer.workcell
        pictures = [
            overlay(rgb, workcell.camera, workcell.part, observation.estimate)
            for rgb, observation in zip(self._frames[:_FRAMES_IN_SUMMARY], self._observations, strict=False)
        ]
        final_state = self._render(self._picture_rng)
        result = "succeeds" if outcome.succeeded else "fails"
        draw_caption(final_state, f"{result}, {outcome.miss * 100:.1f} cm from the goal")
        pictures.append(final_state)
        return contact_sheet(pictures, len(pictures), workcell.camera.width, workcell.camera.height)

    def _render(self, rng: np.random.Generator) -> np.ndarray:
        environment = self._runner.environment
        return self._renderer.render(
            self._scene,
            environment.base_from_part[0],
            environment.joints[0],
            rng,
            base_from_objects=environment.base_from_objects[0],
        ).rgb
