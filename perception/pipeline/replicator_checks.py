"""Tries, on real hardware, each thing that the Replicator back end assumes about Isaac Sim."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import trimesh

from perception.console import track
from perception.errors import require
from perception.formats.depth import valid_depth
from perception.formats.meshes import diameter_of
from perception.geometry.camera import Camera
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, orbit, rigid
from perception.geometry.raster import draw_depth
from perception.metrics.pose import iou
from perception.pipeline.doctor import Finding, attempt
from perception.render.backends import Replicator
from perception.render.config import RenderConfig
from perception.render.frame_generator import FrameGenerator, load_assets
from perception.render.replicator.frames import covering_lens
from perception.render.replicator.process import Capture, WorkerFailed
from perception.render.replicator.renderer import ReplicatorRenderer
from perception.render.replicator.usd_scene import GAMMA
from perception.scene.assets import make_assets
from perception.scene.description import Light, Material, Placed, Scene, Shape

_GREY = 0.5
_SUBFRAMES, _SETTLED = (2, 4, 8, 16, 32, 64, 128), 512
_GHOST_LEVELS = 4


def _stands_out(rgb: np.ndarray, channel: int) -> np.ndarray:
    return rgb[..., channel] > 20 + 1.5 * np.delete(rgb, channel, axis=-1).max(axis=-1)


class _Probe:
    """A red block on grey ground, in which every right answer is known."""

    def __init__(self, backend: Replicator, config: RenderConfig) -> None:
        block, size = trimesh.creation.box((0.08, 0.06, 0.04)), config.scene.view.size
        self._part = Part(np.array(block.vertices), np.array(block.faces), diameter_of(block.vertices))
        mesh = Mesh(self._part, np.full((8, 3), (200, 20, 20), np.uint8))
        assets = make_assets(mesh, np.full((1, 8, 8, 3), (30, 30, 200), np.uint8))
        self.renderer = ReplicatorRenderer(backend.isaac, config, assets, np.ones_like(backend.domes[:1]))
        self._settings, self._camera = config.replicator, Camera.centred(size, size, 1.6 * size)
        self._eye, self._lens = orbit(np.zeros(3), 0.5, 0.3, 1.0), covering_lens(self._camera)[0]

    def _draw(self, side: int = 0, ground: Material | None = None, subframes: int | None = None) -> Capture:
        shapes = [Shape("plane", np.eye(4), np.full(3, 5.0), ground)] if ground else []
        lamp = Light(np.array([0, 0, -1.0]), np.full(3, 0.5), False)
        block = Placed(0, self._pose(side), Material(np.ones(3)), True)
        scene = Scene(self._camera, self._eye, [block], shapes, [lamp], np.full(3, 0.5))
        return self.renderer.worker.collect(self.renderer.send(scene, subframes or self._settings.subframes))

    def _on_grey(self, side: int, subframes: int | None = None) -> Capture:
        return self._draw(side, Material(np.full(3, _GREY)), subframes)

    @staticmethod
    def _pose(side: int) -> np.ndarray:
        return rigid(translation=np.array([0, 0.08 * side, 0.02]))

    def _true_depth(self, side: int = 0) -> np.ndarray:
        return draw_depth(self._part, invert(self._eye) @ self._pose(side), self._lens)

    def arrays(self) -> str:
        capture = self._draw()
        require(capture.labels.any(), f"the part has no label in {capture.layout}")
        return capture.layout

    def depth(self) -> str:
        capture, truth = self._draw(), self._true_depth()
        depth, background = valid_depth(capture.depth), capture.depth[0, 0]
        require(np.mean(depth[truth == 0] > 0) < 0.02, f"empty space reads as {background:g} m, like a surface")
        error = np.median(np.abs(depth - truth)[truth > 0])
        require(error < 0.005 * self._part.diameter, f"it is {error * 1000:.1f} mm from the mesh's")
        return f"within {error * 1000:.2f} mm of the mesh's, and {background:g} in empty space"

    def origin(self) -> str:
        drawn, true = (np.argwhere(mask).mean(axis=0) for mask in (self._draw().labels, self._true_depth()))
        shift = np.abs(drawn - true).max()
        stored = shift * self._camera.fx / self._lens.fx
        found = f"the mask is {shift:.2f} drawn pixels from the mesh, which is {stored:.2f} stored ones"
        require(stored < 0.1, found)
        return found

    def colours(self) -> str:
        rgb, part = self._draw(ground=Material(np.ones(3), 0)).rgb, self._true_depth() > 0
        require(_stands_out(rgb, 0)[part].mean() > 0.9, "the part lacks its vertex colours")
        require(_stands_out(rgb, 2)[~part].mean() > 0.8, "the ground lacks its texture in the first frame")
        return "vertex colours and textures show in the first frame"

    def move(self) -> str:
        self._on_grey(-1)
        capture, truth = self._on_grey(1), self._true_depth(1) > 0
        image, mask = iou(_stands_out(capture.rgb, 0), truth), iou(capture.labels > 0, truth)
        found = f"IoU with the mesh is {image:.2f} for the image and {mask:.2f} for the mask"
        require(image > 0.9 and mask > 0.95, found)
        return found

    def ghosts(self) -> str:
        settled, left = self._on_grey(1, _SETTLED).rgb.astype(float), self._true_depth(-1) > 0

        def haunted(subframes: int) -> bool:
            self._on_grey(-1, _SUBFRAMES[-1])
            return np.abs(self._on_grey(1, subframes).rgb - settled)[left].mean() > _GHOST_LEVELS

        needed = next((count for count in _SUBFRAMES if not haunted(count)), None)
        require(needed, f"{_SUBFRAMES[-1]} subframes do not clear them; try --set replicator.path_tracing=true")
        given = self._settings.subframes
        require((needed or 0) <= given, f"{given} subframes leave some; use --set replicator.subframes={needed}")
        return f"{needed} subframes clear them, and frames get {given}"

    def light(self) -> str:
        level = float(np.median(self._on_grey(0).rgb))
        excess = (max(level, 1) / 255 / _GREY) ** GAMMA
        found = f"grey {255 * _GREY:.0f} shows as {level:.0f}"
        require(0.5 < excess < 2, f"{found}; try --set replicator.light_gain={self._settings.light_gain / excess:.2g}")
        return found

    def exit_status(self) -> str:
        worker, missing = self.renderer.worker, self.renderer.folder / "missing.usdc"
        worker.request(missing, 2)
        with suppress(WorkerFailed):
            worker.collect(missing)
        require(worker.status, f"after an error the worker's status is {worker.status}")
        return f"an error ends the worker with status {worker.status}"


def _long_run(backend: Replicator, config: RenderConfig, frames: int) -> str:
    assets, peaks, started = load_assets(config), [], time.monotonic()
    with ReplicatorRenderer(backend.isaac, config, assets, backend.domes) as renderer:
        for _ in track(FrameGenerator(config, assets, renderer).frames(range(frames)), "Drawing", frames):
            peaks.append(renderer.peak_megabytes)
        early, last, rate = peaks[frames // 10], max(peaks), frames / (time.monotonic() - started)
    found = f"{frames:,} frames at {rate:.1f} a second, {renderer.faults} drawn again; {early:.0f} MB, then {last:.0f}"
    require(last < 1.1 * early and renderer.faults <= frames / 100, found)
    return found


def check_replicator(backend: Replicator, config: RenderConfig, frames: int) -> Iterator[Finding]:
    """`frames` of the user's own scenes are drawn last, to watch the memory. The probe has only their settings."""
    probe = _Probe(backend, replace(config, scene=RenderConfig().scene))
    with probe.renderer:
        yield (first := attempt("Arrays", probe.arrays))
        if first.state != "ok":
            probe.renderer.keep_folder = True
            yield Finding("FAIL", "The rest", f"not tried; see {probe.renderer.folder / 'isaac.log'}")
            return
        checks = {
            "Depth": probe.depth,
            "Pixel origin": probe.origin,
            "Colours": probe.colours,
            "Large move": probe.move,
            "Ghosts": probe.ghosts,
            "Light": probe.light,
            "Exit status": probe.exit_status,
        }
        yield from (attempt(name, check) for name, check in checks.items())
    yield attempt("Long run", lambda: _long_run(backend, config, frames))
