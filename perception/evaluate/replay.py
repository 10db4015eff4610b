"""Tests a policy on real photos, with no robot.

For each labelled photo, the part and the camera are put where they really were, and a simulated arm is placed within
reach. The policy gets the photo, its joint readings, and what a calibrated workcell knows: the camera's pose and the
table's plane. That plane is estimated from the other labelled objects in the photo.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull
from scipy.stats import norm

from perception.console import track
from perception.errors import UserError, require
from perception.evaluate.results import EpisodeScores, ReplayScores
from perception.evaluate.rollout import Observe, RolloutRunner
from perception.evaluate.stored_policy import StoredPolicy
from perception.evaluate.success import score_outcomes
from perception.formats.bop import Target, find_scene, read_scene_images, read_targets
from perception.formats.meshes import model_path, read_mesh
from perception.geometry.poses import rigid, rotation_about_z, rotation_between, transform
from perception.metrics.pose import other_object
from perception.robot.model.workcell import Workcell
from perception.runtime.control.controller import Controller, PoseObservation

_REPLAY_STREAM = 10
_MIN_VISIBLE_FRACTION = 0.5
_MIN_OTHER_OBJECTS = 2  # From which the table is estimated.
_MIN_PHOTOS = 2  # The control needs another photo to show.


class _ReplayPhoto(NamedTuple):
    """A labelled photo, with a simulated arm placed in its scene."""

    base_from_camera: np.ndarray
    base_from_part: np.ndarray
    """(4, 4), by the label."""
    table: np.ndarray
    """A unit plane (4,) in the camera frame."""
    observation: PoseObservation
    """The encoder's, which has not been projected onto the table."""
    labels: list[Target]
    """Of every object in the photo, the part first."""
    other_objects: list[np.ndarray]
    """Each other object's hull vertices (N, 3), in the camera frame."""


def replay_policy(path: Path, encoder: Path | None, folder: Path, object_id: int | None, seed: int) -> ReplayScores:
    """Runs the policy at `path` once for each usable photo of the BOP scene in `folder`.

    `object_id` is the part's id in the scene, by default the one that the policy was trained with.
    """
    policy = StoredPolicy(path)
    workcell = policy.workcell
    scene = find_scene(folder)
    controller = policy.controller(encoder, sees_renders=False)
    models = _find_models_folder(scene)
    require(
        not policy.task.touches_part and workcell.camera_chain is None,
        "A photo cannot show what the arm does, so replay needs a fixed camera and a task that leaves the part alone.",
    )
    if object_id is None:
        object_id = workcell.part.object_id

    rng = np.random.default_rng([seed, _REPLAY_STREAM])
    controller.table_height = None  # Each photo has its own table, which is applied when it is scored.
    photos = _prepare_photos(scene, models, object_id, workcell, controller, rng)
    require(
        len(photos) >= _MIN_PHOTOS,
        f"{scene} has {len(photos)} photo(s) that show at least half of object {object_id}, with {_MIN_OTHER_OBJECTS} "
        f"other labelled objects to give the table. Replay needs {_MIN_PHOTOS}. Check --object-id.",
    )
    table_std = table_error([photo.other_objects for photo in photos])
    controller.estimator.plane_error = table_std
    estimates_and_labels = [
        (photo.observation.estimate.camera_from_part, photo.labels) for photo in photos if photo.observation.estimate
    ]

    # The control shows photos from half the scene away, because neighbouring frames are nearly alike.
    middle = len(photos) // 2
    shuffled_photos = photos[middle:] + photos[:middle]
    runner = RolloutRunner(policy, controller, rng)
    return {
        "task": policy.task.name,
        "aim": policy.task.success_criterion,
        "photos": len(photos),
        "lies_on_object": other_object(estimates_and_labels, workcell.part, object_id),
        "table_error_m": table_std,
        **_score(runner, photos, shown_photos=photos, use_table=True),
        "without_table": _score(runner, photos, shown_photos=photos, use_table=False),
        "with_photos_shuffled": _score(runner, photos, shown_photos=shuffled_photos, use_table=True),
    }


def table_under(objects: list[np.ndarray]) -> np.ndarray:
    """Estimates the unit plane (4,) on which objects stand, from each one's points (N, 3) in the camera frame.

    The normal is that of a face of their common convex hull: of the faces that are turned away from the camera, the
    one that is nearest to their mean centre. The height is the median of the objects' lowest points.
    """
    planes = -ConvexHull(np.vstack(objects)).equations  # The normals point into the hull.
    planes = planes[planes[:, 3] > 0]
    mean_centre = np.array([points.mean(axis=0) for points in objects]).mean(axis=0)
    centre_heights = planes[:, :3] @ mean_centre + planes[:, 3]
    normal = planes[centre_heights.argmin(), :3]
    lowest_points = [(points @ normal).min() for points in objects]
    return np.append(normal, -np.median(lowest_points))


