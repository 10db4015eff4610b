"""Adapts a visuomotor encoder to episodes from a camera that is not where the workcell says. All is simulated.

The episodes are the held-out simulated camera's, with held-out dynamics. It resumes when stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lift import cube
from scipy.spatial.transform import Rotation

from perception.data.frames import keypoints_in_view
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.evaluate.record import noisy_expert, record_batch
from perception.formats.calibrations import read_calibration
from perception.formats.checkpoints import read_checkpoint
from perception.formats.dataset import Dataset
from perception.formats.lerobot.writer import LeRobotWriter, lerobot_units
from perception.formats.meshes import write_models
from perception.geometry.poses import invert, rigid
from perception.render.config import RenderConfig
from perception.robot.config import WorkcellConfig
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.pixel_dataset import read_dataset_workcell, render_workcell_dataset
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.robot.envs.workcell_frames import WorkcellFrames
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import RandomizationConfig, Ranges
from perception.robot.sim.randomizer import Randomizer
from perception.robot.sim.world import random_directions
from perception.robot.tasks import Task
from perception.robot.tasks.lift import Lift
from perception.scene.config import PixelRanges, SceneConfig
from perception.training.cli import run_command

CONFIG = Path(__file__).parents[2] / "configs/kinematics.yaml"
_SHIFT = 0.04  # Metres.
_TURN = np.radians(4)
_EPISODES = 20
_TEST_FRAMES = 200
_DYNAMICS = Ranges(
    action_delay=(0.14, 0.18),
    backlash=(0.005, 0.01),
    camera_delay=(0.05, 0.05),
    hand_eye_shift=(0.0, 0.0),
    hand_eye_turn=(0.0, 0.0),
)


def held_out_scene(seed: int, width: int) -> SceneConfig:
    pixels = PixelRanges(width=width, appearance="held_out", room_seed=seed)
    return SceneConfig(pixels=replace(pixels, camera_shift=0.0, camera_turn_deg=0.0, focal_error=0.0))


def with_moved_camera(workcell: Workcell, seed: int) -> Workcell:
    shift, axis = random_directions((2,), np.random.default_rng(seed))
    error = rigid(Rotation.from_rotvec(_TURN * axis).as_matrix(), _SHIFT * shift)
    return replace(workcell, mount_from_camera=workcell.mount_from_camera @ error)


def record(workcell: Workcell, task: Task, seed: int, out: Path) -> None:
    arm = workcell.arm
    units = lerobot_units(arm.joint_names, arm.limits, (arm.units != 1).tolist())
    writer = LeRobotWriter(out, units, task.control_hz, task.name, {"simulated": True})
    if writer.episode_count == _EPISODES:
        return
    rng = np.random.default_rng(seed)
    renderer = BatchRenderer(workcell, held_out_scene(seed, 320), _EPISODES, rng)
    randomizer = Randomizer(RandomizationConfig("fixed", _DYNAMICS), [])
    episodes = PixelEpisodes(
        Environment(workcell, replace(task, camera_hz=10.0), _EPISODES, rng), renderer, randomizer, rng
    )
    for episode in record_batch(episodes, noisy_expert(rng))[writer.episode_count :]:
        writer.add(episode)


def test_errors(checkpoint: Path, workcell: Workcell, task: Task, seed: int) -> list[float]:
    """The mean errors of the part and the tool where they are in view: in pixels, and then in centimetres."""
    config = RenderConfig(seed=1000 + seed, scene=held_out_scene(seed, 128))
    frames = WorkcellFrames(workcell, task, config).frames(range(_TEST_FRAMES))
    visible = [frame for frame in frames if frame.instances and frame.instances[0].visible.any()]
    with torch.no_grad():
        images = torch.from_numpy(np.stack([frame.rgb for frame in visible]))
        encoding = VisuomotorEncoder.rebuild(read_checkpoint(checkpoint)).encode(images)
    labels = [frame.workcell for frame in visible if frame.workcell]
    in_view = np.array([keypoints_in_view(label.keypoints[:, :2], images.shape[1:]) for label in labels])
    pixel_errors = np.linalg.norm(encoding.keypoints.numpy() - in_view, axis=2)
    offsets = encoding.points.numpy() - [label.state[:6].reshape(2, 3) for label in labels]
    position_errors = np.where(np.isnan(pixel_errors), np.nan, 100 * np.linalg.norm(offsets, axis=2))
    return [*np.nanmean(pixel_errors, axis=0), *np.nanmean(position_errors, axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", type=Path, help="so101_new_calib.xml")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="of the room and the camera's error")
    parser.add_argument("--frames", type=int, default=3000)
    parser.add_argument("--start-steps", type=int, default=600)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/bench_kinematics"))
    options = parser.parse_args()
    out = options.out

    def fit(name: str, steps: int, *flags: str) -> Path:
        data = [f"--data.synthetic={out / 'synthetic'}", "--data.batch_size=8"]
        run_command(["fit", *flags, *data, f"--trainer.max_steps={steps}", f"--trainer.default_root_dir={out / name}"])
        return out / name / "best.ckpt"

    config = RenderConfig(mesh=write_models(out / "cube", cube()), robot=options.robot)
    render_workcell_dataset(config, options.frames, out / "synthetic", WorkcellConfig(), Lift(), workers=1)
    nominal, task = read_dataset_workcell(Dataset(out / "synthetic"))
    assert task is not None
    start = fit("start", options.start_steps, "--data.real=null")

    rows = ["| Seed | Encoder | Part, px | Tool, px | Part, cm | Tool, cm |", "|---|---|---|---|---|---|"]
    for seed in options.seeds:
        workcell = with_moved_camera(nominal, seed)
        episodes = out / f"episodes_{seed}"
        record(workcell, task, seed, episodes)
        flags = [f"--data.real={episodes}", f"--model.start_from={start}", "--data.photos.pseudo_label_rounds=[0, 0.5]"]
        flags += ["--model.learning_rate=1e-3", "--model.head_learning_rate=3e-3"]
        checkpoints = {
            "kinematics": fit(f"kinematics_{seed}", options.steps, f"--config={CONFIG}", *flags),
            "default": fit(f"default_{seed}", options.steps, *flags),
            "source-only": start,
        }
        for name, checkpoint in checkpoints.items():
            errors = " | ".join(f"{error:.2f}" for error in test_errors(checkpoint, workcell, task, seed))
            rows.append(f"| {seed} | {name} | {errors} |")
        fitted = read_calibration(out / f"kinematics_{seed}/calibration.json").mount_from_camera
        error = invert(workcell.mount_from_camera) @ fitted
        degrees = np.degrees(Rotation.from_matrix(error[:3, :3]).magnitude())
        rows.append(f"| {seed} | The camera: {1000 * np.linalg.norm(error[:3, 3]):.1f} mm, {degrees:.2f} degrees |")
        print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
