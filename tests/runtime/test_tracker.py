"""The tracker and its particle filter."""

import numpy as np
import pytest

from perception.errors import UserError
from perception.geometry.poses import invert, random_rotation, rigid, rotation_from_vector, transform
from perception.runtime import Camera, CameraFrame, PoseEstimator, Tracker, load_pose_estimator
from perception.runtime.pose.particle_filter import ParticleFilter
from perception.scene.symmetries import declare_symmetries

CAMERA = Camera(640, 480, 570.0, 575.0, 335.0, 230.0)
BLANK = np.zeros((480, 640), np.uint8)
OUT_OF_VIEW = rigid(translation=np.array([9, 0, 1.0]))
FRAME_RATE = 30


def pose_at(x, rotation=None):
    return rigid(rotation, np.array([x, 0.0, 0.8]))


class Video:
    """Feeds a tracker frame after frame, in each of which its oracle network sees the part at a given pose."""

    def __init__(self, oracle, input_spec):
        (self._part,) = oracle.parts
        self._oracle = oracle
        self._frame_count = 0
        self.tracker = Tracker(PoseEstimator(oracle, self._part, input_spec), CAMERA)

    @property
    def view_widths(self):
        """Of the views that the network was run on for the last frame."""
        return self._oracle.view_widths

    def show(self, camera_from_part, world_from_camera=None, time=None):
        self._frame_count += 1
        if time is None:
            time = self._frame_count / FRAME_RATE
        self._oracle.instances = [(self._part, camera_from_part)]
        self._oracle.view_widths.clear()
        return self.tracker.update(CameraFrame(BLANK, "grey", time), world_from_camera)


@pytest.fixture
def video(oracle_network, input_spec, mesh):
    return Video(oracle_network([(mesh.part, OUT_OF_VIEW)]), input_spec)


def test_tracking_takes_one_crop_and_no_detection(video, input_spec):
    assert video.show(OUT_OF_VIEW).state == "searching"
    video.show(pose_at(0))
    assert max(video.view_widths) > input_spec.size
    assert video.show(pose_at(0.005)).state == "tracking"
    assert video.view_widths == [input_spec.size]


@pytest.mark.parametrize(("speed", "tolerance"), [(0.0, 0.003), (0.3, 0.03)])
def test_the_pose_is_extrapolated_through_ten_hidden_frames(speed, tolerance, video, rng):
    rotation = random_rotation(rng)
    truths = [pose_at(-0.15 + speed * index / FRAME_RATE, rotation) for index in range(26)]
    for truth in truths[:15]:
        video.show(truth)
    for _ in range(10):
        track = video.show(OUT_OF_VIEW)
    assert track.state == "hidden"
    assert track.estimate is None
    assert track.camera_from_part == pytest.approx(truths[24], abs=tolerance)

    track = video.show(truths[25])
    assert track.state == "tracking"
    assert track.camera_from_part == pytest.approx(truths[25], abs=0.005)


def test_a_part_that_returns_elsewhere_is_tracked_within_three_frames(video, rng):
    for pose in [pose_at(-0.25)] * 5 + [OUT_OF_VIEW] * 10:
        video.show(pose)
    truth = pose_at(0.25, random_rotation(rng))
    for _ in range(3):
        track = video.show(truth)
    assert track.state == "tracking"
    assert track.camera_from_part == pytest.approx(truth, abs=0.005)


def test_a_single_outlier_is_ignored(video):
    truth = pose_at(0)
    flipped = pose_at(0, rotation_from_vector(np.array([0, 0, np.pi])))
    for pose in [truth] * 4 + [flipped, truth]:
        assert video.show(pose).camera_from_part == pytest.approx(truth, abs=0.005)


def test_a_camera_that_moves_keeps_tracking(video, input_spec):
    world_from_part = pose_at(0)
    video.show(world_from_part, world_from_camera=np.eye(4))
    world_from_camera = rigid(rotation_from_vector(np.array([0, 0.3, 0])))
    track = video.show(invert(world_from_camera) @ world_from_part, world_from_camera)
    assert track.state == "tracking"
    assert video.view_widths == [input_spec.size]


def test_a_part_that_stays_hidden_for_five_seconds_is_given_up(video):
    video.show(pose_at(0), time=0)
    assert video.show(OUT_OF_VIEW, time=4.9).state == "hidden"
    assert video.show(OUT_OF_VIEW, time=5.1).state == "searching"


def test_frames_out_of_order_and_bare_arrays_are_refused(video):
    video.show(OUT_OF_VIEW, time=5)
    with pytest.raises(UserError, match="older than"):
        video.show(OUT_OF_VIEW, time=1)
    with pytest.raises(UserError, match="colour order"):
        video.tracker.update(BLANK)


@pytest.mark.parametrize("symmetry", ["none", "z:4,x:2", "z:round"])
def test_the_filter_averages_observations_of_a_resting_part_across_its_symmetric_poses(symmetry, mesh, rng):
    part = declare_symmetries(mesh.part, symmetry)
    truth = pose_at(0.1, random_rotation(rng))
    camera_position = np.zeros(3)
    particle_filter = ParticleFilter(part, truth, camera_position, 0.8, rng)

    def position_error(pose):
        return np.linalg.norm(transform(pose, part.centre) - transform(truth, part.centre))

    raw_errors = []
    filtered_errors = []
    for _ in range(40):
        noise = rigid(translation=rng.normal(0, (0.001, 0.001, 0.01)))
        observed = noise @ truth @ rng.choice(part.symmetries)
        particle_filter.predict(1 / FRAME_RATE)
        assert particle_filter.correct(observed, camera_position, 0.8)
        raw_errors.append(position_error(observed))
        filtered_errors.append(position_error(particle_filter.pose))
    assert np.mean(filtered_errors[10:]) < np.mean(raw_errors) / 2


def test_the_real_encoder_tracks_again_within_three_frames_of_an_occlusion(run, workcell, clear_frames):
    with_part, without_part, base_from_part = clear_frames
    tracker = Tracker(load_pose_estimator(run / "encoder.onnx"), workcell.camera)
    # The first pose can be centimetres off. Until the track has settled, the filter takes its correction for motion.
    frames = [with_part] * 15 + [without_part] * 10 + [with_part] * 3
    tracks = [tracker.update(CameraFrame(rgb, "rgb", index / FRAME_RATE)) for index, rgb in enumerate(frames)]
    assert tracks[14].state == "tracking"
    assert tracks[24].state == "hidden"
    assert tracks[27].state == "tracking"

    true_centre = transform(base_from_part, workcell.part.centre)
    for track in (tracks[24], tracks[27]):
        centre = transform(workcell.mount_from_camera @ track.camera_from_part, workcell.part.centre)
        assert centre == pytest.approx(true_centre, abs=0.03)
