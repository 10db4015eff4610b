from dataclasses import replace

import cv2
import numpy as np
import pytest

from perception.evaluate.rollout import RolloutRunner
from perception.evaluate.runtime_episodes import score_through_runtime
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.sweep import plot_sweep, sweep_policy
from perception.formats.files import read_json
from perception.runtime.control.controller import PoseObservation


@pytest.fixture(scope="module")
def sweep(run):
    return sweep_policy(run / "policy.onnx", episodes=12, seed=0)


@pytest.mark.e2e
def test_a_policy_is_scored_on_its_task_with_pictures_a_video_and_a_sweep(run, sim2real, tmp_path):
    scores_file = tmp_path / "scores.json"

    sim2real("evaluate", run / "policy.onnx", "reach", "--episodes", 2, "--overlay", tmp_path, "--json", scores_file)

    scores = read_json(scores_file)
    assert scores["episodes"] == 2
    assert scores["median_distance_m"] < 0.03 < scores["with_other_episodes_frames"]["median_distance_m"]
    assert len(list(tmp_path.glob("*.jpg"))) == 2
    video = cv2.VideoCapture(str(tmp_path / "episodes.mp4"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 2 * 24
    assert (tmp_path / "sweep.png").is_file()
    assert scores["sweep"]["episodes"] == 2


def test_a_policy_is_refused_on_another_task(run, mistake):
    assert "policy for reach" in mistake("evaluate", run / "policy.onnx", "lift")


@pytest.mark.parametrize("delay_steps", [0, 3])
def test_pose_observations_reach_the_controller_after_the_camera_delay(delay_steps, run, rng, monkeypatch):
    policy = StoredPolicy(run / "policy.onnx")
    task = policy.task
    delay_seconds = delay_steps / task.control_hz
    policy.ranges = replace(policy.ranges, camera_delay=(delay_seconds, delay_seconds))
    controller = policy.controller(None)
    finished_steps = []
    arrival_steps = []
    monkeypatch.setattr(controller, "update_held_pose", lambda _: arrival_steps.append(len(finished_steps)))

    def observe(frame_index, joints):
        return PoseObservation(None, np.eye(4))

    RolloutRunner(policy, controller, rng).run(policy.workcell.place_part(rng), observe, finished_steps.append)

    assert arrival_steps == list(range(delay_steps, task.steps, task.steps_per_frame))


def test_the_sweep_shows_that_a_nominal_policy_fails_with_a_wrong_hand_eye_calibration(sweep):
    assert sweep["parameters"]["hand_eye_turn"]["breaks_above"] > 0.02
    assert sweep["parameters"]["joint_resolution"]["breaks_above"] is None


def test_the_sweep_stores_the_released_parameter_names_and_plots_the_current_ones(sweep, run):
    released_sweep = read_json(run / "metrics.json")["sweep"]
    assert list(sweep["parameters"]) == list(released_sweep["parameters"])

    titles = [axes.get_title() for axes in plot_sweep(sweep).axes]
    assert "kp" in titles
    assert "gain" not in titles


@pytest.mark.e2e
def test_a_policy_is_scored_in_pybullet_and_through_the_runtime(run, sim2real, tmp_path):
    options = ["--episodes", 2, "--simulator", "pybullet", "--runtime", "--json", tmp_path / "scores.json"]
    assert "In PyBullet" in sim2real("evaluate", run / "policy.onnx", "reach", *options)

    scores = read_json(tmp_path / "scores.json")
    distances = [part["median_distance_m"] for part in (scores, scores["in_mujoco"], scores["runtime"])]
    assert max(distances) < 0.03
    assert len(set(distances)) == 3


def test_a_safety_stop_is_counted_with_its_message(scripted_pixel_policy, workcell):
    policy = StoredPolicy(scripted_pixel_policy(workcell, [np.full(4, np.nan)], seconds=1.5))
    scores = score_through_runtime(policy, None, episodes=2, seed=0)
    ((message, count),) = scores["safety_stops"].items()
    assert "targets are not numbers" in message
    assert count == 2
    assert scores["held_percent"] == 100


@pytest.mark.parametrize(
    ("model", "target", "option", "message"),
    [
        ("policy.onnx", "reach", "--robot=arm.urdf", "Add --simulator pybullet"),
        ("encoder.onnx", "scene", "--runtime", "are for a policy"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(model, target, option, message, run, mistake):
    assert message in mistake("evaluate", run / model, target, option)
