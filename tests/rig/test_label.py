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
from perception.render.warp_backend import WarpRenderer
from perception.rig.board import Boards
from perception.scene.assets import Assets
from perception.scene.layout import Layout
from perception.scene.sampler import Sampler


def test_labels_are_within_three_millimetres(run, workcell, webcam, sim2real, mistake, rng, tmp_path):
    board, pose = Boards.of(0.04).table, workcell.place_part(rng, np.array([0.01, -0.02]))
    lying = rigid(np.diag([1.0, -1, -1]), board.middle * (-1, 1, 0))
    sampler = Sampler(held_out_config(), Assets([workcell.body], wood_textures(rng), None, webcam))
    renderer, pose_source = WarpRenderer(sampler.assets, sampler.capacity, batch=1), []
    scene = sampler.around(Layout([(0, pose)]), webcam, orbit(np.zeros(3), 1, 0, 1), rng, wall=False)
    for number in range(12):
        pose_source.append(orbit(rng.uniform(-0.02, 0.02, 3), 0.6, number * np.pi / 6, 0.7 + 0.4 * (number % 3 == 0)))
        (frame,) = renderer.draw([replace(scene, shapes=scene.shapes[:1], world_from_camera=pose_source[-1])])
        write_image(
            tmp_path / f"photos/{number:02d}.jpg",
            photograph(draw_board(frame, board, invert(pose_source[-1]) @ lying), rng),
        )
    write_image(tmp_path / "photos/no_board.jpg", frame.rgb)
    write_camera(tmp_path / "camera.json", webcam)
    command = "rig", "label", run / "encoder.onnx", tmp_path / "photos", "--rig", tmp_path, "--out", tmp_path / "out"
    printed = sim2real(*command, "--square-mm", 40, "--json", tmp_path / "j")
    assert "does not show in 1" in printed
    labels = read_targets(tmp_path / "out/test/000000")
    for (label,), eye in zip(labels.values(), pose_source, strict=True):
        assert (
            pose_errors(label.camera_from_part, invert(eye) @ pose, workcell.part, webcam).mssd * workcell.part.diameter
            < 0.003
        )
    assert 0 < json.loads((tmp_path / "j").read_text())["placements"][0]["held_out_m"] < 0.003
    assert "of 12 targets" in sim2real("evaluate", run / "encoder.onnx", tmp_path / "out/test")
    assert "may hold labels" in mistake(*command)
