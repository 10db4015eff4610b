"""`sim2real ros` and `--driver ros2`, against nodes that use real rclpy."""

import csv
import shutil
import sysconfig

import cv2
import numpy as np
import pytest

from perception.formats.cameras import read_camera
from perception.formats.files import read_json
from perception.formats.images import list_images

POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
PATIENT_LIMITS = ["--limit", "frame_age=9", "--limit", "timeout=30", "--option", "max_age=5"]


def test_without_ros_the_message_says_what_to_source(run, mistake):
    assert "Source its setup.bash" in mistake("ros", run)


@pytest.fixture
def publish_photos(run, run_with_ros, tmp_path):
    """Shows photos to `sim2real ros`. Returns what it printed, its exit status, and its answer to each."""

    def call(photos, camera_file, *options):
        bgr = [cv2.imread(str(photo)) for photo in photos]
        np.savez(tmp_path / "frames.npz", bgr=bgr, matrix=read_camera(camera_file).matrix)
        printed = run_with_ros("camera_node.py", "ros", run, *options)
        answers = read_json(tmp_path / "answers.json")
        return printed, answers["status"], answers["frames"]

    return call


@pytest.fixture
def rendered_photos(run):
    return list_images(run / "stand_in/test/000000/rgb")[:2], run / "stand_in/camera.json"


@pytest.fixture
def desk_photos(shared):
    return list_images(shared / "real/desk/unlabelled")[:4], shared / "real/desk/camera.json"


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("source", "topic"),
    [
        pytest.param("desk_photos", "/camera/color/image_raw", marks=pytest.mark.real),
        ("rendered_photos", "/camera/color/image_raw/compressed"),
    ],
)
def test_the_published_poses_are_those_of_predict(source, topic, run, publish_photos, sim2real, request, tmp_path):
    photos, camera_file = request.getfixturevalue(source)
    (tmp_path / "photos").mkdir()
    for photo in photos:
        shutil.copy(photo, tmp_path / "photos")
    table = tmp_path / "poses.csv"
    # The demo's part is not on the desk, so there its best guesses are compared.
    lenient = ["--min-confidence", 0]
    sim2real("predict", run / "encoder.onnx", tmp_path / "photos", "--camera", camera_file, "--poses", table, *lenient)
    rows = {row["file"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert len(rows) >= 2

    _, status, answers = publish_photos(photos, camera_file, "--image", topic, *lenient)

    assert status == 0
    for photo, answer in zip(photos, answers, strict=True):
        assert answer["header"] == [123456789, "camera_optical"]
        assert answer["count"] == (photo.name in rows)
        if answer["count"]:
            assert answer["pose"] == pytest.approx([float(rows[photo.name][key]) for key in POSE_COLUMNS], abs=1e-6)
            assert answer["part"] == answer["pose"]


@pytest.mark.e2e
def test_the_tracker_follows_the_part(publish_photos, rendered_photos):
    (photo, _), camera_file = rendered_photos
    _, _, (first, second) = publish_photos([photo, photo], camera_file, "--track")
    assert 0 < np.linalg.norm(np.subtract(first["pose"], second["pose"])[:3]) < 0.03


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--depth", "/camera/depth"], "Give depth that is aligned"),
        (["--image", "/camera/color/camera_info"], "Those of its kind are /camera/color/image_raw"),
    ],
)
def test_a_wrong_topic_ends_the_node_with_the_cause(options, message, publish_photos, rendered_photos):
    printed, status, answers = publish_photos(*rendered_photos, *options)
    assert message in printed
    assert (status, answers) == (2, [])


@pytest.fixture
def deploy(run, true_rig, run_with_ros, tmp_path):
    """Runs the demo's policy on the simulated arm. Returns what was printed, and the arm's own record."""

    def call(command_type, *options):
        command = ["deploy", run, "--driver", "ros2", "--option", "command=/controller", "--rig", true_rig]
        arm = [sysconfig.get_path("purelib"), run / "policy.onnx", command_type]
        printed = run_with_ros("arm_node.py", *arm, *command, *PATIENT_LIMITS, "--out", "out", *options)
        return printed, read_json(tmp_path / "arm.json")

    return call


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("command_type", "options"),
    [("trajectory", []), ("state", []), ("array", ["--option", "joints=elbow,pan,shoulder,wrist"])],
)
def test_a_policy_moves_a_simulated_arm_to_the_part_and_back(command_type, options, deploy):
    printed, arm = deploy(command_type, "--move", "--seconds", 4, *options)
    assert arm["status"] == 0, printed
    misses = arm["misses"]
    assert misses[0] > 0.1
    assert min(misses) < 0.03
    assert misses[-1] == pytest.approx(misses[0], abs=0.02)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("options", "message"), [(["--seconds", 1], "dry run"), (["--move"], "do not name their joints")]
)
def test_nothing_is_sent_in_a_dry_run_or_in_an_order_that_is_guessed(options, message, deploy):
    printed, arm = deploy("array", *options)
    assert message in printed
    assert arm["commands"] == 0
