"""Run by speed.py in an environment with bpy. Prints the seconds that Cycles takes to draw each USD scene.

Reading a scene is not counted, and neither are denoising or labels, so the figure flatters Cycles.
"""

import json
import sys
import time
from pathlib import Path

import bpy


def seconds_to_draw(path: Path, size: int) -> float:
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.context.scene.world = bpy.data.worlds.new("dome")
    bpy.ops.wm.usd_import(filepath=str(path), import_visible_only=True)
    scene = bpy.context.scene
    scene.camera = next(item for item in scene.objects if item.type == "CAMERA")
    scene.render.engine = "CYCLES"
    scene.render.filepath = str(path.with_suffix(".png"))
    scene.render.resolution_x = scene.render.resolution_y = size
    scene.render.threads_mode = "FIXED"
    scene.render.threads = 1
    scene.cycles.samples = 16
    scene.cycles.use_denoising = False
    scene.cycles.use_adaptive_sampling = False
    # By default it would rebuild a far larger map of the dome for each scene, which takes most of the time.
    scene.world.cycles.sampling_method = "MANUAL"
    scene.world.cycles.sample_map_resolution = 64
    started = time.perf_counter()
    bpy.ops.render.render(write_still=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    side = int(sys.argv[2])
    seconds = [seconds_to_draw(path, side) for path in sorted(folder.glob("scene*.usdc"))]
    (folder / "seconds.json").write_text(json.dumps(seconds))
