"""Every randomization range. A pair is (low, high); lengths are in part diameters, angles in degrees."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from perception.errors import require
from perception.formats.configs import check_bounds

Range = tuple[float, float]


@dataclass(frozen=True)
class ViewRanges:
    """The camera. Its focal length follows from the distance and the span."""

    size: int = 96
    """Side of each image in pixels, a multiple of 16."""
    crop_prob: float = 0.7
    """Share of close views, which teach the pose. The rest are wide, and teach finding the part."""
    crop_span: Range = (0.75, 1.1)
    """The part's diameter over the image's side, in close views."""
    crop_shift: float = 0.1
    """How far the part may be from the middle of a close view, over the image's side."""
    detection_span: Range = (0.18, 0.7)
    detection_shift: float = 0.4
    distance: Range = (2.0, 14.0)
    elevation_deg: Range = (5.0, 88.0)
    azimuth_deg: Range = (-180.0, 180.0)
    roll_deg: Range = (-25.0, 25.0)
    aspect: Range = (0.99, 1.01)
    """fy over fx."""
    principal_shift: float = 0.05
    """How far the principal point may be from the middle, over the image's side."""

    def __post_init__(self) -> None:
        require(self.size >= 32 and self.size % 16 == 0, f"size is {self.size}. Use a multiple of 16, from 32.")
        check_bounds(self, 0, 1, "crop_prob", "crop_shift", "detection_shift", "principal_shift")
        check_bounds(self, 0.05, 3, "crop_span", "detection_span", "aspect")
        check_bounds(self, 1, 40, "distance")
        check_bounds(self, 0, 90, "elevation_deg")
        check_bounds(self, -360, 360, "azimuth_deg", "roll_deg")


@dataclass(frozen=True)
class PartRanges:
    """How the part lies. The three weights are relative."""

    upright: float = 0.5
    """Weight of standing as modelled, with the mesh's z axis up."""
    resting: float = 0.4
    """Weight of the poses in which it would stay on a table."""
    any: float = 0.1
    """Weight of any rotation at all."""
    tilt_deg: Range = (0.0, 8.0)
    absent_prob: float = 0.02
    """Share of images without the part."""
    tint: Range = (0.85, 1.15)
    """Gain on each channel of the mesh's own colours."""
    repaint_prob: float = 0.0
    """Share of images in which the part gets a random look. A mesh with no colours always does."""
    instances: tuple[int, int] = (1, 1)
    """Parts in a scene, each of a mesh picked at random."""
    spacing: Range = (1.0, 2.0)
    """Distance between scattered neighbours. At 1, the balls around them touch."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, 64, "instances", "spacing")
        check_bounds(self, 0, inf, "upright", "resting", "any", "tint")
        check_bounds(self, 0, 1, "absent_prob", "repaint_prob")
        check_bounds(self, 0, 180, "tilt_deg")
        require(self.upright + self.resting + self.any > 0, "upright, resting and any are all 0. Raise one.")


@dataclass(frozen=True)
class BinRanges:
    """Piles of `part.instances` parts, settled by physics. Lengths are in diameters of the largest part."""

    prob: float = 0.0
    """Share of images that show a pile in a bin, and not parts scattered on the ground."""
    width: Range = (1.6, 2.6)
    """Of each side, inside."""
    depth: Range = (0.4, 1.0)
    """A bin is never lower than its pile."""
    views: int = 8
    """Frames in a row that share one pile, each with its own camera and look. Settling is slower than drawing."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "prob")
        check_bounds(self, 1.1, 20, "width")
        check_bounds(self, 0.01, 20, "depth")
        check_bounds(self, 1, inf, "views")


@dataclass(frozen=True)
class RobotRanges:
    """Used when there is a `robot` file. Its joints are drawn within their limits."""

    prob: float = 0.5
    """Share of images with the robot."""
    height: Range = (0.0, 1.2)
    """Of the hand's lowest point, above the part's centre."""
    offset: Range = (0.0, 1.0)
    """Of that point from the part, along the ground."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "prob")
        check_bounds(self, 0, inf, "height", "offset")


@dataclass(frozen=True)
class ClutterRanges:
    distractors: tuple[int, int] = (2, 9)
    size: Range = (0.06, 0.4)
    """Half of a distractor's extent along each of its axes."""
    spread: float = 2.2
    """How far from the part distractors may stand."""
    occlusion_prob: float = 0.55
    """Share of images with shapes put between the camera and the part."""
    occluders: tuple[int, int] = (1, 2)
    occluder_size: Range = (0.05, 0.3)
    occluder_offset: Range = (0.15, 0.55)
    """Distance of an occluder from the line of sight to the part's centre."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 64, "distractors", "occluders")
        check_bounds(self, 0.001, 10, "size", "occluder_size", "spread")
        check_bounds(self, 0, 1, "occlusion_prob", "occluder_offset")


@dataclass(frozen=True)
class LightRanges:
    count: tuple[int, int] = (1, 3)
    intensity: Range = (0.3, 1.3)
    """Summed over the lights; 1 shows a facing surface in its own colour."""
    ambient: Range = (0.25, 0.85)
    elevation_deg: Range = (15.0, 90.0)
    tint: Range = (0.85, 1.15)
    shadow_prob: float = 0.7
    """Share of images in which the strongest light casts shadows."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, 8, "count")
        check_bounds(self, 0, 10, "intensity", "ambient", "tint")
        check_bounds(self, 0, 90, "elevation_deg")
        check_bounds(self, 0, 1, "shadow_prob")


@dataclass(frozen=True)
class MaterialRanges:
    """Looks of the ground, the backdrop and the clutter. Gloss applies to the part too."""

    texture_folder: Path | None = None
    """Images to use in place of procedural textures."""
    texture_count: int = 128
    texture_prob: float = 0.55
    """Share of the clutter with a texture."""
    background_texture_prob: float = 0.9
    background_tile: Range = (1.0, 6.0)
    """Width of one repeat of the ground's or the backdrop's texture."""
    saturation: Range = (0.0, 1.0)
    brightness: Range = (0.05, 1.0)
    specular: Range = (0.0, 0.5)
    shininess: Range = (0.05, 0.8)

    def __post_init__(self) -> None:
        check_bounds(self, 1, 4096, "texture_count")
        check_bounds(self, 0.01, 100, "background_tile")
        check_bounds(self, 0, 1, "texture_prob", "background_texture_prob")
        check_bounds(self, 0, 1, "saturation", "brightness", "specular", "shininess")


@dataclass(frozen=True)
class SceneConfig:
    view: ViewRanges = field(default_factory=ViewRanges)
    part: PartRanges = field(default_factory=PartRanges)
    clutter: ClutterRanges = field(default_factory=ClutterRanges)
    lights: LightRanges = field(default_factory=LightRanges)
    materials: MaterialRanges = field(default_factory=MaterialRanges)
    bin: BinRanges = field(default_factory=BinRanges)
    robot: RobotRanges = field(default_factory=RobotRanges)
