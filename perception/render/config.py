"""The settings that decide a dataset's content."""

from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Literal, Self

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
    tiles: int = 16
    """How many frames are drawn in one step. They have the same lights."""
    views: int = 4
    """How many of those frames show one scene, from different viewpoints. A workcell's frames each have their own."""
    environment: Path | None = None
    """A USD file that takes the place of the ground, the table and the walls."""
    environment_prob: float = 0.5
    """The probability that a scene is in it. The others keep the variety of random surroundings."""
    environment_anchor: str | None = None
    """The path of a prim in it, which marks where the part lies, or a workcell's base frame. By default, its origin."""
    materials: tuple[Path, ...] = ()
    """MDL files, or folders of them."""
    material_prob: float = 0.5
    """The probability that one of them takes the place of a random texture."""
    hook: Path | None = None
    """A Python file whose `randomize(stage, root, rng)` Isaac Sim calls for each scene."""

    def __post_init__(self) -> None:
        check_bounds(self, 2, 1024, "subframes")  # With one, textures are missing.
        check_bounds(self, 0.001, 1000, "light_gain")
        check_bounds(self, 1, 256, "tiles", "views")
        check_bounds(self, 0, 1, "material_prob")
        check_bounds(self, 0.01, 1, "environment_prob")
        require(self.environment or not self.environment_anchor, "environment_anchor is set, but environment is not.")

    @property
    def user_files(self) -> list[Path]:
        """Those that change what a scene holds."""
        return [path for path in (self.environment, *self.materials, self.hook) if path]

    def with_absolute_paths(self) -> Self:
        """`dome_folder` stays as it is, since datasets that are begun have stored it so."""
        return replace(
            self,
            environment=self.environment and self.environment.resolve(),
            materials=tuple(path.resolve() for path in self.materials),
            hook=self.hook and self.hook.resolve(),
        )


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
