"""`sim2real check-replicator`: tries, on real hardware, each thing that the back end assumes about Isaac Sim."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import trimesh

from perception.console import track
from perception.errors import UserError, require
from perception.formats.meshes import diameter_of
from perception.geometry.camera import Camera, valid_depth
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, orbit, rigid
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou
from perception.pipeline.doctor import Finding, attempt
from perception.render.backends.replicator import Replicator
from perception.render.config import RenderConfig
from perception.render.frame_generator import load_assets
from perception.render.replicator.frames import covering_camera
from perception.render.replicator.process import LOG_NAME, Capture, WorkerFailed
from perception.render.replicator.renderer import ReplicatorRenderer
from perception.render.replicator.shared_scenes import SharedScenes
from perception.render.replicator.usd_scene import GAMMA
from perception.scene.assets import make_assets
from perception.scene.config import SceneConfig
from perception.scene.description import Light, Material, MeshInstance, Scene, Shape

# The block's positions along the world's y axis, in metres. The outer two are too far apart to overlap.
_LEFT = -0.08
_MIDDLE = 0.0
_RIGHT = 0.08

_RED_CHANNEL = 0
_BLUE_CHANNEL = 2
_GREY_ALBEDO = 0.5
_GREY_GROUND = Material(np.full(3, _GREY_ALBEDO))
_BLUE_TEXTURED_GROUND = Material(np.ones(3), texture=0)

_SUBFRAME_CHOICES = (2, 4, 8, 16, 32, 64, 128)
_CONVERGED_SUBFRAMES = 512
_MAX_GHOST_LEVELS = 4  # The mean difference from the converged image, out of 255.
_MAX_DEPTH_ERROR = 0.005  # Diameters.
_MAX_MASK_SHIFT = 0.1  # Pixels of a stored frame.
_MIN_IMAGE_IOU = 0.9
_MIN_MASK_IOU = 0.95
_MAX_MEMORY_GROWTH = 1.1  # As a factor, after the first tenth of the long run.


def check_replicator(backend: Replicator, config: RenderConfig, frames: int) -> Iterator[Finding]:
    """Yields the result of each check as soon as it is known.

    The first checks draw a fixed test scene with the user's Replicator settings. The last one draws `frames` of the
    user's own scenes, and watches the worker's memory.
    """
    checks = _BlockSceneChecks(backend, replace(config, scene=SceneConfig()))
    with checks.renderer:
        first_finding = attempt("Arrays", checks.check_arrays)
        yield first_finding
        if first_finding.state != "ok":
            checks.renderer.keep_folder = True
            yield Finding("FAIL", "The rest", f"not tried; see {checks.renderer.folder / LOG_NAME}")
            return
        yield attempt("Depth", checks.check_depth)
        yield attempt("Pixel origin", checks.check_pixel_origin)
        yield attempt("Colours", checks.check_colours)
        yield attempt("Large move", checks.check_large_move)
        yield attempt("Tiles", checks.check_tiles)
        yield attempt("Ghosts", checks.check_ghosts)
        yield attempt("Light", checks.check_light)
        yield attempt("Exit status", checks.check_exit_status)
    yield attempt("Long run", lambda: _check_long_run(backend, config, frames))


class _BlockSceneChecks:
    """Checks on a scene of one red block, in which every right answer is known.

    Each `check_*` method returns what it found, or raises a UserError that says what is wrong.
    """

    def __init__(self, backend: Replicator, config: RenderConfig) -> None:
        block = trimesh.creation.box((0.08, 0.06, 0.04))
        self._part = Part(np.array(block.vertices), np.array(block.faces), diameter_of(block.vertices))
        red_vertices = np.full((8, 3), (200, 20, 20), np.uint8)
        blue_textures = np.full((1, 8, 8, 3), (30, 30, 200), np.uint8)
        assets = make_assets(Mesh(self._part, red_vertices), blue_textures)
        uniform_domes = np.ones_like(backend.domes[:1])
        self.renderer = ReplicatorRenderer(backend.isaac, config, assets, uniform_domes)

        size = config.scene.view.size
        self._settings = config.replicator
        self._camera = Camera.centred(size, size, 1.6 * size)
        self._capture_camera = covering_camera(self._camera, self.renderer.layout.mosaic.tile_size).camera
        self._world_from_camera = orbit(np.zeros(3), 0.5, 0.3, 1.0)

    def _capture(
        self, position: float = _MIDDLE, ground: Material | None = None, subframes: int | None = None
    ) -> Capture:
        """Every tile shows the same view, so that tiles in another order fail `check_tiles` alone."""
        scenes = [self._scene(position, ground)] * self.renderer.layout.mosaic.tiles
        return self._capture_step(scenes, subframes)[0]

    def _capture_step(self, scenes: list[Scene], subframes: int | None = None) -> list[Capture]:
        path = self.renderer.submit(scenes, subframes or self._settings.subframes)
        return self.renderer.collect(path, scenes)

    def _scene(self, position: float, ground: Material | None) -> Scene:
        """The block, lit half by the dome and half from above. Without `ground`, it floats in empty space."""
        block = MeshInstance(0, _world_from_block(position), Material(np.ones(3)), keeps_own_colours=True)
        shapes = [Shape("plane", np.eye(4), np.full(3, 5.0), ground)] if ground else []
        light = Light(direction=np.array([0, 0, -1.0]), colour=np.full(3, 0.5), casts_shadow=False)
        return Scene(self._camera, self._world_from_camera, [block], shapes, [light], ambient=np.full(3, 0.5))

    def _true_depth(self, position: float = _MIDDLE) -> np.ndarray:
        """(H, W) metres, at the size of a capture, and 0 off the block."""
        camera_from_block = invert(self._world_from_camera) @ _world_from_block(position)
        return draw_depth(self._part, camera_from_block, self._capture_camera)

    def check_arrays(self) -> str:
        capture = self._capture()
        require(capture.labels.any(), f"the part has no label in {capture.layout}")
        return capture.layout

    def check_depth(self) -> str:
        capture = self._capture()
        true_depth = self._true_depth()
        depth = valid_depth(capture.depth)

        background_value = capture.depth[0, 0]
        false_surface_fraction = np.mean(depth[true_depth == 0] > 0)
        require(false_surface_fraction < 0.02, f"empty space reads as {background_value:g} m, like a surface")

        error = np.median(np.abs(depth - true_depth)[true_depth > 0])
        require(error < _MAX_DEPTH_ERROR * self._part.diameter, f"it is {error * 1000:.1f} mm from the mesh's")
        return f"within {error * 1000:.2f} mm of the mesh's, and {background_value:g} in empty space"

    def check_pixel_origin(self) -> str:
        mask_centroid = np.argwhere(self._capture().labels).mean(axis=0)
        true_centroid = np.argwhere(self._true_depth()).mean(axis=0)
        shift = np.abs(mask_centroid - true_centroid).max()
        stored_shift = shift * self._camera.fx / self._capture_camera.fx
        detail = f"the mask is {shift:.2f} drawn pixels from the mesh, which is {stored_shift:.2f} stored ones"
        require(stored_shift < _MAX_MASK_SHIFT, detail)
        return detail

    def check_colours(self) -> str:
        rgb = self._capture(ground=_BLUE_TEXTURED_GROUND).rgb
        on_block = self._true_depth() > 0
        red_fraction = _channel_dominates(rgb, _RED_CHANNEL)[on_block].mean()
        blue_fraction = _channel_dominates(rgb, _BLUE_CHANNEL)[~on_block].mean()
        require(red_fraction > 0.9, "the part lacks its vertex colours")
        require(blue_fraction > 0.8, "the ground lacks its texture in the first frame")
        return "vertex colours and textures show in the first frame"

    def check_large_move(self) -> str:
        self._capture(_LEFT, _GREY_GROUND)
        capture = self._capture(_RIGHT, _GREY_GROUND)
        true_mask = self._true_depth(_RIGHT) > 0
        image_iou = iou(_channel_dominates(capture.rgb, _RED_CHANNEL), true_mask)
        mask_iou = iou(capture.labels > 0, true_mask)
        detail = f"IoU with the mesh is {image_iou:.2f} for the image and {mask_iou:.2f} for the mask"
        require(image_iou > _MIN_IMAGE_IOU and mask_iou > _MIN_MASK_IOU, detail)
        return detail

    def check_tiles(self) -> str:
        """Every tile shows the block at another place, and so would show any other tile's image as wrong."""
        layout = self.renderer.layout
        tiles = layout.mosaic.tiles
        copies = [self._scene(_MIDDLE, _GREY_GROUND) for _ in range(layout.copies)]
        positions = np.linspace(_LEFT, _RIGHT, tiles)
        scenes = [
            replace(
                copies[tile // layout.bounds.views],
                world_from_camera=rigid(translation=np.array([0, -position, 0])) @ self._world_from_camera,
            )
            for tile, position in enumerate(positions)
        ]
        for tile, (capture, position) in enumerate(zip(self._capture_step(scenes), positions, strict=True)):
            true_mask = self._true_depth(position) > 0
            image_iou = iou(_channel_dominates(capture.rgb, _RED_CHANNEL), true_mask)
            is_right = image_iou > _MIN_IMAGE_IOU and iou(capture.labels == 1, true_mask) > _MIN_MASK_IOU
            require(is_right, f"tile {tile} does not show its camera's view; use --set replicator.tiles=1")
        width, height = layout.mosaic.tile_size
        return f"{tiles} of {width} x {height} in each step"

    def check_ghosts(self) -> str:
        needed = self._subframes_to_clear_ghosts()
        configured = self._settings.subframes
        require(needed <= configured, f"{configured} subframes leave some; use --set replicator.subframes={needed}")
        return f"{needed} subframes clear them, and frames get {configured}"

    def _subframes_to_clear_ghosts(self) -> int:
        """The fewest subframes after which the block leaves no trace at the place that it has moved from."""
        converged = self._capture(_RIGHT, _GREY_GROUND, _CONVERGED_SUBFRAMES).rgb.astype(float)
        vacated = self._true_depth(_LEFT) > 0
        max_subframes = _SUBFRAME_CHOICES[-1]
        for subframes in _SUBFRAME_CHOICES:
            self._capture(_LEFT, _GREY_GROUND, max_subframes)
            rgb = self._capture(_RIGHT, _GREY_GROUND, subframes).rgb
            has_ghost = np.abs(rgb - converged)[vacated].mean() > _MAX_GHOST_LEVELS
            if not has_ghost:
                return subframes
        raise UserError(f"{max_subframes} subframes do not clear them; try --set replicator.path_tracing=true")

    def check_light(self) -> str:
        grey_level = float(np.median(self._capture(ground=_GREY_GROUND).rgb))
        overexposure = (max(grey_level, 1) / 255 / _GREY_ALBEDO) ** GAMMA  # As a factor, in linear light.
        better_gain = self._settings.light_gain / overexposure
        detail = f"grey {255 * _GREY_ALBEDO:.0f} shows as {grey_level:.0f}"
        require(0.5 < overexposure < 2, f"{detail}; try --set replicator.light_gain={better_gain:.2g}")
        return detail

    def check_exit_status(self) -> str:
        """Ends the worker, so it has to come last."""
        worker = self.renderer.worker
        missing_scene = self.renderer.folder / "missing.usdc"
        worker.request(missing_scene, subframes=2, hook_seeds={})
        with suppress(WorkerFailed):
            worker.collect(missing_scene)
        require(worker.exit_status, f"after an error the worker's status is {worker.exit_status}")
        return f"an error ends the worker with status {worker.exit_status}"


def _world_from_block(position: float) -> np.ndarray:
    return rigid(translation=np.array([0, position, 0.02]))


def _channel_dominates(rgb: np.ndarray, channel: int) -> np.ndarray:
    """(H, W) bool: where one channel is clearly brighter than both of the others."""
    brightest_other = np.delete(rgb, channel, axis=-1).max(axis=-1)
    return rgb[..., channel] > 20 + 1.5 * brightest_other


def _check_long_run(backend: Replicator, config: RenderConfig, frames: int) -> str:
    """Passes if the worker's memory levels off, and at most 1% of the frames have to be drawn again."""
    assets = load_assets(config)
    peak_megabytes = []
    started = time.monotonic()
    with backend.renderer(config, assets, worker_index=0) as renderer:
        for _ in track(SharedScenes(config, assets).frames(renderer, range(frames)), "Drawing", frames):
            peak_megabytes.append(renderer.peak_megabytes)
        frames_per_second = frames / (time.monotonic() - started)

    early_megabytes = peak_megabytes[frames // 10]
    final_megabytes = max(peak_megabytes)
    detail = (
        f"{frames:,} frames at {frames_per_second:.1f} a second, {renderer.fault_count} drawn again; "
        f"{early_megabytes:.0f} MB, then {final_megabytes:.0f}"
    )
    require(final_megabytes < _MAX_MEMORY_GROWTH * early_megabytes, detail)
    require(renderer.fault_count <= frames / 100, detail)
    return detail
