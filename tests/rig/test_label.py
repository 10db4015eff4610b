"""`rig label`."""

import json
from dataclasses import replace

import numpy as np

from perception.formats.bop import read_targets
from perception.formats.cameras import write_camera
from perception.formats.images import write_image
from perception.geometry.poses import invert, orbit, rigid
from perception.metrics.pose import pose_errors
from perception.render.boards import draw_board
from perception.render.held_out_camera import held_out_config, photograph, wood_textures
from perception.render.warp_renderer import WarpRenderer
from perception.rig.board import Boards
from perception.scene.assets import Assets
from perception.scene.layout import Layout
from perception.scene.sampler import Sampler

SQUARE_MM = 40
NUM_PHOTOS = 12


def photograph_part_on_board(workcell, camera, folder, rng):
    """Writes photos from all around and from two heights, and one without the board.

    Returns the true `camera_from_part` of those with the board.
    """
    board = Boards.with_square(SQUARE_MM / 1000).table
    world_from_board = rigid(np.diag([1.0, -1, -1]), board.centre * (-1, 1, 0))  # Face up, about the origin.
    world_from_part = workcell.place_part(rng, np.array([0.01, -0.02]))
    sampler = Sampler(held_out_config(), Assets([workcell.body], wood_textures(rng), None, camera))
    renderer = WarpRenderer(sampler.assets, sampler.capacity, batch=1)
    scene = sampler.sample_around(Layout([(0, world_from_part)]), camera, orbit(np.zeros(3), 1, 0, 1), rng, wall=False)
    without_clutter = replace(scene, shapes=scene.shapes[:1])

    true_poses = []
    for number in range(NUM_PHOTOS):
        azimuth = 2 * np.pi * number / NUM_PHOTOS
        elevation = 1.1 if number % 3 == 0 else 0.7
        world_from_camera = orbit(rng.uniform(-0.02, 0.02, 3), 0.6, azimuth, elevation)
        camera_from_world = invert(world_from_camera)
        (frame,) = renderer.draw([replace(without_clutter, world_from_camera=world_from_camera)])
        with_board = draw_board(frame, board, camera_from_world @ world_from_board)
        write_image(folder / f"{number:02d}.jpg", photograph(with_board, rng))
        true_poses.append(camera_from_world @ world_from_part)
    write_image(folder / "no_board.jpg", frame.rgb)
    return true_poses


def test_labels_are_within_three_millimetres(run, workcell, webcam, sim2real, mistake, rng, tmp_path):
    true_poses = photograph_part_on_board(workcell, webcam, tmp_path / "photos", rng)
    write_camera(tmp_path / "camera.json", webcam)
    out = tmp_path / "out"
    command = ["rig", "label", run / "encoder.onnx", tmp_path / "photos", "--rig", tmp_path, "--out", out]

    printed = sim2real(*command, "--square-mm", SQUARE_MM, "--json", tmp_path / "result.json")

    assert "does not show in 1" in printed
    labels = read_targets(out / "test/000000")
    for (label,), true_pose in zip(labels.values(), true_poses, strict=True):
        errors = pose_errors(label.camera_from_part, true_pose, workcell.part, webcam)
        assert errors.mssd * workcell.part.diameter < 0.003
    (placement,) = json.loads((tmp_path / "result.json").read_text())["placements"]
    assert 0 < placement["held_out_m"] < 0.003
    assert f"of {NUM_PHOTOS} targets" in sim2real("evaluate", run / "encoder.onnx", out / "test")
    assert "may hold labels" in mistake(*command)
