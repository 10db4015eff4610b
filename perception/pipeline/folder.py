"""Where a run keeps things."""

from dataclasses import dataclass
from pathlib import Path

from perception.pipeline.config import RunConfig


@dataclass(frozen=True)
class RunFolder:
    root: Path
    config: RunConfig

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    @property
    def simulated(self) -> bool:
        """Whether the photos come from the stand-in camera."""
        return self.config.real is None

    @property
    def photos(self) -> Path:
        return self.config.real or self.root / "stand_in" / "unlabelled"

    @property
    def camera(self) -> Path:
        return self.config.camera or self.root / "stand_in" / "camera.json"

    @property
    def sized_camera(self) -> Path:
        """For the stages that have no photo to take the size from."""
        return self.root / "camera.json" if (self.root / "camera.json").is_file() else self.camera

    @property
    def held_out_scene(self) -> Path:
        return self.root / "stand_in" / "test" / "000000"

    @property
    def dataset(self) -> Path:
        return self.root / "synthetic"

    @property
    def pictures(self) -> Path:
        return self.root / "pictures"
