"""Renders with Isaac Sim Replicator in your own scene. Copy this file, and edit it.

    python replicator_scene.py --mesh part.ply --n 20000

It takes the flags of `sim2real render`, and writes the same dataset. Every frame keeps its labels, and is checked
against the mesh. To train on such frames in one command, give `sim2real run` this file as `render.replicator.hook`,
and the settings below under `render`.

The file is read twice. Your own Python runs `main`. Isaac Sim then loads it for `setup` and `randomize`, so those may
import `pxr` and `omni.replicator.core`, and nothing outside `main` may import `perception`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

# A USD file in place of the random ground and backdrop, such as "workcell.usd".
ENVIRONMENT: str | None = None
# The prim in it where the part lies, such as "/World/Table/Top". With pixels, the robot's base. None is its origin.
ENVIRONMENT_ANCHOR: str | None = None
# Meshes to lay around the part, or folders of them. USD assets keep their own materials.
CLUTTER: list[str] = []
# A folder of Radiance .hdr panoramas for the dome light.
DOME_FOLDER: str | None = None
# MDL files, or folders of them. They take the place of half of the random textures.
MATERIALS: list[str] = []

LAMP_INTENSITY = (2_000, 60_000)
LAMP_TEMPERATURE = (2_700, 7_500)  # Kelvin.


def setup(stage: Any, root: str) -> None:
    """Adds your own prims, once. The stage holds several scenes, and `root` is the Xform of one of them.

    Below `root`, lengths are metres, z is up, and the ground is at z = 0. Your environment is at
    `{root}/Environment/Content`.
    """
    from pxr import UsdLux

    lamp = UsdLux.SphereLight.Define(stage, f"{root}/Lamp")
    lamp.CreateRadiusAttr(0.05)
    lamp.CreateEnableColorTemperatureAttr(True)
    lamp.AddTranslateOp()


def randomize(stage: Any, root: str, rng: np.random.Generator) -> None:
    """Changes one scene, after our own randomization and before it is drawn.

    Change lights, materials and your own prims. Do not move the part or a camera: the labels would be wrong, so those
    frames are refused. Do not add prims here, since Isaac Sim's memory grows with each. Draw from `rng`, so that a
    frame is the same whenever it is rendered.
    """
    from pxr import Gf, UsdLux

    lamp = UsdLux.SphereLight.Get(stage, f"{root}/Lamp")
    position = rng.uniform((-1, -1, 0.8), (1, 1, 2))
    lamp.GetOrderedXformOps()[0].Set(Gf.Vec3d(*position))
    lamp.GetIntensityAttr().Set(rng.uniform(*LAMP_INTENSITY))
    lamp.GetColorTemperatureAttr().Set(rng.uniform(*LAMP_TEMPERATURE))


def main() -> None:
    from perception.cli import main as sim2real

    settings = {
        "replicator.hook": str(Path(__file__).resolve()),
        "replicator.environment": ENVIRONMENT,
        "replicator.environment_anchor": ENVIRONMENT_ANCHOR,
        "replicator.dome_folder": DOME_FOLDER,
        "replicator.materials": MATERIALS,
        "clutter_meshes": CLUTTER,
    }
    overrides = [f"--set={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items() if value]
    sim2real(["render", "--backend=replicator", *overrides, *sys.argv[1:]])


if __name__ == "__main__":
    main()
