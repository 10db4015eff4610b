"""What can be measured of a visuomotor encoder without labels: how often it finds the part, and the domain gap."""

from collections.abc import Sequence

import cv2
import numpy as np

from perception.console import track
from perception.data.photos import Photo
from perception.evaluate.gap import MIN_IMAGES
from perception.evaluate.overlay import overlay_keypoints
from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.pipeline.domain_gap import GAP_IMAGES, DomainImages, add_gaps
from perception.pipeline.folder import RunFolder
from perception.pipeline.unlabelled_evaluation import OVERLAY_WIDTH, examples_to_show
from perception.report.schema import REAL_CAMERA, SIMULATED_CAMERA, PoseExample, UnlabelledEvaluation
from perception.runtime.visuomotor import MIN_PRESENCE, EncodedImages, OnnxVisuomotorEncoder


def evaluate_frames(run: RunFolder, features: str | None = None) -> UnlabelledEvaluation:
    """Also writes the report's pictures. `features` names the network that measures the gap, as `gap` takes it."""
    encoder = OnnxVisuomotorEncoder(run.encoder_onnx)
    photos = run.read_photos(run.config.counts.photos or GAP_IMAGES)
    encodings = [
        encoder.encode(photo.rgb[None], None if photo.depth is None else photo.depth[None])
        for photo in track(photos, "Encoding the photos", len(photos))
    ]
    part = encoder.keypoint_names.index("part")
    presence = [float(encoding.presence[0, part]) for encoding in encodings]
    evaluation: UnlabelledEvaluation = {
        "source": SIMULATED_CAMERA if run.simulated else REAL_CAMERA,
        "count": len(photos),
        "found": sum(value >= MIN_PRESENCE for value in presence),
        "median_confidence": float(np.median(presence)),
        "poses": _draw_predictions(run, encoder, photos, encodings, presence),
        "gap": {},
    }

    # At the size of the renders, or any network would tell the two apart by their sharpness.
    size = (encoder.spec.width, encoder.spec.height)
    small_photos = [cv2.resize(photo.rgb, size, interpolation=cv2.INTER_AREA) for photo in photos]
    images = DomainImages(_last_renders(Dataset(run.dataset)), small_photos, [photo.name for photo in photos])
    images.write_sheets(run.pictures)
    if min(len(images.photos), len(images.renders)) >= MIN_IMAGES and encoder.spec.inputs == "rgb":
        add_gaps(evaluation, run, images, features)
    return evaluation


def _last_renders(dataset: Dataset) -> list[np.ndarray]:
    """Frames of the first camera, from the dataset's end, which is held out."""
    renders = []
    for index in reversed(range(len(dataset))):
        frame = dataset[index]
        if frame.workcell and frame.workcell.camera_index == 0:
            renders.append(frame.rgb)
        if len(renders) >= GAP_IMAGES:
            break
    return renders


def _draw_predictions(
    run: RunFolder,
    encoder: OnnxVisuomotorEncoder,
    photos: Sequence[Photo],
    encodings: Sequence[EncodedImages],
    presence: Sequence[float],
) -> list[PoseExample]:
    rows: list[PoseExample] = []
    for number, index in enumerate(examples_to_show(presence)):
        photo = photos[index]
        encoding = encodings[index]
        scale = OVERLAY_WIDTH / photo.rgb.shape[1]
        rgb = cv2.resize(photo.rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        keypoints = (encoding.keypoints[0] + 0.5) * scale - 0.5
        x, y, z = encoding.state[0, :3]  # A workcell's state begins with the part's centre.
        captions = [f"part at {x:.3f} {y:.3f} {z:.3f} m"] if presence[index] >= MIN_PRESENCE else []
        picture = f"prediction_{number}.jpg"
        drawn = overlay_keypoints(rgb, keypoints, encoding.presence[0], encoder.keypoint_names, captions)
        write_image(run.pictures / picture, drawn)
        rows.append({"name": photo.name, "confidence": presence[index], "picture": picture})
    return rows
