"""Opens encoder.onnx."""

from functools import partial
from pathlib import Path

from perception.errors import require
from perception.formats.model_metadata import EncoderMetadata
from perception.formats.models import decode_mesh, open_model
from perception.runtime.pose.estimator import PoseEstimator
from perception.runtime.pose.maps import InputSpec, output_names


def load_pose_estimator(path: str | Path, object_id: int | None = None) -> PoseEstimator:
    """`object_id` picks the part that `locate` looks for, where the encoder has several. By default, the first."""
    return open_encoder(Path(path), object_id)[0]


def open_encoder(path: Path, object_id: int | None = None) -> tuple[PoseEstimator, EncoderMetadata]:
    """With the file's metadata."""
    session, metadata = open_model(path, "encoder", accelerated=True)
    parts = [decode_mesh(text).part for text in (metadata["mesh"], *metadata.get("more_meshes", []))]
    ids = [part.object_id for part in parts]
    require(object_id in (None, *ids), f"{path} has no object {object_id}. Choose among {ids}.")
    part = parts[0 if object_id is None else ids.index(object_id)]
    return PoseEstimator(
        partial(session.run, output_names(len(parts))), part, InputSpec(**metadata["optics"]), parts
    ), metadata
