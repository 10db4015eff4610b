"""`sim2real calibrate`: an Optuna search over the ranges, checked on photos and scenes that it did not use."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from perception.adapt.cut_paste import random_patch
from perception.calibrate.appearance_distance import AppearanceDistance
from perception.calibrate.space import PARAMETERS, to_parameters, to_settings
from perception.calibrate.viewpoints import aim_viewpoints
from perception.console import Progress, say, track
from perception.data.augment import AugmentConfig
from perception.data.photos import Photo, find_camera, load_photos
from perception.errors import require
from perception.evaluate.features import open_pose_estimator
from perception.formats.configs import changed, merged, to_stored, write_yaml
from perception.formats.files import fingerprint, locked, visible_entries, write_bytes
from perception.formats.images import write_image
from perception.geometry.drawing import contact_sheet, draw_caption
from perception.geometry.views import cut_view
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.scene.assets import Assets, describe
from perception.scene.config import SceneConfig

_MAX_PHOTOS, _MIN_PHOTOS = 300, 4
_TRUSTED_CONFIDENCE, _MIN_POSES = 0.3, 10
_LATER_KEYS = ("scene.bin", "scene.robot", "scene.part.instances", "scene.part.spacing", "augment.vignetting")
_JOURNAL = "trials.log"


def _sight(encoder: Path, assets: Assets, photos: list[Photo]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The poses that the encoder is sure of, and a close view of each."""
    estimator = open_pose_estimator(encoder)
    require(
        np.allclose(np.ptp(estimator.part.vertices, axis=0), np.ptp(assets.mesh.part.vertices, axis=0), rtol=0.01),
        f"{encoder} is for another part. Give the same --mesh as it was trained on.",
    )
    poses, views = [], []
    for photo in track(photos, "Finding the part", len(photos)):
        if estimate := estimator.estimate_pose(photo.rgb, photo.camera, _TRUSTED_CONFIDENCE):
            poses.append(estimate.camera_from_part)
            views.append(cut_view(photo.rgb, photo.camera, estimate.view))
    return poses, views


def default_settings(scene: SceneConfig) -> dict[str, Any]:
    return {"scene": to_stored(scene), "augment": to_stored(AugmentConfig())}


def study_name(start: dict[str, Any], *inputs: Any) -> str:
    """A checksum. Keys that the first release lacked count only when set, so that its searches still resume."""

    def pruned(values: dict[str, Any], defaults: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        return {
            key: pruned(value, defaults[key], f"{prefix}{key}.") if isinstance(value, dict) else value
            for key, value in values.items()
            if prefix + key not in _LATER_KEYS or value != defaults[key]
        }

    named = [pruned(start, default_settings(SceneConfig())), *inputs]
    return hashlib.sha256(json.dumps(named).encode()).hexdigest()[:16]


def _open_study(out: Path, name: str) -> optuna.Study:
    require(
        (out / _JOURNAL).is_file() or not visible_entries(out),
        f"{out} holds other files. Give an empty or new folder with --out.",
    )
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if (out / _JOURNAL).is_file():  # A kill or a full disk can leave half a line, which would spoil the next.
        journal = (out / _JOURNAL).read_bytes()
        write_bytes(out / _JOURNAL, journal[: journal.rfind(b"\n") + 1])
    storage = JournalStorage(JournalFileBackend(str(out / _JOURNAL)))
    require(
        set(optuna.get_all_study_names(storage)) <= {name},
        f"{out} was calibrated with other photos, another part or other settings. Choose another --out.",
    )
    return optuna.create_study(storage=storage, study_name=name, load_if_exists=True)


def _write(out: Path, config: RenderConfig, settings: dict[str, Any], rows: dict[str, np.ndarray]) -> None:
    render = changed(to_stored(RenderConfig()), to_stored(config) | {"scene": settings["scene"]})
    if config.mesh:
        render["mesh"] = str(config.mesh.resolve())
    fit = {"data": {"augment": changed(to_stored(AugmentConfig()), settings["augment"])}}
    for name, values in (("render", render), ("fit", fit), ("run", {"render": render, "fit": fit})):
        write_yaml(out / f"{name}.yaml", values)
    strips = [contact_sheet(list(images[:: -(-len(images) // 10)]), 10, 128) for images in rows.values()]
    for title, strip in zip(rows, strips, strict=True):
        draw_caption(strip, title)
    write_image(out / "before_and_after.png", np.vstack(strips))


def calibrate(
    config: RenderConfig, real: Path, camera: Path | None, encoder: Path | None, trials: int, frames: int, out: Path
) -> dict[str, Any]:
    """Writes configs and a picture to `out`, and returns the distances. The same call resumes the search."""
    assets, rng = load_assets(config), np.random.default_rng([config.seed, 8])
    say(describe(assets.mesh))
    photos = load_photos(real, find_camera(real, camera), _MAX_PHOTOS)
    require(len(photos) >= _MIN_PHOTOS, f"{real} has {len(photos)} photo(s). Give at least {_MIN_PHOTOS}.")
    before = start = default_settings(config.scene)
    poses, views = _sight(encoder, assets, photos) if encoder else ([], [])
    close = len(poses) >= _MIN_POSES
    if close:
        start = merged(before, {"scene": aim_viewpoints(assets, poses)})
    else:
        reason = f"The part was found in only {len(poses)} photos" if encoder else "There is no --encoder"
        say(f"{reason}, so viewpoints are left as they are, and looks are fitted to random patches.")
        each = -(-2 * frames // len(photos))
        views = [random_patch(photo.rgb, config.scene.view.size, rng) for photo in photos for _ in range(each)]
    likeness = AppearanceDistance(config, assets, close)
    # Alternate stretches, since neighbouring photos are often alike.
    for_check = np.arange(len(views)) * 4 // len(views) % 2 == 1
    to_fit, to_check = (likeness.features(np.array(views)[side]) for side in (~for_check, for_check))
    with locked(out):
        study = _open_study(out, study_name(start, config.seed, frames, fingerprint(*views, assets.mesh.part.vertices)))
        done = len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]))
        if not done:
            study.enqueue_trial(to_parameters(start))
        with Progress("Calibrating", max(trials, done), done) as progress:
            for number in range(done, trials):
                study.sampler = optuna.samplers.TPESampler(
                    seed=int(np.random.default_rng([config.seed, 9, number]).integers(2**31))
                )
                trial = study.ask()
                point = {name: trial.suggest_float(name, *bounds) for name, bounds in PARAMETERS.items()}
                # One seed for every trial, so that they differ by their settings and not by luck.
                images = likeness.images(merged(start, to_settings(point)), frames, config.seed)
                study.tell(trial, likeness.distance(images, to_fit))
                progress.update(number + 1)
        after = merged(start, to_settings(study.best_params))
        rows = {
            name: likeness.images(it, 2 * frames, config.seed + 1)
            for name, it in (("before", before), ("after", after))
        }
        distances = {name: likeness.distance(images, to_check) for name, images in rows.items()}
        _write(out, config, after, rows | {"photos": np.array(views)})
    return {**distances, "trials": max(trials, done), "photos": len(photos), "poses": len(poses), "aimed": close}
