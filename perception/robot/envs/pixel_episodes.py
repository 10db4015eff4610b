"""The episode loop for a policy that reads camera frames, which arrive late and are sometimes dropped.

In array shapes, N is the number of environments, n that of some of them, and C the number of cameras.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from perception.data.depth_noise import DepthNoiseConfig, sense_depth
from perception.errors import require
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import EpisodeLoop
from perception.robot.envs.sensors import DROPPED
from perception.robot.envs.workcell_state import poses_of
from perception.robot.sim.delay import DelayLine
from perception.robot.sim.randomizer import Randomizer

if TYPE_CHECKING:
    from perception.encoder.visuomotor import Encoding, VisuomotorEncoder

Capture = dict[str, np.ndarray]
"""What one camera gives in some environments at one moment, as (n, ...) arrays by name."""

_PIXELS_PER_CPU_BATCH = 200_000  # Beyond this, a network's activations no longer fit in a CPU's cache.


class FrameSource(Protocol):
    """Takes the cameras' frames, or gives what stands for them."""

    def reset(self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator) -> None:
        """Is called when new episodes have begun in the environments `env_ids` (n,)."""

    def capture(self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator) -> list[Capture]:
        """One capture for each camera."""


class _DelayedCaptures(NamedTuple):
    """Frames that are on their way from the cameras to the policy."""

    env_ids: np.ndarray
    """(n,)"""
    episode_numbers: np.ndarray
    """(n,)"""
    exposure_steps: np.ndarray
    """(n,) the step of its episode at which each was taken."""
    captures: list[Capture]


