"""`evaluate` of pixel policies, with scripted ONNX files whose success is known."""

import json

import numpy as np
import pytest

from perception.evaluate import pixel_episodes
from perception.formats.images import write_image
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.tasks.reach import Reach

CENTRES = np.array([[0.3, -0.12, 0.04], [0.4, 0.0, 0.04], [0.3, 0.12, 0.04]])


@pytest.fixture(scope="module")
def policy(scripted_pixel_policy, workcell):
    """It reaches for the row of CENTRES that the top left pixel's green names."""
    goals = CENTRES + Reach().goal_offset(workcell.part)
    targets = [workcell.arm.solve(goal, downwards=False).joints for goal in goals]
    return scripted_pixel_policy(workcell, targets, CENTRES, seconds=1.0)


@pytest.fixture
def photos(tmp_path):
    rows = ["file,part_x,part_y,part_z"]
    for index, centre in enumerate(CENTRES):
        write_image(tmp_path / f"photos/{index}.png", np.full((72, 96, 3), (255, index, 0), np.uint8))
        rows.append(f"{index}.png,{','.join(map(str, centre))}")
    (tmp_path / "photos/labels.csv").write_text("\n".join(rows))
    return tmp_path / "photos"


def test_replay_pairs_each_photo_with_its_label_and_the_control_never_does(policy, photos, sim2real, tmp_path):
    printed = sim2real("evaluate", policy, photos, "--json", tmp_path / "scores.json", "--overlay", tmp_path / "out")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["success_percent"] == 100
    assert scores["with_photos_shuffled"]["success_percent"] == 0
    assert "100% of 3 photos" in printed
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 3


def test_episodes_run_in_batches_and_the_control_gets_other_frames(policy, workcell, sim2real, tmp_path, monkeypatch):
    """The part lies at each of CENTRES in turn, and the renderer writes which into the pixel that the policy reads."""
    render = BatchRenderer.render
    init = pixel_episodes.PixelTrials.__init__
    part_poses = [np.eye(4) for _ in CENTRES]
    for pose, centre in zip(part_poses, CENTRES, strict=True):
        pose[:3, 3] = centre - workcell.part.centre

    def render_with_answer(self, env_ids, joints, base_from_part, *arguments):
        images = render(self, env_ids, joints, base_from_part, *arguments)
        centres = base_from_part[:, :3, :3] @ workcell.part.centre + base_from_part[:, :3, 3]
        images.rgb[:, 0, 0, 1] = np.linalg.norm(centres[:, None] - CENTRES, axis=2).argmin(axis=1)
        return images

    def init_with_poses(self, *arguments, **keywords):
        init(self, *arguments, **keywords | {"part_poses": part_poses})

    monkeypatch.setattr(BatchRenderer, "render", render_with_answer)
    monkeypatch.setattr(pixel_episodes.PixelTrials, "__init__", init_with_poses)
    monkeypatch.setattr(pixel_episodes, "_MAX_ENVS", 3)
    out = tmp_path / "out"
    sim2real("evaluate", policy, "reach", "--episodes", 5, "--json", tmp_path / "scores.json", "--overlay", out)

    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["episodes"] == 5
    assert scores["success_percent"] == 100
    assert scores["with_other_episodes_frames"]["success_percent"] == 0
    assert "sweep" not in scores
    assert (out / "000002.jpg").is_file()
    assert (out / "episodes.mp4").is_file()


def test_the_sweep_is_asked_for_and_tries_only_the_limits(
    scripted_pixel_policy, workcell, sim2real, tmp_path, monkeypatch
):
    policy = scripted_pixel_policy(workcell, [workcell.home], seconds=0.1)
    monkeypatch.setattr("perception.evaluate.sweep.active_parameters", lambda *_: ["kp", "push"])
    sim2real("evaluate", policy, "reach", "--episodes", 2, "--sweep", "--json", tmp_path / "scores.json")
    sweep = json.loads((tmp_path / "scores.json").read_text())["sweep"]
    assert sweep["sight"] == "rendered frames"
    assert {name: curve["values"] for name, curve in sweep["parameters"].items()} == {"gain": [0.1, 2], "push": [1.5]}


def test_mistakes_name_their_cause(policy, photos, scripted_pixel_policy, two_camera_workcell, run, mistake):
    assert "Leave --encoder out" in mistake("evaluate", policy, "reach", "--encoder", run / "encoder.onnx")
    assert "Give reach, or a folder with labels.csv" in mistake("evaluate", policy, "lift")
    two_camera_policy = scripted_pixel_policy(two_camera_workcell, [two_camera_workcell.home])
    assert "one fixed colour camera" in mistake("evaluate", two_camera_policy, photos)
    write_image(photos / "1.png", np.zeros((50, 50, 3), np.uint8))
    assert "1.png is 50x50" in mistake("evaluate", policy, photos)
    (photos / "labels.csv").write_text("file,part_x\n0.png,0.3\n")
    assert "lacks part_y, part_z" in mistake("evaluate", policy, photos)
