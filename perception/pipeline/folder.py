"""Where a run keeps its files, and how it reads its photos."""

from dataclasses import dataclass
from pathlib import Path

from perception.data.photos import Photo, list_adaptation_photos, load_photos
from perception.formats.depth import depth_files
from perception.formats.photo_cameras import photos_camera
from perception.geometry.camera import Camera
from perception.pipeline.config import RunConfig
from perception.training.selection import BEST

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.json"
HELD_OUT_FOLDER = "stand_in"
"""Holds what the held-out simulated camera rendered."""


@dataclass(frozen=True)
class RunFolder:
    root: Path
    config: RunConfig

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    @property
    def seed(self) -> int:
        return self.config.render.seed

    @property
    def simulated(self) -> bool:
        """Whether the photos come from the held-out simulated camera."""
        return self.config.real is None

    @property
    def photos(self) -> Path:
        return self.config.real or self.root / HELD_OUT_FOLDER / "unlabelled"

    @property
    def camera(self) -> Path:
        return self.config.camera or self.root / HELD_OUT_FOLDER / "camera.json"

    @property
    def sized_camera(self) -> Path:
        """A camera file that states its image size, for the stages that have no photo to take the size from."""
        completed_copy = self.root / "camera.json"
        return completed_copy if completed_copy.is_file() else self.camera

    @property
    def held_out_scene(self) -> Path:
        """A labelled BOP scene from the held-out simulated camera."""
        return self.root / HELD_OUT_FOLDER / "test" / "000000"

    @property
    def held_out_dataset(self) -> Path:
        """What a pixel run has in its place: a workcell dataset."""
        return self.root / HELD_OUT_FOLDER / "test"

    @property
    def dataset(self) -> Path:
        return self.root / "synthetic"

    @property
    def encoder_checkpoint(self) -> Path:
        return self.root / "encoder" / BEST

    @property
    def encoder_onnx(self) -> Path:
        return self.root / "encoder.onnx"

    @property
    def policy_onnx(self) -> Path:
        return self.root / "policy.onnx"

    @property
    def pictures(self) -> Path:
        return self.root / "pictures"

    def read_camera(self) -> Camera:
        return photos_camera(self.camera, list_adaptation_photos(self.photos))

    def read_photos(self, max_photos: int) -> list[Photo]:
        return load_photos(self.photos, self.read_camera(), max_photos, depth_files(self.config.inputs, self.camera))
