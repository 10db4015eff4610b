"""The work of each stage of a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback

from perception.adapt.command import run_command
from perception.adapt.photos import Photo, list_photos, load_photos
from perception.console import track
from perception.evaluate.features import RESNET, load_extractor
from perception.evaluate.gap import MIN_IMAGES, compare, embed_all
from perception.evaluate.overlay import overlay
from perception.formats.bop import write_scene
from perception.formats.cameras import write_camera
from perception.formats.configs import merged, write_yaml
from perception.formats.dataset import Dataset
from perception.formats.depth import depth_files
from perception.formats.images import write_image
from perception.formats.lenses import photos_camera
from perception.geometry.camera import Camera
from perception.geometry.drawing import contact_sheet
from perception.geometry.poses import transform
from perception.geometry.views import cut_view
from perception.pipeline.folder import RunFolder
from perception.policy.config import PolicyConfig, make_policy_config
from perception.robot.cell import Cell
from perception.robot.stage import Stage
from perception.runtime.locator import Locator

_SHOWN = 6


def take_stand_in_photos(run: RunFolder, cell: Cell) -> None:
    """Unlabelled photos to adapt to, and a labelled scene of others for scoring."""
    rng = np.random.default_rng([run.config.render.seed, 6])
    stage = Stage(cell, None, rng)
    count = run.config.counts.photos or int(np.clip(3 * run.config.minutes, 8, 40))
    for number in track(range(count), "Taking stand-in photos", count):
        write_image(run.photos / f"{number:06d}.jpg", stage.snapshot(rng).rgb)
    write_scene(run.stand_in_scene, (stage.snapshot(rng) for _ in track(range(count), "Labelling others", count)))
    write_camera(run.camera, stage.cell.camera)  # Last, so that it marks the stage as done.


def own_camera(run: RunFolder) -> Camera:
    return photos_camera(run.camera, list_photos(run.photos))


def own_photos(run: RunFolder, most: int) -> list[Photo]:
    return load_photos(run.photos, own_camera(run), most, depth_files(run.config.inputs, run.camera))


def fit_encoder(
    run: RunFolder, dataset: Path, out: Path, steps: int, photos: int, callbacks: Sequence[Callback]
) -> Path:
    real = None if run.config.source_only else str(run.photos)
    paths = {"synthetic": str(dataset), "real": real, "camera": str(run.camera)}
    config = merged(
        {"seed_everything": run.config.render.seed, "data": {"seed": run.config.render.seed}},
        merged(
            run.config.fit,
            {
                "trainer": {"max_steps": steps, "default_root_dir": str(out)},
                "data": paths | {"photos": {"most": photos}},
            },
        ),
    )
    write_yaml(out / "fit.yaml", config)
    return run_command(["fit", "-c", str(out / "fit.yaml")], callbacks)


def policy_config(run: RunFolder) -> PolicyConfig:
    paths = {"encoder": run / "encoder.onnx", "dataset": run.dataset, "camera": run.sized_camera, "out": run / "policy"}
    iterations = run.config.counts.policy_iterations
    values = {"seed": run.config.render.seed, **run.config.policy, **paths}
    values = merged(values, {"task": {"name": run.config.task}} if run.config.task != "none" else {})
    return make_policy_config(values | ({"iterations": iterations} if iterations else {}), "the config", "policy.")


def _close_renders(dataset: Dataset, locator: Locator, most: int) -> list[np.ndarray]:
    """The dataset's last close views: framed as the photos' crops are, and the least trained on."""
    part, optics, found = locator.part, locator.optics, []
    for index in reversed(range(len(dataset))):
        frame = dataset[index]
        for instance in (it for it in frame.instances[:1] if it.object_id == part.object_id):
            size = frame.camera.fx * part.diameter / transform(instance.camera_from_part, part.centre)[2]
            found += [frame.rgb] * bool(size > 0.8 * optics.span * optics.size)
        if len(found) >= most:
            break
    return found


def examine_photos(run: RunFolder, locator: Locator, most: int, gap_images: int) -> dict[str, Any]:
    """What can be said without labels: how often the part is found, and how far its crops are from the renders."""
    photos = own_photos(run, most)
    estimates = [
        locator.locate(it.rgb, it.camera, depth=it.depth) for it in track(photos, "Examining photos", len(photos))
    ]
    confidences = np.array([estimate.confidence if estimate else 0.0 for estimate in estimates])
    order = np.argsort(confidences, kind="stable")
    for name, chosen in (("least_confident", order[:_SHOWN]), ("most_confident", order[::-1][:_SHOWN])):
        drawn = [overlay(photos[at].rgb, photos[at].camera, locator.part, estimates[at]) for at in chosen]
        height = 420 * photos[0].camera.height // photos[0].camera.width
        write_image(run / f"pictures/{name}.jpg", contact_sheet(drawn, 3, 420, height))
    crops = [cut_view(photo.rgb, photo.camera, it.view) for photo, it in zip(photos, estimates, strict=True) if it]
    renders = _close_renders(Dataset(run.dataset), locator, gap_images)
    for name, images in (("renders", renders), ("crops", crops)):
        if images:
            write_image(run / f"pictures/{name}.jpg", contact_sheet(images[:: -(-len(images) // 15)], 5, 124))
    gaps = {}
    if min(len(crops), len(renders)) >= MIN_IMAGES and locator.optics.inputs == "rgb":
        generic = [RESNET] if run.config.fit.get("model", {}).get("network", {}).get("pretrained", True) else []
        for features in [*generic, str(run / "encoder.onnx")]:
            extractor, name = load_extractor(features), Path(features).name
            sides = embed_all(renders, extractor), embed_all(crops, extractor)
            gaps[name] = compare(*sides, name, np.random.default_rng(run.config.render.seed))
    return {
        "source": "simulated stand-in" if run.simulated else "camera",
        "count": len(photos),
        "found": len(crops),
        "median_confidence": float(np.median(confidences)),
        "gap": gaps,
    }