def table_error(photos: list[list[np.ndarray]]) -> float:
    """Estimates the standard deviation of `table_under`'s height, in metres, from each photo's objects.

    Each object in turn is left out, and its lowest point is compared with the table that the others give.
    """
    residuals = []
    for objects in photos:
        if len(objects) <= _MIN_OTHER_OBJECTS:
            continue
        for index, points in enumerate(objects):
            plane = table_under(objects[:index] + objects[index + 1 :])
            residuals.append((points @ plane[:3]).min() + plane[3])
    if not residuals:
        return 0.0
    # The median absolute deviation, scaled to a normal distribution's standard deviation.
    return float(np.median(np.abs(residuals)) / norm.ppf(0.75))


def _find_models_folder(scene: Path) -> Path:
    for folder in scene.resolve().parents:
        if (folder / "models").is_dir():
            return folder / "models"
    raise UserError(f"No folder above {scene} has models/, and the table is found from the other objects' meshes.")


def _prepare_photos(
    scene: Path, models: Path, object_id: int, workcell: Workcell, controller: Controller, rng: np.random.Generator
) -> list[_ReplayPhoto]:
    """Runs the encoder on each photo that shows one copy of the part well, among enough other objects."""

    @cache
    def hull_vertices(model_id: int) -> np.ndarray:
        vertices = read_mesh(model_path(models, model_id), "mm").part.vertices
        return vertices[ConvexHull(vertices, qhull_options="QJ").vertices]

    labels_by_image = read_targets(scene)
    images = read_scene_images(scene)
    photos = []
    for image in track(images, "Estimating poses in the photos", len(images)):
        labels = labels_by_image.get(image.image_id, [])
        targets = [label for label in labels if label.object_id == object_id]
        others = [label for label in labels if label.object_id != object_id]
        shows_part = len(targets) == 1 and targets[0].visible_fraction >= _MIN_VISIBLE_FRACTION
        if not shows_part or len(others) < _MIN_OTHER_OBJECTS:
            continue

        other_objects = [transform(label.camera_from_part, hull_vertices(label.object_id)) for label in others]
        table = table_under(other_objects)
        camera_from_part = targets[0].camera_from_part
        base_from_camera = _place_arm(workcell, table, transform(camera_from_part, workcell.part.centre), rng)
        base_from_part = base_from_camera @ camera_from_part

        rgb, camera = image.read()
        controller.camera = camera
        observation = controller.observe(rgb)
        photos.append(
            _ReplayPhoto(base_from_camera, base_from_part, table, observation, targets + others, other_objects)
        )
    return photos


def _place_arm(workcell: Workcell, table: np.ndarray, part_centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Samples `base_from_camera` (4, 4) for an arm that stands on the table and has the part within its region.

    The unit plane `table` (4,) and `part_centre` (3,) are in the camera frame.
    """
    yaw = rng.uniform(0, 2 * np.pi)
    rotation = rotation_about_z(yaw) @ rotation_between(table[:3], np.array([0, 0, 1.0]))
    part_xy = rng.uniform(*workcell.region)
    camera_xy = part_xy - (rotation @ part_centre)[:2]
    camera_z = table[3] + workcell.table_height
    return rigid(rotation, np.append(camera_xy, camera_z))


def _score(
    runner: RolloutRunner, photos: Sequence[_ReplayPhoto], shown_photos: Sequence[_ReplayPhoto], use_table: bool
) -> EpisodeScores:
    """Runs an episode in the geometry of each of `photos`, while the policy is shown the same of `shown_photos`."""
    outcomes = []
    for photo, shown_photo in zip(photos, shown_photos, strict=True):
        estimate = shown_photo.observation.estimate
        if estimate and use_table:
            estimate = runner.controller.estimator.rest_on_plane(estimate, photo.table)
        observation = PoseObservation(estimate, photo.base_from_camera, shown_photo.observation.features)
        outcomes.append(runner.run(photo.base_from_part, _always(observation)))
    return score_outcomes(outcomes)


def _always(observation: PoseObservation) -> Observe:
    """A camera whose every frame is the same photo."""
    return lambda _frame_index, _joints: observation
