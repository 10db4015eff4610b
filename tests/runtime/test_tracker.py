import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.poses import invert, random_rotation, rigid, rotation_from_vector, transform
from perception.runtime import Camera, CameraFrame, PoseEstimator, Tracker, load_pose_estimator
from perception.runtime.pose.maps import InputSpec
from perception.runtime.pose.particle_filter import ParticleFilter
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(640, 480, 570.0, 575.0, 335.0, 230.0)
BLANK = np.zeros((480, 640), np.uint8)
GONE = rigid(translation=np.array([9, 0, 1.0]))
EYE = np.zeros(3)


@pytest.fixture
def follow(perfect_network, mesh):
    """Shows one tracker the part at a pose, 30 times a second. Gives the track, and the sides of the views it took."""
    state = {"frames": 0}

    def network(inputs):
        state["sides"] += [len(inputs["columns"])] * len(inputs["views"])
        return perfect_network(mesh.part, state["pose"])(inputs)

    tracker = Tracker(PoseEstimator(network, mesh.part, InputSpec(96, 0.9, 17)), CAMERA)

    def show(pose, world_from_camera=None):
        state.update(frames=state["frames"] + 1, pose=pose, sides=[])
        return tracker.update(CameraFrame(BLANK, "grey", state["frames"] / 30), world_from_camera), state["sides"]

    return show


def at(x, rotation=None):
    return rigid(rotation, np.array([x, 0.0, 0.8]))


def test_a_locked_tracker_takes_one_close_look_and_no_search(follow):
    assert follow(GONE)[0].state == "searching"
    assert max(follow(at(0))[1]) > 96
    track, sides = follow(at(0.005))
    assert (track.state, sides) == ("tracking", [96])


@pytest.mark.parametrize("speed", [0.0, 0.3])
def test_the_pose_is_carried_through_ten_hidden_frames(speed, follow, rng):
    rotation = random_rotation(rng)
    for number in range(25):
        truth = at(-0.15 + speed * number / 30, rotation)
        track, _ = follow(GONE if number >= 15 else truth)
    assert (track.state, track.estimate) == ("hidden", None)
    assert track.camera_from_part == pytest.approx(truth, abs=0.03 if speed else 0.003)
    track, _ = follow(truth := at(-0.15 + speed * 25 / 30, rotation))
    assert track.state == "tracking"
    assert track.camera_from_part == pytest.approx(truth, abs=0.005)


def test_a_part_that_returns_elsewhere_is_tracked_within_three_frames(follow, rng):
    for pose in [at(-0.25)] * 5 + [GONE] * 10:
        follow(pose)
    truth = at(0.25, random_rotation(rng))
    track = [follow(truth)[0] for _ in range(3)][-1]
    assert track.state == "tracking"
    assert track.camera_from_part == pytest.approx(truth, abs=0.005)


def test_one_wild_sighting_is_passed_over(follow):
    flipped = at(0, rotation_from_vector(np.array([0, 0, np.pi])))
    for pose in [at(0)] * 4 + [flipped, at(0)]:
        assert follow(pose)[0].camera_from_part == pytest.approx(at(0), abs=0.005)


def test_a_moving_camera_keeps_its_lock(follow):
    follow(at(0), np.eye(4))
    turned = rigid(rotation_from_vector(np.array([0, 0.3, 0])))
    track, sides = follow(invert(turned) @ at(0), turned)
    assert (track.state, sides) == ("tracking", [96])


def test_a_part_that_stays_hidden_is_given_up(mesh, perfect_network):
    poses = [at(0)]
    estimator = PoseEstimator(lambda it: perfect_network(mesh.part, poses[-1])(it), mesh.part, InputSpec(96, 0.9, 17))
    tracker = Tracker(estimator, CAMERA)
    tracker.update(CameraFrame(BLANK, "grey", 0))
    poses.append(GONE)
    assert [tracker.update(CameraFrame(BLANK, "grey", it)).state for it in (4.9, 5.1)] == ["hidden", "searching"]
    with pytest.raises(UserError, match="older than"):
        tracker.update(CameraFrame(BLANK, "grey", 1))
    with pytest.raises(UserError, match="colour order"):
        tracker.update(BLANK)


@pytest.mark.parametrize("symmetry", ["none", "z:4,x:2", "z:round"])
def test_the_filter_averages_a_resting_parts_sightings_whichever_twin_they_name(symmetry, mesh, rng):
    part, truth = declare_symmetries(mesh.part, symmetry), at(0.1, random_rotation(rng))
    particles, raw, filtered = ParticleFilter(part, truth, EYE, 0.8, rng), [], []
    for _ in range(40):
        seen = rigid(translation=rng.normal(0, (0.001, 0.001, 0.01))) @ truth @ rng.choice(part.symmetries)
        particles.predict(1 / 30)
        assert particles.correct(seen, EYE, 0.8)
        for errors, pose in ((raw, seen), (filtered, particles.pose)):
            errors.append(np.linalg.norm(transform(pose, part.centre) - transform(truth, part.centre)))
    assert np.mean(filtered[10:]) < np.mean(raw) / 2


def test_the_real_encoder_is_tracking_again_within_three_frames(run, workcell, clear_frames):
    (shown, hidden, pose), tracker = clear_frames, Tracker(load_pose_estimator(run / "encoder.onnx"), workcell.camera)
    frames = [shown] * 5 + [hidden] * 10 + [shown] * 3
    tracks = [tracker.update(CameraFrame(rgb, "rgb", number / 30)) for number, rgb in enumerate(frames)]
    assert [it.state for it in (tracks[4], tracks[14], tracks[17])] == ["tracking", "hidden", "tracking"]
    for track in (tracks[14], tracks[17]):
        centre = transform(workcell.mount_from_camera @ track.camera_from_part, workcell.part.centre)
        assert centre == pytest.approx(transform(pose, workcell.part.centre), abs=0.03)
