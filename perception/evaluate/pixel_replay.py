"""Tests a pixel policy on real photos, with no robot: the simulated arm is drawn over each photo as it moves.

The policy gets nothing but those frames and its joint readings. The labels only place the goal that it is scored on.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from perception.console import track
from perception.errors import require
from perception.evaluate.pixel_episodes import OnStep, image_size, run_batch
from perception.evaluate.pixel_pictures import EpisodeRecorder
from perception.evaluate.results import PixelReplayScores
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import score_outcomes
from perception.formats.configs import build
from perception.formats.image_folders import LABELS, read_labels
from perception.formats.images import read_image
from perception.formats.pixel_policy_metadata import PixelPolicyMetadata
from perception.geometry.poses import transform
from perception.robot.envs.batch_renderer import BatchRenderer
from perception.robot.envs.environment import Environment
from perception.robot.envs.episodes import Outcome
from perception.robot.envs.pixel_episodes import PixelEpisodes
from perception.scene.config import SceneConfig

_REPLAY_STREAM = 15
_POSITION_LABELS = ("part_x", "part_y", "part_z")
_MIN_PHOTOS = 2  # The control needs another photo to show.
_MAX_ENVS = 50


def replay_pixel_policy(path: Path, folder: Path, seed: int = 0, overlays: Path | None = None) -> PixelReplayScores:
    """Runs one episode for each labelled photo, and as a control one more on another photo.

    Args:
        path: The pixel policy's ONNX file.
        folder: Photos from the policy's camera, with the part's centre in the base frame in a labels.csv.
        seed: Decides the arm's start, appearance and dynamics, and the control's pairs.
        overlays: A folder for pictures of the first episodes.
    """
    policy = StoredPolicy(path)
    cameras = policy.workcell.cameras
    require(
        not policy.task.touches_part
        and len(cameras) == 1
        and cameras[0].link is None
        and not policy.opened.reads_depth,
        "A photo cannot show what the arm does, so replay needs one fixed colour camera, and a task that leaves the "
        "part alone.",
    )
    photos, centres = _read_photos(folder, policy)
    rng = np.random.default_rng([seed, _REPLAY_STREAM])
    part_poses = np.array([_pose_at(policy, centre, rng) for centre in centres])

    recorder = EpisodeRecorder(policy, len(photos) if overlays else 0)
    outcomes = _run_over(policy, photos, part_poses, rng, "Replaying photos", recorder.record)
    if overlays:
        recorder.write_pictures(overlays, outcomes)

    # One random cycle through all the photos, so that none keeps its place.
    order = rng.permutation(len(photos))
    others = np.roll(order, 1)[np.argsort(order)]
    control_outcomes = _run_over(policy, [photos[index] for index in others], part_poses, rng, "Running the control")
    return {
        "task": policy.task.name,
        "aim": policy.task.success_criterion,
        "photos": len(photos),
        **score_outcomes(outcomes),
        "with_photos_shuffled": score_outcomes(control_outcomes),
    }


def _read_photos(folder: Path, policy: StoredPolicy) -> tuple[list[np.ndarray], np.ndarray]:
    """The photos whose part is labelled, at the encoder's size, and the part's centres (N, 3)."""
    labels_file = folder / LABELS
    columns = f"file, {', '.join(_POSITION_LABELS)}"
    require(labels_file.is_file(), f"{labels_file} does not exist. Give a folder with one, with the columns {columns}.")
    table = read_labels(labels_file)
    missing = [name for name in _POSITION_LABELS if name not in table.names]
    require(not missing, f"{labels_file} lacks {', '.join(missing)}. It needs the columns {columns}, in metres.")
    centres = table.values[:, [table.names.index(name) for name in _POSITION_LABELS]]
    labelled = np.flatnonzero(np.isfinite(centres).all(axis=1))
    require(
        len(labelled) >= _MIN_PHOTOS,
        f"{labels_file} gives the part's position in {len(labelled)} photo(s). Replay needs {_MIN_PHOTOS}.",
    )

    camera = policy.workcell.camera
    photos = []
    for index in labelled:
        rgb = read_image(table.files[index])
        height, width = rgb.shape[:2]
        require(
            camera.has_aspect_ratio_of(width, height),
            f"{table.files[index]} is {width}x{height}, and the policy's camera is {camera.width}x{camera.height}, "
            "which is another shape. Give whole photos from that camera.",
        )
        photos.append(cv2.resize(rgb, image_size(policy.opened), interpolation=cv2.INTER_AREA))
    return photos, centres[labelled]


def _pose_at(policy: StoredPolicy, centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A `base_from_part` (4, 4) with the part's centre at `centre` (3,)."""
    base_from_part = policy.workcell.place_part(rng, centre[:2])
    base_from_part[:3, 3] += centre - transform(base_from_part, policy.workcell.part.centre)
    return base_from_part


def _run_over(
    policy: StoredPolicy,
    photos: Sequence[np.ndarray],
    part_poses: np.ndarray,
    rng: np.random.Generator,
    title: str,
    on_step: OnStep | None = None,
) -> list[Outcome]:
    """One episode over each photo, with the goal at that row of `part_poses` (N, 4, 4)."""
    # The photos have the real camera's error. Only the arm is drawn, and from where that camera is said to be.
    appearance = cast(PixelPolicyMetadata, policy.metadata)["appearance"]
    scene = build(SceneConfig, appearance["scene"], str(policy.path))
    scene = replace(scene, pixels=replace(scene.pixels, camera_shift=0.0, camera_turn_deg=0.0, focal_error=0.0))
    ranges = replace(policy.ranges, hand_eye_shift=(0.0, 0.0), hand_eye_turn=(0.0, 0.0))
    size = image_size(policy.opened)

    outcomes = []
    starts = range(0, len(photos), _MAX_ENVS)
    for start in track(starts, title, len(starts)):
        batch = slice(start, start + _MAX_ENVS)
        count = len(photos[batch])
        renderer = BatchRenderer(
            policy.workcell, scene, count, rng, size=size, backgrounds=photos[batch], draws_part=False
        )
        environment = Environment(policy.workcell, policy.task, count, rng)
        episodes = PixelEpisodes(environment, renderer, policy.randomizer(ranges), rng, part_poses=part_poses[batch])
        outcomes += run_batch(policy.opened, episodes, on_step)
    return outcomes
