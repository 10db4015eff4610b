"""The ranges of visual domain randomization.

A pair is (low, high). Lengths are in diameters of the part, so that the defaults suit a part of any size.
Angles are in degrees.
"""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Literal

from perception.errors import require
from perception.formats.configs import check_bounds

Range = tuple[float, float]

_AUTO_EXPOSURE = (1.0, 1.5)


@dataclass(frozen=True)
class ViewRanges:
    """The camera's pose and intrinsics. Its focal length follows from the distance and the span.

    A training image is either a crop, which the part nearly fills and which trains pose estimation, or a wider
    detection view, which trains detection. The span is the part's apparent diameter over the image's side.
    """

    size: int = 96
    """The side of each square image in pixels, a multiple of 16."""
    crop_prob: float = 0.7
    """The probability that an image is a crop, and not a detection view."""
    crop_span: Range = (0.75, 1.1)
    crop_shift: float = 0.1
    """The part's largest offset from the middle of a crop, as a fraction of the image's side."""
    detection_span: Range = (0.18, 0.7)
    detection_shift: float = 0.4
    """Likewise, for a detection view."""
    distance: Range = (2.0, 14.0)
    """From the camera to the part's centre."""
    elevation_deg: Range = (5.0, 88.0)
    azimuth_deg: Range = (-180.0, 180.0)
    roll_deg: Range = (-25.0, 25.0)
    overhead_deg: float = 75.0
    """Above this elevation the camera takes any roll, since one that looks down has no horizon to be level with."""
    aspect: Range = (0.99, 1.01)
    """The ratio of the focal lengths, fy / fx."""
    principal_shift: float = 0.05
    """The principal point's largest offset from the middle, as a fraction of the image's side."""

    def __post_init__(self) -> None:
        require(self.size >= 32 and self.size % 16 == 0, f"size is {self.size}. Use a multiple of 16, from 32.")
        check_bounds(self, 0, 1, "crop_prob", "crop_shift", "detection_shift", "principal_shift")
        check_bounds(self, 0.05, 3, "crop_span", "detection_span", "aspect")
        check_bounds(self, 1, 40, "distance")
        check_bounds(self, 0, 90, "elevation_deg", "overhead_deg")
        check_bounds(self, -360, 360, "azimuth_deg", "roll_deg")


@dataclass(frozen=True)
class PartRanges:
    """The parts' poses, number and appearance. `upright`, `resting` and `any` are relative sampling weights."""

    upright: float = 0.5
    """The weight of the orientation in which the part was modelled, with the mesh's up axis vertical."""
    resting: float = 0.4
    """The weight of the part's stable poses on a level surface."""
    any: float = 0.1
    """The weight of a uniformly random rotation."""
    tilt_deg: Range = (0.0, 8.0)
    """A further tilt, about a random horizontal axis."""
    absent_prob: float = 0.02
    """The probability that an image shows no part."""
    tint: Range = (0.85, 1.15)
    """A factor on each channel of the mesh's colours."""
    repaint_prob: float = 0.0
    """The probability that the part gets a random colour or texture. A mesh with no colours always does."""
    metal_prob: float | None = None
    """The probability that the part is drawn as bare metal. By default, 0.5 for a mesh with no colours, and else 0."""
    instances: tuple[int, int] = (1, 1)
    """The number of parts in a scene. Each one's mesh is chosen at random."""
    spacing: Range = (1.0, 2.0)
    """The distance between scattered neighbours, over the distance at which their bounding spheres touch."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, 64, "instances", "spacing")
        check_bounds(self, 0, inf, "upright", "resting", "any", "tint")
        check_bounds(self, 0, 1, "absent_prob", "repaint_prob", "metal_prob")
        check_bounds(self, 0, 180, "tilt_deg")
        require(self.upright + self.resting + self.any > 0, "upright, resting and any are all 0. Raise one.")


@dataclass(frozen=True)
class BinRanges:
    """Piles of `part.instances` parts, dropped into a bin. Lengths are in diameters of the largest part."""

    prob: float = 0.0
    """The probability that an image shows a pile in a bin, and not parts scattered on the ground."""
    width: Range = (1.6, 2.6)
    """The inner length of each side."""
    depth: Range = (0.4, 1.0)
    """The height of the walls. They are raised to the top of the pile if it is higher."""
    views: int = 8
    """The number of consecutive frames that share one pile, since simulating it is slower than rendering it.

    Each frame has its own camera and appearance.
    """
    min_elevation_deg: float = 0.0
    """Raises the low end of `view.elevation_deg` for piles, which the walls hide from the side."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "prob")
        check_bounds(self, 1.1, 20, "width")
        check_bounds(self, 0.01, 20, "depth")
        check_bounds(self, 1, inf, "views")
        check_bounds(self, 0, 90, "min_elevation_deg")


