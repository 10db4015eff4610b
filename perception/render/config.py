"""The settings that decide a dataset's content."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Literal

from perception.errors import require
from perception.formats.configs import check_bounds
from perception.scene.config import SceneConfig


@dataclass(frozen=True)
class ReplicatorConfig:
    """Only the Replicator back end reads these. `sim2real check-replicator` says which values a machine needs."""

    subframes: int = 16
    """How many times each frame is drawn, so that the ghost of the previous scene fades."""
    light_gain: float = 1.0
    """A factor on the intensity of every light."""
    path_tracing: bool = False
    """Whether to use the offline path tracer in place of the real-time renderer."""
    dome_folder: Path | None = None
    """A folder of panoramas in Radiance's .hdr format, which light the scenes in place of procedural ones."""

    def __post_init__(self) -> None:
        check_bounds(self, 2, 1024, "subframes")  # With one, textures are missing.
        check_bounds(self, 0.001, 1000, "light_gain")


@dataclass(frozen=True)
class RenderConfig:
    """What to render. A frame's scene depends only on these settings, the files that they name, and its number."""

    mesh: Path | None = None
    """The part's mesh file. Without it, the built-in part is drawn."""
    more_meshes: tuple[Path, ...] = ()
    """The meshes of other parts. They share `units`, and their symmetries are `auto` unless `symmetry` is `none`."""
    clutter_meshes: tuple[Path, ...] = ()
    """Mesh files, or folders of them, of things that lie around the part. They share `units`, and get no labels."""
    robot: Path | None = None
    """An MJCF or URDF file, to draw near the part in random poses."""
    camera: Path | None = None
    """A camera file. With it, full frames are drawn with that camera's size and distortion, in place of crops."""
    units: Literal["m", "cm", "mm", "in"] | None = None
    """The mesh's units. Without them they are inferred from its size, where that is safe."""
    up: Literal["x", "y", "z", "-x", "-y", "-z"] | None = None
    """The mesh's axis that points up when the part stands. Without it: y for glTF, a USD stage's own, or z."""
    object_id: int | None = None
    """The id in labels and results. Without it, the number in `obj_NNNNNN.ply`, or 1."""
    symmetry: str = "auto"
    """`auto` (from models_info.json, or else found from the mesh), `none`, or axes such as `z:6` or `z:round,x:2`."""
    seed: int = 0
    appearances: Literal[1, 2] = 1
    """With 2, each odd frame is the scene before it with other materials and lights, for contrastive training."""
    shard_size: int = 500
    """Frames in a shard. An interrupted job loses at most one shard for each worker."""
    scene: SceneConfig = field(default_factory=SceneConfig)
    replicator: ReplicatorConfig = field(default_factory=ReplicatorConfig)

    def __post_init__(self) -> None:
        check_bounds(self, 0, inf, "seed", "object_id")
        check_bounds(self, 1, 100_000, "shard_size")
        require(self.mesh or not self.more_meshes, "more_meshes is set, but mesh is not. Give the first part as mesh.")
