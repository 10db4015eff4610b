"""Crops of the part in unlabelled photos, framed as an encoder's training renders are."""

from pathlib import Path

import numpy as np

from perception.console import track
from perception.data.photos import find_camera, load_photos
from perception.errors import require
from perception.evaluate.features import open_pose_estimator
from perception.formats.cameras import camera_among
from perception.formats.depth import depth_files
from perception.geometry.poses import transform
from perception.geometry.views import cut_view
from perception.runtime.pose.estimator import MIN_CONFIDENCE

_PHOTOS_PER_CROP = 2  # The part is not detected in all of them.


def crop_photos(encoder: Path, real: Path, count: int) -> list[np.ndarray]:
    """Returns up to `count` crops (S, S, 3) uint8, around what the encoder detects in photos spread over a folder."""
    estimator = open_pose_estimator(encoder)
    depths = depth_files(estimator.input_spec.inputs, camera_among(real) or real / "camera.json")
    photos = load_photos(real, find_camera(real, None), _PHOTOS_PER_CROP * count, depths)
    crops = []
    for photo in track(photos, "Detecting the part", len(photos)):
        result = estimator.estimate_reported(photo.rgb, photo.camera, MIN_CONFIDENCE, None, photo.depth)
        for estimate in result.estimates:
            part_estimator = estimator.for_part(estimate.object_id)
            view = part_estimator.crop_view(transform(estimate.camera_from_part, part_estimator.part.centre))
            crops.append(cut_view(photo.rgb, photo.camera, view))
    require(
        crops, f"{encoder} detects the part in none of {len(photos)} photos. Leave out --encoder to see them whole."
    )
    return crops[:: max(1, len(crops) // count)][:count]
