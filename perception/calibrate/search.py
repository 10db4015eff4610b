"""`sim2real calibrate`: searches the randomization ranges, and checks the result on held-out photos and new scenes."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from perception.calibrate.appearance_distance import AppearanceDistance
from perception.calibrate.space import Settings, default_settings, to_settings
from perception.calibrate.study import open_study, run_trials, study_name
from perception.calibrate.viewpoints import fit_viewpoint_ranges
from perception.console import say, track
from perception.data.augment import AugmentConfig
from perception.data.photos import Photo, find_camera, load_photos
from perception.data.warps import random_patch
from perception.errors import require
from perception.evaluate.features import open_pose_estimator
from perception.formats.configs import changed, merged, to_stored, write_yaml
from perception.formats.files import fingerprint, locked
from perception.formats.images import write_image
from perception.geometry.drawing import contact_sheet, draw_caption
from perception.geometry.views import cut_view
from perception.render.backends import Backend
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.scene.assets import Assets

_MIN_PHOTOS = 4
_MAX_PHOTOS = 300
_MIN_CONFIDENCE = 0.3  # Of a pose that is used.
_MIN_POSES = 10  # With fewer, the viewpoint ranges are left as they are.
_PATCH_STREAM = 8
_SHEET_COLUMNS = 10
_SHEET_TILE_PIXELS = 128


class CalibrationResult(TypedDict):
    """What a calibration found. `--json` stores these keys."""

    before: float
    """The squared MMD between the held-out photos and images with the user's own settings."""
    after: float
    """The same, with the calibrated settings."""
    trials: int
    """The study's complete trials, including those of earlier calls."""
    photos: int
    poses: int
    """In how many photos the encoder estimated a confident pose."""
    aimed: bool
    """Whether there were enough poses to fit the viewpoint ranges."""


class _Detections(NamedTuple):
    """One entry for each photo in which the encoder is confident of the part."""

    poses: list[np.ndarray]
    """(4, 4) `camera_from_part`."""
    crops: list[np.ndarray]
    """(S, S, 3) uint8, around the part."""


def calibrate(
    config: RenderConfig,
    real: Path,
    camera: Path | None,
    encoder: Path | None,
    trials: int,
    frames: int,
    out: Path,
    backend: Backend | None = None,
    preset: str | None = None,
) -> CalibrationResult:
    """Fits the ranges to photos, and writes them as configs, with a picture. The same call resumes the search.

    Args:
        config: The part, and the ranges to start from.
        real: A folder of unlabelled photos.
        camera: Their camera file, if it is not among them.
        encoder: A trained encoder, .onnx or .ckpt. With it, the viewpoint ranges are fitted too.
        trials: How many trials the study should have in all.
        frames: How many images each trial renders.
        out: The folder for the journal and the results.
        backend: What draws the trials. The default is MuJoCo Warp.
        preset: The one whose image size `config` has, for run.yaml.
    """
    assets = load_assets(config)
    say(assets.describe())
    photos = load_photos(real, find_camera(real, camera), _MAX_PHOTOS)
    require(len(photos) >= _MIN_PHOTOS, f"{real} has {len(photos)} photo(s). Give at least {_MIN_PHOTOS}.")

    user_settings = default_settings(config.scene)
    detections = _detect_part(encoder, assets, photos) if encoder else _Detections(poses=[], crops=[])
    has_enough_poses = len(detections.poses) >= _MIN_POSES
    if has_enough_poses:
        initial_settings = merged(user_settings, {"scene": fit_viewpoint_ranges(assets, detections.poses)})
        photo_crops = np.array(detections.crops)
    else:
        reason = f"The part was found in only {len(detections.poses)} photos" if encoder else "There is no --encoder"
        say(f"{reason}, so viewpoints are left as they are, and appearance is fitted to random patches.")
        initial_settings = user_settings
        photo_crops = _random_patches(photos, config, min_count=2 * frames)

    appearance = AppearanceDistance(config, assets, part_crops=has_enough_poses, backend=backend)
    is_held_out = _held_out_mask(len(photo_crops))
    search_features = appearance.features(photo_crops[~is_held_out])
    held_out_features = appearance.features(photo_crops[is_held_out])

    def objective(settings: Settings) -> float:
        # Every trial has the same seed, so that they differ by their settings and not by luck.
        return appearance.distance(appearance.render(settings, frames, config.seed), search_features)

    with locked(out):
        inputs_checksum = fingerprint(
            *photo_crops, *(mesh.part.vertices for mesh in [assets.mesh, *assets.clutter_meshes])
        )
        name = study_name(initial_settings, config.seed, frames, inputs_checksum)
        study = open_study(out, name, backend.inputs["backend"] if backend else "warp")
        trial_count = run_trials(study, objective, initial_settings, trials, config.seed)
        best_settings = merged(initial_settings, to_settings(study.best_params))

        held_out_seed = config.seed + 1
        images_before = appearance.render(user_settings, 2 * frames, held_out_seed)
        images_after = appearance.render(best_settings, 2 * frames, held_out_seed)
        _write_configs(out, config, best_settings, preset)
        _write_comparison(out, {"before": images_before, "after": images_after, "photos": photo_crops})

    return CalibrationResult(
        before=appearance.distance(images_before, held_out_features),
        after=appearance.distance(images_after, held_out_features),
        trials=trial_count,
        photos=len(photos),
        poses=len(detections.poses),
        aimed=has_enough_poses,
    )