@dataclass(frozen=True)
class RobotRanges:
    """The robot as an occluder, if there is a `robot` file. Its joints are sampled within their limits."""

    prob: float = 0.5
    """The probability that an image shows the robot."""
    height: Range = (0.0, 1.2)
    """The height of the hand's lowest point above the part's centre."""
    offset: Range = (0.0, 1.0)
    """The horizontal distance of that point from the part's centre."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 1, "prob")
        check_bounds(self, 0, inf, "height", "offset")


@dataclass(frozen=True)
class ClutterRanges:
    """Primitive shapes: distractors on the ground around the part, and occluders between it and the camera."""

    distractors: tuple[int, int] = (2, 9)
    size: Range = (0.06, 0.4)
    """Half of a distractor's extent along each of its axes."""
    spread: float = 2.2
    """A distractor's largest distance from the part."""
    occlusion_prob: float = 0.55
    """The probability that an image has occluders."""
    occluders: tuple[int, int] = (1, 2)
    occluder_size: Range = (0.05, 0.3)
    """Half of an occluder's extent along each of its axes."""
    occluder_offset: Range = (0.15, 0.55)
    """An occluder's distance from the ray between the camera and the part's centre."""
    meshes: tuple[int, int] = (1, 5)
    """How many of the render config's `clutter_meshes` are tried for a place around the part."""
    target_prob: float = 0.1
    """The probability that an image with such meshes is a hard negative: it frames one of them, and has no part."""

    def __post_init__(self) -> None:
        check_bounds(self, 0, 64, "distractors", "occluders", "meshes")
        check_bounds(self, 0.001, 10, "size", "occluder_size", "spread")
        check_bounds(self, 0, 1, "occlusion_prob", "occluder_offset", "target_prob")


@dataclass(frozen=True)
class LightRanges:
    """Directional lights, and ambient light."""

    count: tuple[int, int] = (1, 3)
    intensity: Range = (0.3, 1.3)
    """The sum over the directional lights. At 1, a surface that faces them shows its unshaded colour."""
    ambient: Range = (0.25, 0.85)
    elevation_deg: Range = (15.0, 90.0)
    tint: Range = (0.85, 1.15)
    """A factor on each colour channel of each light."""
    shadow_prob: float = 0.7
    """The probability that the strongest light casts shadows."""

    def __post_init__(self) -> None:
        check_bounds(self, 1, 8, "count")
        check_bounds(self, 0, 10, "intensity", "ambient", "tint")
        check_bounds(self, 0, 90, "elevation_deg")
        check_bounds(self, 0, 1, "shadow_prob")


@dataclass(frozen=True)
class ShadingRanges:
    """How a pose encoder's frames are shaded. Replicator has its own antialiasing and ambient occlusion."""

    samples: int = 1
    """Rays for each pixel. More than one antialias the edges and soften the shadows, and take that much longer."""
    ambient_occlusion: Range = (0.3, 1.0)
    """Its strength. It darkens creases, and the ground where something touches it."""
    exposure: Range | Literal["auto"] | None = "auto"
    """The lights are scaled until the sum of their intensities, with the ambient one, lies in this range.

    `auto` is (1, 1.5), unless `lights.intensity` or `lights.ambient` is set. Then, as with null, they are not scaled.
    """

    def __post_init__(self) -> None:
        check_bounds(self, 1, 64, "samples")
        check_bounds(self, 0, 1, "ambient_occlusion")
        if self.exposure != "auto":
            check_bounds(self, 0.1, inf, "exposure")


