from dataclasses import replace

import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, rigid, transform
from perception.policy.train import check_reach
from perception.robot.arm import Arm
from perception.robot.cell import Cell
from perception.robot.environment import Environment
from perception.robot.reach import Reach
from perception.robot.sight import SightNoise

CAMERA = Camera.centred(1920, 1080, 1400.0)


def test_arms_follow_their_own_targets_and_reset_alone(mesh, rng):
    world = Environment(Arm(), Reach(), mesh.part, 3)
    world.reset(np.arange(3), np.tile(np.eye(4), (3, 1, 1)), rng)
    targets = world.arm.home + np.array([[0.5], [0.0], [-0.3]])
    for _ in range(30):
        world.step(targets)
    assert world.joints == pytest.approx(targets, abs=2e-3)
    world.reset(np.array([0]), np.eye(4)[None], rng)
    assert np.abs(world.joints[0] - world.arm.home).max() <= 0.25
    assert world.joints[1:] == pytest.approx(targets[1:], abs=2e-3)


def test_the_goal_is_above_the_parts_centre(mesh, rng):
    world = Environment(Arm(), Reach(start_spread=0), mesh.part, 1)
    world.reset(np.array([0]), rigid(translation=np.array([0.4, 0.1, 0]) - mesh.part.centre)[None], rng)
    pitches, lengths = np.cumsum(world.arm.home[1:]), [0.3, 0.28, 0.103]
    tool = [np.sin(pitches) @ lengths, 0, 0.18 + np.cos(pitches) @ lengths]
    assert world.to_goal[0] + tool == pytest.approx([0.4, 0.1, mesh.part.diameter / 2 + 0.02])


@pytest.mark.parametrize("diameter", [0.02, 0.13, 0.3])
def test_the_cell_keeps_parts_of_any_size_in_view_and_in_reach(diameter, mesh):
    part = replace(mesh.part, diameter=diameter)
    cell = Cell.around(part, CAMERA)
    corners = np.array([[x, y, diameter / 4] for x in cell.region[:, 0] for y in cell.region[:, 1]])
    pixels = cell.camera.project(transform(invert(cell.base_from_camera), corners))
    assert ((pixels > 0) & (pixels < (cell.camera.width, cell.camera.height))).all()
    check_reach(Arm(), Reach(), cell, part)


def test_a_part_too_large_for_the_arm_is_refused(mesh):
    part = replace(mesh.part, diameter=1.0)
    with pytest.raises(UserError, match="--task none"):
        check_reach(Arm(), Reach(), Cell.around(part, CAMERA), part)


def test_sight_noise_replays_measured_errors_and_misses(rng):
    noise = SightNoise(np.array([[0.01, 0, 0], [0, 0, 0]]), np.array([0.7, 0]))
    seen, confidence = noise.corrupt(np.tile(np.eye(4), (100, 1, 1)), rng)
    assert set(zip(seen[:, 0, 3], confidence, strict=True)) == {(0.01, 0.7), (-0.01, 0.7), (0, 0)}
