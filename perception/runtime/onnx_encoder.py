"""Opens encoder.onnx."""

from functools import partial
from pathlib import Path
from typing import Any

from perception.errors import require
from perception.formats.models import decode_mesh, open_model
from perception.runtime.locator import Locator
from perception.runtime.maps import Optics, output_names


def load_locator(path: str | Path, object_id: int | None = None) -> Locator:
    """`object_id` picks the part that `locate` looks for, where the encoder has several. By default, the first."""
    return open_encoder(Path(path), object_id)[0]


def open_encoder(path: Path, object_id: int | None = None) -> tuple[Locator, dict[str, Any]]:
    """With the file's metadata."""
    session, metadata = open_model(path, "encoder", accelerated=True)
    parts = [decode_mesh(text).part for text in (metadata["mesh"], *metadata.get("more_meshes", []))]
    ids = [part.object_id for part in parts]
    require(object_id in (None, *ids), f"{path} has no object {object_id}. Choose among {ids}.")
    part = parts[0 if object_id is None else ids.index(object_id)]
    return Locator(partial(session.run, output_names(len(parts))), part, Optics(**metadata["optics"]), parts), metadata