class CameraEpisodes(EpisodeLoop):
    """Holds the latest capture that has arrived from each camera. An environment's cameras are synchronized.

    An episode's first frame is never late or dropped, since a robot waits for one before it moves. Arrays are replaced
    and not overwritten, so those of earlier steps stay valid.

    Args:
        environment: The physics.
        source: Takes the frames.
        randomizer: Gives each episode its dynamics, which include the camera's delay and dropped frames.
        rng: For all that is sampled.
        shuffled: A control, in which each environment is shown the frames of the next one.
        part_poses: (B, 4, 4) `base_from_part`, which episodes take in turn from each `restart`. By default, at random.
    """

    def __init__(
        self,
        environment: Environment,
        source: FrameSource,
        randomizer: Randomizer,
        rng: np.random.Generator,
        *,
        shuffled: bool = False,
        part_poses: np.ndarray | None = None,
    ) -> None:
        num_envs = environment.num_envs
        require(num_envs > 1 or not shuffled, "Shuffling frames takes at least 2 environments. Use more episodes.")
        super().__init__(environment, randomizer, rng, part_poses)
        self.source = source
        self._shuffled = shuffled
        self._camera_delay: DelayLine[_DelayedCaptures] = DelayLine()
        self._held: list[Capture] = []
        self._exposure_steps = np.zeros(num_envs, int)
        self._last_capture_steps = np.full(num_envs, -1)
        self._is_new = np.zeros(num_envs, bool)
        self.latest: list[Capture] = []
        """For each camera, the captures that the policy has, (N, ...) each."""
        self.restart()

    @property
    def frame_ages(self) -> np.ndarray:
        """(N, C) seconds since the exposure of the latest frames."""
        return self._per_camera((self.steps - self._exposure_steps) / self.environment.task.control_hz)

    @property
    def has_new_frame(self) -> np.ndarray:
        """(N, C) whether the latest frames arrived at this step."""
        return self._per_camera(self._is_new)

    def sense(self) -> None:
        joint_readings = self._sensors.joints()
        self._capture_frames()
        self._deliver_frames()
        self.latest = [{name: self._shown(values) for name, values in held.items()} for held in self._held]
        self.inputs = {"joints": joint_readings.astype(np.float32), **self._sensors.readings(self.steps > 0)}

    def _shown(self, values: np.ndarray) -> np.ndarray:
        return np.roll(values, -1, axis=0) if self._shuffled else values

    def _per_camera(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(self._shown(values)[:, None], len(self._held), axis=1)

    def _wait(self) -> None:
        self._camera_delay.advance()
        self._is_new = np.zeros_like(self._is_new)

    def _begin_episodes(self, env_ids: np.ndarray) -> None:
        self.source.reset(self.environment, env_ids, self._rng)
        self._exposure_steps[env_ids] = -1
        self._last_capture_steps[env_ids] = -1

    def _discard_frames(self) -> None:
        self._camera_delay.clear()

    def _capture_frames(self) -> None:
        """Takes the frames that are due and will arrive in time to be used, and sends them on their way."""
        is_due = self.steps % self.environment.task.steps_per_frame == 0
        env_ids = np.flatnonzero(is_due & (self.steps > self._last_capture_steps))
        self._last_capture_steps[env_ids] = self.steps[env_ids]
        delays = np.where(self.steps[env_ids] == 0, 0, self._sensors.frame_delays(env_ids))
        will_arrive = (delays != DROPPED) & (self.steps[env_ids] + delays <= self._episode_lengths[env_ids])
        env_ids = env_ids[will_arrive]
        delays = delays[will_arrive]
        if len(env_ids) == 0:
            return

        captures = self.source.capture(self.environment, env_ids, self._rng)
        for delay in np.unique(delays).tolist():
            has_delay = delays == delay
            ids = env_ids[has_delay]
            delayed = _DelayedCaptures(ids, self.episode_numbers[ids], self.steps[ids], _select(captures, has_delay))
            self._camera_delay.send(delayed, delay)

    def _deliver_frames(self) -> None:
        arrivals = self._camera_delay.receive()
        if not arrivals:
            return
        if self._held:
            self._held = [{name: values.copy() for name, values in held.items()} for held in self._held]
        else:  # The first arrival holds the first frames of all the environments.
            self._held = arrivals[0].captures
        for env_ids, episode_numbers, exposure_steps, captures in arrivals:
            # A frame may have been overtaken by a later one, or be from before a reset.
            is_current = episode_numbers == self.episode_numbers[env_ids]
            is_news = is_current & (exposure_steps > self._exposure_steps[env_ids])
            ids = env_ids[is_news]
            self._exposure_steps[ids] = exposure_steps[is_news]
            self._is_new[ids] = True
            for held, capture in zip(self._held, _select(captures, is_news), strict=True):
                for name, values in capture.items():
                    held[name][ids] = values


class PixelEpisodes(CameraEpisodes):
    """`CameraEpisodes` on rendered frames. `inputs` are those of a pixel policy.onnx, without its `state`.

    With an `encoder`, each frame is encoded once. With `part_poses`, episodes also take the renderer's backgrounds in
    turn, so that a photo and the pose of the part in it stay together.
    """

    def __init__(
        self,
        environment: Environment,
        renderer: BatchRenderer,
        randomizer: Randomizer,
        rng: np.random.Generator,
        *,
        encoder: "VisuomotorEncoder | None" = None,
        shuffled: bool = False,
        part_poses: np.ndarray | None = None,
    ) -> None:
        self.renderer = renderer
        encode = None if encoder is None else partial(encode_frames, encoder)
        # Only training has an encoder here. Scoring uses the held-out camera, whose depth has faults of its own.
        reads_depth = encoder is not None and (encoder.spec.inputs != "rgb" or renderer.workcell.config.sensors.depth)
        source = RenderedFrames(renderer, encode, None if part_poses is None else self, noisy_depth=reads_depth)
        super().__init__(environment, source, randomizer, rng, shuffled=shuffled, part_poses=part_poses)

    @property
    def frames(self) -> list[np.ndarray]:
        """For each camera, (N, H, W, 3) uint8 RGB."""
        return [capture["rgb"] for capture in self.latest]

    @property
    def depths(self) -> list[np.ndarray]:
        """For each camera, (N, H, W) float32 metres."""
        return [capture["depth"] for capture in self.latest]

    @property
    def encodings(self) -> list["Encoding"]:
        """For each camera, the encoder's outputs for `frames`, on the CPU."""
        import torch

        from perception.encoder.visuomotor import Encoding

        return [Encoding(*(torch.from_numpy(capture[name]) for name in Encoding._fields)) for capture in self.latest]

    def sense(self) -> None:
        super().sense()
        for index, frames in enumerate(self.frames):
            self.inputs[image_input(index)] = frames


class RenderedFrames:
    """A `FrameSource` whose captures have `rgb` and `depth`.

    Args:
        renderer: Draws them.
        encode: Takes those two and the camera's index, and returns more for the capture.
        numbered_by: The loop whose episode numbers choose the backgrounds. Without it, they are random.
        noisy_depth: Whether to add the default depth noise of an encoder's training.
    """

    def __init__(
        self,
        renderer: BatchRenderer,
        encode: Callable[[np.ndarray, np.ndarray, int], Capture] | None = None,
        numbered_by: EpisodeLoop | None = None,
        noisy_depth: bool = False,
    ) -> None:
        self._noisy_depth = noisy_depth
        self._renderer = renderer
        self._encode = encode
        self._numbered_by = numbered_by

    def reset(self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator) -> None:
        dynamics = environment.dynamics
        hand_eye_errors = np.hstack([dynamics["hand_eye_shift"], dynamics["hand_eye_turn"]])[env_ids]
        background_ids = None if self._numbered_by is None else self._numbered_by.episode_numbers[env_ids]
        self._renderer.reset(env_ids, environment.base_from_part[env_ids], rng, background_ids, hand_eye_errors)

    def capture(self, environment: Environment, env_ids: np.ndarray, rng: np.random.Generator) -> list[Capture]:
        poses = poses_of(environment, env_ids)
        captures = []
        for index in range(len(self._renderer.cameras)):
            images = self._renderer.render_poses(env_ids, poses, index)
            depths = images.depth
            if self._noisy_depth:
                focal = self._renderer.cameras[index].camera.fx
                depths = np.array([sense_depth(depth, focal, DepthNoiseConfig(), rng) for depth in depths])
            capture = {"rgb": images.rgb, "depth": depths}
            if self._encode is not None:
                capture |= self._encode(images.rgb, depths, index)
            captures.append(capture)
        return captures


def image_input(camera_index: int) -> str:
    """The name of a camera's frames among a policy's inputs."""
    return f"images_{camera_index}" if camera_index else "images"


def frame_batches(rgb: np.ndarray, on_cpu: bool) -> list[slice]:
    """Splits frames (n, H, W, 3) into the batches that a network runs fastest."""
    count, height, width, _ = rgb.shape
    batch_size = max(1, _PIXELS_PER_CPU_BATCH // (height * width)) if on_cpu else count
    return [slice(start, start + batch_size) for start in range(0, count, batch_size)]


def encode_frames(encoder: "VisuomotorEncoder", rgb: np.ndarray, depth: np.ndarray, camera_index: int) -> Capture:
    """The fields of the `Encoding` of frames (n, H, W, 3) and their depth (n, H, W), in batches for the device."""
    import torch

    device = next(encoder.parameters()).device
    encodings = []
    with torch.no_grad():
        for batch in frame_batches(rgb, on_cpu=device.type == "cpu"):
            depths = None if encoder.spec.inputs == "rgb" else torch.from_numpy(depth[batch]).to(device)
            encodings.append(encoder.encode(torch.from_numpy(rgb[batch]).to(device), depths, camera_index))
    return {
        name: torch.cat([getattr(encoding, name) for encoding in encodings]).cpu().numpy()
        for name in encodings[0]._fields
    }


def _select(captures: list[Capture], is_chosen: np.ndarray) -> list[Capture]:
    if is_chosen.all():
        return captures
    return [{name: values[is_chosen] for name, values in capture.items()} for capture in captures]