@dataclass(frozen=True)
class MaterialRanges:
    """Materials of the ground, the backdrop and the clutter. `specular` and `shininess` apply to the part too."""

    texture_folder: Path | None = None
    """Images to use in place of procedural textures."""
    texture_count: int = 128
    texture_prob: float = 0.55
    """The probability that a clutter shape has a texture, and not a plain colour."""
    background_texture_prob: float = 0.9
    """Likewise, for the ground and the backdrop."""
    background_tile: Range = (1.0, 6.0)
    """The width of one repeat of the ground's or the backdrop's texture."""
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
class PixelRanges:
    """The whole frames of `--observation pixels`. They also follow `lights`, `materials` and the part's appearance."""

    width: int = 128
    """In pixels, a multiple of 16. The height follows from the camera's aspect ratio."""
    supersample: int = 2
    """A pixel's colour is the mean of this many samples along each side, as when a real frame is reduced."""
    appearance: Literal["randomized", "plain", "held_out"] = "randomized"
    """`plain` has fixed colours and light, and no textures or clutter. `held_out` is the held-out simulated camera."""
    room_seed: int | None = None
    """With a seed, all frames show one table in one room, as those of a real fixed camera do."""
    camera_shift: float = 0.005
    """The most by which a camera is away from its calibrated position, in metres."""
    camera_turn_deg: float = 0.3
    focal_error: float = 0.005
    """The largest relative error of its focal length."""
    table_tile: Range = (1.5, 20.0)
    """The width of one repeat of the table's texture."""
    texture_contrast: Range = (0.1, 1.0)
    """A factor on each texture's contrast. At full contrast, many of them would hide a small part."""
    distractors: tuple[int, int] = (0, 12)
    distractor_size: Range = (0.06, 0.8)
    """Half of a distractor's extent, before each of its sides is varied."""
    part_sized_prob: float = 0.3
    """The probability that a distractor has about the part's size instead."""
    occlusion_prob: float = 0.15
    """The probability that distractors may hide some of the part."""
    arm_tint: Range = (0.8, 1.2)
    """A factor on each channel of the arm's colours."""
    arm_repaint_prob: float = 0.25
    frames_per_episode: int = 5
    """The moments of each of the scripted expert's episodes that a dataset keeps."""
    action_noise: Range = (0.0, 0.5)
    """The standard deviation of the noise on the expert's actions, which are between -1 and 1."""
    goal_error_prob: float = 0.5
    """The probability that the expert spends some of an episode aiming beside the part."""

    def __post_init__(self) -> None:
        require(self.width >= 32 and self.width % 16 == 0, f"width is {self.width}. Use a multiple of 16, from 32.")
        check_bounds(self, 32, 2048, "width")
        check_bounds(self, 1, 4, "supersample")
        check_bounds(self, 0, inf, "room_seed", "arm_tint")
        check_bounds(self, 0, 0.5, "camera_shift", "focal_error")
        check_bounds(self, 0, 45, "camera_turn_deg")
        check_bounds(self, 0, 64, "distractors")
        check_bounds(self, 0.001, 100, "table_tile", "distractor_size")
        check_bounds(self, 1, 1000, "frames_per_episode")
        check_bounds(self, 0, 1, "part_sized_prob", "occlusion_prob", "arm_repaint_prob", "goal_error_prob")
        check_bounds(self, 0, 2, "action_noise", "texture_contrast")


@dataclass(frozen=True)
class SceneConfig:
    """The `scene` section of a render config."""

    view: ViewRanges = field(default_factory=ViewRanges)
    part: PartRanges = field(default_factory=PartRanges)
    clutter: ClutterRanges = field(default_factory=ClutterRanges)
    lights: LightRanges = field(default_factory=LightRanges)
    shading: ShadingRanges = field(default_factory=ShadingRanges)
    materials: MaterialRanges = field(default_factory=MaterialRanges)
    bin: BinRanges = field(default_factory=BinRanges)
    robot: RobotRanges = field(default_factory=RobotRanges)
    pixels: PixelRanges = field(default_factory=PixelRanges)

    @property
    def exposure(self) -> Range | None:
        """`shading.exposure`, with `auto` resolved."""
        if self.shading.exposure != "auto":
            return self.shading.exposure
        has_default_lights = (
            self.lights.intensity == LightRanges.intensity and self.lights.ambient == LightRanges.ambient
        )
        return _AUTO_EXPOSURE if has_default_lights else None
