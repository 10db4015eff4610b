"""Opens encoder.onnx."""

from functools import partial
from pathlib import Path

from perception.errors import require
from perception.formats.model_metadata import EncoderMetadata
from perception.formats.models import decode_mesh, decoding, open_model
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.maps import InputSpec, output_names
from perception.runtime.pose.settings import EstimatorSettings


def load_pose_estimator(path: str | Path, object_id: int | None = None) -> PoseEstimator:
    """Opens an exported encoder.

    If it has several parts, `object_id` chooses the one that `estimate_pose` detects. The default is the first.
    """
    estimator, _ = open_encoder(Path(path), object_id)
    return estimator


def open_encoder(path: Path, object_id: int | None = None) -> tuple[PoseEstimator, EncoderMetadata]:
    """Does what `load_pose_estimator` does, and also returns the file's metadata."""
    session, metadata = open_model(path, "encoder", accelerated=True)
    with decoding(path):
        parts = [decode_mesh(text).part for text in (metadata["mesh"], *metadata["more_meshes"])]
        settings = EstimatorSettings.from_stored(metadata["estimator"])
        input_spec = InputSpec(**metadata["optics"])
    object_ids = [part.object_id for part in parts]
    if object_id is None:
        object_id = object_ids[0]
    require(object_id in object_ids, f"{path} has no object {object_id}. Choose among {object_ids}.")
    chosen_part = parts[object_ids.index(object_id)]
    network = partial(session.run, output_names(len(parts), settings.has_instance_masks))
    return PoseEstimator(network, chosen_part, input_spec, parts, settings), metadata
