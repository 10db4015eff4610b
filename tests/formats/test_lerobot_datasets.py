import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from perception.data.photos import list_adaptation_photos
from perception.errors import UserError
from perception.formats.cameras import camera_among
from perception.formats.images import read_image
from perception.formats.lerobot.dataset import LeRobotDataset
from perception.formats.lerobot.frames import read_all_frames, read_episode_frames
from perception.formats.lerobot.joints import ArmChoice, read_arm_logs
from perception.formats.lerobot.writer import LeRobotWriter, RecordedEpisode, lerobot_units

REPOSITORY = Path(__file__).parents[2]
LEROBOT_PYTHON = REPOSITORY / ".venv-lerobot/bin/python"
JOINTS = ["shoulder_pan", "elbow_flex", "gripper"]
LIMITS = np.array([[-2, 2], [-1.7, 1.7], [-0.2, 1.7]])
RADIANS_PER_COUNT = 2 * np.pi / 4096
RANGES = np.array([2700, 2200, 1500])  # Counts.
FRAMES = 45


def frame_for(number, camera=0):
    """Its red tells it from its neighbours, and its blue which camera."""
    return np.full((65, 96, 3), (20 * (number % 13), 128, 200 * camera), np.uint8)


def assert_is_frame(rgb, number, camera=0, encodings=1):
    """Each lossy encoding moves a colour by a few levels."""
    assert np.abs(rgb.mean(axis=(0, 1)) - frame_for(number, camera)[0, 0]).max() <= 4 * encodings


def open_writer(folder):
    return LeRobotWriter(folder, lerobot_units(JOINTS, LIMITS, [False] * 3), 30, "reach", {"simulated": True})


@pytest.fixture
def written(tmp_path, rng):
    """Two episodes from two cameras. The second is added after opening the dataset again."""
    episodes = []
    for index, succeeded in enumerate([True, None]):
        positions, targets = rng.uniform(0, 1, (2, FRAMES, 3))
        frames = [[frame_for(index * FRAMES + row, camera) for row in range(FRAMES)] for camera in range(2)]
        episodes.append(RecordedEpisode(positions, targets, frames, succeeded))
        open_writer(tmp_path / "ours").add(episodes[-1])
    return tmp_path / "ours", episodes


def test_what_is_written_is_read_back(written):
    folder, episodes = written
    dataset = LeRobotDataset(folder)
    assert [episode.succeeded for episode in dataset.episodes] == [True, None]
    assert dataset.episodes[0].state[:, 0] == pytest.approx(np.degrees(episodes[0].positions[:, 0]), abs=1e-4)
    for log, episode in zip(read_arm_logs(dataset, JOINTS, ArmChoice()), episodes, strict=True):
        assert log.position == pytest.approx(episode.positions, abs=1e-6)
        assert log.command == pytest.approx(episode.targets, abs=1e-6)
    rows = np.array([1, 1, 2, 40])
    frames = read_episode_frames(dataset, dataset.choose_camera("camera_1"), dataset.episodes[1], rows)
    for row, rgb in zip(rows, frames, strict=True):
        assert_is_frame(rgb, FRAMES + row, camera=1)

    statistics = json.loads((folder / "meta/stats.json").read_text())["action"]
    actions = np.vstack([episode.action for episode in dataset.episodes])
    assert statistics["std"] == pytest.approx(actions.std(axis=0))
    assert statistics["count"] == [2 * FRAMES]


def test_a_dataset_gives_photos_of_the_camera_that_is_named(written, tmp_path, monkeypatch):
    folder, _ = written
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("perception.formats.recordings._MAX_EXTRACTED_FRAMES", 9)
    with pytest.raises(UserError, match="has the cameras camera_0, camera_1"):
        list_adaptation_photos(folder)
    source = Path(f"{folder}#camera_1")
    photos = list_adaptation_photos(source)
    assert len(photos) == 9
    assert_is_frame(read_image(photos[-1]), 80, camera=1)
    (folder / "camera.json").write_text("{}")
    assert camera_among(source) == folder / "camera.json"


