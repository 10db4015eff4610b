"""Scores policy.onnx in simulation, with rendered frames and encoder.onnx in the loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest

from perception.console import track
from perception.errors import require
from perception.evaluate.overlay import overlay
from perception.formats.configs import build
from perception.formats.images import write_image
from perception.formats.models import decode_mesh, open_model
from perception.geometry.camera import Camera
from perception.geometry.drawing import contact_sheet, draw_caption
from perception.robot.arm import Arm
from perception.robot.cell import Cell, Stage
from perception.robot.environment import Environment
from perception.robot.reach import Reach
from perception.runtime.controller import Controller
from perception.runtime.estimate import Estimate
from perception.scene.description import Scene

Glimpse = tuple[np.ndarray, Estimate | None]


def _run_episode(
    world: Environment, controller: Controller, scene: Scene, look: Callable[[int], Glimpse], seed: list[int]
) -> tuple[float, list[Glimpse]]:
    """The final distance to the goal, and the frames that `look` gave with what was found in them."""
    world.reset(np.array([0]), scene.placed[0].world_from_mesh[None], np.random.default_rng(seed))
    controller.reset()
    seen: list[Glimpse] = []
    for step in range(world.task.steps):
        if step % world.task.steps_per_frame == 0:
            seen.append(look(len(seen)))
            controller.believe(seen[-1][1])
        targets = controller.act(dict(zip(world.arm.joint_names, world.joints[0], strict=True)))
        world.step(np.array([[targets[name] for name in world.arm.joint_names]]))
    return float(world.distance[0]), seen


def _summary(distances: list[float], tolerance: float) -> dict[str, Any]:
    test = binomtest(sum(distance < tolerance for distance in distances), len(distances))
    return {
        "success_percent": float(100 * test.statistic),
        "interval_95": [float(100 * bound) for bound in test.proportion_ci(method="wilson")],
        "median_distance_m": float(np.median(distances)),
    }


def score_policy(
    policy: Path, encoder: Path | None, episodes: int, seed: int = 0, overlays: Path | None = None, pictures: int = 20
) -> dict[str, Any]:
    """Runs each episode twice: on its own frames, and as a control on the frames of another episode."""
    require(episodes >= 2, f"--episodes is {episodes}. The control needs at least 2.")
    metadata = open_model(policy, "policy")[1]
    beside = policy.with_name("encoder.onnx")
    encoder = encoder or (beside if beside.is_file() else Path(metadata["encoder"]))
    require(encoder.is_file(), f"The policy's encoder, {encoder}, is missing. Give it with --encoder.")
    mesh, task, arm = decode_mesh(metadata["mesh"]), build(Reach, metadata["task_config"], str(policy)), Arm()
    cell = Cell.around(mesh.part, build(Camera, metadata["camera"], str(policy)))
    controller = Controller(encoder, policy, cell.camera, cell.base_from_camera)
    rng = np.random.default_rng([seed, 4])
    stage, world = Stage(mesh, cell, arm, None, rng), Environment(arm, task, mesh.part, 1)
    scenes = [stage.dress(stage.place_part(rng), rng) for _ in range(episodes)]
    own, swapped = [], []
    for index, scene in track(enumerate(scenes), "Running episodes", episodes):

        def film(_: int, scene: Scene = scene) -> Glimpse:
            rgb = stage.film(scene, world.joints[0], rng).rgb
            return rgb, controller.locator.locate(rgb, cell.camera)

        distance, seen = _run_episode(world, controller, scene, film, [seed, 5, index])
        own.append(distance)
        if overlays and index < pictures:
            last = stage.film(scene, world.joints[0], rng).rgb
            draw_caption(last, f"ends {distance * 100:.1f} cm from the goal")
            strip = [*(overlay(rgb, cell.camera, mesh.part, estimate) for rgb, estimate in seen[:3]), last]
            sheet = contact_sheet(strip, len(strip), cell.camera.width, cell.camera.height)
            write_image(overlays / f"{index:06d}.jpg", sheet)
        other = (index + 1) % episodes
        swapped.append(_run_episode(world, controller, scenes[other], seen.__getitem__, [seed, 5, other])[0])
    return {
        "task": metadata["task"],
        "camera": "simulated stand-in",
        "episodes": episodes,
        "tolerance_m": task.tolerance,
        "camera_hz": task.camera_hz,
        **_summary(own, task.tolerance),
        "with_other_episodes_frames": _summary(swapped, task.tolerance),
    }