def _detect_part(encoder: Path, assets: Assets, photos: list[Photo]) -> _Detections:
    estimator = open_pose_estimator(encoder)
    encoder_part_size = np.ptp(estimator.part.vertices, axis=0)
    mesh_size = np.ptp(assets.mesh.part.vertices, axis=0)
    require(
        np.allclose(encoder_part_size, mesh_size, rtol=0.01),
        f"{encoder} is for another part. Give the same --mesh as it was trained on.",
    )
    detections = _Detections(poses=[], crops=[])
    for photo in track(photos, "Detecting the part", len(photos)):
        estimate = estimator.estimate_pose(photo.rgb, photo.camera, _MIN_CONFIDENCE)
        if estimate is not None:
            detections.poses.append(estimate.camera_from_part)
            detections.crops.append(cut_view(photo.rgb, photo.camera, estimate.view))
    return detections


def _random_patches(photos: list[Photo], config: RenderConfig, min_count: int) -> np.ndarray:
    """(N, S, S, 3) uint8: equally many patches of each photo, in the photos' order and at the renders' size."""
    rng = np.random.default_rng([config.seed, _PATCH_STREAM])
    patches_per_photo = math.ceil(min_count / len(photos))
    patches = []
    for photo in photos:
        for _ in range(patches_per_photo):
            patches.append(random_patch(photo.rgb, config.scene.view.size, rng))
    return np.array(patches)


def _held_out_mask(count: int) -> np.ndarray:
    """(count,) bool. It holds out the second and fourth quarters, since neighbouring photos are often alike."""
    quarter = np.arange(count) * 4 // count
    return quarter % 2 == 1


def _write_configs(out: Path, config: RenderConfig, settings: Settings, preset: str | None) -> None:
    """Writes a config for each of `render`, `fit` and `run`, with only the values that differ from the defaults."""
    config = replace(config, replicator=config.replicator.with_absolute_paths())
    render = changed(to_stored(RenderConfig()), to_stored(config) | {"scene": settings["scene"]})
    if config.mesh:
        render["mesh"] = str(config.mesh.resolve())
    if config.clutter_meshes:
        render["clutter_meshes"] = [str(path.resolve()) for path in config.clutter_meshes]
    fit = {"data": {"augment": changed(to_stored(AugmentConfig()), settings["augment"])}}
    write_yaml(out / "render.yaml", render)
    write_yaml(out / "fit.yaml", fit)
    write_yaml(out / "run.yaml", {"render": render, "fit": fit} | ({"preset": preset} if preset else {}))


def _write_comparison(out: Path, images_by_caption: dict[str, np.ndarray]) -> None:
    """Writes a picture with one row of samples from each set of images."""
    rows = []
    for caption, images in images_by_caption.items():
        stride = math.ceil(len(images) / _SHEET_COLUMNS)
        row = contact_sheet(list(images[::stride]), _SHEET_COLUMNS, _SHEET_TILE_PIXELS)
        draw_caption(row, caption)
        rows.append(row)
    write_image(out / "before_and_after.png", np.vstack(rows))