def test_absent_and_damaged_files_are_named(written, capsys):
    folder, _ = written
    source = Path(f"{folder}#camera_0")
    first, second = sorted(folder.glob("videos/*camera_0/*/*.mp4"))
    second.unlink()
    assert len(list(read_all_frames(source))) == FRAMES
    assert "1 episodes" in capsys.readouterr().err
    first.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="git lfs pull"):
        list(read_all_frames(source))
    first.unlink()
    with pytest.raises(UserError, match="has no videos of"):
        list(read_all_frames(source))
    table = next(folder.glob("data/*/*.parquet"))
    table.write_bytes(table.read_bytes()[:-100])
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read_arm_logs(LeRobotDataset(folder), JOINTS, ArmChoice())
    with pytest.raises(UserError, match="another policy, arm or seed"):
        LeRobotWriter(folder, lerobot_units(JOINTS, LIMITS, [False] * 3), 30, "reach", {"simulated": False})


def write_version_2(folder, counts, units, prefixes=("",)):
    """One episode of readings that are `counts` (T, 3) from the middle, or for the gripper from closed."""
    per_count = {"degrees": [360 / 4095] * 2, "normalized": 200 / RANGES[:2]}[units]
    values = (counts * [*per_count, 100 / RANGES[2]]).astype(np.float32)
    values = np.hstack([values * (-1) ** arm for arm in range(len(prefixes))])
    names = {"motors": [f"{prefix}{joint}.pos" for prefix in prefixes for joint in JOINTS]}
    images = []
    for number in range(len(counts)):
        content = io.BytesIO()
        Image.fromarray(frame_for(number)).save(content, "PNG")
        images.append({"bytes": content.getvalue(), "path": None})
    rows = np.arange(len(counts))
    columns = {"action": list(values), "observation.state": list(values), "observation.images.top": images}
    columns |= {"timestamp": rows / 30, "frame_index": rows, "episode_index": 0 * rows}
    (folder / "data/chunk-000").mkdir(parents=True)
    parquet.write_table(pyarrow.table(columns), folder / "data/chunk-000/episode_000000.parquet")
    features = {key: {"dtype": "float32", "names": names} for key in ("action", "observation.state")}
    info = {
        "codebase_version": "v2.1",
        "fps": 30,
        "features": features | {"observation.images.top": {"dtype": "image"}},
    }
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info))
    calibration = {
        joint: {"range_min": 700, "range_max": 700 + int(size)} for joint, size in zip(JOINTS, RANGES, strict=True)
    }
    (folder / "arm.json").write_text(json.dumps(calibration))
    return LeRobotDataset(folder)


@pytest.fixture
def counts(rng):
    return np.column_stack([rng.integers(-900, 900, (FRAMES, 2)), 100 + np.arange(FRAMES)])


def expected_radians(counts):
    return counts * RADIANS_PER_COUNT + [0, 0, np.radians(-10)]


def test_degrees_are_recognized_and_a_calibration_that_contradicts_them_is_questioned(counts, tmp_path):
    dataset = write_version_2(tmp_path, counts, "degrees")
    calibration = tmp_path / "arm.json"
    for choice in (ArmChoice(), ArmChoice(units="degrees", calibration=calibration)):
        (log,) = read_arm_logs(dataset, JOINTS, choice)
        assert log.position == pytest.approx(expected_radians(counts), abs=1e-4)
    with pytest.raises(UserError, match="look like degrees"):
        read_arm_logs(dataset, JOINTS, ArmChoice(calibration=calibration))
    for number, rgb in read_all_frames(tmp_path, stride=20):
        assert_is_frame(rgb, number)


def test_normalized_readings_need_the_calibration(counts, tmp_path):
    dataset = write_version_2(tmp_path, counts, "normalized")
    with pytest.raises(UserError, match="does not state its joints' units"):
        read_arm_logs(dataset, JOINTS, ArmChoice())
    with pytest.raises(UserError, match="need the arm's ranges"):
        read_arm_logs(dataset, JOINTS, ArmChoice(units="normalized"))
    (log,) = read_arm_logs(dataset, JOINTS, ArmChoice(calibration=tmp_path / "arm.json"))
    assert log.position == pytest.approx(expected_radians(counts), abs=1e-6)


