"""Tests a policy on real photos, with no robot.

For each labelled photo the part and the camera are put where they really were, and a simulated arm is stood within
reach. The policy gets the photo, its joints, and what a calibrated cell knows: the camera's pose and the table.
"""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import ConvexHull
from scipy.stats import norm

from perception.console import track
from perception.errors import UserError, require
from perception.evaluate.episodes import Player
from perception.evaluate.stored_policy import StoredPolicy, summarize
from perception.formats.bop import find_scene, read_scene_images, read_targets
from perception.formats.meshes import model_path, read_mesh
from perception.geometry.poses import rigid, rotation_about_z, rotation_between, transform
from perception.metrics.pose import other_object
from perception.robot.model.workcell import Workcell
from perception.runtime.control.controller import PoseObservation

_MIN_VISIBLE, _MIN_OTHERS = 0.5, 2


class _Photo(NamedTuple):
    base_from_camera: np.ndarray
    base_from_part: np.ndarray
    table: np.ndarray
    """A unit plane in the camera's frame."""
    sighting: PoseObservation


def table_under(objects: list[np.ndarray]) -> np.ndarray:
    """The unit plane (4,) on which objects stand, from their points (N, 3) in the camera's frame.

    Of the planes that touch them from behind, it is the one that their centres are lowest above.
    """
    planes = -ConvexHull(np.vstack(objects)).equations
    planes, centres = planes[planes[:, 3] > 0], np.array([points.mean(axis=0) for points in objects])
    normal = planes[(planes[:, :3] @ centres.mean(axis=0) + planes[:, 3]).argmin(), :3]
    return np.append(normal, -np.median([(points @ normal).min() for points in objects]))


def table_error(photos: list[list[np.ndarray]]) -> float:
    """The standard deviation of `table_under`'s height, from each photo's objects, each left out in turn."""
    misses = [
        (points @ plane[:3]).min() + plane[3]
        for objects in photos
        if len(objects) > _MIN_OTHERS
        for at, points in enumerate(objects)
        for plane in [table_under(objects[:at] + objects[at + 1 :])]
    ]
    return float(np.median(np.abs(misses)) / norm.ppf(0.75)) if misses else 0.0


def _stand_arm(workcell: Workcell, table: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`base_from_camera` of an arm on the table, in whose region the point `centre` (3,) of the camera's frame is."""
    rotation = rotation_about_z(rng.uniform(0, 2 * np.pi)) @ rotation_between(table[:3], np.array([0, 0, 1.0]))
    return rigid(
        rotation, np.append(rng.uniform(*workcell.region) - (rotation @ centre)[:2], table[3] + workcell.table)
    )


def _models(scene: Path) -> Path:
    for folder in scene.resolve().parents:
        if (folder / "models").is_dir():
            return folder / "models"
    raise UserError(f"No folder above {scene} has models/, and the table is found from the other objects' meshes.")


def replay_policy(path: Path, encoder: Path | None, folder: Path, object_id: int | None, seed: int) -> dict[str, Any]:
    policy, scene, rng = StoredPolicy(path), find_scene(folder), np.random.default_rng([seed, 10])
    workcell, controller, models, labels = (
        policy.workcell,
        policy.controller(encoder),
        _models(scene),
        read_targets(scene),
    )
    require(
        not policy.task.grasps and workcell.carrier is None,
        "A photo cannot show what the arm does, so replay needs a fixed camera and a task that leaves the part alone.",
    )
    wanted, controller.table_height = workcell.part.object_id if object_id is None else object_id, None

    @cache
    def outline(number: int) -> np.ndarray:
        points = read_mesh(model_path(models, number), "mm").part.vertices
        return points[ConvexHull(points, qhull_options="QJ").vertices]

    photos, neighbours, sightings, images = [], [], [], read_scene_images(scene)
    for image in track(images, "Looking at the photos", len(images)):
        targets = [it for it in labels.get(image.image_id, []) if it.object_id == wanted]
        others = [it for it in labels.get(image.image_id, []) if it.object_id != wanted]
        if len(targets) == 1 and targets[0].visible_fraction >= _MIN_VISIBLE and len(others) >= _MIN_OTHERS:
            neighbours.append([transform(it.camera_from_part, outline(it.object_id)) for it in others])
            table = table_under(neighbours[-1])
            pose, (rgb, controller.camera) = targets[0].camera_from_part, image.read()
            eye = _stand_arm(workcell, table, transform(pose, workcell.part.centre), rng)
            photos.append(_Photo(eye, eye @ pose, table, controller.observe(rgb)))
            if estimate := photos[-1].sighting.estimate:
                sightings.append((estimate.camera_from_part, targets + others))
    require(
        len(photos) >= 2,
        f"{scene} has {len(photos)} photo(s) that show at least half of object {wanted}, with {_MIN_OTHERS} other "
        "labelled objects to give the table. Replay needs 2. Check --object-id.",
    )
    player, controller.estimator.plane_error = Player(policy, controller, rng), table_error(neighbours)

    def scored(shift: int, with_table: bool) -> dict[str, Any]:
        outcomes = []
        for index, photo in enumerate(photos):
            estimate, _, features = photos[(index + shift) % len(photos)].sighting
            if estimate and with_table:
                estimate = controller.estimator.rest_on_plane(estimate, photo.table)
            sighting = PoseObservation(estimate, photo.base_from_camera, features)
            outcomes.append(player.play(photo.base_from_part, lambda *_, seen=sighting: seen))
        return summarize(outcomes)

    return {
        "task": policy.task.name,
        "aim": policy.task.aim,
        "photos": len(photos),
        "lies_on_object": other_object(sightings, workcell.part, wanted),
        "table_error_m": controller.estimator.plane_error,
        **scored(0, True),
        "without_table": scored(0, False),
        "with_photos_shuffled": scored(len(photos) // 2, True),  # Neighbouring frames are nearly alike.
    }
