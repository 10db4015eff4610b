"""`place`, and the example of a user's own task, through every stage, from poses and from pixels."""

import shutil
import sys
from pathlib import Path

import pytest

from perception.formats.files import read_json
from perception.report.schema import read_metrics

pytestmark = pytest.mark.e2e

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY_PIXEL_DEMO = [
    "demo",
    "--observation=pixels",
    "--set=counts={frames: 48, steps: 8, photos: 4, policy_iterations: 2, episodes: 2}",
    "--set=render.scene={pixels: {width: 64}, materials: {texture_count: 4}}",
    "--set=fit.model.network={backbone: test_resnet, pretrained: false, width: 16}",
    "--set=fit.data={batch_size: 4, photos: {pseudo_label_rounds: [0.3]}}",
    "--set=policy={ppo: {num_envs: 8}, pixels: {num_envs: 4, num_steps_per_env: 10}, videos: 0}",
]
BRIEF_TRAINING = ["--set=policy.distil.iterations=2", "--set=policy.task.seconds=6"]


@pytest.fixture(autouse=True)
def folder_with_the_example(tmp_path, monkeypatch):
    shutil.copy(EXAMPLES / "push_task.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("push_task", None)


@pytest.mark.parametrize("observation", ["pose", "pixels"])
@pytest.mark.parametrize("task", ["place", "push_task:Push"])
def test_a_task_is_trained_exported_and_scored(task, observation, tiny_demo_arguments, sim2real):
    demo = TINY_PIXEL_DEMO if observation == "pixels" else tiny_demo_arguments
    sim2real(*demo, *BRIEF_TRAINING, "--task", task, "--out", "run")

    assert read_metrics(Path("run/metrics.json"))["policy"]["task"] == task
    assert "leaves the part" in Path("run/report.html").read_text()
    sim2real("evaluate", "run/policy.onnx", task, "--episodes=2", "--no-sweep", "--runtime", "--json", "scores.json")
    assert read_json(Path("scores.json"))["runtime"]["safety_stops"] == {}