def test_one_of_two_arms_is_chosen(counts, tmp_path):
    dataset = write_version_2(tmp_path, counts, "degrees", prefixes=("left_", "right_"))
    (left,) = read_arm_logs(dataset, JOINTS, ArmChoice())
    (right,) = read_arm_logs(dataset, JOINTS, ArmChoice(arm="right"))
    assert left.command[:, 0] == pytest.approx(counts[:, 0] * RADIANS_PER_COUNT, abs=1e-6)
    assert right.command[:, 0] == pytest.approx(-left.command[:, 0])
    with pytest.raises(UserError, match="Choose among left, right"):
        read_arm_logs(dataset, JOINTS, ArmChoice(arm="third"))
    with pytest.raises(UserError, match="whose joints have those names"):
        read_arm_logs(dataset, ["joint1"], ArmChoice())


def test_version_2_has_a_video_for_each_episode(written):
    folder, _ = written
    for path in list(folder.glob("videos/*/*/*.mp4")):
        moved = folder / f"videos/chunk-000/{path.parents[1].name}/episode_{int(path.stem[-3:]):06d}.mp4"
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    info = json.loads((folder / "meta/info.json").read_text())
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info | {"codebase_version": "v2.1"}))
    frames = list(read_all_frames(Path(f"{folder}#camera_0"), stride=40))
    assert [number for number, _ in frames] == [0, 40, 80]
    for number, rgb in frames:
        assert_is_frame(rgb, number)


def test_no_change_to_the_metadata_ends_in_a_traceback(written, rng):
    folder, _ = written
    path = folder / "meta/info.json"
    original = path.read_text()
    replacements = [None, "", -1, 1e300, [], {}, [1], "../../{video_key}", "{episode_index.__class__}", True]
    refusals = 0
    for _ in range(150):
        info = json.loads(original)
        parents = [info, info["features"], info["features"]["action"], info["features"]["observation.images.camera_0"]]
        parent = parents[rng.integers(len(parents))]
        parent[str(rng.choice(list(parent)))] = replacements[rng.integers(len(replacements))]
        path.write_text(json.dumps(info))
        try:
            read_arm_logs(LeRobotDataset(folder), JOINTS, ArmChoice())
            next(read_all_frames(Path(f"{folder}#camera_0")))
        except UserError:
            refusals += 1
    assert 20 < refusals < 150


def test_an_infinite_count_in_the_metadata_is_named(written):
    folder, _ = written
    path = folder / "meta/info.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "total_episodes": float("inf")}))
    with pytest.raises(UserError, match="infinity"):
        LeRobotDataset(folder)


@pytest.mark.e2e
@pytest.mark.skipif(not LEROBOT_PYTHON.exists(), reason="LeRobot is not installed: make test-lerobot")
def test_lerobot_loads_ours_and_we_read_its_copy(written, tmp_path):
    folder, episodes = written
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home"), "PYTHONPATH": ""}
    command = [LEROBOT_PYTHON, REPOSITORY / "tests/lerobot/exchange.py", folder, tmp_path / "theirs"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.splitlines()[-1].startswith("reach [")

    theirs = LeRobotDataset(tmp_path / "theirs")
    assert theirs.features["observation.images.camera_1"]["info"]["video.codec"] == "av1"
    for log, episode in zip(read_arm_logs(theirs, JOINTS, ArmChoice(units="degrees")), episodes, strict=True):
        assert log.command[:, :2] == pytest.approx(episode.targets[:, :2], abs=1e-3)
    frames = list(read_all_frames(Path(f"{theirs.folder}#camera_1"), stride=11))
    assert len(frames) == 9
    for number, rgb in frames:
        assert_is_frame(rgb, number, camera=1, encodings=2)
