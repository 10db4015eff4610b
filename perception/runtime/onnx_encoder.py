"""Opens encoder.onnx."""

from functools import partial
from pathlib import Path

from perception.formats.models import decode_mesh, open_model
from perception.runtime.locator import Locator
from perception.runtime.maps import OUTPUTS, Optics


def load_locator(path: str | Path) -> Locator:
    session, metadata = open_model(Path(path), "encoder")
    return Locator(
        partial(session.run, list(OUTPUTS)), decode_mesh(metadata["mesh"]).part, Optics(**metadata["optics"])
    )
