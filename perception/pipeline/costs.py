"""The seconds that each piece of a run's work is expected to take, from this machine's measured speeds."""

import math
from dataclasses import dataclass

from perception.machine import cores
from perception.pipeline import pixel_counts
from perception.pipeline.domain_gap import GAP_IMAGES
from perception.pipeline.folder import RunFolder
from perception.pipeline.speed_probe import Speeds
from perception.policy.config import PolicyConfig, PPOConfig
from perception.render.warp_renderer import cuda_devices
from perception.robot.model.workcell import Workcell

# The costs of what the probe does not time, in units of `Speeds.image`.
_TORCH_POSE_COST = 26
_ONNX_POSE_COST = 13
_PPO_ITERATION_COST = 30
_EXPORT_COST = 1400
_CALIBRATION_COST = 1200
_GAP_IMAGE_COST = 5
_TORCH_FRAME_COST = 0.4
_ONNX_FRAME_COST = 0.4
_PIXEL_ITERATION_COST = 18  # The same work as `_PPO_ITERATION_COST`, against a whole frame, which is a larger unit.
_PIXEL_EXPORT_COST = 400
_GAP_FRAME_COST = 4

_ROUND_WITH_SCORING = 1.4  # A pseudo-labelling round with its label-free score, against the round alone.
_FRAMES_PER_SCORED_PHOTO = 8  # The label-free score of a visuomotor encoder runs it on several copies of a photo.
_WORKCELL_PIXEL = 1.1  # Against a pixel of a training crop: it also goes through the simulated camera's sensor.
_HELD_OUT_FRAME = 2.5  # Against a frame of the dataset: the held-out camera draws it larger, and then reduces it.
_WORKER_EFFICIENCY = 0.85
_SWEEP_POINTS = 110


@dataclass(frozen=True)
class Costs:
    """All in seconds."""

    frame: float
    """For one frame of the dataset, with every worker rendering."""
    round_per_photo: float
    """For each photo in a pseudo-labelling round."""
    scoring_per_photo: float
    """For each photo, once the encoder is trained."""
    after_encoder: float
    """For exporting and scoring the encoder, whatever the counts are."""
    policy_iteration: float
    """For each of `counts.policy_iterations`."""
    policy_overhead: float
    """For the rest of the policy's training, and its export."""
    episode: float
    """For scoring the policy on one episode, with its control."""
    sweep_per_env: float
    """For one environment, through all points of the dynamics sweep."""


def estimate_costs(run: RunFolder, policy: PolicyConfig, speeds: Speeds, workcell: Workcell) -> Costs:
    """`policy` is the run's policy config at its full counts."""
    estimate = _pixel_costs if run.config.reads_pixels else _pose_costs
    return estimate(run, policy, speeds, workcell)


def _pose_costs(run: RunFolder, policy: PolicyConfig, speeds: Speeds, workcell: Workcell) -> Costs:
    task = policy.task
    pose_seconds = _ONNX_POSE_COST * speeds.image
    camera_pixels = workcell.camera.width * workcell.camera.height
    observation_seconds = speeds.pixel * _WORKCELL_PIXEL * camera_pixels + pose_seconds
    episode_seconds = math.ceil(task.steps / task.steps_per_frame) * observation_seconds
    iteration_seconds = _PPO_ITERATION_COST * speeds.image * policy.ppo.num_envs / PPOConfig.num_envs
    if task.touches_part or policy.workcell.robot:
        iteration_seconds += _simulation_seconds(policy, speeds)

    policy_overhead = _imitation_iterations(policy) * iteration_seconds + _EXPORT_COST * speeds.image
    policy_overhead += policy.perception_noise_frames * observation_seconds
    if policy.in_loop.encoder != "none":
        policy_overhead += policy.in_loop.iterations * policy.in_loop.episodes * episode_seconds
    poses_per_photo = 2.2 if run.simulated else 1.2  # A simulated run also scores a labelled scene.
    return Costs(
        frame=speeds.frame or speeds.pixel * run.config.render.scene.view.size**2 / _workers(),
        round_per_photo=_ROUND_WITH_SCORING * _TORCH_POSE_COST * speeds.image,
        scoring_per_photo=poses_per_photo * pose_seconds + _GAP_IMAGE_COST * speeds.image,
        after_encoder=(_CALIBRATION_COST + _EXPORT_COST + GAP_IMAGES * _GAP_IMAGE_COST) * speeds.image,
        policy_iteration=iteration_seconds,
        policy_overhead=policy_overhead,
        episode=episode_seconds,
        sweep_per_env=_SWEEP_POINTS * task.steps * speeds.env_step,
    )


def _pixel_costs(run: RunFolder, policy: PolicyConfig, speeds: Speeds, workcell: Workcell) -> Costs:
    task = policy.task
    num_cameras = len(workcell.cameras)
    render_seconds = speeds.pixel * run.config.render.scene.pixels.width**2
    held_out_render_seconds = _HELD_OUT_FRAME * render_seconds
    onnx_seconds = _ONNX_FRAME_COST * speeds.image
    torch_seconds = _TORCH_FRAME_COST * speeds.image

    # Every stage of a pixel policy's training is scaled with `counts.policy_iterations`.
    iterations = policy.iterations + _imitation_iterations(policy)
    training_seconds = iterations * (_PIXEL_ITERATION_COST * speeds.image + _simulation_seconds(policy, speeds))
    training_seconds += num_cameras * policy.rendered_frames * (render_seconds + torch_seconds)
    # The ONNX file encodes its frames at every control step.
    step_seconds = num_cameras * (held_out_render_seconds / task.steps_per_frame + onnx_seconds) + speeds.env_step
    held_out_seconds = pixel_counts.HELD_OUT_FRAMES * (held_out_render_seconds + onnx_seconds)
    return Costs(
        frame=speeds.frame or render_seconds / _workers(),
        round_per_photo=_FRAMES_PER_SCORED_PHOTO * torch_seconds,
        scoring_per_photo=onnx_seconds + _GAP_FRAME_COST * speeds.image,
        after_encoder=(_PIXEL_EXPORT_COST + GAP_IMAGES * _GAP_FRAME_COST) * speeds.image + held_out_seconds,
        policy_iteration=training_seconds / policy.iterations,
        policy_overhead=2 * _PIXEL_EXPORT_COST * speeds.image,
        episode=2 * task.steps * step_seconds,
        sweep_per_env=0.0,
    )


def _workers() -> float:
    return cuda_devices() or max(1.0, cores() * _WORKER_EFFICIENCY)


def _simulation_seconds(policy: PolicyConfig, speeds: Speeds) -> float:
    """For the physics of one iteration of PPO or DAgger."""
    return policy.ppo.num_envs * policy.ppo.num_steps_per_env * (speeds.training_env_step or speeds.env_step)


def _imitation_iterations(policy: PolicyConfig) -> int:
    """Those that come before the policy's own PPO, a privileged teacher's included."""
    distil = policy.distil
    if distil.teacher == "privileged":
        return 2 * distil.iterations + distil.teacher_iterations
    return 0 if distil.teacher == "none" else distil.iterations
